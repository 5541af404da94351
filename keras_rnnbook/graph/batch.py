"""The one type in which data travels, from the input checks to the loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.timing import HopClock
from keras_rnnbook.ops import masks, pad_to


class Batch(NamedTuple):
    """Lists of arrays or tensors, each `(batch, time, ...)` or None.

    The time axis counts the model's hops. What has several time steps in each hop is folded to
    `(batch, hops, steps, ...)`: see `HopClock`. What has no time axis of its own gets one of
    size 1, or is repeated along one. A training window is a batch of fixed length.

    Attributes:
        inputs: One for each input of the model.
        masks: One for each input, False at the time steps to skip besides those that the model
            masks itself. It is None for an input without a time axis. Every mask has the time
            steps of the fastest input, and skips whole hops.
        noise: In training, one sample for each of the model's noise sources.
        targets: One for each loss, with NaN where there is no target.
        sample_weights: One for each loss.
        last_steps: One for each phase, True at the time step at which the outputs without a time
            axis are scored.
        steps_left: One tensor `(batch, hops)` if the sequences may end in this batch, and else
            none. It holds how many input steps are left at the start of each hop, which past the
            end is zero or less. It need be exact only where it is less than a hop.
    """

    inputs: Sequence[tf.Tensor]
    masks: Sequence[Mask]
    noise: Sequence[tf.Tensor] = ()
    targets: Sequence[tf.Tensor] = ()
    sample_weights: Sequence[tf.Tensor] = ()
    last_steps: Sequence[Mask] = ()
    steps_left: Sequence[tf.Tensor] = ()

    @property
    def step_mask(self) -> tf.Tensor:
        """The folded mask of the first sequence. Outside `fit`, all sequences share it."""
        return next(mask for mask in self.masks if mask is not None)

    @property
    def mask(self) -> tf.Tensor:
        """The mask of the first sequence with one flag for each hop, `(batch, hops)`."""
        return mask_by_hop(self.step_mask)

    def unfolded_inputs(self, signals: Sequence[Signal], clock: HopClock) -> Tensors:
        """Return the inputs as the model's `call` takes them, given its input signals."""
        return [
            clock.unfold(x, signal.timing) if signal.is_sequence else x[:, 0]
            for signal, x in zip(signals, self.inputs, strict=True)
        ]

    def without_targets(self) -> "Batch":
        """Return just what the model reads."""
        return self._replace(targets=(), sample_weights=(), last_steps=())

    def flatten(self) -> Tensors:
        """Return the arrays of all fields in one list, leaving out None."""
        return [x for field in self for x in field if x is not None]

    def map(self, function: Callable[..., tf.Tensor], *others: "Batch") -> "Batch":
        """Apply `function` to each array, together with its counterparts in the other batches."""
        if not others:
            return Batch(*[[None if x is None else function(x) for x in field] for field in self])
        fields = []
        for counterparts in zip(self, *others, strict=True):
            groups = zip(*counterparts, strict=True)
            fields.append([None if group[0] is None else function(*group) for group in groups])
        return Batch(*fields)

    def repeat_over_time(self) -> "Batch":
        """Return the NumPy batch with every time axis of size 1 repeated to the mask's length."""
        shape = self.mask.shape
        if shape[1] == 1:
            return self
        return self.map(lambda x: x if x.shape[:2] == shape else np.repeat(x, shape[1], axis=1))

    def padded_slice(
        self, first_element: int, batch_size: int, first_step: int, length: int
    ) -> "Batch":
        """Return a slice of the NumPy batch, padded to exactly `(batch_size, length)`.

        The padding is masked and has no targets. Its inputs repeat the last real ones, because a
        model may not be defined at zero.
        """
        region = np.s_[first_element : first_element + batch_size, first_step : first_step + length]

        def pad_with_value(x: np.ndarray, value: float = 0) -> np.ndarray:
            part = x[region]
            padded = np.full((batch_size, length, *x.shape[2:]), value, x.dtype)
            padded[: len(part), : part.shape[1]] = part
            return padded

        def pad_with_edge(x: np.ndarray) -> np.ndarray:
            elements = x[region].take(np.arange(batch_size), axis=0, mode="clip")
            return elements.take(np.arange(length), axis=1, mode="clip")

        inputs = [pad_with_edge(x) for x in self.inputs]
        targets = [pad_with_value(y, np.nan) for y in self.targets]
        rest = self._replace(inputs=(), targets=()).map(pad_with_value)
        return rest._replace(inputs=inputs, targets=targets)

    def pad_steps(self, length: int) -> "Batch":
        """Return the tensors padded to `length` with masked steps, at which the inputs repeat."""
        positions = np.minimum(np.arange(length), self.mask.shape[1] - 1)
        inputs = [tf.gather(x, positions, axis=1) for x in self.inputs]
        rest = self._replace(inputs=()).map(lambda x: pad_to(x, length))
        return rest._replace(inputs=inputs)

    def zero_masked_inputs(self) -> "Batch":
        """Return the tensors with zero inputs at the masked steps.

        An input without a time axis has no mask, so its NaNs and infinities become zero.
        """

        def zero_masked(x: tf.Tensor, mask: Mask) -> tf.Tensor:
            mask = mask_by_hop(mask)
            if mask is None and x.dtype.is_floating:
                mask = tf.math.is_finite(x)
            return masks.select(mask, x)

        return self._replace(inputs=list(map(zero_masked, self.inputs, self.masks)))


def mask_by_hop(mask: Mask) -> Mask:
    """Return a folded mask as `(batch, hops)`. A hop is valid if its first time step is."""
    if mask is None or len(mask.shape) == 2:
        return mask
    return mask[:, :, 0]
