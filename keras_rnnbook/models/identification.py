"""The recipe behind `NARX.identify`: least squares on free runs of growing length.

One-step fits are easy but drift in free run, and long runs are hard to fit from a poor start. So
each stage starts from the one before. The first has runs of one step, which is the open loop.
"""

import math
import warnings
from collections.abc import Sequence
from itertools import islice

import keras
import numpy as np

from keras_rnnbook.models.network import Network
from keras_rnnbook.models.records import Pair
from keras_rnnbook.training.least_squares import Data
from keras_rnnbook.training.marquardt import Iterate, checked_problem, descend, sum_of_squares

LONGEST_HORIZON = 1024
_HORIZONS = (1, 16, 64, 256)
# Stages before the last only supply a start, for which a sample of the record is enough.
_EARLY_SAMPLES = 16_384
# A stage ends when this many iterations have changed the loss by less than this share.
_PATIENCE, _PROGRESS = 5, 2e-3
_FORECAST_STARTS = 1024


class Identification:
    def __init__(self, network: Network, parts: Sequence[Pair], horizon: int) -> None:
        self.network, self.parts = network, parts
        self.history: dict[str, list[float]] = {"horizon": [], "loss": [], "weight_decay": []}
        sizes = [len(y) - network.lags for _, y in parts]
        self.samples, self.longest = sum(sizes), max(sizes)
        # Rows are padded to one length, which one long part must not dictate to many short ones.
        horizon = min(horizon, self.longest, 4 * self.samples // len(parts))
        self.horizons = [*(h for h in _HORIZONS if h < horizon), horizon]
        _initialize(network, parts)
        self.problem = checked_problem(network.core)
        self.goal = self._data(horizon, self.samples)
        self.best = self.latest = Iterate(self.problem.weights(), math.inf, 0.0, 0.0)
        self.best_loss = math.inf

    def run(self, iterations: int, weight_decay: float | str, verbose: bool) -> None:
        for horizon in self.horizons:
            if verbose:
                what = "open loop" if horizon == 1 else f"closed loop, runs of {horizon} steps"
                stage = f"{self.horizons.index(horizon) + 1}/{len(self.horizons)}"
                print(f"Stage {stage}: {what}")
            try:
                self._stage(horizon, iterations, weight_decay, verbose)
            except FloatingPointError:
                message = f"Runs of {horizon} steps diverged. The best weights so far are kept."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                return
            self._consider_latest()

    def finish(self) -> np.ndarray:
        """Assigns the best weights, and returns their RMS error `(steps ahead, outputs)`."""
        self._consider_latest()
        self.problem.assign(self.best.weights)
        steps = min(max(self.longest // 2, 1), LONGEST_HORIZON, 4 * self.samples // len(self.parts))
        stride = math.ceil(self.samples / _FORECAST_STARTS)
        state, u, y = self.network.segments(self.parts, steps, stride)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.nan_to_num((self.network.run(state, u) - y) ** 2, nan=np.inf)
            errors = np.sqrt(np.mean(squares, axis=0, where=~np.isnan(y)))
        # New data is predicted worse than the training data, by about Akaike's factor.
        return errors * (1 + self.best.freedom)

    def _stage(
        self, horizon: int, iterations: int, weight_decay: float | str, verbose: bool
    ) -> None:
        data = self.goal if horizon == self.horizons[-1] else self._data(horizon, _EARLY_SAMPLES)
        steps = descend(self.problem, data, self.latest.weights, weight_decay)
        bar = keras.utils.Progbar(iterations, verbose=int(verbose), stateful_metrics=["loss"])
        losses = []
        for iterate in islice(steps, iterations):
            self.latest = iterate
            losses.append(iterate.loss)
            entries = horizon, iterate.loss, iterate.weight_decay
            for values, value in zip(self.history.values(), entries, strict=True):
                values.append(value)
            bar.update(len(losses), [("loss", iterate.loss)], finalize=False)
            recent = losses[-_PATIENCE - 1 :]
            if len(losses) > _PATIENCE and np.ptp(recent) < _PROGRESS * iterate.loss:
                break
        bar.update(len(losses), finalize=True)

    def _consider_latest(self) -> None:
        if self.latest is self.best:
            return
        loss = sum_of_squares(self.problem.residuals(self.latest.weights, self.goal))
        # Until some weights run without overflow, the later are the better.
        if loss < self.best_loss or self.best_loss == math.inf:
            self.best, self.best_loss = self.latest, loss if loss < math.inf else math.inf

    def _data(self, horizon: int, samples: int) -> Data:
        stride = horizon * math.ceil(self.samples / samples)
        state, u, y = self.network.segments(self.parts, horizon, stride)
        return self.problem.read(u, y, state)


def _initialize(network: Network, parts: Sequence[Pair]) -> None:
    """A start that is stable in closed loop, and gives constant columns no weight."""
    varying = [np.concatenate(signal).any(axis=0) for signal in zip(*parts, strict=True)]
    live = np.array([varying[signal][channel] for signal, _, channel in network.taps()])
    for variable in network.layer.weights:
        value = np.zeros(variable.shape)
        if variable.name.startswith("hidden") and variable.name.endswith("kernel"):
            rows = live if variable.name == "hidden_0_kernel" else np.ones(len(value), bool)
            value[rows] = keras.initializers.GlorotUniform()((int(rows.sum()), value.shape[1]))
        variable.assign(value)
