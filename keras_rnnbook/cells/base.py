"""The contract from which the layer, the fast loop, RTRL, streaming and export all derive."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import singledispatch
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Mask, State
from keras_rnnbook.ops import (
    NoiseSamples,
    NoiseSource,
    Weights,
    masks,
    merge_leading_axes,
    noise,
    split_leading_axis,
)


class Cell(keras.layers.Layer, _compat.SequenceHooks):
    """One step of a recurrent network: `state = step(weights, project(weights, x), state)`.

    A subclass sets `state_size`, adds its weights in `build`, and writes `step`. The state is a
    list of `(batch, size)` tensors that start at zero. Its first piece is the cell's output,
    unless the cell has a read-out of its own in `step_output`.

    Args:
        dropout: The share of input features dropped in training, the same at every step.
        recurrent_dropout: The same for whatever the step passes through
            `weights.drop(h, self.recurrent_noise)`.
        seed: Seeds both.

    Attributes:
        state_size: The width of each piece of the state, or one integer.
        state_names: A name for each piece, used by streams and exported files.
        recurrence_kind: "dense" if units read each other's past, "elementwise" if each reads only
            its own, and "none" if the state just remembers recent inputs.
        linear_in_state: Whether an element-wise step is also `a * state + b`, where `a` and `b`
            do not depend on the state. Whole sequences can then run by a parallel scan.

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
    recurrence_kind = "dense"
    linear_in_state = False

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
        self._drawn: _compat.Untracked[NoiseSamples | None] = _compat.Untracked(None)
        if dropout or recurrent_dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        """The work that needs no state, done for all steps at once: `(rows, n) -> (rows, m)`."""
        return inputs

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        """The next state. A pure function, which treats every row of the batch alone."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `step(self, weights, projected, state)`."
        )

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        """The read-out, `(batch, output_size)`, from the state after a step. Pure, like `step`."""
        return state[0]

    @property
    def output_size(self) -> int:
        """The first piece's width, unless the cell sets that of its read-out."""
        return vars(self).get("output_size") or tf.nest.flatten(self.state_size)[0]

    @output_size.setter
    def output_size(self, size: int) -> None:
        self.__dict__["output_size"] = size

    @property
    def recurrent_noise(self) -> NoiseSource | None:
        return noise.dropout_source(
            self, "recurrent", self.recurrent_dropout, get_state_sizes(self)[0]
        )

    def call(self, inputs: tf.Tensor, states: State, training: bool = False) -> tuple[Any, State]:
        """One step in Keras's manner, for `keras.layers.RNN(cell)`."""
        draws = (self._drawn.value or self._draw(inputs)) if training else {}
        return run_step(self, read_weights(self, draws), inputs, keras.tree.flatten(states))

    def _draw(self, inputs: tf.Tensor) -> NoiseSamples:
        return noise.sample_noise(get_noise_sources(self, inputs.shape[-1]), tf.shape(inputs)[0], 1)

    def _begin_sequence(self, inputs: tf.Tensor) -> None:
        self._drawn.value = self._draw(inputs)

    def _end_sequence(self) -> None:
        self._drawn.value = None

    def get_initial_state(self, batch_size: tf.Tensor | int | None = None) -> State:
        return [tf.zeros((batch_size, size), self.compute_dtype) for size in get_state_sizes(self)]

    def get_config(self) -> Config:
        config = super().get_config()
        if self.dropout or self.recurrent_dropout:
            config |= {"dropout": self.dropout, "recurrent_dropout": self.recurrent_dropout}
        return config if self.seed is None else config | {"seed": self.seed}


def get_state_sizes(cell: Cell) -> list[int]:
    """The width of each piece of a cell's state."""
    size = getattr(cell, "state_size", None)
    if size is None:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to set `state_size` in `__init__`, to an integer "
            "or a list of them."
        )
    return list(size) if isinstance(size, Sequence) else [size]


def get_state_names(cell: Cell) -> list[str]:
    """The name of each piece of a cell's state."""
    count = len(get_state_sizes(cell))
    given = list(cell.state_names) or ["h", *(f"s{i}" for i in range(1, count))]
    if len(set(given)) != count or len(given) != count:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to have {count} distinct `state_names`, one for "
            f"each entry of `state_size`. Received: {given}"
        )
    return given


@singledispatch
def output_state_index(cell: Cell) -> int | None:
    """Which piece of the state is the output; None for a read-out of the cell's own."""
    return 0 if type(cell).step_output is Cell.step_output else None


@singledispatch
def delay_line_shifts(cell: Cell) -> dict[int, int]:
    """The pieces of the state that each step only shifts, and by how many values."""
    return {}


@singledispatch
def get_noise_sources(cell: Cell, width: int) -> list[NoiseSource]:
    """What training draws for inputs of this width."""
    return [n for n in (_input_noise(cell, width), cell.recurrent_noise) if n]


def read_weights(cell: Cell, draws: NoiseSamples) -> Weights:
    """The present values of the cell's variables."""
    values = [tf.convert_to_tensor(variable.value) for variable in cell.weights]
    values = [tf.cast(v, cell.compute_dtype) if v.dtype.is_floating else v for v in values]
    return Weights(cell.weights, values, draws)


def apply_input_dropout(cell: Cell, weights: Weights, x: tf.Tensor) -> tf.Tensor:
    return weights.drop(x, _input_noise(cell, x.shape[-1]))


def project_sequence(cell: Cell, weights: Weights, x: tf.Tensor) -> tf.Tensor:
    """For inputs with two leading axes."""
    return split_leading_axis(cell.project(weights, merge_leading_axes(x)), x)


def run_step(
    cell: Cell, weights: Weights, x: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    """One whole step: the output and the next state. Rows that are not `valid` keep theirs."""
    return run_projected_step(
        cell, weights, cell.project(weights, apply_input_dropout(cell, weights, x)), state, valid
    )


@singledispatch
def run_projected_step(
    cell: Cell, weights: Weights, projected: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    """The same, from an input that has been projected."""
    state = masks.select_state(valid, compute_next_state(cell, weights, projected, state), state)
    return compute_output(cell, weights, projected, state), state


def compute_next_state(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> State:
    return _checked(cell, "step", get_state_sizes(cell), weights, projected, list(state))


def compute_output(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
    if (piece := output_state_index(cell)) is not None:
        return state[piece]
    return _checked(cell, "step_output", [cell.output_size], weights, projected, list(state))[0]


@contextmanager
def substitute_weights(weights: Weights) -> Iterator[None]:
    """In it a sublayer, or a variable that is read directly, also sees the given values."""
    with _compat.StatelessScope() as scope:
        for update in zip(weights.variables, weights.values, strict=True):
            scope.add_update(update)  # Unlike the scope's argument, this keeps the dtype.
        yield


def _checked(cell: Cell, method: str, widths: list[int], weights: Weights, *rest: object) -> State:
    with substitute_weights(weights):
        result = getattr(cell, method)(weights, *rest)
    result = list(result) if isinstance(result, list | tuple) else [result]
    expected = [(None, width) for width in widths]
    received = [(None, *x.shape[1:]) if tf.is_tensor(x) else type(x).__name__ for x in result]
    if received != expected:
        what = "just the next state" if method == "step" else "`output_size` values a row"
        raise ValueError(
            f"Expected `{method}` of {_checks.describe(cell)} to return {what}, as "
            f"tensors with shapes {expected}. Received: {received}"
        )
    return result


def _input_noise(cell: Cell, width: int) -> NoiseSource | None:
    return noise.dropout_source(cell, "input", cell.dropout, width)
