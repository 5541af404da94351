"""Measures which inputs of an unknown call are sequences, and how its outputs grow with them."""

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
from keras_rnnbook.graph.timing import LengthMap

# Stands in the place of a group's index, for an axis that grows with more than one group.
SEVERAL_GROUPS = -1
# The lengths at which a call is tried, in order. The long ones suit a layer that cuts frames.
_LENGTHS_TO_TRY = (6, 3, 60, 960)
# The distances at which to look for the next length that gives a longer output.
_STRIDES_TO_TRY = (*range(1, 9), *(2**n for n in range(4, 13)))


class SequenceLayout(NamedTuple):
    """How the shapes of a call's outputs depend on the lengths of its sequences.

    Attributes:
        steps: A length that the call takes for all its sequences.
        groups: The indices of the inputs that are sequences. Those that must have the same length
            form a group.
        axes: For each output, the index of the group with which each of its growing axes grows.
        lengths: For each output, how the size of its axis 1 follows from the length of that group.
    """

    steps: int
    groups: list[list[int]]
    axes: list[dict[int, int]]
    lengths: list[LengthMap]

    def sequences(self) -> Lengths:
        """Return a length that the call takes for each sequence, by the index of the input."""
        return {index: self.steps for group in self.groups for index in group}

    def group_of(self, output: int) -> int | None:
        """Return the index of the one group whose time steps an output has, if there is one."""
        group = self.axes[output].get(1)
        return None if group == SEVERAL_GROUPS else group

    @property
    def grows_only_along_time(self) -> bool:
        """Whether no output has a growing axis other than axis 1."""
        return all(set(axes) <= {1} for axes in self.axes)


def measure_layout(sandboxed: SandboxedCall) -> SequenceLayout | None:
    """Return a call's layout, or None if it does not run on two different lengths."""
    for indices in _guess_sequences(sandboxed.call.inputs):
        length = _find_working_length(sandboxed, indices)
        if length:
            return _measure_growth(sandboxed, indices, length)
    return None


def passes_nan_on(call: Call) -> bool:
    """Return whether time steps of NaN reach a call's outputs. A layer may fill such gaps."""
    sandboxed = SandboxedCall(call)
    layout = measure_layout(sandboxed)
    lengths = layout.sequences() if layout else {}
    xs = sandboxed.integer_inputs(lengths)
    for index in lengths:
        x = xs[index]
        if tf.as_dtype(x.dtype).is_floating:
            # Three of every four steps become NaN, so that a stride cannot miss them all.
            x[:, 1::2] = np.nan
            x[:, 2::4] = np.nan
    ys = filter(tf.is_tensor, keras.tree.flatten(sandboxed.try_call(xs, lengths)))
    return any(np.isnan(np.asarray(y, complex)).any() for y in ys if y.dtype != tf.string)


def _guess_sequences(inputs: Signals) -> list[list[int]]:
    """Return the sets of inputs, by index, that may be the sequences. The likeliest comes first."""
    known = [i for i, x in enumerate(inputs) if x.is_sequence and x.shape[1] != 1]
    if known:
        return [known]
    with_second_axis = [i for i, x in enumerate(inputs) if len(x.shape) > 1]
    with_features = [i for i in with_second_axis if len(inputs[i].shape) > 2]
    likeliest = [i for i in with_second_axis if i in with_features or inputs[i].shape[1] is None]
    each_alone = [[i] for i in with_second_axis]
    guesses = []
    for guess in [likeliest, with_features, with_second_axis, *each_alone]:
        if guess and guess not in guesses:
            guesses.append(guess)
    return guesses


def _find_working_length(sandboxed: SandboxedCall, indices: list[int]) -> int | None:
    """Return a length for these inputs at which the call runs, as it does at twice that length."""
    declared = {sandboxed.call.inputs[i].shape[1] for i in indices} - {None}
    working_length = None
    for length in (*_LENGTHS_TO_TRY, *(size // 2 for size in declared)):
        shapes = _output_shapes(sandboxed, dict.fromkeys(indices, length))
        if shapes and _output_shapes(sandboxed, dict.fromkeys(indices, 2 * length)):
            working_length = length
            # An output of a single frame would not show that it is a sequence.
            if all(shape[1] > 1 for shape in shapes if len(shape) > 2):
                break
    return working_length


def _output_shapes(sandboxed: SandboxedCall, lengths: Lengths) -> list[Shape]:
    """Return the shapes of the outputs, or an empty list if the call fails on these lengths."""
    ys = sandboxed.try_call(sandboxed.integer_inputs(lengths), lengths)
    if ys is None:
        return []
    return [tuple(getattr(y, "shape", ())) for y in keras.tree.flatten(ys)]


def _measure_growth(sandboxed: SandboxedCall, indices: list[int], length: int) -> SequenceLayout:
    """Double the length of each group of sequences in turn, and see which output axes grow."""
    base_lengths = dict.fromkeys(indices, length)

    def shapes_with(group: list[int], group_length: int) -> list[Shape]:
        return _output_shapes(sandboxed, base_lengths | dict.fromkeys(group, group_length))

    def output_length(group: list[int], output: int, group_length: int) -> int:
        shapes = shapes_with(group, group_length)
        return shapes[output][1] if shapes else 0

    # A sequence that can be lengthened alone is a group of its own. All others form one group.
    sequences = _sequences_with_masks(sandboxed.call, indices)
    groups = []
    tied: list[int] = []
    for sequence in sequences:
        if len(sequences) > 1 and shapes_with(sequence, 2 * length):
            groups.append(sequence)
        else:
            tied += sequence
    if tied:
        groups.append(tied)

    base_shapes = _output_shapes(sandboxed, base_lengths)
    axes: list[dict[int, int]] = [{} for _ in base_shapes]
    length_maps = [LengthMap()] * len(base_shapes)
    for group_index, group in enumerate(groups):
        shape_pairs = zip(base_shapes, shapes_with(group, 2 * length), strict=False)
        for output, (before, after) in enumerate(shape_pairs):
            grown = [axis for axis, size in enumerate(before) if size != after[axis]]
            for axis in grown:
                axes[output][axis] = SEVERAL_GROUPS if axis in axes[output] else group_index
            if 1 in grown and (before[1], after[1]) != (length, 2 * length):
                length_maps[output] = _fit_length_map(partial(output_length, group, output), length)
    return SequenceLayout(2 * length, groups, axes, length_maps)


def _sequences_with_masks(call: Call, indices: list[int]) -> list[list[int]]:
    """Return the index of each sequence, together with that of any mask that is passed for it."""
    inputs = call.inputs
    passed_masks = keras.tree.flatten(call.kwargs.get("mask"))
    pairs = zip(keras.tree.flatten(call.args[:1]), passed_masks, strict=False)
    sequence_of_mask = {mask: x for x, mask in pairs if isinstance(mask, Signal)}
    by_sequence = defaultdict[int, list[int]](list)
    for index in indices:
        sequence = sequence_of_mask.get(inputs[index])
        by_sequence[index if sequence is None else inputs.index(sequence)].append(index)
    return list(by_sequence.values())


def _fit_length_map(output_length: Callable[[int], int], start: int) -> LengthMap:
    """Fit a length map to the next two input lengths after `start` at which the output grows."""

    def next_rise(length: int) -> int:
        current = output_length(length)

        def has_risen(extra: int) -> bool:
            return output_length(length + extra) > current

        upper = next(filter(has_risen, _STRIDES_TO_TRY), 1)
        return length + bisect_left(range(upper), True, lo=upper // 2, key=has_risen)

    first = next_rise(start)
    second = next_rise(first)
    first_output = output_length(first)
    up = max(output_length(second) - first_output, 1)
    down = second - first
    return LengthMap(up, first_output * down - first * up, down)
