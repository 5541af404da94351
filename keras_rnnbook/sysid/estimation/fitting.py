"""What the recipes behind `identify` share: stages of least squares, and what a fit leaves."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.estimation.tracking import BLOCK, LONGEST_RUN, Information
from keras_rnnbook.sysid.least_squares import loop
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.marquardt import FIRST_DECAY, Iterate, Problem, descend, sum_of_squares
from keras_rnnbook.sysid.prediction import residual
from keras_rnnbook.sysid.prediction.network import Network
from keras_rnnbook.sysid.prediction.residual import Residual, Samples
from keras_rnnbook.sysid.preparation.records import Pair

Steps = Generator[None, None, None]  # a fit, which pauses after each iteration
LONGEST_HORIZON = 1024
SERIES_HORIZON = 8  # Without inputs a long run only decays to the mean.
# Stages before the last only supply a start, for which a sample of the record is enough.
EARLY_SAMPLES, EARLY_STEPS = 16_384, 20
# A stage ends when this many iterations have changed the loss by less than this share.
_PATIENCE, _PROGRESS = 5, 2e-3
_FORECAST_STARTS = 1024
_HISTORY = ("stage", "horizon", "loss", "weight_decay")


class Outcome(NamedTuple):
    errors: np.ndarray  # of forecasts, `(steps ahead, outputs)`, as scaled RMS
    information: Information
    residual: Residual


class Fit:
    """A subclass sets `goal`, the longest runs on all the data, and `best`, which `steps` improves.

    `steps` may be closed after any iteration.
    """

    goal: Runs
    best: Iterate
    first_decay = FIRST_DECAY  # from which the evidence starts
    integrates = False  # whether the model holds an exact integrator

    def __init__(
        self, network: Network, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        self.network, self.parts, self.verbose = network, parts, verbose
        self.history: dict[str, list[float]] = {key: [] for key in _HISTORY}
        sizes = [len(y) - network.lags for _, y in parts]
        self.samples = sum(sizes)
        # Rows are padded to one length, which one long part must not dictate to many short ones.
        self.longest = min(max(sizes), 4 * self.samples // len(parts))
        self.horizon = min(horizon, self.longest)
        self.varying = [varies(np.concatenate(x)) for x in zip(*parts, strict=True)]
        self.problem = network.problem

    def steps(self, iterations: int, weight_decay: float | str) -> Steps:
        raise NotImplementedError

    def resume(self, other: "Fit", iterations: int) -> Steps:
        """Like `steps`, from the best weights of a fit on other records. Those are installed.

        They are this fit's best at once, before any step.
        """
        raise NotImplementedError

    def run(self, iterations: int, weight_decay: float | str) -> None:
        try:
            with closing(self.steps(iterations, weight_decay)) as steps:
                deque(steps, maxlen=0)
        except FloatingPointError:
            message = "The free run diverged in training. The best weights so far are kept."
            _checks.warn(message, RuntimeWarning)

    def install(self) -> None:
        """Makes the network ready to run with the best weights so far."""
        loop.assign(self.network.cell, self.best.weights)

    def outcome(self, held_out: Samples | None = None) -> Outcome:
        """Of the installed weights."""
        steps = min(max(self.longest // 2, 1), LONGEST_HORIZON)
        correction = residual.fit(self.network, self.parts, held_out)
        errors = measured_errors(self.network, correction, self.parts, steps)
        plain = measured_errors(
            self.network, None, self.parts, min(steps, self.horizon, LONGEST_RUN)
        )
        found = self.problem.equations(self.best.weights, self.goal)
        # New data is predicted worse than the training data, by about Akaike's factor.
        growth = 1 + self.best.freedom
        loss = float(np.mean(plain[-BLOCK:] ** 2)) * growth**2
        known = Information(
            found.curvature, found.samples, loss, self.best.weight_decay, self.horizon
        )
        return Outcome(errors * growth, known, correction)

    def _stage(
        self, problem: Problem, runs: Runs, start: Iterate, iterations: int, decay: float | str
    ) -> Iterator[Iterate]:
        """Iterates until progress stalls, keeping the history and a progress bar."""
        steps = until_stalled(self._descend(problem, runs, start, decay))
        return self._shown(steps, runs.u.shape[1], iterations)

    @staticmethod
    def _descend(
        problem: Problem, runs: Runs, start: Iterate, decay: float | str
    ) -> Iterator[Iterate]:
        tuned = decay == "evidence"
        first = start.weight_decay if tuned else float(decay)
        return descend(problem, runs, start.weights, first, tuned)

    def _shown(self, steps: Iterator[Iterate], horizon: int, iterations: int) -> Iterator[Iterate]:
        stage, count = max(self.history["stage"], default=0) + 1, 0
        if self.verbose:
            what = "open loop" if horizon == 1 else f"closed loop, runs of {horizon} steps"
            print(f"Stage {stage}: {what}")
        bar = keras.utils.Progbar(iterations, verbose=int(self.verbose), stateful_metrics=["loss"])
        for count, iterate in enumerate(islice(steps, iterations), 1):
            entries = stage, horizon, iterate.loss, iterate.weight_decay
            for key, value in zip(_HISTORY, entries, strict=True):
                self.history[key].append(value)
            yield iterate
            bar.update(count, [("loss", iterate.loss)], finalize=False)
        bar.update(count, finalize=True)

    def _scored(self, runs: Runs) -> Runs:
        if self.varying[1].any():
            runs.y[..., ~self.varying[1]] = np.nan  # Its perfect fit would pass for low noise.
        return runs

    def _loss(self, weights: np.ndarray, runs: Runs) -> float:
        loss = sum_of_squares(self.problem.residuals(weights, runs))
        return math.inf if math.isnan(loss) else loss


def measured_errors(
    network: Network, correction: Residual | None, parts: Sequence[Pair], steps: int
) -> np.ndarray:
    """The RMS errors of forecasts, `(steps, outputs)`, interpolated where none was measured."""
    errors = residual.forecast_errors(network, correction, parts, steps, _FORECAST_STARTS)
    return np.nan_to_num(interpolated(errors), posinf=np.inf)


def until_stalled(steps: Iterator[Iterate]) -> Iterator[Iterate]:
    losses = []
    for iterate in steps:
        losses.append(iterate.loss)
        yield iterate
        if len(losses) > _PATIENCE and np.ptp(losses[-_PATIENCE - 1 :]) < _PROGRESS * iterate.loss:
            return


def interpolated(x: np.ndarray) -> np.ndarray:
    """With straight lines through the NaN of each column that has any value."""
    x, rows = x.copy(), np.arange(len(x))
    for column in x.T:
        if not (gaps := np.isnan(column)).all():
            column[gaps] = np.interp(rows[gaps], rows[~gaps], column[~gaps])
    return x
