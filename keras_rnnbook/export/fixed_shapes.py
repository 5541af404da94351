"""The step function of a file whose shapes are all fixed: a stream's chunk, or a whole sequence."""

from collections.abc import Mapping

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.steps import whole_sequence_step
from keras_rnnbook.export.streaming import fixed_shape_step
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import Chunk, Signal
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.verification.chunks import ArrayState, RunStep

_LENGTH_ADVICE = "`steps`, the length of the one whole sequence that the file is to take"


def choose_fixed_step(
    source: Source, streaming: bool | None, steps: int | None
) -> StepWithReference:
    """Return the step function for a chunk of one stream, or else for one whole sequence.

    In the second case, the source's samples have that sequence's length from here on.

    Args:
        source: The model.
        streaming: True asks for a stream, and False for a whole sequence. None gives a stream if
            the model can run as one.
        steps: The length of the chunk or of the sequence, or None for the default.

    Raises:
        ValueError: If an argument is invalid, or the model cannot do what it asks.
    """
    check_streaming(streaming)
    steps = _checks.optional_integer("steps", steps)
    if isinstance(source.model, EncoderDecoder):
        raise ValueError(
            "Expected a model whose outputs have fixed shapes, for LiteRT or C. Received the "
            f"EncoderDecoder '{source.model.name}', which generates until it chooses to end. "
            "Export it with `to_onnx` or `to_saved_model`."
        )
    lengths = _choose_lengths(source, steps)
    if streaming is not False:
        try:
            return fixed_shape_step(source, steps)
        except NotCausalError as error:
            if streaming or source.stateful:
                raise
            if None in lengths.values():
                raise NotCausalError(
                    f"Expected a length for a model that cannot stream. Pass {_LENGTH_ADVICE}. "
                    f"{error}"
                ) from error.__cause__
    return _one_sequence_step(source, lengths, steps)


def check_streaming(streaming: object) -> None:
    """Raise a ValueError unless an exporter's argument `streaming` is a boolean or None."""
    if streaming is not None and not isinstance(streaming, bool):
        raise ValueError(
            "Expected `streaming` to be True, False, or None for a stream if the model can run as "
            f"one. Received: {streaming=}"
        )


def _choose_lengths(source: Source, steps: int | None) -> dict[Signal, int | None]:
    """Return the length of each whole input sequence, or None where nothing gives one.

    `steps` goes to the inputs that declare no length. If all do, it goes to the longest.
    """
    samples = source.samples
    lengths = {x: x.shape[1] for x in samples.signals if x.is_sequence}
    free = [x for x, length in lengths.items() if length is None]
    if steps is None:
        return lengths | {x: samples.given_length(x) for x in free}
    if not free:
        longest = max(filter(None, lengths.values()), default=None)
        return {x: steps if length == longest else length for x, length in lengths.items()}
    fastest = max(map(samples.rate, free))
    return lengths | {x: max(steps * samples.rate(x) // fastest, 1) for x in free}


def _one_sequence_step(
    source: Source, lengths: Mapping[Signal, int | None], steps: int | None
) -> StepWithReference:
    if source.stateful:
        raise ValueError(
            f"{_checks.describe(source.stateful[0])} is stateful, and a file of one whole sequence "
            "keeps nothing between calls. Leave out `streaming=False`."
        )
    if steps is not None and not lengths:
        raise ValueError(
            f"Expected `steps` only for a model with a time axis. Received: {steps=} for model "
            f"'{source.model.name}', whose inputs have none."
        )
    for signal in source.samples.signals:
        if signal.is_sequence and lengths[signal] is None:
            raise ValueError(
                f"Expected a length for input '{signal.name}', which declares none. Pass "
                f"{_LENGTH_ADVICE}."
            )
        if None in signal.step_shape:
            raise ValueError(
                f"Expected input '{signal.name}' to declare each size but its length. Received "
                f"shape {signal.shape}. Give the sizes in `keras.Input`, or export ONNX."
            )
    source.samples.fix_lengths(lengths, source.expected)
    _check_takes_one_sequence(source)
    return whole_sequence_step(source, batch_size=1)._replace(wrap_run=_for_each_batch_element)


def _check_takes_one_sequence(source: Source) -> None:
    inputs = [x[:1] for x in source.samples.example()]
    refusal = (
        f"Expected a length that model '{source.model.name}' takes in a batch of one, so pass "
        f"other `steps`. On inputs of shape {', '.join(str(x.shape) for x in inputs)}, it"
    )
    try:
        outputs = source.expected(inputs)
    except Exception as error:
        raise ValueError(f"{refusal} fails: {error}") from error
    if not all(y.size for y in outputs):
        raise ValueError(f"{refusal} gives an empty output.")


def _for_each_batch_element(run: RunStep) -> RunStep:
    """Return what runs a stateless file of batch size one on a batch."""

    def run_batch(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
        elements = [Chunk([x[[i]] for x in chunk.inputs]) for i in range(len(chunk.inputs[0]))]
        by_output = zip(*(run(state, element)[1] for element in elements), strict=True)
        return state, [np.concatenate(parts) for parts in by_output]

    return run_batch
