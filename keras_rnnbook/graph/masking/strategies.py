"""The strategies for making a call of unknown code on padded sequences.

Each is right only for some calls, so `UnknownCallRule` verifies a strategy before it uses it.
"""

from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import TypeAlias

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._compat import map_prediction, replace_mask
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.masking.base import (
    Training,
    mask_of,
    masking_error,
    step_mask_of,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.graph.masking.layout import SequenceLayout
from keras_rnnbook.graph.masking.per_step import fill_masked_steps, mask_for_output
from keras_rnnbook.graph.masking.sandboxed_call import PlainCall
from keras_rnnbook.graph.masking.windows import mask_of_outputs
from keras_rnnbook.graph.timing import LengthMap
from keras_rnnbook.ops import masks, pad_to

GraphFunction: TypeAlias = Callable[[Tensors, Training], Tensors]
MaskedGraphFactory: TypeAlias = Callable[[keras.Model], GraphFunction]


class PassMasksStrategy(PlainCall):
    """Hands the masks to a call that reads them itself.

    The other strategies that go by the layout override `compute_outputs` and `mask_output`.

    Args:
        call: The call.
        layout: How its outputs grow with its sequences.
        padding_values: The value by which the call knows padding, for the inputs that have one.
    """

    def __init__(
        self, call: Call, layout: SequenceLayout, padding_values: dict[int, float]
    ) -> None:
        super().__init__(call)
        self.layout = layout
        self.padding_values = padding_values

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        group_masks = [
            reduce(masks.union, [step_mask_of(xs[i]) for i in group])
            for group in self.layout.groups
        ]
        xs = list(xs)
        for index, mask in self._masks_by_input(group_masks).items():
            xs[index] = self._fill_padding(xs[index], index, mask, training)

        ys = self.compute_outputs(xs, group_masks, training)
        for i, (y, axes) in enumerate(zip(ys, self.layout.axes, strict=True)):
            if not tf.is_tensor(y):
                continue
            if 1 in axes:
                ys[i] = self.mask_output(y, group_masks[axes[1]], self.layout.lengths[i], xs)
            elif not axes and mask_of(y) is not None:
                # Keras may have handed a mask on to an output that has no time axis.
                ys[i] = replace_mask(y, None)
        return ys

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        """Make the call, given the mask of each of the layout's groups."""
        return self.run(xs, training)

    def mask_output(
        self, y: tf.Tensor, mask: Mask, length_map: LengthMap, xs: Tensors
    ) -> tf.Tensor:
        """Return an output sequence with its mask, given that of the inputs it derives from."""
        own_mask = mask_of(y)
        if own_mask is not None and own_mask.shape.rank <= y.shape.rank and length_map.is_identity:
            mask = masks.intersect(mask, tf.cast(own_mask, tf.bool))
        return replace_mask(y, mask)

    def _masks_by_input(self, group_masks: list[Mask]) -> dict[int, tf.Tensor]:
        """Return the mask of each sequence's group, by the index of the input, leaving out None."""
        input_masks = {}
        for group, mask in zip(self.layout.groups, group_masks, strict=True):
            if mask is not None:
                input_masks.update(dict.fromkeys(group, mask))
        return input_masks

    def _fill_padding(
        self, x: tf.Tensor, index: int, mask: tf.Tensor, training: Training
    ) -> tf.Tensor:
        """Return a masked sequence with the call's padding value, or else with harmless values."""
        x = replace_mask(x, mask if mask_of(x) is None else mask_of(x))
        if index not in self.padding_values:
            return fill_masked_steps([x], [0], mask, training)[0]
        padded = masks.select(mask, x, tf.constant(self.padding_values[index], x.dtype))
        return _compat.set_mask(padded, mask_of(x))


class ZeroFillStrategy(PassMasksStrategy):
    """Puts zeros at the masked steps, for a product that sums over time."""

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        zeroed = [masks.select(mask_of(x), x) for x in xs]
        return self.run(without_masks(zeroed), training)


class PerStepStrategy(PassMasksStrategy):
    """Makes the call without masks, for a call that treats each time step alone."""

    per_step = True

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        return self.run(without_masks(xs), training)

    def mask_output(
        self, y: tf.Tensor, mask: Mask, length_map: LengthMap, xs: Tensors
    ) -> tf.Tensor:
        if mask is not None and len(xs) == 1:
            # A single input also hands on the mask within its steps.
            mask = mask_for_output(mask_of(xs[0]), xs[0], y)
        return super().mask_output(y, mask, length_map, xs)


class PadRightStrategy(PassMasksStrategy):
    """Moves the valid steps to the front, for a call that reads no later step."""

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        xs = list(xs)
        for index, mask in self._masks_by_input(group_masks).items():
            xs[index] = _compat.map_with_mask(xs[index], partial(_pack, mask=mask))
        return self.run(xs, training)

    def mask_output(
        self, y: tf.Tensor, mask: Mask, length_map: LengthMap, xs: Tensors
    ) -> tf.Tensor:
        if mask is None:
            return y
        output_mask = mask_of_outputs(length_map, mask, tf.shape(y)[1])
        unpacked = map_prediction(partial(_unpack, mask=output_mask), y)
        own_mask = mask_of(y) if length_map.is_identity else None
        if own_mask is not None:
            own_mask = masks.unpack(tf.cast(own_mask, tf.bool), output_mask)
        output_mask = tf.ensure_shape(output_mask, y.shape[:2])
        return _compat.set_mask(unpacked, masks.intersect(output_mask, own_mask))


class PerElementStrategy(PadRightStrategy):
    """Makes the call once for each batch element, on just the valid steps of that element."""

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        if _compat.inside_xla():
            raise masking_error(
                self.call,
                "must run on each sequence's own length, and XLA cannot do that. Leave out "
                "`jit_compile=True`, or let the layer take a `mask`",
            )
        layout = self.layout
        first_of_group = [xs[group[0]] for group in layout.groups]
        valid = list(map(masks.materialize, group_masks, first_of_group))
        long_enough = [masks.lengths(mask) > 0 for mask in valid]
        static_shapes = [[None, *output.shape[1:]] for output in self.call.outputs]
        padded_lengths = {}
        for i, (axes, length_map) in enumerate(zip(layout.axes, layout.lengths, strict=True)):
            if axes:
                group = axes[1]
                long_enough[group] &= length_map(masks.lengths(valid[group])) > 0
                padded_lengths[i] = length_map(tf.shape(valid[group])[1])
                declared = static_shapes[i][1]
                static_shapes[i][1] = length_map.static_length(first_of_group[group], declared)

        # A sequence that is too short for the call runs with its padding, and gives zeros below.
        steps_to_run = [mask | ~ok[:, None] for mask, ok in zip(valid, long_enough, strict=True)]
        input_masks = self._masks_by_input(steps_to_run)

        def call_on_element(element: tf.Tensor) -> Tensors:
            ys = self.run(_select_element(xs, input_masks, element), training)
            for i, length in padded_lengths.items():
                ys[i] = pad_to(ys[i], length)
            return [y[0] for y in ys]

        ys = tf.map_fn(
            tf.autograph.experimental.do_not_convert(call_on_element),
            tf.range(tf.shape(valid[0])[0]),
            fn_output_signature=[tf.as_dtype(output.dtype) for output in self.call.outputs],
        )
        has_result = reduce(masks.intersect, long_enough)
        return [
            zero_masked_steps(tf.ensure_shape(y, shape), has_result)
            for y, shape in zip(ys, static_shapes, strict=True)
        ]


class TraceStrategy(PlainCall):
    """Traces the layer's `call` into a graph, whose calls then follow their own rules."""

    def __init__(self, call: Call, make_masked_graph: MaskedGraphFactory) -> None:
        super().__init__(call)
        self._make_masked_graph = make_masked_graph

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        args, kwargs = self.arguments(xs, training)
        inputs = keras.tree.flatten(args[0])
        for i, mask in enumerate(keras.tree.flatten(kwargs.get("mask"))):
            if mask is not None:
                inputs[i] = replace_mask(inputs[i], mask)
        return self._masked_graph(inputs, self.training_mode(training))

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        # A mask may still start inside the graph.
        return self.call_masked(xs, training)

    @cached_property
    def _masked_graph(self) -> GraphFunction:
        """The traced graph. An error here makes the strategy fail its verification."""
        options = [x for name, x in self.call.kwargs.items() if name not in ("mask", "training")]
        if len(self.call.args) != 1 or any(option is not None for option in options):
            raise tracing.UntraceableError("it takes further arguments.")
        traced = tracing.trace(self.operation, self.call.args[0])
        if traced.differs_in_training:
            raise tracing.UntraceableError("it does other work in training.")
        return self._make_masked_graph(traced.graph)


def _select_element(xs: Tensors, input_masks: dict[int, tf.Tensor], element: tf.Tensor) -> Tensors:
    """Return one element of each input as a batch of one, with only the valid steps of each."""
    selected = [x[element][None] if x.shape.rank else x for x in without_masks(xs)]
    for index, mask in input_masks.items():
        steps = tf.gather(selected[index], tf.where(mask[element])[:, 0], axis=1)
        selected[index] = _compat.set_mask(steps, tf.ones(tf.shape(steps)[:2], tf.bool))
    return selected


def _pack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Pack the valid steps, and keep the static shape."""
    return tf.ensure_shape(masks.pack(x, mask), x.shape)


def _unpack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Unpack the valid steps, and keep the static shape."""
    return tf.ensure_shape(masks.unpack(x, mask), x.shape)
