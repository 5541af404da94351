"""The procedure behind `NARX.identify`: least squares on free runs of growing length.

One-step fits are easy but drift in free run, and long runs are hard to fit from a poor start. So
each stage starts from the one before. The first has runs of one step, which is the open loop.
The last repeats the longest runs on all the data, and tunes the weight decay.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import keras
import numpy as np

from keras_rnnbook.sysid.estimation.fitting import EARLY_ITERATIONS, EARLY_SAMPLES, Fit, Iterations
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.least_squares.solver import INITIAL_DECAY, Iterate, WeightDecay
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.preparation.signals import Pair

_EARLY_HORIZONS = (1, 16, 64, 256)


class NARXFit(Fit):
    """A fit of a NARX network."""

    def __init__(
        self, network: PlantNetwork, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        super().__init__(network, parts, horizon, verbose)
        self.full_runs = self._make_runs(self.horizon, self.samples)
        self._latest = self._random_start()
        self.best = self._latest
        self._error_to_beat = math.inf  # on the full runs

    def start(self, iterations: int, weight_decay: WeightDecay) -> Iterations:
        uses_evidence = weight_decay == "evidence"
        # One-step errors are so small that their evidence allows weights that ruin a free run.
        early_decay = self.initial_decay if uses_evidence else weight_decay
        yield from self._fit_growing_runs(iterations, early_decay)
        yield from self._fit_full_runs(iterations, weight_decay)
        # On a short record that early decay can silence hidden units for good.
        decay_was_too_high = self.best.weight_decay < self.initial_decay / 2
        if uses_evidence and decay_was_too_high and self.samples < EARLY_SAMPLES:
            with suppress(FloatingPointError):
                yield from self._restart(iterations)

    def resume(self, other: Fit, iterations: int) -> Iterations:
        self.best = other.best
        self._latest = other.best
        return self._fit_full_runs(iterations, "evidence")

    def install(self) -> None:
        self._keep_latest_if_best()  # An interrupted stage has not been judged yet.
        super().install()

    def _restart(self, iterations: int) -> Iterations:
        """Start once more with the tuned decay, and change over if that halves the error."""
        first_best = self.best
        self._latest = self._random_start()
        self._error_to_beat = self._squared_error(first_best.weights, self.full_runs) / 2
        yield from self._fit_growing_runs(iterations, first_best.weight_decay)
        if self.best is not first_best:
            yield from self._fit_full_runs(iterations, "evidence")

    def _fit_growing_runs(self, iterations: int, decay: WeightDecay) -> Iterations:
        """Run the early stages, each on a sample of the records."""
        shorter_horizons = [horizon for horizon in _EARLY_HORIZONS if horizon < self.horizon]
        iterations = min(iterations, EARLY_ITERATIONS)
        for horizon in [*shorter_horizons, self.horizon]:
            runs = self._make_runs(horizon, EARLY_SAMPLES)
            for iterate in self._run_stage(self.problem, runs, self._latest, iterations, decay):
                self._latest = iterate
                yield
            self._keep_latest_if_best()

    def _fit_full_runs(self, iterations: int, decay: WeightDecay) -> Iterations:
        """Run the last stage. It minimises the true objective, so each iterate is the best yet."""
        for iterate in self._run_stage(self.problem, self.full_runs, self.best, iterations, decay):
            self.best = iterate
            self._latest = iterate
            yield

    def _keep_latest_if_best(self) -> None:
        error = self._squared_error(self._latest.weights, self.full_runs)
        # Until some weights run without overflow, the later ones count as better.
        if error <= self._error_to_beat:
            self.best = self._latest
            self._error_to_beat = error

    def _make_runs(self, horizon: int, max_samples: int) -> Runs:
        """Return runs of `horizon` steps that are spread evenly over the parts."""
        stride = horizon * math.ceil(self.samples / max_samples)
        runs = self.network.make_runs(self.parts, horizon, stride)
        self._ignore_constant_outputs(runs)
        return runs

    def _random_start(self) -> Iterate:
        """Return random weights with no linear term, and with none that touch a constant column."""
        cell = self.network.cell
        varies = self.input_varies, self.output_varies
        taps_in_use = [varies[signal][channel] for signal, _, channel in self.network.all_taps()]
        hidden_in_use = [np.ones(units, bool) for units in cell.hidden_units]
        units_in_use = [np.array(taps_in_use), *hidden_in_use, self.output_varies]

        values = {variable.name: np.zeros(variable.shape) for variable in cell.weights}
        if cell.hidden_units:  # Otherwise the only kernel is the linear term.
            kernels = [value for name, value in values.items() if name.endswith("kernel")]
            for kernel, (rows, columns) in zip(kernels, pairwise(units_in_use), strict=True):
                if rows.any() and columns.any():
                    shape = int(rows.sum()), int(columns.sum())
                    kernel[np.ix_(rows, columns)] = keras.initializers.GlorotUniform()(shape)
        weights = np.concatenate([value.ravel() for value in values.values()])
        return Iterate(weights, loss=math.inf, weight_decay=INITIAL_DECAY, complexity=0)
