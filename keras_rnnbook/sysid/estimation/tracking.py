"""Follows a changing plant by recursive Gauss–Newton, a block of time steps at a time.

The weights stay as they were identified until a CUSUM test finds that the errors have grown. From
then on the tracker learns, starting from the curvature that `identify` left. It forgets only while
the errors stay large, and only in the directions that the new steps excite.
"""

from typing import NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data import calendar, outliers, steps
from keras_rnnbook.data.ridge import solve_ridge
from keras_rnnbook.data.steps import Spacing
from keras_rnnbook.data.times import Times, to_numbers
from keras_rnnbook.sysid.least_squares.loop import get_flat_weights, set_flat_weights
from keras_rnnbook.sysid.least_squares.runs import FreeRunProblem, Runs
from keras_rnnbook.sysid.least_squares.solver import MAX_WEIGHTS, NormalEquations, sum_of_squares
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.preparation.signals import Pair, cut_runs

BLOCK_STEPS = 32  # between two updates
MAX_RUN_STEPS = 128  # of the free run that ends in each block

# The CUSUM test (Page 1954) sums each block's loss over the usual one, less an allowance. With the
# cap on that ratio an alarm takes seven blocks, as one glitch can spoil the runs of six.
_CUSUM_ALLOWANCE = 1.3
_MAX_LOSS_RATIO = 4.0
_CUSUM_THRESHOLD = 17.0
_USUAL_LOSS_RATE = 0.01  # how far a block moves the usual loss, as when a sensor gets noisier
_MIN_LOSS = 1e-10  # about float32's rounding

_MIN_SPIKE = 0.5  # standard deviations of the output
_MIN_EXCITATION = 0.02  # Inputs that vary less, in a whole run, say nothing of the dynamics.
# A direction is forgotten if the new steps excite it about a tenth as much as the old ones did.
_EXCITATION_GAIN = 10
_DAMPINGS = 10.0 ** np.arange(5)  # times the block's loss; they are tried in turn
# These keep the curvature invertible.
_RELATIVE_JITTER = 1e-10
_JITTER = 1e-12
# A model from version 0.1 has no stored curvature. It is measured before any weight moves.
_CALIBRATION_SAMPLES = 512
_CALIBRATION_DECAY = 1e-3


class Information(NamedTuple):
    """What the records so far have said about the weights, in scaled units.

    The names of the fields are keys in a model's file.
    """

    curvature: np.ndarray  # JᵀJ
    samples: float  # that are summed in it
    loss: float  # the usual mean squared error
    weight_decay: float
    horizon: int
    changed: bool = False  # whether the plant has ever been found to change


class _ScoredBlock(NamedTuple):
    """The free runs that end in the latest block, and their errors within that block."""

    runs: Runs
    errors: np.ndarray  # one for each output value that was measured
    steps: np.ndarray  # the position of each error among the tracker's recent steps
    channels: np.ndarray  # the output to which each error belongs

    @property
    def loss(self) -> float:
        """The mean squared error."""
        return float(np.mean(self.errors**2))


class Tracker:
    """Updates a network's weights from records that arrive any number of steps at a time."""

    def __init__(self, network: PlantNetwork, information: Information | None) -> None:
        size = network.cell.count_params()
        if size > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `adapt`. Received {size}."
            )
        self._network = network
        self._problem = FreeRunProblem(network.cell, MAX_RUN_STEPS)
        self._has_inputs = bool(network.input_taps)
        self.is_calibrating = information is None
        self.information = information or Information(
            curvature=np.zeros((size, size)),
            samples=0,
            loss=0,
            weight_decay=_CALIBRATION_DECAY,
            horizon=MAX_RUN_STEPS if self._has_inputs else 1,
        )
        self._usual_loss = self.information.loss
        self._cusum = 0.0
        self._recent_times: Times | None = None
        self._start_recording()

    def accept_times(self, times: Times | None, spacing: Spacing | None, restart: bool) -> bool:
        """Note the times of the next steps, and return whether they begin a new recording.

        They do if the user has asked to `restart`, or after a gap. Times that go back are refused.
        `spacing` is that of the records from which the model was identified.
        """
        if times is not None and times.row_numbers:
            times = None
        if not restart and self._recent_times is not None and times is not None:
            past, times = calendar.parse_together(self._recent_times, times)
            gap = to_numbers(times.values.dropna()[:1]) - to_numbers(past.values.dropna()[-1:])
            advice = "Pass only rows after those of the last call, or `restart=True`. "
            steps.check_order("y", gap, steps.GapLocator(times, np.zeros(1, int)), advice)
            restart = not calendar.follows(past, times, spacing)
            if restart:
                _checks.warn(
                    f"Rows are missing after {past.labels[-1]}, so a new recording begins. One of "
                    f"under {self._network.warmup + BLOCK_STEPS} rows teaches little. "
                    "`restart=True` says so."
                )
        self._recent_times = times.take(slice(-MAX_RUN_STEPS, None)) if times else None
        return restart

    def track(
        self, recordings: list[Pair], forgetting: float, restart: bool
    ) -> dict[str, list[float]]:
        """Learn from recordings in the user's units, and return the history for `adapt`.

        With `restart` each is a new recording. Otherwise each continues the one before.
        """
        history: dict[str, list[float]] = {"row": [], "loss": [], "forgetting": []}
        total_steps = 0
        for u, y in recordings:
            if restart:
                self._start_recording()
            u, y = self._network.to_scaled(u, y)
            while len(y):
                count = min(BLOCK_STEPS - self._pending_steps, len(y))
                self._append(u[:count], y[:count])
                u, y = u[count:], y[count:]
                total_steps += count
                if not self._pending_steps:
                    self._finish_block(forgetting, history, total_steps)
        unmeasured = sum(np.isnan(y).any(axis=1).sum() for _, y in recordings)
        is_sparse = unmeasured > max(total_steps, MAX_RUN_STEPS) / 2
        if is_sparse and not history["row"] and not self._network.has_filter:
            _checks.warn("Too few outputs are measured to start a run. Use a `StateSpace` model.")
        return history

    def _start_recording(self) -> None:
        self._recent_u = np.zeros((0, self._network.input_count))
        self._recent_y = np.zeros((0, self._network.output_count))
        self._pending_steps = 0  # the latest ones, which do not fill a block yet

    def _append(self, u: np.ndarray, y: np.ndarray) -> None:
        """Add steps to the recent ones, of which enough are kept for one run and its history."""
        capacity = MAX_RUN_STEPS + self._network.warmup
        self._recent_u = np.r_[self._recent_u, u][-capacity:]
        self._recent_y = np.r_[self._recent_y, y][-capacity:]
        self._pending_steps = (self._pending_steps + len(y)) % BLOCK_STEPS

    @np.errstate(all="ignore")
    def _finish_block(self, forgetting: float, history: dict[str, list[float]], row: int) -> None:
        """Score the block that has just been filled, learn from it, and add it to the history."""
        block = self._score_block()
        if block and self._remove_outliers(block):
            block = self._score_block()
        if block:
            history["row"].append(row)
            history["loss"].append(block.loss)
            history["forgetting"].append(self._learn(block, forgetting))

    def _score_block(self) -> _ScoredBlock | None:
        """Run from measured history to the latest step. Return None if nothing can be learned."""
        network = self._network
        u, y = self._recent_u, self._recent_y
        end = len(y)
        horizon = min(int(self.information.horizon), MAX_RUN_STEPS)
        gaps = np.flatnonzero(np.isnan(u).any(axis=1))
        after_last_gap = int(gaps.max(initial=-1)) + 1
        first = max(end - max(horizon, BLOCK_STEPS), after_last_gap + network.warmup)
        if first >= end:
            return None
        if self._has_inputs and u[after_last_gap:].std(axis=0).max() < _MIN_EXCITATION:
            return None

        # A run starts at the first step with a known state in each span of `horizon` steps.
        states = network.estimate_states(u, y)(np.arange(first, end))
        known = np.flatnonzero(np.isfinite(states).all(axis=1))
        if not len(known):
            return None
        _, first_in_span = np.unique((known - known[0]) // horizon, return_index=True)
        starts = known[first_in_span]
        origins = first + starts
        length = min(horizon, end - first)
        multiple_shooting = self._has_inputs and network.has_filter
        runs = Runs(states[starts], *cut_runs(u, y, origins, length), multiple_shooting)

        run_steps = origins[:, None] + np.arange(length)
        is_in_block = (run_steps >= end - BLOCK_STEPS)[..., None]
        run, step, channel = np.nonzero(is_in_block & ~np.isnan(runs.y))
        if not len(run):
            return None
        errors = self._problem.residuals(get_flat_weights(network.cell), runs)
        return _ScoredBlock(runs, errors[run, step, channel], run_steps[run, step], channel)

    def _remove_outliers(self, block: _ScoredBlock) -> bool:
        """Mark the block's spikes and stuck readings as missing. Return whether there were any."""
        is_spike = outliers.find_error_spikes(block.errors, self._usual_loss**0.5)
        is_spike &= abs(block.errors) > _MIN_SPIKE
        is_constant = np.ptp(self._recent_y[-BLOCK_STEPS:], axis=0) == 0
        is_large = block.errors**2 > _MAX_LOSS_RATIO * max(self._usual_loss, _MIN_LOSS)
        is_outlier = is_spike | (is_constant[block.channels] & is_large)
        self._recent_y[block.steps[is_outlier], block.channels[is_outlier]] = np.nan
        return bool(is_outlier.any())

    def _learn(self, block: _ScoredBlock, forgetting: float) -> float:
        """Update the information and the weights if that is due. Return the forgetting used."""
        is_changing = not self.is_calibrating and self._update_cusum(block.loss)
        if not (is_changing or self.information.changed or self.is_calibrating):
            return 1.0
        weights = get_flat_weights(self._network.cell)
        equations = self._problem.normal_equations(weights, block.runs)
        if not (np.isfinite(equations.squared_error) and np.isfinite(equations.curvature).all()):
            return 1.0
        if self.is_calibrating:
            self._calibrate(block, equations)
            return 1.0

        if is_changing:
            self._update(block, equations, trust=1.0, forgetting=forgetting)
            return forgetting
        # Until an alarm, large errors are taken for a glitch, and weigh little.
        worst_loss = max(block.loss, equations.squared_error / equations.samples)
        ratio = worst_loss / max(self._usual_loss, _MIN_LOSS)
        trust = min(_MAX_LOSS_RATIO / max(ratio, 1), 1) ** 2
        self._update(block, equations, trust, forgetting=1.0)
        return 1.0

    def _update_cusum(self, loss: float) -> bool:
        """Add a block's loss to the CUSUM test, and return whether the plant is changing."""
        ratio = float(np.fmin(loss / max(self._usual_loss, _MIN_LOSS), _MAX_LOSS_RATIO))
        cusum = max(self._cusum + ratio - _CUSUM_ALLOWANCE, 0)
        self._cusum = min(cusum, _CUSUM_THRESHOLD + _MAX_LOSS_RATIO)
        is_alarm = self._cusum > _CUSUM_THRESHOLD
        if is_alarm:
            usual_loss = self._usual_loss * (1 + _USUAL_LOSS_RATE * (ratio - 1))
            self._usual_loss = max(usual_loss, self.information.loss)
        return is_alarm and ratio > 1

    def _calibrate(self, block: _ScoredBlock, equations: NormalEquations) -> None:
        """Add a block to the curvature and to the usual loss, without moving the weights."""
        old = self.information
        count = len(block.errors)
        samples = old.samples + count
        self._usual_loss = (old.loss * old.samples + block.loss * count) / samples
        curvature = old.curvature + count / equations.samples * equations.curvature
        self.information = old._replace(curvature=curvature, samples=samples, loss=self._usual_loss)
        self.is_calibrating = samples < _CALIBRATION_SAMPLES

    def _update(
        self, block: _ScoredBlock, equations: NormalEquations, trust: float, forgetting: float
    ) -> None:
        """Take one damped Gauss–Newton step, in which the block counts `trust` times."""
        information = self.information
        count = len(block.errors)
        # A time step recurs in the runs of the next few blocks, so each run counts only in part.
        share = count / equations.samples * trust
        old = information.curvature
        new = share * equations.curvature
        penalty = information.weight_decay + _RELATIVE_JITTER * np.trace(old + new) / len(old)
        penalty += _JITTER
        retained = forgetting**BLOCK_STEPS
        if forgetting < 1:
            # The parallel sum of two curvatures holds only the directions that both do.
            excited = _EXCITATION_GAIN * new * information.samples / count
            shared = old @ solve_ridge(old + excited, excited, penalty)
            old = old - (1 - retained) * (shared + shared.T) / 2

        weights = get_flat_weights(self._network.cell)

        def cost(step: np.ndarray) -> float:
            runs = equations.move_states(step, 1) if equations.move_states else block.runs
            squared_error = sum_of_squares(self._problem.residuals(weights + step, runs))
            return share * squared_error + step @ old @ step

        present_cost = cost(np.zeros_like(weights))
        for damping in penalty + block.loss * _DAMPINGS:
            step = -solve_ridge(old + new, share * equations.gradient, damping)
            if cost(step) < present_cost:
                set_flat_weights(self._network.cell, weights + step)
                break
        samples = retained * information.samples + trust * count
        self.information = information._replace(curvature=old + new, samples=samples, changed=True)
