"""The mask rule for Keras's attention layers, which read the masks of queries and values."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config, Tensors
from keras_rnnbook.graph.calls import Signal, Signals, signals
from keras_rnnbook.graph.masking.base import SAME_STEPS, MaskRule, Training, step_mask_of
from keras_rnnbook.ops import masks

# The axes of the attention scores along which the queries and the values lie.
_QUERY_AXIS = -2
_VALUE_AXIS = -1

Move = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # `masks.pack` or `masks.unpack`


class AttentionRule(MaskRule):
    """Hands an attention layer its masks. Where it counts positions, the valid steps are packed.

    The first output has the steps of the queries. Any further output holds the scores.
    """

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        query, value, *_ = self._sequence_tensors(xs)
        if not self._counts_positions(step_mask_of(query) is step_mask_of(value)):
            # The layer gets copies, because Keras takes the masks off the tensors that it is given.
            copies = [_compat.set_mask(tf.identity(x), step_mask_of(x)) for x in xs]
            y, *scores = self.run(copies, training)
            return [_compat.replace_mask(y, step_mask_of(query)), *scores]

        query_mask = masks.materialize(step_mask_of(query), query)
        value_mask = masks.materialize(step_mask_of(value), value)
        y, *scores = self._call_packed(xs, query_mask, value_mask, training)
        y = _compat.set_mask(_move_steps(masks.unpack, y, query_mask), step_mask_of(query))
        return [y, *(_move_score_steps(masks.unpack, x, query_mask, value_mask) for x in scores)]

    def step_change(self, output: Signal) -> Hashable:
        return SAME_STEPS if output is self.call.outputs[0] else None

    def step_sources(self, output: Signal) -> Signals:
        return self._sequences[:1]

    def unmasked_time_axes(self, output: Signal) -> set[int]:
        return set() if output is self.call.outputs[0] else {_QUERY_AXIS, _VALUE_AXIS}

    def _call_packed(
        self, xs: Tensors, query_mask: tf.Tensor, value_mask: tf.Tensor, training: Training
    ) -> Tensors:
        """Make the call with the valid steps of every sequence and mask moved to the front."""
        # One entry each for the queries, the values and the keys, which go with the values.
        valid = [query_mask, value_mask, value_mask]
        packed_value_mask = _packed_step_mask(value_mask)
        packed_valid = [_packed_step_mask(query_mask), packed_value_mask, packed_value_mask]
        packed = [
            _compat.set_mask(_move_steps(masks.pack, x, valid[i]), packed_valid[i])
            for i, x in enumerate(self._sequence_tensors(xs))
        ]

        arguments = self._by_name(*self.arguments(xs, training))
        if "inputs" in arguments:
            # `Attention` and `AdditiveAttention` take a list of sequences, and one of two masks.
            del arguments["inputs"]
            if arguments.get("mask") is not None:
                passed = arguments["mask"]
                arguments["mask"] = list(map(_pack_passed_mask, passed, valid[:2], packed_valid))
            return keras.tree.flatten(self.layer(packed, **arguments))

        for i, name in enumerate(("query", "value", "key")[: len(packed)]):
            arguments[name] = packed[i]
            passed = arguments.get(f"{name}_mask")
            arguments[f"{name}_mask"] = _pack_passed_mask(passed, valid[i], packed_valid[i])
        if arguments.get("attention_mask") is not None:
            allowed = _broadcast_attention_mask(arguments["attention_mask"], query_mask, value_mask)
            arguments["attention_mask"] = _move_score_steps(
                masks.pack, allowed, query_mask, value_mask
            )
        query = arguments.pop("query")
        return keras.tree.flatten(self.layer(query, **arguments))

    def _counts_positions(self, shares_mask: bool) -> bool:
        """Return whether padding would change which values a query may attend to.

        A sliding window always counts positions. A causal mask only compares them, and their order
        is unchanged if the queries and the values share one mask.
        """
        is_causal = self._by_name(self.call.args, self.call.kwargs).get("use_causal_mask")
        return self._has_sliding_window or bool(is_causal and not shares_mask)

    def _by_name(self, args: tuple[Any, ...], kwargs: Config) -> Config:
        """Return all arguments of the call by the names of their parameters."""
        return dict(zip(_compat.call_parameters(self.operation), args, strict=False)) | kwargs

    def _sequence_tensors(self, xs: Tensors) -> Tensors:
        tensors = dict(zip(self.call.inputs, xs, strict=True))
        return [tensors[signal] for signal in self._sequences]

    @cached_property
    def _has_sliding_window(self) -> bool:
        return bool(self.operation.get_config().get("sliding_window"))

    @cached_property
    def _sequences(self) -> Signals:
        """The queries, the values and any keys, in that order."""
        arguments = self._by_name(self.call.args, self.call.kwargs)
        return signals([arguments.get(name) for name in ("inputs", "query", "value", "key")])


def _packed_step_mask(mask: tf.Tensor) -> tf.Tensor:
    """Return the mask that sequences have once their valid steps are at the front."""
    return masks.from_lengths(masks.lengths(mask), tf.shape(mask)[1])


def _pack_passed_mask(
    passed: tf.Tensor | None, valid: tf.Tensor, packed_valid: tf.Tensor
) -> tf.Tensor:
    """Return the mask of a packed sequence, narrowed by any that the graph passes for it."""
    if passed is None:
        return packed_valid
    return packed_valid & masks.pack(tf.cast(passed, tf.bool), valid)


def _broadcast_attention_mask(
    allowed: tf.Tensor, query_mask: tf.Tensor, value_mask: tf.Tensor
) -> tf.Tensor:
    """Return an attention mask with an entry for each batch element, query and value."""
    valid_pairs = query_mask[:, :, None] & value_mask[:, None]
    has_head_axis = len(allowed.shape) > 3
    return tf.cast(allowed, tf.bool) & (valid_pairs[:, None] if has_head_axis else valid_pairs)


def _move_steps(move: Move, x: tf.Tensor, mask: tf.Tensor, axis: int = 1) -> tf.Tensor:
    """Pack or unpack the time steps that lie along one axis."""
    if axis == 1:
        moved = move(x, mask)
    else:
        moved = keras.ops.swapaxes(move(keras.ops.swapaxes(x, 1, axis), mask), 1, axis)
    return tf.ensure_shape(moved, x.shape)


def _move_score_steps(
    move: Move, scores: tf.Tensor, query_mask: tf.Tensor, value_mask: tf.Tensor
) -> tf.Tensor:
    """Pack or unpack both time axes of attention scores."""
    scores = _move_steps(move, scores, query_mask, _QUERY_AXIS)
    return _move_steps(move, scores, value_mask, _VALUE_AXIS)
