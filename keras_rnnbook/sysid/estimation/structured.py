"""The base of the fits that start a state-space model from a physical structure.

A general network seldom finds a sharp corner or an exact integrator by itself. Two ReLU units give
either corner exactly, so the result is an ordinary `StateSpace` with one output.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import EARLY_ITERATIONS, EARLY_SAMPLES, Iterations
from keras_rnnbook.sysid.estimation.priors import Prior
from keras_rnnbook.sysid.estimation.state_space_fit import StateSpaceFit
from keras_rnnbook.sysid.least_squares.runs import Runs
from keras_rnnbook.sysid.least_squares.solver import Iterate, WeightDecay, minimize
from keras_rnnbook.sysid.preparation.signals import Pair, cut_runs

# The first hidden units form the corner. The others start with random weights of this spread.
CORNER_UNITS = 2
HIDDEN_SPREAD = 0.5
# These index the matrices of `StructureWeights`.
CONSTANT_ROW = -1
OUTPUT_COLUMN = 0

_SCREENING_ITERATIONS = 8  # that each guess gets before the best one is chosen
_FIRST_HORIZON = 128
_HORIZON_GROWTH = 3
_EARLY_DECAY = 1e-4


class StructureWeights(NamedTuple):
    """The weights of a state-space cell with one output and one hidden layer."""

    linear: np.ndarray  # from (u, x, 1) to (y, next x)
    hidden: np.ndarray  # from (u, x, 1) to the hidden units
    output: np.ndarray  # from the hidden units to (y, next x)

    @classmethod
    def zeros(cls, input_count: int, order: int, units: int) -> Self:
        """Return zeros for so many inputs, states and hidden units."""
        rows = input_count + order + 1
        columns = 1 + order
        return cls(np.zeros((rows, columns)), np.zeros((rows, units)), np.zeros((units, columns)))


class InitialGuess(NamedTuple):
    """A prior on the weights, and the states that go with its centre."""

    centre: StructureWeights
    spread: StructureWeights  # how far each weight is expected to move; zero if it is fixed
    states: list[np.ndarray]  # (time, states) for each part


class StructuredFit(StateSpaceFit):
    """A fit that starts from the best of a subclass's initial guesses."""

    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        """Return whether scaled records with one output give reason to try this structure."""
        raise NotImplementedError

    def initial_guesses(self, parts: Sequence[Pair], units: int) -> Iterator[InitialGuess]:
        """Yield guesses for so many hidden units, from parts whose inputs are already delayed."""
        raise NotImplementedError

    def start(self, iterations: int, weight_decay: WeightDecay) -> Iterations:
        (units,) = self.network.cell.hidden_units
        horizon = min(self.horizon, _FIRST_HORIZON)
        start = self.deviations.weights
        best_guess = None
        for guess in self.initial_guesses(self._parts_as_tapped(), units):
            prior = self._make_prior(guess)
            runs = self._make_runs(guess, horizon, EARLY_SAMPLES // 2)
            with suppress(FloatingPointError):
                iterates = minimize(prior, runs, start, _EARLY_DECAY)
                *_, result = islice(iterates, _SCREENING_ITERATIONS)
                if result.loss < self.best.loss:
                    best_guess = guess
                    self.prior = prior
                    self.full_runs = self._make_runs(guess, self.horizon)
                    self._accept(result)
            yield
        if best_guess is None:
            raise FloatingPointError("No start ran without overflow.")

        while horizon < self.horizon / 2:
            yield from self._fit_early_stage(best_guess, horizon)
            horizon *= _HORIZON_GROWTH
        self.full_runs = self._fit_initial_states(self.full_runs, steps=3)
        self.deviations = Iterate(
            self.deviations.weights, self.deviations.loss, _EARLY_DECAY, complexity=0
        )
        yield from self._fit_full_runs(iterations, weight_decay)

    def _fit_early_stage(self, guess: InitialGuess, horizon: int) -> Iterations:
        """Run one stage on a sample of runs that are shorter than the full ones."""
        runs = self._fit_initial_states(self._make_runs(guess, horizon, EARLY_SAMPLES), steps=2)
        stage = self._run_stage(self.prior, runs, self.deviations, EARLY_ITERATIONS, _EARLY_DECAY)
        for iterate in stage:
            self._accept(iterate)
            yield

    def _make_prior(self, guess: InitialGuess) -> Prior:
        """Return the guess's prior, with the weights on constant columns fixed."""
        centre = self.layout.flatten(
            guess.centre.linear, [guess.centre.hidden, guess.centre.output]
        )
        linear_spread = guess.spread.linear * self.layout.entries_in_use
        hidden_spread = guess.spread.hidden * self.layout.rows_in_use[:, None]
        spread = self.layout.flatten(linear_spread, [hidden_spread, guess.spread.output])
        return Prior(self.problem, centre, spread)

    def _make_runs(self, guess: InitialGuess, horizon: int, max_samples: float = math.inf) -> Runs:
        """Return runs that start from the guessed states, spread evenly over the parts."""
        dead_time = self.network.dead_time
        stride = horizon * max(math.ceil(self.samples / max_samples), 1)
        groups = []
        for (u, y), states in zip(self.parts, guess.states, strict=True):
            origins = np.arange(dead_time, len(y), stride)
            initial_states = self.network.states_at_rest(u, origins)
            initial_states[:, -self.order :] = states[origins - dead_time]
            groups.append(Runs(initial_states, *cut_runs(u, y, origins, horizon)))
        return Runs.concatenate(groups, multiple_shooting=True)


def first_order_responses(u: np.ndarray, poles: np.ndarray) -> np.ndarray:
    """Return the complex `x` of `next x = pole x + (1 - |pole|) u`, as `(time, poles, inputs)`.

    Each starts at its steady state for the first input.
    """
    poles = poles.astype(complex)[:, None]
    gains = 1 - abs(poles)
    fft_size = 1 << (2 * len(u)).bit_length()
    impulse_spectra = np.fft.fft(gains * poles ** np.arange(len(u)), fft_size).T
    input_spectra = np.fft.fft(u - u[0], fft_size, axis=0)
    changes = np.fft.ifft(impulse_spectra[..., None] * input_spectra[:, None], axis=0)
    delayed_changes = np.pad(changes[: len(u) - 1], [(1, 0), (0, 0), (0, 0)])
    return delayed_changes + gains / (1 - poles) * u[0]
