"""When the time steps of a signal fall, in a model that has strides or unpadded windows.

A chunk of `n` input steps gives every signal exactly `n / hop` steps. At the start of a stream,
some of those come before the first step that the model gives on a whole sequence. They are the
signal's warm-up, and are masked.

For example, `Conv1D(kernel_size=5, strides=2)` has `Timing(hop=2, delay=4)`. Its first output
is complete at input step 4, so its warm-up is two steps of its own.
"""

from collections.abc import Iterable
from math import lcm
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import masks, pad_to

Count: TypeAlias = tf.Tensor  # A number of steps: a scalar tensor, or a plain integer.


class Timing(NamedTuple):
    """When a signal's time steps fall, relative to those of the model's inputs.

    Attributes:
        hop: The number of input steps for each step of the signal.
        delay: The index of the input step that completes the signal's first step.
        padding: The number of steps of zeros that a whole sequence has before that first step.
    """

    hop: int = 1
    delay: int = 0
    padding: int = 0

    @property
    def warm_up(self) -> int:
        """The length of the warm-up, in the signal's own steps."""
        return self.delay // self.hop

    def steps(self, length: Count) -> Count:
        """Return how many steps the signal has once the model has read `length` input steps."""
        return (length - self.delay + self.hop - 1) // self.hop

    def windowed(self, lag: int, stride: int) -> "Timing":
        """Return the timing of windows over the signal, the first of which ends at step `lag`."""
        return Timing(self.hop * stride, self.delay + lag * self.hop)


class HopClock:
    """Converts between a model's hops and the time steps of its signals.

    In a `Batch`, a signal with several steps in each hop is folded to `(batch, hops, steps, ...)`.
    So training windows, blocks and the influence need to know nothing of rates.

    Attributes:
        hop: The fewest input steps that move every signal on by whole steps.
        latency: The longest warm-up of any signal, in input steps.
    """

    def __init__(self, timings: Iterable[Timing]) -> None:
        timings = [Timing(), *timings]
        self.hop = lcm(*(timing.hop for timing in timings))
        self.latency = max(timing.warm_up * timing.hop for timing in timings)

    def hops(self, length: Count) -> Count:
        """Return how many hops it takes to cover `length` input steps."""
        if self.hop == 1:
            return length
        return (length + self.hop - 1) // self.hop

    def steps_per_hop(self, timing: Timing) -> int:
        """Return how many steps a signal has in each of the model's hops."""
        return self.hop // timing.hop

    def fold(self, x: tf.Tensor | None, timing: Timing) -> tf.Tensor:
        """Reshape `(batch, time, ...)` to `(batch, hops, steps, ...)` if a hop has many steps."""
        steps_per_hop = self.steps_per_hop(timing)
        if x is None or steps_per_hop == 1:
            return x
        batch_size, length, *rest = _shape(x)
        return _reshape(x, [batch_size, length // steps_per_hop, steps_per_hop, *rest])

    def unfold(self, x: tf.Tensor | None, timing: Timing) -> tf.Tensor:
        """Undo `fold`."""
        if x is None or self.steps_per_hop(timing) == 1:
            return x
        batch_size, hops, steps_per_hop, *rest = _shape(x)
        return _reshape(x, [batch_size, hops * steps_per_hop, *rest])

    def align_and_fold(self, x: tf.Tensor, timing: Timing, hops: Count) -> tf.Tensor:
        """Fold data that goes with a signal's steps in a whole sequence, such as its targets.

        Zeros fill the warm-up before the data, and the rest of the `hops` after it.
        """
        if self.hop == 1 and not timing.warm_up:
            return x
        x = tf.pad(x, [[0, 0], [timing.warm_up, 0]] + [[0, 0]] * (x.shape.rank - 2))
        return self.fold(pad_to(x, hops * self.steps_per_hop(timing)), timing)

    def trim(self, x: tf.Tensor, timing: Timing, length: Count) -> tf.Tensor:
        """Return those steps of an unfolded signal that a sequence of `length` input steps has."""
        return x[:, timing.warm_up : timing.warm_up + timing.steps(length)]

    def mask_at(self, mask: Mask, timing: Timing) -> Mask:
        """Return the inputs' folded mask at the input steps that complete a signal's steps."""
        if mask is None or self.hop == 1:
            return mask
        first_step = timing.delay % timing.hop
        return self.unfold(mask, Timing())[:, first_step :: timing.hop]

    def past_warm_up(self, valid: tf.Tensor, timing: Timing, hops_seen: tf.Tensor) -> tf.Tensor:
        """Return where a signal is past its warm-up, if `hops_seen` precede its `valid` steps."""
        steps_before = tf.cast(hops_seen, tf.int32) * self.steps_per_hop(timing)
        return steps_before + masks.cumulative_lengths(valid) > timing.warm_up

    def count_hops(self, hops_seen: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        """Add the `valid` hops to `hops_seen`. The count stops once every warm-up is over."""
        new_hops = tf.reduce_sum(tf.cast(valid, hops_seen.dtype), axis=1, keepdims=True)
        return tf.minimum(hops_seen + new_hops, self.hops(self.latency) + 1)


class SlidingWindow(NamedTuple):
    """The window that a layer slides along time."""

    span: int  # The steps from its first to its last, including the gaps of a dilation.
    stride: int


def window_of(layer: keras.Layer) -> SlidingWindow | None:
    """Return the window of a convolution, a pooling layer or a spectrogram, or else None."""
    if isinstance(layer, keras.layers.STFTSpectrogram):
        return SlidingWindow(layer.frame_length, layer.frame_step or layer.frame_length // 2)
    size = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if not (size and isinstance(size, tuple | list)):
        return None
    dilation = keras.tree.flatten(getattr(layer, "dilation_rate", 1))[0]
    stride = keras.tree.flatten(getattr(layer, "strides", 1))[0]
    return SlidingWindow((size[0] - 1) * dilation + 1, stride)


def steps_consumed(model: keras.Layer) -> tuple[int, int]:
    """Return a bound on the input steps that unpadded windows use up, and their joint stride.

    It needs no graph, and also holds for a model that is not causal.
    """
    consumed = 0
    stride = 1
    for layer in _compat.sublayers(model, include_self=True):
        window = window_of(layer)
        if window is None:
            continue
        stride *= window.stride
        if getattr(layer, "padding", None) == "valid":
            consumed += window.span - 1
    return consumed * stride, stride


def _shape(x: tf.Tensor) -> list[Count]:
    """Return the shape of a tensor or an array."""
    return list(keras.ops.shape(x) if tf.is_tensor(x) else x.shape)


def _reshape(x: tf.Tensor, shape: list[Count]) -> tf.Tensor:
    """Reshape a tensor or an array. An array stays an array."""
    return tf.reshape(x, shape) if tf.is_tensor(x) else x.reshape(shape)
