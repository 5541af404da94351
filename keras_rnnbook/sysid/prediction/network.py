"""A cell between two scalings: how it starts from measured history, and how it runs."""

from collections.abc import Callable, Sequence
from functools import cached_property

import keras
import numpy as np

from keras_rnnbook.cells import NARXCell
from keras_rnnbook.cells.base import get_state_names, get_state_sizes
from keras_rnnbook.cells.state_space import KalmanCell
from keras_rnnbook.layers import RNN
from keras_rnnbook.ops import longest_lag
from keras_rnnbook.sysid.least_squares import loop
from keras_rnnbook.sysid.least_squares.runs import FreeRuns, Runs
from keras_rnnbook.sysid.prediction.correction import Correction
from keras_rnnbook.sysid.prediction.scaling import Scaling
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Pair
from keras_rnnbook.training import Model

# From row numbers to the state before each of those rows. It is NaN without enough history.
History = Callable[[np.ndarray], np.ndarray]


class Network:
    """Owns the layers of a NARX model. Its methods on arrays work in scaled units."""

    has_filter = False  # If so, it feeds back a hidden state, and outputs may be missing.

    def __init__(self, layer: RNN, inputs: int) -> None:
        self.cell: NARXCell = layer.cell
        self.layer, self.widths, self.dtype = layer, (inputs, self.cell.units), layer.compute_dtype
        self.u = Scaling(name="u_scaling", dtype=self.dtype)
        self.y = Scaling(name="y_scaling", dtype=self.dtype)
        for part, width in (self.u, inputs), (self.y, self.cell.units), (layer, inputs):
            part.build((None, None, width))
        self.lags = max(
            longest_lag(self.cell.input_delays), longest_lag(self.cell.output_delays), 1
        )
        self.correction: Correction | None = None  # that of a model with a residual model
        self.noises: list[keras.Variable] = []  # those that a filter assumes
        self.warmup = self.lags  # rows of history that start it as well as any more would

    @cached_property
    def problem(self) -> FreeRuns:
        """It is kept, as compiling it takes a second."""
        return FreeRuns(self.cell)

    def model(self, name: str, closed: bool) -> Model:
        """A Keras model in the user's units."""
        u, y = (
            keras.Input((None, width), dtype=self.dtype, name=name)
            for name, width in zip("uy", self.widths, strict=True)
        )
        scaled = self.layer(self.u(u)) if closed else self._open_loop(self.u(u), self.y(y))
        # The open loop has it too, so that its state can be handed to the closed one.
        scaled = scaled if self.correction is None else self.correction(scaled)
        named = keras.layers.Identity(name="prediction", dtype=self.dtype)
        return Model(u if closed else [u, y], named(self.y(scaled, back=True)), name=name)

    def taps(self) -> list[tuple[int, ...]]:
        """For each row of the first kernel: 0 for `u` or 1 if fed back, the lag, the channel."""
        lines = self.cell.delay_lines
        return [(signal, *tap) for signal, line in enumerate(lines) for tap in line.taps]

    def scale_to(self, parts: Sequence[Pair]) -> None:
        for scaling, values in zip((self.u, self.y), zip(*parts, strict=True), strict=True):
            scaling.adapt(np.concatenate(values))

    def scaled(self, u: np.ndarray, y: np.ndarray) -> Pair:
        return self.u.exactly(u), self.y.exactly(y)

    def named(self, state: np.ndarray) -> dict[str, np.ndarray]:
        """As a stream has it."""
        pieces = np.split(
            state.astype(self.dtype), np.cumsum(get_state_sizes(self.cell))[:-1], axis=1
        )
        return {
            f"{self.layer.name}_{k}": x
            for k, x in zip(get_state_names(self.cell), pieces, strict=True)
        }

    def history(self, u: np.ndarray, y: np.ndarray) -> History:
        depths = [line.depth for line in self.cell.delay_lines]

        def before(rows: np.ndarray) -> np.ndarray:
            past_u, past_y = (_latest(x, rows, self.lags) for x in (u, y))
            lines = past_y[:, :1], past_u[:, : depths[0]], past_y[:, : depths[1]]
            state = np.concatenate([x.reshape(len(rows), -1) for x in lines], axis=1)
            state[np.isnan(past_u).any(axis=(1, 2)) | np.isnan(past_y).any(axis=(1, 2))] = np.nan
            return state

        return before

    def state_after(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`(1, size)`, at the end of one record."""
        return self.history(u, y)(np.array([len(y)]))

    def run(self, state: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The closed loop's outputs for `(runs, steps, inputs)`."""
        return self.problem.loop.outputs(loop.flatten(self.cell), state, u)

    def origins(self, rows: int, stride: int) -> np.ndarray:
        """Rows of an unbroken part that have enough history to start a run."""
        return np.arange(max(min(self.warmup, rows // 2), self.lags), rows, stride)

    def segments(self, parts: Sequence[Pair], length: int, stride: int) -> Runs:
        """Cuts unbroken parts into runs of `length` steps, each with its measured start."""
        found = []
        for u, y in parts:
            begins = self.origins(len(y), stride)
            found.append((self.history(u, y)(begins), *cut(u, y, begins, length)))
        return Runs.joined(found)

    def _open_loop(self, u: keras.KerasTensor, y: keras.KerasTensor) -> keras.KerasTensor:
        return self.layer([u, y])


class FilteredNetwork(Network):
    """That of a state-space model, which a Kalman filter starts."""

    has_filter = True

    def __init__(self, layer: RNN, inputs: int) -> None:
        super().__init__(layer, inputs)
        self.dead_time = longest_lag(self.cell.input_delays)
        self.lags = self.dead_time + self.cell.states
        self.warmup = max(self.lags, 50)
        self.filter = KalmanCell(self.cell, name="filter", dtype=layer.dtype_policy)
        self.filter.build((None, sum(self.widths)))
        self.noises = [self.filter.prior, self.filter.process_noise, self.filter.measurement_noise]
        self._filtering = loop.Loop(self.filter)

    def at_rest(self, u: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """States that hold the inputs before those rows, and are zero otherwise."""
        line = np.nan_to_num(_latest(u, rows, self.cell.delay_lines[0].depth))
        return np.pad(line.reshape(len(rows), -1), [(0, 0), (self.cell.units, self.cell.states)])

    def filtered(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For records `(runs, steps, channels)`, the state after `dead_time` rows and each more."""
        rows = self.dead_time + u.shape[1] * np.arange(len(u))
        plant = self.at_rest(u.reshape(-1, u.shape[2]), rows)
        start = np.pad(plant, [(0, 0), (0, self.cell.states**2)])
        both = np.concatenate([u, y], axis=2)[:, self.dead_time :]
        return self._filtering.states(loop.flatten(self.filter), start, both, plant.shape[1])

    def history(self, u: np.ndarray, y: np.ndarray) -> History:
        states = np.full((len(y) + 1, sum(get_state_sizes(self.cell))), np.nan)
        for part in records.between(np.isnan(u)):
            if part.stop - part.start >= self.lags:
                found = self.filtered(u[None, part], y[None, part])[0]
                states[part.start + self.lags : part.stop + 1] = found[self.cell.states :]
        return states.__getitem__

    def _open_loop(self, u: keras.KerasTensor, y: keras.KerasTensor) -> keras.KerasTensor:
        both = keras.layers.Concatenate(dtype=self.dtype)([u, y])
        return RNN(self.filter, return_sequences=True, name=self.layer.name)(both)


def cut(u: np.ndarray, y: np.ndarray, begins: np.ndarray, length: int) -> Pair:
    """Rows of `length` steps. The outputs are NaN past the record's end."""
    rows = begins[:, None] + np.arange(length)
    within = np.minimum(rows, len(y) - 1)
    return u[within], np.where((rows == within)[..., None], y[within], np.nan)


def _latest(x: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """The values before each row, newest first, and NaN before the record's start."""
    places = rows[:, None] - 1 - np.arange(count)
    return np.where(places[..., None] >= 0, x[places.clip(0)], np.nan)
