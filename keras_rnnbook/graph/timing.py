"""When the steps of a signal fall, in a model that has strides or unpadded windows.

A chunk of `n` input steps gives every signal just `n / hop` steps. At a stream's start some of
those precede the first that the whole-sequence call has. They are the warm-up, and are masked.
"""

from collections.abc import Iterable
from math import lcm
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import masks, pad_to


class Timing(NamedTuple):
    hop: int = 1  # input steps for each of the signal's
    delay: int = 0  # the number of the input step that completes its first
    padding: int = 0  # steps of zeros that the whole-sequence call has before that one

    @property
    def warm_up(self) -> int:
        """In its own steps."""
        return self.delay // self.hop

    def steps(self, length: Any) -> Any:
        """How many it has, once the model has read `length`."""
        return (length - self.delay + self.hop - 1) // self.hop

    def windowed(self, lag: int, stride: int) -> "Timing":
        """That of windows over the signal, of which the first ends at its step `lag`."""
        return Timing(self.hop * stride, self.delay + lag * self.hop)


class HopClock:
    """A model's step is its hop: the fewest input steps that move each signal by whole steps.

    In a `Batch`, what has several steps in a hop is folded, `(batch, hops, steps, ...)`. So
    windows, blocks and the influence know nothing of rates.
    """

    def __init__(self, timings: Iterable[Timing]) -> None:
        timings = [Timing(), *timings]
        self.hop = lcm(*(x.hop for x in timings))
        self.latency = max(x.warm_up * x.hop for x in timings)  # of the slowest to start

    def hops(self, steps: Any) -> Any:
        """How many it takes to cover so many input steps."""
        return steps if self.hop == 1 else (steps + self.hop - 1) // self.hop

    def uneven_chunk_edges(self, steps: int) -> list[int]:
        """The edges of a few uneven chunks, in the warm-up and after it."""
        inner = self.hop, (self.hops(self.latency) + 3) * self.hop
        return sorted({0, *(min(cut, steps) for cut in inner), steps})

    def steps_per_hop(self, timing: Timing) -> int:
        """A signal's steps in each hop."""
        return self.hop // timing.hop

    def fold(self, x: Any, timing: Timing) -> Any:
        if x is None or (rate := self.steps_per_hop(timing)) == 1:
            return x
        rows, steps, *rest = _shape(x)
        return _reshape(x, [rows, steps // rate, rate, *rest])

    def unfold(self, x: Any, timing: Timing) -> Any:
        if x is None or self.steps_per_hop(timing) == 1:
            return x
        rows, hops, rate, *rest = _shape(x)
        return _reshape(x, [rows, hops * rate, *rest])

    def align_and_fold(self, x: tf.Tensor, timing: Timing, hops: Any) -> tf.Tensor:
        """Folds what goes with a signal's steps in the whole-sequence call, such as targets."""
        if self.hop == 1 and not timing.warm_up:
            return x
        x = tf.pad(x, [[0, 0], [timing.warm_up, 0]] + [[0, 0]] * (x.shape.rank - 2))
        return self.fold(pad_to(x, hops * self.steps_per_hop(timing)), timing)

    def trim(self, x: Any, timing: Timing, length: Any) -> Any:
        """Those of a signal's steps, unfolded, that the whole-sequence call has."""
        return x[:, timing.warm_up : timing.warm_up + timing.steps(length)]

    def mask_at(self, mask: Mask, timing: Timing) -> Mask:
        """The inputs' folded mask, at the steps that complete those of a signal."""
        if mask is None or self.hop == 1:
            return mask
        return self.unfold(mask, Timing())[:, timing.delay % timing.hop :: timing.hop]

    def past_warm_up(self, valid: tf.Tensor, timing: Timing, seen: tf.Tensor) -> tf.Tensor:
        """Where a signal is past its warm-up, if `seen` hops have come before its `valid` steps."""
        return (
            tf.cast(seen, tf.int32) * self.steps_per_hop(timing) + masks.cumulative_lengths(valid)
            > timing.warm_up
        )

    def count_hops(self, seen: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        """`seen` after some hops. It stops once they are too many to matter."""
        more = tf.reduce_sum(tf.cast(valid, seen.dtype), axis=1, keepdims=True)
        return tf.minimum(seen + more, self.hops(self.latency) + 1)


def window_of(layer: keras.Layer) -> tuple[int, int] | None:
    """The span and the stride, on its first axis, of a layer that slides a window."""
    if isinstance(layer, keras.layers.STFTSpectrogram):
        return layer.frame_length, layer.frame_step or layer.frame_length // 2
    size = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if not (size and isinstance(size, tuple | list)):
        return None
    dilation, strides = (getattr(layer, name, 1) for name in ("dilation_rate", "strides"))
    return (size[0] - 1) * keras.tree.flatten(dilation)[0] + 1, keras.tree.flatten(strides)[0]


def steps_consumed(model: keras.Layer) -> tuple[int, int]:
    """A bound on the steps that unpadded windows need beyond the first, and their joint stride.

    It needs no graph, and holds also for a model that is not causal.
    """
    lost, stride = 0, 1
    for layer in _compat.sublayers(model, include_self=True):
        if window := window_of(layer):
            lost += (window[0] - 1) * (getattr(layer, "padding", None) == "valid")
            stride *= window[1]
    return lost * stride, stride


def _shape(x: Any) -> list[Any]:
    return list(keras.ops.shape(x) if tf.is_tensor(x) else x.shape)


def _reshape(x: Any, shape: list[Any]) -> Any:
    return tf.reshape(x, shape) if tf.is_tensor(x) else x.reshape(shape)
