"""Runs the passes of a time loop over segments of a fixed length.

XLA compiles once for each shape. So sequences whose length varies are cut into segments, the last
of which is padded, and one program runs them in turn. All sequences here are time-major.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import ops
from keras_rnnbook._types import State, T, Tensors
from keras_rnnbook.engines.loop_passes import (
    LoopConstants,
    LoopOutputs,
    LoopPasses,
    LoopPrimals,
    SavedActivations,
)
from keras_rnnbook.ops import device, flatten, map_tensors, unflatten

# A CPU skips the padding, so few lengths will do. A GPU computes it, so there the lengths double.
_CPU_LENGTHS = [32, 128, 512, 2048]
_GPU_LENGTHS = [32, 64, 128, 256]
# On a CPU, a segment of this many values fits the cache, and far outlasts the call that starts it.
_MAX_SEGMENT_VALUES = 2**18


@dataclass(frozen=True)
class WholePasses:
    """The two passes over whole sequences.

    Attributes:
        passes: Their equations.
        forward_program: `passes.forward`, either as it is or compiled.
        backward_program: The same for `passes.backward`.
    """

    passes: LoopPasses
    forward_program: Callable[..., Any]
    backward_program: Callable[..., Any]

    def forward(
        self, primals: LoopPrimals, constants: LoopConstants, save: bool
    ) -> tuple[LoopOutputs, SavedActivations]:
        """Return the results of the loop, and with `save` what `backward` needs."""
        state, stacks = self.forward_program(primals, constants, save)
        return self.passes.unpack(state, stacks, constants.return_sequences, save)

    def backward(
        self,
        primals: LoopPrimals,
        constants: LoopConstants,
        saved: SavedActivations,
        cotangents: LoopOutputs,
    ) -> LoopPrimals:
        """Return the cotangents of the primals, given those of the loop's results."""
        if self.passes.analysis.added_input_width:
            # The pass does not read the inputs then, so their memory can be freed.
            primals = primals._replace(projected=None)
        return self.backward_program(primals, constants, saved, cotangents)


@dataclass(frozen=True)
class SegmentedPasses:
    """The same two passes, segment by segment.

    Attributes:
        whole: The passes that run each segment.
        steps: The length of the sequences.
        size: The length of a segment.
        count: The number of segments. A Python 1 keeps a loop out of the graph.
    """

    whole: WholePasses
    steps: int | tf.Tensor
    size: int | tf.Tensor
    count: int | tf.Tensor

    def forward(
        self, primals: LoopPrimals, constants: LoopConstants, save: bool
    ) -> tuple[LoopOutputs, Any]:
        """Do what `WholePasses.forward` does. Each saved tensor becomes one for each segment."""
        saved_structure = self.whole.passes.saved_structure(primals.state, save)
        structure = 0 if constants.return_sequences else None, saved_structure

        def run_segment(index: tf.Tensor, state: State) -> tuple[State, Tensors]:
            segment = LoopPrimals(self._cut(primals.projected, index), state, primals.values)
            results, saved = self.whole.forward(segment, self._constants_of(constants, index), save)
            return results.state, flatten((results.outputs, saved))

        dtypes = [primals.state[0].dtype] * len(flatten(structure))
        state, arrays = self._repeat(run_segment, primals.state, dtypes, reverse=False)
        outputs, saved = unflatten(structure, arrays)
        return LoopOutputs(map_tensors(self._join, outputs), state), saved

    def backward(
        self, primals: LoopPrimals, constants: LoopConstants, saved: Any, cotangents: LoopOutputs
    ) -> LoopPrimals:
        """Do what `WholePasses.backward` does, given what `forward` has saved."""
        projected = None if self.whole.passes.analysis.added_input_width else primals.projected

        def run_segment(index: tf.Tensor, carry: tuple[State, Tensors]) -> tuple[Any, Tensors]:
            d_state, sums = carry
            gradients = self.whole.backward(
                primals._replace(projected=self._cut(projected, index)),
                self._constants_of(constants, index),
                map_tensors(lambda array: self._read(array, index), saved),
                LoopOutputs(self._cut(cotangents.outputs, index), d_state),
            )
            pairs = zip(sums, gradients.values, strict=True)
            sums = [total + tf.cast(gradient, total.dtype) for total, gradient in pairs]
            return (gradients.state, sums), [gradients.projected]

        zeros = [tf.zeros(x.shape, ops.accumulation_dtype(x.dtype)) for x in primals.values]
        (d_state, sums), (d_projected,) = self._repeat(
            run_segment, (cotangents.state, zeros), [primals.projected.dtype], reverse=True
        )
        d_values = [tf.cast(total, x.dtype) for total, x in zip(sums, primals.values, strict=True)]
        return LoopPrimals(self._join(d_projected), d_state, d_values)

    def _repeat(
        self,
        body: Callable[[tf.Tensor, T], tuple[T, Tensors]],
        carry: T,
        dtypes: Sequence[tf.DType],
        reverse: bool,
    ) -> tuple[T, list[Any]]:
        """Run `carry, results = body(index, carry)` for each segment, and collect the results.

        Unlike `ops.scan` it does not stack them, which would copy them.
        """
        if self._is_single:
            return body(0, carry)

        def iterate(i: tf.Tensor, carry: T, arrays: list[tf.TensorArray]) -> object:
            index = self.count - 1 - i if reverse else i
            next_carry, results = body(index, carry)
            arrays = [array.write(index, x) for array, x in zip(arrays, results, strict=True)]
            return i + 1, ops.ensure_shapes_like(next_carry, carry), arrays

        arrays = [tf.TensorArray(dtype, self.count, clear_after_read=False) for dtype in dtypes]
        _, carry, arrays = tf.while_loop(lambda i, *_: i < self.count, iterate, (0, carry, arrays))
        return carry, arrays

    @property
    def _is_single(self) -> bool:
        return isinstance(self.count, int) and self.count == 1

    def _read(self, results: Any, index: tf.Tensor) -> tf.Tensor:
        return results if self._is_single else results.read(index)

    def _join(self, results: Any) -> tf.Tensor:
        """Undo `_cut`."""
        joined = results if self._is_single else ops.merge_leading_axes(results.stack())
        return joined[: self.steps]

    def _cut(self, x: tf.Tensor | None, index: tf.Tensor) -> tf.Tensor | None:
        """Return one segment of a sequence, padded with zeros. None stays None."""
        if x is None:
            return None
        start = index * self.size
        return ops.pad_to(x[start : start + self.size], self.size, axis=0)

    def _constants_of(self, constants: LoopConstants, index: tf.Tensor) -> LoopConstants:
        length = constants.length
        if length is not None:
            # One step runs even if all are masked. An inlined loop could not stack no results.
            least = 0 if constants.mask is None else 1
            length = tf.maximum(tf.minimum(length - index * self.size, self.size), least)
        return constants._replace(mask=self._cut(constants.mask, index), length=length)


def in_one_segment(whole: WholePasses, steps: int | tf.Tensor, multiple: int) -> SegmentedPasses:
    """Pad sequences to a positive multiple of some time steps."""
    return SegmentedPasses(whole, steps, multiple * _count_segments(steps, multiple), count=1)


def in_segments(whole: WholePasses, primals: LoopPrimals) -> SegmentedPasses:
    """Cut sequences into segments, so that few programs serve all lengths."""
    projected = primals.projected
    steps, batch_size, projected_width = keras.ops.shape(projected)
    width = max(projected_width, sum(tensor.shape[1] for tensor in primals.state))
    size = _choose_length(steps, batch_size * width)
    return SegmentedPasses(whole, steps, size, _count_segments(steps, size))


def _choose_length(steps: int | tf.Tensor, values_per_step: int | tf.Tensor) -> int | tf.Tensor:
    """Return the least length that holds the sequences, unless such a segment is too large."""
    lengths = _GPU_LENGTHS if device.has_gpu() else _CPU_LENGTHS
    length = lengths[0]
    for shorter, longer in pairwise(lengths):
        fits = device.has_gpu() or values_per_step <= _MAX_SEGMENT_VALUES // longer
        if fits is False:
            break
        is_better = (steps > shorter) & fits
        if isinstance(is_better, bool):
            length = longer if is_better else length
        else:
            length = tf.where(is_better, longer, length)
    return length


def _count_segments(steps: int | tf.Tensor, size: int | tf.Tensor) -> int | tf.Tensor:
    """Return how many segments hold the time steps. An empty sequence gets one too."""
    count = (steps + size - 1) // size
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)
