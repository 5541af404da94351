"""Cells: the equations of one step. Each also works in `keras.layers.RNN`."""

from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.gru import GRUCell
from keras_rnnbook.cells.lru import LRUCell
from keras_rnnbook.cells.lstm import LSTMCell
from keras_rnnbook.cells.min_gru import MinGRUCell
from keras_rnnbook.cells.narx import NARXCell
from keras_rnnbook.cells.srn import SRNCell
from keras_rnnbook.cells.stacked import StackedCell
from keras_rnnbook.cells.tdnn import TDNNCell

__all__ = [
    "Cell",
    "GRUCell",
    "LRUCell",
    "LSTMCell",
    "MinGRUCell",
    "NARXCell",
    "SRNCell",
    "StackedCell",
    "TDNNCell",
]
