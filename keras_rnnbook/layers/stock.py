"""Stock Keras recurrent layers, rebuilt as this library's."""

from collections.abc import Callable
from typing import Any

import keras

from keras_rnnbook import _checks, _compat, cells
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.keras_cells import inspect_keras_cell
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN

CellOf = Callable[[keras.Layer], keras.Layer]  # gives what stands for a stock layer's cell
_LAYERS: dict[type, type[RNN]] = {
    keras.layers.SimpleRNN: SRN,
    keras.layers.LSTM: LSTM,
    keras.layers.GRU: GRU,
}
_CELLS: dict[type, type[cells.Cell]] = {
    keras.layers.SimpleRNNCell: cells.SRNCell,
    keras.layers.LSTMCell: cells.LSTMCell,
    keras.layers.GRUCell: cells.GRUCell,
}


def is_stock_recurrent(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)


def find_conversion_obstacle(layer: keras.Layer) -> str | None:
    """Why a stock recurrent layer has no counterpart, as a sentence; None if it has one."""
    if type(layer) is keras.layers.Bidirectional:
        if layer.forward_layer.go_backwards:
            return "Its forward layer reads backwards."
        return find_conversion_obstacle(layer.forward_layer) or find_conversion_obstacle(
            layer.backward_layer
        )
    if type(layer) not in (*_LAYERS, keras.layers.RNN):
        own = _checks.is_user_defined(type(layer))
        return "A subclass may compute anything." if own else "Its steps are not vectors."
    if _is_ours(layer.cell):
        return None
    try:
        shape = _compat.built_shapes(layer)[0]
        if len(shape) != 3 or not isinstance(shape[-1], int):
            return "Its steps are not vectors."
        inspect_keras_cell(KerasCellAdapter(layer.cell), shape[-1])
    except Exception as error:
        return str(error)
    return None


def convert_stock_layer(layer: keras.Layer, cell_of: CellOf | None = None) -> Recurrent | None:
    """An unbuilt layer that computes what the stock one does, or None if there is none.

    A cell that has no counterpart is shared with it, unless `cell_of` says otherwise.
    """
    if not is_stock_recurrent(layer) or find_conversion_obstacle(layer):
        return None
    if type(layer) is keras.layers.Bidirectional:
        ways: Any = [
            convert_stock_layer(x, cell_of) for x in (layer.forward_layer, layer.backward_layer)
        ]
        config = keras.layers.Layer.get_config(layer)
        shared = {key: config.get(key) for key in ("name", "trainable", "activity_regularizer")}
        return Bidirectional(ways[0], layer.merge_mode, ways[1], **shared)
    if layer.zero_output_for_mask and not layer.return_sequences:
        raise ValueError(
            f"Cannot convert {_checks.describe(layer)}: with `zero_output_for_mask=True` and "
            "`return_sequences=False` padding erases its output. Turn the former off."
        )
    # A cell that a graph also calls by itself must stay an object of its own, to be shared.
    if type(layer) in _LAYERS and not hasattr(layer.cell, "input"):
        return _LAYERS[type(layer)].from_config(layer.get_config())
    cell = cell_of(layer.cell) if cell_of else convert_stock_cell(layer.cell) or layer.cell
    return RNN(**keras.layers.RNN.get_config(layer) | {"cell": cell})


def convert_stock_cell(cell: keras.Layer) -> cells.Cell | None:
    """A new one of this library's cells. None for a cell that runs as it is."""
    if not _is_ours(cell):
        return None
    if isinstance(cell, cells.Cell):
        return type(cell).from_config(cell.get_config())
    if type(cell) is keras.layers.StackedRNNCells:
        parts: Any = map(convert_stock_cell, cell.cells)
        return cells.StackedCell(list(parts))
    config = cell.get_config()
    config.pop("implementation", None)
    return _CELLS[type(cell)].from_config(config)


def _is_ours(cell: keras.Layer) -> bool:
    if type(cell) is keras.layers.StackedRNNCells:
        return all(map(_is_ours, cell.cells))
    return isinstance(cell, cells.Cell) or type(cell) in _CELLS
