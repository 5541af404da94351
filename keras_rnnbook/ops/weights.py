"""What a cell's equations see of its variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_rnnbook.ops.noise import NoiseSamples, NoiseSource, apply_dropout


@dataclass(frozen=True)
class WeightSlice:
    """Columns `start:stop` of the cell's weight number `index`."""

    index: int
    start: int
    stop: int

    def read(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        value = values[self.index]
        whole = self.stop - self.start == value.shape[1]
        return value if whole else value[:, self.start : self.stop]


# (x, matrix, plus) -> x @ matrix + plus
ProductFn = Callable[[tf.Tensor, WeightSlice, tf.Tensor | None], tf.Tensor]


def affine(x: tf.Tensor, matrix: tf.Tensor, plus: tf.Tensor | None) -> tf.Tensor:
    product = tf.matmul(x, matrix)
    return product if plus is None else product + plus


@dataclass(frozen=True)
class Weights:
    """The values of a cell's variables, as tensors in its compute dtype.

    `weights[self.kernel]` is the value of `self.kernel`.
    """

    variables: Sequence[keras.Variable]
    values: Sequence[tf.Tensor]
    noise_samples: NoiseSamples
    product: ProductFn | None = None

    def __getitem__(self, variable: keras.Variable) -> tf.Tensor:
        return self.values[self._index(variable)]

    def dot(
        self,
        x: tf.Tensor,
        variable: keras.Variable,
        plus: tf.Tensor | None = None,
        columns: slice = slice(None),
    ) -> tf.Tensor:
        """Returns `x @ weights[variable][:, columns] + plus`, for `x` of shape `(batch, n)`.

        In a step this is faster than writing the product out: the time loop keeps the result
        for the backward pass, and forms the weight's gradient as one product over all steps.
        """
        start, stop, stride = columns.indices(variable.shape[-1])
        if x.shape.rank != 2 or len(variable.shape) != 2 or stride != 1:
            raise ValueError(
                "Expected `weights.dot` to get two matrices and adjacent columns. Received: "
                f"x.shape={x.shape}, variable.shape={variable.shape}, columns={columns}"
            )
        matrix = WeightSlice(self._index(variable), start, stop)
        if self.product is None:
            return affine(x, matrix.read(self.values), plus)
        return self.product(x, matrix, plus)

    def drop(self, x: tf.Tensor, noise: NoiseSource | None) -> tf.Tensor:
        """Applies a dropout mask of the cell's while training; otherwise returns `x`."""
        return apply_dropout(x, noise, self.noise_samples)

    def _index(self, variable: keras.Variable) -> int:
        for index, known in enumerate(self.variables):
            if known is variable:
                return index
        raise KeyError(
            "Expected one of the cell's own weights, as in `weights[self.kernel]`. "
            f"Received: {variable!r}"
        )
