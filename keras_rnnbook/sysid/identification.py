"""The recipe behind `NARX.identify`: least squares on free runs of growing length.

One-step fits are easy but drift in free run, and long runs are hard to fit from a poor start. So
each stage starts from the one before. The first has runs of one step, which is the open loop.
The last repeats the longest runs on all the data, and tunes the weight decay.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise

import keras
import numpy as np

from keras_rnnbook.sysid.least_squares import Observed
from keras_rnnbook.sysid.marquardt import FIRST_DECAY, Iterate, descend, sum_of_squares
from keras_rnnbook.sysid.network import Network
from keras_rnnbook.sysid.records import Pair

LONGEST_HORIZON = 1024
_HORIZONS = (1, 16, 64, 256)
# Stages before the last only supply a start, for which a sample of the record is enough.
_EARLY_SAMPLES, _EARLY_STEPS = 16_384, 20
# A stage ends when this many iterations have changed the loss by less than this share.
_PATIENCE, _PROGRESS = 5, 2e-3
_FORECAST_STARTS = 1024
_HISTORY = ("stage", "horizon", "loss", "weight_decay")


class Identification:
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
        self.varying = [np.ptp(np.concatenate(x), axis=0) > 0 for x in zip(*parts, strict=True)]
        self.problem = network.problem
        self.goal = self._data(self.horizon, self.samples)
        self.best = self.latest = self._random_start()
        self.best_loss = math.inf

    def run(self, iterations: int, weight_decay: float | str) -> None:
        tuned = weight_decay == "evidence"
        try:
            # One-step errors are so small that their evidence allows weights that ruin a free run.
            self._lengthen(iterations, FIRST_DECAY if tuned else weight_decay)
            self._refine(iterations, weight_decay)
        except FloatingPointError:
            message = "The free run diverged in training. The best weights so far are kept."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return
        # On a short record that first decay can silence hidden units for good. So start once
        # more with the tuned decay, and change over if that is clearly better.
        first, decay = self.best, self.best.weight_decay
        if tuned and decay < FIRST_DECAY / 2 and self.samples < _EARLY_SAMPLES:
            self.latest, self.best_loss = self._random_start(), self._loss(first) / 2
            with suppress(FloatingPointError):
                self._lengthen(iterations, decay)
                if self.best is not first:
                    self._refine(iterations, weight_decay)

    def finish(self) -> np.ndarray:
        """Assigns the best weights, and returns their RMS error `(steps ahead, outputs)`."""
        self._consider_latest()  # An interrupted stage has not been judged yet.
        self.problem.assign(self.best.weights)
        steps = min(max(self.longest // 2, 1), LONGEST_HORIZON)
        stride = math.ceil(self.samples / _FORECAST_STARTS)
        state, u, y = self.network.segments(self.parts, steps, stride)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.nan_to_num((self.network.run(state, u) - y) ** 2, nan=np.inf)
            errors = np.sqrt(np.mean(squares, axis=0, where=~np.isnan(y)))
        # New data is predicted worse than the training data, by about Akaike's factor.
        return errors * (1 + self.best.freedom)

    def _lengthen(self, iterations: int, decay: float | str) -> None:
        for horizon in [*(h for h in _HORIZONS if h < self.horizon), self.horizon]:
            data = self._data(horizon, _EARLY_SAMPLES)
            for iterate in self._stage(data, self.latest, min(iterations, _EARLY_STEPS), decay):
                self.latest = iterate
            self._consider_latest()

    def _refine(self, iterations: int, decay: float | str) -> None:
        # This stage lowers the goal itself, so each of its steps is the best so far.
        for iterate in self._stage(self.goal, self.best, iterations, decay):
            self.best = self.latest = iterate

    def _stage(
        self, data: Observed, start: Iterate, iterations: int, decay: float | str
    ) -> Iterator[Iterate]:
        """Iterates until progress stalls, keeping the history and a progress bar."""
        stage, horizon = max(self.history["stage"], default=0) + 1, data.batch.mask.shape[1]
        if self.verbose:
            what = "open loop" if horizon == 1 else f"closed loop, runs of {horizon} steps"
            print(f"Stage {stage}: {what}")
        bar = keras.utils.Progbar(iterations, verbose=int(self.verbose), stateful_metrics=["loss"])
        tuned, losses = decay == "evidence", []
        first = start.weight_decay if tuned else float(decay)
        steps = descend(self.problem, data, start.weights, first, tuned)
        for iterate in islice(steps, iterations):
            losses.append(iterate.loss)
            entries = stage, horizon, iterate.loss, iterate.weight_decay
            for key, value in zip(_HISTORY, entries, strict=True):
                self.history[key].append(value)
            yield iterate
            bar.update(len(losses), [("loss", iterate.loss)], finalize=False)
            recent = losses[-_PATIENCE - 1 :]
            if len(losses) > _PATIENCE and np.ptp(recent) < _PROGRESS * iterate.loss:
                break
        bar.update(len(losses), finalize=True)

    def _consider_latest(self) -> None:
        loss = self._loss(self.latest)
        # Until some weights run without overflow, the later are the better.
        if loss <= self.best_loss:
            self.best, self.best_loss = self.latest, loss

    def _loss(self, iterate: Iterate) -> float:
        loss = sum_of_squares(self.problem.residuals(iterate.weights, self.goal))
        return math.inf if math.isnan(loss) else loss

    def _data(self, horizon: int, samples: int) -> Observed:
        stride = horizon * math.ceil(self.samples / samples)
        state, u, y = self.network.segments(self.parts, horizon, stride)
        if self.varying[1].any():
            y[..., ~self.varying[1]] = np.nan  # Its perfect fit would pass for low noise.
        return self.problem.read(u, y, state)

    def _random_start(self) -> Iterate:
        """Weights with no linear feedback, and with none that touch a constant column."""
        layer, varying = self.network.layer, self.varying
        live = [np.array([varying[signal][channel] for signal, _, channel in self.network.taps()])]
        live += [np.ones(units, bool) for units in layer.cell.hidden_units] + [varying[1]]
        values = {v.name: np.zeros(v.shape) for v in layer.trainable_weights}
        kernels = [value for name, value in values.items() if name.endswith("kernel")]
        for kernel, (rows, columns) in zip(kernels, pairwise(live), strict=True):
            if len(kernels) > 1 and rows.any() and columns.any():
                shape = int(rows.sum()), int(columns.sum())
                kernel[np.ix_(rows, columns)] = keras.initializers.GlorotUniform()(shape)
        weights = np.concatenate([x.ravel() for x in values.values()])
        return Iterate(weights, math.inf, FIRST_DECAY, 0)
