"""Spends the time budget of `select`: it fits candidates, refits the best, and returns one.

1. Each candidate is judged by its free run on the validation set. One that diverges on larger
   inputs is ranked last.
2. Where disturbances swamp the free runs, those cannot tell the models apart. So a linear model
   that runs nearly as well as the best displaces those that forecast worse.
3. The best few are fitted to all the records. Their median response to inputs that were never
   applied is their consensus, and the best of them is fitted to that as well.
4. The one that fits the records and the consensus best is returned. Its intervals and its residual
   model come from its earlier errors on the validation set, as a network errs more on new data.
"""

import math
from contextlib import closing, suppress
from time import monotonic

from keras_rnnbook import _checks
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.sysid.estimation.fitting import Estimator, Fit, Iterations
from keras_rnnbook.sysid.fitted import FittedModel, ModelDraft, make_draft
from keras_rnnbook.sysid.least_squares.solver import MAX_WEIGHTS, WeightDecay
from keras_rnnbook.sysid.preparation.records import Records
from keras_rnnbook.sysid.preparation.signals import Pair
from keras_rnnbook.sysid.search.candidates import GENERAL, ONE_STEP, STRUCTURED_FITS, Candidate
from keras_rnnbook.sysid.search.experiment import Experiment
from keras_rnnbook.sysid.search.proposals import propose_candidates
from keras_rnnbook.sysid.search.trials import (
    Trial,
    TrialData,
    choose_best,
    choose_finalists,
    consensus,
    rank_linear,
    usable_refits,
)
from keras_rnnbook.sysid.search.validation import (
    HeldOutForecasts,
    calibrate_errors,
    forecast_held_out,
    forecast_score,
)

_ITERATIONS = 100  # in a stage
_UNFINISHED_ITERATIONS = 1000  # for the refit of a trial that time has cut short
_MIN_REFIT_ITERATIONS = 10
_LINEAR_DECAY = 1e-6
_INITIAL_DECAYS = (0.1, 1.0, 0.01)  # for successive starts, as a high one can silence a network
_MAX_CANDIDATE_WEIGHTS = 800  # Only the first linear model may have more.
_MIN_USABLE_SHARE = 1 / 8  # of the time steps, that a candidate's lags must leave for training

# One trial gets this share of the time. A long record leaves time for few trials, and those must
# get past their first stages.
_TRIAL_SHARE = 0.08
_LONG_RECORD_TRIAL_SHARE = 0.12
_MIN_TRIAL_SECONDS = 6.0  # of which compiling takes a good part
_MAX_REFITS_SHARE = 0.4  # of the time, for all refits together
_REFIT_COST = 0.4  # relative to the first fit
_REFIT_MARGIN = 0.9  # of a refit's time, which leaves some for scoring it
# The exploration ends after so many candidates in succession fail to lower the score this far.
_PATIENCE = 24
_IMPROVEMENT = 0.98

_MAX_UNSEEN_ERROR = 10  # times a linear model's. A model that strays further counts as diverging.
_RIVAL_MARGIN = 1.3  # times the best held-out error, within which a linear model is a rival
_FORECAST_TOLERANCE = 0.99  # A rival must forecast at least this much better to displace a model.
_MIN_REFITS_FOR_CONSENSUS = 3
_USELESS_ERROR = 0.9  # The outputs' mean has an error of 1.

_LINE = "{:>3} {:>5}  {:<10} {:>5} {:>5}  {:<9} {:>9} {:>9}  {}"
_HEADINGS = ("Try", "Time", "Model", "Order", "Units", "Data", "Fitted", "Held out", "Dead time")


class ModelSearch:
    """One call of `select`, which is `explore`, then `refit_finalists`, then `make_model`."""

    def __init__(
        self, u: Records | None, y: Records, error_codes: ErrorCodes, seconds: float, verbose: bool
    ) -> None:
        self._start_time = monotonic()
        self._seconds = seconds
        self._verbose = verbose
        self.experiment = Experiment(u, y, error_codes)
        self.trials: list[Trial] = []
        self._drafts: dict[Candidate, ModelDraft] = {}
        self._forecasts: dict[Trial, HeldOutForecasts] = {}
        self._scoring_seconds = 0.0  # that the latest trial took

    def explore(self) -> None:
        """Fit candidates to the training parts, until the time is up or the scores stop falling."""
        self._print(_LINE.format(*_HEADINGS))
        best_score = math.inf
        without_gain = 0
        for candidate in propose_candidates(self.experiment, self.trials):
            if self.trials:
                if self._seconds_left() < self._seconds_for_refits() or without_gain > _PATIENCE:
                    return
            elif not candidate.is_linear:
                raise ValueError(
                    f"Expected a linear model of at most {MAX_WEIGHTS} weights to suit the "
                    "records. It needs more. Select a model for a few outputs at a time."
                )
            without_gain += 1
            if self._is_feasible(candidate):
                score = self._fit_candidate(candidate).score
                if score < _IMPROVEMENT * best_score:
                    best_score = score
                    without_gain = 0

    def refit_finalists(self) -> None:
        """Fit the best few to all the records, and then the best of those to their consensus."""
        experiment = self.experiment
        finalists = self._filter_by_forecasts(choose_finalists(self.trials))
        planned_fits = len(finalists)
        if len(finalists) >= _MIN_REFITS_FOR_CONSENSUS:
            planned_fits += 1
        for done, trial in enumerate(finalists):
            seconds = self._seconds_left() / (planned_fits - done)
            if seconds > 0 or not usable_refits(self.trials):
                self._refit(trial, experiment.parts, seconds, "all")

        # Their median errs less on new inputs than most of them do, and one model can learn it.
        refits = usable_refits(self.trials)
        has_enough = len(refits) >= _MIN_REFITS_FOR_CONSENSUS
        if has_enough and self._seconds_left() > 0 and experiment.input_count:
            unseen_inputs = [segment.u for segment in experiment.unseen.segments]
            synthetic_parts = list(zip(unseen_inputs, consensus(refits), strict=True))
            best = choose_best(self.trials, experiment.unseen)
            self._refit(best, experiment.parts + synthetic_parts, self._seconds_left(), "consensus")

    def refit_briefly(self) -> None:
        """Fit the best trial to all the records for a few iterations, unless one has been."""
        if not usable_refits(self.trials):
            self._seconds = 0
            self.refit_finalists()

    def make_model(self) -> FittedModel:
        """Return the best model, with its residual model, its intervals and the table of trials."""
        experiment = self.experiment
        chosen = choose_best(self.trials, experiment.unseen)
        self._print(f"Chosen: try {self.trials.index(chosen) + 1}")
        if chosen.fitted_error > _USELESS_ERROR and experiment.input_count:
            _checks.warn(
                "No model runs much better than the outputs' mean. Do the inputs drive them?"
            )
        if all(trial.candidate.is_linear for trial in self.trials):
            _checks.warn("Only linear models were tried. For a nonlinear plant, raise `seconds`.")

        held_out = self._held_out_forecasts(chosen)
        # The intervals must come from all the real records, and from no synthetic one.
        fit, _ = self._resume_on(chosen, experiment.parts)
        result = fit.result(held_out.samples)
        errors = calibrate_errors(result.forecast_errors, held_out.errors)
        result = result._replace(forecast_errors=errors)
        table = [
            trial.to_row(experiment.input_count) | {"chosen": trial is chosen}
            for trial in self.trials
        ]
        return self._drafts[chosen.candidate].finish(result, table)

    def _get_estimator(self, candidate: Candidate) -> Estimator:
        """Return the candidate's estimator. All its trials share it, so it is compiled once."""
        if candidate not in self._drafts:
            draft = make_draft(candidate.make_model(self.experiment.dtype), self.experiment.columns)
            draft.estimator.network.adapt_scaling(self.experiment.training_parts)
            self._drafts[candidate] = draft
        estimator = self._drafts[candidate].estimator
        if candidate.is_structured:
            return estimator._replace(fit_class=STRUCTURED_FITS[candidate.form])
        return estimator

    def _is_feasible(self, candidate: Candidate) -> bool:
        """Return whether a candidate is small enough for the records and for the time."""
        estimator = self._get_estimator(candidate)
        network = estimator.network
        parts = estimator.scaled_parts(self.experiment.training_parts)
        usable_steps = sum(len(y) - network.lags for _, y in parts)
        max_weights = _MAX_CANDIDATE_WEIGHTS if self.trials else MAX_WEIGHTS
        return (
            network.cell.count_params() <= max_weights
            and network.lags <= self.experiment.history_steps
            and usable_steps > _MIN_USABLE_SHARE * self.experiment.steps
        )

    def _new_fit(self, candidate: Candidate, parts: list[Pair]) -> Fit:
        horizon = 1 if candidate.form == ONE_STEP else self.experiment.horizon
        return self._get_estimator(candidate).new_fit(parts, horizon)

    def _fit_candidate(self, candidate: Candidate) -> Trial:
        """Fit a candidate to the training parts from a fresh start, and add the trial."""
        fit = self._new_fit(candidate, self.experiment.training_parts)
        earlier_starts = sum(trial.candidate == candidate for trial in self.trials)
        fit.initial_decay = _INITIAL_DECAYS[earlier_starts % len(_INITIAL_DECAYS)]
        decay: WeightDecay = _LINEAR_DECAY if candidate.is_linear else "evidence"
        share = _TRIAL_SHARE if self.experiment.is_short else _LONG_RECORD_TRIAL_SHARE
        seconds = max(share * self._seconds, min(_MIN_TRIAL_SECONDS, self._seconds_left()))
        return self._run_trial(candidate, fit, fit.start(_ITERATIONS, decay), seconds, "training")

    def _refit(self, parent: Trial, parts: list[Pair], seconds: float, data: TrialData) -> None:
        """Go on from a trial's weights on other records, and add the new trial."""
        fit, iterations = self._resume_on(parent, parts)
        trial = self._run_trial(parent.candidate, fit, iterations, _REFIT_MARGIN * seconds, data)
        trial.parent = parent

    def _resume_on(self, trial: Trial, parts: list[Pair]) -> tuple[Fit, Iterations]:
        """Return a fit to other records that holds a trial's weights, and its iterations."""
        trial.fit.install()
        fit = self._new_fit(trial.candidate, parts)
        return fit, fit.resume(trial.fit, _ITERATIONS if trial.finished else _UNFINISHED_ITERATIONS)

    def _run_trial(
        self,
        candidate: Candidate,
        fit: Fit,
        iterations: Iterations,
        seconds: float,
        data: TrialData,
    ) -> Trial:
        """Iterate for up to `seconds`, score the best weights, and add the trial."""
        start_time = monotonic()
        # One refit gets far enough however slow the machine, or the held-out parts are wasted.
        is_first_refit = data == "all" and not usable_refits(self.trials)
        min_iterations = _MIN_REFIT_ITERATIONS if is_first_refit else 1
        finished = True
        with suppress(FloatingPointError), closing(iterations):
            for _ in iterations:
                is_late = monotonic() - start_time > seconds
                if is_late and len(fit.history["loss"]) >= min_iterations:
                    finished = False
                    break

        scoring_start_time = monotonic()
        experiment = self.experiment
        network = fit.network
        fit.install()
        fitted_parts = experiment.training_parts if data == "training" else experiment.parts
        held_out_error = experiment.held_out.score(network)
        fitted_error = experiment.fitted_runs(fitted_parts).score(network)
        error_across_gaps = experiment.across_gaps.score(network) if experiment.across_gaps else 0.0
        unseen_outputs = experiment.unseen.simulate(network)
        is_bounded = experiment.unseen.error(unseen_outputs) < self._max_unseen_error(fit)
        end_time = monotonic()
        self._scoring_seconds = end_time - scoring_start_time

        trial = Trial(
            candidate=candidate,
            fit=fit,
            data=data,
            held_out_error=held_out_error,
            fitted_error=fitted_error,
            error_across_gaps=error_across_gaps,
            unseen_outputs=unseen_outputs,
            is_bounded=is_bounded,
            seconds=end_time - start_time,
            finished=finished,
        )
        self.trials.append(trial)
        self._print_trial(trial, end_time - self._start_time)
        return trial

    def _max_unseen_error(self, fit: Fit) -> float:
        """Return how far a model may stray on the unseen inputs before it counts as diverging."""
        if fit.has_integrator:  # It rightly goes far on inputs that no controller would apply.
            return math.inf
        linear_trials = [trial for trial in self.trials if trial.candidate.is_linear]
        errors = [self.experiment.unseen.error(trial.unseen_outputs) for trial in linear_trials]
        return _MAX_UNSEEN_ERROR * max(min(errors, default=math.inf), 1)

    def _held_out_forecasts(self, trial: Trial) -> HeldOutForecasts:
        """Return a trial's forecasts of the held-out parts, from before it was fitted to them."""
        root = trial.root
        if root not in self._forecasts:
            estimator = self._get_estimator(root.candidate)
            self._forecasts[root] = forecast_held_out(root.fit, estimator, self.experiment.held_out)
        return self._forecasts[root]

    def _filter_by_forecasts(self, finalists: list[Trial]) -> list[Trial]:
        """Let a linear model that runs nearly as well displace the finalists that forecast worse.

        Where disturbances swamp the free runs, those cannot tell models apart, but forecasts can.
        """
        max_error = _RIVAL_MARGIN * finalists[0].held_out_error
        close = [trial for trial in rank_linear(self.trials) if trial.held_out_error < max_error]
        if not close:
            return finalists
        # The smallest are tried too, since spare poles spoil a forecast but not a free run.
        by_size = sorted(close, key=lambda trial: trial.candidate.order)
        rivals = _first_of_each_form(close) + _first_of_each_form(by_size)

        def score(trial: Trial) -> float:
            return forecast_score(self._held_out_forecasts(trial).errors)

        rival = min(rivals, key=score)
        kept = [trial for trial in finalists if _FORECAST_TOLERANCE * score(trial) <= score(rival)]
        return kept or [rival]

    def _seconds_for_refits(self) -> float:
        """Return the time to reserve for the finalists, and for the fit to their consensus."""
        finalists = choose_finalists(self.trials)
        best = finalists[0]
        limit = _MAX_REFITS_SHARE * self._seconds
        if len(finalists) == 1 and not best.finished:
            return limit
        refit_seconds = _REFIT_COST * sum(trial.seconds for trial in finalists)
        return min(refit_seconds + 2 * best.seconds, limit)

    def _seconds_left(self) -> float:
        """Return the time left for fitting, less that to score a fit and to make the model."""
        return self._seconds - (monotonic() - self._start_time) - 2 * self._scoring_seconds

    def _print_trial(self, trial: Trial, elapsed: float) -> None:
        row = trial.to_row(self.experiment.input_count)
        line = _LINE.format(
            len(self.trials),
            f"{elapsed:.0f} s",
            row["model"],
            row["order"],
            row["hidden_units"],
            row["data"],
            f"{trial.fitted_error:.3g}",
            f"{trial.held_out_error:.3g}",
            row["dead_time"],
        )
        self._print(line if row["form"] == GENERAL else f"{line}  {row['form']}")

    def _print(self, line: str) -> None:
        if self._verbose:
            print(line, flush=True)


def _first_of_each_form(trials: list[Trial]) -> list[Trial]:
    """Return the first trial with each combination of a model class and a form."""
    firsts = {}
    for trial in reversed(trials):
        firsts[trial.candidate.model_class, trial.candidate.form] = trial
    return list(firsts.values())
