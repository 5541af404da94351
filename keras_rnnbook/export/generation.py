"""The endpoints of an encoder-decoder."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Config, Tensors
from keras_rnnbook.export.endpoints import Endpoint, state_names
from keras_rnnbook.export.samples import Case
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph.step import Chunk
from keras_rnnbook.models.decoder_step import DecoderStep
from keras_rnnbook.models.encoder_decoder import decoder_step

_LENGTH = np.int32(6)


def endpoints(source: Source) -> dict[str, Endpoint]:
    own, copy = decoder_step(source.model), decoder_step(source.copy)
    read, written = source.samples.signals
    given = {read.name: read.spec(None, None)}
    sizes = own.state
    state = dict(zip(state_names(sizes), sizes.values(), strict=True))
    previous = tf.TensorSpec((None, *written.shape[2:]), written.dtype)

    def generate(decoder: DecoderStep, x: tf.Tensor, length: tf.Tensor) -> Tensors:
        return [decoder.generate(x, length)]

    def encode(decoder: DecoderStep, x: tf.Tensor) -> Tensors:
        return list(decoder.encode(x).values())

    def decode(decoder: DecoderStep, y: tf.Tensor, *state: tf.Tensor) -> Tensors:
        named = dict(zip(sizes, state, strict=True))
        after, outputs = decoder(decoder.variables, named, Chunk([y]))
        return [*outputs, *after.values()]

    def endpoint(
        inputs: Config, outputs: list[str], f: Callable[..., Tensors], case: Callable[..., Tensors]
    ) -> Endpoint:
        def cases() -> list[Case]:
            given = source.cases(True, True)
            return [x._replace(inputs=source.evaluate(case, x.inputs[:1], None)) for x in given]

        reference = partial(source.evaluate, partial(f, own))
        return Endpoint(inputs, outputs, partial(f, copy), cases, reference)

    limited = given | {"max_length": tf.TensorSpec((), tf.int32)}
    inputs, outputs = {written.name: previous} | state, ["next", *state_names(sizes, "next_")]
    step = endpoint(inputs, outputs, decode, lambda x: [own.start_input(len(x)), *encode(own, x)])
    return {
        "generate": endpoint(limited, ["target"], generate, lambda x: [x, _LENGTH]),
        "encoder": endpoint(given, list(state), encode, lambda x: [x]),
        "decoder": step._replace(state=tuple(sizes)),
    }
