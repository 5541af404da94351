"""The linear model that holds near an operating point, in the user's units."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.cells.base import get_state_sizes
from keras_rnnbook.sysid.least_squares import loop
from keras_rnnbook.sysid.prediction.network import Network

_SETTLING_STEPS, _NEWTON_STEPS = 2048, 12
_FAR = 1e3  # standard deviations, past which a state has run away


class Matrices(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


class Linearization(Matrices):
    """`x' = A x + B u` and `y = C x + D u` for deviations from a point: the tuple `(A, B, C, D)`.

    Attributes:
        u, y: The inputs and outputs at that point.
        steady: Whether the model would stay there.
    """

    u: np.ndarray
    y: np.ndarray
    steady: bool

    def step_response(self, steps: int = 100) -> np.ndarray:
        """`(steps, inputs, outputs)`, after a unit step in each input at step 0."""
        x, found = np.zeros_like(self.B), []
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(_checks.integer("steps", steps)):
                found.append((self.C @ x + self.D).T)
                x = self.A @ x + self.B
        return np.array(found)

    def frequency_response(self, frequencies: ArrayLike) -> np.ndarray:
        """Complex gains `(frequencies, inputs, outputs)`, at frequencies in radians a step."""
        shifts = np.exp(1j * np.ravel(frequencies))
        x = (np.linalg.solve(z * np.eye(len(self.A)) - self.A, self.B) for z in shifts)
        return np.array([(self.C @ response + self.D).T for response in x])


def linearize(network: Network, u: np.ndarray, y: np.ndarray | None, inputs: int) -> Linearization:
    """At scaled `u` and `y`, each held for long. Without `y`, at the steady state for `u`."""
    outputs, delayed, _ = get_state_sizes(network.cell)
    held = (np.tile(x, (network.warmup, 1)) for x in (u, np.zeros(outputs) if y is None else y))
    state, fed = (
        network.state_after(*held)[0],
        slice(outputs + delayed, sum(get_state_sizes(network.cell))),
    )
    state = _steady(network, state, u, fed) if y is None else state
    after, slopes = _step(network, state, u)

    # A line holds every channel as far back as any is read. Only what some tap reaches is state.
    places, units, (u_scale, y_scale) = [], [], (x.scale.numpy() for x in (network.u, network.y))
    scales = u_scale, np.ones(len(state[fed])) if network.has_filter else y_scale
    for line, start, scale in zip(
        network.cell.delay_lines, (outputs, fed.start), scales, strict=True
    ):
        for k, channel in sorted({(k, channel) for lag, channel in line.taps for k in range(lag)}):
            places.append(start + k * line.channels + channel)
            units.append(scale[channel])
    rows, columns = [*places, *range(outputs)], [*places, *range(len(state), len(state) + inputs)]
    matrix = slopes[np.ix_(rows, columns)] * np.r_[units, y_scale][:, None]
    matrix, n = matrix / np.r_[units, u_scale[:inputs]], len(places)
    result = Linearization(matrix[:n, :n], matrix[:n, n:], matrix[n:, :n], matrix[n:, n:])
    result.u = network.u.exactly(u, back=True)[:inputs]
    result.y = network.y.exactly(after[:outputs], back=True)
    result.steady = bool(abs(after - state)[fed].max() < 1e-6)
    return result


def _steady(network: Network, state: np.ndarray, u: np.ndarray, fed: slice) -> np.ndarray:
    """Where the model settles. Newton's method goes on to a point that is slow or unstable."""
    drive = np.tile(u, (1, _SETTLING_STEPS, 1))
    last = network.problem.loop.states(loop.flatten(network.cell), state[None], drive)[0, -1]
    state[fed] = (last if abs(last).max() < _FAR else state)[fed]
    best, least = state, np.inf
    for _ in range(_NEWTON_STEPS):
        after, slopes = _step(network, state, u)
        if not (abs(drift := (after - state)[fed]).max() < least and abs(state).max() < _FAR):
            break
        best, least, state = state, abs(drift).max(), state.copy()
        state[fed] += np.linalg.lstsq(np.eye(len(drift)) - slopes[fed, fed], drift, rcond=None)[0]
    return best


def _step(network: Network, state: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In float64, the next state, and its derivative by the state and then the input."""
    cell = network.cell
    with tf.GradientTape() as tape:
        tape.watch(rows := tf.constant(np.tile(np.r_[state, u], (len(state), 1))))
        *pieces, x = tf.split(rows, [*get_state_sizes(cell), len(u)], axis=1)
        after = tf.concat(cell.step(loop.unflatten(cell, loop.flatten(cell)), x, pieces), axis=1)
    return after[0].numpy(), tape.gradient(after, rows, tf.eye(len(state), dtype="float64")).numpy()
