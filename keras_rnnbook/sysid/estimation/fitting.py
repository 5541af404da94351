"""What the procedures behind `identify` share: stages of least squares, and the result of a fit."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeAlias

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.estimation.residual_fit import (
    ErrorSamples,
    fit_residual_model,
    measure_forecast_errors,
)
from keras_rnnbook.sysid.estimation.tracking import BLOCK_STEPS, MAX_RUN_STEPS, Information
from keras_rnnbook.sysid.least_squares.loop import set_flat_weights
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.least_squares.solver import (
    INITIAL_DECAY,
    Iterate,
    Problem,
    WeightDecay,
    minimize,
    sum_of_squares,
)
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.prediction.residual import ResidualModel
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.signals import Pair, concatenate_parts

# A fit in progress. It pauses after each iteration, and may be closed at any of those points.
Iterations: TypeAlias = Generator[None, None, None]

MAX_HORIZON = 1024  # the default length of a run, and how far ahead errors are measured
SERIES_HORIZON = 8  # Without inputs a long run only decays to the mean.
# Stages before the last only supply a starting point, for which a sample of the record is enough.
EARLY_SAMPLES = 16_384
EARLY_ITERATIONS = 20
# A stage ends when so many iterations have changed the loss by less than this share.
_STALL_ITERATIONS = 5
_STALL_CHANGE = 2e-3
# Runs are padded to one length, so none is longer than so many times the mean part.
_MAX_RUN_IN_MEAN_PARTS = 4


class FitResult(NamedTuple):
    """What a model keeps of a fit, besides the weights."""

    forecast_errors: np.ndarray  # RMS in scaled units, (steps ahead, outputs)
    information: Information
    residual_model: ResidualModel


class Fit:
    """One fit of a network to some scaled parts. A subclass defines the stages.

    The fit keeps its weights to itself until `install` is called, so several can share a network.

    Attributes:
        full_runs: The longest runs on all the parts, whose error the fit is to minimise.
        best: The best weights so far. A subclass sets both of these.
        samples: The number of time steps that can be predicted.
        max_run_length: The length of the longest run that the parts allow.
        history: What `identify` returns.
    """

    full_runs: Runs
    best: Iterate
    initial_decay = INITIAL_DECAY  # from which the evidence starts
    has_integrator = False  # whether the model's structure holds an exact one

    def __init__(
        self, network: PlantNetwork, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        self.network = network
        self.problem = network.problem
        self.parts = parts
        self.verbose = verbose
        self.history: dict[str, list[float]] = {
            key: [] for key in ("stage", "horizon", "loss", "weight_decay")
        }
        lengths = [len(y) - network.lags for _, y in parts]
        self.samples = sum(lengths)
        self.max_run_length = min(max(lengths), _MAX_RUN_IN_MEAN_PARTS * self.samples // len(parts))
        self.horizon = min(horizon, self.max_run_length)
        u, y = concatenate_parts(parts)
        self.input_varies = varies(u)
        self.output_varies = varies(y)

    def start(self, iterations: int, weight_decay: WeightDecay) -> Iterations:
        """Fit from scratch, with at most `iterations` in a stage."""
        raise NotImplementedError

    def resume(self, other: "Fit", iterations: int) -> Iterations:
        """Go on from the best weights of a fit to other records, which must be installed.

        Those weights become this fit's best at once, before the first iteration.
        """
        raise NotImplementedError

    def run(self, iterations: int, weight_decay: WeightDecay) -> None:
        """Fit from scratch to the end. If the runs diverge, warn and stop."""
        try:
            with closing(self.start(iterations, weight_decay)) as progress:
                for _ in progress:
                    pass
        except FloatingPointError:
            message = "The free run diverged in training. The best weights so far are kept."
            _checks.warn(message, RuntimeWarning)

    def install(self) -> None:
        """Make the network ready to run with the best weights so far."""
        set_flat_weights(self.network.cell, self.best.weights)

    def result(self, held_out: ErrorSamples | None = None) -> FitResult:
        """Fit the residual model and measure the errors. The weights must be installed."""
        steps = min(max(self.max_run_length // 2, 1), MAX_HORIZON)
        residual_model = fit_residual_model(self.network, self.parts, held_out)
        errors = measure_forecast_errors(self.network, residual_model, self.parts, steps)
        # New data is predicted worse than the training data, by about Akaike's factor.
        inflation = 1 + self.best.complexity

        # `adapt` scores the last block of an uncorrected run, and needs to know its usual error.
        tracked_steps = min(steps, self.horizon, MAX_RUN_STEPS)
        run_errors = measure_forecast_errors(self.network, None, self.parts, tracked_steps)
        equations = self.problem.normal_equations(self.best.weights, self.full_runs)
        information = Information(
            curvature=equations.curvature,
            samples=equations.samples,
            loss=float(np.mean(run_errors[-BLOCK_STEPS:] ** 2)) * inflation**2,
            weight_decay=self.best.weight_decay,
            horizon=self.horizon,
        )
        return FitResult(errors * inflation, information, residual_model)

    def _run_stage(
        self, problem: Problem, runs: Runs, start: Iterate, iterations: int, decay: WeightDecay
    ) -> Iterator[Iterate]:
        """Iterate from `start` until progress stalls, and log each iterate."""
        iterates = minimize(problem, runs, start.weights, decay, start.weight_decay)
        return self._log_stage(until_stalled(iterates), runs.u.shape[1], iterations)

    def _log_stage(
        self, iterates: Iterator[Iterate], horizon: int, iterations: int
    ) -> Iterator[Iterate]:
        """Pass on up to `iterations` iterates, adding each to the history and a progress bar."""
        stage = max(self.history["stage"], default=0) + 1
        if self.verbose:
            description = "open loop" if horizon == 1 else f"closed loop, runs of {horizon} steps"
            print(f"Stage {stage}: {description}")
        bar = keras.utils.Progbar(iterations, verbose=int(self.verbose), stateful_metrics=["loss"])
        count = 0
        for count, iterate in enumerate(islice(iterates, iterations), 1):
            self.history["stage"].append(stage)
            self.history["horizon"].append(horizon)
            self.history["loss"].append(iterate.loss)
            self.history["weight_decay"].append(iterate.weight_decay)
            yield iterate
            bar.update(count, [("loss", iterate.loss)], finalize=False)
        bar.update(count, finalize=True)

    def _ignore_constant_outputs(self, runs: Runs) -> None:
        """Blank the targets of constant outputs, whose perfect fit would pass for low noise."""
        if self.output_varies.any():
            runs.y[..., ~self.output_varies] = np.nan

    def _squared_error(self, weights: np.ndarray, runs: Runs) -> float:
        """Return the sum of the squared errors, which is infinite if a run diverges."""
        total = sum_of_squares(self.problem.residuals(weights, runs))
        return math.inf if math.isnan(total) else total


class Estimator(NamedTuple):
    """A network and the procedure that fits it, to any number of records in turn."""

    network: PlantNetwork
    fit_class: type[Fit]

    def scaled_parts(self, recordings: Sequence[Pair]) -> list[Pair]:
        """Return the parts of records in the user's units that the network can use, scaled."""
        parts = records.split_at_gaps(recordings, allow_missing_outputs=self.network.has_filter)
        return [self.network.to_scaled(u, y) for u, y in parts if len(y) > self.network.lags]

    def new_fit(self, recordings: Sequence[Pair], horizon: int) -> Fit:
        """Return a silent fit to records in the user's units, which has not begun."""
        return self.fit_class(self.network, self.scaled_parts(recordings), horizon, verbose=False)


def until_stalled(iterates: Iterator[Iterate]) -> Iterator[Iterate]:
    """Pass the iterates on until the loss has stopped changing."""
    losses = []
    for iterate in iterates:
        losses.append(iterate.loss)
        yield iterate
        if len(losses) > _STALL_ITERATIONS:
            change = np.ptp(losses[-_STALL_ITERATIONS - 1 :])
            if change < _STALL_CHANGE * iterate.loss:
                return
