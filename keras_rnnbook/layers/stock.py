"""Stock Keras recurrent layers, rebuilt as this library's."""

from typing import Any

import keras

from keras_rnnbook import _checks, cells
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN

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


def counterpart(layer: keras.Layer) -> Recurrent | None:
    """An unbuilt layer that computes what the stock one does, or None if there is none.

    A subclass of a stock layer may compute anything, so it has none.
    """
    if type(layer) is keras.layers.Bidirectional:
        forward, backward = counterpart(layer.forward_layer), counterpart(layer.backward_layer)
        if forward is None or backward is None or forward.go_backwards:
            return None
        config = keras.layers.Layer.get_config(layer)
        shared = {key: config.get(key) for key in ("name", "trainable", "activity_regularizer")}
        return Bidirectional(forward, layer.merge_mode, backward, **shared)
    if type(layer) not in (*_LAYERS, keras.layers.RNN):
        return None
    if layer.zero_output_for_mask and not layer.return_sequences:
        raise ValueError(
            f"Cannot convert {_checks.describe(layer)}: with `zero_output_for_mask=True` and "
            "`return_sequences=False` padding erases its output. Turn the former off."
        )
    if type(layer) in _LAYERS:
        return _LAYERS[type(layer)].from_config(layer.get_config())
    cell = _cell_counterpart(layer.cell)
    return None if cell is None else RNN(**layer.get_config() | {"cell": cell})


def _cell_counterpart(cell: keras.Layer) -> cells.Cell | None:
    if isinstance(cell, cells.Cell):
        return type(cell).from_config(cell.get_config())
    if type(cell) is keras.layers.StackedRNNCells:
        parts: Any = [_cell_counterpart(part) for part in cell.cells]
        return None if None in parts else cells.StackedCell(parts)
    if type(cell) not in _CELLS:
        return None
    config = cell.get_config()
    config.pop("implementation", None)
    return _CELLS[type(cell)].from_config(config)
