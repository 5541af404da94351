"""A subclassed model or block is traced into a graph, and held to its own `call`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import assert_close, in_chunks, normal, randomise, streamed
from training.support import gradient

import keras_rnnbook as rb


class Block(keras.Layer):
    def __init__(self, gru, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.gru = layers.Conv1D(3, 2, padding="causal"), gru(3, return_sequences=True)

    def call(self, x, state=None):
        h = self.conv(x)
        return h + self.gru(h, initial_state=state)


class Net(keras.Model):
    def __init__(self, gru=layers.GRU):
        super().__init__()
        self.embed, self.block = layers.Embedding(9, 2), Block(gru)
        self.drop, self.head = layers.Dropout(0.5), layers.Dense(2)

    def call(self, inputs, training=False):
        h = self.block(self.embed(inputs["ids"]))
        if training:
            h = self.drop(h, training=training)
        return self.head(ops.concatenate([ops.max(h, axis=1), inputs["static"]], axis=1))


def data(steps=6):
    return {"ids": np.arange(2 * steps).reshape(2, -1) % 9, "static": normal(2, 3, dtype="float32")}


def built(model, x):
    model(x)
    return randomise(model)


def test_a_subclass_converts_with_its_blocks_and_its_dropout(tmp_path):
    stock, x = built(Net(), data()), data(9)
    rb.convert(stock).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(model(x), stock(x))
    assert not np.allclose(model(x, training=True), stock(x))
    assert_close(rb.Stream(model)(x), stock(x))


@pytest.mark.slow
def test_a_subclass_on_our_layers_streams_as_it_is_and_keeps_its_states_names(tmp_path):
    model, x = built(Net(rb.layers.GRU), data()), data(9)
    (stream := rb.Stream(model))(x | {"ids": x["ids"][:, :4]})
    stream.save(tmp_path / "state")
    resumed = rb.Stream.load(tmp_path / "state", model)
    assert_close(resumed(x | {"ids": x["ids"][:, 4:]}), model(x))
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5


@pytest.mark.slow
def test_a_subclass_trains_window_by_window():
    class Tagger(rb.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.drop = layers.Conv1D(2, 3, strides=2), layers.Dropout(0.0)
            self.gru = rb.layers.GRU(2, return_sequences=True)

        def call(self, x):
            return self.gru(self.drop(self.conv(x)))

    model, x, y = built(Tagger(), normal(2, 5, 2)), normal(2, 7, 2), normal(2, 3, 2)
    assert_close(*(gradient(model, m, x, y)[0] for m in (rb.BPTT(truncate=8), "bptt")))


class Forecaster(keras.Model):
    """One cell serves a layer, and then a loop written by hand."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = layers.LSTM(3, return_state=True), layers.Dense(2)

    def call(self, x):
        h, *state = self.lstm(x)
        first = self.head(h)
        return ops.stack([first, self.head(self.lstm.cell(first, state)[0])], axis=1)


def test_a_shared_cell_stays_shared(tmp_path):
    stock, x = built(Forecaster(), normal(2, 4, 2)), normal(2, 6, 2, dtype="float32")
    folder = rb.export.to_saved_model(stock, tmp_path / "served").path
    assert_close(tf.saved_model.load(folder).signatures["serving_default"](input=x), stock(x))
    rb.convert(stock).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert len(model.weights) == len(stock.weights)
    assert_close(model(x), stock(x))


def test_a_recurrent_layer_within_time_distributed_converts():
    inner, x = layers.TimeDistributed(layers.LSTM(3)), normal(2, 4, 5, 2)
    stock = randomise(keras.Sequential([keras.Input((4, 5, 2)), inner, layers.GRU(2)]))
    model = rb.convert(stock)
    assert isinstance(model.layers[0].layer, rb.layers.LSTM)
    assert_close(in_chunks(rb.Stream(model), x, [1])[-1], stock(x))


def test_layers_that_keras_cannot_make_from_a_config_convert():
    class Gain(keras.Layer):
        def __init__(self, size):
            super().__init__()
            self.gain = self.add_weight((size,))

        def call(self, x):
            return x * self.gain

        def compute_output_shape(self, shape):
            return shape

    class Residual(keras.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return x + self.inner(x)

    gain, x = Gain(2), normal(2, 5, 2)
    stock = randomise(keras.Sequential([keras.Input((None, 2)), gain, Residual(layers.Dense(2))]))
    gain.trainable = False
    model = rb.convert(stock)
    assert isinstance(model.layers[1], rb.Model)  # which can be saved
    assert_close(model(x), stock(x))
    assert (model.layers[0].name, len(model.trainable_weights)) == (gain.name, 2)
    wrapped = keras.Sequential([keras.Input((5, 2)), layers.TimeDistributed(gain)])
    assert_close(rb.convert(wrapped)(x), wrapped(x))


def model_with(body):
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.memory, self.gain = rb.layers.TDNN(2, 1), self.add_weight((2,))

        def call(self, x, training=False):
            return body(self, self.memory(x), training)

    return built(Custom(), normal(2, 4, 2))


UNTRACEABLE = {
    "cannot be traced": lambda self, h, training: tf.tanh(h),
    "variable outside any layer": lambda self, h, training: h * self.gain,
    "variable outside": lambda self, h, training: h @ ops.transpose(self.memory.cell.kernel[:2]),
}


@pytest.mark.parametrize("cause", UNTRACEABLE)
def test_what_a_graph_cannot_hold_is_refused_with_a_way_that_works(cause, tmp_path):
    model = model_with(UNTRACEABLE[cause])
    for use in rb.Stream, rb.convert:
        with pytest.raises(ValueError, match=f"{cause}.*export"):
            use(model)
    assert rb.export.to_onnx(model, tmp_path / "m.onnx").error < 1e-5


def test_work_that_is_done_in_training_only_streams_but_does_not_convert():
    model, x = model_with(lambda self, h, training: 2 * h if training else h), normal(2, 5, 2)
    assert_close(streamed(rb.Stream(model), x, [2]), model(x))
    with pytest.raises(ValueError, match="in training"):
        rb.convert(model)


def test_a_length_that_the_trace_has_frozen_is_noticed():
    with pytest.raises(ValueError, match="step by step"):
        rb.Stream(model_with(lambda self, h, training: ops.sum(h, axis=1) / h.shape[1]))
