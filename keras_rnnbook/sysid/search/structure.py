"""First guesses at a plant's dead times and order, from linear regressions on its records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.data.ridge import add_penalty
from keras_rnnbook.sysid.estimation.subspace import SubspaceProjection, fill_missing_outputs
from keras_rnnbook.sysid.preparation.signals import Pair, count_steps, stack_lags

_MAX_DEAD_TIME = 200
_MAX_LAGS = 12
_MAX_STATES = 12
# The size of the regressions is limited by these, and by the records.
_MAX_SAMPLES = 8192
_MAX_INPUT_REGRESSORS = 1500
_SAMPLES_PER_ARX_WEIGHT = 10
_SAMPLES_PER_INPUT_REGRESSOR = 3
_PENALTY = 1e-9
_MIN_NOISE_VARIANCE = 1e-8
_SPARSE_SHARE = 0.9  # If fewer outputs were measured, the inputs help to fill in the others.


class ModelStructure(NamedTuple):
    """The dead times and orders from which the search starts."""

    dead_times: list[int]  # for each input
    lags: int  # of a NARX model
    states: int  # of a state-space model

    def limit_to(self, history_steps: int) -> "ModelStructure":
        """Return the structure cut to what can be started from so many steps of history."""
        lags = min(self.lags, history_steps // 3)
        states = min(self.states, history_steps // 3)
        max_dead_time = history_steps - max(lags, states + 1)
        return ModelStructure([min(time, max_dead_time) for time in self.dead_times], lags, states)


def estimate_structure(parts: Sequence[Pair]) -> ModelStructure:
    """Guess the structure from scaled parts, whose outputs may have gaps."""
    input_count = parts[0][0].shape[1]
    output_count = parts[0][1].shape[1]
    steps = count_steps(parts)
    mean_length = steps // len(parts)
    longest = max(len(y) for _, y in parts)
    measured_share = np.mean(np.concatenate([~np.isnan(y) for _, y in parts]))
    parts = fill_missing_outputs(parts, use_inputs=measured_share < _SPARSE_SHARE)

    affordable_lags = steps // (_SAMPLES_PER_ARX_WEIGHT * (input_count + output_count))
    max_lags = max(min(_MAX_LAGS, mean_length // 8, affordable_lags), 1)
    input_regressors = min(steps // _SAMPLES_PER_INPUT_REGRESSOR, _MAX_INPUT_REGRESSORS)
    max_dead_time = min(_MAX_DEAD_TIME, longest // 5, input_regressors // input_count)
    regressions = _ARXRegressions(parts, max_lags, max_dead_time)
    dead_times = regressions.find_dead_times()
    lags = regressions.find_order(dead_times)

    delayed_parts = [(_delay_inputs(u, dead_times), y) for u, y in parts]
    window = max(min(2 * max_lags, mean_length // 4), 1)
    states = SubspaceProjection(delayed_parts, window).order
    max_states = min(_MAX_STATES, max_lags * output_count)
    return ModelStructure(dead_times, lags, int(np.clip(states, 1, max_states)))


class _ARXRegressions:
    """Compares regressions of the outputs on different lags, by Schwarz's criterion (BIC).

    One Gram matrix serves them all. Its columns are the past outputs, the present and past inputs,
    a constant, and the present outputs.
    """

    def __init__(self, parts: Sequence[Pair], max_lags: int, max_dead_time: int) -> None:
        self._input_count = parts[0][0].shape[1]
        self._output_count = parts[0][1].shape[1]
        self._max_lags = max_lags
        self._max_dead_time = max_dead_time
        self._input_depth = max_dead_time + max_lags + 1
        self._targets = list(range(-self._output_count, 0))
        stride = count_steps(parts) // _MAX_SAMPLES + 1
        tables = []
        for u, y in parts:
            steps = np.arange(min(self._input_depth, len(y) // 2), len(y), stride)
            past_y = stack_lags(y, steps, np.arange(1, max_lags + 1))
            past_u = stack_lags(u, steps, np.arange(self._input_depth))
            tables.append(np.column_stack([past_y, past_u, np.ones(len(steps)), y[steps]]))
        table = np.concatenate(tables)
        self._samples = len(table)
        # With the penalty in this matrix, each regression on it is a ridge regression.
        self._gram = add_penalty(table.T @ table / len(table), _PENALTY)

    def find_dead_times(self) -> list[int]:
        """Return the dead time of each input, which is found with the other inputs given."""
        lags_of_inputs = [range(self._input_depth)] * self._input_count
        for channel in range(self._input_count):
            given = self._autoregressive_columns(self._max_lags)
            for other, lags in enumerate(lags_of_inputs):
                if other != channel:
                    given += self._input_columns(other, lags)
            rest = self._input_columns(channel, lags_of_inputs[channel]) + self._targets
            lags_of_inputs[channel] = self._find_acting_lags(_partial_gram(self._gram, given, rest))
        # Too long a dead time cannot be made up for, while too short a one only costs a state.
        return [max(lags.start - 1, 0) for lags in lags_of_inputs]

    def find_order(self, dead_times: list[int]) -> int:
        """Return the best number of lags for an ARX model with these dead times."""

        def criterion(order: int) -> float:
            columns = self._autoregressive_columns(order)
            for channel, dead_time in enumerate(dead_times):
                columns += self._input_columns(channel, range(dead_time, dead_time + order + 1))
            return self._criterion(self._gram, columns)

        return min(range(1, self._max_lags + 1), key=criterion)

    def _find_acting_lags(self, gram: np.ndarray) -> range:
        """Return the lags at which an input acts. `gram` is that of its lags and the targets."""
        # A narrow window finds where the input acts most. It may begin to act earlier.
        narrow_windows = [[lag, lag + 1] for lag in range(self._max_dead_time + 1)]
        peak = int(np.argmin([self._criterion(gram, window) for window in narrow_windows]))
        first_lags = range(max(peak - 2 * self._max_lags, 0), peak + 1)
        windows = [range(first, peak + self._max_lags) for first in first_lags]
        return windows[np.argmin([self._criterion(gram, list(window)) for window in windows])]

    def _criterion(self, gram: np.ndarray, regressors: list[int]) -> float:
        """Return the BIC of the regression of the targets on these columns. Lower is better."""
        noise = np.diag(_partial_gram(gram, regressors, self._targets)).clip(_MIN_NOISE_VARIANCE)
        return self._samples * np.log(noise).mean() + len(regressors) * np.log(self._samples)

    def _autoregressive_columns(self, order: int) -> list[int]:
        """Return the columns of the constant and of the outputs at lags 1 to `order`."""
        constant = -self._output_count - 1
        return [constant, *range(order * self._output_count)]

    def _input_columns(self, channel: int, lags: range) -> list[int]:
        first = self._max_lags * self._output_count
        return [first + lag * self._input_count + channel for lag in lags]


def _partial_gram(gram: np.ndarray, regressors: list[int], columns: list[int]) -> np.ndarray:
    """Return the Gram matrix of what a regression on `regressors` leaves of `columns`."""
    cross = gram[np.ix_(regressors, columns)]
    explained = cross.T @ np.linalg.solve(gram[np.ix_(regressors, regressors)], cross)
    return gram[np.ix_(columns, columns)] - explained


def _delay_inputs(u: np.ndarray, dead_times: list[int]) -> np.ndarray:
    """Return each input delayed by its dead time."""
    source_steps = (np.arange(len(u))[:, None] - dead_times).clip(0)
    return np.take_along_axis(u, source_steps, axis=0)
