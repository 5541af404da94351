"""Forecasts of a raw feed, in one line."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import ArrayLike, Config
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.data.outliers import ErrorCodes, read_error_codes
from keras_rnnbook.online.atomic import Atomic
from keras_rnnbook.online.forecasting.ensemble import Ensemble
from keras_rnnbook.online.forecasting.session import ForecastSession, bounded
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.scores import RunningError

_Held = tuple[Config | list[Any] | None, Mapping[str, np.ndarray]]  # the layout, and all else


class OnlineForecaster:
    """Forecasts every channel of a feed after each row, and learns as the rows come true.

    It blends linear regressions by how each has fared, and a recurrent network corrects them. No
    forecast depends on a later row, and how the feed is cut into calls makes no difference.

    Args:
        horizon: How many time steps ahead to forecast.
        model: A compiled causal model to use as the network. In standard units, it maps a row and
            the known inputs of the next `horizon` rows to `horizon * channels` changes.
        season: The steps in a season, or a list of such numbers. By default they are found from
            the times and the values. An empty list means none.
        update_every: The steps between the network's updates, as for `rb.OnlineLearner`.
        coverage: The share of readings that the intervals are to hold.
        guard: Whether to leave out error codes and outliers.
        error_codes: Values that stand for a missing reading, besides those that the guard
            recognises. With False, it recognises none.
        seed: That of the default network's first weights.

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
            "season": _checked_seasons(season),
            "error_codes": read_error_codes(error_codes),
            "update_every": _checks.optional_integer("update_every", update_every),
            "coverage": _checks.fraction("coverage", coverage),
            "guard": bool(_checks.choice("guard", guard, (False, True))),
            "seed": _checks.integer("seed", seed, 0),
        }
        Ensemble.check_size(self._horizon, 1, 0, self._options["season"])
        self._session = Atomic(ForecastSession(self._horizon, model, self._options), model)

    def update(
        self, rows: ArrayLike, known: ArrayLike | None = None, *, interval: bool = False
    ) -> Any:
        """Takes the next rows, and returns `(time, horizon, channels)` forecasts in their units.

        Entry `t` is for the `horizon` time steps after row `t`, and is made from the rows up to it.

        Args:
            rows: An array or a frame, `(time, channels)`, with NaN for a missing reading.
            known: Inputs known in advance, such as a calendar, for these rows and the `horizon`
                after them: `(time + horizon, inputs)`.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        result, warnings = self._session.change(lambda x: x.update(rows, known, interval))
        warnings.emit(self.model)
        return PredictionInterval(*result) if interval else result[0]

    def forecast(self, *, interval: bool = False) -> Any:
        """The latest forecast, `(horizon, channels)`, in the form of the latest rows.

        A frame or a series has the feed's columns, and the times that the forecast is for.

        Args:
            interval: Whether to return `(prediction, lower, upper)`.
        """
        session = self._session.state
        layout, latest = session.layout, session.ensemble
        if not (layout and latest):
            raise ValueError("Expected a forecaster that has had rows. Call `update` first.")
        bounds = bounded(latest.forecast.copy(), latest.radius, latest.floor)
        return (
            PredictionInterval(*map(layout.labelled, bounds))
            if interval
            else layout.labelled(bounds[0])
        )

    @property
    def rows_seen(self) -> int:
        """How many rows it has taken, which is where a feed resumes."""
        layout = self._session.state.layout
        return layout.rows if layout else 0

    @property
    def last_time(self) -> Any:
        """That of the last row, which the feed's index compares with. None without times.

        It is ISO text or a number. Text such as 31/01/2026 does not sort by time, so for that it is
        a `pd.Timestamp`, to compare with the parsed index.
        """
        layout = self._session.state.layout
        return layout.clock.last_time if layout and layout.clock else None

    @property
    def seasons(self) -> list[int]:
        """Those in use, in steps. One is taken up after one and a half to three cycles."""
        ensemble = self._session.state.ensemble
        return ensemble.linear.regression.seasons.tolist() if ensemble else []

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def model(self) -> keras.Model | None:
        """The network. The default one is made by the first `update`."""
        network = self._session.state.network
        return network.model if network else None

    @property
    def error(self) -> RunningError:
        """The running RMSE, `(horizon, channels)`, beside those of the naive forecasts."""
        ensemble = self._session.state.ensemble
        return ensemble.error() if ensemble else RunningError(np.nan, np.nan)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly to one file, replaced atomically."""
        layout, arrays = self._held(with_model=True)
        if "network/model" in arrays and (network := self._session.state.network):
            stored = _files.arrays_under(arrays, "network")
            storage.check_loads(network.model, network.compiled.options, stored)
        header = {"horizon": self._horizon, "options": self._options, "layout": layout}
        _files.save_archive(path, "forecaster", arrays, header)

    @classmethod
    def load(
        cls, path: _files.PathLike, custom_objects: Config | None = None, *, safe_mode: bool = True
    ) -> "OnlineForecaster":
        """Opens a saved forecaster. `safe_mode` is as for `rb.OnlineLearner.load`."""
        arrays, header = _files.load_archive(path, "forecaster", "horizon", "options", "layout")
        stored, model = arrays.get("network/model"), None
        if stored is not None:
            model = storage.unpack_model(stored, path, custom_objects, safe_mode)
        forecaster = cls(header["horizon"], model, **header["options"])
        forecaster.__setstate__((header["layout"], arrays))
        return forecaster

    def __reduce__(self) -> tuple[Any, ...]:
        held = self._held(with_model=False)
        return partial(type(self), **self._options), (self._horizon, self.model), held

    def __setstate__(self, held: _Held) -> None:
        self._session.change(lambda session: session.restore(*held))

    def _held(self, with_model: bool) -> _Held:
        def follow_model() -> None:
            self._session.change(ForecastSession.follow_model).emit(self.model)

        return self._session.read(lambda session: session.to_arrays(with_model), follow_model)


def _checked_seasons(season: int | Sequence[int] | None) -> list[int] | None:
    if season is None:
        return None
    given = np.ravel(season).tolist()
    return sorted({_checks.integer("season", steps, 2) for steps in given})
