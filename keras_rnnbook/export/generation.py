"""The step functions of an encoder-decoder: all of generation, its encoder, and its decoder.

Each is made from the source's copy of the model. Its reference is the same part of the user's
model, called eagerly.
"""

from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.export.samples import FreeAxes
from keras_rnnbook.export.signatures import flat_function, input_specs
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.steps import StatelessStep
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.models.decoder_step import DecoderStep
from keras_rnnbook.models.encoder_decoder import decoder_step
from keras_rnnbook.verification import Case, Perturbation
from keras_rnnbook.verification.chunks import RunResult

_VERIFIED_LENGTH = 6  # of the targets that are generated


def encoder_decoder_steps(source: Source) -> dict[str, StepWithReference]:
    """Return the parts "generate", "encoder" and "decoder" of an `EncoderDecoder`."""
    copies = _parts_of(source.copy, source)
    originals = _parts_of(source.model, source)
    make_cases = {
        "generate": partial(_generation_cases, source),
        "encoder": partial(_encoder_cases, source),
        "decoder": partial(_decoder_cases, source),
    }
    return {
        name: StepWithReference(step, partial(_evaluate, source, originals[name]), make_cases[name])
        for name, step in copies.items()
    }


def _parts_of(model: keras.Model, source: Source) -> dict[str, StepFunction]:
    """Return the three parts of the source's model, or of its copy."""
    decoder = decoder_step(model)

    def generate(x: tf.Tensor, max_length: tf.Tensor) -> Tensors:
        return [decoder.generate(x, max_length)]

    signal = source.samples.signals[0]
    encoder_specs = {signal.name: signal.spec(None, None)}
    generation_specs = encoder_specs | {"max_length": tf.TensorSpec((), tf.int32)}
    encode = partial(_encode, decoder)
    # The encoder gives all that the decoder takes but `previous`, under the same names.
    encoded_names = list(input_specs(decoder))[1:]
    return {
        "generate": StatelessStep(generate, generation_specs, ["target"], source.weights),
        "encoder": StatelessStep(encode, encoder_specs, encoded_names, source.weights),
        "decoder": decoder,
    }


def _encode(decoder: DecoderStep, x: tf.Tensor) -> Tensors:
    state, attended = decoder.encode(x)
    return [*attended, *state.values()]


def _evaluate(
    source: Source, step: StepFunction, case: Case, perturb: Perturbation | None
) -> RunResult:
    """Return the outputs and the next state of a step function, called eagerly on one case."""
    state = [case.state[name] for name in step.state] if case.state else []
    results = source.evaluate(flat_function(step, step.variables), [*case.inputs, *state], perturb)
    output_count = len(step.outputs)
    next_state = dict(zip(step.state, results[output_count:], strict=True))
    return RunResult(results[:output_count], next_state)


def _encoder_cases(source: Source) -> list[Case]:
    cases = source.samples.cases(FreeAxes(batch=True, length=True))
    return [case._replace(inputs=case.inputs[:1]) for case in cases]


def _generation_cases(source: Source) -> list[Case]:
    max_length = np.array(_VERIFIED_LENGTH, np.int32)
    return [case._replace(inputs=[*case.inputs, max_length]) for case in _encoder_cases(source)]


def _decoder_cases(source: Source) -> list[Case]:
    """Return the decoder's first input and state, after each of the encoder's cases."""
    decoder = decoder_step(source.model)

    def start(x: tf.Tensor) -> Tensors:
        return [decoder.start_input(len(x)), *_encode(decoder, x)]

    cases = []
    for case in _encoder_cases(source):
        tensors = source.evaluate(start, case.inputs, None)
        input_count = len(decoder.inputs)
        state = dict(zip(decoder.state, tensors[input_count:], strict=True))
        cases.append(case._replace(inputs=tensors[:input_count], state=state))
    return cases
