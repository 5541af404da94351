"""What looks ahead, or is not known not to, is refused by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, Bidirectional, Stacked


class Dense(layers.Dense):
    """Has a stock layer's name, and computes something else."""

    def call(self, x):
        return super().call(x - ops.mean(x, 1, keepdims=True) * self.kernel[0, 0])


def summary_into_steps(x):
    return x + ops.expand_dims(GRU(4)(x), 1)


REFUSED = {
    "Bidirectional 'it'": lambda x: Bidirectional(GRU(2), name="it")(x),
    "'it' reads the future": lambda x: Stacked([Bidirectional(GRU(2), name="it"), GRU(2)])(x),
    "GRU 'it'": lambda x: GRU(2, go_backwards=True, name="it")(x),
    "LSTM 'it'": lambda x: layers.LSTM(2, go_backwards=True, name="it")(x),
    "Lambda 'it'.*Cumsum": lambda x: layers.Lambda(lambda x: tf.cumsum(x, 1), name="it")(x),
    "Dense 'it' looks across steps": lambda x: Dense(2, name="it")(x),
    "Attention": lambda x: layers.Attention()([x, x]),
    "Flatten": lambda x: layers.Flatten()(x),
    "GroupNormalization": lambda x: layers.GroupNormalization(2)(x),
    "LayerNormalization": lambda x: layers.LayerNormalization(axis=[1, 2])(x),
    "Softmax": lambda x: layers.Softmax(axis=1)(x),
    "Concatenate": lambda x: layers.Concatenate(axis=-2)([x, x]),
    "PReLU": lambda x: layers.PReLU()(x),
    "Mean": lambda x: x - ops.mean(x, keepdims=True),
    "Cumsum": lambda x: ops.cumsum(x, 1),
    "GetItem": lambda x: x[:, ::-1],
    "Add": lambda x: x + np.ones((4, 4), "float32"),
    "sums up a whole sequence": summary_into_steps,
    "whole sequence": lambda x: GRU(2)(x, initial_state=GRU(2)(x)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_graph_that_is_not_causal(message):
    x = keras.Input((4, 4))
    model = rb.Model(x, REFUSED[message](x))
    with pytest.raises(ValueError, match=message):
        rb.Stream(model)


def test_model_that_is_not_built():
    with pytest.raises(ValueError, match=r"keras\.Input"):
        rb.Stream(rb.Sequential([GRU(2)]))


def test_model_without_a_time_axis():
    with pytest.raises(ValueError, match="time axis"):
        rb.Stream(rb.Sequential([keras.Input((3,)), layers.Dense(2)]))


def test_encoder_decoder():
    model = rb.models.EncoderDecoder(GRU(2), GRU(2), source_features=1, target_features=1)
    with pytest.raises(ValueError, match="separately"):
        rb.Stream(model)
