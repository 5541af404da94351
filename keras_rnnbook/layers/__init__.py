"""Recurrent layers, the wrappers that combine them, and the layers that go before them."""

from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.log_mel import LogMel
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.named import GRU, LRU, LSTM, NARX, SRN, TDNN, MinGRU
from keras_rnnbook.layers.pytorch import from_torch
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stacked import Stacked

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "NARX",
    "RNN",
    "SRN",
    "TDNN",
    "Bidirectional",
    "LogMel",
    "MaskNaN",
    "MinGRU",
    "Stacked",
    "from_torch",
]
