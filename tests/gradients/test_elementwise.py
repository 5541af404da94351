"""Exact RTRL at the size of the weights, and the parallel scan, for element-wise cells."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import catalogue, networks
from reference.tools import MASK
from reference.user_cells import DiagonalCell
from training.support import assert_close, chain, exact_gradient, gradient, normal, randomised

import keras_rnnbook as rb
from keras_rnnbook.engines import UnrollPolicy, unrolls, use_policy
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.ops import device

pytestmark = pytest.mark.usefixtures("float64")
L = keras.layers


class Independent(rb.cells.Cell):
    """Not linear, with two pieces, and its kernel the other way round."""

    state_size, recurrence_kind = [3, 3], "elementwise"

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(3, input_shape[-1]))
        self.own = self.add_weight(shape=(3, 2))

    def project(self, weights, inputs):
        return tf.matmul(inputs, weights[self.kernel], transpose_b=True)

    def step(self, weights, projected, state):
        (h, c), own = state, weights[self.own]
        return [tf.tanh(projected + own[:, 0] * h + c), tf.nn.relu(own[:, 1] * h + 0.5 * c)]


class Shared(DiagonalCell):
    """One of its weights reaches every unit."""

    def project(self, weights, inputs):
        return super().project(weights, inputs) * weights[self.decay][0]


class Mixing(DiagonalCell):
    def step(self, weights, projected, state):
        return [0.5 * state[0] + 1e-6 * state[0][:, ::-1] + projected]


class Clipped(DiagonalCell):
    linear_in_state = True

    def step(self, weights, projected, state):
        return [tf.clip_by_value(0.5 * state[0], -20, 20) + projected]


class Parallel(UnrollPolicy):
    def select_unroll(self, job):
        return unrolls.parallel_unroll


def padded(steps=9):
    x = normal(3, steps, 2)
    x[0, 2:7], x[1, :4], x[2, 5:] = np.nan, np.nan, np.nan
    return x


def influence_size(model, method="rtrl"):
    """The number of values in the influence of one batch element."""
    model.compile("sgd", "mse", gradient=method)
    shapes = model.gradient.make_influence(PureModel(model, "A test")).shapes
    return sum(map(np.prod, shapes))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("layer", "block", "size"),
    [
        (lambda **k: rb.layers.LRU(3, dropout=0.3, **k), 4, 2 * (12 + 9) + 3),
        (lambda **k: rb.layers.MinGRU(3, **k), 1, 12 + 6),
        (lambda **k: rb.layers.RNN(Independent(), **k), 2, 2 * (6 + 6)),
        (lambda **k: rb.layers.RNN(Shared(), **k), 4, 5 * 15),
    ],
)
def test_rtrl_equals_bptt_with_an_influence_the_size_of_the_weights(layer, block, size):
    model = chain(rb.layers.MaskNaN(), layer(return_sequences=True), L.Dense(1))
    x, y = padded(), normal(3, 9, 1)
    assert_close(gradient(model, rb.RTRL(block=block), x, y)[0], exact_gradient(model, x, y)[0])
    assert influence_size(model) == size


@pytest.mark.slow
def test_a_read_out_that_is_held_over_padding_keeps_its_gradient():
    inputs, shared = [keras.Input((None, 2)), keras.Input((None, 2))], rb.layers.LRU(2)
    both = L.Concatenate()([shared(rb.layers.MaskNaN()(x)) for x in inputs])
    model = randomised(rb.Model(inputs, L.Dense(1)(both)))
    x, y = [padded(), normal(3, 9, 2, seed=1)], normal(3, 1)
    assert_close(gradient(model, rb.RTRL(block=2), x, y)[0], exact_gradient(model, x, y)[0])
    assert influence_size(model) == 2 * (2 * (8 + 6) + 3)


def test_weights_before_the_layer_are_named_as_the_cause_of_a_large_influence():
    model = chain(L.Dense(64), rb.layers.MinGRU(2048, return_sequences=True), L.Dense(1))
    with pytest.raises(ValueError, match=r"4\.07 GiB") as error:  # 2,048 × 266,432 doubles
        influence_size(model)
    assert "before the layer" in str(error.value)
    assert influence_size(model, "snap1") == 65 * 4096
    model.layers[0].trainable = False
    assert influence_size(model) == 65 * 4096


@pytest.mark.slow
def test_snap1_is_exact_for_the_last_layer_of_a_stack():
    layers = [kind(3, return_sequences=True) for kind in (rb.layers.MinGRU, rb.layers.LRU)]
    model, x, y = chain(*layers), normal(2, 6, 2), normal(2, 6, 3)
    sparse, exact = gradient(model, "snap1", x, y)[0], exact_gradient(model, x, y)[0]
    assert_close(sparse[2:], exact[2:])
    assert not np.allclose(sparse[0], exact[0])


@pytest.mark.parametrize(("cell", "fault"), [(Mixing, "another's past"), (Clipped, "not linear")])
def test_a_false_claim_is_refused_before_it_is_used(cell, fault):
    model = chain(rb.layers.RNN(cell(), return_sequences=True))
    for method in "rtrl", "snap1":
        with pytest.raises(ValueError, match=fault):
            influence_size(model, method)
    with use_policy(Parallel()), pytest.raises(ValueError, match=fault):
        model(normal(2, 5, 2))


@pytest.mark.parametrize("name", ["lru", "min_gru"])
def test_the_parallel_scan_equals_numpy_and_has_the_gradient_of_the_loop(name):
    layer = catalogue.make(name)
    x, state = tf.constant(catalogue.X), list(map(tf.constant, catalogue.random_state(layer)))

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch((x, state))
            outputs = layer(x, initial_state=state, mask=tf.constant(MASK))
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
        return list(outputs), tape.gradient(loss, [x, *state, *layer.trainable_weights])

    with use_policy(Parallel()):
        any_length = [tf.TensorSpec((None, None, 2), x.dtype)]
        outputs, found = (tf.function(run, any_length) if name == "min_gru" else run)(x)
    assert_close(outputs, networks.call(layer, catalogue.X, MASK, [s.numpy() for s in state]))
    assert_close(found, run(x)[1])


@pytest.mark.parametrize("gpu", [False, True])
def test_a_gpu_gets_no_loop_over_steps(gpu, monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: gpu)
    with use_policy(UnrollPolicy(xla=True)):
        traced = tf.function(catalogue.make("min_gru")).get_concrete_function(normal(2, 9, 2))
    assert ("While" not in str(traced.graph.as_graph_def())) == gpu


def test_an_lru_starts_on_its_ring_with_unit_gain():
    layer = rb.layers.LRU(4000, min_radius=0.5, max_radius=0.9, max_phase=0.1)
    layer.build((None, None, 1))
    nu, theta, log_gamma = layer.get_weights()[1:4]
    squares = np.exp(-2 * np.exp(nu))
    assert_close(np.quantile(squares, [0, 0.5, 1]), [0.25, 0.53, 0.81], 0.01)
    assert_close([np.exp(2 * log_gamma), np.exp(theta).max()], [1 - squares, 0.1], 1e-3)
    with pytest.raises(ValueError, match=r"min_radius=0\.9, max_radius=0\.5"):
        rb.layers.LRU(4, max_radius=0.5)
