import keras
import numpy as np
import pytest
from reference import networks
from reference.catalogue import LAYERS, X, make, random_state, shared
from reference.tools import assert_close

pytestmark = pytest.mark.parametrize("name", LAYERS)


def test_outputs_and_states_equal_numpy(name):
    layer = shared(name)
    assert_close(layer(X), networks.call(layer, X), 1e-12)


def test_initial_state_is_used(name):
    layer = shared(name)
    state = random_state(layer)
    assert_close(layer(X, initial_state=state), networks.call(layer, X, None, state), 1e-12)


@pytest.mark.parametrize("steps", [0, 1])
def test_shortest_sequences(name, steps):
    layer = shared(name)
    x, state = X[:, :steps], random_state(layer)
    assert_close(layer(x, initial_state=state), networks.call(layer, x, None, state), 1e-12)


@pytest.mark.parametrize("sequences", [False, True])
def test_symbolic_shapes_are_the_real_ones(name, sequences):
    layer = make(name, return_sequences=sequences)
    symbolic = layer(keras.Input(batch_shape=X.shape, dtype="float64"))
    assert [y.shape for y in symbolic] == [np.shape(y) for y in networks.call(layer, X)]
    assert {y.dtype for y in symbolic} == {"float64"}
