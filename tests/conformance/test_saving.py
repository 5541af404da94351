import keras
import pytest
from reference import networks
from reference.catalogue import FEATURES, LAYERS, X, random_state, shared
from reference.tools import MASK, assert_close, hide

import keras_rnnbook as rb


@pytest.mark.parametrize("name", LAYERS)
def test_plain_keras_model_with_a_mask_is_saved_and_loaded(name, tmp_path):
    layer, x = shared(name), keras.Input((None, FEATURES), dtype="float64")
    keras.Model(x, layer(rb.layers.MaskNaN(dtype="float64")(x))).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[-1]) is type(layer)
    assert_close(loaded.get_weights(), layer.get_weights(), 0)
    # One time step needs no compiled loop, and from a random state it uses every weight.
    x, state = X[:, :1], random_state(layer)
    assert_close(loaded.layers[-1](x, state), networks.call(layer, x, None, state), 1e-12)
    if name == "stacked":
        assert_close(loaded(hide(X)), networks.call(layer, X, MASK), 1e-12)
