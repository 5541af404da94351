"""The endpoints of an encoder-decoder."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook.export.endpoints import Arrays, Endpoint, Runner, state_names
from keras_rnnbook.export.source import Source
from keras_rnnbook.ops.tensors import Tensors, wide

_LENGTH = 6


def endpoints(source: Source) -> dict[str, Endpoint]:
    model: Any = source.model
    read, written = source.samples.ports
    given = {read.name: read.spec(None, None)}
    sizes, dtype = model._state_sizes(), wide(model.outputs[0].dtype)
    state = {
        name: tf.TensorSpec((None, n), dtype)
        for name, n in zip(state_names(sizes), sizes.values(), strict=True)
    }
    previous = tf.TensorSpec((None, *written.shape[2:]), written.dtype)

    def sources() -> Iterator[np.ndarray]:
        return (inputs[0] for inputs in source.samples.batches(True, True))

    def encode(x: Any) -> Tensors:
        return [tf.cast(piece, dtype) for piece in model._encode(tf.identity(x))]

    def decode(y: Any, *state: Any) -> Tensors:
        scores, after = model._step(tf.identity(y), [tf.identity(piece) for piece in state])
        return [scores, *(tf.cast(piece, dtype) for piece in after)]

    def try_generate(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        for x in sources():
            yield run([x, np.array(_LENGTH, np.int32)]), [model.generate(x, _LENGTH)]

    def try_encode(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        for x in sources():
            yield run([x]), list(map(np.array, encode(x)))

    def try_decode(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        for x in sources():
            inputs = list(map(np.array, [model._start(len(x)), *encode(x)]))
            yield run(inputs), list(map(np.array, decode(*inputs)))

    return {
        "generate": Endpoint(
            given | {"max_length": tf.TensorSpec((), tf.int32)},
            ["target"],
            lambda x, length: [model._generate(x, length)],
            try_generate,
        ),
        "encoder": Endpoint(given, list(state), encode, try_encode),
        "decoder": Endpoint(
            {written.name: previous} | state,
            ["next", *state_names(sizes, "next_")],
            decode,
            try_decode,
            tuple(sizes),
        ),
    }
