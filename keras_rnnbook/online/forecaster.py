"""The online forecaster. `online/forecasting/__init__.py` says what happens to its rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import Config
from keras_rnnbook.data.frames import NativeTable, TableLike
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.data.outliers import ErrorCodes, read_error_codes
from keras_rnnbook.online.atomic import Atomic
from keras_rnnbook.online.forecasting.clock import TimeLabel
from keras_rnnbook.online.forecasting.ensemble import check_memory
from keras_rnnbook.online.forecasting.migration import StoredLayout
from keras_rnnbook.online.forecasting.session import ForecastSession
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.scores import RunningError

_StoredState = tuple[StoredLayout | None, Mapping[str, np.ndarray]]


class OnlineForecaster:
    """Forecasts every channel of a feed after each row, and learns as the forecasts come true.

    It blends linear regressions by their past errors, and a recurrent network corrects them. No
    forecast depends on a later row, and how the feed is cut into calls makes no difference. A call
    takes effect whole or not at all.

    - The regressions read a channel's own lags, its last seasons, other channels and the known
      inputs. The default network is a small LSTM under RTRL, and gets little weight where it does
      not help. Its learning rate is a schedule, so pass your own `model` to set another.
    - Its own forecast stands in for a missing reading, and the intervals widen during an outage. A
      channel without any reading yet is forecast as NaN. One that has never been negative gets no
      negative forecast.
    - It finds up to three seasons: a day, a week or a year from the times, and others of up to
      about 8,900 time steps from the values. A season counts time steps, so a pattern that follows
      the local clock is off for a day or two after the clocks change.
    - The regression on seasons and known inputs serves about 1,000 pairs of a channel and a step
      ahead, or some 200 with many known inputs. Further steps are left to the other parts.
    - While it works, NumPy's linear algebra runs on one thread in the whole process.

    Args:
        horizon: How many time steps ahead to forecast.
        model: A compiled causal model to use as the network. In standard units, it maps a row and
            the known inputs of the next `horizon` time steps to `horizon * channels` changes.
            If it has `channels` more inputs, those get the linear part's next forecast.
        season: The time steps in a season, or a list of such numbers. By default they are found
            from the times and the values. An empty list means none.
        update_every: The time steps between the network's updates, as for `rb.OnlineLearner`.
        coverage: The share of readings that the intervals are to hold.
        guard: Whether to leave out error codes and outliers.
        error_codes: Values that stand for a missing reading, besides those that the guard
            recognises. With False, it recognises none.
        seed: The seed for the default network's first weights.

    Raises:
        ValueError: If the model is not compiled or not causal, an option is out of range, or the
            horizon or a season would take over 2 GiB.

    Examples:
        >>> forecaster = rb.OnlineForecaster(horizon=3)
        >>> forecaster.update(np.sin(np.arange(200).reshape(100, 2))).shape
        (100, 3, 2)
    """

    def __init__(
        self,
        horizon: int,
        model: keras.Model | None = None,
        *,
        season: int | Sequence[int] | None = None,
        update_every: int | None = None,
        coverage: float = 0.9,
        guard: bool = True,
        error_codes: ErrorCodes = None,
        seed: int = 0,
    ) -> None:
        self._horizon = _checks.integer("horizon", horizon)
        self._options: Config = {
            "season": _read_seasons(season),
            "error_codes": read_error_codes(error_codes),
            "update_every": _checks.optional_integer("update_every", update_every),
            "coverage": _checks.fraction("coverage", coverage),
            "guard": bool(_checks.choice("guard", guard, (False, True))),
            "seed": _checks.integer("seed", seed, 0),
        }
        # The first rows repeat this check with their width.
        check_memory(self._horizon, channels=1, known_inputs=0, seasons=self._options["season"])
        self._session = Atomic(ForecastSession(self._horizon, model, self._options), model)

    def update(
        self, rows: TableLike, known: TableLike | None = None, *, interval: bool = False
    ) -> np.ndarray | PredictionInterval:
        """Take the next rows of the feed, learn from them, and forecast from each.

        The known inputs of a call overlap those of the one before, and may revise them. If both
        tables have dates, they are matched by those, and `known` may be longer.

        Args:
            rows: An array or a frame, `(time, channels)`, with NaN for a missing reading.
            known: Inputs known in advance, such as a calendar, for these rows and the `horizon`
                after them: `(time + horizon, inputs)`.
            interval: Whether to return `(prediction, lower, upper)`.

        Returns:
            The forecasts in the units of the rows, `(time, horizon, channels)`. Entry `t` is for
            the `horizon` time steps after row `t`, and is made from the rows up to it.

        Raises:
            ValueError: If the columns or the times do not go on from those of earlier calls,
                `known` does not cover the horizon, or the model does not suit the feed. Nothing
                has changed.
        """
        result, warnings = self._session.change(
            lambda session: session.update(rows, known, interval)
        )
        warnings.emit(self.model)
        return result

    def forecast(self, *, interval: bool = False) -> np.ndarray | NativeTable | PredictionInterval:
        """Return the latest forecast, in the form of the latest rows.

        Args:
            interval: Whether to return `(prediction, lower, upper)`.

        Returns:
            `(horizon, channels)`, or `(horizon,)` if the rows were a vector. A frame or a series
            has the feed's columns, and the times that the forecast is for.

        Raises:
            ValueError: Before the first rows, or if their dates can be read in two ways.
        """
        session = self._session.state
        if not (session.layout and session.ensemble):
            raise ValueError("Expected a forecaster that has had rows. Call `update` first.")
        latest = session.ensemble.latest_forecast()
        if interval:
            return PredictionInterval(*map(session.layout.label_forecast, latest))
        return session.layout.label_forecast(latest.prediction)

    @property
    def rows_seen(self) -> int:
        """How many rows it has taken, which is where a feed resumes."""
        layout = self._session.state.layout
        return layout.rows_seen if layout else 0

    @property
    def last_time(self) -> TimeLabel | None:
        """The time of the last row, which the feed's index compares with, or None without times.

        It is ISO text or a number. Text such as 31/01/2026, or with an offset such as +02:00, does
        not sort by time. For that it is a `pd.Timestamp`, to compare with the parsed index.
        """
        layout = self._session.state.layout
        return layout.clock.last_time if layout and layout.clock else None

    @property
    def seasons(self) -> list[int]:
        """The seasons in use, in time steps. Each is taken up after 1.5 to 3 cycles."""
        ensemble = self._session.state.ensemble
        return ensemble.linear.regression.seasons.tolist() if ensemble else []

    @property
    def horizon(self) -> int:
        """How many time steps ahead it forecasts."""
        return self._horizon

    @property
    def model(self) -> keras.Model | None:
        """The network. The default one is made by the first `update`."""
        network = self._session.state.network
        return network.keras_model if network else None

    @property
    def error(self) -> RunningError:
        """The running RMSE, `(horizon, channels)`, beside those of the naive forecasts."""
        ensemble = self._session.state.ensemble
        return ensemble.error() if ensemble else RunningError(np.nan, np.nan)

    def save(self, path: _files.PathLike) -> None:
        """Write everything needed to continue exactly, the network included, to one file.

        Args:
            path: The `.npz` file, which is replaced atomically.

        Raises:
            ValueError: If the network could not be loaded again. The old file stays.
        """
        layout, arrays = self._stored_state(with_model=True)
        network = self._session.state.network
        if network and "network/model" in arrays:
            network_arrays = _files.arrays_under(arrays, "network")
            storage.check_loads(network.keras_model, network.compiled.options, network_arrays)
        header = {"horizon": self._horizon, "options": self._options, "layout": layout}
        _files.save_archive(path, "forecaster", arrays, header)

    @classmethod
    def load(
        cls, path: _files.PathLike, custom_objects: Config | None = None, *, safe_mode: bool = True
    ) -> Self:
        """Open a saved forecaster.

        Args:
            path: A file that `save` wrote, in this release or an earlier one.
            custom_objects: As in Keras, for the classes and functions of your own in the network.
            safe_mode: As in Keras. False lets a `lambda` in the file run, so trust the file.

        Returns:
            A forecaster that continues as the saved one would have.

        Raises:
            ValueError: If the file is damaged, foreign, oversized or in a newer format.
        """
        arrays, header = _files.load_archive(path, "forecaster", "horizon", "options", "layout")
        model = None
        if "network/model" in arrays:
            model = storage.unpack_model(arrays["network/model"], path, custom_objects, safe_mode)
        forecaster = cls(header["horizon"], model, **header["options"])
        forecaster.__setstate__((header["layout"], arrays))
        if not custom_objects:  # Those may give a config another meaning.
            forecaster._session.change(ForecastSession.borrow_traces)
        return forecaster

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._stored_state(with_model=False)
        return partial(type(self), **self._options), (self._horizon, self.model), state

    def __setstate__(self, state: _StoredState) -> None:
        self._session.change(lambda session: session.restore(*state))

    def _stored_state(self, with_model: bool) -> _StoredState:
        """Return the layout and the arrays, once those have followed what was set on the model."""

        def follow_model() -> None:
            warnings = self._session.change(ForecastSession.follow_model)
            warnings.emit(self.model)

        return self._session.read(lambda session: session.to_arrays(with_model), follow_model)


def _read_seasons(season: int | Sequence[int] | None) -> list[int] | None:
    """Check the `season` argument, and return its lengths in rising order."""
    if season is None:
        return None
    lengths = np.ravel(season).tolist()
    return sorted({_checks.integer("season", length, 2) for length in lengths})
