import keras
import pytest
from reference import networks
from reference.catalogue import CELLS, FEATURES, X
from reference.tools import MASK, assert_close, randomise


@pytest.mark.parametrize("name", CELLS)
def test_cell_runs_in_the_stock_layer_with_a_mask(name):
    cell = CELLS[name]("float64")
    layer = keras.layers.RNN(cell, return_sequences=True, return_state=True, dtype="float64")
    randomise(layer, FEATURES)
    assert_close(layer(X, mask=MASK), networks.call(layer, X, MASK), 1e-12)


@pytest.mark.parametrize("name", CELLS)
def test_stock_layer_reports_the_shapes_of_the_cells_states(name):
    cell = CELLS[name]("float32")
    cell.build((None, FEATURES))  # A delay line has no size until then.
    layer = keras.layers.RNN(cell, return_state=True)
    _, *states = layer(keras.Input((None, FEATURES)))
    assert [piece.shape[1] for piece in states] == networks.state_sizes(layer)
