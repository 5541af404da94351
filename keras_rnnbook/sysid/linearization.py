"""The linear model that holds near an operating point, in the user's units."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.cells.base import get_state_sizes
from keras_rnnbook.sysid.least_squares.loop import get_flat_weights, unflatten_weights
from keras_rnnbook.sysid.prediction.network import PlantNetwork

_SETTLING_STEPS = 2048
_NEWTON_STEPS = 12
# These two are in standard deviations.
_DIVERGED_STATE = 1e3
_STEADY_TOLERANCE = 1e-6


class Matrices(NamedTuple):
    """The matrices of a linear state-space model."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


class Linearization(Matrices):
    """A model near an operating point, as the tuple `(A, B, C, D)`.

    The deviations from the point follow `x_{t+1} = A x_t + B u_t` and `y_t = C x_t + D u_t`.

    Attributes:
        u: The inputs at that point, `(inputs,)`.
        y: The outputs at that point, `(outputs,)`.
        steady: Whether the model would stay there.
    """

    u: np.ndarray
    y: np.ndarray
    steady: bool

    def step_response(self, steps: int = 100) -> np.ndarray:
        """Return the response to a unit step in each input at time step 0.

        Args:
            steps: How many time steps to compute.

        Returns:
            The deviations of the outputs, `(steps, inputs, outputs)`.

        Raises:
            ValueError: If `steps` is not a positive integer.
        """
        x = np.zeros_like(self.B)
        outputs = []
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(_checks.integer("steps", steps)):
                outputs.append((self.C @ x + self.D).T)
                x = self.A @ x + self.B
        return np.array(outputs)

    def frequency_response(self, frequencies: ArrayLike) -> np.ndarray:
        """Return the transfer function at some frequencies.

        Args:
            frequencies: Radians a time step, `(frequencies,)`.

        Returns:
            The complex gains, `(frequencies, inputs, outputs)`.
        """
        gains = []
        for z in np.exp(1j * np.ravel(frequencies)):
            x = np.linalg.solve(z * np.eye(len(self.A)) - self.A, self.B)
            gains.append((self.C @ x + self.D).T)
        return np.array(gains)


def linearize_network(
    network: PlantNetwork, u: np.ndarray, y: np.ndarray | None, input_count: int
) -> Linearization:
    """Linearise at the state that the scaled `u` and `y` leave if they are held for long.

    Without `y`, that is the steady state for `u`. `input_count` is 0 for a model without inputs.
    """
    output_count = network.output_count
    held_u = np.tile(u, (network.warmup, 1))
    held_y = np.tile(np.zeros(output_count) if y is None else y, (network.warmup, 1))
    state = network.state_after(held_u, held_y)[0]
    if y is None:
        state = _find_steady_state(network, state, u)
    next_state, jacobian = _step_with_jacobian(network, state, u)

    # The cell's state begins with its outputs, and the Jacobian's last columns are the inputs.
    entries, state_scale = _entries_in_use(network)
    rows = [*entries, *range(output_count)]
    columns = [*entries, *range(len(state), len(state) + input_count)]
    row_scale = np.r_[state_scale, network.y_scaling.scale.numpy()]
    column_scale = np.r_[state_scale, network.u_scaling.scale.numpy()[:input_count]]
    matrix = jacobian[np.ix_(rows, columns)] * row_scale[:, None] / column_scale

    n = len(entries)
    result = Linearization(matrix[:n, :n], matrix[:n, n:], matrix[n:, :n], matrix[n:, n:])
    result.u = network.u_scaling.to_user_units(u)[:input_count]
    result.y = network.y_scaling.to_user_units(next_state[:output_count])
    drift = (next_state - state)[_feedback_entries(network)]
    result.steady = bool(abs(drift).max() < _STEADY_TOLERANCE)
    return result


def _feedback_entries(network: PlantNetwork) -> slice:
    """Return where the feedback line lies in the cell's state."""
    sizes = get_state_sizes(network.cell)
    return slice(sum(sizes[:-1]), sum(sizes))


def _entries_in_use(network: PlantNetwork) -> tuple[list[int], list[float]]:
    """Return the entries of the cell's state that some tap reaches, and the scale of each.

    A delay line holds every channel as far back as any channel is read, so it may hold more.
    """
    input_line, feedback_line = network.cell.delay_lines
    if network.has_filter:  # A hidden state has no units of the user's.
        feedback_scale = np.ones(feedback_line.channels)
    else:
        feedback_scale = network.y_scaling.scale.numpy()
    lines = [
        (input_line, network.output_count, network.u_scaling.scale.numpy()),
        (feedback_line, _feedback_entries(network).start, feedback_scale),
    ]
    entries = []
    scales = []
    for line, first_entry, scale in lines:
        reached = {(depth, channel) for lag, channel in line.taps for depth in range(lag)}
        for depth, channel in sorted(reached):
            entries.append(first_entry + depth * line.channels + channel)
            scales.append(scale[channel])
    return entries, scales


def _find_steady_state(network: PlantNetwork, state: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Return where the model settles. Newton's method goes on to a slow or unstable point."""
    feedback = _feedback_entries(network)
    held_u = np.tile(u, (1, _SETTLING_STEPS, 1))
    weights = get_flat_weights(network.cell)
    settled = network.problem.loop.states(weights, state[None], held_u)[0, -1]
    state = state.copy()
    if abs(settled).max() < _DIVERGED_STATE:
        state[feedback] = settled[feedback]

    best_state = state
    least_drift = np.inf
    for _ in range(_NEWTON_STEPS):
        next_state, jacobian = _step_with_jacobian(network, state, u)
        drift = (next_state - state)[feedback]
        if not (abs(drift).max() < least_drift and abs(state).max() < _DIVERGED_STATE):
            break
        best_state = state.copy()
        least_drift = abs(drift).max()
        slope = np.eye(len(drift)) - jacobian[feedback, feedback]
        state[feedback] += np.linalg.lstsq(slope, drift, rcond=None)[0]
    return best_state


def _step_with_jacobian(
    network: PlantNetwork, state: np.ndarray, u: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the next state in float64, and its derivative by the state and then the inputs."""
    cell = network.cell
    weights = unflatten_weights(cell, get_flat_weights(cell))
    # With a copy of the point for each entry of the state, one backward pass is enough.
    points = tf.constant(np.tile(np.r_[state, u], (len(state), 1)))
    with tf.GradientTape() as tape:
        tape.watch(points)
        *state_tensors, inputs = tf.split(points, [*get_state_sizes(cell), len(u)], axis=1)
        next_states = tf.concat(cell.step(weights, inputs, state_tensors), axis=1)
    jacobian = tape.gradient(next_states, points, tf.eye(len(state), dtype="float64"))
    return next_states[0].numpy(), jacobian.numpy()
