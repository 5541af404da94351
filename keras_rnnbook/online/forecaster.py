"""Forecasts of a raw feed, in one line."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import ArrayLike, Config
from keras_rnnbook.online import tables
from keras_rnnbook.online.ensemble import Ensemble
from keras_rnnbook.online.learner import tell, unpacked
from keras_rnnbook.online.network import Network, default_network
from keras_rnnbook.online.scores import Bounded, RunningError

_ROWS = 512  # at a time, so that a long call takes little more memory than its result


class OnlineForecaster:
    """Forecasts every channel of a feed after each row, and learns as the rows come true.

    It blends an autoregression and a recurrent network by how each has fared. No forecast
    depends on a later row, and how the feed is cut into calls makes no difference.

    Args:
        horizon: How many rows ahead to forecast.
        model: A compiled causal model to use as the network. In standard units, it maps a row and
            the known inputs of the next `horizon` rows to `horizon * channels` changes.
        update_every: The rows between the network's updates, as for `rb.OnlineLearner`.
        coverage: The share of readings that the intervals are to hold.
        guard: Whether to leave out wild readings.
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
        update_every: int | None = None,
        coverage: float = 0.9,
        guard: bool = True,
        seed: int = 0,
    ) -> None:
        self._horizon = _checks.integer("horizon", horizon)
        Ensemble.check_size(self._horizon, 1, 0)
        self._options: Config = {
            "update_every": _checks.optional_integer("update_every", update_every),
            "coverage": _checks.share("coverage", coverage),
            "guard": bool(_checks.choice("guard", guard, (False, True))),
            "seed": _checks.integer("seed", seed, 0),
        }
        self._network = None if model is None else Network(model, update_every, self._horizon)
        self._layout: tables.Layout | None = None
        self._ensemble: Ensemble | None = None

    def update(
        self, rows: ArrayLike, known: ArrayLike | None = None, *, interval: bool = False
    ) -> Any:
        """Takes the next rows, and returns `(time, horizon, channels)` forecasts in their units.

        Entry `t` is for rows `t + 1` to `t + horizon`, and is made from the rows up to `t`.

        Args:
            rows: An array or a frame, `(time, channels)`, with NaN for a missing reading.
            known: Inputs known in advance, such as a calendar, for these rows and the `horizon`
                after them: `(time + horizon, inputs)`.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        x, inputs, layout, told = tables.read(rows, known, self._horizon, self._layout)
        ensemble, network = self._parts(layout)
        forecasts = np.empty((len(x), self._horizon, layout.channels))
        radii = np.empty(forecasts.shape if interval else (len(x), 0, 0))
        for start in range(0, len(x), _ROWS):
            at, coming = slice(start, start + _ROWS), slice(start, start + _ROWS + self._horizon)
            lesson, found = ensemble.lesson(x[at], inputs[coming], start)
            outputs = network.forecast(lesson.inputs, lesson.targets)
            forecasts[at], radius = ensemble.forecasts(lesson, outputs)
            if interval:
                radii[at] = radius
            told += found
        told, network.told = told + network.told, []
        tell(told)
        return Bounded(forecasts, forecasts - radii, forecasts + radii) if interval else forecasts

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def model(self) -> keras.Model | None:
        """The network. The default one is made by the first `update`."""
        return self._network.model if self._network else None

    @property
    def error(self) -> RunningError:
        """`(model, last_value)`: the running RMSE, `(horizon, channels)`, and the naive one."""
        return self._ensemble.errors.result() if self._ensemble else RunningError(np.nan, np.nan)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly to one file, replaced atomically."""
        header = {"horizon": self._horizon, "options": self._options, "layout": self._layout}
        _files.save_archive(path, "forecaster", self._arrays(with_model=True), header)

    @classmethod
    def load(
        cls, path: _files.PathLike, custom_objects: Config | None = None
    ) -> "OnlineForecaster":
        """Opens a saved forecaster, with Keras's safe mode on."""
        arrays, header = _files.load_archive(path, "forecaster", "horizon", "options", "layout")
        stored = arrays.get("network/model")
        model = None if stored is None else unpacked(stored, path, custom_objects)
        forecaster = cls(header["horizon"], model, **header["options"])
        forecaster.__setstate__((header["layout"], arrays))
        return forecaster

    def __reduce__(self) -> tuple[Any, ...]:
        held = self._layout and list(self._layout), self._arrays(with_model=False)
        return partial(type(self), **self._options), (self._horizon, self.model), held

    def __setstate__(self, held: tuple[list[Any] | None, Mapping[str, np.ndarray]]) -> None:
        layout, arrays = held
        if layout:
            ensemble, network = self._parts(tables.Layout(*layout))
            ensemble.restore(_files.section(arrays, "ensemble"))
            network.__setstate__(_files.section(arrays, "network"))

    def _arrays(self, with_model: bool) -> dict[str, np.ndarray]:
        parts = {
            "network": self._network.arrays(with_model) if self._network else {},
            "ensemble": self._ensemble.arrays() if self._ensemble else {},
        }
        return {f"{part}/{name}": x for part, own in parts.items() for name, x in own.items()}

    def _parts(self, layout: tables.Layout) -> tuple[Ensemble, Network]:
        """Makes them on first use. If they do not fit the layout, nothing changes."""
        sizes, options = (self._horizon, layout.channels, layout.known), self._options
        ensemble = self._ensemble or Ensemble(*sizes, options["coverage"], options["guard"])
        network = self._network or Network(
            default_network(*sizes, options["seed"]), options["update_every"], self._horizon
        )
        network.check(*sizes)
        self._layout, self._ensemble, self._network = layout, ensemble, network
        return ensemble, network
