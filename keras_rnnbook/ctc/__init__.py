"""Decoding and scoring the outputs of a model that `keras.losses.CTC` trains. The blank is 0."""

from keras_rnnbook.ctc.decoder import Decoder
from keras_rnnbook.training.error_rate import ErrorRate

__all__ = ["Decoder", "ErrorRate"]
