"""How well an identified model fits a record, and what its residuals still hold."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.sysid import records
from keras_rnnbook.sysid.dynamic import DynamicModel, predictor_of, quantile
from keras_rnnbook.sysid.records import Records


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """What `rb.models.diagnose` returns.

    Attributes:
        rmse: The free run's root mean squared error, `(outputs,)`.
        fit: `100 (1 - rmse / std(y))`: 100 is perfect, and 0 no better than the mean.
        autocorrelation: Of the one-step residuals at lags 0…L, `(L + 1, outputs)`.
        autocorrelation_band: White residuals stay within plus or minus this number.
        cross_correlation: Of the residual at `t` with the input at `t - k`, for `k` = -L…L:
            `(2 L + 1, inputs, outputs)`.
        cross_correlation_band: The same bound for residuals that are independent of the inputs,
            `(inputs, outputs)`.
        measured, simulated: The scored rows, `(time, outputs)`, recording after recording.

    >>> model, y = rb.models.AR(1), np.random.default_rng(0).normal(size=100)
    >>> history = model.identify(None, y)
    >>> rb.models.diagnose(model, None, y, max_lag=5).autocorrelation.shape
    (6, 1)
    """

    rmse: np.ndarray
    fit: np.ndarray
    autocorrelation: np.ndarray = field(repr=False)
    autocorrelation_band: float = field(repr=False)
    cross_correlation: np.ndarray = field(repr=False)
    cross_correlation_band: np.ndarray = field(repr=False)
    measured: np.ndarray = field(repr=False)
    simulated: np.ndarray = field(repr=False)
    _names: tuple[list[str], list[str]] = field(repr=False)

    def plot(self) -> Any:
        """A Matplotlib figure with a row for each output: the free run, then the tests."""
        inputs, outputs = self._names
        figure, grid = _checks.pyplot().subplots(
            len(outputs),
            2 + len(inputs),
            figsize=(10 + 3 * len(inputs), 3 * len(outputs)),
            width_ratios=[7, 3] + [3] * len(inputs),
            squeeze=False,
            layout="constrained",
        )
        lags = len(self.autocorrelation) - 1
        for j, (run, *tests) in enumerate(grid):
            run.plot(self.measured[:, j], color="0.5", label="measured")
            run.plot(self.simulated[:, j], label="simulated")
            title = f"Free run: RMSE {self.rmse[j]:.3g}, fit {self.fit[j]:.1f}%"
            run.set(xlabel="Step", ylabel=outputs[j], title=title)
            run.legend()
            panels = [("Residual", self.autocorrelation[:, j], self.autocorrelation_band)]
            for i, u in enumerate(inputs):
                values, band = self.cross_correlation[:, i, j], self.cross_correlation_band[i, j]
                panels.append((f"Residual–{u}", values, band))
            for axes, (name, values, band) in zip(tests, panels, strict=True):
                axes.axhspan(-band, band, color="0.85")
                axes.vlines(np.arange(lags + 1 - len(values), lags + 1), 0, values)
                axes.set(xlabel="Lag", title=f"{name} correlation")
        return figure


def diagnose(
    model: DynamicModel,
    u: Records | None,
    y: Any,
    *,
    warmup: int | None = None,
    max_lag: int = 25,
    level: float = 0.95,
) -> Diagnosis:
    """Scores the free run of an `AR` or `NARX` model on records, and tests its residuals.

    Args:
        u, y: Records `(time, channels)`, as for `identify`, and preferably other ones.
        warmup: The rows of each recording that start its run and are not scored. The default is
            `model.lags`.
        max_lag: How far the correlations reach.
        level: The probability with which a band holds each correlation of a correct model.

    >>> u = np.random.default_rng(0).normal(size=100)
    >>> model = rb.models.AR(1)
    >>> history = model.identify(u, np.cumsum(u))
    >>> rb.models.diagnose(model, u, np.cumsum(u)).fit.round(3).tolist()
    [100.0]
    """
    if not isinstance(model, DynamicModel):
        raise ValueError(f"Expected an `rb.models.AR` or `rb.models.NARX`. Received: {model!r}")
    _, inputs, outputs = predictor = predictor_of(model)
    warmup = _checks.optional_integer("warmup", warmup, model.lags) or model.lags
    max_lag, z = _checks.integer("max_lag", max_lag), quantile(level)
    parts = records.unbroken(predictor.read(u, y), warmup)
    measured = np.concatenate([b[warmup:] for _, b in parts])
    simulated = np.concatenate(
        [predictor.free_run(a[:warmup], b[:warmup], a[warmup:]) for a, b in parts]
    )
    rmse = np.sqrt(np.mean((simulated - measured) ** 2, axis=0))
    spread = np.where(np.ptp(measured, axis=0) > 0, measured.std(axis=0), np.nan)

    residuals = _standardized([(b - predictor.ahead(a, b, 1))[warmup:] for a, b in parts], max_lag)
    drives = _standardized([a[warmup:, : inputs.width] for a, _ in parts], max_lag)
    own, driving = (np.einsum("kii->ki", _correlate(x, x, max_lag)) for x in (residuals, drives))
    # Bartlett's formula, since two coloured signals correlate more by chance than white ones do.
    variance = np.maximum(driving.T @ own, 0) / len(measured)
    u_names, y_names = (
        columns.names or [f"{letter}{i}" for i in range(columns.width)]
        for letter, columns in zip("uy", (inputs, outputs), strict=True)
    )
    return Diagnosis(
        rmse=rmse,
        fit=100 * (1 - rmse / spread),
        autocorrelation=own[max_lag:],
        autocorrelation_band=z / len(measured) ** 0.5,
        cross_correlation=_correlate(drives, residuals, max_lag),
        cross_correlation_band=z * np.sqrt(variance),
        measured=measured,
        simulated=simulated,
        _names=(u_names, y_names),
    )


def _standardized(parts: list[np.ndarray], gap: int) -> np.ndarray:
    """Columns of zero mean and unit norm, with zeros after each part so that no lag spans two."""
    whole = np.concatenate(parts)
    norm = np.where(np.ptp(whole, axis=0) > 0, whole.std(axis=0) * len(whole) ** 0.5, np.inf)
    mean = whole.mean(axis=0)
    return np.concatenate([np.pad((x - mean) / norm, [(0, gap), (0, 0)]) for x in parts])


def _correlate(a: np.ndarray, b: np.ndarray, lags: int) -> np.ndarray:
    return np.stack([np.roll(a, k, axis=0).T @ b for k in range(-lags, lags + 1)])
