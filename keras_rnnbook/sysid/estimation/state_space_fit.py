"""The procedure behind `StateSpace.identify`: a linear model first, then the network beside it.

It uses multiple shooting: the records are cut into runs, and the initial state of each run is
fitted along with the weights.

1. The linear part starts from the best of a few subspace estimates, and is fitted to long runs.
2. The network starts from zero output, on short runs. Stable poles stay so, and with tanh a bounded
   input then gives a bounded output.
3. All is fitted to the long runs, while the evidence sets a weight decay towards the linear model.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import keras
import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.estimation.filter_tuning import tune_filter
from keras_rnnbook.sysid.estimation.fitting import (
    EARLY_ITERATIONS,
    EARLY_SAMPLES,
    Fit,
    Iterations,
    until_stalled,
)
from keras_rnnbook.sysid.estimation.priors import Prior, StateSpaceWeights
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.least_squares.solver import INITIAL_DECAY, Iterate, WeightDecay, minimize
from keras_rnnbook.sysid.prediction.network import StateSpaceNetwork
from keras_rnnbook.sysid.preparation.signals import Pair, covariance, cut_runs, whitening_matrix

_LINEAR_DECAY = 1e-6
_SCREENING_ITERATIONS = 6  # that each linear estimate gets before the best one is chosen
_SHORT_RUN = 64  # steps. A horizon up to this length also allows unstable poles.
_STEPS_PER_READING = 4  # that a short run allows for. Sparser outputs need longer runs.
# The network's first decay is `initial_decay` times this multiple of the linear loss, in bounds.
_DECAY_PER_LOSS = 50
_DECAY_BOUNDS = (1e-9, 0.5)
_RESTART_DECAY_DIVISOR = 30
_RESUME_STATE_STEPS = 8  # Gauss–Newton steps on the initial states, when a fit is resumed
_STATE_STEP_FRACTIONS = (1, 0.25)  # that are tried for each such step
_MAX_STATE = 1e6  # A diverged state is clipped to this size, so that covariances stay finite.
# A long record is first fitted by minibatches of runs.
_ITERATIONS_PER_MINIBATCH = 10
_MINIBATCH_ITERATION_FACTOR = 3  # times `iterations`, for all minibatches together
_MAX_STALLED_MINIBATCHES = 3  # in succession


class _FitSnapshot(NamedTuple):
    """The attributes of a `StateSpaceFit` that its stages change."""

    prior: Prior
    deviations: Iterate
    best: Iterate
    full_runs: Runs


class StateSpaceFit(Fit):
    """A fit of a state-space network.

    Attributes:
        prior: The present prior on the weights, which changes when the network is added.
        deviations: The iterate `best` in terms of that prior, which is what the solver moves.
    """

    network: StateSpaceNetwork
    initial_decay = 0.2  # Its prior is narrower than a NARX model's.

    def __init__(
        self, network: StateSpaceNetwork, parts: Sequence[Pair], horizon: int, verbose: bool
    ) -> None:
        super().__init__(network, parts, horizon, verbose)
        self.order = network.cell.states
        # The longest part is cut into runs of equal length.
        longest = self.max_run_length + self.order
        self.horizon = math.ceil(longest / math.ceil(longest / max(horizon, 2)))
        self._is_long = self.samples > 2 * EARLY_SAMPLES
        tap_varies = np.array([self.input_varies[i] for _, i in network.input_taps], bool)
        has_inputs = bool(tap_varies.any())

        self._origins = [np.arange(network.dead_time, len(y), self.horizon) for _, y in parts]
        groups = []
        steps_left = []
        for (u, y), origins in zip(parts, self._origins, strict=True):
            states = network.states_at_rest(u, origins)
            groups.append(Runs(states, *cut_runs(u, y, origins, self.horizon)))
            steps_left.append(len(y) - origins)
        # Without inputs, a fitted initial state would explain its run with hindsight.
        self.full_runs = Runs.concatenate(groups, multiple_shooting=has_inputs)
        self._ignore_constant_outputs(self.full_runs)
        self._is_recorded = np.arange(self.horizon) < np.concatenate(steps_left)[:, None]

        # A fitted initial state can hide an unstable mode, which then ruins every other run.
        keep_stable = horizon > _SHORT_RUN or not has_inputs
        self.layout = StateSpaceWeights(self.problem, tap_varies, self.output_varies, keep_stable)
        self.random = np.random.default_rng(int(keras.random.randint((), 0, 2**31 - 1)))
        zeros = np.zeros(self.problem.weight_count)
        self.prior = Prior(self.problem, centre=zeros, spread=zeros)
        self.deviations = Iterate(zeros, loss=math.inf, weight_decay=INITIAL_DECAY, complexity=0)
        self.best = self.deviations

    def start(self, iterations: int, weight_decay: WeightDecay) -> Iterations:
        yield from self._choose_linear_start()
        if not self.network.cell.hidden_units:
            yield from self._fit_runs(iterations, _LINEAR_DECAY)
            return
        linear_iterations = EARLY_ITERATIONS // 2 if self._is_long else 2 * EARLY_ITERATIONS
        yield from self._fit_runs(min(iterations, linear_iterations), _LINEAR_DECAY, EARLY_SAMPLES)
        linear = self._snapshot()
        yield from self._fit_network(iterations, weight_decay, self.initial_decay)
        # A network that gained little may have been silenced by its decay.
        gained_little = self.best.loss > linear.best.loss / 2
        if gained_little and weight_decay == "evidence" and self.samples < EARLY_SAMPLES:
            yield from self._restart_network(linear, iterations)

    def resume(self, other: Fit, iterations: int) -> Iterations:
        assert isinstance(other, StateSpaceFit)
        self.prior = other.prior
        self.deviations = other.deviations
        self.best = other.best
        filtered = []
        for (u, y), origins in zip(self.parts, self._origins, strict=True):
            filtered.append(self.network.estimate_states(u, y)(origins)[:, -self.order :])
        self.full_runs = self.full_runs.shift_feedback(np.nan_to_num(np.concatenate(filtered)))
        if not self._is_long:  # Otherwise each minibatch does this for its own runs.
            self.full_runs = self._fit_initial_states(self.full_runs, _RESUME_STATE_STEPS)
        if self.network.cell.hidden_units:
            return self._fit_full_runs(iterations, "evidence")
        return self._fit_runs(iterations, _LINEAR_DECAY)

    def install(self) -> None:
        super().install()
        tune_filter(self.network, self.parts, self.horizon, *self._sample_transitions())

    def _choose_linear_start(self) -> Iterations:
        """Take the subspace estimate that runs best after a few iterations."""
        indices = self._sample_runs(EARLY_SAMPLES // 4)
        runs_at_rest = self.full_runs
        start = self.deviations
        estimates = subspace.starting_estimates(
            self._parts_as_tapped(),
            self.order,
            self.max_run_length,
            self.samples,
            runs_at_rest.multiple_shooting,
            self.random,
        )
        best_score = math.inf
        for estimate, loss_factor in estimates:
            pairs = zip(estimate.states, self._origins, strict=True)
            states = [x[origins - self.network.dead_time] for x, origins in pairs]
            runs = runs_at_rest.shift_feedback(np.concatenate(states))
            prior = self.layout.linear_prior(estimate.matrix)
            result = start
            with suppress(FloatingPointError):
                iterates = minimize(prior, runs.take(indices), start.weights, _LINEAR_DECAY)
                *_, result = islice(iterates, _SCREENING_ITERATIONS)
            score = loss_factor * result.loss
            if score <= best_score:
                best_score = score
                self.prior = prior
                self.full_runs = runs
                self._accept(result, indices)
            yield

    def _fit_network(self, iterations: int, decay: WeightDecay, decay_scale: float) -> Iterations:
        """Add the network to the linear model, and fit both."""
        self._add_network(decay_scale)
        # While the errors are large, their evidence would silence the network for good.
        fixed_decay = self.best.weight_decay if decay == "evidence" else decay
        yield from self._fit_short_runs(min(iterations, EARLY_ITERATIONS), fixed_decay)
        yield from self._fit_full_runs(iterations, decay)

    def _restart_network(self, linear: _FitSnapshot, iterations: int) -> Iterations:
        """Fit the network once more with a weaker decay, and keep it if that halves the loss."""
        first = self._snapshot()
        self._restore(linear)
        decay_scale = self.initial_decay / _RESTART_DECAY_DIVISOR
        try:
            with suppress(FloatingPointError):
                yield from self._fit_network(iterations, "evidence", decay_scale)
        finally:
            if not self.best.loss < first.best.loss / 2:
                self._restore(first)

    def _add_network(self, decay_scale: float) -> None:
        """Change to states that suit a network, and start one that adds nothing yet."""
        self.full_runs = self._fit_initial_states(self.full_runs, steps=1)
        states, next_states = self._sample_transitions()
        # The states get unit variance, and are rotated so that slow and fast ones stand apart.
        mean = states.mean(axis=0)
        whitening = whitening_matrix(states)
        change_variances, rotation = np.linalg.eigh(covariance((next_states - states) @ whitening))
        basis = whitening @ rotation
        initial_states = self.full_runs.state[:, -self.order :]
        shift = (initial_states - mean) @ basis - initial_states
        self.full_runs = self.full_runs.shift_feedback(shift)

        matrix = self.layout.change_basis(self.best.weights, mean, basis)
        state_changes = np.sqrt(abs(change_variances))
        self.prior, start = self.layout.nonlinear_prior(matrix, state_changes, self.random)
        decay = np.clip(_DECAY_PER_LOSS * self.best.loss, *_DECAY_BOUNDS) * decay_scale
        self._accept(Iterate(start, self.best.loss, decay, self.best.complexity))

    def _fit_short_runs(self, iterations: int, decay: WeightDecay) -> Iterations:
        """Fit on short runs, where the loss is smoother. Keep the result if it helps long ones.

        The runs start at the linear model's states. The network must learn to forget those, which
        draws it towards a stable model.
        """
        reading_interval = self.full_runs.y.size / np.sum(~np.isnan(self.full_runs.y))
        length = _SHORT_RUN * math.ceil(reading_interval / _STEPS_PER_READING)
        cuts_per_run = self.horizon // length
        if cuts_per_run < 2:
            return
        indices = self._sample_runs(EARLY_SAMPLES)
        runs = self.full_runs.take(indices)
        end = cuts_per_run * length
        states = self.problem.loop.states(self.best.weights, runs.state, runs.u)[:, :end:length]
        short_runs = Runs(
            state=states.reshape(-1, states.shape[2]),
            u=runs.u[:, :end].reshape(-1, length, runs.u.shape[2]),
            y=runs.y[:, :end].reshape(-1, length, runs.y.shape[2]),
        )
        latest = self.deviations
        for iterate in self._run_stage(self.prior, short_runs, self.deviations, iterations, decay):
            latest = iterate
            yield
        weights = self.prior.weights(latest.weights)
        refitted = self._fit_initial_states(runs, steps=2, weights=weights)
        if self._squared_error(weights, refitted) < self._squared_error(self.best.weights, runs):
            self._accept(latest._replace(data=refitted), indices)

    def _fit_full_runs(self, iterations: int, decay: WeightDecay) -> Iterations:
        """Run the last stage. On a long record, minibatches do most of its work."""
        if self._is_long:
            budget = _MINIBATCH_ITERATION_FACTOR * iterations
            for _ in self._log_stage(self._fit_minibatches(decay), self.horizon, budget):
                yield
            self.full_runs = self._fit_initial_states(self.full_runs, steps=1)
            iterations = min(iterations, EARLY_ITERATIONS)
        yield from self._fit_runs(iterations, decay)

    def _fit_runs(
        self, iterations: int, decay: WeightDecay, max_samples: float = math.inf
    ) -> Iterations:
        """Run one stage on the full-length runs, or on a sample of them."""
        indices = self._sample_runs(max_samples)
        runs = self.full_runs.take(indices)
        for iterate in self._run_stage(self.prior, runs, self.deviations, iterations, decay):
            self._accept(iterate, indices)
            yield

    def _fit_minibatches(self, decay: WeightDecay) -> Iterator[Iterate]:
        """Iterate on a few runs at a time, until several such samples in succession stall."""
        stalled = 0
        while stalled < _MAX_STALLED_MINIBATCHES:
            indices = self._sample_runs(EARLY_SAMPLES)
            runs = self._fit_initial_states(self.full_runs.take(indices), steps=1)
            start = self.deviations
            iterates = minimize(self.prior, runs, start.weights, decay, start.weight_decay)
            count = 0
            for iterate in islice(until_stalled(iterates), _ITERATIONS_PER_MINIBATCH):
                self._accept(iterate, indices)
                count += 1
                yield iterate
            stalled = stalled + 1 if count < _ITERATIONS_PER_MINIBATCH else 0

    def _fit_initial_states(
        self, runs: Runs, steps: int, weights: np.ndarray | None = None
    ) -> Runs:
        """Return the runs after some Gauss–Newton steps on their initial states alone.

        The default weights are the best so far.
        """
        if weights is None:
            weights = self.best.weights
        no_step = np.zeros_like(weights)
        for _ in range(steps):
            move_states = self.problem.normal_equations(weights, runs).move_states
            if not move_states:
                break
            options = [runs, *(move_states(no_step, share) for share in _STATE_STEP_FRACTIONS)]
            residuals = [self.problem.residuals(weights, option) for option in options]
            with np.errstate(over="ignore"):
                errors = [np.sum(each**2, axis=(1, 2)) for each in residuals]
            best_option = np.nan_to_num(errors, nan=np.inf).argmin(axis=0)  # for each run
            state = np.choose(best_option[:, None], [option.state for option in options])
            runs = runs._replace(state=state)
        return runs

    def _accept(self, iterate: Iterate, indices: np.ndarray | None = None) -> None:
        """Make an iterate the best one. `indices` are the runs whose initial states it holds."""
        state = self.full_runs.state.copy()
        if indices is not None and iterate.data is not None:
            state[indices] = iterate.data.state
        best = iterate._replace(weights=self.prior.weights(iterate.weights))
        self._restore(_FitSnapshot(self.prior, iterate, best, self.full_runs._replace(state=state)))

    def _snapshot(self) -> _FitSnapshot:
        return _FitSnapshot(self.prior, self.deviations, self.best, self.full_runs)

    def _restore(self, snapshot: _FitSnapshot) -> None:
        # One assignment, so that Ctrl-C cannot leave weights with another iterate's states.
        self.prior, self.deviations, self.best, self.full_runs = snapshot

    def _parts_as_tapped(self) -> list[Pair]:
        """Return the parts with a column for each input tap, from the first step that has all."""
        taps = self.network.input_taps
        parts = []
        for u, y in self.parts:
            steps = np.arange(self.network.dead_time, len(y))
            columns = [u[steps - lag, channel] for lag, channel in taps]
            parts.append((np.reshape(columns, (len(taps), len(steps))).T, y[steps]))
        return parts

    def _sample_runs(self, max_samples: float) -> np.ndarray:
        """Return the indices of random runs that have targets, with about so many steps in all."""
        with_targets = np.flatnonzero(~np.isnan(self.full_runs.y).all(axis=(1, 2)))
        count = math.ceil(min(max_samples / self.horizon, len(with_targets)))
        return np.sort(self.random.permutation(with_targets)[:count])

    def _sample_transitions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the states along some of the runs, and the state that follows each."""
        indices = self._sample_runs(4 * EARLY_SAMPLES)
        runs = self.full_runs.take(indices)
        states = self.problem.loop.states(self.best.weights, runs.state, runs.u)
        states = np.nan_to_num(states[..., -self.order :]).clip(-_MAX_STATE, _MAX_STATE)
        is_recorded = self._is_recorded[indices]
        return states[:, :-1][is_recorded], states[:, 1:][is_recorded]
