"""A cell between two scalings: how it starts from measured history, and how it runs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

import keras
import numpy as np

from keras_rnnbook.cells import NARXCell
from keras_rnnbook.cells.base import get_state_names, get_state_sizes
from keras_rnnbook.cells.state_space import KalmanCell
from keras_rnnbook.layers import RNN
from keras_rnnbook.ops import longest_lag
from keras_rnnbook.sysid.least_squares.loop import CellLoop, get_flat_weights
from keras_rnnbook.sysid.least_squares.runs import FreeRunProblem, Runs
from keras_rnnbook.sysid.prediction.layers import Correction, Scaling
from keras_rnnbook.sysid.preparation.signals import (
    Pair,
    concatenate_parts,
    cut_runs,
    slices_between,
    values_before,
)
from keras_rnnbook.training import Model

# This maps time steps of one record to the state before each, `(steps, size)`. A state is NaN if
# the record has too little history there.
StateLookup: TypeAlias = Callable[[np.ndarray], np.ndarray]

# The two signals that a cell taps, as indices into its delay lines and into a pair `(u, y)`.
INPUTS, FEEDBACK = 0, 1
_FILTER_WARMUP = 50  # steps of history, after which a Kalman filter has usually settled


class PlantNetwork:
    """The layers of an AR or NARX model. Its methods take and return arrays in scaled units.

    Attributes:
        lags: The fewest steps of measured history that start a run.
        warmup: The steps of history that start a run as well as any more would.
        correction: The layer for the residual model, if the model has one.
        filter_noises: The covariances that a Kalman filter assumes, if there is one.
    """

    # A network with a filter feeds back a hidden state, so it can skip missing outputs.
    has_filter = False

    def __init__(self, layer: RNN, input_count: int) -> None:
        self.layer = layer
        self.cell: NARXCell = layer.cell
        self.dtype = layer.compute_dtype
        self.input_count = input_count  # 1 for the placeholder of a model without inputs
        self.output_count = self.cell.units
        self.u_scaling = Scaling(name="u_scaling", dtype=self.dtype)
        self.y_scaling = Scaling(name="y_scaling", dtype=self.dtype)
        self.u_scaling.build((None, None, input_count))
        self.y_scaling.build((None, None, self.output_count))
        layer.build((None, None, input_count))
        self.lags = max(
            longest_lag(self.cell.input_delays), longest_lag(self.cell.output_delays), 1
        )
        self.warmup = self.lags
        self.correction: Correction | None = None
        self.filter_noises: list[keras.Variable] = []

    @cached_property
    def problem(self) -> FreeRunProblem:
        """The cell's least-squares problem. It is kept, as compiling it takes a second."""
        return FreeRunProblem(self.cell)

    @property
    def input_taps(self) -> Sequence[tuple[int, int]]:
        """The lag and the channel of each input value that the cell reads."""
        return self.cell.delay_lines[INPUTS].taps

    def all_taps(self) -> list[tuple[int, int, int]]:
        """Return the signal, the lag and the channel that each row of the first kernel reads."""
        taps = []
        for signal in INPUTS, FEEDBACK:
            taps += [(signal, lag, channel) for lag, channel in self.cell.delay_lines[signal].taps]
        return taps

    def make_model(self, name: str, closed_loop: bool) -> Model:
        """Return a Keras model of these layers, in the user's units."""
        u = keras.Input((None, self.input_count), dtype=self.dtype, name="u")
        y = keras.Input((None, self.output_count), dtype=self.dtype, name="y")
        if closed_loop:
            scaled = self.layer(self.u_scaling(u))
        else:
            scaled = self._call_open_loop(self.u_scaling(u), self.y_scaling(y))
        # The open loop has this layer too, so that its state can be handed to the closed one.
        if self.correction is not None:
            scaled = self.correction(scaled)
        name_output = keras.layers.Identity(name="prediction", dtype=self.dtype)
        prediction = name_output(self.y_scaling(scaled, back=True))
        return Model(u if closed_loop else [u, y], prediction, name=name)

    def adapt_scaling(self, parts: Sequence[Pair]) -> None:
        """Set both scalings from records in the user's units."""
        u, y = concatenate_parts(parts)
        self.u_scaling.adapt(u)
        self.y_scaling.adapt(y)

    def to_scaled(self, u: np.ndarray, y: np.ndarray) -> Pair:
        """Convert inputs and outputs from the user's units."""
        return self.u_scaling.to_scaled(u), self.y_scaling.to_scaled(y)

    def to_stream_state(self, state: np.ndarray) -> dict[str, np.ndarray]:
        """Split states `(batch, size)` into the named arrays that a stream holds."""
        boundaries = np.cumsum(get_state_sizes(self.cell))[:-1]
        arrays = np.split(state.astype(self.dtype), boundaries, axis=1)
        keys = [f"{self.layer.name}_{name}" for name in get_state_names(self.cell)]
        return dict(zip(keys, arrays, strict=True))

    def estimate_states(self, u: np.ndarray, y: np.ndarray) -> StateLookup:
        """Return a function that gives the state before any time step of this record."""
        input_line, feedback_line = self.cell.delay_lines

        def states_before(steps: np.ndarray) -> np.ndarray:
            past_u = values_before(u, steps, self.lags)
            past_y = values_before(y, steps, self.lags)
            arrays = past_y[:, :1], past_u[:, : input_line.depth], past_y[:, : feedback_line.depth]
            states = np.concatenate([array.reshape(len(steps), -1) for array in arrays], axis=1)
            has_gap = np.isnan(past_u).any(axis=(1, 2)) | np.isnan(past_y).any(axis=(1, 2))
            states[has_gap] = np.nan
            return states

        return states_before

    def state_after(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the state at the end of one record, `(1, size)`."""
        return self.estimate_states(u, y)(np.array([len(y)]))

    def run(self, initial_states: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return the outputs of free runs on inputs `(runs, time, inputs)`."""
        return self.problem.loop.outputs(get_flat_weights(self.cell), initial_states, u)

    def origins(self, length: int, stride: int) -> np.ndarray:
        """Return evenly spaced steps of a part of this length that have enough history."""
        first = max(min(self.warmup, length // 2), self.lags)
        return np.arange(first, length, stride)

    def make_runs(self, parts: Sequence[Pair], length: int, stride: int) -> Runs:
        """Cut parts into runs of `length` steps, each of which starts from measured history."""
        groups = []
        for u, y in parts:
            origins = self.origins(len(y), stride)
            states = self.estimate_states(u, y)(origins)
            groups.append(Runs(states, *cut_runs(u, y, origins, length)))
        return Runs.concatenate(groups)

    def _call_open_loop(self, u: keras.KerasTensor, y: keras.KerasTensor) -> keras.KerasTensor:
        """Return the one-step predictions from scaled inputs and measured outputs."""
        return self.layer([u, y])


class StateSpaceNetwork(PlantNetwork):
    """The layers of a state-space model, with the Kalman filter that estimates its state."""

    has_filter = True

    def __init__(self, layer: RNN, input_count: int) -> None:
        super().__init__(layer, input_count)
        self.dead_time = longest_lag(self.cell.input_delays)
        self.lags = self.dead_time + self.cell.states
        self.warmup = max(self.lags, _FILTER_WARMUP)
        self.filter = KalmanCell(self.cell, name="filter", dtype=layer.dtype_policy)
        self.filter.build((None, self.input_count + self.output_count))
        self.filter_noises = [
            self.filter.prior,
            self.filter.process_noise,
            self.filter.measurement_noise,
        ]
        self._filter_loop = CellLoop(self.filter)

    def states_at_rest(self, u: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return states that hold the inputs before these time steps, and are zero otherwise."""
        past_u = np.nan_to_num(values_before(u, steps, self.cell.delay_lines[INPUTS].depth))
        padding = self.output_count, self.cell.states
        return np.pad(past_u.reshape(len(steps), -1), [(0, 0), padding])

    def run_filter(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Filter records `(runs, time, channels)`, and return states `(runs, time', size)`.

        The first state is that after `dead_time` steps, and the last that after all of them.
        """
        first_steps = self.dead_time + u.shape[1] * np.arange(len(u))
        plant_states = self.states_at_rest(u.reshape(-1, u.shape[2]), first_steps)
        # The filter takes a covariance of zero for its prior.
        filter_states = np.pad(plant_states, [(0, 0), (0, self.cell.states**2)])
        readings = np.concatenate([u, y], axis=2)[:, self.dead_time :]
        weights = get_flat_weights(self.filter)
        return self._filter_loop.states(weights, filter_states, readings, plant_states.shape[1])

    def estimate_states(self, u: np.ndarray, y: np.ndarray) -> StateLookup:
        states = np.full((len(y) + 1, sum(get_state_sizes(self.cell))), np.nan)
        for span in slices_between(np.isnan(u)):
            if span.stop - span.start >= self.lags:
                filtered = self.run_filter(u[None, span], y[None, span])[0]
                states[span.start + self.lags : span.stop + 1] = filtered[self.cell.states :]
        return lambda steps: states[steps]

    def _call_open_loop(self, u: keras.KerasTensor, y: keras.KerasTensor) -> keras.KerasTensor:
        readings = keras.layers.Concatenate(dtype=self.dtype)([u, y])
        return RNN(self.filter, return_sequences=True, name=self.layer.name)(readings)
