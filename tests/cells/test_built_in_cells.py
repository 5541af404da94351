import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

X = normal(3, 2, dtype="float32")


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SRN", {}), ("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False})],
    ids=str,
)
def test_one_step_equals_the_equations(kind, options, layer_norm):
    cell = getattr(rb.cells, f"{kind}Cell")(4, layer_norm=layer_norm, **options)
    state = [normal(3, n, seed=i, dtype="float32") for i, n in enumerate(cell.state_size)]
    cell(X, state)
    y, after = randomise(cell)(X, state)
    rows = [networks.stepper(cell)(X[i], [piece[i] for piece in state]) for i in range(3)]
    expected = [np.stack(pieces) for pieces in zip(*rows, strict=True)]
    assert_close([y, *after], [expected[0], *expected])


def test_layer_norm_is_that_of_keras():
    cell = rb.cells.SRNCell(4, activation=None, layer_norm=True)
    kernel, _, bias, gain = randomise(rb.layers.RNN(cell), 2).get_weights()
    norm = keras.layers.LayerNormalization()
    norm.build((None, 4))
    norm.set_weights([gain, bias])
    assert_close(cell(X, [tf.zeros((3, 4))])[0], norm(X @ kernel))


@pytest.mark.parametrize(("flag", "forget"), [(True, 1.0), (False, 0.5)])
def test_unit_forget_bias(flag, forget):
    half = keras.initializers.Constant(0.5)
    cell = rb.cells.LSTMCell(2, unit_forget_bias=flag, bias_initializer=half)
    cell.build((None, 3))
    assert_close(cell.bias, np.repeat([0.5, forget, 0.5, 0.5], 2), 0)


def test_list_of_cells_equals_the_stock_stack():
    ours, stock = (
        layers.RNN([cells.LSTMCell(3), cells.GRUCell(2)], return_state=True)
        for layers, cells in [(rb.layers, rb.cells), (keras.layers, keras.layers)]
    )
    x = normal(3, 4, 2, dtype="float32")
    assert_close(randomise(ours, 2)(x), randomise(stock, 2)(x))


def test_cells_stack_inside_the_stock_layer():
    cells = [rb.cells.LSTMCell(3), rb.cells.TDNNCell(2, 2)]
    stock, x = randomise(keras.layers.RNN(cells), 2), normal(3, 4, 2, dtype="float32")
    assert_close(stock(x), networks.call(rb.layers.RNN(cells), x))


@pytest.mark.parametrize("cells", [[], [keras.layers.Dense], 3])
def test_stack_takes_only_cells(cells):
    with pytest.raises(ValueError, match="Expected a list"):
        rb.cells.StackedCell(cells)


@pytest.mark.parametrize("traced", [False, True])
def test_the_stock_layer_draws_one_dropout_mask_for_a_sequence(traced):
    stock, ours = (
        kind(rb.cells.SRNCell(4, seed=1, dropout=0.5, recurrent_dropout=0.5), return_sequences=True)
        for kind in (keras.layers.RNN, rb.layers.RNN)
    )
    x = normal(3, 5, 2, dtype="float32")
    for layer in stock, ours:
        layer.build(x.shape)
        randomise(layer)
    run = tf.function(stock) if traced else stock
    for _ in range(2):
        assert_close(run(x, training=True), ours(x, training=True))
    assert_close(run(x), ours(x))
