"""Over what a loss may be split, as found by trying it on random numbers.

Padding and missing targets can be left out of a loss only along the lines on which it splits. A
loss may be any function of the user's, so neither its name nor its class tells that.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.graph import with_feature_axis
from keras_rnnbook.ops import accumulation_dtype

Sizes = tuple[int | None, ...]

PROBE_SIZE = 3  # The size that stands in for an unknown one.
_PROBE_BATCH_SIZE = 2
_PROBE_LENGTH = 16
# A loss may ignore the first time steps, as a warm-up. To show that, it gets a sequence with up to
# this many more time steps, and at most this many values.
_MAX_EXTRA_STEPS = 2**14
_MAX_EXTRA_VALUES = 2**18


class LossProperties(NamedTuple):
    """What is known of a loss. False means that the property could not be shown.

    Attributes:
        has_step_values: Before its reduction it gives a value for each time step.
        stepwise: That value depends on no other time step.
        time_invariant: Nor does it depend on the position of its time step.
        additive: That value is a sum over the time step's features.
        any_length: It takes sequences of any length.
        splits_by_batch_element: It treats each batch element alone.
        allows_concatenation: It stays the same if all sequences are joined into one.
        order_invariant: It gives one number, whatever the order and the shape of the values.
        handles_nan: It deals with a missing target by itself.
        unaligned_targets: Its targets need not be as long as the outputs, as in CTC.
    """

    has_step_values: bool = False
    stepwise: bool = False
    time_invariant: bool = False
    additive: bool = False
    any_length: bool = False
    splits_by_batch_element: bool = False
    allows_concatenation: bool = False
    order_invariant: bool = False
    handles_nan: bool = False
    unaligned_targets: bool = False


def get_loss_properties(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> LossProperties:
    """Return the properties of a loss on targets and outputs of these shapes."""
    dense_types = tf.Tensor | np.ndarray | keras.KerasTensor
    if not (isinstance(y, dense_types) and isinstance(y_pred, dense_types)):
        return LossProperties()
    if not tf.as_dtype(y_pred.dtype).is_floating:
        return LossProperties()
    target_shape = tuple(y.shape)
    output_shape = tuple(y_pred.shape)
    if len(target_shape) == len(output_shape) - 1 and output_shape[-1] == 1:
        target_shape += (1,)
    step_rank = _step_rank(output_shape)

    if len(target_shape) not in (step_rank, step_rank + 1):
        # A transducer's labels have two axes fewer than its joint output, and give one loss for
        # each batch element.
        is_masked = isinstance(y_pred, tf.Tensor) and _compat.get_mask(y_pred) is not None
        has_labels = is_masked and 1 < len(target_shape) < step_rank
        is_transducer = has_labels and unreduced_loss(loss, y, y_pred).shape.rank == 1
        return LossProperties(
            splits_by_batch_element=is_transducer, unaligned_targets=is_transducer
        )

    properties = _probe_loss(loss, target_shape, output_shape)
    if properties is not None:
        return properties
    if not isinstance(y_pred, tf.Tensor):
        return LossProperties()
    # The loss does not run on random numbers, so the shape of its result has to tell.
    values = unreduced_loss(loss, restore_feature_axis(y, y_pred), y_pred)
    per_step = (values.shape.rank or 0) >= step_rank
    return LossProperties(has_step_values=per_step, stepwise=per_step, time_invariant=per_step)


def unreduced_loss(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Return the values of a loss before its reduction, in float32 or float64."""
    dtype = accumulation_dtype(tf.float64 if loss.dtype == "float64" else y_pred.dtype)
    y = tf.cast(y, dtype)
    y_pred = _compat.map_prediction(lambda x: tf.cast(x, dtype), y_pred)
    values = loss.call(y, y_pred)
    if not _overrides_dunder_call(loss):
        return values
    without_reduction = _compat.view_of(loss, reduction=None)
    overridden_values = tf.cast(without_reduction(y, y_pred), dtype)
    return _compat.set_mask(overridden_values, _compat.get_mask(values))


def restore_feature_axis(y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Give targets the outputs' last axis of size one, without which Keras averages over time."""
    return with_feature_axis(tf.convert_to_tensor(y), y_pred.shape)


def is_user_loss(loss: keras.Loss) -> bool:
    """Return whether the loss's class, or the function that it wraps, is the user's."""
    function = getattr(loss, "fn", type(loss))
    return _checks.is_user_defined(type(loss)) or _checks.is_user_defined(function)


def is_mean(loss: keras.Loss) -> bool:
    """Return whether the loss is reduced to a mean, and not to a sum."""
    return loss.reduction not in ("sum", "none", None)


def as_column(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Reshape a vector to `(n,)`, `(n, 1)`, `(1, n, 1)` and so on, whichever has this rank."""
    if rank <= 1:
        return tf.reshape(x, [-1])
    return tf.reshape(x, [1] * (rank - 2) + [-1, 1])


def are_close(a: ArrayLike, b: ArrayLike) -> bool:
    """Return whether two results have one shape, and are equal up to float32's rounding."""
    if np.shape(a) != np.shape(b):
        return False
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True))


def passes(test: Callable[[], bool]) -> bool:
    """Return the result of a test, or False if the user's code does not take its arguments."""
    try:
        return test()
    except Exception:
        return False


def _overrides_dunder_call(loss: keras.Loss) -> bool:
    return _checks.is_user_defined(type(loss).__call__)


def _step_rank(output_shape: Sizes) -> int:
    """Return the number of axes before the features, which is 2 for `(batch, time, features)`."""
    return max(len(output_shape) - 1, 1)


@lru_cache(256)
def _probe_loss(
    loss: keras.Loss, target_shape: Sizes, output_shape: Sizes
) -> LossProperties | None:
    """Find the properties of a loss, or return None if it does not run on random numbers."""

    def probe(batch_size: int, length: int | None, marker: int | None) -> LossProperties:
        with verification.sandbox(None):
            return _LossProbe(loss, target_shape, output_shape, batch_size, length, marker).run()

    def probe_with_markers(batch_size: int, length: int | None) -> LossProperties:
        properties = probe(batch_size, length, None)
        # Many a loss skips the targets that hold a marker, and divides by the number of the rest.
        # A property counts only if it holds for such targets too.
        for marker in verification.MISSING_VALUE_MARKERS:
            with suppress(Exception):
                marked = probe(batch_size, length, marker)._replace(handles_nan=True)
                both = [a and b for a, b in zip(properties, marked, strict=True)]
                properties = LossProperties(*both)
        return properties

    def probe_any_size() -> LossProperties | None:
        with suppress(Exception):
            return probe_with_markers(_PROBE_BATCH_SIZE, _PROBE_LENGTH)
        with suppress(Exception):  # The loss may need the very sizes that it is used on.
            return probe_with_markers(output_shape[0] or _PROBE_BATCH_SIZE, None)
        return None

    return verification.run_isolated(probe_any_size)


class _LossProbe:
    """A loss on one random batch, with a test for each property.

    A `length` of None keeps that of the shapes. A `marker` takes the place of some targets.
    """

    def __init__(
        self,
        loss: keras.Loss,
        target_shape: Sizes,
        output_shape: Sizes,
        batch_size: int,
        length: int | None,
        marker: int | None,
    ) -> None:
        self._loss = loss
        self._shapes = target_shape, output_shape
        self._batch_size = batch_size
        self._length = length
        self._marker = marker
        self._step_rank = _step_rank(output_shape)
        self._generator = np.random.default_rng(0)
        self._y, self._y_pred = self._sample(batch_size, length)
        self._values = self._unreduced(self._y, self._y_pred)
        self._total = self._reduced(self._y, self._y_pred)

    def run(self) -> LossProperties:
        """Run all the tests that apply."""
        rank = self._step_rank
        has_step_values = self._values.shape[:rank] == self._y_pred.shape[:rank]
        is_local = has_step_values and self._ignores_other_steps()
        if is_local and _overrides_dunder_call(self._loss):
            is_local = passes(self._reduces_as_keras_does)
        stepwise = time_invariant = False
        if is_local:
            stepwise, time_invariant = self._ignores_length_and_position()

        same_shape = self._y.shape == self._y_pred.shape
        is_scalar = not self._values.shape
        is_marked = self._marker is not None  # The run without a marker decides on additivity.
        return LossProperties(
            has_step_values=has_step_values,
            stepwise=stepwise,
            time_invariant=time_invariant,
            additive=stepwise and same_shape and (is_marked or passes(self._is_additive)),
            any_length=self._length is not None,
            splits_by_batch_element=passes(self._splits_by_batch_element),
            allows_concatenation=passes(self._allows_concatenation),
            order_invariant=is_scalar and same_shape and passes(self._is_order_invariant),
            # No loss of Keras's takes NaN, and TensorFlow would log the attempt.
            handles_nan=is_user_loss(self._loss) and passes(self._handles_nan),
            unaligned_targets=not has_step_values
            and rank > 1
            and passes(self._takes_short_targets),
        )

    def _sample(self, batch_size: int, length: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return random targets and outputs."""
        leading = [batch_size, length] if length and self._step_rank > 1 else [batch_size]

        def sample(shape: Sizes) -> np.ndarray:
            sizes = leading + [size or PROBE_SIZE for size in shape[len(leading) :]]
            return self._generator.uniform(0.1, 0.9, sizes).astype("float32")

        y, y_pred = map(sample, self._shapes)
        if y.size != y_pred.size:
            y = y.round()  # The targets are class ids.
        elif self._marker is not None:
            y[0].flat[::3] = self._marker
        return y, y_pred

    def _unreduced(self, y: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.asarray(unreduced_loss(self._loss, y, tf.constant(y_pred)))

    def _reduced(self, y: ArrayLike, y_pred: ArrayLike, weights: np.ndarray | None = None) -> float:
        return float(np.sum(self._loss(tf.constant(y), tf.constant(y_pred), weights)))

    def _reduce(self, values: np.ndarray | list[float]) -> float:
        return float(np.mean(values) if is_mean(self._loss) else np.sum(values))

    def _ignores_other_steps(self) -> bool:
        """Test that some time steps keep their values among other steps, and among more of them."""
        step_sizes = self._y_pred.shape[1 : self._step_rank]
        kept: tuple[int | slice, ...] = (0, *(slice(0, size, 2) for size in step_sizes))
        if self._length:
            y, y_pred = self._sample(self._batch_size + 1, self._length + 1)
        else:
            y, y_pred = self._sample(self._batch_size, None)
        y[kept] = self._y[kept]
        y_pred[kept] = self._y_pred[kept]
        return are_close(self._unreduced(y, y_pred)[kept], self._values[kept])

    def _ignores_length_and_position(self) -> tuple[bool, bool]:
        """Test that a time step's value depends neither on the length, nor on its position."""
        if self._step_rank == 1:
            return True, True
        y, y_pred, values = self._y, self._y_pred, self._values
        length = y_pred.shape[1]
        extra_steps = min(_MAX_EXTRA_VALUES // y_pred[0, 0].size, _MAX_EXTRA_STEPS)
        with suppress(Exception):  # The loss may not take so many time steps.
            steps = np.append(np.arange(length), self._generator.integers(0, length, extra_steps))
            longer = self._unreduced(y[:, steps], y_pred[:, steps])
            return are_close(longer[:, :length], values), are_close(longer, values[:, steps])
        rolled = self._unreduced(np.roll(y, 1, axis=1), np.roll(y_pred, 1, axis=1))
        return True, are_close(rolled, np.roll(values, 1, axis=1))

    def _reduces_as_keras_does(self) -> bool:
        """Test that an override of `__call__` does no more than change each value."""
        weights = self._generator.uniform(0.5, 2, self._values.shape).astype("float32")
        expected = self._reduce(self._values * weights)
        if self._loss.reduction == "mean_with_sample_weight":
            expected /= weights.mean()
        return are_close(self._reduced(self._y, self._y_pred, weights), expected)

    def _is_additive(self) -> bool:
        """Test that the losses of two halves of the values add up, with ones for the rest."""

        def loss_of(kept: np.ndarray) -> np.ndarray:
            return self._unreduced(np.where(kept, self._y, 1), np.where(kept, self._y_pred, 1))

        half = self._generator.random(self._y_pred.shape) < 0.5
        of_ones = loss_of(np.zeros_like(half))
        return are_close(loss_of(half) + loss_of(~half), self._values + of_ones)

    def _splits_by_batch_element(self) -> bool:
        # A loss that has itself reduced over the batch may weigh its elements by their values.
        if self._values.shape[:1] != (self._batch_size,):
            return False
        alone = list(map(self._reduced, self._y[:, None], self._y_pred[:, None]))
        return are_close(self._reduce(alone), self._total)

    def _allows_concatenation(self) -> bool:
        y = self._y.reshape(1, -1, *self._y.shape[2:])
        y_pred = self._y_pred.reshape(1, -1, *self._y_pred.shape[2:])
        return are_close(self._reduced(y, y_pred), self._total)

    def _is_order_invariant(self) -> bool:
        order = self._generator.permutation(self._y_pred.size)
        y = as_column(self._y.ravel()[order], self._y.ndim)
        y_pred = as_column(self._y_pred.ravel()[order], self._y_pred.ndim)
        return are_close(self._reduced(y, y_pred), self._total)

    def _handles_nan(self) -> bool:
        y = self._y.copy()
        y.flat[0] = np.nan
        return bool(np.isfinite(self._reduced(y, self._y_pred)))

    def _takes_short_targets(self) -> bool:
        return bool(np.isfinite(self._reduced(self._y[:, :3], self._y_pred)))
