"""How well an identified model fits a record, and what its residuals still hold."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.dynamic import DynamicModel, predictor_of, quantile
from keras_rnnbook.sysid.linearization import Linearization, linearize
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Records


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
        linearization: The model near the records' mean inputs and outputs.
        step_response: Its response to a unit step in each input, `(steps, inputs, outputs)`.
        frequencies, frequency_response: Radians a step, and its complex gain at each,
            `(frequencies, inputs, outputs)`.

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
    linearization: Linearization = field(repr=False)

    @property
    def step_response(self) -> np.ndarray:
        """It lasts five of the slowest time constants, within 20 to 1,000 steps."""
        slowest = np.max(abs(np.linalg.eigvals(self.linearization.A)), initial=0)
        return self.linearization.step_response(int(max(5 / max(1 - slowest, 0.005), 20)))

    @property
    def frequencies(self) -> np.ndarray:
        return np.geomspace(1e-3, np.pi, 500)

    @property
    def frequency_response(self) -> np.ndarray:
        return self.linearization.frequency_response(self.frequencies)

    def plot_responses(self) -> Any:
        """A Matplotlib figure with a row for each input and output: the step, gain and phase."""
        pairs = list(product(*map(enumerate, self._names)))
        if not pairs:
            raise ValueError("Expected a model with inputs to respond to. This one has none.")
        figure, grid = _checks.import_pyplot().subplots(
            len(pairs), 3, figsize=(12, 3 * len(pairs)), squeeze=False, layout="constrained"
        )
        steps, gains = self.step_response, self.frequency_response
        for ((i, u), (j, y)), (step, gain, phase) in zip(pairs, grid, strict=True):
            step.plot(steps[:, i, j])
            step.set(xlabel="Step", ylabel=y, title=f"Unit step in {u}")
            gain.loglog(self.frequencies, abs(gains[:, i, j]))
            gain.set(xlabel="Radians a step", title="Gain")
            phase.semilogx(self.frequencies, np.degrees(np.unwrap(np.angle(gains[:, i, j]))))
            phase.set(xlabel="Radians a step", title="Phase, degrees")
        return figure

    def plot(self) -> Any:
        """A Matplotlib figure with a row for each output: the free run, then the tests."""
        inputs, outputs = self._names
        figure, grid = _checks.import_pyplot().subplots(
            len(outputs),
            2 + len(inputs),
            figsize=(10 + 3 * len(inputs), 3 * len(outputs)),
            width_ratios=[7, 3] + [3] * len(inputs),
            squeeze=False,
            layout="constrained",
        )
        lags = len(self.autocorrelation) - 1
        marker = "." if np.isnan(self.measured).any() else None  # A lone value draws no line.
        for j, (run, *tests) in enumerate(grid):
            run.plot(self.measured[:, j], color="0.5", label="measured", marker=marker)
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
    """Scores the free run of an identified model on records, and tests its residuals.

    Args:
        u, y: Records `(time, channels)`, as for `identify`, and preferably other ones.
        warmup: The rows of each recording that start its run and are not scored. The default is
            `model.lags`, or up to 50 for a `StateSpace`.
        max_lag: How far the correlations reach.
        level: The probability with which a band holds each correlation of a correct model.

    >>> u = np.random.default_rng(0).normal(size=100)
    >>> model = rb.models.AR(1)
    >>> history = model.identify(u, np.cumsum(u))
    >>> rb.models.diagnose(model, u, np.cumsum(u)).fit.round(3).tolist()
    [100.0]
    """
    if not isinstance(model, DynamicModel):
        raise ValueError(f"Expected an `rb.models.AR`, `NARX` or `StateSpace`. Received: {model!r}")
    # The residuals are to show what the network lacks, which the residual model would hide.
    network, inputs, outputs, _ = predictor = predictor_of(model)._replace(residual=None)
    pairs = [(a.values, b.values) for a, b in predictor.read(u, y)]
    default = max(min(network.warmup, min(len(b) for _, b in pairs) // 2), network.lags)
    warmup = _checks.optional_integer("warmup", warmup, model.lags) or default
    max_lag, z = _checks.integer("max_lag", max_lag), quantile(level)
    parts = records.unbroken(pairs, warmup, network.has_filter, "`warmup`")
    measured = np.concatenate([b[warmup:] for _, b in parts])
    simulated = np.concatenate(
        [predictor.free_run(a[:warmup], b[:warmup], a[warmup:]) for a, b in parts]
    )
    rmse = np.sqrt(np.mean((simulated - measured) ** 2, axis=0, where=~np.isnan(measured)))
    spread = np.where(varies(measured), np.nanstd(measured, axis=0), np.nan)

    residuals = _standardized([(b - predictor.ahead(a, b, 1))[warmup:] for a, b in parts], max_lag)
    drives = _standardized([a[warmup:, : inputs.width] for a, _ in parts], max_lag)
    own, driving = (np.einsum("kii->ki", _correlate(x, x, max_lag)) for x in (residuals, drives))
    # Bartlett's formula, since two coloured signals correlate more by chance than white ones do.
    variance = np.maximum(driving.T @ own, 0) / len(measured)
    means = (np.nanmean(np.concatenate(x), axis=0) for x in zip(*parts, strict=True))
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
        linearization=linearize(network, *network.scaled(*means), inputs=inputs.width),
    )


def _standardized(parts: list[np.ndarray], gap: int) -> np.ndarray:
    """Columns of zero mean and unit norm, with zeros after each part so that no lag spans two."""
    whole = np.concatenate(parts)
    mean = np.nanmean(whole, axis=0)
    norm = np.where(varies(whole), np.nansum((whole - mean) ** 2, axis=0) ** 0.5, np.inf)
    return np.nan_to_num(
        np.concatenate([np.pad((x - mean) / norm, [(0, gap), (0, 0)]) for x in parts])
    )


def _correlate(a: np.ndarray, b: np.ndarray, lags: int) -> np.ndarray:
    return np.stack([np.roll(a, k, axis=0).T @ b for k in range(-lags, lags + 1)])
