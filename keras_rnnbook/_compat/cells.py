"""How `keras.layers.RNN` tells a cell where a sequence begins and ends."""

from collections.abc import Callable

import tensorflow as tf
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell


class SequenceHooks(DropoutRNNCell):
    """Turns Keras's calls for dropout masks into `_begin_sequence` and `_end_sequence`.

    Keras makes these calls around its loop, but only on an instance of its private base class.
    """

    _begin_sequence: Callable[[tf.Tensor], None]  # takes the inputs of the first time step
    _end_sequence: Callable[[], None]

    def get_dropout_mask(self, step_input: tf.Tensor) -> None:
        self._begin_sequence(step_input)

    def get_recurrent_dropout_mask(self, step_input: tf.Tensor) -> None:
        pass

    def reset_dropout_mask(self) -> None:
        self._end_sequence()

    def reset_recurrent_dropout_mask(self) -> None:
        pass
