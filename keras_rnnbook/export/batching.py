"""Signatures for a server that joins requests into batches.

TensorFlow Serving then refuses a scalar input, and if told to pad, fills a short sequence with its
first value, which no mask hides. So here each row brings its own lengths, and its own scalars.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.export.endpoints import Endpoint, Exported
from keras_rnnbook.export.samples import Case
from keras_rnnbook.ops import pad_to

_LENGTHS = "Expected one `*_length` for each row, from 1 up to the steps that were sent."


def batched(endpoint: Endpoint, traced: Callable[..., Tensors]) -> Endpoint | None:
    """The same function by way of its trace. None if it needs no other form."""
    specs = dict(endpoint.inputs)
    if list(specs) == ["batch_size"]:
        return _for_rows(endpoint, traced)
    ranks = [spec.shape.rank for spec in specs.values()]
    timed = [i for i, spec in enumerate(specs.values()) if spec.shape[1:2].as_list() == [None]]
    scalars, count = [i for i, rank in enumerate(ranks) if not rank], len(specs)
    if not timed + scalars or any(
        x.shape[:1].as_list() not in ([], [None]) for x in specs.values()
    ):
        return None
    for i, name in enumerate(endpoint.inputs):
        if i in timed + scalars:
            own = name if i in scalars else _checks.unique_name(f"{name}_length", specs)
            specs[own] = tf.TensorSpec((None,), tf.int32)

    def function(*flat: tf.Tensor) -> Tensors:
        def group(rows: tf.Tensor, key: tf.Tensor) -> Tensors:
            xs = [tf.gather(x, rows) for x in flat[:count]]
            for k, i in enumerate(timed + scalars):
                xs[i] = key[k] if i in scalars else tf.gather(xs[i], tf.range(key[k]), axis=1)
            return traced(*xs)

        keys, rows = [*flat[count:], *(flat[i] for i in scalars)], tf.shape(flat[0])[0]
        sound = [tf.shape(x)[0] == rows for x in flat] + [tf.reduce_all(x > 0) for x in keys]
        sound += [
            tf.reduce_all(n <= tf.shape(flat[i])[1]) for i, n in zip(timed, keys, strict=False)
        ]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=tf.reduce_all(sound), data=[_LENGTHS])]
        ):
            return _by_group(group, tf.stack(keys, axis=1))

    def as_a_server(run: Exported) -> Exported:
        def padded(inputs: Arrays) -> Arrays:
            rows = len(inputs[0])
            xs = [np.full(rows, x) if i in scalars else x for i, x in enumerate(inputs)]
            lengths = [np.full(rows, xs[i].shape[1], np.int32) for i in timed]
            for i in timed:
                xs[i] = np.concatenate([xs[i], xs[i][:, :1]], axis=1)
            return run(xs + lengths)

        return padded

    return endpoint._replace(
        inputs=specs,
        function=function,
        cases=lambda: [case for case in endpoint.cases() if case.basic],
        drive=lambda run, inputs: endpoint.drive(as_a_server(run), inputs),
    )


def _for_rows(endpoint: Endpoint, traced: Callable[..., Tensors]) -> Endpoint:
    return endpoint._replace(
        inputs={"rows": tf.TensorSpec((None,), tf.int32)},
        function=lambda rows: traced(tf.size(rows)),
        cases=lambda: [Case([np.zeros(2, np.int32)])],
    )


def _by_group(run: Callable[[tf.Tensor, tf.Tensor], Tensors], keys: tf.Tensor) -> Tensors:
    """Runs the rows of each key together. Outputs are padded with zeros to the longest."""
    distinct, places = tf.raw_ops.UniqueV2(x=keys, axis=[0])

    def group(i: tf.Tensor) -> Tensors:
        return run(tf.where(places == i)[:, 0], distinct[i])

    def join(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        for axis in [axis for axis, n in enumerate(a.shape) if axis and n is None]:
            size = tf.maximum(tf.shape(a)[axis], tf.shape(b)[axis])
            a, b = pad_to(a, size, axis), pad_to(b, size, axis)
        return tf.concat([a, b], axis=0)

    first = group(0)
    _, outputs = tf.while_loop(
        lambda i, _: i < tf.shape(distinct)[0],
        lambda i, outputs: (i + 1, list(map(join, outputs, group(i)))),
        (1, first),
        (tf.TensorShape([]), [tf.TensorShape([None, *y.shape[1:]]) for y in first]),
    )
    order = tf.math.invert_permutation(tf.argsort(places, stable=True))
    return [tf.gather(y, order) for y in outputs]
