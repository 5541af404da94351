"""RTRL's gradient is BPTT's. Blocks are short, so the influence matrix is really carried."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from training.support import (
    assert_close,
    chain,
    exact_gradient,
    gradient,
    normal,
    randomised,
)

import keras_rnnbook as rb

pytestmark = pytest.mark.usefixtures("float64")

TOKENS = np.array([[1, 4, 0, 2, 3], [0, 3, 1, 0, 0], [0, 0, 0, 0, 0]])


def check(model, x, y, weights=None, block=1, **options):
    expected, expected_logs = exact_gradient(model, x, y, weights, **options)
    actual, logs = gradient(model, rb.RTRL(block=block), x, y, weights, **options)
    assert [g.any() for g in expected] == [w.trainable for w in model.weights]
    assert_close(actual, expected)
    assert_close(logs, expected_logs)


class Leaky(rb.cells.Cell):
    """Two pieces of state of unequal widths, a weight used elementwise and a sublayer."""

    state_size = (2, 3)

    def build(self, input_shape):
        self.leak = self.add_weight(shape=(1,))
        self.feedback = self.add_weight(shape=(3, 2))
        self.inner = layers.Dense(3, "tanh")
        self.inner.build((None, input_shape[-1] + 2))

    def step(self, weights, projected, state):
        h, memory = state
        memory = weights[self.leak] * memory + self.inner(tf.concat([projected, h], 1))
        return [tf.sin(weights.dot(memory, self.feedback)), memory]


def test_gated_stack_with_masks_missing_targets_step_weights_and_regularisers():
    model = chain(
        rb.layers.MaskNaN(),
        layers.Dense(2, "tanh", kernel_regularizer=keras.regularizers.L1L2(l1=0.01)),
        rb.layers.LSTM(2, return_sequences=True, recurrent_regularizer="l2"),
        layers.LayerNormalization(epsilon=0.5),
        rb.layers.SRN(2, return_sequences=True),
        layers.TimeDistributed(layers.Dense(2)),
    )
    x, y = normal(3, 7, 2), normal(3, 7, 2, seed=1)
    x[0, :2] = x[0, 4] = x[1, 5:] = x[2] = y[1, 2, 0] = y[2] = np.nan
    check(model, x, y, abs(normal(3, 7)), block=3, loss="huber", metrics=["mae"])


@pytest.mark.slow
def test_projected_lstm_with_recurrent_dropout():
    lstm = rb.layers.LSTM(3, proj_size=2, recurrent_dropout=0.3, seed=1, return_sequences=True)
    check(chain(lstm), normal(2, 7, 2), normal(2, 7, 2, seed=1), block=2)


@pytest.mark.slow
def test_tdnn_closed_narx_and_a_frozen_layer():
    model = chain(
        rb.layers.TDNN(2, [0, 2]),
        rb.layers.SRN(2, return_sequences=True, trainable=False),
        rb.layers.NARX(1, 1, 2, hidden_units=(2,)),
    )
    check(model, normal(2, 7, 2), normal(2, 7), abs(normal(2)), block=2, loss="log_cosh")


@pytest.mark.slow
def test_branches_shared_weights_a_static_input_and_several_outputs():
    x, context = keras.Input((None, 2), name="x"), keras.Input((2,), name="context")
    shared = rb.layers.SRN(2, return_sequences=True, activity_regularizer="l2")
    first = shared(x, initial_state=[layers.Dense(2)(context)])
    joined = layers.Add()([first, shared(first * x)])
    outputs = {"each": layers.Dense(1)(joined), "all": layers.GlobalAveragePooling1D()(joined)}
    model = randomised(rb.Model({"x": x, "context": context}, outputs))
    check(
        model,
        {"x": normal(2, 5, 2), "context": normal(2, 2)},
        {"each": normal(2, 5, 1) > 0, "all": normal(2, 2, seed=1)},
        {"each": abs(normal(2, 5)), "all": abs(normal(2))},
        loss={"each": keras.losses.BinaryCrossentropy(from_logits=True), "all": "mae"},
        loss_weights={"each": 0.3, "all": 2.0},
    )


@pytest.mark.slow
def test_own_cell_and_own_loss_after_a_causal_convolution():
    def quartic(y, y_pred):
        return tf.reduce_sum((y - y_pred) ** 4, axis=-1)

    model = chain(
        layers.Conv1D(2, 2, padding="causal"), rb.layers.RNN(Leaky(), return_sequences=True)
    )
    check(model, normal(1, 5, 2), normal(1, 5, 2, seed=1), loss=quartic)


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, 8])
def test_dilated_and_strided_convolutions_under_padding(block):
    """In a block of eight hops, the batch elements take turns."""
    model = chain(
        rb.layers.MaskNaN(),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2, activation="tanh"),
        layers.Conv1D(2, 3, strides=2),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=3),
    )
    x, y = normal(2, 40, 2), normal(2, 19, 2, seed=1)
    x[1, 25:] = np.nan
    check(model, x, y, block=block)


@pytest.mark.slow
def test_dropout_and_loss_scaling():
    model = chain(
        layers.GaussianNoise(0.3, seed=1),
        rb.layers.SRN(4, return_sequences=True, dropout=0.3, recurrent_dropout=0.3, seed=2),
        layers.Dropout(0.3, seed=3),
        layers.Dense(1),
    )
    x, y = normal(3, 5, 2), normal(3, 5, 1)
    expected, logs = exact_gradient(model, x, y)
    scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    assert_close(gradient(model, rb.RTRL(block=2), x, y, optimizer=scaling)[0], expected)
    assert logs["loss"] != pytest.approx(np.mean((model(x) - y) ** 2), rel=1e-2)


@pytest.mark.slow
def test_classifier():
    model = rb.models.SequenceClassifier(
        rb.layers.SRN(2), 3, vocabulary_size=5, embedding_dim=2, pooling="mean"
    )
    loss = "sparse_categorical_crossentropy"
    check(randomised(model), TOKENS, np.array([2, 0, 1]), loss=loss, metrics=["accuracy"])


@pytest.mark.slow
def test_tagger_on_a_stacked_layer_with_an_ignored_class():
    gru = rb.layers.GRU(3, reset_after=False, layer_norm=True)
    stack = rb.layers.Stacked([rb.layers.SRN(2), gru])
    model = rb.models.SequenceTagger(stack, 3, vocabulary_size=5, embedding_dim=2)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    check(randomised(model), TOKENS, TOKENS % 4 - 1, loss=loss)


@pytest.mark.slow
def test_teacher_forced_encoder_decoder():
    sizes = {"source_vocabulary_size": 5, "target_vocabulary_size": 5, "embedding_dim": 2}
    model = rb.models.EncoderDecoder(rb.layers.SRN(3), rb.layers.SRN(2), **sizes)
    target = np.array([[3, 4, 2], [4, 2, 0], [2, 0, 0]])
    check(randomised(model), TOKENS, target, loss="sparse_categorical_crossentropy")


def test_default_block_on_a_long_sequence_and_dropout_whose_mode_the_graph_fixes():
    x = keras.Input((None, 2))
    h = layers.Dropout(0.5, seed=1)(x, training=False)
    model = randomised(rb.Model(x, rb.layers.SRN(1, return_sequences=True)(h)))
    loss = keras.losses.MeanSquaredError(reduction="sum")
    data = normal(1, 2100, 2), normal(1, 2100, 1)  # They take three compiled calls.
    expected, expected_logs = gradient(model, "bptt", *data, loss=loss)
    actual, logs = gradient(model, "rtrl", *data, loss=loss)
    assert_close(actual, expected)
    assert_close(logs, expected_logs)
