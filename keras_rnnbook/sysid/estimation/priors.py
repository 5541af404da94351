"""Where a state-space model's weights are expected to lie, and how widely."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.least_squares.causal_model import Equations
from keras_rnnbook.sysid.least_squares.runs import FreeRuns, Runs

_SLOWEST = 0.995  # A slower pole may be an integrator's.


class Prior(NamedTuple):
    """The problem in `v`, for weights `centre + spread * v`. A decay draws them to the centre."""

    problem: FreeRuns
    centre: np.ndarray
    spread: np.ndarray  # zero for a weight that stays
    allowed: Callable[[np.ndarray], np.ndarray] = np.asarray  # the nearest weights that are

    def weights(self, v: np.ndarray) -> np.ndarray:
        return self.allowed(self.centre + self.spread * v)

    def residuals(self, v: np.ndarray, runs: Runs) -> np.ndarray:
        return self.problem.residuals(self.weights(v), runs)

    @np.errstate(all="ignore")
    def equations(self, v: np.ndarray, runs: Runs) -> Equations:
        found, spread = self.problem.equations(self.weights(v), runs), self.spread
        follow = found.follow
        return found._replace(
            gradient=spread * found.gradient,
            curvature=spread * found.curvature * spread[:, None],
            follow=follow and (lambda step, share: follow(spread * step, share)),
        )


class Layout:
    """Moves between a cell's flat weights and its linear part, from `(u, x, 1)` to `(y, x')`."""

    def __init__(
        self, problem: FreeRuns, inputs: np.ndarray, outputs: np.ndarray, stable: bool
    ) -> None:
        """`inputs` and `outputs` say which columns vary. No weight touches the others."""
        self.problem, self.hidden, self.outputs = problem, problem.cell.hidden_units, len(outputs)
        states = np.ones(problem.cell.states)
        self.reads = np.r_[inputs, states, 1]
        self.live = np.outer(self.reads, np.r_[outputs, states])
        self.stable = stable
        self.x = slice(len(inputs), -1)

    def linear(self, matrix: np.ndarray) -> Prior:
        """With the network held at zero."""
        prior = Prior(self.problem, self.packed(matrix), self.packed(self.live))
        return prior._replace(allowed=partial(self._within, 1 if self.stable else np.inf))

    def nonlinear(
        self, matrix: np.ndarray, paces: np.ndarray, random: np.random.Generator
    ) -> tuple[Prior, np.ndarray]:
        """Also a random start, at which the network adds nothing yet.

        A weight is expected to be about as large as the steps of the state that it moves, `paces`.
        """
        linear = self.live * np.r_[np.ones(self.outputs), paces.clip(1e-3, 1)]
        reads = [self.reads, *(np.ones(units + 1) for units in self.hidden[:-1])]
        hidden = [np.outer(x, np.ones(units)) for x, units in zip(reads, self.hidden, strict=True)]
        last = np.tile(linear[-1], (self.hidden[-1], 1))
        drawn = [x * random.normal(size=x.shape) / np.sqrt(x.sum(axis=0)) for x in hidden]
        prior = Prior(self.problem, self.packed(matrix), self.packed(linear, [*hidden, last]))
        # The network is bounded, so stable poles keep any run so. But a limit would stall the fit
        # of an integrator, whose pole the network shifts.
        slowest = abs(np.linalg.eigvals(matrix[self.x, self.outputs :])).max()
        radius = _SLOWEST if self.stable and slowest < _SLOWEST else np.inf
        prior = prior._replace(allowed=partial(self._within, radius))
        return prior, self.packed(0 * linear, [*drawn, 0 * last])

    def transformed(self, weights: np.ndarray, mean: np.ndarray, turn: np.ndarray) -> np.ndarray:
        """The linear part for the states `(x - mean) @ turn`."""
        matrix, after = self._matrix(weights), slice(self.outputs, None)
        matrix[-1] += mean @ matrix[self.x]
        matrix[-1, after] -= mean
        matrix[self.x] = np.linalg.solve(turn, matrix[self.x])
        matrix[:, after] = matrix[:, after] @ turn
        return matrix

    def _within(self, radius: float, weights: np.ndarray) -> np.ndarray:
        """With its poles drawn within `radius`, and away from -1.

        A spare state tends to go there, as it then takes the difference of a smooth input.
        """
        matrix = self._matrix(weights)
        poles, modes = np.linalg.eig(a := matrix[self.x, self.outputs :])
        limits = np.where(poles.real < 0, 1 - 0.05 * np.cos(np.angle(poles)) ** 16, radius)
        moves = poles / np.maximum(abs(poles) / limits, 1) - poles
        a += (modes * moves @ np.linalg.pinv(modes)).real
        return self.packed(matrix, [weights[: -matrix.size]])

    def packed(self, matrix: np.ndarray, network: Sequence[np.ndarray] = ()) -> np.ndarray:
        """The network's layers have their biases as last rows, but the last one's is `matrix`'s."""
        if not self.hidden:
            return matrix.ravel()
        zeros = [np.zeros(self.problem.size - matrix.size)]
        return np.concatenate([x.ravel() for x in (*(network or zeros), matrix[-1], matrix[:-1])])

    def _matrix(self, weights: np.ndarray) -> np.ndarray:
        matrix = weights[-self.live.size :].reshape(self.live.shape)
        return np.roll(matrix, -1 if self.hidden else 0, axis=0)
