"""Follows the input sequences through a graph, and refuses calls that join them acausally.

These functions fill in the attributes of each `Signal` that say which inputs it comes from, in
which phase it is computed, and when its time steps fall.
"""

from keras_rnnbook.graph.calls import Call, Signal, Signals, signals
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.rules import StreamRule
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers.streamable import NotCausalError


def annotate_inputs(graph: Graph) -> Signals:
    """Decide which inputs are read step by step, and return those.

    Raises:
        NotCausalError: If no input has a time axis.
    """
    with_time_axis = [x for x in graph.inputs if x.is_sequence]
    if not with_time_axis:
        raise NotCausalError("none of its inputs has a time axis.")
    # Beside a longer sequence, an axis of one step is only there to broadcast.
    sequences = [x for x in with_time_axis if x.shape[1] != 1] or with_time_axis
    for x in graph.inputs:
        x.is_sequence = x in sequences
        x.aligned_with = {x} if x.is_sequence else set()
        x.depends_on = x.aligned_with
    return sequences


def check_static_inputs(rule: StreamRule) -> None:
    """Check the inputs without a time axis that a call reads beside a sequence.

    Raises:
        NotCausalError: If the call reads the future through one.
    """
    call = rule.call
    if not call.aligned_with:
        return
    initial_state = signals(rule.options.get("initial_state")) if rule.state_sizes else []
    for signal in call.inputs:
        if not signal.is_sequence:
            _check_static_input(call, signal, is_initial_state=signal in initial_state)
            _start_after(call.aligned_with, signal)


def annotate_outputs(rule: StreamRule) -> None:
    """Annotate the outputs of a rule's call, whose inputs are annotated and aligned already."""
    call = rule.call
    aligned_with = call.aligned_with
    for y in call.outputs:
        y.is_sequence = bool(aligned_with) and rule.keeps_time(y)
        y.aligned_with = aligned_with if y.is_sequence else set()
        if not rule.is_known_early:
            y.depends_on = {source for x in call.inputs for source in x.depends_on}
        if y.is_sequence or rule.is_known_early:
            y.timing = rule.timing()
        elif not aligned_with:
            timings = [Timing(), *(x.timing for x in call.inputs)]
            y.timing = max(timings, key=lambda timing: timing.start * timing.hop)
        if not (y.is_sequence or y.depends_on) and y.shape[1:2] == (None,):
            y.shape = (y.shape[0], 1, *y.shape[2:])  # Keras leaves the length of `x[:, :1]` free.


def reduces_time(call: Call) -> bool:
    """Return whether some output of a call has no time axis."""
    return not all(y.is_sequence for y in call.outputs)


def _check_static_input(call: Call, signal: Signal, is_initial_state: bool) -> None:
    """Refuse an input without a time axis that a call on sequences cannot read at each step.

    It may be computed from a whole sequence only if it is the initial state for another sequence,
    as the result of an encoder is for its decoder.
    """
    comes_from_own_sequence = bool(signal.depends_on & call.aligned_with)
    if comes_from_own_sequence or (signal.depends_on and not is_initial_state):
        raise NotCausalError(
            f"{call} feeds '{signal.name}', which sums up a whole sequence, into each step."
        )
    rank = max(len(x.shape) for x in call.inputs)
    if not is_initial_state and len(signal.shape) == rank and signal.shape[1] != 1:
        raise NotCausalError(
            f"{call} joins a sequence with '{signal.name}', which is not one. Give the "
            "input that it comes from a time axis of size None."
        )


def _start_after(sequences: set[Signal], signal: Signal) -> None:
    """Put input sequences into a later phase than a signal that comes from whole sequences."""
    if signal.depends_on:
        for x in sequences:
            x.first_phase = max(x.first_phase, signal.phase + 1)
