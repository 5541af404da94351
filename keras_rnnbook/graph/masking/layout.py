"""Which inputs of an unknown call are sequences, and how its outputs grow with them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Shape
from keras_rnnbook.graph.calls import Call, Signal, Signals
from keras_rnnbook.graph.masking.sandboxed_call import Lengths, SandboxedCall
from keras_rnnbook.graph.masking.windows import LengthMap

SEVERAL = -1  # in the place of a group, for an axis that grows with more than one
_LENGTHS = (6, 3, 60, 960)  # in the order in which they are tried
_STRIDES = (*range(1, 9), *(2**n for n in range(4, 13)))


class SequenceLayout(NamedTuple):
    steps: int  # a length that the call takes
    groups: list[list[int]]  # the places of the sequences; those of one length form a group
    axes: list[dict[int, int]]  # for each output, the group with which each of its axes grows
    lengths: list[LengthMap]  # for each output, how long its axis 1 is

    def sequences(self) -> Lengths:
        return {i: self.steps for group in self.groups for i in group}

    def group_of(self, output: int) -> int | None:
        """The group whose steps an output has."""
        group = self.axes[output].get(1)
        return None if group == SEVERAL else group


def layout_of(sandboxed: SandboxedCall) -> SequenceLayout | None:
    """None if the call takes no two lengths."""
    for places in _guesses(sandboxed.call.inputs):
        declared = {sandboxed.call.inputs[i].shape[1] for i in places} - {None}
        steps = None
        for n in (*_LENGTHS, *(length // 2 for length in declared)):
            short = _sizes(sandboxed, dict.fromkeys(places, n))
            if short and _sizes(sandboxed, dict.fromkeys(places, 2 * n)):
                steps = n
                # A single frame would not show that the output is a sequence.
                if all(shape[1] > 1 for shape in short if len(shape) > 2):
                    break
        if steps:
            return _measured(sandboxed, places, steps)
    return None


def carries_nan(call: Call) -> bool:
    """Whether steps of NaN spoil its outputs. They do not in a layer that fills gaps."""
    sandboxed = SandboxedCall(call)
    sequences = layout.sequences() if (layout := layout_of(sandboxed)) else {}
    xs = sandboxed.integer_inputs(sequences)
    for i in sequences:
        if tf.as_dtype(xs[i].dtype).is_floating:
            xs[i][:, 1::2] = xs[i][:, 2::4] = np.nan
    ys = filter(tf.is_tensor, keras.tree.flatten(sandboxed.try_call(xs, sequences)))
    return any(np.isnan(np.asarray(y, complex)).any() for y in ys if y.dtype != tf.string)


def _guesses(inputs: Signals) -> list[list[int]]:
    """Sets of inputs that may be the sequences, the likeliest first."""
    if known := [i for i, x in enumerate(inputs) if x.is_sequence and x.shape[1] != 1]:
        return [known]
    wide = [i for i, x in enumerate(inputs) if len(x.shape) > 1]
    vectors = [i for i in wide if len(inputs[i].shape) > 2]
    free = [i for i in wide if i in vectors or inputs[i].shape[1] is None]
    guesses = map(tuple, [free, vectors, wide, *zip(wide)])
    return [list(guess) for guess in dict.fromkeys(guesses) if guess]


def _sizes(sandboxed: SandboxedCall, lengths: Lengths) -> list[Shape]:
    """The shapes of the outputs, or none if it does not take these lengths."""
    ys = sandboxed.try_call(sandboxed.integer_inputs(lengths), lengths)
    return [] if ys is None else [tuple(getattr(y, "shape", ())) for y in keras.tree.flatten(ys)]


def _measured(sandboxed: SandboxedCall, places: list[int], steps: int) -> SequenceLayout:
    base = dict.fromkeys(places, steps)

    def sizes(group: list[int], length: int) -> list[Shape]:
        return _sizes(sandboxed, base | dict.fromkeys(group, length))

    def size(group: list[int], output: int, length: int) -> int:
        return found[output][1] if (found := sizes(group, length)) else 0

    units = _with_their_masks(sandboxed.call, places)
    groups = [unit for unit in units if units[1:] and sizes(unit, 2 * steps)]
    groups += filter(None, [[i for unit in units if unit not in groups for i in unit]])
    short = _sizes(sandboxed, base)
    axes, lengths = [dict[int, int]() for _ in short], [LengthMap()] * len(short)
    for g, group in enumerate(groups):
        for k, (before, after) in enumerate(zip(short, sizes(group, 2 * steps), strict=False)):
            grown = [axis for axis, n in enumerate(before) if n != after[axis]]
            axes[k].update({axis: SEVERAL if axis in axes[k] else g for axis in grown})
            if 1 in grown and (before[1], after[1]) != (steps, 2 * steps):
                lengths[k] = _fitted(partial(size, group, k), steps)
    return SequenceLayout(2 * steps, groups, axes, lengths)


def _with_their_masks(call: Call, places: list[int]) -> list[list[int]]:
    """Each sequence, with the mask that the graph passes for it, if any."""
    given = map(keras.tree.flatten, (call.args[:1], call.kwargs.get("mask")))
    owners = {mask: x for x, mask in zip(*given, strict=False) if isinstance(mask, Signal)}
    units = defaultdict[int, list[int]](list)
    for i in places:
        owner = owners.get(call.inputs[i])
        units[i if owner is None else call.inputs.index(owner)].append(i)
    return list(units.values())


def _fitted(size: Callable[[int], int], start: int) -> LengthMap:
    """From the next two lengths at which the size rises."""

    def rise(n: int) -> int:
        before = size(n)
        far = next((step for step in _STRIDES if size(n + step) > before), 1)
        return n + bisect_left(range(far), True, far // 2, key=lambda k: size(n + k) > before)

    first = rise(start)
    second = rise(first)
    up, down = max(size(second) - size(first), 1), second - first
    return LengthMap(up, size(first) * down - first * up, down)
