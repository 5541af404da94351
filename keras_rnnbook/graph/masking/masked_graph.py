"""Runs a graph under its mask rules, so that padding changes nothing."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, reduce

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._compat import get_mask, replace_mask
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import AttachMask, Call, Signal, signals
from keras_rnnbook.graph.flat_graph import Graph, can_inline
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.masking.base import (
    MaskRule,
    Training,
    mask_of,
    step_mask_of,
    without_masks,
)
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.inner_padding import InnerPaddingGuard, inner_padding_indices
from keras_rnnbook.graph.masking.per_step import MaskingLayerRule, PerStepRule, is_masking_layer
from keras_rnnbook.graph.masking.plan import MaskPlan, rules_leading_to
from keras_rnnbook.graph.masking.time_distributed import TimeDistributedRule
from keras_rnnbook.graph.masking.unknown_calls import UnknownCallRule
from keras_rnnbook.layers.patching import needs_patching
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.ops import masks

TensorsBySignal = dict[Signal, tf.Tensor]


class MaskedValues(TensorsBySignal):
    """The tensors of one run of a graph.

    It starts with the inputs, each with its mask attached and with zeros at its masked steps. The
    zeros keep NaN out of the gradients.
    """

    def __init__(self, inputs: TensorsBySignal, input_masks: Mapping[Signal, Mask]) -> None:
        super().__init__(inputs)
        self._inputs_with_padding: TensorsBySignal = {}
        for signal, mask in input_masks.items():
            if mask is not None:
                self._inputs_with_padding[signal] = replace_mask(inputs[signal], mask)
                self[signal] = replace_mask(masks.select(mask, inputs[signal]), mask)

    def seen_by(self, call: Call) -> TensorsBySignal:
        """Return the tensors for one call. A comparison sees the padding, which it may look for."""
        if call.outputs[0].dtype == "bool":
            return self | self._inputs_with_padding
        return self


class MaskedGraph:
    """A graph as a function of flat lists of tensors, each with its mask attached.

    Attributes:
        graph: The graph that is run.
        makes_masks: Whether a mask may start at one of its calls.
        is_plain: Whether, on inputs without masks, it does exactly what Keras would.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makes_masks = any(map(starts_a_mask, graph.calls))
        layers = [x for call in graph.calls for x in verification.layers_of(call.operation)]
        self.is_plain = not self.makes_masks and not any(map(_needs_rule_without_masks, layers))
        self._guards = _compat.Cache()

    @classmethod
    def from_model(cls, functional: keras.Model) -> "MaskedGraph":
        """Read a Functional model. A nested model is inlined only where that changes nothing."""
        return cls(Graph(functional, "Masking", inlines=can_inline))

    @cached_property
    def plan(self) -> MaskPlan:
        """The rules for masked inputs. Making them runs users' code, so it waits until needed."""
        return MaskPlan(self.graph, _fallback_rule)

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        values = self._run(xs, training, range(len(self.graph.calls)))
        return [values[y] for y in self.graph.outputs]

    def _run(self, xs: Tensors, training: Training, call_indices: Iterable[int]) -> MaskedValues:
        """Make these calls of the graph, in order, and return all tensors."""
        inputs = dict(zip(self.graph.inputs, xs, strict=True))
        has_masks = self.makes_masks or any(get_mask(x) is not None for x in xs)
        values = MaskedValues(inputs, self.input_masks(inputs) if has_masks else {})
        for i in call_indices:
            call = self.graph.calls[i]
            visible = values.seen_by(call)
            if has_masks:
                rule = self.plan.rules[i]
                call_inputs = self._aligned_inputs(rule, visible)
            else:
                rule = self._rules_without_masks[i]
                call_inputs = [visible[x] for x in call.inputs]
            ys = self._guard_inner_padding(rule, call_inputs)(call_inputs, training)
            values.update(zip(call.outputs, ys, strict=True))
            # A layer may also attach a mask to its output without declaring that.
            has_masks = has_masks or any(mask_of(y) is not None for y in ys)
        return values

    def input_masks(self, inputs: TensorsBySignal) -> dict[Signal, tf.Tensor]:
        """Return the mask of each input that has one.

        That is the mask which it carries, narrowed by the one that is made from its values. An
        input with neither takes the masks of the inputs with whose time steps its own are paired.
        """
        from_values = self._masks_from_values(inputs)
        own_masks = {
            signal: masks.intersect(mask_of(x), from_values.get(signal))
            for signal, x in inputs.items()
        }
        input_masks = {}
        for signal, mask in own_masks.items():
            if mask is None:
                partners = [x for x in inputs if x in self.plan.partners[signal]]
                mask = reduce(masks.union, [masks.to_step_mask(own_masks[x]) for x in partners])
            if mask is not None:
                input_masks[signal] = mask
        return input_masks

    def assert_ids(self, xs: Tensors) -> Tensors:
        """Return tensors that assert the range of all ids that are computed without weights.

        XLA ignores assertions, so a compiled step runs these beforehand.
        """
        rules = self._rules_without_masks
        inputs = dict(zip(self.graph.inputs, xs, strict=True))
        if self.makes_masks:
            inputs = MaskedValues(inputs, self.input_masks(inputs))
        checked = []
        for rule in rules:
            if not holds_embeddings(rule.operation):
                continue
            earlier_rules = rules_leading_to(rules, rule.call.inputs)
            if not _have_variables(earlier_rules):
                values = _evaluate(earlier_rules, inputs)
                checked += rule.assert_ids(without_masks([values[x] for x in rule.call.inputs]))
        return checked

    def find_hidden_lookups(self, not_after: Collection[str] = ()) -> list[Signal]:
        """Return the outputs of the embeddings whose ids `assert_ids` may not see.

        Those ids are computed with weights, or inside a layer. Only the lookup itself checks them.

        Args:
            not_after: The names of some calls. A lookup that depends on one is left out.
        """
        rules = self._rules_without_masks
        outputs: list[Signal] = []
        for rule in rules:
            # A recurrent layer always runs under XLA, so it would check nothing.
            if not holds_embeddings(rule.operation) or isinstance(rule.operation, Recurrent):
                continue
            if isinstance(rule.operation, keras.layers.Embedding) and rule.call.kwargs.get(
                "reverse"
            ):
                continue  # It reads vectors.
            earlier_rules = rules_leading_to(rules, rule.call.inputs)
            if any(x.call.name in not_after for x in [*earlier_rules, rule]):
                continue
            if not embedding_of(rule.operation) or _have_variables(earlier_rules):
                outputs += rule.call.outputs
        return outputs

    def run_lookups(self, xs: Tensors, lookups: list[Signal]) -> Tensors:
        """Return the tensors of these signals, and have no effect on a variable."""
        if not lookups:
            return []
        rules = self._rules_without_masks
        call_indices = [rules.index(rule) for rule in rules_leading_to(rules, lookups)]
        with _compat.without_effects():
            values = self._run(xs, False, call_indices)
        return [values[y] for y in lookups]

    def _masks_from_values(self, inputs: TensorsBySignal) -> dict[Signal, Mask]:
        """Return the inputs' masks by value. A step is padding if all its masking layers agree."""
        plan = self.plan
        values = _evaluate(plan.search_rules, inputs)
        step_masks = [(signal, _steps_without_nan(values[signal])) for signal in plan.nan_signals]
        for rule, index in plan.searches:
            mask = rule.find_mask([values[x] for x in rule.call.inputs], index)
            step_masks.append((rule.call.inputs[index], masks.to_step_mask(mask)))
        input_masks: dict[Signal, Mask] = {}
        for signal, mask in step_masks:
            for x in plan.timelines[signal].inputs:
                input_masks[x] = masks.union(input_masks.get(x), mask)
        return input_masks

    @cached_property
    def _rules_without_masks(self) -> list[MaskRule]:
        """The rules for as long as no tensor has a mask. They only add the check of ids."""
        rules = []
        for call in self.graph.calls:
            hides_embedding = holds_embeddings(call.operation) and not embedding_of(call.operation)
            rules.append(_fallback_rule(call) if hides_embedding else MaskRule(call))
        return rules

    def _guard_inner_padding(self, rule: MaskRule, xs: Tensors) -> MaskRule | InnerPaddingGuard:
        """Return the rule, in a guard if its inputs may have padding within a time step."""
        indices = inner_padding_indices(rule, xs)
        if not indices:
            return rule
        return self._guards.get((rule, *indices), lambda: InnerPaddingGuard(rule, indices))

    def _aligned_inputs(self, rule: MaskRule, values: TensorsBySignal) -> Tensors:
        """Return a rule's inputs, with the valid steps that it pairs at the same positions.

        Strides on different branches may have moved them apart. The sequence whose steps have
        changed least often keeps its positions.
        """
        timelines = self.plan.timelines
        moved = {}
        for group in rule.paired_inputs():
            sequences = [x for x in group if x in timelines and x.shape[1] != 1]
            masked = [x for x in sequences if mask_of(values[x]) is not None]
            if not masked:
                continue
            reference = min(masked, key=lambda x: len(timelines[x].changes))
            for x in masked:
                if timelines[x].changes != timelines[reference].changes:
                    packed = masks.pack(values[x], step_mask_of(values[x]))
                    mask = step_mask_of(values[reference])
                    moved[x] = replace_mask(masks.unpack(packed, mask), mask)
        return [moved.get(x, values[x]) for x in rule.call.inputs]


def mask_rule_for_stream(call: Call) -> MaskRule:
    """Return the rule for a per-step call in a stream, which has checked its ids already."""
    rule: MaskRule
    if is_masking_layer(call.operation):
        rule = MaskingLayerRule(call)
    elif is_time_distributed(call.operation) and not embedding_of(call.operation):
        rule = TimeDistributedRule(call, MaskedGraph.from_model)
    elif call.aligned_with:
        rule = PerStepRule(call)
    else:
        rule = MaskRule(call)
    rule.checks_ids = False
    return rule


def starts_a_mask(call: Call) -> bool:
    """Return whether a call is passed a mask, or may make one."""
    if isinstance(call.operation, AttachMask) or signals(call.kwargs.get("mask")):
        return True
    return makes_masks(call.operation)


def _fallback_rule(call: Call) -> MaskRule:
    """Return the rule for a call that the table does not know, and that may hold other layers."""
    if is_time_distributed(call.operation):
        return TimeDistributedRule(call, MaskedGraph.from_model)
    return UnknownCallRule(call, MaskedGraph.from_model)


def _needs_rule_without_masks(layer: keras.Layer) -> bool:
    """Return whether a layer has ids to check, a fault to patch, or code that may attach a mask."""
    return holds_embeddings(layer) or needs_patching(layer) or _checks.is_user_defined(type(layer))


def _evaluate(rules: list[MaskRule], inputs: TensorsBySignal) -> TensorsBySignal:
    """Make the calls in inference and without masks, with no effect on a variable or a loss."""
    values = dict(inputs)
    for rule in rules:
        with _compat.without_effects():
            ys = rule.run(without_masks([values[x] for x in rule.call.inputs]), False)
        values.update(zip(rule.call.outputs, ys, strict=True))
    return values


def _have_variables(rules: list[MaskRule]) -> bool:
    return any(getattr(rule.operation, "variables", None) for rule in rules)


def _steps_without_nan(x: tf.Tensor) -> tf.Tensor:
    is_nan = keras.ops.isnan(x)
    if x.shape.rank > 2:
        is_nan = tf.reduce_any(is_nan, axis=-1)
    return masks.to_step_mask(~is_nan)
