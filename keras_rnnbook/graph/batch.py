"""The one type in which data travels, from the checks to the loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors


class Batch(NamedTuple):
    """Arrays or tensors, each `(batch, time, ...)` or None. A window is a batch of fixed length.

    What has no time axis of its own has one of size 1, or is repeated along one.
    """

    inputs: Sequence[tf.Tensor]
    masks: Sequence[Mask]  # for each input: steps to skip, besides those that the model masks
    draws: Sequence[tf.Tensor] = ()  # for each of the model's noises, in training
    targets: Sequence[tf.Tensor] = ()  # for each loss; NaN where there is none
    sample_weights: Sequence[tf.Tensor] = ()  # for each loss
    last: Sequence[Mask] = ()  # for each phase: where outputs without a time axis are scored

    @property
    def mask(self) -> tf.Tensor:
        """That of the first sequence, which all share outside `fit`."""
        return next(mask for mask in self.masks if mask is not None)

    def flat(self) -> Tensors:
        return [x for field in self for x in field if x is not None]

    def map(self, function: Callable[..., tf.Tensor], *others: "Batch") -> "Batch":
        """Applies `function` to each array, and to its fellows in the other batches."""
        fields = (zip(*field, strict=True) for field in zip(self, *others, strict=True))
        return Batch(*([None if x[0] is None else function(*x) for x in xs] for xs in fields))

    def repeated(self) -> "Batch":
        """The same arrays, all as long as the mask."""
        shape = self.mask.shape
        return self.map(lambda x: x if x.shape[:2] == shape else np.repeat(x, shape[1], axis=1))

    def piece(self, row: int, rows: int, step: int, steps: int) -> "Batch":
        """Tensors of just this size, cut from arrays. Padding is masked, and has no target."""

        def cut(x: np.ndarray, blank: float = 0) -> tf.Tensor:
            part = x[row : row + rows, step : step + steps]
            padded = np.full((rows, steps, *x.shape[2:]), blank, x.dtype)
            padded[: len(part), : part.shape[1]] = part
            return tf.constant(padded)

        rest = self._replace(targets=()).map(cut)
        return rest._replace(targets=[cut(y, np.nan) for y in self.targets])
