"""The rule for Keras's attention layers, which read the masks of queries and values themselves."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Signal, Signals, signals
from keras_rnnbook.graph.masking.base import KEPT, MaskRule, Training, step_mask_of
from keras_rnnbook.ops import masks

_SCORED = (-2, -1)  # the axes of the scores that hold the queries and the values


class AttentionRule(MaskRule):
    """A causal mask or a sliding window counts positions, so then the valid steps are packed."""

    def steps(self, output: Signal) -> Hashable:
        return KEPT if output is self.call.outputs[0] else None

    def sources(self, output: Signal) -> Signals:
        return self._sequences[:1]

    def strays(self, output: Signal) -> set[int]:
        return set() if output is self.call.outputs[0] else set(_SCORED)

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        given = dict(zip(self.call.inputs, xs, strict=True))
        query, value, *_ = (given[x] for x in self._sequences)
        if not self._counts_positions(step_mask_of(query) is step_mask_of(value)):
            # Keras takes the masks off the tensors that it is given.
            xs = [_compat.set_mask(tf.identity(x), step_mask_of(x)) for x in xs]
            y, *scores = self.run(xs, training)
            return [_compat.replace_mask(y, step_mask_of(query)), *scores]
        valid = [masks.materialize(step_mask_of(x), x) for x in (query, value)]
        y, *scores = self._on_packed(xs, valid, training)
        y = _compat.set_mask(_along(1, masks.unpack, y, valid[0]), step_mask_of(query))
        return [y, *(_along_both(masks.unpack, x, valid) for x in scores)]

    def _on_packed(self, xs: Tensors, valid: Tensors, training: Training) -> Tensors:
        given = dict(zip(self.call.inputs, xs, strict=True))
        named = self._named(*self.arguments(xs, training))
        fronts = [masks.from_lengths(masks.lengths(mask), tf.shape(mask)[1]) for mask in valid]
        sides = [0, 1, 1][: len(self._sequences)]  # The keys go with the values.
        packed = [
            _compat.set_mask(_along(1, masks.pack, given[x], valid[side]), fronts[side])
            for x, side in zip(self._sequences, sides, strict=True)
        ]
        if "inputs" in named:
            named["inputs"] = packed
            if (passed := named.get("mask")) is not None:
                named["mask"] = list(map(_packed_mask, passed, valid, fronts))
        else:
            for name, x, side in zip(("query", "value", "key"), packed, sides, strict=False):
                named[name] = x
                own = named.get(f"{name}_mask")
                named[f"{name}_mask"] = _packed_mask(own, valid[side], fronts[side])
            if (allowed := named.get("attention_mask")) is not None:
                named["attention_mask"] = _along_both(masks.pack, _spread(allowed, valid), valid)
        first = named.pop("inputs" if "inputs" in named else "query")
        return keras.tree.flatten(self.layer(first, **named))

    def _counts_positions(self, one_mask: bool) -> bool:
        """Under one mask for queries and values, padding leaves their order as it is."""
        causal = self._named(self.call.args, self.call.kwargs).get("use_causal_mask")
        return self._has_window or bool(causal and not one_mask)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(_compat.call_parameters(self.operation), args, strict=False)) | kwargs

    @cached_property
    def _has_window(self) -> bool:
        return bool(self.operation.get_config().get("sliding_window"))

    @cached_property
    def _sequences(self) -> Signals:
        """The queries, the values and any keys."""
        named = self._named(self.call.args, self.call.kwargs)
        return signals([named.get(name) for name in ("inputs", "query", "value", "key")])


def _packed_mask(passed: tf.Tensor | None, valid: tf.Tensor, front: tf.Tensor) -> tf.Tensor:
    return front if passed is None else front & masks.pack(tf.cast(passed, tf.bool), valid)


def _spread(allowed: tf.Tensor, valid: Tensors) -> tf.Tensor:
    """An attention mask with an entry for each row, query and value."""
    pairs = valid[0][:, :, None] & valid[1][:, None]
    return tf.cast(allowed, tf.bool) & (pairs[:, None] if len(allowed.shape) > 3 else pairs)


def _along(axis: int, move: Callable[..., tf.Tensor], x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    swap = partial(keras.ops.swapaxes, axis1=1, axis2=axis) if axis != 1 else tf.identity
    return tf.ensure_shape(swap(move(swap(x), mask)), x.shape)


def _along_both(move: Callable[..., tf.Tensor], x: tf.Tensor, valid: Tensors) -> tf.Tensor:
    for axis, mask in zip(_SCORED, valid, strict=True):
        x = _along(axis, move, x, mask)
    return x
