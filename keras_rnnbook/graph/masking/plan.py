"""A graph's rules, whose steps each of its signals has, and where padding is first known."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import keras

from keras_rnnbook.graph.calls import Call, Graph, Signal, Signals
from keras_rnnbook.graph.masking.base import KEPT, MaskRule, RecurrentRule, RefusingRule
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.layout import carries_nan
from keras_rnnbook.graph.masking.reductions import NEUTRAL
from keras_rnnbook.graph.masking.table import known_rule
from keras_rnnbook.graph.masking.windows import IndexRule
from keras_rnnbook.graph.operations import axes_of, full_key, is_per_step, is_stock, selects_steps
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.time_distributed import is_time_distributed


class Timeline(NamedTuple):
    inputs: frozenset[Signal]  # those of the graph whose steps a signal has
    changes: tuple[Hashable, ...] = ()  # the strides and the like that have moved them since


class MaskPlan:
    """A masker speaks for the inputs that it reads, and so also for their other readers."""

    def __init__(self, graph: Graph, opaque: Callable[[Call], MaskRule]) -> None:
        self.graph, self.rules = graph, list[MaskRule]()
        self.timelines = {x: Timeline(frozenset([x])) for x in graph.inputs if len(x.shape) > 1}
        self.makers: dict[Signal, MaskRule] = {}
        for call in graph.calls:
            inner = makes_masks(call.operation) or holds_embeddings(call.operation)
            if inner or any(x.is_sequence for x in call.inputs):
                self._add(known_rule(call) or opaque(call))
            else:
                self._add(MaskRule(call))
        fixed = self._of_one_length()
        self.searches = self._searches({x for r in fixed for x in r.call.inputs})
        self.gaps = [x for rule in self.rules for x in self._gaps(rule)]
        looked_at = [x for rule, _ in self.searches for x in rule.call.inputs] + self.gaps
        # What leads to those, on all steps of the inputs.
        self.front = [_on_all_steps(rule) for rule in ancestors(self.rules, looked_at)]
        self.partners = self._partners()
        self.rules = [self._final(rule, rule in fixed) for rule in self.rules]

    def _add(self, rule: MaskRule) -> None:
        self.rules.append(rule)
        for i in rule.searched:
            rule.call.inputs[i].is_sequence = True
        for y in rule.call.outputs:
            self.makers[y] = rule
            sources, change = rule.sources(y), rule.steps(y)
            if change is None or not (sources or rule.searched or y.shape[1:2] == (None,)):
                continue
            own = [self.timelines[x] for x in sources if x in self.timelines and x.shape[1] != 1]
            changes = min((x.changes for x in own), key=len, default=(y,))
            inputs = frozenset(x for line in own if line.changes == changes for x in line.inputs)
            y.is_sequence = True
            if isinstance(rule, IndexRule):
                y.shape = (y.shape[0], y.shape[1] or rule.size, *y.shape[2:])
            self.timelines[y] = Timeline(inputs, changes + (change,) * (change != KEPT))

    def _of_one_length(self) -> list[MaskRule]:
        """The rules that lead to a call which holds the model's inputs to their declared length."""
        wanted, found = {x for r in self.rules if r.one_length for x in _sequences(r)}, []
        for rule in reversed(self.rules):
            declared = all(x.shape[1] for x in _sequences(rule))
            if (
                wanted.intersection(rule.call.outputs)
                and declared
                and not isinstance(rule, IndexRule)
            ):
                found.append(rule)
                wanted.update(_sequences(rule))
        return found

    def _is_early(self, x: Signal) -> bool:
        """Whether each of its steps comes of that step of the inputs, with no masker between."""
        plain = all(rule.per_step and not rule.searched for rule in self._front_end(x))
        return plain and x in self.timelines and not self.timelines[x].changes

    def _front_end(self, x: Signal) -> list[MaskRule]:
        """The rules that lead to it, and that read a sequence."""
        before = ancestors(self.rules, [x])
        return [rule for rule in before if any(own.shape[1] != 1 for own in _sequences(rule))]

    def _is_selected(self, x: Signal) -> bool:
        """Whether it would be early but for slices, which leave the steps that they keep as is."""
        rules = self._front_end(x)
        single = all(len(_sequences(rule)) == 1 and not rule.searched for rule in rules)
        plain = all(rule.per_step or selects_steps(rule.call) for rule in rules)
        return bool(rules) and single and plain and x in self.timelines

    def _searches(self, fixed: set[Signal]) -> list[tuple[MaskRule, int]]:
        """The maskers that can look for padding before the graph runs, and where they look."""
        read = [(rule, i, rule.call.inputs[i]) for rule in self.rules for i in rule.searched]
        found = [(rule, i) for rule, i, x in read if self._is_early(x) or self._is_selected(x)]
        fixed |= {x for rule in self.rules if rule.one_length for x in rule.call.inputs}
        return [
            (rule, i)
            for rule, i in found
            if type(rule.operation) is MaskNaN
            or not fixed & self.timelines[rule.call.inputs[i]].inputs
        ]

    def _gaps(self, masker: MaskRule) -> Signals:
        """Where to look for the NaN that would reach a `MaskNaN` through a window."""
        if type(masker.operation) is not MaskNaN or (masker, 0) in self.searches:
            return []
        pending, found = masker.call.inputs[:1], []
        while pending:
            if self._is_early(x := pending.pop()):
                found.append(x)
            elif (rule := self.makers.get(x)) and _carries_nan(rule):
                pending += _sequences(rule)
        return list(dict.fromkeys(found))

    def _partners(self) -> dict[Signal, set[Signal]]:
        """For each input, those whose steps are paired with its own somewhere."""
        partners = {x: {x} for x in self.graph.inputs}
        for joined in (group for rule in self.rules for group in rule.joined()):
            lines = [self.timelines[x] for x in joined if x in self.timelines and x.shape[1] != 1]
            for changes in {line.changes for line in lines}:
                inputs = [x for line in lines if line.changes == changes for x in line.inputs]
                group = {other for x in inputs for other in partners[x]}
                partners.update(dict.fromkeys(group, group))
        return partners

    def _final(self, rule: MaskRule, fixed: bool) -> MaskRule:
        # No unpadded sequence reaches a layer that takes one length, so Keras has the last word.
        if fixed and not (rule.searched or isinstance(rule, RecurrentRule) or rule.per_step):
            return MaskRule(rule.call)
        strays = {y: axes for y in rule.call.outputs if (axes := rule.strays(y))}
        if not fixed and any(map(self._is_mixed, strays, strays.values())):
            return RefusingRule(
                rule.call,
                "moves steps to a later axis, where no mask can follow them, and the model works "
                "along it. Use the first output of one of Keras's attention layers, or put this "
                "work into a layer of its own",
            )
        return rule

    def _is_mixed(self, x: Signal, strays: set[int]) -> bool:
        """Whether a later call does more than map its last axis, or reduce over its heads."""
        for call in [call for call in self.graph.calls if x in call.inputs]:
            operation, (y, *_) = call.operation, call.outputs
            axes = keras.tree.flatten(getattr(operation, "axis", -1))
            last = x.shape[-1] is not None and set(axes) <= {-1, len(x.shape) - 1}
            plain = is_stock(operation) and not is_time_distributed(operation) and is_per_step(call)
            maps = last and plain and len(y.shape) == len(x.shape)
            if not (maps or _reduces_heads(call, strays)) or self._is_mixed(y, strays):
                return True
        return False


def ancestors(rules: list[MaskRule], ends: Iterable[Signal]) -> list[MaskRule]:
    """The rules that lead to these signals, in order."""
    wanted, found = set(ends), []
    for rule in reversed(rules):
        if wanted.intersection(rule.call.outputs):
            found.append(rule)
            wanted.update(rule.call.inputs)
    return found[::-1]


def _sequences(rule: MaskRule) -> Signals:
    return [x for x in rule.call.inputs if x.is_sequence]


def _on_all_steps(rule: MaskRule) -> MaskRule:
    """A slice that keeps every step, and does the rest of its work. Any other rule stays."""
    if not (_sequences(rule) and selects_steps(rule.call)):
        return rule
    rows, _, *rest = full_key(rule.call) or [slice(None)] * 2
    take = itemgetter((rows, slice(None), *rest))
    return MaskRule(replace(rule.call, operation=take, args=(rule.call.inputs[0],), kwargs={}))


def _reduces_heads(call: Call, strays: set[int]) -> bool:
    """Whether it reduces over axis 1 alone, where that is of a fixed size and holds no steps."""
    x = call.inputs[0]
    reduces = is_stock(call.operation) and type(call.operation).__name__ in NEUTRAL
    heads = not x.is_sequence and 1 - len(x.shape) not in strays
    return reduces and heads and axes_of(call) == [1]


def _carries_nan(rule: MaskRule) -> bool:
    chooses = type(rule.operation).__name__ == "Where"
    return not (chooses or rule.searched) and carries_nan(rule.call)
