import keras
import pytest
from reference import networks
from reference.catalogue import FEATURES, LAYERS, X, shared
from reference.tools import MASK, assert_close, hide

import keras_rnnbook as rb


@pytest.mark.parametrize("name", LAYERS)
def test_plain_keras_model_with_a_mask_is_saved_and_loaded(name, tmp_path):
    layer, x = shared(name), keras.Input((None, FEATURES), dtype="float64")
    keras.Model(x, layer(rb.layers.MaskNaN(dtype="float64")(x))).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[-1]) is type(layer)
    assert_close(loaded(hide(X)), networks.call(layer, X, MASK), 1e-12)
