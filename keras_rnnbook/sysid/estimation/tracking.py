"""Follows a changing plant by recursive Gauss–Newton, a block of rows at a time.

The weights stay as they were identified until the errors have been above their usual size for a
while. From then on it learns, starting from the curvature of `identify`. It forgets only while the
errors stay large, and only what the new rows tell anew.
"""

from typing import NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data import calendar, outliers, steps
from keras_rnnbook.data.steps import Spacing
from keras_rnnbook.data.times import Times, numbers
from keras_rnnbook.sysid.least_squares import loop
from keras_rnnbook.sysid.least_squares.runs import FreeRuns, Runs
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS, sum_of_squares
from keras_rnnbook.sysid.prediction.network import Network, cut
from keras_rnnbook.sysid.preparation.records import Pair

BLOCK, LONGEST_RUN = 32, 128
_HISTORY = ("row", "loss", "forgetting")
# Page's (1954) cumulative sum, of each block's squared error over the usual one. An alarm takes
# seven blocks at least, as one glitch or break in the records can spoil the runs of six.
_TOLERATED, _OUTLIER, _ALARM = 1.3, 4.0, 17.0
_HABITUATION = 0.01  # how far a block moves the usual error, as when a sensor gets noisier
_LEAST_LOSS = 1e-10  # about float32's rounding
_LEAST_SPIKE = 0.5  # times the outputs' spread
_AT_REST = 0.02  # Inputs with less spread than this, in a whole run, say nothing of the dynamics.
_FIRST_SAMPLES = 512  # to be seen before any weight moves, if the curvature is not known


class Information(NamedTuple):
    """What the records so far have said about the weights. All is in scaled units."""

    curvature: np.ndarray  # JᵀJ
    samples: float  # in it
    loss: float  # the usual mean squared error
    weight_decay: float
    horizon: int
    changed: bool = False  # whether the plant ever has


class _Block(NamedTuple):
    runs: Runs
    errors: np.ndarray  # of each output that was measured in the latest rows
    rows: np.ndarray  # where those stand
    columns: np.ndarray


class Tracker:
    def __init__(self, network: Network, known: Information | None) -> None:
        if (size := network.cell.count_params()) > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `adapt`. Received {size}."
            )
        self.network, self.problem = network, FreeRuns(network.cell, LONGEST_RUN)
        self.driven = bool(network.cell.delay_lines[0].taps)
        span = LONGEST_RUN if self.driven else 1
        self.known = known or Information(np.zeros((size, size)), 0, 0, 1e-3, span)
        self.calibrating = known is None
        self.usual, self.excess = self.known.loss, 0.0
        self.times: Times | None = None  # of the latest rows
        self._restart()

    def breaks(self, times: Times | None, fitted: Spacing | None, told: bool) -> bool:
        """Whether rows at these times begin a new recording. It notes them, or refuses them."""
        past, times = self.times, None if times is None or times.row_numbers else times
        if not (told or past is None or times is None):
            past, times = calendar.joined(past, times)
            gap = numbers(times.values.dropna()[:1]) - numbers(past.values.dropna()[-1:])
            advice = "Pass only rows after those of the last call, or `restart=True`. "
            steps.check_order("y", gap, steps.Places(times, np.zeros(1, int)), advice)
            if told := not calendar.follows(past, times, fitted):
                _checks.warn(
                    f"Rows are missing after {past.labels[-1]}, so a new recording begins. One of "
                    f"under {self.network.warmup + BLOCK} rows teaches little. "
                    "`restart=True` says so."
                )
        self.times = times and times.take(slice(-LONGEST_RUN, None))
        return told

    def follow(self, pairs: list[Pair], forgetting: float, apart: bool) -> dict[str, list[float]]:
        """Takes recordings in the user's units. Unless `apart`, they continue the last."""
        entries, rows = [], 0
        for u, y in pairs:
            if apart:
                self._restart()
            found = self._feed(*self.network.scaled(u, y), forgetting)
            entries += [(rows + row, *rest) for row, *rest in found]
            rows += len(y)
        gaps = sum(np.isnan(y).any(axis=1).sum() for _, y in pairs)
        if gaps > max(rows, LONGEST_RUN) / 2 and not (entries or self.network.has_filter):
            _checks.warn("Too few outputs are measured to start a run. Use a `StateSpace` model.")
        return {key: [entry[i] for entry in entries] for i, key in enumerate(_HISTORY)}

    def _restart(self) -> None:
        self.u, self.y = (np.zeros((0, width)) for width in self.network.widths)
        self.waiting = 0  # the latest rows, which do not fill a block

    def _feed(self, u: np.ndarray, y: np.ndarray, forgetting: float) -> list[tuple[float, ...]]:
        """Returns `_HISTORY` for each block that was scored."""
        entries: list[tuple[float, ...]] = []
        kept, row = LONGEST_RUN + self.network.warmup, 0
        while row < len(y):
            new = slice(row, row := min(row + BLOCK - self.waiting, len(y)))
            self.u, self.y = np.r_[self.u, u[new]][-kept:], np.r_[self.y, y[new]][-kept:]
            self.waiting = (self.waiting + new.stop - new.start) % BLOCK
            block = None if self.waiting else self._block()
            block = self._block() if block and self._drop_spikes(block) else block
            if block:
                entries.append((row, *self._learn(block, forgetting)))
        return entries

    def _block(self) -> _Block | None:
        """Free runs from measured starts to the latest row, unless they have nothing to teach."""
        network, end, span = self.network, len(self.y), min(int(self.known.horizon), LONGEST_RUN)
        gaps = np.flatnonzero(np.isnan(self.u).any(axis=1))
        first = max(gaps, default=-1) + 1
        rows = np.arange(max(end - max(span, BLOCK), first + network.warmup), end)
        if not len(rows) or (self.driven and self.u[first:].std(axis=0).max() < _AT_REST):
            return None
        states = network.history(self.u, self.y)(rows)
        known = np.flatnonzero(np.isfinite(states).all(axis=1))
        chosen = known[np.unique((known - known.min(initial=end)) // span, return_index=True)[1]]
        free, begins, length = (
            self.driven and network.has_filter,
            rows[chosen],
            min(span, len(rows)),
        )
        runs = Runs(states[chosen], *cut(self.u, self.y, begins, length), free)
        rows = begins[:, None] + np.arange(length)
        run, step, column = np.nonzero((rows >= end - BLOCK)[..., None] & ~np.isnan(runs.y))
        if not len(run):
            return None
        errors = self.problem.residuals(loop.flatten(network.cell), runs)
        return _Block(runs, errors[run, step, column], rows[run, step], column)

    def _drop_spikes(self, block: _Block) -> bool:
        """Marks as missing the block's outputs that are far off or stuck. Says if any are."""
        spikes = outliers.spikes_among(block.errors, self.usual**0.5)
        spikes &= abs(block.errors) > _LEAST_SPIKE
        stuck = (np.ptp(self.y[-BLOCK:], axis=0) == 0)[block.columns]
        spikes |= stuck & (block.errors**2 > _OUTLIER * max(self.usual, _LEAST_LOSS))
        self.y[block.rows[spikes], block.columns[spikes]] = np.nan
        return bool(spikes.any())

    @np.errstate(all="ignore")
    def _learn(self, block: _Block, forgetting: float) -> tuple[float, float]:
        weights, known = loop.flatten(self.network.cell), self.known
        runs, latest, *_ = block
        loss = float(np.mean(latest**2))
        changing = not self.calibrating and self._alarmed(loss)
        if not (changing or known.changed or self.calibrating):
            return loss, 1.0
        found = self.problem.equations(weights, runs)
        if not (np.isfinite(found.squares) and np.isfinite(found.curvature).all()):
            return loss, 1.0
        share = len(latest) / found.samples  # A row recurs in the runs of the next few blocks.
        if self.calibrating:
            samples = known.samples + len(latest)
            self.usual = (known.loss * known.samples + loss * len(latest)) / samples
            curvature = known.curvature + share * found.curvature
            self.known = known._replace(curvature=curvature, samples=samples, loss=self.usual)
            self.calibrating = samples < _FIRST_SAMPLES
            return loss, 1.0

        # Until an alarm, large errors are taken for a glitch, and weigh little.
        worst = max(loss, found.squares / found.samples) / max(self.usual, _LEAST_LOSS)
        trust = 1.0 if changing else min(_OUTLIER / max(worst, 1), 1) ** 2
        rate, share, old = forgetting if changing else 1.0, share * trust, known.curvature
        new, identity = share * found.curvature, np.eye(len(old))
        ridge = known.weight_decay + 1e-10 * np.trace(old + new) / len(old) + 1e-12
        if changing:
            # The parallel sum of two curvatures holds only the directions that both do.
            excited = 10 * new * known.samples / len(latest)
            shared = old @ np.linalg.solve(old + excited + ridge * identity, excited)
            old = old - (1 - rate**BLOCK) * (shared + shared.T) / 2

        def cost(step: np.ndarray) -> float:
            moved = found.follow(step, 1) if found.follow else runs
            squares = sum_of_squares(self.problem.residuals(weights + step, moved))
            return share * squares + step @ old @ step

        before = cost(0 * weights)
        for damping in ridge + loss * 10.0 ** np.arange(5):
            step = -np.linalg.solve(old + new + damping * identity, share * found.gradient)
            if cost(step) < before:
                loop.assign(self.network.cell, weights + step)
                break
        samples = rate**BLOCK * known.samples + trust * len(latest)
        self.known = known._replace(curvature=old + new, samples=samples, changed=True)
        return loss, rate

    def _alarmed(self, loss: float) -> bool:
        ratio = float(np.fmin(loss / max(self.usual, _LEAST_LOSS), _OUTLIER))
        self.excess = min(max(self.excess + ratio - _TOLERATED, 0), _ALARM + _OUTLIER)
        if self.excess > _ALARM:
            self.usual = max(self.usual * (1 + _HABITUATION * (ratio - 1)), self.known.loss)
        return self.excess > _ALARM and ratio > 1
