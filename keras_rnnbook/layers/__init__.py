"""Recurrent layers, and the wrappers that combine them."""

from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.named import GRU, LSTM, NARX, SRN, TDNN
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stacked import Stacked

__all__ = ["GRU", "LSTM", "NARX", "RNN", "SRN", "TDNN", "Bidirectional", "MaskNaN", "Stacked"]
