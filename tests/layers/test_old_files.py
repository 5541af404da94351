"""Files with the configs that Keras 2 wrote load onto this library's layers."""

import json

import h5py
import keras
import pytest
from keras import layers
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

OURS = {name: getattr(rb.layers, name) for name in ("GRU", "LSTM", "RNN", "Bidirectional")}
OURS["SimpleRNN"] = rb.layers.SRN
STOCK = {
    "GRU": lambda: layers.GRU(2),
    "LSTM": lambda: layers.LSTM(2),
    "SimpleRNN": lambda: layers.SimpleRNN(2),
    "RNN": lambda: layers.RNN(layers.GRUCell(2)),
    "Bidirectional": lambda: layers.Bidirectional(layers.LSTM(2)),
}


def saved_as_by_keras_2(layer, path, time_major):
    def aged(config):
        config.pop("backward_layer", None)
        return config | {"time_major": time_major} if "unroll" in config else config

    model = randomise(keras.Sequential([keras.Input((None, 3)), layer]))
    model.save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"], object_hook=aged)
        file.attrs["model_config"] = json.dumps(config)
    return model


@pytest.mark.parametrize("name", STOCK)
def test_a_batch_major_layer_loads(name, tmp_path):
    stock, x = saved_as_by_keras_2(STOCK[name](), tmp_path / "m.h5", False), normal(2, 1, 3)
    loaded = keras.saving.load_model(tmp_path / "m.h5", OURS)
    assert type(loaded.layers[0]) is OURS[name]
    assert_close(loaded.get_weights(), stock.get_weights(), 0)
    assert_close(loaded(x), stock(x))


def test_a_time_major_layer_is_refused(tmp_path):
    saved_as_by_keras_2(layers.GRU(2), tmp_path / "m.h5", True)
    with pytest.raises(ValueError, match=r"time_major=True.*load_weights"):
        keras.saving.load_model(tmp_path / "m.h5", OURS)
