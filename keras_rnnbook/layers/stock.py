"""Converts stock Keras recurrent layers and cells to this library's."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any

import keras

from keras_rnnbook import _checks, _compat, cells
from keras_rnnbook._types import Config
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.keras_cells import inspect_keras_cell
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.subclasses import stock_class

# Takes the cell of a stock layer, and returns the cell that the converted layer is to run.
CellConverter = Callable[[keras.Layer], keras.Layer]

_LAYER_CLASSES: dict[type, type[RNN]] = {
    keras.layers.SimpleRNN: SRN,
    keras.layers.LSTM: LSTM,
    keras.layers.GRU: GRU,
}
_CELL_CLASSES: dict[type, type[cells.Cell]] = {
    keras.layers.SimpleRNNCell: cells.SRNCell,
    keras.layers.LSTMCell: cells.LSTMCell,
    keras.layers.GRUCell: cells.GRUCell,
}
_STEPS_ARE_NOT_VECTORS = "Its steps are not vectors."


def is_stock_recurrent(layer: keras.Layer) -> bool:
    """Return whether this is one of Keras's own recurrent layers, or a subclass of one."""
    return isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)


def find_conversion_obstacle(layer: keras.Layer) -> str | None:
    """Return a sentence on why a stock recurrent layer cannot be converted, or None if it can."""
    stock = stock_class(layer)
    if stock is None:
        return "A subclass may compute anything."
    if stock is keras.layers.Bidirectional:
        parts = [layer.forward_layer, layer.backward_layer]
    else:
        parts = [layer.cell]
    if stock is not type(layer) and len(layer.weights) > sum(len(x.weights) for x in parts):
        return "It has weights beside those of its cell."
    if stock is keras.layers.Bidirectional:
        if layer.forward_layer.go_backwards:
            return "Its forward layer reads backwards."
        obstacle = find_conversion_obstacle(layer.forward_layer)
        return obstacle or find_conversion_obstacle(layer.backward_layer)
    if stock not in (*_LAYER_CLASSES, keras.layers.RNN):
        return _STEPS_ARE_NOT_VECTORS  # Keras's other recurrent layers are convolutional.
    if _is_convertible_cell(layer.cell):
        return None
    try:
        shape = _compat.built_shapes(layer)[0]
        if len(shape) != 3 or not isinstance(shape[-1], int):
            return _STEPS_ARE_NOT_VECTORS
        inspect_keras_cell(KerasCellAdapter(layer.cell), shape[-1])
    except Exception as error:  # A user's cell may raise anything.
        return str(error)
    return None


def convert_stock_layer(
    layer: keras.Layer, convert_cell: CellConverter | None = None
) -> Recurrent | None:
    """Return an unbuilt layer that computes what the stock one does, or None if there is none.

    By default, a cell that `convert_stock_cell` cannot convert is shared by the two layers.
    """
    if not is_stock_recurrent(layer) or find_conversion_obstacle(layer):
        return None
    if isinstance(layer, keras.layers.Bidirectional):
        return _convert_bidirectional(layer, convert_cell)
    if layer.zero_output_for_mask and not layer.return_sequences:
        raise ValueError(
            f"Cannot convert {_checks.describe(layer)}: with `zero_output_for_mask=True` and "
            "`return_sequences=False` padding erases its output. Turn the former off."
        )
    # A cell that a graph also calls by itself must stay an object of its own, to be shared.
    is_cell_called_directly = hasattr(layer.cell, "input")
    stock: Any = stock_class(layer)
    # A subclass may have put another cell in the place of the layer's own.
    has_own_cell = type(layer.cell) is getattr(keras.layers, f"{stock.__name__}Cell", None)
    if stock in _LAYER_CLASSES and has_own_cell and not is_cell_called_directly:
        config = _with_activations(stock.get_config(layer), layer.cell)
        config["use_cudnn"] = getattr(layer, "use_cudnn", "auto")  # Keras's config leaves it out.
        return _LAYER_CLASSES[stock].from_config(config)
    if convert_cell is None:
        cell = convert_stock_cell(layer.cell) or layer.cell
    else:
        cell = convert_cell(layer.cell)
    # A user's cell need not have a config.
    config = keras.layers.RNN.get_config(_compat.view_of(layer, cell=None))
    return RNN(**config | {"cell": cell})


def convert_stock_cell(cell: keras.Layer) -> cells.Cell | None:
    """Return a new, unbuilt `Cell` that computes the same, or None if it must run as it is."""
    if not _is_convertible_cell(cell):
        return None
    if isinstance(cell, cells.Cell):
        return type(cell).from_config(cell.get_config())
    if type(cell) is keras.layers.StackedRNNCells:
        converted: list[Any] = [convert_stock_cell(inner) for inner in cell.cells]
        return cells.StackedCell(converted)
    config = _with_activations(cell.get_config(), cell)
    config.pop("implementation", None)
    return _CELL_CLASSES[type(cell)].from_config(config)


def _with_activations(config: Config, cell: keras.Layer) -> Config:
    """Return a config with a user's activations themselves, which Keras may not know by name."""
    functions = {key: getattr(cell, key, None) for key in ("activation", "recurrent_activation")}
    return config | {
        key: f for key, f in functions.items() if isfunction(f) and _checks.is_user_defined(f)
    }


def _convert_bidirectional(layer: keras.Layer, convert_cell: CellConverter | None) -> Bidirectional:
    forward = convert_stock_layer(layer.forward_layer, convert_cell)
    backward = convert_stock_layer(layer.backward_layer, convert_cell)
    assert forward is not None  # The wrapper has no obstacle, so neither have its layers.
    config = keras.layers.Layer.get_config(layer)
    kwargs = {key: config.get(key) for key in ("name", "trainable", "activity_regularizer")}
    return Bidirectional(forward, layer.merge_mode, backward, **kwargs)


def _is_convertible_cell(cell: keras.Layer) -> bool:
    """Return whether this is one of this library's cells, or a stock cell that has its like."""
    if type(cell) is keras.layers.StackedRNNCells:
        return all(_is_convertible_cell(inner) for inner in cell.cells)
    return isinstance(cell, cells.Cell) or type(cell) in _CELL_CLASSES
