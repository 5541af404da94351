"""Brings the sequences that a call joins into step: to one rate, and to one start."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil

from keras_rnnbook import _checks
from keras_rnnbook.graph.calls import Call, Signal, Signals, substitute
from keras_rnnbook.graph.causality import annotate_outputs, check_static_inputs
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.folding import join_folded_calls
from keras_rnnbook.graph.rules import StreamRule, find_rule
from keras_rnnbook.graph.rules.shifts import Delay, DelayRule
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers.streamable import NotCausalError


class AlignedRules:
    """Finds the rule for each call of a graph, and annotates and changes the graph as it goes.

    A sequence that would reach a call too early is delayed by a call that is added to the graph.
    Inputs are taken to have one rate, until a call joins them in a way that needs another.

    Args:
        graph: A graph whose inputs have been annotated.
        expected_remainder: See `Call`.

    Attributes:
        rules: The rule for each of the graph's calls, in order.

    Raises:
        NotCausalError: If a call has no rule, or joins sequences that cannot be brought into step.
    """

    def __init__(self, graph: Graph, expected_remainder: int = 0) -> None:
        self._graph = graph
        self.rules: list[StreamRule] = []
        # For each input, all those whose rate is tied to its own.
        self._tied = {x: {x} for x in graph.inputs}
        # For each signal that has a timing, the inputs from which it has that.
        self._sources = {x: {x} for x in graph.inputs if x.is_sequence}
        for call in join_folded_calls(graph):
            call.expected_remainder = expected_remainder
            self._add_call(call)
        graph.outputs = [self._starting_at(y.timing.warm_up, y, y.name) for y in graph.outputs]
        graph.calls = [rule.call for rule in self.rules]

    def _add_call(self, call: Call) -> None:
        rule = find_rule(call)
        if rule.reads_only_batch_size:
            self.rules.append(rule)
            return
        check_static_inputs(rule)
        sequences = [x for x in call.inputs if x.is_sequence]
        if sequences:
            self._match_rates(call, sequences)
            start = rule.input_start(_earliest_start(call, sequences))
            if any(x.timing.start != start for x in sequences):
                delayed = {x: self._starting_at(start, x, call.name) for x in sequences}
                arguments = call.args, call.kwargs
                call.args, call.kwargs = substitute(arguments, lambda x: delayed.get(x, x))
                rule = find_rule(call)
        self._add_rule(rule)

    def _add_rule(self, rule: StreamRule) -> None:
        annotate_outputs(rule)
        self.rules.append(rule)
        inputs = [x for x in rule.call.inputs if x.is_sequence] or rule.call.inputs
        sources = {source for x in inputs for source in self._sources.get(x, ())}
        for y in rule.call.outputs:
            if y.is_sequence or y.timing != Timing():
                self._sources[y] = sources

    def _starting_at(self, start: int, x: Signal, reader: str) -> Signal:
        """Return a signal delayed to this start, for the call or the output of that name."""
        if not x.is_sequence or x.timing.start == start:
            return x
        taken = [call.name for call in (*self._graph.calls, *(rule.call for rule in self.rules))]
        name = _checks.unique_name(f"{reader}_delay", taken)
        call = Call(Delay(reader, start - x.timing.start), name, (x,), {}, [replace(x)])
        call.skips_padding = all(other.skips_padding for other in self._graph.calls)
        self._add_rule(DelayRule(call))
        return call.outputs[0]

    def _match_rates(self, call: Call, sequences: Signals) -> None:
        """Slow some inputs down, so that the sequences which a call joins have one rate."""
        for other in sequences[1:]:
            faster, slower = sorted([sequences[0], other], key=lambda x: x.timing.hop)
            behind_faster = self._tied_inputs(faster)
            behind_slower = self._tied_inputs(slower)
            factor = slower.timing.hop / faster.timing.hop
            if factor != 1:
                if behind_faster & behind_slower:
                    raise NotCausalError(
                        f"{call} joins sequences at different rates: '{faster.name}' has {factor} "
                        f"steps for each of '{slower.name}'. Give both branches the same strides."
                    )
                self._slow_down(behind_faster, factor)
            tied = behind_faster | behind_slower
            self._tied.update(dict.fromkeys(tied, tied))

    def _tied_inputs(self, signal: Signal) -> set[Signal]:
        return {x for source in self._sources[signal] for x in self._tied[source]}

    def _slow_down(self, inputs: set[Signal], factor: Fraction) -> None:
        for signal, sources in self._sources.items():
            if sources & inputs:
                signal.timing = signal.timing.slowed(factor)


def _earliest_start(call: Call, sequences: Sequence[Signal]) -> int:
    """Return the earliest start at which all of a call's inputs are there."""
    start = max(x.timing.start for x in sequences)
    hop = sequences[0].timing.hop
    for x in call.inputs:
        if not x.is_sequence and x.timing.start:
            start = max(start, ceil(x.timing.start * x.timing.hop / hop))
    return start
