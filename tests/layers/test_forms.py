"""The loop takes other forms on a GPU, on several cores, at batch size 1, for large weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, hide, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook import _compat
from keras_rnnbook.engines import loop_passes, segments, sharding, use_policy
from keras_rnnbook.engines.policy import COMPILED, PLAIN
from keras_rnnbook.ops import device

pytestmark = pytest.mark.usefixtures("float64")
L = rb.layers


def derivatives(layer, x, mask=None, spec=None):
    """The outputs in training, and the gradients of some function of them, from a new trace."""

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            ys = keras.tree.flatten(layer(x, mask=mask, training=True))
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in ys)
        return ys, tape.gradient(loss, [x, *(w.value for w in layer.trainable_weights)])

    seeds = [(v, v.numpy()) for v in layer.non_trainable_variables]
    result = tf.function(run, spec and [spec], autograph=False)(tf.constant(x))
    for variable, value in seeds:
        variable.assign(value)
    return result


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("steps", "masked", "known"), [(7, True, True), (8, False, True), (19, False, False)]
)
def test_the_form_for_a_gpu_gives_the_gradients_of_stock_keras(monkeypatch, steps, masked, known):
    options = {"return_sequences": True, "return_state": True}
    ours, stock = (randomise(kind(3, **options), 2) for kind in (L.SRN, keras.layers.SimpleRNN))
    x = normal(4, steps, 2)
    mask = tf.constant(normal(4, steps) > -0.3) if masked else None
    expected = derivatives(stock, x, mask)
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    spec = None if known else tf.TensorSpec((None, None, 2), tf.float64)
    assert_close(derivatives(ours, x, mask, spec), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["bptt", "rtrl", "snap1", rb.BPTT(truncate=12)], ids=str)
def test_fit_learns_the_same_in_the_form_for_a_gpu(monkeypatch, gradient):
    lengths = [3, 21, 40, 150]
    x, y = ([normal(n, width) for n in lengths] for width in (2, 1))
    x[1][5:9] = np.nan

    kind = L.LSTM if gradient == "bptt" else L.SRN  # One case has two state tensors.

    def fitted():
        layers = [L.MaskNaN(), kind(2, return_sequences=True)]
        model = randomise(rb.Sequential([keras.Input((None, 2)), *layers, keras.layers.Dense(1)]))
        model.compile(keras.optimizers.SGD(0.5), "mse", gradient=gradient)
        history = model.fit(rb.batches(x, y, 2, shuffle=False), verbose=0)
        return model.get_weights(), history.history["loss"]

    expected = fitted()
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    assert_close(fitted(), expected, 1e-9)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make", "batch_size"),
    [
        (lambda: L.GRU(3, return_sequences=True, return_state=True), 4),
        (lambda: L.NARX(1, 2, 3, 2, return_state=True), None),
        (lambda: L.LSTM(3, recurrent_dropout=0.3, seed=1), None),
    ],
    ids=["GRU", "NARX", "LSTM"],
)
def test_segments_give_what_the_whole_loop_gives(monkeypatch, make, batch_size):
    layer, x = randomise(make(), 2, scale=0.3), normal(4, 11, 2)
    mask = normal(4, 11) > -0.5
    mask[:, 7:] = False  # The last segment has no valid time step.
    monkeypatch.setattr(segments, "_CPU_LENGTHS", [4])
    spec = tf.TensorSpec((batch_size, None, 2), tf.float64)
    for given in (None, tf.constant(mask)):
        assert_close(derivatives(layer, x, given, spec), derivatives(layer, x, given), 1e-12)


@pytest.mark.parametrize(
    ("steps", "values_per_step", "length"),
    [(0, 1, 32), (32, 1, 32), (33, 1, 128), (10**6, 1, 2048), (999, 2**11, 128), (999, 2**20, 32)],
)
def test_a_segment_grows_with_the_sequences_while_it_stays_small(steps, values_per_step, length):
    assert segments._choose_length(steps, values_per_step) == length
    assert int(segments._choose_length(tf.constant(steps), values_per_step)) == length
    assert int(segments._choose_length(steps, tf.constant(values_per_step))) == length


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("batch_size", "cores"), [(17, 2), (24, 3)])
def test_a_batch_shared_among_cores_gives_what_it_gives_whole(monkeypatch, batch_size, cores):
    options = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1}
    layer = randomise(L.SRN(4, return_sequences=True, return_state=True, **options), 2)
    mask = normal(batch_size, 6) > -0.5
    x, counts, share = normal(batch_size, 6, 2), [], sharding.sharded_unroll
    expected = derivatives(layer, hide(x, mask), tf.constant(mask))

    def noted(inputs, **given):
        counts.append(given["num_shards"])
        return share(inputs, **given)

    monkeypatch.setattr(device, "count_cores", lambda: cores)
    monkeypatch.setattr(sharding, "_MIN_SHARD_STATE_VALUES", 1)
    monkeypatch.setattr(sharding, "sharded_unroll", noted)
    assert_close(derivatives(layer, hide(x, mask), tf.constant(mask)), expected, 1e-12)
    assert counts == [cores]


def centred(x):
    return tf.tanh(x - tf.reduce_mean(x, 0))


class CentredCell(keras.layers.SimpleRNNCell):
    def call(self, x, states, training=False):
        h = centred(super().call(x, states)[0])
        return h, [h]


@pytest.mark.parametrize("cell", [lambda: CentredCell(3), lambda: rb.cells.SRNCell(3, centred)])
def test_a_batch_stays_whole_where_a_users_code_may_mix_its_elements(monkeypatch, cell):
    layer, x = randomise(L.RNN(cell()), 2), normal(16, 4, 2)
    expected = derivatives(layer, x)
    monkeypatch.setattr(device, "count_cores", lambda: 2)
    monkeypatch.setattr(sharding, "_MIN_SHARD_STATE_VALUES", 1)
    assert_close(derivatives(layer, x), expected, 1e-12)


@pytest.fixture
def fused_loops(monkeypatch):
    """A list that gains an entry for each loop that is traced as one kernel."""
    calls, fuse = [], _compat.as_one_kernel
    monkeypatch.setattr(_compat, "as_one_kernel", lambda body: calls.append(body) or fuse(body))
    return calls


@pytest.mark.parametrize("layer", [lambda: L.SRN(512), lambda: L.SRN(3, "sparsemax")])
def test_large_weights_and_unknown_activations_are_not_fused(fused_loops, layer):
    layer = randomise(layer(), 2)
    with use_policy(COMPILED):
        traced = tf.function(layer, autograph=False)
        traced.get_concrete_function(tf.TensorSpec((1, 6, 2), tf.float64))
    assert not fused_loops


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: L.NARX(1, 150, 500, (200,)),
        lambda: L.LSTM(255, layer_norm=True, return_sequences=True),
    ],
)
def test_batch_size_one_in_one_kernel_gives_what_the_plain_loop_gives(fused_loops, layer):
    layer, x = randomise(layer(), 2, scale=0.05), normal(1, 6, 2)
    mask = tf.constant([[1, 0, 1, 1, 1, 0]]) > 0
    with use_policy(PLAIN):
        expected = derivatives(layer, x, mask)
    assert_close(derivatives(layer, x, mask), expected, 1e-9)
    assert len(fused_loops) == 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"gradient": "rtrl"}], ids=str)
def test_large_products_and_sums_around_one_kernel_stay_outside_it(options):
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")  # XLA hands no float64 to a library.
    x, y = (normal(1, 300, n, dtype="float32") for n in (40, 1))
    x[0, 280:] = np.nan

    def fitted(**options):
        layers = [L.MaskNaN(), keras.layers.Dense(40), L.LSTM(32, return_sequences=True)]
        model = rb.Sequential([keras.Input((None, 40)), *layers, keras.layers.Dense(1)])
        randomise(model, scale=0.2).compile(keras.optimizers.SGD(1.0), "mse", **options)
        model.train_on_batch(x, y)
        return model.get_weights()

    assert_close(fitted(**options), fitted(jit_compile=False))


def test_large_weights_as_the_left_operand_give_the_gradients_of_stock_keras(monkeypatch):
    monkeypatch.setattr(loop_passes, "_LARGE_MATRIX_SIZE", 1)
    options = {"reset_after": False, "return_sequences": True}
    ours, stock = (randomise(s.GRU(3, **options), 2) for s in (L, keras.layers))
    x = normal(4, 5, 2)
    assert_close(derivatives(ours, x), derivatives(stock, x), 1e-9)
