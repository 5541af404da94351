"""A stream gives what the model's own `call` gives, or is refused by name."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from reference.tools import MASK, assert_close, hide, normal, randomise, streamed
from training.support import chain, gradient

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, SRN, TDNN, MaskNaN

X, Y = normal(5, 7, 2, dtype="float32"), normal(5, 7, 1, dtype="float32")
SEQ = {"return_sequences": True}
SOUND = {
    "square": ops.square,
    "softmax": lambda x: ops.softmax(x, -1),
    "log": lambda x: ops.log(x * x + 1),
}
UNSOUND = {
    "centred": lambda x: x - ops.mean(x, 1, keepdims=True),
    "earlier": lambda x: ops.cumsum(x, 1),
    "position": lambda x: x + ops.cast(ops.arange(ops.shape(x)[1]), x.dtype)[:, None],
    "batch_mean": lambda x: x - ops.mean(x, 0, keepdims=True),
    "batch_index": lambda x: x * ops.cast(ops.arange(ops.shape(x)[0]), x.dtype)[:, None, None],
    "large_values": lambda x: x / ops.maximum(ops.max(x, 1, keepdims=True) / 100, 1),
}


def declared(function, name="it"):
    layer = layers.Lambda(function, lambda shape: shape, name=name)
    layer.per_step = True
    return layer


def nested(function, name):
    class Own(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return function(super().call(inputs, training=training, mask=mask))

    return Own([layers.Dense(2)], name=name)


def subclass(function, name):
    class Own(GRU):
        def call(self, sequences, initial_state=None, mask=None, training=None):
            return function(super().call(sequences, initial_state, mask, training))

    return Own(2, name=name, **SEQ)


PLACES = {
    "declared": declared,
    "activation": lambda function, name: layers.Dense(2, function, name=name),
    "subclass": subclass,
    "nested": nested,
}
AROUND = [lambda: layers.Dense(2, "relu"), lambda: TDNN(2, 1), lambda: layers.Activation("tanh")]


@pytest.mark.slow
@settings(max_examples=16, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(PLACES)),
    st.sampled_from([*SOUND, *UNSOUND]),
    st.lists(st.sampled_from(AROUND), max_size=2),
    st.integers(0, 2),
)
def test_users_code_anywhere_in_a_chain(place, function, around, at):
    parts = [make() for make in around]
    parts.insert(at, PLACES[place]((SOUND | UNSOUND)[function], "culprit"))
    model = chain(*parts)
    if function in SOUND:
        assert_close(streamed(rb.Stream(model), X, [1, 4]), model(X))
    else:
        with pytest.raises(ValueError, match="culprit"):
            rb.Stream(model)


class Conditioned(SRN):
    """Widens its input, starts from a learned state, and scales its output."""

    def build(self, shape):
        super().build((*shape[:2], 2 * shape[2]))
        self.start = self.add_weight(shape=(1, self.units))

    def compute_output_spec(self, sequences, **_):
        return keras.KerasTensor((*sequences.shape[:2], self.units), sequences.dtype)

    def call(self, sequences, mask=None, training=None):
        start = ops.repeat(self.start, ops.shape(sequences)[0], axis=0)
        x = ops.concatenate([sequences, sequences**2], axis=2)
        return 3 * super().call(x, [start], mask, training)


class InUnits(rb.Sequential):
    def call(self, inputs, training=None, mask=None):
        return 10 * super().call(inputs, training=training, mask=mask) + inputs[..., :1]


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", ["layer", "model"])
def test_an_overridden_call_streams_and_trains_by_rtrl(kind):
    if kind == "layer":
        model, x = chain(MaskNaN(), Conditioned(1, dropout=0.3, **SEQ)), hide(normal(5, 7, 2))
    else:
        model, x = randomise(InUnits([keras.Input((None, 2)), SRN(1, **SEQ)])), normal(5, 7, 2)
    assert_close(streamed(rb.Stream(model), x, [1, 4]), model(x), 1e-12)
    assert_close(gradient(model, "rtrl", x, Y)[0], gradient(model, "bptt", x, Y)[0], 1e-9)


HIDDEN = {
    "rare_values": lambda x, training: tf.where(x == -999, 0.0, x),
    "gradient": lambda x, training: tf.stop_gradient(x),
    "noise": lambda x, training: tf.nn.dropout(x, 0.5) if training else x,
}


@pytest.mark.parametrize("name", [*HIDDEN, "harmless"])
def test_an_override_is_not_dropped_because_numbers_do_not_show_it(name):
    extra = HIDDEN.get(name, lambda x, training: tf.debugging.check_numerics(x, "input"))

    class Model(rb.Sequential):
        def call(self, inputs, training=None, mask=None):
            return super().call(extra(inputs, training), training=training)

    class Layer(SRN):
        def call(self, sequences, training=None):
            return super().call(extra(sequences, training), training=training)

    model = randomise(Model([keras.Input((None, 2)), SRN(2)], name="own"))
    uses = [rb.Stream, rb.convert, lambda _: chain(rb.layers.Stacked([Layer(2, name="own")]))]
    for use in uses:
        if name in HIDDEN:
            with pytest.raises(ValueError, match="'own'"):
                use(model)
        else:
            assert use(model)(X).shape == (5, 2)


def test_padding_stays_padding_after_a_subclass_that_drops_its_mask():
    class Dropping(SRN):
        def compute_mask(self, inputs, previous_mask):
            return None

    model = chain(MaskNaN(), Dropping(2, **SEQ), top := SRN(1, **SEQ))
    expected = top(chain(MaskNaN(), SRN(2, **SEQ))(hide(X)))
    assert_close([model(hide(X)), streamed(rb.Stream(model), hide(X), [3])], [expected] * 2)


def test_a_cell_that_overrides_step_is_not_taken_for_a_convolution():
    class Halved(rb.cells.TDNNCell):
        def step(self, weights, projected, state):
            h, past = super().step(weights, projected, state)
            return [h / 2, past]

    model, plain = chain(rb.layers.RNN(Halved(2, 1), True)), chain(TDNN(2, 1))
    assert_close([model(X), streamed(rb.Stream(model), X, [1])], [plain(X) / 2] * 2)


def test_an_override_that_would_be_skipped_is_refused():
    class Doubled(rb.cells.SRNCell):
        def call(self, inputs, states, training=False):
            y, states = super().call(inputs, states, training)
            return 2 * y, states

    with pytest.raises(ValueError, match=r"Doubled.*overrides `call`"):
        chain(rb.layers.RNN(Doubled(2)))
    with pytest.raises(ValueError, match="'inner' overrides `call`"):
        chain(rb.layers.Stacked([subclass(ops.square, "inner")]))
    harmless = chain(rb.layers.Stacked([subclass(ops.copy, "inner")]))
    assert_close(harmless(X), chain(GRU(2, **SEQ))(X))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.BatchNormalization(name="it"),
        lambda: layers.SpatialDropout1D(0.5, name="it"),
        lambda: GRU(2, dropout=0.5, name="it"),
    ],
)
def test_a_fixed_training_mode_that_a_stream_cannot_follow(make):
    x = keras.Input((None, 2))
    with pytest.raises(ValueError, match=r"'it'.*training=True"):
        rb.Stream(rb.Model(x, make()(x, training=True)))


def test_monte_carlo_dropout_streams():
    x = keras.Input((None, 2))
    y = rb.Stream(rb.Model(x, layers.Dropout(0.5)(x, training=True)))(np.ones((4, 50, 2)))
    assert set(y.ravel()) == {0, 2}


class InTraining(layers.Layer):
    per_step = True

    def __init__(self, function):
        super().__init__(name="it")
        self.function = function

    def call(self, x, training=False):
        return self.function(x) if training else x


def test_faults_that_show_only_in_training():
    centred = chain(InTraining(UNSOUND["centred"]), SRN(1))
    assert_close(rb.Stream(centred)(X), centred(X))
    with pytest.raises(ValueError, match=r"training mode.*'it'"):
        centred.compile("sgd", "mse", gradient=rb.BPTT(2))
    noisy = chain(InTraining(lambda x: tf.nn.dropout(x, 0.5)), SRN(1))
    noisy.compile("sgd", "mse", gradient=rb.BPTT(2))
    with pytest.raises(ValueError, match="'it' draws noise"):
        noisy.compile("sgd", "mse", gradient="rtrl")

    class Shifted(rb.Sequential):
        def call(self, inputs, training=None, mask=None):
            return super().call(inputs + 1 if training else inputs, training=training)

    with pytest.raises(ValueError, match=r"Shifted.*in training"):
        Shifted([keras.Input((None, 2)), SRN(1)]).compile("sgd", "mse", gradient="rtrl")


def test_random_numbers_in_a_helper_of_a_step():
    helper = tf.function(lambda h: h + tf.random.truncated_normal(tf.shape(h)))
    with pytest.raises(ValueError, match="draws random numbers"):
        chain(SRN(2, helper))(X)


def test_a_restricted_domain_is_no_fault():
    def kelvin(x):
        with tf.control_dependencies([tf.debugging.assert_greater(x, 5000.0)]):
            return tf.math.log(x - 5000)

    model = chain(declared(kelvin), declared(ops.arccosh, "other"), SRN(2, **SEQ))
    x = 5010 + abs(X)
    assert_close(streamed(rb.Stream(model), x, [3]), model(x))


def test_a_mask_input_of_fixed_length_is_a_sequence():
    x, mask = keras.Input((7, 2)), keras.Input((7,), dtype="bool")
    model = randomise(rb.Model([x, mask], GRU(2, **SEQ)(x, mask=mask)))
    assert_close(streamed(rb.Stream(model), [X, MASK], [3]), model([X, MASK]))


def test_a_chaotic_network_is_no_fault():
    wild = keras.initializers.RandomNormal(stddev=1.0, seed=1)
    parts = [layers.Dense(32), SRN(64, recurrent_initializer=wild, **SEQ)]
    model = InUnits([keras.Input((None, 2)), *parts])
    assert_close(rb.Stream(model)(X[:, :1]), model(X[:, :1]), 1e-4)


def test_the_probe_leaves_no_trace():
    class Compiled(layers.Layer):
        per_step = True

        def build(self, shape):
            self.bias = self.add_weight(shape=(2,), initializer="zeros")

        @tf.function(input_signature=[tf.TensorSpec((None, None, 2))])
        def shifted(self, x):
            return x + self.bias

        def call(self, x):
            return self.shifted(x)

        def compute_output_shape(self, shape):
            return shape

    noise = declared(lambda x: x + 0 * tf.random.normal(tf.shape(x)) + 0 * random.random())
    parts = [Compiled(), noise, layers.Dropout(0.5), GRU(2, stateful=True, dropout=0.5)]
    model = rb.Sequential([keras.Input(batch_shape=(5, 7, 2)), *parts])
    parts[-1](X)

    def everything():
        held = [np.array(v) for v in (*model.variables, *parts[-1].states)]
        return held, random.random(), np.random.random(), tf.random.uniform(())

    keras.utils.set_random_seed(1)
    before = everything()
    keras.utils.set_random_seed(1)
    model.compile("sgd", "mse", gradient=rb.BPTT(2))
    assert_close(everything(), before, 0)
    parts[0].bias.assign([1, 2])
    assert_close(parts[0](X), X + np.array([1, 2]))
    assert tf.config.functions_run_eagerly() is False


@pytest.mark.parametrize("gap", [lambda x: x == 0, lambda x: x == -999, ops.isnan])
def test_a_layer_that_fills_gaps_is_sound_only_if_it_needs_no_earlier_step(gap):
    def earlier(x):
        return ops.where(gap(x), ops.concatenate([x[:, :1], x[:, :-1]], 1), x)

    with pytest.raises(ValueError, match=r"'it'.*across steps"):
        rb.Stream(chain(declared(earlier)))
    model = chain(declared(lambda x: ops.where(gap(x), 1.0, x)))
    assert_close(rb.Stream(model)(X), X)
