"""What is worked out once for a graph: its mask rules, and how its inputs' padding is found.

A masking layer speaks for the input that it reads, so its mask also holds for the layers before it
and for other branches from that input. The plan therefore computes the inputs' masks before the
graph runs, by making just the calls that lead to the masking layers.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import keras

from keras_rnnbook.graph.calls import Call, Signal, Signals
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.masking.base import SAME_STEPS, MaskRule, RecurrentRule, RefusingRule
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.layout import passes_nan_on
from keras_rnnbook.graph.masking.reductions import REDUCTIONS
from keras_rnnbook.graph.masking.table import find_known_rule
from keras_rnnbook.graph.masking.windows import IndexRule
from keras_rnnbook.graph.operations import axes_of, full_key, is_per_step, is_stock, selects_steps
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.time_distributed import is_time_distributed


class Timeline(NamedTuple):
    """Where a signal's time steps come from.

    Attributes:
        inputs: The inputs of the graph from whose time steps they derive.
        changes: A label for each stride, slice or other change that they have been through since.
    """

    inputs: frozenset[Signal]
    changes: tuple[Hashable, ...] = ()


class PaddingSearch(NamedTuple):
    """A rule that looks for padding in the values of its input with this index."""

    rule: MaskRule
    input_index: int


class MaskPlan:
    """The mask rules of a graph, and what it takes to know the masks of its inputs.

    Args:
        graph: The graph. The plan marks those of its signals that are sequences.
        fallback_rule: Makes the rule for a call that the table does not know.

    Attributes:
        rules: One rule for each call of the graph.
        timelines: The timeline of each signal that may be a sequence.
        searches: The searches for padding that can be made before the graph runs.
        nan_signals: The signals whose NaN would reach a `MaskNaN` that is not among `searches`.
        search_rules: The rules that compute the inputs of `searches`, and `nan_signals`, at every
            time step of the graph's inputs.
        partners: For each input, the inputs whose time steps some call pairs with its own.
    """

    def __init__(self, graph: Graph, fallback_rule: Callable[[Call], MaskRule]) -> None:
        self._graph = graph
        self._rule_making: dict[Signal, MaskRule] = {}
        self.rules: list[MaskRule] = []
        self.timelines = {x: Timeline(frozenset([x])) for x in graph.inputs if len(x.shape) > 1}
        for call in graph.calls:
            reads_values = makes_masks(call.operation) or holds_embeddings(call.operation)
            if reads_values or any(x.is_sequence for x in call.inputs):
                self._add_rule(find_known_rule(call) or fallback_rule(call))
            else:
                self._add_rule(MaskRule(call))

        before_fixed_length = self._rules_before_fixed_length()
        self.searches = self._find_searches(before_fixed_length)
        self.nan_signals = [x for rule in self.rules for x in self._find_nan_signals(rule)]
        searched = [x for search in self.searches for x in search.rule.call.inputs]
        needed_rules = rules_leading_to(self.rules, searched + self.nan_signals)
        self.search_rules = [_keep_all_steps(rule) for rule in needed_rules]
        self.partners = self._find_partners()
        self.rules = [
            _as_in_keras(rule) if rule in before_fixed_length else self._refuse_if_mixed(rule)
            for rule in self.rules
        ]

    def _add_rule(self, rule: MaskRule) -> None:
        """Append a rule, and give a timeline to each of its outputs that is a sequence."""
        self.rules.append(rule)
        for index in rule.searched_indices:
            rule.call.inputs[index].is_sequence = True
        for y in rule.call.outputs:
            self._rule_making[y] = rule
            sources = rule.step_sources(y)
            change = rule.step_change(y)
            if change is None or not (sources or rule.searched_indices or y.shape[1:2] == (None,)):
                continue
            y.is_sequence = True
            if isinstance(rule, IndexRule):
                y.shape = (y.shape[0], y.shape[1] or rule.output_length, *y.shape[2:])
            self.timelines[y] = self._derive_timeline(y, sources, change)

    def _derive_timeline(self, output: Signal, sources: Signals, change: Hashable) -> Timeline:
        """Return an output's timeline. It continues that of the sources with the fewest changes."""
        timelines = self._timelines_of(sources)
        # A sequence that derives from no other has a label of its own, so it matches none.
        changes = min((timeline.changes for timeline in timelines), key=len, default=(output,))
        inputs = _inputs_with_changes(timelines, changes)
        if change != SAME_STEPS:
            changes = (*changes, change)
        return Timeline(inputs, changes)

    def _timelines_of(self, sequences: Signals) -> list[Timeline]:
        """Return the timelines of some signals, less those whose single step is only broadcast."""
        return [self.timelines[x] for x in sequences if x in self.timelines and x.shape[1] != 1]

    def _rules_before_fixed_length(self) -> list[MaskRule]:
        """Return the rules that lead to a call which holds the inputs to their declared length."""
        fixed = {x for rule in self.rules if rule.fixed_length for x in _sequences_of(rule)}
        rules = []
        for rule in reversed(self.rules):
            # An index gives a fixed length whatever the length of its input.
            if isinstance(rule, IndexRule) or fixed.isdisjoint(rule.call.outputs):
                continue
            if all(x.shape[1] for x in _sequences_of(rule)):
                rules.append(rule)
                fixed.update(_sequences_of(rule))
        return rules

    def _find_searches(self, before_fixed_length: list[MaskRule]) -> list[PaddingSearch]:
        """Return the searches for padding whose results are masks of the graph's inputs."""
        fixed_rules = before_fixed_length + [rule for rule in self.rules if rule.fixed_length]
        fixed_signals = {x for rule in fixed_rules for x in rule.call.inputs}
        searches = []
        for rule in self.rules:
            for index in rule.searched_indices:
                x = rule.call.inputs[index]
                if not (self._has_input_steps(x) or self._has_sliced_input_steps(x)):
                    continue
                # A fixed-length branch reads the padding as it is, as in Keras, unless that is NaN.
                has_fixed_branch = not fixed_signals.isdisjoint(self.timelines[x].inputs)
                if type(rule.operation) is MaskNaN or not has_fixed_branch:
                    searches.append(PaddingSearch(rule, index))
        return searches

    def _has_input_steps(self, x: Signal) -> bool:
        """Return whether each step of `x` comes from that step of the inputs, still unmasked."""
        rules = self._sequence_rules_leading_to(x)
        if not all(rule.per_step and not rule.searched_indices for rule in rules):
            return False
        return x in self.timelines and not self.timelines[x].changes

    def _has_sliced_input_steps(self, x: Signal) -> bool:
        """Return whether the same holds but for slices, which leave the steps they keep alone."""
        rules = self._sequence_rules_leading_to(x)
        if not rules or x not in self.timelines:
            return False
        if any(len(_sequences_of(rule)) != 1 or rule.searched_indices for rule in rules):
            return False
        return all(rule.per_step or selects_steps(rule.call) for rule in rules)

    def _sequence_rules_leading_to(self, x: Signal) -> list[MaskRule]:
        """Return the rules that lead to `x`, and that read a sequence of more than one step."""
        return [
            rule
            for rule in rules_leading_to(self.rules, [x])
            if any(sequence.shape[1] != 1 for sequence in _sequences_of(rule))
        ]

    def _find_nan_signals(self, rule: MaskRule) -> Signals:
        """Return where to look for the NaN that would reach a `MaskNaN` through a window."""
        if type(rule.operation) is not MaskNaN or PaddingSearch(rule, 0) in self.searches:
            return []
        nan_signals = []
        pending = rule.call.inputs[:1]
        while pending:
            x = pending.pop()
            if self._has_input_steps(x):
                nan_signals.append(x)
            elif x in self._rule_making and _passes_nan_on(self._rule_making[x]):
                pending += _sequences_of(self._rule_making[x])
        return list(dict.fromkeys(nan_signals))

    def _find_partners(self) -> dict[Signal, set[Signal]]:
        """Group the inputs whose time steps are paired, directly or through other inputs."""
        partners = {x: {x} for x in self._graph.inputs}
        for rule in self.rules:
            for paired in rule.paired_inputs():
                timelines = self._timelines_of(paired)
                for changes in {timeline.changes for timeline in timelines}:
                    inputs = _inputs_with_changes(timelines, changes)
                    group = {partner for x in inputs for partner in partners[x]}
                    partners.update(dict.fromkeys(group, group))
        return partners

    def _refuse_if_mixed(self, rule: MaskRule) -> MaskRule:
        """Return the rule, or a refusal if later calls work along a time axis that has no mask."""
        for y in rule.call.outputs:
            time_axes = rule.unmasked_time_axes(y)
            if time_axes and self._may_mix_steps(y, time_axes):
                return RefusingRule(
                    rule.call,
                    "moves steps to a later axis, where no mask can follow them, and the model "
                    "works along it. Use the first output of one of Keras's attention layers, or "
                    "put this work into a layer of its own",
                )
        return rule

    def _may_mix_steps(self, x: Signal, time_axes: set[int]) -> bool:
        """Return whether later calls do more than map the features of `x` or reduce its heads."""
        for call in self._graph.calls:
            if x not in call.inputs:
                continue
            if not (_maps_features(call, x) or _reduces_heads(call, time_axes)):
                return True
            if self._may_mix_steps(call.outputs[0], time_axes):
                return True
        return False


def rules_leading_to(rules: list[MaskRule], targets: Iterable[Signal]) -> list[MaskRule]:
    """Return, in order, the rules that are needed to compute some signals."""
    needed_signals = set(targets)
    needed_rules = []
    for rule in reversed(rules):
        if needed_signals.intersection(rule.call.outputs):
            needed_rules.append(rule)
            needed_signals.update(rule.call.inputs)
    return needed_rules[::-1]


def _sequences_of(rule: MaskRule) -> Signals:
    return [x for x in rule.call.inputs if x.is_sequence]


def _inputs_with_changes(
    timelines: list[Timeline], changes: tuple[Hashable, ...]
) -> frozenset[Signal]:
    """Return the inputs of those timelines that have been through exactly these changes."""
    matching = [timeline for timeline in timelines if timeline.changes == changes]
    return frozenset(x for timeline in matching for x in timeline.inputs)


def _keep_all_steps(rule: MaskRule) -> MaskRule:
    """Return a slice's rule changed to keep every time step. Any other rule stays as it is."""
    if not (_sequences_of(rule) and selects_steps(rule.call)):
        return rule
    key = full_key(rule.call) or [slice(None), slice(None)]
    key[1] = slice(None)
    operation = itemgetter(tuple(key))
    return MaskRule(replace(rule.call, operation=operation, args=(rule.call.inputs[0],), kwargs={}))


def _as_in_keras(rule: MaskRule) -> MaskRule:
    """Return the rule for a call before a fixed-length one, which no unpadded sequence reaches.

    Windows and reductions there read the masked steps, as they do in Keras.
    """
    if rule.searched_indices or isinstance(rule, RecurrentRule) or rule.per_step:
        return rule
    return MaskRule(rule.call)


def _maps_features(call: Call, x: Signal) -> bool:
    """Return whether a stock call works only along the last axis of `x`, which has a fixed size."""
    operation = call.operation
    rank = len(x.shape)
    axes = set(keras.tree.flatten(getattr(operation, "axis", -1)))
    if x.shape[-1] is None or not axes <= {-1, rank - 1} or len(call.outputs[0].shape) != rank:
        return False
    return is_stock(operation) and not is_time_distributed(operation) and is_per_step(call)


def _reduces_heads(call: Call, time_axes: set[int]) -> bool:
    """Return whether a call reduces over axis 1 alone, where that axis holds no time steps."""
    x = call.inputs[0]
    is_reduction = is_stock(call.operation) and type(call.operation).__name__ in REDUCTIONS
    axis_1_is_time = x.is_sequence or 1 - len(x.shape) in time_axes
    return is_reduction and not axis_1_is_time and axes_of(call) == [1]


def _passes_nan_on(rule: MaskRule) -> bool:
    """Return whether NaN in a call's input sequences reaches its outputs."""
    may_replace_nan = type(rule.operation).__name__ == "Where" or rule.searched_indices
    return not may_replace_nan and passes_nan_on(rule.call)
