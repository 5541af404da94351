"""Stands in for just the loop of a stock recurrent layer that has no counterpart as a whole.

That serves a subclass with its own `call` or first state, and `ConvLSTM`, whose steps are images.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.substitution import StockSubstitutes


class FlatCell(keras.Layer):
    """Runs a convolutional cell on inputs and states that are flattened to vectors."""

    def __init__(self, cell: keras.Layer, step_shape: Shape) -> None:
        super().__init__(name=cell.name, dtype=cell.dtype_policy)
        self.cell = cell
        self.step_shape = tuple(step_shape)
        self.state_shape = tuple(cell.get_initial_state(1)[0].shape[1:])
        self.output_size = prod(self.state_shape)
        self.state_size = [self.output_size] * 2

    def call(self, inputs: tf.Tensor, states: State, training: bool = False) -> Any:
        x = tf.reshape(inputs, [-1, *self.step_shape])
        states = [tf.reshape(state, [-1, *self.state_shape]) for state in states]
        _, states = self.cell(x, states, training=training)
        states = [tf.reshape(state, [-1, self.output_size]) for state in states]
        return states[0], states


def loop_layer_for(layer: keras.Layer) -> Recurrent | None:
    """Return a layer that does what a built stock layer's `inner_loop` does, if there is one."""
    if not isinstance(layer, keras.layers.RNN) or _checks.is_user_defined(layer.inner_loop):
        return None
    cell = layer.cell
    shapes = _compat.built_shapes(cell)
    if not shapes or not all(isinstance(size, int) for size in shapes[0][1:]):
        return None
    step_shape = shapes[0][1:]
    if len(step_shape) > 1:
        if _checks.is_user_defined(type(cell)):
            return None
        cell = FlatCell(cell, step_shape)
    plain = keras.layers.RNN(
        cell,
        return_sequences=layer.return_sequences,
        return_state=True,
        go_backwards=layer.go_backwards,
        zero_output_for_mask=layer.zero_output_for_mask,
        name=layer.name,
        dtype=layer.dtype_policy,
    )
    plain.build((None, None, prod(step_shape)))
    substitute = StockSubstitutes()(plain)
    return substitute if isinstance(substitute, Recurrent) else None


def run_loop(
    call: Callable[..., Any],
    sequences: tf.Tensor,
    initial_state: State,
    mask: Mask,
    training: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, State]:
    """Do what `inner_loop` does, by the `call` of the layer from `loop_layer_for`."""
    mask = keras.tree.flatten(mask)[0]
    if sequences.shape.rank == 3:
        outputs, *state = call(sequences, initial_state, mask, training)
        return outputs, outputs, state  # The stock layer returns one of the two, as `call` has.

    def reshape(x: tf.Tensor, kept_axes: int, shape: Shape) -> tf.Tensor:
        return tf.reshape(x, [*keras.ops.shape(x)[:kept_axes], *shape])

    state_shape = initial_state[0].shape[1:]
    flat_state = [reshape(x, 1, [prod(state_shape)]) for x in initial_state]
    flat_steps = reshape(sequences, 2, [prod(sequences.shape[2:])])
    outputs, *state = call(flat_steps, flat_state, mask, training)
    outputs = reshape(outputs, outputs.shape.rank - 1, state_shape)
    return outputs, outputs, [reshape(x, 1, state_shape) for x in state]
