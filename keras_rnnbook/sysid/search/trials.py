"""The record of each fit that `select` has made, and the rules that rank and filter them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.sysid.estimation.fitting import Fit
from keras_rnnbook.sysid.search.candidates import Candidate
from keras_rnnbook.sysid.search.experiment import is_short
from keras_rnnbook.sysid.search.validation import ValidationSet

# What a fit has seen: the training parts, all the records, or those and the finalists' consensus.
TrialData: TypeAlias = Literal["training", "all", "consensus"]

_HELD_OUT_WEIGHT = 0.632  # as in Efron's (1983) bootstrap estimate
_MAX_OVERFIT = 3  # A fit so many times closer than on the held-out parts earns no more credit.
_MAX_FINALISTS = 6
_FINALIST_MARGIN = 1.5  # how many times worse than the best one a finalist may score
_DRIFT_MARGIN = 1.5  # A model drifts if its error across gaps is so many times another's.


@dataclass(eq=False)
class Trial:
    """One fit of a candidate. Its errors are those of free runs, relative to the outputs' scale."""

    candidate: Candidate
    fit: Fit
    data: TrialData
    held_out_error: float
    fitted_error: float  # on the records that it was fitted to
    error_across_gaps: float  # zero if the experiment has no such runs
    unseen_outputs: list[np.ndarray]  # its responses to inputs that were never applied
    is_bounded: bool  # whether those stay within reason
    seconds: float
    finished: bool  # False if its time ran out
    parent: "Trial | None" = None  # the trial whose weights it went on from

    @property
    def root(self) -> "Trial":
        """The trial on the training parts that this one descends from, which may be itself."""
        return self.parent.root if self.parent else self

    @property
    def score(self) -> float:
        """A mean of its root's errors, mostly of that on the held-out parts. Lower is better.

        A short validation set alone would favour a model that is too simple for the rest.
        """
        held_out_error = self.root.held_out_error
        fitted_error = max(self.root.fitted_error, held_out_error / _MAX_OVERFIT)
        return held_out_error**_HELD_OUT_WEIGHT * fitted_error ** (1 - _HELD_OUT_WEIGHT)

    def to_row(self, input_count: int) -> Config:
        """Return its row of the table `model.trials`."""
        return {
            "model": self.candidate.model_class.__name__,
            "order": self.candidate.order,
            "hidden_units": self.candidate.hidden_units,
            "data": self.data,
            "dead_time": list(self.candidate.dead_times)[:input_count],
            "form": self.candidate.form,
            "fitted_error": self.fitted_error,
            "held_out_error": self.held_out_error,
            "seconds": self.seconds,
            "finished": self.finished,
        }


def rank(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials on the training parts, the best first and those that diverge last."""
    on_training_parts = [trial for trial in trials if trial.data == "training"]
    return sorted(on_training_parts, key=lambda trial: (not trial.is_bounded, trial.score))


def rank_linear(trials: Sequence[Trial]) -> list[Trial]:
    """Return the linear models among the result of `rank`."""
    return [trial for trial in rank(trials) if trial.candidate.is_linear]


def admissible_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the best linear model and those no worse on the held-out parts, unless they drift."""
    baseline = min(_without_drift(rank_linear(trials)), key=lambda trial: trial.held_out_error)

    def is_good(trial: Trial) -> bool:
        return trial.is_bounded and trial.held_out_error <= baseline.held_out_error

    return _without_drift([trial for trial in trials if trial is baseline or is_good(trial)])


def choose_finalists(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that are worth fitting to all the records, the best first."""
    best, *others = rank(admissible_trials(trials))[:_MAX_FINALISTS]
    if not best.finished and not is_short(best.fit.samples):
        return [best]  # The time is better spent on finishing that one.
    return [best, *(trial for trial in others if trial.score <= _FINALIST_MARGIN * best.score)]


def usable_refits(trials: Sequence[Trial]) -> list[Trial]:
    """Return the fits to all the records, but for those that this has made diverge or drift."""
    refits = []
    for trial in trials:
        if trial.parent is None or not math.isfinite(trial.held_out_error):
            continue
        if trial.error_across_gaps <= _DRIFT_MARGIN * trial.parent.error_across_gaps:
            refits.append(trial)
    if not refits:
        return []
    admissible = admissible_trials(trials)
    return [trial for trial in refits if trial in admissible] or refits[:1]


def choose_best(trials: Sequence[Trial], unseen: ValidationSet) -> Trial:
    """Return the refit that is closest to the records and to the others' consensus on `unseen`.

    Without any refit, it is the best admissible trial.
    """
    refits = usable_refits(trials)
    if not refits:
        return rank(admissible_trials(trials))[0]
    # Models that score alike can differ elsewhere, where the odd one is likely wrong.
    median = consensus([trial for trial in refits if trial.data == "all"] or refits)

    def distance(trial: Trial) -> float:
        return math.hypot(trial.fitted_error, unseen.error(trial.unseen_outputs, median))

    return min(refits, key=distance)


def consensus(trials: Sequence[Trial]) -> list[np.ndarray]:
    """Return the median of the trials' responses to each of the unseen inputs."""
    outputs_by_segment = zip(*(trial.unseen_outputs for trial in trials), strict=True)
    return [np.median(outputs, axis=0) for outputs in outputs_by_segment]


def _without_drift(trials: list[Trial]) -> list[Trial]:
    least_error = min(trial.error_across_gaps for trial in trials if not trial.parent)
    return [trial for trial in trials if trial.error_across_gaps <= _DRIFT_MARGIN * least_error]
