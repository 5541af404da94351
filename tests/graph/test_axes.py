"""The operations of a trace show whether it treats each time step of each batch element alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import assert_close, normal

import keras_rnnbook as rb
from keras_rnnbook.graph import analysis
from keras_rnnbook.graph.axes import BATCH, TIME, AxisError, Size, regroup, static_shape
from keras_rnnbook.graph.calls import Call, Signal

X = normal(2, 3, 4, 6, dtype="float32")
W = normal(6, 5, dtype="float32")
KERNEL = normal(1, 2, 6, 6, dtype="float32")


def length(x):
    return tf.shape(x)[1]


def rows(x):
    return tf.shape(x)[0]


def rare(x, other):
    """`other` shows only for values that no probe tries."""
    return tf.where(x > 1e9, other, x)


def in_each_frame(layer):
    layer.build((None, 4, 6))

    def function(x):
        y = layer(tf.reshape(x, (-1, 4, 6)))
        return tf.reshape(y, (rows(x), length(x), *y.shape[1:]))

    return function


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda upstream: upstream


PER_STEP = {
    "take_along_axis": lambda x: ops.take_along_axis(x, ops.argmax(x, 2, keepdims=True), 2),
    "sort": lambda x: ops.sort(x, 2),
    "repeat": lambda x: ops.tile(ops.repeat(x, 2, -1), (1, 1, 2, 1)),
    "tensordot": lambda x: tf.tensordot(x, W, 1),
    "gram": lambda x: x @ ops.swapaxes(x, -1, -2),
    "einsum": lambda x: tf.einsum("...ij,...kj->...ik", x, x),
    "softmax": lambda x: ops.softmax(x, (2, 3)),
    "median": lambda x: ops.median(x, -1),
    "fourier": lambda x: ops.irfft(ops.rfft(x)),
    "pad": lambda x: ops.pad(x, ((0, 0), (0, 0), (1, 1), (0, 2)), "reflect")[..., None, ::-1],
    "lookup": lambda x: ops.take(W, ops.argmax(x, -1), axis=0),
    "one_hot": lambda x: ops.one_hot(ops.argmax(x, -1), 6),
    "lost_size": lambda x: tf.reshape(x, (rows(x), length(x), -1))[..., 2:],
    "zeros": lambda x: tf.concat([x, tf.zeros((rows(x), length(x), 4, 1))], -1),
    "width": lambda x: x[..., : tf.shape(x)[-1] // 2] / tf.cast(tf.shape(x)[-1], x.dtype),
    "slice": lambda x: tf.slice(x, (0, 0, 1, 0), (rows(x), -1, 2, 6)),
    "own_gradient": rounded,
    "loop": lambda x: ops.fori_loop(0, 3, lambda _, y: y / 2 + ops.tanh(x), x),
    "branch": lambda x: tf.cond(tf.reduce_sum(tf.constant(W)) > 0, lambda: x, lambda: -x),
    "dilated": lambda x: ops.conv(x, KERNEL, dilation_rate=(1, 2)),
    "transposed": lambda x: ops.conv_transpose(x, KERNEL, (1, 2)),
    "time_major": lambda x: ops.swapaxes(ops.cumsum(ops.swapaxes(x, 0, 1), 2), 0, 1),
    "groups": in_each_frame(layers.GroupNormalization(2)),
    "pooling": in_each_frame(layers.AveragePooling1D(2)),
}
MIXING = {
    "Roll works along time": lambda x: rare(x, tf.roll(x, -1, 1)),
    "Mean works along the batch": lambda x: rare(x, tf.reduce_mean(x, 0)),
    "Max works along time": lambda x: tf.cond(tf.reduce_max(x) > 1e9, lambda: -x, lambda: x),
    "ReverseV2": lambda x: tf.cond(tf.constant(W)[0, 0] > 9, lambda: tf.reverse(x, [1]), lambda: x),
    "Cast takes the length": lambda x: rare(x, tf.cast(length(x), x.dtype)),
    "Range": lambda x: x + tf.cast(tf.range(length(x)), x.dtype)[:, None, None],
    "slices by the length": lambda x: x + tf.ones((100, 4, 6))[: length(x)],
    "pairs time with another axis": lambda x: x + np.ones((3, 4, 6), "float32"),
    "Reshape": lambda x: tf.reshape(tf.transpose(x, (0, 2, 1, 3)), tf.shape(x)),
    "Einsum": lambda x: tf.einsum("btfc,bsfc,bsfd->btfd", x, x, x),
    "runs Python": lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape),
    "draws noise": lambda x: x * tf.random.normal((rows(x), 1, 4, 6)),
    "Sum works along time": lambda x: x + tf.reduce_sum(tf.ones_like(x), 1, keepdims=True),
    "Less takes the length": lambda x: ops.fori_loop(0, length(x), lambda _, y: 2 * y, x),
    "Cumsum works along time": lambda x: tf.reshape(tf.cumsum(tf.reshape(x, (-1, 6))), tf.shape(x)),
    "Conv2D": lambda x: ops.conv(x, KERNEL.reshape(2, 1, 6, 6), padding="same"),
    "axis 0": lambda x: ops.swapaxes(x, 0, 1),
    "cannot be traced": lambda x: -x if tf.reduce_max(x) > 1e9 else x,
}
ONLY_THE_BATCH_SIZE = {
    "tile": lambda x: ops.tile(W[:1], (rows(x), 1)),
    "repeat": lambda x: tf.repeat(W[:1], rows(x), 0),
    "product": lambda x: ops.ones((rows(x), 1)) @ W[:1],
    "like_a_step": lambda x: ops.ones_like(x[:, 0, 0, :1]) * W[0],
    "like_a_slice": lambda x: ops.ones_like(x[:, :1])[:, 0],
    "sum_of_zeros": lambda x: ops.sum(ops.zeros_like(x), 1),
}


def trace(function):
    x = Signal("x", (None, None, 4, 6), "float32", is_sequence=True)
    result = analysis.trace_call(Call(layers.Lambda(function), "it", (x,), {}, []))
    analysis.check_outputs(result)
    return result.outputs[0]


@pytest.mark.parametrize("name", PER_STEP)
def test_what_is_judged_per_step_is_so(name):
    function = PER_STEP[name]
    whole = function(tf.constant(X))
    assert static_shape(trace(function).axes) == [None, None, *whole.shape[2:]]
    assert_close(function(tf.constant(X[1:, 1:2])), whole[1:, 1:2])


@pytest.mark.parametrize("reason", MIXING)
def test_the_operation_that_mixes_is_named(reason):
    with pytest.raises(AxisError, match=reason):
        trace(MIXING[reason])


@pytest.mark.parametrize("name", ONLY_THE_BATCH_SIZE)
def test_what_reads_only_the_batch_size(name):
    y = trace(ONLY_THE_BATCH_SIZE[name])
    assert (y.free, y.reads_steps) == ([BATCH], False)


@pytest.mark.parametrize("make", [keras.Variable, tf.Variable])
def test_an_assignment_is_refused(make):
    class Counting(keras.Layer):
        def __init__(self):
            super().__init__()
            self.count = make(0.0)

        def call(self, x):
            self.count.assign_add(1.0)
            return x

    x, layer = Signal("x", (None, None, 2), "float32", is_sequence=True), Counting()
    with pytest.raises(AxisError, match="assigns"):
        analysis.trace_call(Call(layer, "it", (x,), {}, []))
    assert layer.count.numpy() == 0


def test_a_reshape_keeps_the_order_of_the_factors():
    layout, bands = ((BATCH,), (TIME,), (4,), (6,)), Size(4, frozenset([BATCH]))
    assert regroup(layout, [-1, 3]) == ((BATCH, TIME, 8), (3,))
    swapped = (layout[0], layout[2], layout[1], layout[3])
    assert regroup(swapped, [bands, -1, 6]) == ((BATCH, 4), (TIME,), (6,))
    with pytest.raises(AxisError):
        regroup(layout, [bands, -1, 6])


def named(function):
    return layers.Lambda(function, name="it")


def stream_of(body):
    x = keras.Input((None, 2))
    return rb.Stream(keras.Model(x, body(x)))


def centred_if_long(x):
    return x - ops.mean(x, 1, keepdims=True) if (x.shape[1] or 0) > 500 else x


class Branching(keras.Model):
    def __init__(self):
        super().__init__(name="it")
        self.inner = rb.layers.SRN(2, return_sequences=True)

    def call(self, x):
        return centred_if_long(self.inner(x))


BRANCHES = {
    "lambda": lambda x: named(centred_if_long)(x),
    "window": lambda x: named(lambda v: ops.max_pool(centred_if_long(v), 2))(x),
    "factor": lambda x: named(lambda v: v * (2.0 if (v.shape[1] or 0) > 500 else 1.0))(x),
    "activation": lambda x: layers.Dense(2, centred_if_long, name="it")(x),
    "block": lambda x: Branching()(x),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_static_length_is_refused(name):
    with pytest.raises(ValueError, match=r"'it'.*other work on \d+ steps"):
        stream_of(BRANCHES[name])


def test_a_model_that_branches_on_the_static_length_is_refused():
    model = Branching()
    model(X[:, :, 0])
    with pytest.raises(ValueError, match=r"'it'.*other work on \d+ steps"):
        rb.Stream(model)


def test_a_declaration_is_advised_only_where_it_may_hold():
    with pytest.raises(ValueError, match="Do not declare"):
        stream_of(named(lambda x: tf.cumsum(x, 1)))
    with pytest.raises(ValueError, match="declare that with `per_step"):
        stream_of(named(lambda x: tf.raw_ops.DeepCopy(x=x)))
