"""What the library relies on in Keras's private parts. A new Keras should fail here first."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_rnnbook as rb
from keras_rnnbook import _keras


def two_outputs():
    x = keras.Input((None, 2), name="x")
    h = keras.layers.Dense(3, name="first")(x)
    return rb.Model(x, [h, keras.layers.Dense(2, "softmax", name="second")(h)])


def test_a_mask_that_we_set_is_one_that_keras_reads():
    x = _keras.set_mask(tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(x).numpy().tolist() == [[1.0]]
    assert _keras.get_mask(keras.layers.Masking(5.0)(x + 0)).numpy().tolist() == [[True, False]]


def test_logits_follow_a_prediction():
    y = _keras.map_prediction(tf.identity, keras.activations.softmax(tf.constant([[0.0, 50.0]])))
    loss = keras.losses.sparse_categorical_crossentropy(tf.constant([0]), y)
    assert float(loss[0]) == pytest.approx(50)


def test_the_graph_is_listed_in_order():
    names = [node.operation.name for node in _keras.nodes(_keras.graph_of(two_outputs()))]
    assert names == ["first", "second"]
    assert _keras.graph_of(keras.layers.Dense(1)) is None


def test_an_unnamed_input_goes_by_the_name_of_its_layer():
    layer = keras.layers.InputLayer((2,))
    assert _keras.input_name(layer.output) == layer.name


def test_compiled_losses_and_metrics_are_paired_with_their_outputs():
    model = two_outputs()
    model.compile(
        loss={"second": "mae", "first": "mse"},
        loss_weights={"second": 3.0, "first": 2.0},
        weighted_metrics={"second": ["mse"]},
    )
    y = model(np.ones((1, 2, 2)))
    terms = _keras.compiled_losses(model, y, y)
    assert [(t.output, t.weight, t.tracker.name) for t in terms] == [
        (0, 2.0, "first_loss"),
        (1, 3.0, "second_loss"),
    ]
    assert [(i, weighted) for i, _, weighted in _keras.compiled_metrics(model, y, y)] == [(1, True)]


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    two_outputs().save(path := tmp_path / "model.keras")
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        two_outputs().save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_training_and_validation_on_many_lengths_warn_of_no_retracing(caplog):
    model = rb.Sequential([keras.Input((None, 1)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    sequences = [np.ones((n, 1)) for n in range(1, 6)]
    data = rb.batches(sequences, sequences, batch_size=2, shuffle=False)
    model.fit(data, validation_data=data, verbose=0)
    assert "retracing" not in caplog.text
