"""Chooses a plant's model: a search over kinds, sizes and starts, judged on held-out records."""

import math
from contextlib import closing, suppress
from numbers import Real
from time import monotonic

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Config
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.sysid.estimation.fitting import Fit, Steps
from keras_rnnbook.sysid.fitted import FittedModel, Workshop, workshop_of
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.preparation.records import Pair, Records
from keras_rnnbook.sysid.search.calibration import (
    HeldOut,
    calibrated,
    forecast_score,
    held_out_forecasts,
)
from keras_rnnbook.sysid.search.candidates import FORMS, Candidate, Kind, Trial, proposals, ranked
from keras_rnnbook.sysid.search.experiment import Experiment
from keras_rnnbook.sysid.state_space import StateSpace

_ITERATIONS, _MOST_WEIGHTS = 100, 800
# Shares of the time: the most for one try, and for fitting the best ones to all the records.
_ONE_TRY, _LAST_FITS = 0.08, 0.4
_LEAST_TRY = 6.0  # seconds, of which compiling takes a good part
_LEAST_REFIT = 10  # iterations
_FINALISTS, _CLOSE = 6, 1.5  # how many at most, and how much worse than the best one may score
_CLOSE_RUN = 1.3  # times the best one's held-out error, within which a linear model is its rival
_SHORT = 4000  # rows
_PATIENCE = 24  # tries in a row that gain under 2%
_FIRST_DECAYS = (0.1, 1.0, 0.01)  # for successive starts: a high one can silence a network
_UNBOUNDED = 10  # times the linear model's response to unseen inputs
_LINE = "{:>3} {:>5}  {:<10} {:>5} {:>5}  {:<9} {:>9} {:>9}  {}"


def select(
    u: Records | None,
    y: Records,
    *,
    seconds: float = 120,
    error_codes: ErrorCodes = None,
    verbose: bool = True,
) -> FittedModel:
    """Identifies a plant, and chooses the kind of model and its sizes.

    It tries linear, NARX and state-space models from several starts, and judges each by its free
    run on a quarter of the records that it was not fitted to. The best are then fitted to all the
    records. Ctrl-C ends the search early, with a brief fit of the best model so far.

    Args:
        u, y: Records, as for `NARX.identify`. Outputs may be NaN where they were not measured.
        seconds: About how long it may take. However short that is, one model is fitted, and
            then fitted again to all the records.
        error_codes: As for `NARX.identify`.
        verbose: Whether to print a line for each try.

    Returns:
        A `NARX` or a `StateSpace`. Its `trials` is a data frame of all that was tried.

    >>> u = np.random.default_rng(0).normal(size=400)
    >>> y = np.convolve(u, 0.5 ** np.arange(40))[:400]
    >>> model = rb.models.select(u, y, seconds=1, verbose=False)
    >>> np.allclose(model.simulate(u, y[:50]), y, atol=0.01)
    True
    """
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(
            f"Expected `seconds` to be a positive number. Received: seconds={seconds!r}"
        )
    search = Search(u, y, error_codes, float(seconds), verbose)
    try:
        search.explore()
        search.conclude()
    except KeyboardInterrupt:
        if not search.trials:
            raise
        _checks.warn("The search was interrupted. The best model so far is returned.")
        with suppress(KeyboardInterrupt):
            search.cut_short()
    return search.result()


class Search:
    def __init__(
        self, u: Records | None, y: Records, error_codes: ErrorCodes, seconds: float, verbose: bool
    ) -> None:
        self.started, self.seconds, self.verbose = monotonic(), seconds, verbose
        self.records = Experiment(u, y, error_codes)
        self.workshops: dict[Candidate, Workshop] = {}
        self.trials: list[Trial] = []
        self.forecasts: dict[Trial, HeldOut] = {}
        self.judging = 0.0  # the seconds that it last took

    def explore(self) -> None:
        names = "Try", "Time", "Model", "Order", "Units", "Data", "Fitted", "Held out", "Dead time"
        self._say(_LINE.format(*names))
        kinds: list[Kind] = [NARX, StateSpace] if self.records.measured > 0.97 else [StateSpace]
        short, best, idle = self.records.rows < _SHORT, math.inf, 0
        single = self.records.columns[0].width and self.records.columns[1].width == 1
        forms = [name for name, form in FORMS.items() if single and form.suits(self.records.scaled)]
        for candidate in proposals(self.records.guess, kinds, forms, short, self.trials):
            if self.trials and (self._left() < self._reserve() or idle > _PATIENCE):
                return
            if candidate.units and not self.trials:
                raise ValueError(
                    f"Expected a linear model of at most {MAX_WEIGHTS} weights to suit the "
                    "records. It needs more. Select a model for a few outputs at a time."
                )
            idle += 1
            if self._admits(candidate) and (score := self._start(candidate).score) < 0.98 * best:
                best, idle = score, 0

    def conclude(self) -> None:
        """Fits the best few to all the records, and then the best of those to their consensus."""
        for i, trial in enumerate(finalists := self._by_forecasts(self._finalists())):
            seconds = self._left() / (len(finalists) - i + (len(finalists) > 2))
            if seconds > 0 or not self._refitted():
                self._resume(trial, self.records.parts, seconds, "all")
        # Their median errs less on new inputs than most of them do, and one model can learn it.
        if (
            len(refitted := self._refitted()) > 2
            and self._left() > 0
            and self.records.columns[0].width
        ):
            inputs = (u for u, *_ in self.records.unseen.stretches)
            imagined = list(zip(inputs, _consensus(refitted), strict=True))
            self._resume(self._choice(), self.records.parts + imagined, self._left(), "consensus")

    def cut_short(self) -> None:
        """Fits the best one to all the records for a few iterations, unless one has been."""
        if not self._refitted():
            self.seconds = 0
            self.conclude()

    def result(self) -> FittedModel:
        chosen = self._choice()
        self._say(f"Chosen: try {self.trials.index(chosen) + 1}")
        if chosen.fitted > 0.9 and self.records.columns[0].width:
            _checks.warn(
                "No model runs much better than the outputs' mean. Do the inputs drive them?"
            )
        if not any(trial.candidate.units for trial in self.trials):
            _checks.warn("Only linear models were tried. For a nonlinear plant, raise `seconds`.")
        table = [self._row(trial) | {"chosen": trial is chosen} for trial in self.trials]
        # The intervals must come from all the real records, and from no imagined one.
        held_out = self._held_out(chosen)
        fit, _ = self._moved(chosen, self.records.parts)
        outcome = fit.outcome(held_out.samples)
        outcome = outcome._replace(errors=calibrated(outcome.errors, held_out.errors))
        return self.workshops[chosen.candidate].finish(fit.network, outcome, table)

    def _held_out(self, trial: Trial) -> HeldOut:
        """Its forecasts of the held-out parts, from before it was fitted to them."""
        while trial.parent:
            trial = trial.parent
        if trial not in self.forecasts:
            workshop = self.workshops[trial.candidate]
            self.forecasts[trial] = held_out_forecasts(trial.fit, workshop, self.records.held)
        return self.forecasts[trial]

    def _by_forecasts(self, finalists: list[Trial]) -> list[Trial]:
        """Where disturbances swamp the free runs, those cannot tell models apart. Forecasts can."""
        linear = [trial for trial in ranked(self.trials) if not trial.candidate.units]
        close = [t for t in linear if t.held_out < _CLOSE_RUN * finalists[0].held_out]
        # The smallest are tried too, since spare poles spoil a forecast but not a free run.
        by_size = sorted(close, key=lambda trial: trial.candidate.order)
        rivals = _first_of_each_kind(close) + _first_of_each_kind(by_size)

        def score(trial: Trial) -> float:
            return forecast_score(self._held_out(trial).errors)

        if not rivals:
            return finalists
        best = min(rivals, key=score)
        return [trial for trial in finalists if 0.99 * score(trial) <= score(best)] or [best]

    def _start(self, candidate: Candidate) -> Trial:
        fit = self._fit(candidate, self.records.training)
        starts = sum(trial.candidate == candidate for trial in self.trials)
        fit.first_decay = _FIRST_DECAYS[starts % len(_FIRST_DECAYS)]
        steps = fit.steps(_ITERATIONS, "evidence" if candidate.units else 1e-6)
        # A long record leaves time for few tries, and those must get past their first stages.
        share = _ONE_TRY if self.records.rows < _SHORT else 1.5 * _ONE_TRY
        seconds = max(share * self.seconds, min(_LEAST_TRY, self._left()))
        return self._try(candidate, fit, steps, seconds, "training")

    def _resume(self, trial: Trial, parts: list[Pair], seconds: float, data: str) -> None:
        self._try(trial.candidate, *self._moved(trial, parts), 0.9 * seconds, data).parent = trial

    def _moved(self, trial: Trial, parts: list[Pair]) -> tuple[Fit, Steps]:
        """A fit on other records that starts from this one's weights."""
        trial.fit.install()
        fit = self._fit(trial.candidate, parts)
        return fit, fit.resume(trial.fit, _ITERATIONS if trial.finished else 10 * _ITERATIONS)

    def _fit(self, candidate: Candidate, parts: list[Pair]) -> Fit:
        horizon = 1 if candidate.form == "one step" else self.records.horizon
        return self.workshops[candidate].fit(parts, horizon)

    def _admissible(self) -> list[Trial]:
        """The best linear model and what is no worse on the held-out parts, unless they drift."""
        linear = [t for t in ranked(self.trials) if not t.candidate.units]
        best = min(_without_drift(linear), key=lambda trial: trial.held_out)
        good = [t for t in self.trials if t is best or (t.bounded and t.held_out <= best.held_out)]
        return _without_drift(good)

    def _refitted(self) -> list[Trial]:
        """The finalists as they were last fitted, unless that made them diverge or drift."""
        refitted = [
            t
            for t in self.trials
            if t.parent
            and math.isfinite(t.held_out)
            and t.across_gaps <= _CLOSE * t.parent.across_gaps
        ]
        admissible = self._admissible() if refitted else []
        return [trial for trial in refitted if trial in admissible] or refitted[:1]

    def _choice(self) -> Trial:
        if not (refitted := self._refitted()):
            return ranked(self._admissible())[0]
        # Models that score alike can differ elsewhere, where the odd one is likely wrong.
        middle = _consensus([trial for trial in refitted if trial.data == "all"] or refitted)
        return min(
            refitted,
            key=lambda t: math.hypot(t.fitted, self.records.unseen.error(t.unseen, middle)),
        )

    def _admits(self, candidate: Candidate) -> bool:
        """Not if it is too large for the records, or for the time."""
        if candidate not in self.workshops:
            model = candidate.model(self.records.dtype)
            workshop = workshop_of(model, self.records.columns)
            recipe = FORMS.get(candidate.form, workshop.recipe)
            self.workshops[candidate] = workshop._replace(recipe=recipe)
            self.workshops[candidate].network.scale_to(self.records.training)
        network = (workshop := self.workshops[candidate]).network
        rows = sum(len(y) - network.lags for _, y in workshop.usable(self.records.training))
        small = network.cell.count_params() <= (_MOST_WEIGHTS if self.trials else MAX_WEIGHTS)
        return small and network.lags <= self.records.known and rows > self.records.rows / 8

    def _try(
        self, candidate: Candidate, fit: Fit, steps: Steps, seconds: float, data: str
    ) -> Trial:
        start, finished, network = monotonic(), True, fit.network
        # One refit gets far enough however slow the machine, or the held-out parts are wasted.
        least = _LEAST_REFIT if data == "all" and not self._refitted() else 1
        with suppress(FloatingPointError), closing(steps):
            for _ in steps:
                if monotonic() - start > seconds and len(fit.history["loss"]) >= least:
                    finished = False
                    break
        stopped, records = monotonic(), self.records
        fit.install()
        own = records.fitted(records.training if data == "training" else records.parts)
        held_out, fitted = (c.error(c.outputs(network)) for c in (records.held, own))
        whole = records.across_gaps
        across_gaps = whole.error(whole.outputs(network)) if whole else 0.0
        unseen = records.unseen.outputs(network)
        linear = [records.unseen.error(t.unseen) for t in self.trials if not t.candidate.units]
        bounded = records.unseen.error(unseen) < _UNBOUNDED * max(min(linear, default=math.inf), 1)
        # An integrator rightly goes far on inputs that no controller would apply.
        bounded |= fit.integrates and math.isfinite(records.unseen.error(unseen))
        now = monotonic()
        self.judging = now - stopped
        errors = held_out, fitted, across_gaps
        trial = Trial(candidate, fit, data, *errors, unseen, bounded, now - start, finished)
        self.trials.append(trial)
        *words, delay, form = list(self._row(trial).values())[:6]
        cells = len(self.trials), f"{now - self.started:.0f} s", *words
        self._say(
            _LINE.format(*cells, f"{fitted:.3g}", f"{held_out:.3g}", delay)
            + f"  {form}" * (form != "general")
        )
        return trial

    def _finalists(self) -> list[Trial]:
        """If time has cut the best fit short, it is better spent on that one alone."""
        best, *others = ranked(self._admissible())[:_FINALISTS]
        several = best.finished or best.fit.samples < _SHORT
        return [best, *(t for t in others if several and t.score <= _CLOSE * best.score)]

    def _reserve(self) -> float:
        """The time that the last fits will need."""
        best = (finalists := self._finalists())[0]
        most = _LAST_FITS * self.seconds
        if len(finalists) == 1 and not best.finished:
            return most
        return min(0.4 * sum(trial.seconds for trial in finalists) + 2 * best.seconds, most)

    def _left(self) -> float:
        """For fitting. Judging a fit and handing over the model take time too."""
        return self.seconds - (monotonic() - self.started) - 2 * self.judging

    def _row(self, trial: Trial) -> Config:
        kind, order, units, dead_times, form = trial.candidate
        return {
            "model": kind.__name__,
            "order": order,
            "hidden_units": units,
            "data": trial.data,
            "dead_time": list(dead_times)[: self.records.columns[0].width],
            "form": form,
            "fitted_error": trial.fitted,
            "held_out_error": trial.held_out,
            "seconds": trial.seconds,
            "finished": trial.finished,
        }

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)


def _first_of_each_kind(trials: list[Trial]) -> list[Trial]:
    return list({(t.candidate.kind, t.candidate.form): t for t in reversed(trials)}.values())


def _without_drift(trials: list[Trial]) -> list[Trial]:
    least = min(trial.across_gaps for trial in trials if not trial.parent)
    return [trial for trial in trials if trial.across_gaps <= _CLOSE * least]


def _consensus(trials: list[Trial]) -> list[np.ndarray]:
    return [np.median(runs, axis=0) for runs in zip(*(t.unseen for t in trials), strict=True)]
