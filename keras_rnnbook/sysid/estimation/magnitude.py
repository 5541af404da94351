"""Starts a state-space model as a linear plant whose sensor gives only a magnitude.

A linear fit learns little from `y = |z|`. But `y²` is a quadratic form in the plant's modes, so a
regression finds `z` for each of a grid of poles. The network is `relu(z) + relu(-z)`.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.estimation.structured import Guess, StructuredFit, Weights, responses
from keras_rnnbook.sysid.preparation.records import Pair

_FREQUENCIES, _DAMPINGS = np.geomspace(0.03, 2, 28), (0.05, 0.2, 0.7)
_REAL_POLES = np.array([0.3, 0.7, 0.9, 0.97])
_ROWS, _MOST_INPUTS, _TRIED = 2000, 3, 5
_SENSOR_POLE = 0.4  # of further states, which filter the magnitude
_GAIN = 0.8  # of the squared error that a linear sensor leaves


class Modes(NamedTuple):
    """`y ≈ |Re(Σ gains · responses) + bias| + zero`."""

    error: float
    linear_error: float  # of the same modes without the magnitude
    poles: np.ndarray  # one of a complex pair, and perhaps a real one
    gains: np.ndarray  # (poles, inputs)
    bias: float
    zero: float


class MagnitudeFit(StructuredFit):
    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        if parts[0][0].shape[1] > _MOST_INPUTS:
            return False
        found = _search(parts, 1.0, real=True)
        return found[0].error < _GAIN * min(modes.linear_error for modes in found)

    def guesses(self, parts: Sequence[Pair], units: int) -> Iterator[Guess]:
        shift = self.random.uniform(0.93, 1.07)
        for modes in _search(parts, shift, real=self.order >= 3)[:_TRIED]:
            guess = self._rectified(parts, modes, units)
            self._add_sensor(guess, parts, modes.zero)
            yield guess

    def _rectified(self, parts: Sequence[Pair], modes: Modes, units: int) -> Guess:
        """The states are the real and imaginary parts of the pair's mode, then the real mode."""
        inputs, count = parts[0][0].shape[1], len(modes.poles) + 1
        centre, spread = (Weights.zeros(inputs, self.order, units) for _ in range(2))
        rows, columns = slice(inputs, inputs + count), slice(1, 1 + count)
        states = [_parts((responses(u, modes.poles) * modes.gains).sum(axis=2)) for u, _ in parts]
        size = np.sqrt(np.mean(np.concatenate(states) ** 2, axis=0)).clip(1e-6)

        pair = modes.poles[0]
        transition = np.diag(np.r_[pair, modes.poles].real)
        transition[0, 1], transition[1, 0] = pair.imag, -pair.imag
        centre.linear[rows, columns] = size[:, None] * transition / size
        centre.linear[:inputs, columns] = _parts(modes.gains.T * (1 - abs(modes.poles))) / size

        # The first two units give the magnitude. Any others start at random, and silent.
        z = np.zeros(len(centre.hidden))
        z[rows], z[-1] = size * [1, 0, 1][:count], modes.bias
        centre.hidden[:, :2] = np.outer(z, [1, -1])
        centre.hidden[:, 2:] = self.random.normal(0, 0.5, (len(z), units - 2))
        centre.last[:2, 0], centre.linear[-1, 0] = 1, modes.zero
        spread.linear[:], spread.hidden[:], spread.last[:] = 0.2, 0.5, 0.02
        spread.last[:, 0] = spread.linear[:, 0] = 0.5
        return Guess(centre, spread, [x / size for x in states])

    def _add_sensor(self, guess: Guess, parts: Sequence[Pair], zero: float) -> None:
        """Makes each further state a first-order lag of the magnitude."""
        inputs, first = parts[0][0].shape[1], guess.states[0].shape[1]
        for state in range(first, self.order):
            pole = _SENSOR_POLE ** (1 / (state - first + 1))
            guess.centre.linear[inputs + state, 1 + state] = pole
            guess.centre.last[:2, 1 + state] = 1 - pole
            guess.centre.linear[-1, 1 + state] = (1 - pole) * zero
        for i, (_, y) in enumerate(parts):
            lags = np.nan_to_num(y).repeat(self.order - first, axis=1)
            guess.states[i] = np.c_[guess.states[i], lags]


def _parts(modes: np.ndarray) -> np.ndarray:
    return np.c_[modes[:, 0].real, modes[:, 0].imag, modes[:, 1:].real]


def _search(parts: Sequence[Pair], shift: float, real: bool) -> list[Modes]:
    """The best first. `shift` moves the grid of frequencies, so that each start differs."""
    pairs = [w * (1j * np.sqrt(1 - d**2) - d) for w, d in product(shift * _FREQUENCIES, _DAMPINGS)]
    poles, rows = np.r_[np.exp(pairs), _REAL_POLES], _ROWS // len(parts) + 20
    x = np.concatenate([responses(u[:rows], poles) for u, _ in parts])
    y = np.concatenate([y[:rows, 0] for _, y in parts])
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    extras = [[len(pairs) + j] for j in range(len(_REAL_POLES))] if real else [[]]
    chosen = ([i, *extra] for i, extra in product(range(len(pairs)), extras))
    return sorted(
        (_modes(x[:, own], y, poles[own]) for own in chosen), key=lambda modes: modes.error
    )


def _modes(x: np.ndarray, y: np.ndarray, poles: np.ndarray) -> Modes:
    inputs, zero = x.shape[2], float(y.min())
    table = np.c_[x[:, 0].real, -x[:, 0].imag, x[:, 1:].real.reshape(len(x), -1), np.ones(len(x))]
    turn = subspace.whitening(np.r_[table, -table])
    table = table @ turn
    i, j = np.triu_indices(table.shape[1])
    form = np.zeros((table.shape[1],) * 2)
    form[i, j] = subspace.ridge(table[:, i] * table[:, j], (y - zero) ** 2)
    weights = np.linalg.eigh(form + form.T)[1][:, -1]
    for _ in range(3):  # With the signs known, it is a linear problem.
        weights = subspace.ridge(table, np.sign(table @ weights) * (y - zero))
    error = np.mean((abs(table @ weights) + zero - y) ** 2)
    linear_error = np.mean((table @ subspace.ridge(table, y) - y) ** 2)
    *gains, bias = turn @ weights
    real, imaginary, *others = np.reshape(gains, (-1, inputs))
    return Modes(error, linear_error, poles, np.array([real + 1j * imaginary, *others]), bias, zero)
