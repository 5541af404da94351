"""Chooses a plant's model: a search over kinds, sizes and starts, judged on held-out records."""

import math
from collections.abc import Iterator
from contextlib import suppress
from numbers import Real
from time import monotonic

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Config
from keras_rnnbook.sysid import records, structure
from keras_rnnbook.sysid.candidates import Candidate, Kind, Trial, proposals, ranked
from keras_rnnbook.sysid.fitted import FittedModel, Workshop, workshop_of
from keras_rnnbook.sysid.fitting import LONGEST_HORIZON, Fit
from keras_rnnbook.sysid.holdout import Course, Stretch, rms, split
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.records import Pair, Records
from keras_rnnbook.sysid.state_space import StateSpace

_FEWEST_ROWS, _SHORTEST_PART, _HISTORY = 100, 20, 50
_HORIZON_ALONE = 8  # for a time series
_ITERATIONS, _MOST_WEIGHTS = 100, 800
# Shares of the time: the most for one try, and for fitting the best ones to all the records.
_ONE_TRY, _LAST_FITS = 0.08, 0.4
_FINALISTS, _CLOSE = 6, 1.5  # how many at most, and how much worse than the best one may be
_PATIENCE = 24  # tries in a row that gain under 2%
_FIRST_DECAYS = (0.1, 1.0, 0.01)  # for successive starts: a high one can silence a network
_UNBOUNDED = 10  # times the linear model's response to unseen inputs
_LINE = "{:>3} {:>5}  {:<10} {:>5} {:>5}  {:<8} {:>9} {:>9}  {}"


def select(
    u: Records | None, y: Records, *, seconds: float = 120, verbose: bool = True
) -> FittedModel:
    """Identifies a plant, and chooses the kind of model and its sizes.

    It tries linear, NARX and state-space models from several starts, and judges each by its free
    run on a quarter of the records that it was not fitted to. The best are then fitted to all the
    records. Ctrl-C ends the search early, with the best model so far.

    Args:
        u, y: Records, as for `NARX.identify`. Outputs may be NaN where they were not measured.
        seconds: About how long it may take. One linear model is fitted however short that is.
        verbose: Whether to print a line for each try.

    Returns:
        A `NARX` or a `StateSpace`. Its `trials` is a data frame of all that was tried.

    >>> u = np.random.default_rng(0).normal(size=400)
    >>> y = np.convolve(u, 0.5 ** np.arange(40))[:400]
    >>> model = rb.models.select(u, y, seconds=1, verbose=False)
    >>> np.allclose(model.simulate(u, y[:50]), y, atol=0.01)
    True
    """
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not 0 < float(seconds) < math.inf
    ):
        raise ValueError(
            f"Expected `seconds` to be a positive number. Received: seconds={seconds!r}"
        )
    search = Search(u, y, float(seconds), verbose)
    try:
        search.explore()
        search.conclude()
    except KeyboardInterrupt:
        if not search.trials:
            raise
        _checks.warn("The search was interrupted. The best model so far is returned.")
    return search.result()


class Search:
    def __init__(self, u: Records | None, y: Records, seconds: float, verbose: bool) -> None:
        self.started, self.seconds, self.verbose = monotonic(), seconds, verbose
        pairs = records.read_pairs(u, y)
        self.columns = pairs[0][0].columns, pairs[0][1].columns
        self.parts = records.unbroken(records.values(pairs), _SHORTEST_PART, sparse=True)
        signals = [np.concatenate(x) for x in zip(*self.parts, strict=True)]
        if (rows := len(signals[1])) < _FEWEST_ROWS:
            raise ValueError(
                f"Expected at least {_FEWEST_ROWS} rows, since a part is held out. Received "
                f"{rows}. Use a longer record, or `rb.models.AR`."
            )
        means = [np.nanmean(x, axis=0) for x in signals]
        spreads = [np.where(records.varies(x), np.nanstd(x, axis=0), np.inf) for x in signals]
        # float32 would lose a small signal on a large offset.
        offset = np.max(abs(np.concatenate(means)) / np.concatenate(spreads))
        self.dtype = "float64" if offset > 1e3 else keras.config.floatx()
        self.horizon, self.spread = _HORIZON_ALONE if u is None else LONGEST_HORIZON, spreads[1]

        measured = np.mean(~np.isnan(signals[1]).any(axis=1))
        self.training, held = split(self.parts, 0)
        for name, some in ("training", self.training), ("held-out", held):
            if np.isnan(np.concatenate([part[1] for part in some])).all(axis=0).any():
                raise ValueError(
                    f"Expected each output to be measured throughout the records. One has no value "
                    f"in the {name} parts. Cut the records to where it has, or use `StateSpace`."
                )
        guess = structure.estimate(
            [((a - means[0]) / spreads[0], (b - means[1]) / spreads[1]) for a, b in self.training]
        )
        self.history = max(
            _HISTORY * math.ceil(1 / max(4 * measured, 0.1)), max(guess.dead_times) + _HISTORY // 2
        )
        self.held = Course(split(self.parts, self.history)[1], self.horizon, self.spread)
        self.everything = self._course(self.parts)

        kinds: list[Kind] = [NARX, StateSpace] if measured > 0.97 else [StateSpace]
        self.workshops: dict[Candidate, Workshop] = {}
        self.trials: list[Trial] = []
        self.proposals = proposals(guess, kinds, 6 if rows < 4000 else 10, self.trials)
        names = "Try", "Time", "Model", "Order", "Units", "Data", "Fitted", "Held out"
        self._say(_LINE.format(*names, "Dead time"))

    def explore(self) -> None:
        best, idle = math.inf, 0
        for candidate in self.proposals:
            if self.trials and (self._left() < self._reserve() or idle > _PATIENCE):
                return
            idle += 1
            if workshop := self._workshop(candidate):
                fit = workshop.fit(self.training, self.horizon)
                starts = sum(trial.candidate == candidate for trial in self.trials)
                fit.first_decay = _FIRST_DECAYS[starts % len(_FIRST_DECAYS)]
                steps = fit.steps(_ITERATIONS, "evidence" if candidate.units else 1e-6)
                if (
                    score := self._try(candidate, fit, steps, _ONE_TRY * self.seconds).score
                ) < 0.98 * best:
                    best, idle = score, 0

    def conclude(self) -> None:
        """Fits the best few to all the records."""
        for i, trial in enumerate(finalists := self._finalists()):
            if self._left() <= 0:
                return
            trial.fit.install()
            fit = self.workshops[trial.candidate].fit(self.parts, self.horizon)
            steps = fit.resume(trial.fit, _ITERATIONS if trial.finished else 10 * _ITERATIONS)
            share = 1 / (len(finalists) - i) if i or trial.finished else 1
            self._try(trial.candidate, fit, steps, 0.95 * share * self._left(), whole=True)

    def result(self) -> FittedModel:
        chosen = self._choice()
        self._say(f"Chosen: try {self.trials.index(chosen) + 1}")
        table = [self._row(trial) | {"chosen": trial is chosen} for trial in self.trials]
        return self.workshops[chosen.candidate].finish(chosen.fit, table)

    def _choice(self) -> Trial:
        linear = min(
            (t for t in ranked(self.trials) if not t.candidate.units), key=lambda t: t.held_out
        )
        good = [t for t in self.trials if t.bounded and t.held_out <= linear.held_out]
        if not (whole := [t for t in good if t.whole]):
            return next(iter(ranked(good)), linear)
        # Models that fit the records alike can differ elsewhere, where the odd one is likely wrong.
        close = [t for t in whole if t.fitted <= _CLOSE * min(other.fitted for other in whole)]
        consensus = np.median([trial.unseen for trial in close], axis=0)
        return min(close, key=lambda t: t.fitted**2 + rms(t.unseen - consensus) ** 2)

    def _workshop(self, candidate: Candidate) -> Workshop | None:
        """None for a candidate that is too large for the records or for the time."""
        if candidate not in self.workshops:
            self.workshops[candidate] = workshop_of(candidate.model(self.dtype), self.columns)
            self.workshops[candidate].network.scale_to(self.training)
        network = (workshop := self.workshops[candidate]).network
        known = min(stretch.known for stretch in self.held.stretches)
        small = network.cell.count_params() <= (_MOST_WEIGHTS if self.trials else math.inf)
        return workshop if small and network.lags <= known else None

    def _try(
        self,
        candidate: Candidate,
        fit: Fit,
        steps: Iterator[None],
        seconds: float,
        whole: bool = False,
    ) -> Trial:
        start, finished, network = monotonic(), True, fit.network
        with suppress(FloatingPointError):
            for _ in steps:
                if monotonic() - start > seconds and fit.history["loss"]:
                    finished = False
                    break
        fit.install()
        own = self.everything if whole else self._course(self.training)
        held_out, fitted = (rms(course.errors(network)) for course in (self.held, own))
        unseen = self.everything.errors(network, unseen=True)
        linear = [rms(trial.unseen) for trial in self.trials if not trial.candidate.units]
        bounded = rms(unseen) < _UNBOUNDED * max(min(linear, default=math.inf), 1)
        trial = Trial(
            candidate, fit, whole, held_out, fitted, unseen, bounded, monotonic() - start, finished
        )
        self.trials.append(trial)
        *words, delay, _, _, _ = self._row(trial).values()
        cells = len(self.trials), f"{self.seconds - self._left():.0f} s", *words
        self._say(_LINE.format(*cells, f"{fitted:.3g}", f"{held_out:.3g}", delay))
        return trial

    def _course(self, parts: list[Pair]) -> Course:
        known = min(stretch.known for stretch in self.held.stretches)
        long = [Stretch(u, y, known) for u, y in parts if len(y) > known]
        return Course(long, self.horizon, self.spread)

    def _finalists(self) -> list[Trial]:
        best, *others = ranked(self.trials)[:_FINALISTS]
        return [best, *(t for t in others if best.finished and t.score < _CLOSE * best.score)]

    def _reserve(self) -> float:
        """The time that the last fits will need."""
        needs = (trial.seconds if trial.finished else math.inf for trial in self._finalists())
        return min(sum(needs) + self.trials[-1].seconds, _LAST_FITS * self.seconds)

    def _left(self) -> float:
        return self.seconds - (monotonic() - self.started)

    def _row(self, trial: Trial) -> Config:
        kind, order, units, dead_times = trial.candidate
        return {
            "model": kind.__name__,
            "order": order,
            "hidden_units": units,
            "data": "all" if trial.whole else "training",
            "dead_time": list(dead_times)[: self.columns[0].width],
            "fitted_error": trial.fitted,
            "held_out_error": trial.held_out,
            "seconds": trial.seconds,
        }

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)
