"""The base class of all cells, and the functions by which the rest of the package runs one.

The functions are not methods, so that a user's cell can give its own members any name.
"""

from collections.abc import Callable, Iterator, Sequence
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
    dropout_source,
    masks,
    merge_leading_axes,
    sample_noise,
    split_leading_axis,
)


class Cell(keras.layers.Layer, _compat.SequenceHooks):
    """One time step of a recurrent network: `state = step(weights, project(weights, x), state)`.

    To write a cell, set `state_size`, add the weights in `build(input_shape)`, where
    `input_shape[-1]` is the number of features, and define `step`. Optionally move the work that
    needs no state into `project`, and define `step_output` if the output is not the first state
    tensor. If the constructor takes arguments, add them in `get_config`. Do not override `call`.

    `rb.layers.RNN(cell)` then gives the cell a compiled time loop with its gradient, masking,
    streaming, RTRL and export. The state is a list of `(batch, size)` tensors that start at zero.

    Sublayers such as `Dense` may be used, with `dtype=self.dtype_policy`. A declared structure is
    verified on random numbers before anything relies on it. A cell also runs in `keras.layers.RNN`.
    A delay line has no size until its cell is built, so build it first to use its state there.

    In an element-wise cell, unit `i` is column `i` of every state tensor. To port a cell written
    for Keras, move what reads only the input to `project`, and drop its own dropout code.

    Args:
        dropout: The fraction of input features dropped in training. One dropout mask serves all
            time steps of a sequence.
        recurrent_dropout: The same for whatever `step` passes through
            `weights.drop(h, self.recurrent_noise)`.
        seed: The seed of both kinds of dropout.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Attributes:
        state_size: The width of each state tensor, or one integer if there is only one.
        state_names: A name for each state tensor, which streams and exported files use. The
            default is "h", "s1", "s2" and so on.
        recurrence_kind: "dense" if units read each other's past, "elementwise" if each reads only
            its own, and "none" if the state just remembers recent inputs. The default, "dense",
            is right for any cell; the others allow faster gradient methods.
        linear_in_state: Whether an element-wise step is also `a * state + b`, where `a` and `b`
            do not depend on the state. Whole sequences can then run by a parallel scan.

    Raises:
        ValueError: If a dropout rate is not in [0, 1).

    Examples:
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
        # This holds the dropout masks while `keras.layers.RNN` runs the cell over one batch.
        self._sequence_noise: _compat.Untracked[NoiseSamples | None] = _compat.Untracked(None)
        if dropout or recurrent_dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        """Do the part of a time step that needs no state. By default, return the inputs.

        It runs once for all time steps together, before the loop, so work is cheaper here than in
        `step`. It must treat each row of its input alone.

        Args:
            weights: The values of the cell's variables, as in `weights[self.kernel]`.
            inputs: `(n, features)`, with one row for each time step of each batch element. The
                cell's `dropout` has been applied.

        Returns:
            One tensor `(n, projected_size)`, of any width. Concatenate several results, and split
            them again in `step`.
        """
        return inputs

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        """Compute the state after one time step. Every cell defines this method.

        It must be a pure function, because the backward pass runs it again: it may not sample
        random numbers or assign to variables. It must treat each batch element alone, and keep
        the dtype that it is given. It never sees a mask, as the layer discards its result at
        masked time steps. If XLA cannot compile it, set `self.supports_jit = False` in `__init__`.

        Args:
            weights: The values of the cell's variables. `weights[self.bias]` reads one, and
                `weights.dot(h, self.kernel)` is the fastest way to multiply by one.
            projected: What `project` returned for this time step, `(batch, projected_size)`.
            state: The state before this time step: a list with one tensor `(batch, size)` for
                each entry of `state_size`.

        Returns:
            The next state, a list with the shapes of `state`. Unlike the `call` of a Keras cell,
            it returns no output beside the state.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `step(self, weights, projected, state)`."
        )

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        """Compute the output of one time step. By default, return the first state tensor.

        Override it to give the cell a read-out, and set `output_size` to the width of that. It
        follows the same rules as `step`.

        Args:
            weights: The values of the cell's variables.
            projected: What `project` returned for this time step, `(batch, projected_size)`.
            state: The state after this time step, as `step` returned it.

        Returns:
            The output, `(batch, output_size)`.
        """
        return state[0]

    @property
    def output_size(self) -> int:
        """The width of the output. Unless the cell sets it, it is that of the first state."""
        return vars(self).get("output_size") or tf.nest.flatten(self.state_size)[0]

    @output_size.setter
    def output_size(self, size: int) -> None:
        self.__dict__["output_size"] = size

    @property
    def recurrent_noise(self) -> NoiseSource | None:
        """The cell's `recurrent_dropout`, to pass to `weights.drop`. It is None at rate 0."""
        width = get_state_sizes(self)[0]
        return dropout_source(self, "recurrent", self.recurrent_dropout, width)

    def call(
        self, inputs: tf.Tensor, states: State, training: bool = False
    ) -> tuple[tf.Tensor, State]:
        """Run one time step as a Keras cell does, so that `keras.layers.RNN(cell)` works.

        Args:
            inputs: One time step, `(batch, features)`.
            states: The state before it, with one tensor `(batch, size)` for each `state_size`.
            training: Whether to apply dropout.

        Returns:
            The output, `(batch, output_size)`, and the next state.
        """
        noise_samples: NoiseSamples = {}
        if training:
            noise_samples = self._sequence_noise.value or self._sample_noise(inputs)
        weights = read_weights(self, noise_samples)
        return run_step(self, weights, inputs, keras.tree.flatten(states))

    def get_initial_state(self, batch_size: tf.Tensor | int | None = None) -> State:
        """Return the state before the first time step, which is zero.

        Args:
            batch_size: The number of batch elements.

        Returns:
            One tensor `(batch_size, size)` for each entry of `state_size`.
        """
        return [tf.zeros((batch_size, size), self.compute_dtype) for size in get_state_sizes(self)]

    def get_config(self) -> Config:
        config = super().get_config()
        if self.dropout or self.recurrent_dropout:
            config["dropout"] = self.dropout
            config["recurrent_dropout"] = self.recurrent_dropout
        if self.seed is not None:
            config["seed"] = self.seed
        return config

    def _sample_noise(self, inputs: tf.Tensor) -> NoiseSamples:
        sources = get_noise_sources(self, inputs.shape[-1])
        return sample_noise(sources, tf.shape(inputs)[0], steps=1)

    def _begin_sequence(self, inputs: tf.Tensor) -> None:
        self._sequence_noise.value = self._sample_noise(inputs)

    def _end_sequence(self) -> None:
        self._sequence_noise.value = None


def get_state_sizes(cell: Cell) -> list[int]:
    """Return the width of each state tensor of a cell."""
    size = getattr(cell, "state_size", None)
    if size is None:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to set `state_size` in `__init__`, to an integer "
            "or a list of them."
        )
    return list(size) if isinstance(size, Sequence) else [size]


def get_state_names(cell: Cell) -> list[str]:
    """Return the name of each state tensor of a cell."""
    count = len(get_state_sizes(cell))
    names = list(cell.state_names)
    if not names:
        names = ["h", *(f"s{i}" for i in range(1, count))]
    if len(set(names)) != count or len(names) != count:
        raise ValueError(
            f"Expected {_checks.describe(cell)} to have {count} distinct `state_names`, one for "
            f"each entry of `state_size`. Received: {names}"
        )
    return names


@singledispatch
def output_state_index(cell: Cell) -> int | None:
    """Return the index of the state tensor that is the output, or None for a read-out."""
    return 0 if type(cell).step_output is Cell.step_output else None


@singledispatch
def delay_line_shifts(cell: Cell) -> dict[int, int]:
    """Map the index of each state tensor that is a delay line to its shift in one time step."""
    return {}


@singledispatch
def get_noise_sources(cell: Cell, input_size: int) -> list[NoiseSource]:
    """Return the cell's sources of training noise, for inputs of this width."""
    sources = [_input_noise_source(cell, input_size), cell.recurrent_noise]
    return [source for source in sources if source is not None]


def read_weights(cell: Cell, noise_samples: NoiseSamples) -> Weights:
    """Return the present values of the cell's variables, with floats in its compute dtype."""
    stored = [tf.convert_to_tensor(variable.value) for variable in cell.weights]
    values = [tf.cast(x, cell.compute_dtype) if x.dtype.is_floating else x for x in stored]
    return Weights(cell.weights, values, noise_samples)


@contextmanager
def substitute_weights(weights: Weights) -> Iterator[None]:
    """Make sublayers, and variables that are read directly, see the values in `weights` too."""
    with _compat.StatelessScope() as scope:
        for update in zip(weights.variables, weights.values, strict=True):
            scope.add_update(update)  # Unlike the scope's argument, this keeps the dtype.
        yield


def apply_input_dropout(cell: Cell, weights: Weights, x: tf.Tensor) -> tf.Tensor:
    """Apply the cell's `dropout` to one time step, or to sequences `(batch, time, features)`."""
    return weights.drop(x, _input_noise_source(cell, x.shape[-1]))


def project_sequence(cell: Cell, weights: Weights, x: tf.Tensor) -> tf.Tensor:
    """Apply `cell.project` to inputs that have a batch axis and a time axis, in either order."""
    return split_leading_axis(cell.project(weights, merge_leading_axes(x)), like=x)


def run_step(
    cell: Cell, weights: Weights, x: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    """Return the output and the next state for the inputs `x` of one time step.

    The batch elements at which `valid`, `(batch,)`, is False keep their state.
    """
    projected = cell.project(weights, apply_input_dropout(cell, weights, x))
    return run_projected_step(cell, weights, projected, state, valid)


@singledispatch
def run_projected_step(
    cell: Cell, weights: Weights, projected: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    """Do what `run_step` does, for inputs that have already been projected."""
    next_state = compute_next_state(cell, weights, projected, state)
    next_state = masks.select_state(valid, next_state, state)
    return compute_output(cell, weights, projected, next_state), next_state


def compute_next_state(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> State:
    """Call `cell.step`, and check the shapes of its result."""
    next_state = _call_with_weights(cell.step, weights, projected, state)
    _check_result(cell, "step", "just the next state", next_state, get_state_sizes(cell))
    return next_state


def compute_output(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
    """Return the cell's output, given the state after the time step."""
    index = output_state_index(cell)
    if index is not None:
        return state[index]
    result = _call_with_weights(cell.step_output, weights, projected, state)
    expected = "`output_size` values for each batch element"
    _check_result(cell, "step_output", expected, result, [cell.output_size])
    return result[0]


def describe_shapes(results: Sequence[Any]) -> list[object]:
    """Return each tensor's shape with None as its batch size, and the type name of all else."""
    return [(None, *x.shape[1:]) if tf.is_tensor(x) else type(x).__name__ for x in results]


def _call_with_weights(
    method: Callable[..., object], weights: Weights, projected: tf.Tensor, state: State
) -> list[Any]:
    """Call a cell's `step` or `step_output`, and return its result as a list."""
    with substitute_weights(weights):
        result = method(weights, projected, list(state))
    return list(result) if isinstance(result, list | tuple) else [result]


def _check_result(
    cell: Cell, method_name: str, description: str, result: list[Any], sizes: list[int]
) -> None:
    expected = [(None, size) for size in sizes]
    received = describe_shapes(result)
    if received != expected:
        raise ValueError(
            f"Expected `{method_name}` of {_checks.describe(cell)} to return {description}, as "
            f"tensors with shapes {expected}. Received: {received}"
        )


def _input_noise_source(cell: Cell, input_size: int) -> NoiseSource | None:
    return dropout_source(cell, "input", cell.dropout, input_size)
