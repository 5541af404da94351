"""A model resets, reads and sets the states of its stateful layers."""

import keras
import numpy as np
import pytest
from keras import layers
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

X = normal(2, 3, 2, dtype="float32")
KEPT = {"stateful": True, "return_sequences": True}


@pytest.fixture
def model():
    stock = layers.Bidirectional(layers.GRU(2, **KEPT), name="stock")
    ours = rb.layers.Bidirectional(rb.layers.SRN(2, **KEPT), name="ours")
    steps = keras.Sequential([stock], name="inner"), ours, rb.layers.LSTM(3, **KEPT, name="last")
    model = randomise(rb.Sequential([keras.Input(batch_shape=X.shape), *steps]))
    model.compile(jit_compile=False)
    return model


def test_a_reset_gives_the_first_outputs_again(model):
    first = model.predict_on_batch(X)
    assert not np.allclose(model.predict_on_batch(X), first)
    model.reset_states()
    assert_close(model.predict_on_batch(X), first)


def test_states_that_are_put_back_give_the_same_outputs(model):
    model.predict_on_batch(X)
    states, second = model.get_states(), model.predict_on_batch(X)
    assert {name: len(x) for name, x in states.items()} == {"inner/stock": 2, "ours": 2, "last": 2}
    model.set_states(states)
    assert_close(model.predict_on_batch(X), second)


@pytest.mark.parametrize(
    ("wrong", "message"), [({"lost": []}, "lost"), ({"last": [np.ones((1, 3))] * 2}, "shapes")]
)
def test_a_wrong_state_changes_none(model, wrong, message):
    with pytest.raises(ValueError, match=message):
        model.set_states({"ours": [np.ones((2, 2))] * 2} | wrong)
    assert not np.any(model.get_states()["ours"])
