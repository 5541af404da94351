"""The endpoints of an encoder-decoder."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Config, Tensors
from keras_rnnbook.export.endpoints import Endpoint, state_names
from keras_rnnbook.export.samples import Case
from keras_rnnbook.export.source import Source
from keras_rnnbook.layers.recurrent import get_recurrence
from keras_rnnbook.models.decoding import Decoder
from keras_rnnbook.models.encoder_decoder import decoder_of
from keras_rnnbook.ops import accumulation_dtype

_LENGTH = np.int32(6)


def endpoints(source: Source) -> dict[str, Endpoint]:
    own, copy = decoder_of(source.model), decoder_of(source.copy)
    read, written = source.samples.signals
    given = {read.name: read.spec(None, None)}
    sizes, dtype = (
        get_recurrence(own.layer).state_sizes,
        accumulation_dtype(source.model.outputs[0].dtype),
    )
    specs = [tf.TensorSpec((None, size), dtype) for size in sizes.values()]
    state = dict(zip(state_names(sizes), specs, strict=True))
    previous = tf.TensorSpec((None, *written.shape[2:]), written.dtype)

    def generate(decoder: Decoder, x: tf.Tensor, length: tf.Tensor) -> Tensors:
        return [decoder.unfold(x, length)]

    def encode(decoder: Decoder, x: tf.Tensor) -> Tensors:
        return [tf.cast(piece, dtype) for piece in decoder.encode(tf.identity(x))]

    def decode(decoder: Decoder, y: tf.Tensor, *state: tf.Tensor) -> Tensors:
        scores, after = decoder.step(tf.identity(y), [tf.identity(piece) for piece in state])
        return [scores, *(tf.cast(piece, dtype) for piece in after)]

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
    step = endpoint(inputs, outputs, decode, lambda x: [own.first(len(x)), *encode(own, x)])
    return {
        "generate": endpoint(limited, ["target"], generate, lambda x: [x, _LENGTH]),
        "encoder": endpoint(given, list(state), encode, lambda x: [x]),
        "decoder": step._replace(state=tuple(sizes)),
    }
