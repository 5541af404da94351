"""Starts a state-space model as a linear plant whose sensor gives only a magnitude.

A linear fit learns little from `y = |z|`. But `y²` is a quadratic form in the plant's modes, so a
regression finds `z` for each of a grid of poles. The network is `relu(z) + relu(-z)`.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.structured import (
    CONSTANT_ROW,
    CORNER_UNITS,
    HIDDEN_SPREAD,
    OUTPUT_COLUMN,
    InitialGuess,
    StructuredFit,
    StructureWeights,
    first_order_responses,
)
from keras_rnnbook.sysid.estimation.subspace import regress
from keras_rnnbook.sysid.preparation.signals import Pair, whitening_matrix

# The grid of poles: each complex pair is tried with each real pole.
_FREQUENCIES = np.geomspace(0.03, 2, 28)  # radians a step
_DAMPING_RATIOS = (0.05, 0.2, 0.7)
_REAL_POLES = np.array([0.3, 0.7, 0.9, 0.97])
_FREQUENCY_JITTER = (0.93, 1.07)  # A random factor on the grid makes each start differ.
# The search reads so many steps, shared between the parts, and a few more from each.
_SEARCH_STEPS = 2000
_EXTRA_STEPS_PER_PART = 20
_SIGN_ITERATIONS = 3
_GUESSES = 5
_MAX_INPUTS = 3  # The quadratic form grows with the square of their number.
_MAX_ERROR_RATIO = 0.8  # to the squared error of a linear sensor, for the structure to be tried
_SENSOR_POLE = 0.4  # of the first further state, which filters the magnitude
_MIN_STATE_SCALE = 1e-6
# How far the weights are expected to move.
_SPREAD_TO_OUTPUT = 0.5
_LINEAR_SPREAD_TO_STATES = 0.2
_NETWORK_SPREAD_TO_STATES = 0.02


class ModeRegression(NamedTuple):
    """The fit `y ≈ |Re(Σ gains · responses) + bias| + zero_level` for one choice of poles."""

    error: float  # mean squared
    linear_error: float  # of the same modes without the magnitude
    poles: np.ndarray  # one of a complex pair, and perhaps a real one
    gains: np.ndarray  # (poles, inputs)
    bias: float
    zero_level: float


class MagnitudeFit(StructuredFit):
    """A fit that starts from the absolute value of a resonance."""

    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        if parts[0][0].shape[1] > _MAX_INPUTS:
            return False
        regressions = _search_poles(parts, frequency_factor=1.0, with_real_pole=True)
        linear_error = min(modes.linear_error for modes in regressions)
        return regressions[0].error < _MAX_ERROR_RATIO * linear_error

    def initial_guesses(self, parts: Sequence[Pair], units: int) -> Iterator[InitialGuess]:
        factor = self.random.uniform(*_FREQUENCY_JITTER)
        for modes in _search_poles(parts, factor, with_real_pole=self.order >= 3)[:_GUESSES]:
            guess = self._guess_modes(parts, modes, units)
            self._add_sensor_lags(guess, parts, modes.zero_level)
            yield guess

    def _guess_modes(
        self, parts: Sequence[Pair], modes: ModeRegression, units: int
    ) -> InitialGuess:
        """Return a guess whose first states are the modes, as `_to_real_states` orders them."""
        input_count = parts[0][0].shape[1]
        count = len(modes.poles) + 1
        rows = slice(input_count, input_count + count)
        columns = slice(1, 1 + count)
        centre = StructureWeights.zeros(input_count, self.order, units)
        spread = StructureWeights.zeros(input_count, self.order, units)
        states = []
        for u, _ in parts:
            responses = first_order_responses(u, modes.poles) * modes.gains
            states.append(_to_real_states(responses.sum(axis=2)))
        scale = np.sqrt(np.mean(np.concatenate(states) ** 2, axis=0)).clip(_MIN_STATE_SCALE)

        complex_pole = modes.poles[0]
        transition = np.diag(np.r_[complex_pole, modes.poles].real)
        transition[0, 1] = complex_pole.imag
        transition[1, 0] = -complex_pole.imag
        input_gains = _to_real_states(modes.gains.T * (1 - abs(modes.poles)))
        centre.linear[rows, columns] = scale[:, None] * transition / scale
        centre.linear[:input_count, columns] = input_gains / scale

        # The corner units give the magnitude. The others start at random, and add nothing yet.
        z = np.zeros(len(centre.hidden))
        z[rows] = scale * [1, 0, 1][:count]  # It sums the real parts.
        z[CONSTANT_ROW] = modes.bias
        centre.hidden[:, :CORNER_UNITS] = np.outer(z, [1, -1])
        spare_shape = len(z), units - CORNER_UNITS
        centre.hidden[:, CORNER_UNITS:] = self.random.normal(0, HIDDEN_SPREAD, spare_shape)
        centre.output[:CORNER_UNITS, OUTPUT_COLUMN] = 1
        centre.linear[CONSTANT_ROW, OUTPUT_COLUMN] = modes.zero_level

        spread.hidden[:] = HIDDEN_SPREAD
        spread.linear[:] = _LINEAR_SPREAD_TO_STATES
        spread.output[:] = _NETWORK_SPREAD_TO_STATES
        spread.linear[:, OUTPUT_COLUMN] = _SPREAD_TO_OUTPUT
        spread.output[:, OUTPUT_COLUMN] = _SPREAD_TO_OUTPUT
        return InitialGuess(centre, spread, [x / scale for x in states])

    def _add_sensor_lags(
        self, guess: InitialGuess, parts: Sequence[Pair], zero_level: float
    ) -> None:
        """Make each further state a first-order lag of the magnitude, slower than the last."""
        input_count = parts[0][0].shape[1]
        first = guess.states[0].shape[1]
        for state in range(first, self.order):
            pole = _SENSOR_POLE ** (1 / (state - first + 1))
            column = 1 + state
            guess.centre.linear[input_count + state, column] = pole
            guess.centre.output[:CORNER_UNITS, column] = 1 - pole
            guess.centre.linear[CONSTANT_ROW, column] = (1 - pole) * zero_level
        for i, (_, y) in enumerate(parts):
            lagged = np.nan_to_num(y).repeat(self.order - first, axis=1)
            guess.states[i] = np.c_[guess.states[i], lagged]


def _to_real_states(modes: np.ndarray) -> np.ndarray:
    """Return the real and the imaginary part of the first mode, followed by any real mode."""
    return np.c_[modes[:, 0].real, modes[:, 0].imag, modes[:, 1:].real]


def _search_poles(
    parts: Sequence[Pair], frequency_factor: float, with_real_pole: bool
) -> list[ModeRegression]:
    """Return a regression for each point of the grid of poles, the best first."""
    grid = product(frequency_factor * _FREQUENCIES, _DAMPING_RATIOS)
    exponents = [frequency * (1j * np.sqrt(1 - ratio**2) - ratio) for frequency, ratio in grid]
    poles = np.r_[np.exp(exponents), _REAL_POLES]
    steps = _SEARCH_STEPS // len(parts) + _EXTRA_STEPS_PER_PART
    responses = np.concatenate([first_order_responses(u[:steps], poles) for u, _ in parts])
    outputs = np.concatenate([y[:steps, 0] for _, y in parts])
    is_measured = ~np.isnan(outputs)
    responses = responses[is_measured]
    outputs = outputs[is_measured]

    index_ranges = [range(len(exponents))]
    if with_real_pole:
        index_ranges.append(range(len(exponents), len(poles)))
    regressions = []
    for indices in map(list, product(*index_ranges)):
        regressions.append(_regress_magnitude(responses[:, indices], outputs, poles[indices]))
    return sorted(regressions, key=lambda modes: modes.error)


def _regress_magnitude(responses: np.ndarray, y: np.ndarray, poles: np.ndarray) -> ModeRegression:
    """Fit `y` as the magnitude of a sum of the `responses`, which are `(time, poles, inputs)`."""
    steps, _, input_count = responses.shape
    zero_level = float(y.min())
    magnitude = y - zero_level
    real_modes = responses[:, 1:].real.reshape(steps, -1)
    x = np.c_[responses[:, 0].real, -responses[:, 0].imag, real_modes, np.ones(steps)]
    whitening = whitening_matrix(np.r_[x, -x])  # The mirror image keeps the constant in it.
    x = x @ whitening

    # The square is a quadratic form of rank one, whose leading eigenvector gives the signs.
    i, j = np.triu_indices(x.shape[1])
    quadratic_form = np.zeros((x.shape[1], x.shape[1]))
    quadratic_form[i, j] = regress(x[:, i] * x[:, j], magnitude**2)
    weights = np.linalg.eigh(quadratic_form + quadratic_form.T)[1][:, -1]
    for _ in range(_SIGN_ITERATIONS):  # With the signs known, it is a linear problem.
        weights = regress(x, np.sign(x @ weights) * magnitude)

    *flat_gains, bias = whitening @ weights
    real_part, imaginary_part, *real_gains = np.reshape(flat_gains, (-1, input_count))
    return ModeRegression(
        error=np.mean((abs(x @ weights) + zero_level - y) ** 2),
        linear_error=np.mean((x @ regress(x, y) - y) ** 2),
        poles=poles,
        gains=np.array([real_part + 1j * imaginary_part, *real_gains]),
        bias=bias,
        zero_level=zero_level,
    )
