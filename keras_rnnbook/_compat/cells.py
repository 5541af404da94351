"""How `keras.layers.RNN` tells a cell where a sequence begins and ends."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell


class SequenceHooks(DropoutRNNCell):
    """Keras calls these on a cell of its own kind, around its loop, to fix the dropout masks."""

    _begin_sequence: Callable[[tf.Tensor], None]  # takes the first step's inputs
    _end_sequence: Callable[[], None]

    def get_dropout_mask(self, step_input: tf.Tensor) -> None:
        self._begin_sequence(step_input)

    def get_recurrent_dropout_mask(self, step_input: Any) -> None:
        pass

    def reset_dropout_mask(self) -> None:
        self._end_sequence()

    def reset_recurrent_dropout_mask(self) -> None:
        pass
