"""The order in which `select` tries its candidates."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle

from keras_rnnbook.sysid.estimation.structured import CORNER_UNITS
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.search.candidates import ONE_STEP, STRUCTURED_FITS, Candidate, ModelClass
from keras_rnnbook.sysid.search.experiment import Experiment
from keras_rnnbook.sysid.search.trials import Trial, rank
from keras_rnnbook.sysid.state_space import StateSpace

_MIN_MEASURED_FOR_NARX = 0.97  # the share of the time steps, as each gap splits its records
_UNITS_FOR_SHORT_RECORD = 6
_UNITS_FOR_LONG_RECORD = 10
_MIN_NETWORK_ORDER = 2
_STRUCTURED_ORDERS = {"friction": 2, "magnitude": 3}
_DEAD_TIME_UNCERTAINTY = (
    10  # A smooth input lets a lag pass for a dead time of about so many steps.
)
_RESTARTED_TRIALS = 3  # of the best
# The leading class gets most turns. The other one may only have had a poor start.
_TURNS = ("leader", "runner-up", "leader", "restart")


def propose_candidates(experiment: Experiment, trials: Sequence[Trial]) -> Iterator[Candidate]:
    """Yield candidates without end. The caller adds to `trials`, which guide the later ones."""
    classes: list[ModelClass] = [StateSpace]
    if experiment.measured_share > _MIN_MEASURED_FOR_NARX:
        classes.insert(0, NARX)
    proposed = set()
    for candidate in _opening_candidates(experiment, classes, trials):
        if candidate not in proposed:
            proposed.add(candidate)
            yield candidate

    dead_times = tuple(experiment.structure.dead_times)
    for turn in cycle(_TURNS):
        parents = _parents_for_turn(trials, classes, turn)
        restarted = _least_tried_network(parents, trials) if turn == "restart" else None
        candidate = restarted or _new_neighbour(parents, proposed, dead_times)
        proposed.add(candidate)
        yield candidate


def _opening_candidates(
    experiment: Experiment, classes: list[ModelClass], trials: Sequence[Trial]
) -> Iterator[Candidate]:
    """Yield the linear models, the structures that the records suggest, and the first networks."""
    structure = experiment.structure
    dead_times = tuple(structure.dead_times)
    units = _UNITS_FOR_SHORT_RECORD if experiment.is_short else _UNITS_FOR_LONG_RECORD
    forms = _suggested_forms(experiment)
    linear_narx = Candidate(NARX, structure.lags, 0, dead_times)
    linear_state_space = Candidate(StateSpace, structure.states, 0, dead_times)
    narx = Candidate(NARX, max(structure.lags, _MIN_NETWORK_ORDER), units, dead_times)

    if NARX in classes:
        yield linear_narx
    yield linear_state_space
    if NARX in classes:
        yield linear_narx._replace(form=ONE_STEP)
    for form in forms:
        # A linear fit says little of the dead time of such plants, so they start without one.
        no_dead_times = (0,) * len(dead_times)
        yield Candidate(StateSpace, _STRUCTURED_ORDERS[form], CORNER_UNITS, no_dead_times, form)
    if NARX in classes:
        yield narx
    larger = linear_state_space._replace(order=structure.states + 1)
    yield larger
    yield larger.shift_dead_times(-_DEAD_TIME_UNCERTAINTY)

    # The state-space networks start from the sizes of the best linear state-space model.
    best = linear_state_space
    for trial in rank(trials):
        if trial.candidate.model_class is StateSpace and not trial.candidate.is_structured:
            best = trial.candidate
            break
    if experiment.is_short:
        orders = [best.order, structure.states, structure.states + 1]
    else:  # A nonlinearity hides weak modes from a linear fit, and here spare states do no harm.
        orders = [best.order + 2, best.order]
    first_network, *other_networks = (
        best._replace(order=max(order, _MIN_NETWORK_ORDER), hidden_units=units) for order in orders
    )
    yield first_network
    if NARX in classes:
        yield narx._replace(dead_times=best.dead_times)
    yield from other_networks


def _suggested_forms(experiment: Experiment) -> list[str]:
    """Return the names of the physical structures that the records give reason to try."""
    if not experiment.input_count or experiment.output_count != 1:
        return []
    return [form for form, fit in STRUCTURED_FITS.items() if fit.suits(experiment.scaled_parts)]


def _parents_for_turn(trials: Sequence[Trial], classes: list[ModelClass], turn: str) -> list[Trial]:
    """Return the trials of the class whose turn it is, the most promising first."""
    ranking = rank(trials)
    leader = ranking[0].candidate
    model_class = leader.model_class
    if turn == "runner-up":
        model_class = next((other for other in classes if other is not model_class), model_class)
    parents = [trial for trial in ranking if trial.candidate.model_class is model_class] or ranking
    if not leader.is_linear:  # The plant has proved not to be linear.
        parents.sort(key=lambda trial: trial.candidate.is_linear)
    return parents


def _least_tried_network(parents: list[Trial], trials: Sequence[Trial]) -> Candidate | None:
    """Return which of the best networks that finished in time has had the fewest starts."""
    finished = [trial.candidate for trial in parents[:_RESTARTED_TRIALS] if trial.finished]
    networks = [candidate for candidate in finished if not candidate.is_linear]
    starts = Counter(trial.candidate for trial in trials)
    return min(networks, key=lambda candidate: starts[candidate], default=None)


def _new_neighbour(
    parents: list[Trial], proposed: set[Candidate], dead_times: tuple[int, ...]
) -> Candidate:
    """Return the first neighbour of the parents that is new, or else the first parent again."""
    for parent in parents:
        for candidate in parent.candidate.neighbours(dead_times):
            if candidate not in proposed:
                return candidate
    return parents[0].candidate
