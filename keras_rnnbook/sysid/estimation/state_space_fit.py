"""The recipe behind `StateSpace.identify`: a linear model first, then the network beside it.

The records are cut into runs, and the state at which each starts is fitted with the weights.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product

import keras
import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.estimation.fitting import (
    EARLY_SAMPLES,
    EARLY_STEPS,
    Fit,
    Steps,
    until_stalled,
)
from keras_rnnbook.sysid.estimation.priors import Layout, Prior
from keras_rnnbook.sysid.estimation.tuning import tune_filter
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.marquardt import FIRST_DECAY, Iterate
from keras_rnnbook.sysid.prediction.network import FilteredNetwork, cut
from keras_rnnbook.sysid.preparation.records import Pair

_TRIAL_STEPS, _LINEAR_DECAY = 6, 1e-6
_SHORT_RUN = 64
# On a long record: iterations on each draw of runs, and in all for each of `iterations`.
_STEPS_A_DRAW, _DRAWN_STEPS = 10, 3


class StateSpaceFit(Fit):
    network: FilteredNetwork
    first_decay = 0.2  # Its prior is narrower than a NARX model's.

    def __init__(
        self, network: FilteredNetwork, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        super().__init__(network, parts, horizon, verbose)
        self.order, longest = network.cell.states, self.longest + network.cell.states
        self.horizon = math.ceil(longest / math.ceil(longest / max(horizon, 2)))
        self.begins = [np.arange(network.dead_time, len(y), self.horizon) for _, y in parts]
        found, ends = [], []
        for (u, y), rows in zip(parts, self.begins, strict=True):
            found.append((network.at_rest(u, rows), *cut(u, y, rows, self.horizon)))
            ends.append(len(y) - rows)
        self.long = self.samples > 2 * EARLY_SAMPLES  # Then each draw settles its own starts.
        self.recorded = np.arange(self.horizon) < np.concatenate(ends)[:, None]
        live = np.array([self.varying[0][c] for _, c in network.cell.delay_lines[0].taps], bool)
        # A fitted start can hide an unstable mode, which then ruins every other run.
        self.layout = Layout(
            self.problem, live, self.varying[1], horizon > _SHORT_RUN or not live.any()
        )
        # Without inputs a fitted start would explain its run with hindsight.
        self.goal = self._scored(Runs.joined(found)._replace(free=bool(live.any())))
        self.random = np.random.default_rng(int(keras.random.randint((), 0, 2**31 - 1)))
        zeros = np.zeros(self.problem.size)
        self.prior = Prior(self.problem, zeros, zeros)
        self.best = self.position = Iterate(zeros, math.inf, FIRST_DECAY, 0)  # in the prior's terms

    def steps(self, iterations: int, weight_decay: float | str) -> Steps:
        yield from self._start()
        if not self.network.cell.hidden_units:
            yield from self._improve(iterations, _LINEAR_DECAY)
            return
        most = EARLY_STEPS // 2 if self.long else 2 * EARLY_STEPS
        yield from self._improve(min(iterations, most), _LINEAR_DECAY, EARLY_SAMPLES)
        linear = self.best, self.goal
        yield from self._nonlinear(iterations, weight_decay, self.first_decay)
        # A network that gained little may have been silenced. It gets one more start, held less
        # tightly, which is taken if it is clearly better.
        silent = self.best.loss > linear[0].loss / 2
        if silent and weight_decay == "evidence" and self.samples < EARLY_SAMPLES:
            first = self.prior, self.position, self.best, self.goal
            self.best, self.goal = linear
            try:
                with suppress(FloatingPointError):
                    yield from self._nonlinear(iterations, weight_decay, self.first_decay / 30)
            finally:
                if not self.best.loss < first[2].loss / 2:
                    self.prior, self.position, self.best, self.goal = first

    def resume(self, other: Fit, iterations: int) -> Steps:
        assert isinstance(other, StateSpaceFit)
        self.prior, self.position, self.best = other.prior, other.position, other.best
        histories = (self.network.history(u, y) for u, y in self.parts)
        starts = np.concatenate([h(rows) for h, rows in zip(histories, self.begins, strict=True)])
        self.goal = self._settled(
            self.goal.moved(np.nan_to_num(starts)[:, -self.order :]), 0 if self.long else 8
        )
        if self.network.cell.hidden_units:
            return self._refine(iterations, "evidence")
        return self._improve(iterations, _LINEAR_DECAY)

    def install(self) -> None:
        super().install()
        tune_filter(self.network, self.parts, self.horizon, *self._transitions())

    def _start(self) -> Steps:
        """Takes the subspace estimate that runs best after a few iterations."""
        chosen, unstarted, first = self._sample(EARLY_SAMPLES // 4), self.goal, self.position
        least = math.inf
        for (matrix, states), doubt in self._estimates():
            rows = (begins - self.network.dead_time for begins in self.begins)
            runs = unstarted.moved(np.concatenate(list(map(np.ndarray.__getitem__, states, rows))))
            prior, trial = self.layout.linear(matrix), first
            with suppress(FloatingPointError):
                steps = self._descend(prior, runs.take(chosen), first, _LINEAR_DECAY)
                *_, trial = islice(steps, _TRIAL_STEPS)
            if doubt * trial.loss <= least:
                self.prior, self.goal, least = prior, runs, doubt * trial.loss
                self._accept(trial, chosen)
            yield

    def _estimates(self) -> Iterator[tuple[subspace.Linear, float]]:
        """Each with a factor on its loss, for the doubt about it."""
        taps, outputs = self.network.cell.delay_lines[0].taps, self.network.cell.units
        parts = self._delayed_parts()
        if self.goal.free:  # Under a smooth input, a short window misses the slow modes.
            times = np.geomspace(max(min(self.longest / 10, 100), 3), 3, self.order + 1)[:-1]
            yield subspace.padded(subspace.static(parts), np.exp(-1 / times), self.random), 1
        least = math.ceil(self.order / outputs)
        most = min(self.longest // 4, min(self.samples // 6, 400) // (len(taps) + outputs))
        windows = sorted({max(min(w, most), least) for w in (least + 1, 2 * least + 6, 40)})
        gaps = any(np.isnan(y).any() for _, y in parts)
        for respond, window in product([False, True][: 1 + gaps], windows):
            projection = subspace.Projection(subspace.filled(parts, respond), window)
            if (order := max(projection.order, 1)) < self.order:
                evident = subspace.estimate(projection, order)
                poles = np.linspace(0.5, 0.9, self.order - order)
                yield subspace.padded(evident, poles, self.random), 1
            # States that the records do not show get poles at random, often nearly unstable.
            yield subspace.estimate(projection, self.order), 1 if order >= self.order else 2

    def _delayed_parts(self) -> list[Pair]:
        """With the inputs as the cell reads them, from the first row that has them all."""
        taps, parts = self.network.cell.delay_lines[0].taps, []
        for u, y in self.parts:
            rows = np.arange(self.network.dead_time, len(y))
            columns = [u[rows - lag, channel] for lag, channel in taps]
            parts.append((np.reshape(columns, (len(taps), len(rows))).T, y[rows]))
        return parts

    def _nonlinear(self, iterations: int, decay: float | str, first: float) -> Steps:
        self._add_network(first)
        # While the errors are large, their evidence would silence the network for good.
        fixed = self.best.weight_decay if decay == "evidence" else decay
        yield from self._on_short_runs(min(iterations, EARLY_STEPS), fixed)
        yield from self._refine(iterations, decay)

    def _add_network(self, first_decay: float) -> None:
        """Changes to states that suit a network, and gives it a start that leaves the fit alone."""
        self.goal = self._settled(self.goal, 1)
        x, after = self._transitions()
        # The states get unit spread, and are turned so that slow and fast ones stand apart.
        turn, mean = subspace.whitening(x), x.mean(axis=0)
        variances, vectors = np.linalg.eigh(subspace.covariance((after - x) @ turn))
        turn, starts = turn @ vectors, self.goal.state[:, -self.order :]
        self.goal = self.goal.moved((starts - mean) @ turn - starts)
        matrix = self.layout.transformed(self.best.weights, mean, turn)
        self.prior, v = self.layout.nonlinear(matrix, np.sqrt(abs(variances)), self.random)
        decay = np.clip(50 * self.best.loss, 1e-9, 0.5) * first_decay
        self._accept(Iterate(v, self.best.loss, decay, self.best.freedom))

    def _on_short_runs(self, iterations: int, decay: float | str) -> Steps:
        """There the loss is smoother. They start at the linear model's states, which the network
        must learn to forget, and that draws it towards a stable model.
        """
        length = _SHORT_RUN * math.ceil(self.goal.y.size / np.sum(~np.isnan(self.goal.y)) / 4)
        if (pieces := self.horizon // length) < 2:
            return
        runs, end = self.goal.take(chosen := self._sample(EARLY_SAMPLES)), pieces * length
        states = self.problem.loop.states(self.best.weights, runs.state, runs.u)[:, :end:length]
        u, y = (x[:, :end].reshape(-1, length, x.shape[2]) for x in (runs.u, runs.y))
        short, latest = Runs(states.reshape(len(u), -1), u, y), self.position
        for iterate in self._stage(self.prior, short, self.position, iterations, decay):
            latest = iterate
            yield
        weights = self.prior.weights(latest.weights)
        settled = self._settled(runs, 2, weights)
        if self._loss(weights, settled) < self._loss(self.best.weights, runs):
            self._accept(latest._replace(data=settled), chosen)

    def _refine(self, iterations: int, decay: float | str) -> Steps:
        if self.long:
            for _ in self._shown(self._on_draws(decay), self.horizon, _DRAWN_STEPS * iterations):
                yield
            self.goal, iterations = self._settled(self.goal, 1), min(iterations, EARLY_STEPS)
        yield from self._improve(iterations, decay)

    def _improve(self, iterations: int, decay: float | str, samples: float = math.inf) -> Steps:
        chosen = self._sample(samples)
        runs = self.goal.take(chosen)
        for step in self._stage(self.prior, runs, self.position, iterations, decay):
            self._accept(step, chosen)
            yield

    def _on_draws(self, decay: float | str) -> Iterator[Iterate]:
        """Iterations on a few runs at a time, until three draws in a row have stalled."""
        stalled = 0
        while stalled < 3:
            chosen = self._sample(EARLY_SAMPLES)
            runs = self._settled(self.goal.take(chosen), 1)
            steps, left = self._descend(self.prior, runs, self.position, decay), _STEPS_A_DRAW
            for iterate in islice(until_stalled(steps), _STEPS_A_DRAW):
                self._accept(iterate, chosen)
                left -= 1
                yield iterate
            stalled = stalled + 1 if left else 0

    def _accept(self, iterate: Iterate, chosen: np.ndarray | None = None) -> None:
        """`chosen` are the runs whose starts it holds."""
        state = self.goal.state.copy()
        if chosen is not None and iterate.data is not None:
            state[chosen] = iterate.data.state
        best = iterate._replace(weights=self.prior.weights(iterate.weights))
        self.position, self.best, self.goal = iterate, best, self.goal._replace(state=state)

    def _settled(self, runs: Runs, steps: int, weights: np.ndarray | None = None) -> Runs:
        """With starts that suit the weights better, by Gauss–Newton steps on each run's alone."""
        weights = self.best.weights if weights is None else weights

        @np.errstate(over="ignore")
        def losses(runs: Runs) -> np.ndarray:
            return np.sum(self.problem.residuals(weights, runs) ** 2, axis=(1, 2))

        for _ in range(steps):
            if follow := self.problem.equations(weights, runs).follow:
                trials = [runs, follow(0 * weights, 1), follow(0 * weights, 0.25)]
                best = np.nan_to_num(list(map(losses, trials)), nan=np.inf).argmin(axis=0)
                runs = runs._replace(state=np.choose(best[:, None], [t.state for t in trials]))
        return runs

    def _sample(self, samples: float) -> np.ndarray:
        """The numbers of some runs that have targets, with about so many steps in all."""
        scored = np.flatnonzero(~np.isnan(self.goal.y).all(axis=(1, 2)))
        count = math.ceil(min(samples / self.horizon, len(scored)))
        return np.sort(self.random.permutation(scored)[:count])

    def _transitions(self) -> Pair:
        """States along some of the runs, and the state that follows each."""
        runs = self.goal.take(chosen := self._sample(4 * EARLY_SAMPLES))
        x = self.problem.loop.states(self.best.weights, runs.state, runs.u)[..., -self.order :]
        x = np.nan_to_num(x).clip(-1e6, 1e6)
        return x[:, :-1][self.recorded[chosen]], x[:, 1:][self.recorded[chosen]]
