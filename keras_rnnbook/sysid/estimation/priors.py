"""Priors on the weights of a state-space model: where they are expected, and how widely."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.least_squares.runs import FreeRunProblem, Runs
from keras_rnnbook.sysid.least_squares.solver import NormalEquations

_MAX_STABLE_POLE = 0.995  # A slower pole may be an integrator's.
# A spare state tends towards a pole at -1, as it then takes the difference of a smooth input. So
# the limit on the poles has a notch there, with this depth and this power of the angle's cosine.
_NOTCH_DEPTH = 0.05
_NOTCH_POWER = 16
_MIN_STATE_CHANGE = 1e-3


class Prior(NamedTuple):
    """A least-squares problem in the *deviations* of weights `centre + spread * deviations`.

    A weight decay on the deviations draws the weights to the centre.
    """

    problem: FreeRunProblem
    centre: np.ndarray
    spread: np.ndarray  # zero for a weight that is fixed
    project: Callable[[np.ndarray], np.ndarray] = np.asarray  # to the nearest allowed weights

    def weights(self, deviations: np.ndarray) -> np.ndarray:
        """Return the cell's flat weights."""
        return self.project(self.centre + self.spread * deviations)

    def residuals(self, deviations: np.ndarray, runs: Runs) -> np.ndarray:
        """Return the residuals of the runs."""
        return self.problem.residuals(self.weights(deviations), runs)

    @np.errstate(all="ignore")
    def normal_equations(self, deviations: np.ndarray, runs: Runs) -> NormalEquations:
        """Return the normal equations in terms of the deviations."""
        equations = self.problem.normal_equations(self.weights(deviations), runs)
        move_states = equations.move_states
        if move_states:
            equations = equations._replace(
                move_states=lambda step, fraction: move_states(self.spread * step, fraction)
            )
        return equations._replace(
            gradient=self.spread * equations.gradient,
            curvature=self.spread * equations.curvature * self.spread[:, None],
        )


class StateSpaceWeights:
    """Knows how a state-space cell's flat weights are laid out, and makes priors on them.

    The *linear part* is one matrix from `(u, x, 1)` to `(y, next x)`.

    Attributes:
        rows_in_use: 1 for each row of that matrix, but 0 for a constant input.
        entries_in_use: The same for its entries, with 0 also for a constant output.
    """

    def __init__(
        self,
        problem: FreeRunProblem,
        input_varies: np.ndarray,
        output_varies: np.ndarray,
        keep_stable: bool,
    ) -> None:
        self._problem = problem
        self._hidden_units = problem.cell.hidden_units
        self._output_count = len(output_varies)
        self._keep_stable = keep_stable
        self._state_rows = slice(len(input_varies), -1)
        self._state_columns = slice(self._output_count, None)
        all_states = np.ones(problem.cell.states)
        self.rows_in_use = np.r_[input_varies, all_states, 1]
        self.entries_in_use = np.outer(self.rows_in_use, np.r_[output_varies, all_states])

    def linear_prior(self, matrix: np.ndarray) -> Prior:
        """Return a prior around this linear part, which holds the network at zero."""
        project = partial(self._limit_poles, 1 if self._keep_stable else np.inf)
        spread = self.flatten(self.entries_in_use)
        return Prior(self._problem, self.flatten(matrix), spread, project)

    def nonlinear_prior(
        self, matrix: np.ndarray, state_changes: np.ndarray, random: np.random.Generator
    ) -> tuple[Prior, np.ndarray]:
        """Return a prior around this linear part, and random deviations to start from.

        At those, the network adds nothing yet. A weight is expected to be about as large as the
        usual change in one step of the state that it moves, which `state_changes` gives.
        """
        column_spread = np.r_[np.ones(self._output_count), state_changes.clip(_MIN_STATE_CHANGE, 1)]
        linear_spread = self.entries_in_use * column_spread
        output_spread = np.tile(linear_spread[-1], (self._hidden_units[-1], 1))
        hidden_spreads = []
        hidden_starts = []
        rows_in_use = self.rows_in_use
        for units in self._hidden_units:
            spread = np.outer(rows_in_use, np.ones(units))
            fan_in = spread.sum(axis=0)
            hidden_spreads.append(spread)
            hidden_starts.append(spread * random.normal(size=spread.shape) / np.sqrt(fan_in))
            rows_in_use = np.ones(units + 1)

        # The network is bounded, so stable poles keep any run so. But a limit would stall the fit
        # of an integrator, whose pole the network shifts.
        poles = np.linalg.eigvals(matrix[self._state_rows, self._state_columns])
        is_limited = self._keep_stable and abs(poles).max() < _MAX_STABLE_POLE
        prior = Prior(
            self._problem,
            centre=self.flatten(matrix),
            spread=self.flatten(linear_spread, [*hidden_spreads, output_spread]),
            project=partial(self._limit_poles, _MAX_STABLE_POLE if is_limited else np.inf),
        )
        start = self.flatten(np.zeros_like(matrix), [*hidden_starts, np.zeros_like(output_spread)])
        return prior, start

    def change_basis(self, weights: np.ndarray, mean: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Return the linear part of these weights for the new states `(x - mean) @ basis`."""
        matrix = self._linear_part(weights)
        matrix[-1] += mean @ matrix[self._state_rows]
        matrix[-1, self._state_columns] -= mean
        matrix[self._state_rows] = np.linalg.solve(basis, matrix[self._state_rows])
        matrix[:, self._state_columns] = matrix[:, self._state_columns] @ basis
        return matrix

    def flatten(self, matrix: np.ndarray, layers: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Return the flat weights of a linear part and of the network's layers, or zeros for those.

        A hidden layer has its bias as its last row. The output layer's is that of `matrix`.
        """
        if not self._hidden_units:
            return matrix.ravel()
        layers = layers or [np.zeros(self._problem.weight_count - matrix.size)]
        bias, bypass_kernel = matrix[-1], matrix[:-1]
        return np.concatenate([array.ravel() for array in (*layers, bias, bypass_kernel)])

    def _linear_part(self, weights: np.ndarray) -> np.ndarray:
        """Return a copy of the linear part of flat weights."""
        matrix = weights[-self.entries_in_use.size :].reshape(self.entries_in_use.shape)
        if self._hidden_units:  # Then the bias is stored before the kernel.
            return np.roll(matrix, -1, axis=0)
        return matrix.copy()

    def _limit_poles(self, radius: float, weights: np.ndarray) -> np.ndarray:
        """Return the weights with the linear part's poles within `radius`, and away from -1."""
        matrix = self._linear_part(weights)
        poles, modes = np.linalg.eig(matrix[self._state_rows, self._state_columns])
        notch = 1 - _NOTCH_DEPTH * np.cos(np.angle(poles)) ** _NOTCH_POWER
        limits = np.where(poles.real < 0, notch, radius)
        pole_shifts = poles / np.maximum(abs(poles) / limits, 1) - poles
        change = modes * pole_shifts @ np.linalg.pinv(modes)
        matrix[self._state_rows, self._state_columns] += change.real
        return self.flatten(matrix, [weights[: -matrix.size]])
