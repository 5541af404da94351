"""The view of its variables that a cell's equations get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_rnnbook.ops.noise import NoiseSamples, NoiseSource, apply_dropout


@dataclass(frozen=True)
class WeightSlice:
    """The columns `start:stop` of the matrix that is number `index` among a cell's weights."""

    index: int
    start: int
    stop: int

    def read(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return these columns, given the values of all the cell's weights."""
        matrix = values[self.index]
        if self.stop - self.start == matrix.shape[1]:
            return matrix
        return matrix[:, self.start : self.stop]


# Takes `(x, matrix, plus)` and returns `x @ matrix + plus`. The time loop passes its own to a
# cell's step, in order to record the products in the forward pass and replay them backward.
ProductFn = Callable[[tf.Tensor, WeightSlice, tf.Tensor | None], tf.Tensor]


def affine(x: tf.Tensor, matrix: tf.Tensor, plus: tf.Tensor | None) -> tf.Tensor:
    """Return `x @ matrix + plus`, where a `plus` of None adds nothing."""
    product = tf.matmul(x, matrix)
    return product if plus is None else product + plus


@dataclass(frozen=True)
class Weights:
    """The values of a cell's variables, as tensors in its compute dtype.

    A cell's `project`, `step` and `step_output` get one as their first argument. In them,
    `weights[self.kernel]` is the value of the variable `self.kernel`.
    """

    variables: Sequence[keras.Variable]
    values: Sequence[tf.Tensor]  # These are in the order of `variables`.
    noise_samples: NoiseSamples  # It is empty outside training.
    product: ProductFn | None = None  # If it is given, `dot` calls it to form each product.

    def __getitem__(self, variable: keras.Variable) -> tf.Tensor:
        """Return the value of one of the cell's variables.

        Args:
            variable: A weight of the cell, or of one of its sublayers.

        Returns:
            A tensor with the variable's shape. A float is in the cell's compute dtype.

        Raises:
            KeyError: If the variable is not one of the cell's.
        """
        return self.values[self._index_of(variable)]

    def dot(
        self,
        x: tf.Tensor,
        variable: keras.Variable,
        plus: tf.Tensor | None = None,
        columns: slice = slice(None),
    ) -> tf.Tensor:
        """Return `x @ weights[variable][:, columns] + plus`.

        In `step` this trains faster than the product written out. The time loop keeps the result
        for the backward pass, and forms the weight's gradient as one product over all time steps.

        Args:
            x: The left operand, `(batch, n)`.
            variable: A weight of the cell, `(n, m)`.
            plus: A tensor to add, which broadcasts to the result. None adds nothing.
            columns: The adjacent columns of the weight to use. The default is all `m`.

        Returns:
            A tensor `(batch, k)`, where `k` is the number of columns used.

        Raises:
            ValueError: If `x` or the weight is not a matrix, or `columns` has a stride.
            KeyError: If the variable is not one of the cell's.
        """
        start, stop, stride = columns.indices(variable.shape[-1])
        if x.shape.rank != 2 or len(variable.shape) != 2 or stride != 1:
            raise ValueError(
                "Expected `weights.dot` to get two matrices and adjacent columns. Received: "
                f"x.shape={x.shape}, variable.shape={variable.shape}, columns={columns}"
            )
        matrix = WeightSlice(self._index_of(variable), start, stop)
        if self.product is None:
            return affine(x, matrix.read(self.values), plus)
        return self.product(x, matrix, plus)

    def drop(self, x: tf.Tensor, noise: NoiseSource | None) -> tf.Tensor:
        """Apply one of the cell's dropout masks, which is the same at every time step.

        Args:
            x: A tensor `(batch, n)` of the mask's width. For `recurrent_noise` that is the width
                of the first state tensor.
            noise: Which mask to apply, usually the cell's `recurrent_noise`.

        Returns:
            `x` times the mask in training. Otherwise, or if `noise` is None, `x` itself.
        """
        return apply_dropout(x, noise, self.noise_samples)

    def _index_of(self, variable: keras.Variable) -> int:
        # `list.index` would compare the variables' values.
        for index, candidate in enumerate(self.variables):
            if candidate is variable:
                return index
        raise KeyError(
            "Expected one of the cell's own weights, as in `weights[self.kernel]`. "
            f"Received: {variable!r}"
        )
