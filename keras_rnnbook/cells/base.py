"""The contract from which the layer, the fast loop, RTRL, streaming and export all derive."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook.ops import noise
from keras_rnnbook.ops.modes import Sweep
from keras_rnnbook.ops.noise import Draws, Noise
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.ops.weights import Weights


class Cell(keras.layers.Layer):
    """One step of a recurrent network: `state = step(weights, project(weights, x), state)`.

    A subclass sets `state_size`, adds its weights in `build`, and writes `step`. The state is a
    list of `(batch, size)` tensors that start at zero, and its first piece is the cell's output.

    Args:
        dropout: The share of input features dropped in training, the same at every step.
        recurrent_dropout: The same for whatever the step passes through
            `weights.drop(h, self.recurrent_noise)`.
        seed: Seeds both.

    Attributes:
        state_size: The width of each piece of the state, or one integer.
        state_names: A name for each piece, used by streams and exported files.

    Example:

    >>> class Leaky(rb.cells.Cell):
    ...     state_size = 4
    ...
    ...     def build(self, input_shape):
    ...         self.kernel = self.add_weight(shape=(input_shape[-1], 4))
    ...         self.feedback = self.add_weight(shape=(4, 4))
    ...
    ...     def project(self, weights, inputs):
    ...         return inputs @ weights[self.kernel]
    ...
    ...     def step(self, weights, projected, state):
    ...         (h,) = state
    ...         return [0.9 * h + 0.1 * tf.tanh(weights.dot(h, self.feedback, plus=projected))]
    >>> rb.layers.RNN(Leaky())(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    state_size: Any
    state_names: Sequence[str] = ()

    def __init__(
        self,
        *,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dropout = _checks.rate("dropout", dropout)
        self.recurrent_dropout = _checks.rate("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        if dropout or recurrent_dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)
        self._input_noise: Noise | None = None
        self.recurrent_noise: Noise | None = None

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        """The work that needs no state, done for all steps at once: `(rows, n) -> (rows, m)`."""
        return inputs

    def step(self, weights: Weights, projected: tf.Tensor, state: Tensors) -> Tensors:
        """The next state. A pure function, which treats every row of the batch alone."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `step(self, weights, projected, state)`."
        )

    @property
    def output_size(self) -> int:
        return sizes(self)[self._output_index]

    def call(self, inputs: tf.Tensor, states: Any, training: bool = False) -> Any:
        """One step in Keras's manner, for `keras.layers.RNN(cell)`."""
        noises = self._noises(inputs.shape[-1]) if training else []
        weights = self._bind(noise.draw(noises, tf.shape(inputs)[0], 1))
        state = self._advance(weights, inputs, keras.tree.flatten(states))
        return state[self._output_index], state

    def get_initial_state(self, batch_size: Any = None) -> Tensors:
        return [tf.zeros((batch_size, size), self.compute_dtype) for size in sizes(self)]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.dropout or self.recurrent_dropout:
            config |= {"dropout": self.dropout, "recurrent_dropout": self.recurrent_dropout}
        return config if self.seed is None else config | {"seed": self.seed}

    # The rest is shared within this library, and is no part of the contract.

    _output_index = 0

    def _sweep(self, width: int) -> Sweep | None:
        """A way to run whole sequences of this width without a loop, if the cell has one.

        It takes `(weights, inputs, state, lengths)`, with each row's `lengths` valid steps at
        its front. It returns every step's output and the state after them, in which the output's
        own piece may be None, for the caller to fill.
        """
        return None

    def _noises(self, width: int) -> list[Noise]:
        if self.dropout and (self._input_noise is None or self._input_noise.shape != (width,)):
            self._input_noise = self._dropout(self.dropout, width)
        if self.recurrent_dropout and self.recurrent_noise is None:
            self.recurrent_noise = self._dropout(self.recurrent_dropout, self.output_size)
        return [n for n in (self._input_noise, self.recurrent_noise) if n is not None]

    def _dropout(self, rate: float, width: int) -> Noise | None:
        return noise.dropout(rate, width, self.compute_dtype, self.seed_generator)

    def _bind(self, draws: Draws) -> Weights:
        variables = self.weights
        values = [tf.convert_to_tensor(variable.value) for variable in variables]
        values = [tf.cast(v, self.compute_dtype) if v.dtype.is_floating else v for v in values]
        return Weights(variables, values, draws)

    def _advance(self, weights: Weights, inputs: tf.Tensor, state: Tensors) -> Tensors:
        projected = self.project(weights, weights.drop(inputs, self._input_noise))
        return self._checked_step(weights, projected, state)

    def _checked_step(self, weights: Weights, projected: tf.Tensor, state: Tensors) -> Tensors:
        # In this scope a sublayer, or a variable read directly, also sees the given values.
        with keras.StatelessScope() as scope:
            for update in zip(weights.variables, weights.values, strict=True):
                scope.add_update(update)  # Unlike the scope's argument, this keeps the dtype.
            after = self.step(weights, projected, list(state))
        after = list(after) if isinstance(after, list | tuple) else [after]
        expected = [(None, size) for size in sizes(self)]
        received = [(None, *x.shape[1:]) if tf.is_tensor(x) else type(x).__name__ for x in after]
        if received != expected:
            raise ValueError(
                f"Expected `step` of {_checks.describe(self)} to return just the next state, "
                f"a list of tensors with shapes {expected}. Received: {received}"
            )
        return after


def sizes(cell: Cell) -> list[int]:
    """The width of each piece of a cell's state."""
    size = getattr(cell, "state_size", None)
    if size is None:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to set `state_size` in `__init__`, to an integer "
            "or a list of them."
        )
    return list(size) if isinstance(size, Sequence) else [size]


def names(cell: Cell) -> list[str]:
    """The name of each piece of a cell's state."""
    count = len(sizes(cell))
    given = list(cell.state_names) or ["h", *(f"s{i}" for i in range(1, count))]
    if len(set(given)) != count or len(given) != count:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to have {count} distinct `state_names`, one for "
            f"each entry of `state_size`. Received: {given}"
        )
    return given


def check_pure(cell: Cell) -> None:
    """Refuses sublayers that act differently in training, which a replayed step cannot follow."""
    for layer in _keras.sublayers(cell):
        random = len(layer.variables) > len(layer.weights)
        if not isinstance(layer, Cell) and (
            random or isinstance(layer, keras.layers.BatchNormalization)
        ):
            raise ValueError(
                f"Expected the step of {_checks.describe(cell)} to be a pure function, but it "
                f"holds {_checks.describe(layer)}. Use the cell's `dropout` and "
                "`recurrent_dropout`, or LayerNormalization."
            )
