"""The one type in which data travels, from the checks to the loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.ops import masks, pad_to


class Batch(NamedTuple):
    """Arrays or tensors, each `(batch, time, ...)` or None. A window is a batch of fixed length.

    What has no time axis of its own has one of size 1, or is repeated along one. Time
    counts the model's hops, and what has several steps in each is folded: see `HopClock`.
    """

    inputs: Sequence[tf.Tensor]
    masks: Sequence[Mask]  # for each input: steps to skip, besides those that the model masks
    noise: Sequence[tf.Tensor] = ()  # for each of the model's noises, in training
    targets: Sequence[tf.Tensor] = ()  # for each loss; NaN where there is none
    sample_weights: Sequence[tf.Tensor] = ()  # for each loss
    last_steps: Sequence[Mask] = ()  # for each phase: where outputs without a time axis are scored

    @property
    def step_mask(self) -> tf.Tensor:
        """That of the first sequence, which all share outside `fit`."""
        return next(mask for mask in self.masks if mask is not None)

    @property
    def mask(self) -> tf.Tensor:
        """The same, `(batch, time)`."""
        return mask_by_hop(self.step_mask)

    def flatten(self) -> Tensors:
        return [x for field in self for x in field if x is not None]

    def map(self, function: Callable[..., tf.Tensor], *others: "Batch") -> "Batch":
        """Applies `function` to each array, and to its fellows in the other batches."""
        if not others:
            return Batch(*[[x if x is None else function(x) for x in xs] for xs in self])
        fields = (zip(*field, strict=True) for field in zip(self, *others, strict=True))
        return Batch(*([None if x[0] is None else function(*x) for x in xs] for xs in fields))

    def repeat_over_time(self) -> "Batch":
        """The same arrays, all as long as the mask."""
        if (shape := self.mask.shape)[1] == 1:
            return self
        return self.map(lambda x: x if x.shape[:2] == shape else np.repeat(x, shape[1], axis=1))

    def padded_slice(self, row: int, rows: int, step: int, steps: int) -> "Batch":
        """Arrays of just this size. Padding is masked, and has no target.

        Its inputs repeat the last ones, since a model may not be defined at zero.
        """

        def cut(x: np.ndarray, blank: float = 0) -> np.ndarray:
            part = x[row : row + rows, step : step + steps]
            padded = np.full((rows, steps, *x.shape[2:]), blank, x.dtype)
            padded[: len(part), : part.shape[1]] = part
            return padded

        def repeat(x: np.ndarray) -> np.ndarray:
            part = x[row : row + rows, step : step + steps]
            return part.take(np.arange(rows), 0, mode="clip").take(np.arange(steps), 1, mode="clip")

        rest = self._replace(inputs=(), targets=()).map(cut)
        targets = [cut(y, np.nan) for y in self.targets]
        return rest._replace(inputs=list(map(repeat, self.inputs)), targets=targets)

    def pad_steps(self, steps: int) -> "Batch":
        """Tensors with masked steps appended, at which the inputs repeat."""
        at = np.minimum(np.arange(steps), self.mask.shape[1] - 1)
        inputs = [tf.gather(x, at, axis=1) for x in self.inputs]
        return self._replace(inputs=()).map(lambda x: pad_to(x, steps))._replace(inputs=inputs)

    def zero_masked_inputs(self) -> "Batch":
        """Zeros at the masked steps, and for a faulty input that has no time axis."""

        def blank(x: tf.Tensor, mask: Mask) -> tf.Tensor:
            finite = tf.math.is_finite(x) if mask is None and x.dtype.is_floating else mask
            return masks.select(finite, x)

        return self._replace(inputs=list(map(blank, self.inputs, self.masks)))

    def fill_masked_inputs(self) -> "Batch":
        """Arrays with a valid step's values there instead. From log(0) a gradient would be NaN."""
        if (valid := self.mask).all():
            return self
        donor = np.unravel_index(valid.argmax(), valid.shape)

        def fill(x: np.ndarray, mask: Mask) -> np.ndarray:
            if mask is None:
                return np.where(np.isfinite(x), x, x[donor]) if x.dtype.kind == "f" else x
            return np.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, x[donor])

        return self._replace(inputs=list(map(fill, self.inputs, self.masks)))


def mask_by_hop(mask: Mask) -> Mask:
    """A hop is valid if its first step is."""
    return mask if mask is None or len(mask.shape) == 2 else mask[:, :, 0]
