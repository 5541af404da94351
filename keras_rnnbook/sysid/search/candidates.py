"""The models that `select` tries, and the order in which it does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import Fit
from keras_rnnbook.sysid.estimation.friction import FrictionFit
from keras_rnnbook.sysid.estimation.magnitude import MagnitudeFit
from keras_rnnbook.sysid.estimation.structured import StructuredFit
from keras_rnnbook.sysid.fitted import FittedModel
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.search.structure import Structure
from keras_rnnbook.sysid.state_space import StateSpace

Kind = type[FittedModel]
FORMS: dict[str, type[StructuredFit]] = {"friction": FrictionFit, "magnitude": MagnitudeFit}
_HELD_OUT_SHARE = 0.632  # as in Efron's (1983) bootstrap estimate
_OVERFITTED = 3  # A fit so many times closer than on the held-out parts earns no more credit.
_DOUBTFUL_STEPS = 10  # A smooth input lets a lag pass for a dead time of about as many.


class Candidate(NamedTuple):
    kind: Kind
    order: int  # states, or lags of each signal
    units: int  # 0 for a linear model
    dead_times: tuple[int, ...]
    form: str = "general"  # or one of `FORMS`; or "one step", for ARX by least squares

    def model(self, dtype: str) -> FittedModel:
        hidden = (self.units,) if self.units else ()
        if self.kind is StateSpace:
            delays = [[d] for d in self.dead_times]
            activation = "relu" if self.form in FORMS else "tanh"
            return StateSpace(self.order, hidden, activation, delays, dtype=dtype)
        delays = [list(range(d, d + self.order + 1)) for d in self.dead_times]
        return NARX(delays, self.order, hidden, dtype=dtype)

    def sooner(self, steps: int) -> "Candidate":
        return self._replace(dead_times=tuple(max(d - steps, 0) for d in self.dead_times))

    def neighbours(self, dead_times: tuple[int, ...]) -> list["Candidate"]:
        """The more promising first. `dead_times` are those first guessed."""
        order, units, change = self.order, self.units, self._replace
        more = change(order=order + max(order // 3, 1))
        fewer = change(order=max(order - max(order // 4, 1), 1))
        if not units:
            return [more, fewer, self.sooner(2)]
        later = change(dead_times=dead_times)
        if self.form in FORMS:
            delayed = change(dead_times=tuple(d + 1 for d in self.dead_times))
            return [more, later, change(units=units + 2), delayed, change(order=max(order - 1, 2))]
        wider, narrower = change(units=2 * units), change(units=max(units // 2, 2))
        return [more, later, wider, fewer, self.sooner(2), narrower, change(order=2 * order)]


@dataclass(eq=False)
class Trial:
    candidate: Candidate
    fit: Fit
    data: str  # "training"; or "all", with the held-out parts; or that and a "consensus"
    held_out: float  # the free run's error there
    fitted: float  # and on the records that it was fitted to
    across_gaps: float  # and on all the records with their short gaps filled, or zero without any
    unseen: list[np.ndarray]  # its responses to inputs that were never applied
    bounded: bool  # whether that stays within reason
    seconds: float
    finished: bool
    parent: "Trial | None" = None  # the fit that it went on from

    @property
    def score(self) -> float:
        """Mostly the error on records that it had not seen when it was judged.

        A short held-out part alone would favour a model too simple for the rest.
        """
        if self.parent:
            return self.parent.score
        fitted = max(self.fitted, self.held_out / _OVERFITTED)
        return self.held_out**_HELD_OUT_SHARE * fitted ** (1 - _HELD_OUT_SHARE)


def ranked(trials: Sequence[Trial], kind: Kind = FittedModel) -> list[Trial]:
    own = (t for t in trials if t.data == "training" and issubclass(t.candidate.kind, kind))
    return sorted(own, key=lambda trial: (not trial.bounded, trial.score))


def proposals(
    guess: Structure,
    kinds: Sequence[Kind],
    forms: Sequence[str],
    short: bool,
    trials: Sequence[Trial],
) -> Iterator[Candidate]:
    """Without end. `trials` is read as it grows."""
    units = 6 if short else 10
    orders = {NARX: guess.lags, StateSpace: guess.states}
    first = {kind: Candidate(kind, orders[kind], 0, tuple(guess.dead_times)) for kind in kinds}
    larger = first[StateSpace]._replace(order=guess.states + 1)
    quick = [first[NARX]._replace(order=max(guess.lags, 2), units=units)] if NARX in kinds else []
    # A linear fit says little of the dead time of such plants, so they start without one.
    prompt = (0,) * len(guess.dead_times)
    shaped = [Candidate(StateSpace, 2 + (form == "magnitude"), 2, prompt, form) for form in forms]
    arx = [first[NARX]._replace(form="one step")] if NARX in kinds else []
    offered = dict.fromkeys(
        [*first.values(), *arx, *shaped, *quick, larger, larger.sooner(_DOUBTFUL_STEPS)]
    )
    yield from list(offered)

    general = (t.candidate for t in ranked(trials, StateSpace) if t.candidate.form not in FORMS)
    linear = next(general, first[StateSpace])
    # A nonlinearity hides weak modes from a linear fit. On a long record spare states do no harm.
    n = linear.order
    states = (n, guess.states, guess.states + 1) if short else (n + 2, n)
    guesses = [linear._replace(order=max(order, 2), units=units) for order in states]
    guesses[1:1] = [candidate._replace(dead_times=linear.dead_times) for candidate in quick]
    for candidate in guesses:
        if candidate not in offered:
            offered[candidate] = None
            yield candidate

    # The leading kind gets most turns, since the other may only have had a poor start.
    for leads, again in cycle([(True, False), (False, False), (True, False), (True, True)]):
        leader = ranked(trials)[0].candidate.kind
        kind = leader if leads else next((k for k in kinds if k is not leader), leader)
        own = ranked(trials, kind) or ranked(trials)
        if ranked(trials)[0].candidate.units:  # The plant has proved not to be linear.
            own.sort(key=lambda trial: not trial.candidate.units)
        starts = Counter(trial.candidate for trial in trials)
        good = [t.candidate for t in own[:3] if t.candidate.units and t.finished]
        fresh = (
            c
            for trial in own
            for c in trial.candidate.neighbours(larger.dead_times)
            if c not in offered
        )
        if again and good:
            yield min(good, key=starts.__getitem__)
        else:
            offered[candidate := next(fresh, own[0].candidate)] = None
            yield candidate
