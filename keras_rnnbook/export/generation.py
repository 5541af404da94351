"""The endpoints of an encoder-decoder."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.export.endpoints import Endpoint, Trials, beside, state_names
from keras_rnnbook.export.source import Source
from keras_rnnbook.layers.recurrent import core_of
from keras_rnnbook.models.decoding import Decoder
from keras_rnnbook.models.encoder_decoder import decoder_of
from keras_rnnbook.ops import wide

_LENGTH = np.int32(6)


def endpoints(source: Source) -> dict[str, Endpoint]:
    own, copy = decoder_of(source.model), decoder_of(source.copy)
    read, written = source.samples.signals
    given = {read.name: read.spec(None, None)}
    sizes, dtype = core_of(own.layer).state_sizes, wide(source.model.outputs[0].dtype)
    specs = [tf.TensorSpec((None, size), dtype) for size in sizes.values()]
    state = dict(zip(state_names(sizes), specs, strict=True))
    previous = tf.TensorSpec((None, *written.shape[2:]), written.dtype)

    def encode(decoder: Decoder, x: tf.Tensor) -> Tensors:
        return [tf.cast(piece, dtype) for piece in decoder.encode(tf.identity(x))]

    def decode(decoder: Decoder, y: tf.Tensor, *state: tf.Tensor) -> Tensors:
        scores, after = decoder.step(tf.identity(y), [tf.identity(piece) for piece in state])
        return [scores, *(tf.cast(piece, dtype) for piece in after)]

    def trials(reference: Callable[..., Tensors], case: Callable[[np.ndarray], Tensors]) -> Trials:
        return beside(
            lambda inputs: list(map(np.array, reference(*inputs))),
            lambda: [list(map(np.array, case(x))) for x, _ in source.samples.batches(True, True)],
        )

    whole = trials(lambda x, n: [source.model.generate(x, int(n))], lambda x: [x, _LENGTH])
    first = trials(partial(decode, own), lambda x: [own.first(len(x)), *encode(own, x)])
    limited = given | {"max_length": tf.TensorSpec((), tf.int32)}
    inputs, outputs = {written.name: previous} | state, ["next", *state_names(sizes, "next_")]
    encoded = trials(partial(encode, own), lambda x: [x])
    return {
        "generate": Endpoint(limited, ["target"], lambda x, n: [copy.unfold(x, n)], whole),
        "encoder": Endpoint(given, list(state), partial(encode, copy), encoded),
        "decoder": Endpoint(inputs, outputs, partial(decode, copy), first, tuple(sizes)),
    }
