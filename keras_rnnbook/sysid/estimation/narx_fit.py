"""The recipe behind `NARX.identify`: least squares on free runs of growing length.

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

from keras_rnnbook.sysid.estimation.fitting import EARLY_SAMPLES, EARLY_STEPS, Fit, Steps
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.marquardt import FIRST_DECAY, Iterate
from keras_rnnbook.sysid.prediction.network import Network
from keras_rnnbook.sysid.preparation.records import Pair

_HORIZONS = (1, 16, 64, 256)


class NARXFit(Fit):
    def __init__(
        self, network: Network, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        super().__init__(network, parts, horizon, verbose)
        self.goal = self._runs(self.horizon, self.samples)
        self.best = self.latest = self._random_start()
        self.best_loss = math.inf

    def steps(self, iterations: int, weight_decay: float | str) -> Steps:
        tuned = weight_decay == "evidence"
        # One-step errors are so small that their evidence allows weights that ruin a free run.
        yield from self._lengthen(iterations, self.first_decay if tuned else weight_decay)
        yield from self._refine(iterations, weight_decay)
        # On a short record that first decay can silence hidden units for good. So start once
        # more with the tuned decay, and change over if that is clearly better.
        first, decay = self.best, self.best.weight_decay
        if tuned and decay < self.first_decay / 2 and self.samples < EARLY_SAMPLES:
            self.latest = self._random_start()
            self.best_loss = self._loss(first.weights, self.goal) / 2
            with suppress(FloatingPointError):
                yield from self._lengthen(iterations, decay)
                if self.best is not first:
                    yield from self._refine(iterations, weight_decay)

    def resume(self, other: Fit, iterations: int) -> Steps:
        self.best = self.latest = other.best
        return self._refine(iterations, "evidence")

    def install(self) -> None:
        self._consider_latest()  # An interrupted stage has not been judged yet.
        super().install()

    def _lengthen(self, iterations: int, decay: float | str) -> Steps:
        for horizon in [*(h for h in _HORIZONS if h < self.horizon), self.horizon]:
            runs, most = self._runs(horizon, EARLY_SAMPLES), min(iterations, EARLY_STEPS)
            for iterate in self._stage(self.problem, runs, self.latest, most, decay):
                self.latest = iterate
                yield
            self._consider_latest()

    def _refine(self, iterations: int, decay: float | str) -> Steps:
        # This stage lowers the goal itself, so each of its steps is the best so far.
        for iterate in self._stage(self.problem, self.goal, self.best, iterations, decay):
            self.best = self.latest = iterate
            yield

    def _consider_latest(self) -> None:
        loss = self._loss(self.latest.weights, self.goal)
        # Until some weights run without overflow, the later are the better.
        if loss <= self.best_loss:
            self.best, self.best_loss = self.latest, loss

    def _runs(self, horizon: int, samples: int) -> Runs:
        stride = horizon * math.ceil(self.samples / samples)
        return self._scored(self.network.segments(self.parts, horizon, stride))

    def _random_start(self) -> Iterate:
        """Weights with no linear feedback, and with none that touch a constant column."""
        cell, varying = self.network.cell, self.varying
        live = [np.array([varying[signal][channel] for signal, _, channel in self.network.taps()])]
        live += [np.ones(units, bool) for units in cell.hidden_units] + [varying[1]]
        values = {v.name: np.zeros(v.shape) for v in cell.weights}
        kernels = [value for name, value in values.items() if name.endswith("kernel")]
        for kernel, (rows, columns) in zip(kernels, pairwise(live), strict=True):
            if len(kernels) > 1 and rows.any() and columns.any():
                shape = int(rows.sum()), int(columns.sum())
                kernel[np.ix_(rows, columns)] = keras.initializers.GlorotUniform()(shape)
        weights = np.concatenate([x.ravel() for x in values.values()])
        return Iterate(weights, math.inf, FIRST_DECAY, 0)
