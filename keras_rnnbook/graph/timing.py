"""When the time steps of a signal fall, in a model that changes the rate or looks ahead.

A chunk of `n` input steps gives every signal exactly `n / hop` steps. At the start of a stream,
some of those come before the first step that the model gives on a whole sequence. They are the
signal's warm-up, and are masked. A signal that looks ahead still has steps to come when the inputs
end. They are its tail, and the model runs on past the end to compute them.

For example, `Conv1D(kernel_size=5, strides=2)` has a hop of 2. Its first output is complete at
input step 4, so its warm-up is two steps of its own. `Conv1D(kernel_size=5, padding="same")` has
a warm-up of two steps, and a tail of two.
"""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from math import ceil, lcm, prod
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.layers.log_mel import LogMel
from keras_rnnbook.ops import masks, pad_to

Count: TypeAlias = tf.Tensor  # A number of steps: a tensor, an array or a plain integer.


class LengthMap(NamedTuple):
    """How long a call's output is: `(n * up + shift) // down` steps for `n` input steps."""

    up: int = 1
    shift: int = 0
    down: int = 1

    @classmethod
    def of_window(cls, span: int, stride: int) -> "LengthMap":
        """Return the map of an unpadded sliding window."""
        return cls(shift=stride - span, down=stride)

    def __call__(self, input_length: Count) -> Count:
        return (input_length * self.up + self.shift) // self.down

    @property
    def is_identity(self) -> bool:
        """Whether the output is always as long as the input."""
        return self == LengthMap()

    def static_length(self, x: tf.Tensor, declared: int | None) -> int | None:
        """Return the output's static length. In verification it is not the `declared` one."""
        return declared if x.shape[1] is None else self(x.shape[1])

    def shortest_input(self, output_length: Count) -> Count:
        """Return the fewest input steps that give this many output steps."""
        return (output_length * self.down - self.shift + self.up - 1) // self.up

    def then(self, later: "LengthMap") -> tuple["LengthMap", ...]:
        """Return the maps that apply this one and then another. Where one will do, it is one."""
        if self.down > 1 and later.up > 1:
            return self, later
        shift = self.shift * later.up + later.shift * self.down
        return (LengthMap(self.up * later.up, shift, self.down * later.down),)


class Timing(NamedTuple):
    """When a signal's time steps fall, relative to those of the model's fastest input.

    Attributes:
        start: The step of the stream at which a whole sequence has its first step. It is negative
            if the sequence starts with zeros that the stream leaves out.
        length_maps: Applied in order, they give the signal's length from that of the input.
    """

    start: int = 0
    length_maps: tuple[LengthMap, ...] = ()

    @property
    def hop(self) -> Fraction:
        """The number of input steps for each step of the signal."""
        return _hop_of(self.length_maps)

    @property
    def warm_up(self) -> int:
        """The length of the warm-up, in the signal's own steps."""
        return max(self.start, 0)

    @property
    def padding(self) -> int:
        """The number of steps of zeros that a whole sequence has before the stream's first step."""
        return max(-self.start, 0)

    @property
    def tail(self) -> int:
        """The number of the signal's steps that are yet to come after the last whole hop."""
        return self.start + self.steps(0)

    @property
    def look_ahead(self) -> int:
        """By how many of its own steps the signal is late, because it reads the future."""
        return min(self.warm_up, self.tail)

    def steps(self, length: Count) -> Count:
        """Return how many steps the signal has in a whole sequence of `length` input steps."""
        for length_map in self.length_maps:
            length = length_map(length)
        return length

    def shortest_input(self, steps: Count) -> Count:
        """Return the fewest input steps for which a whole sequence has this many steps."""
        for length_map in reversed(self.length_maps):
            steps = length_map.shortest_input(steps)
        return steps

    def chunk_steps(self, length: Count) -> Count:
        """Return how many steps the signal has in a chunk of `length` input steps."""
        hop = self.hop
        return length if hop == 1 else length * hop.denominator // hop.numerator

    def input_steps(self, steps: Count) -> Count:
        """Undo `chunk_steps`."""
        hop = self.hop
        return steps if hop == 1 else steps * hop.numerator // hop.denominator

    def at_input_rate(self, flags: Mask) -> Mask:
        """Return flags for the steps of an input as flags for those of the fastest input."""
        hop = self.hop
        if flags is None or hop == 1:
            return flags
        return masks.repeat_steps(masks.to_step_mask(flags), hop.numerator)[:, :: hop.denominator]

    def at_own_rate(self, flags: np.ndarray) -> np.ndarray:
        """Undo `at_input_rate` on an array."""
        if self.hop == 1:
            return flags
        return flags[:, self.input_steps(np.arange(self.chunk_steps(flags.shape[1])))]

    def mapped(self, start: int, *length_maps: LengthMap) -> "Timing":
        """Return the timing of a call's output, which has this `start` and these lengths."""
        maps = self.length_maps
        for later in length_maps:
            maps = (*maps[:-1], *maps[-1].then(later)) if maps else (later,)
        return Timing(start, tuple(x for x in maps if not x.is_identity))

    def slowed(self, factor: Fraction) -> "Timing":
        """Return the timing relative to an input that is `factor` times as fast."""
        slower = LengthMap(up=factor.denominator, down=factor.numerator)
        return Timing().mapped(self.start, slower, *self.length_maps)


class HopClock:
    """Converts between a model's hops and the time steps of its signals.

    In a `Batch`, a signal with several steps in each hop is folded to `(batch, hops, steps, ...)`.
    So training windows, blocks and the influence need to know nothing of rates.

    Attributes:
        hop: The fewest input steps that move every signal on by whole steps.
        latency: The longest warm-up of any signal, in input steps.
        tail: The input steps, in whole hops, for which the model must run on past their end.
    """

    def __init__(self, timings: Iterable[Timing]) -> None:
        timings = [Timing(), *timings]
        self.hop = lcm(*(timing.hop.numerator for timing in timings))
        self.latency = max(ceil(timing.warm_up * timing.hop) for timing in timings)
        self.tail = self.hop * max(ceil(timing.tail * timing.hop / self.hop) for timing in timings)

    def hops(self, length: Count) -> Count:
        """Return how many hops it takes to cover `length` input steps."""
        if self.hop == 1:
            return length
        return (length + self.hop - 1) // self.hop

    def hops_to_finish(self, length: Count) -> Count:
        """Return how many hops it takes to compute all that `length` input steps give."""
        return self.hops(length + self.tail) if self.tail else self.hops(length)

    def steps_per_hop(self, timing: Timing) -> int:
        """Return how many steps a signal has in each of the model's hops."""
        return timing.chunk_steps(self.hop)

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
        if self.hop > 1 or self.tail or timing.warm_up:
            x = tf.pad(x, [[0, 0], [timing.warm_up, 0]] + [[0, 0]] * (x.shape.rank - 2))
            x = pad_to(x, hops * self.steps_per_hop(timing))
        return self.fold(x, timing)

    def trim(self, x: tf.Tensor, timing: Timing, length: Count) -> tf.Tensor:
        """Return those steps of an unfolded signal that a sequence of `length` input steps has."""
        return x[:, timing.warm_up : timing.warm_up + timing.steps(length)]

    def spread(self, flags: Mask, timing: Timing) -> Mask:
        """Return flags for the hops, `(batch, hops)`, as flags for a signal's steps."""
        return None if flags is None else masks.repeat_steps(flags, self.steps_per_hop(timing))

    def past_warm_up(self, running: tf.Tensor, timing: Timing, hops_seen: tf.Tensor) -> tf.Tensor:
        """Return where a signal is past its warm-up, if `hops_seen` precede its `running` steps."""
        steps_before = tf.cast(hops_seen, tf.int32) * self.steps_per_hop(timing)
        return steps_before + masks.cumulative_lengths(running) > timing.warm_up

    def before_end(self, steps_left: tf.Tensor, timing: Timing) -> tf.Tensor:
        """Return where a signal has not yet ended. For `steps_left`, see `Batch`."""
        positions = np.arange(self.steps_per_hop(timing))
        needed = timing.shortest_input(positions - timing.start + 1).astype("float32")
        if len(needed) == 1:
            return steps_left >= needed[0]
        return self.unfold(steps_left[:, :, None] >= needed, timing)

    def count_hops(self, hops_seen: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        """Add the `valid` hops to `hops_seen`. The count stops once every warm-up is over."""
        new_hops = tf.reduce_sum(tf.cast(valid, hops_seen.dtype), axis=1, keepdims=True)
        return tf.minimum(hops_seen + new_hops, self.hops(self.latency) + 1)


class SlidingWindow(NamedTuple):
    """The window that a layer slides along time, or along another axis."""

    span: int  # The steps from its first to its last, including the gaps of a dilation.
    stride: int

    def same_padding(self, length: Count) -> tuple[Count, Count]:
        """Return how many steps `padding="same"` puts before and after so many steps."""
        total = self.span - 1 - (length - 1) % self.stride
        total = tf.maximum(total, 0) if tf.is_tensor(total) else total * (total > 0)
        return total // 2, total - total // 2


def window_of(layer: keras.Layer, axis: int = 1) -> SlidingWindow | None:
    """Return the window of a convolution, a pooling layer or a spectrogram, or else None."""
    if isinstance(layer, keras.layers.STFTSpectrogram | LogMel):
        return SlidingWindow(layer.frame_length, layer.frame_step or layer.frame_length // 2)
    size = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
    if not (size and isinstance(size, tuple | list)):
        return None
    dilation = np.broadcast_to(getattr(layer, "dilation_rate", 1), len(size))[axis - 1]
    stride = np.broadcast_to(getattr(layer, "strides", 1), len(size))[axis - 1]
    return SlidingWindow((size[axis - 1] - 1) * int(dilation) + 1, int(stride))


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


@cache  # A stream asks at every chunk, and arithmetic on fractions is slow.
def _hop_of(length_maps: tuple[LengthMap, ...]) -> Fraction:
    return Fraction(prod(x.down for x in length_maps), prod(x.up for x in length_maps))


def _shape(x: tf.Tensor) -> list[Count]:
    """Return the shape of a tensor or an array."""
    return list(keras.ops.shape(x) if tf.is_tensor(x) else x.shape)


def _reshape(x: tf.Tensor, shape: list[Count]) -> tf.Tensor:
    """Reshape a tensor or an array. An array stays an array."""
    return tf.reshape(x, shape) if tf.is_tensor(x) else x.reshape(shape)
