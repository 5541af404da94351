"""What the recipes share that start a state-space model from a physical structure.

A general network seldom finds a sharp corner or an exact integrator by itself. Two ReLU units give
either corner exactly, so the result is an ordinary `StateSpace` with one output.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import EARLY_SAMPLES, EARLY_STEPS, Steps
from keras_rnnbook.sysid.estimation.priors import Prior
from keras_rnnbook.sysid.estimation.state_space_fit import StateSpaceFit
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.marquardt import Iterate
from keras_rnnbook.sysid.prediction.network import cut
from keras_rnnbook.sysid.preparation.records import Pair

_TRIAL_STEPS, _FIRST_RUN, _FIRST_DECAY = 8, 128, 1e-4


class Weights(NamedTuple):
    linear: np.ndarray  # from (u, x, 1) to (y, next x)
    hidden: np.ndarray  # from (u, x, 1) to the units
    last: np.ndarray  # from the units to (y, next x)

    @classmethod
    def zeros(cls, inputs: int, states: int, units: int) -> "Weights":
        reads = inputs + states + 1
        return cls(
            np.zeros((reads, 1 + states)), np.zeros((reads, units)), np.zeros((units, 1 + states))
        )


class Guess(NamedTuple):
    centre: Weights
    spread: Weights  # how far each weight is expected to move; zero if it stays
    states: list[np.ndarray]  # at each row of each part


class StructuredFit(StateSpaceFit):
    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        """Whether scaled records with one output give reason to try it."""
        raise NotImplementedError

    def guesses(self, parts: Sequence[Pair], units: int) -> Iterator[Guess]:
        """From records whose inputs are delayed already."""
        raise NotImplementedError

    def steps(self, iterations: int, weight_decay: float | str) -> Steps:
        (units,), least, first = self.network.cell.hidden_units, math.inf, self.position
        horizon = min(self.horizon, _FIRST_RUN)
        chosen = None
        for guess in self.guesses(self._delayed_parts(), units):
            prior, runs = self._prior(guess), self._runs(guess, horizon, EARLY_SAMPLES // 2)
            with suppress(FloatingPointError):
                *_, trial = islice(self._descend(prior, runs, first, _FIRST_DECAY), _TRIAL_STEPS)
                if trial.loss < least:
                    self.prior, chosen, least = prior, guess, trial.loss
                    self.goal = self._runs(guess, self.horizon)
                    self._accept(trial._replace(data=None))
            yield
        if chosen is None:
            raise FloatingPointError("No start ran without overflow.")
        while horizon < self.horizon / 2:
            runs = self._settled(self._runs(chosen, horizon, EARLY_SAMPLES), 2)
            for iterate in self._stage(self.prior, runs, self.position, EARLY_STEPS, _FIRST_DECAY):
                self._accept(iterate._replace(data=None))
                yield
            horizon *= 3
        self.goal = self._settled(self.goal, 3)
        self.position = Iterate(self.position.weights, self.position.loss, _FIRST_DECAY, 0)
        yield from self._refine(iterations, weight_decay)

    def _prior(self, guess: Guess) -> Prior:
        spread = guess.spread._replace(
            linear=guess.spread.linear * self.layout.live,
            hidden=guess.spread.hidden * self.layout.reads[:, None],
        )

        def packed(weights: Weights) -> np.ndarray:
            return self.layout.packed(weights.linear, [weights.hidden, weights.last])

        return Prior(self.problem, packed(guess.centre), packed(spread))

    def _runs(self, guess: Guess, horizon: int, samples: float = math.inf) -> Runs:
        """Runs that start from the guessed states."""
        found, delay = [], self.network.dead_time
        stride = horizon * max(math.ceil(self.samples / samples), 1)
        for (u, y), states in zip(self.parts, guess.states, strict=True):
            rows = np.arange(delay, len(y), stride)
            start = self.network.at_rest(u, rows)
            start[:, -self.order :] = states[rows - delay]
            found.append((start, *cut(u, y, rows, horizon)))
        return Runs.joined(found)._replace(free=True)


def responses(u: np.ndarray, poles: np.ndarray) -> np.ndarray:
    """`(time, poles, inputs)`: `x' = pole x + (1 - |pole|) u`, from rest at the first input."""
    size, poles = 1 << (2 * len(u)).bit_length(), poles.astype(complex)[:, None]
    impulses = (1 - abs(poles)) * poles ** np.arange(len(u))
    spectra = np.fft.fft(impulses, size).T[..., None] * np.fft.fft(u - u[0], size, axis=0)[:, None]
    moved = np.fft.ifft(spectra, axis=0)[: len(u) - 1]
    return np.pad(moved, [(1, 0), (0, 0), (0, 0)]) + (1 - abs(poles)) / (1 - poles) * u[0]
