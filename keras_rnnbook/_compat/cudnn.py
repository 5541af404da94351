"""Keras's own way to cuDNN. Each function takes a cell with the attributes of Keras's."""

from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow.rnn import cudnn_ok, gru, lstm

from keras_rnnbook._types import Mask, State, Values


def keras_would_use_cudnn(cell: Any) -> bool:
    """Return whether there is a GPU, and Keras would give cuDNN an LSTM or a GRU like this one."""
    return not cell.recurrent_dropout and cudnn_ok(
        cell.activation,
        cell.recurrent_activation,
        unroll=False,
        use_bias=cell.use_bias,
        reset_after=getattr(cell, "reset_after", None),
    )


def run_cudnn(
    cell: Any, values: Values, x: tf.Tensor, state: State, mask: Mask
) -> tuple[tf.Tensor, State]:
    """Return all outputs and the final state.

    Args:
        cell: An LSTM cell, which has two state tensors, or a GRU cell.
        values: Its kernel, its recurrent kernel and its bias.
        x: `(batch, time, features)`, with no axis of size zero.
        state: The initial state.
        mask: It must be padded on the right, and give each batch element a valid time step.
    """
    run = lstm if len(state) == 2 else gru
    _, outputs, final_state = run(
        x, *state, mask, *values, cell.activation, cell.recurrent_activation, return_sequences=True
    )
    return outputs, list(final_state)
