"""Runs a graph so that padding changes nothing."""

from collections.abc import Mapping
from functools import cached_property, reduce

import keras
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._checks import is_user_defined
from keras_rnnbook._compat import get_mask, replace_mask
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import AttachMask, Call, Graph, Signal, signals
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.masking.base import (
    MaskRule,
    Training,
    mask_of,
    step_mask_of,
    without_masks,
)
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.inner_padding import InnerPaddingGuard, padded_within
from keras_rnnbook.graph.masking.per_step import MaskingLayerRule, PerStepRule, is_masking_layer
from keras_rnnbook.graph.masking.plan import MaskPlan, ancestors
from keras_rnnbook.graph.masking.time_distributed import TimeDistributedRule
from keras_rnnbook.graph.masking.unknown_calls import UnknownCallRule
from keras_rnnbook.layers.patching import needs_patching
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.ops import masks

Values = dict[Signal, tf.Tensor]


class MaskedValues(Values):
    """A graph's tensors. Zeros at its inputs' masked steps keep NaN out of the gradients."""

    def __init__(self, inputs: Values, found: Mapping[Signal, Mask]) -> None:
        masked = {x: mask for x, mask in found.items() if mask is not None}
        self._raw = {x: replace_mask(inputs[x], mask) for x, mask in masked.items()}
        blank = {x: replace_mask(masks.select(m, inputs[x]), m) for x, m in masked.items()}
        super().__init__(inputs | blank)

    def seen_by(self, call: Call) -> Values:
        """A comparison may look for the padding value itself."""
        return self | self._raw if call.outputs[0].dtype == "bool" else self


class MaskedGraph:
    """Tensors go in and out flat, each with its mask attached."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._nested = graph, _compat.Cache()
        self.makes_masks = any(map(starts_a_mask, graph.calls))
        parts = [x for call in graph.calls for x in verification.layers_of(call.operation)]
        special = any(
            holds_embeddings(x) or needs_patching(x) or is_user_defined(type(x)) for x in parts
        )
        # Whether, on inputs without masks, it does just what Keras would.
        self.is_plain = not (self.makes_masks or special)

    @cached_property
    def plan(self) -> MaskPlan:
        return MaskPlan(self.graph, inner_rule)

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        given = dict(zip(self.graph.inputs, xs, strict=True))
        masked = self.makes_masks or any(get_mask(x) is not None for x in xs)
        values = MaskedValues(given, self.input_masks(given) if masked else {})
        for i, call in enumerate(self.graph.calls):
            rule = self.plan.rules[i] if masked else self._rules_without_masks[i]
            seen = values.seen_by(call)
            inputs = self._aligned(rule, seen) if masked else [seen[x] for x in call.inputs]
            _store(values, rule, ys := self._for_masks(rule, inputs)(inputs, training))
            # A layer may also hang a mask on its output without declaring that.
            masked = masked or any(mask_of(y) is not None for y in ys)
        return [values[y] for y in self.graph.outputs]

    def input_masks(self, given: Values) -> dict[Signal, tf.Tensor]:
        """A step is padding if all the maskers that read it say so."""
        plan, found = self.plan, dict[Signal, Mask]()
        values = _evaluated(plan.front, given)
        opinions = [(x, _has_no_nan(values[x])) for x in plan.gaps]
        for rule, place in plan.searches:
            mask = rule.find([values[x] for x in rule.call.inputs], place)
            opinions.append((rule.call.inputs[place], masks.to_step_mask(mask)))
        for signal, mask in opinions:
            for x in plan.timelines[signal].inputs:
                found[x] = masks.union(found.get(x), mask)
        own = {x: masks.intersect(mask_of(tensor), found.get(x)) for x, tensor in given.items()}

        def borrowed(x: Signal) -> Mask:
            others = [masks.to_step_mask(own[y]) for y in given if y in plan.partners[x]]
            return reduce(masks.union, others)

        every = {x: borrowed(x) if mask is None else mask for x, mask in own.items()}
        return {x: mask for x, mask in every.items() if mask is not None}

    def checked_ids(self, xs: Tensors) -> Tensors:
        """The ids that come of the inputs by no weights, checked. XLA would skip that."""
        rules, given = self._rules_without_masks, dict(zip(self.graph.inputs, xs, strict=True))
        if self.makes_masks:
            given = MaskedValues(given, self.input_masks(given))
        found = []
        for lookup in [rule for rule in rules if holds_embeddings(rule.operation)]:
            before = ancestors(rules, lookup.call.inputs)
            if not any(getattr(rule.operation, "variables", None) for rule in before):
                values = _evaluated(before, given)
                found += lookup.checked(without_masks([values[x] for x in lookup.call.inputs]))
        return found

    @cached_property
    def _rules_without_masks(self) -> list[MaskRule]:
        def rule_of(call: Call) -> MaskRule:
            inner = holds_embeddings(call.operation) and not embedding_of(call.operation)
            return inner_rule(call) if inner else MaskRule(call)

        return list(map(rule_of, self.graph.calls))

    def _for_masks(self, rule: MaskRule, xs: Tensors) -> MaskRule | InnerPaddingGuard:
        if not (places := padded_within(rule, xs)):
            return rule
        return self._nested.get((rule, *places), lambda: InnerPaddingGuard(rule, places))

    def _aligned(self, rule: MaskRule, values: Values) -> Tensors:
        """Its inputs. Steps that it pairs may have been moved apart by strides on their ways."""
        lines, moved = self.plan.timelines, {}
        for group in rule.joined():
            masked = [x for x in group if x in lines and mask_of(values[x]) is not None]
            masked = [x for x in masked if x.shape[1] != 1]
            first = min(masked, key=lambda x: len(lines[x].changes), default=None)
            for x in masked:
                if first and lines[x].changes != lines[first].changes:
                    packed = masks.pack(values[x], step_mask_of(values[x]))
                    mask = step_mask_of(values[first])
                    moved[x] = replace_mask(masks.unpack(packed, mask), mask)
        return [moved.get(x, values[x]) for x in rule.call.inputs]


def unknown_call_rule(call: Call) -> UnknownCallRule:
    return UnknownCallRule(call, MaskedGraph)


def inner_rule(call: Call) -> MaskRule:
    """For a call that the rulebook does not know, and that may hold other layers."""
    wraps = is_time_distributed(call.operation)
    return TimeDistributedRule(call, MaskedGraph) if wraps else unknown_call_rule(call)


def stepwise_rule(call: Call) -> MaskRule:
    """For a stream, which has refused other calls and checks its ids itself."""
    if is_masking_layer(call.operation):
        rule: MaskRule = MaskingLayerRule(call)
    elif is_time_distributed(call.operation) and not embedding_of(call.operation):
        rule = TimeDistributedRule(call, MaskedGraph)
    else:
        rule = PerStepRule(call) if call.aligned_with else MaskRule(call)
    rule.checks_ids = False
    return rule


def starts_a_mask(call: Call) -> bool:
    given = isinstance(call.operation, AttachMask) or bool(signals(call.kwargs.get("mask")))
    return given or makes_masks(call.operation)


def _store(values: Values, rule: MaskRule, ys: Tensors) -> None:
    values.update(zip(rule.call.outputs, ys, strict=True))


def _evaluated(rules: list[MaskRule], given: Values) -> Values:
    """In inference, and with no effect on a variable or a loss."""
    values = dict(given)
    for rule in rules:
        with _compat.without_effects():
            _store(
                values, rule, rule.run(without_masks([values[x] for x in rule.call.inputs]), False)
            )
    return values


def _has_no_nan(x: tf.Tensor) -> tf.Tensor:
    gaps = keras.ops.isnan(x)
    return masks.to_step_mask(~(tf.reduce_any(gaps, axis=-1) if x.shape.rank > 2 else gaps))
