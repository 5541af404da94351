"""How well an identified model fits a record, and what its residuals still hold."""

from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.dynamic import DynamicModel, get_predictor, normal_quantile
from keras_rnnbook.sysid.linearization import Linearization, linearize_network
from keras_rnnbook.sysid.prediction.predictor import Predictor
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Columns, Records
from keras_rnnbook.sysid.preparation.signals import Pair, concatenate_parts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A step response lasts so many of the slowest time constant, within these numbers of steps.
_RESPONSE_TIME_CONSTANTS = 5
_MIN_RESPONSE_STEPS = 20
_MAX_RESPONSE_STEPS = 1000
_LOWEST_FREQUENCY = 1e-3
_FREQUENCY_COUNT = 500


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The scores and residual tests that `rb.models.diagnose` returns. `L` is its `max_lag`.

    Attributes:
        rmse: The free run's root mean squared error, `(outputs,)`.
        fit: `100 (1 - rmse / std(y))`, `(outputs,)`. 100 is perfect, and 0 no better than the mean.
        autocorrelation: That of the one-step residuals at lags 0…L, `(L + 1, outputs)`.
        autocorrelation_band: White residuals stay within plus or minus this number.
        cross_correlation: That of the residual at `t` with the input at `t - k`, for `k` = -L…L,
            `(2 L + 1, inputs, outputs)`.
        cross_correlation_band: The same bound for residuals that are independent of the inputs,
            `(inputs, outputs)`.
        measured: The outputs that were scored, `(time, outputs)`, recording after recording.
        simulated: The free run at the same time steps.
        linearization: The model near the records' mean inputs and outputs.

    Examples:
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
    _names: tuple[list[str], list[str]] = field(repr=False)  # of the inputs and the outputs
    linearization: Linearization = field(repr=False)

    @property
    def step_response(self) -> np.ndarray:
        """The linearised model's response to a unit step in each input, `(steps, inputs, outputs)`.

        It lasts five of the slowest time constants, within 20 to 1,000 steps.
        """
        slowest_pole = np.max(abs(np.linalg.eigvals(self.linearization.A)), initial=0)
        decay_rate = max(1 - slowest_pole, _RESPONSE_TIME_CONSTANTS / _MAX_RESPONSE_STEPS)
        steps = max(_RESPONSE_TIME_CONSTANTS / decay_rate, _MIN_RESPONSE_STEPS)
        return self.linearization.step_response(int(steps))

    @property
    def frequencies(self) -> np.ndarray:
        """The frequencies of `frequency_response` in radians a time step, `(frequencies,)`."""
        return np.geomspace(_LOWEST_FREQUENCY, np.pi, _FREQUENCY_COUNT)

    @property
    def frequency_response(self) -> np.ndarray:
        """The linearised model's complex gains, `(frequencies, inputs, outputs)`."""
        return self.linearization.frequency_response(self.frequencies)

    def plot_responses(self) -> "Figure":
        """Plot the step response, the gain and the phase of the linearised model.

        Returns:
            A Matplotlib figure with a row for each pair of an input and an output.

        Raises:
            ValueError: If the model has no inputs.
            ImportError: If Matplotlib is not installed.
        """
        input_names, output_names = self._names
        pairs = list(product(range(len(input_names)), range(len(output_names))))
        if not pairs:
            raise ValueError("Expected a model with inputs to respond to. This one has none.")
        figure, grid = _checks.import_pyplot().subplots(
            len(pairs), 3, figsize=(12, 3 * len(pairs)), squeeze=False, layout="constrained"
        )
        step_response = self.step_response
        gains = self.frequency_response
        for (i, j), (step_axes, gain_axes, phase_axes) in zip(pairs, grid, strict=True):
            step_axes.plot(step_response[:, i, j])
            title = f"Unit step in {input_names[i]}"
            step_axes.set(xlabel="Step", ylabel=output_names[j], title=title)
            gain_axes.loglog(self.frequencies, abs(gains[:, i, j]))
            gain_axes.set(xlabel="Radians a step", title="Gain")
            phase_axes.semilogx(self.frequencies, np.degrees(np.unwrap(np.angle(gains[:, i, j]))))
            phase_axes.set(xlabel="Radians a step", title="Phase, degrees")
        return figure

    def plot(self) -> "Figure":
        """Plot the free run against the measurements, and the correlations of the residuals.

        Returns:
            A Matplotlib figure with a row for each output.

        Raises:
            ImportError: If Matplotlib is not installed.
        """
        input_names, output_names = self._names
        figure, grid = _checks.import_pyplot().subplots(
            len(output_names),
            2 + len(input_names),
            figsize=(10 + 3 * len(input_names), 3 * len(output_names)),
            width_ratios=[7, 3] + [3] * len(input_names),
            squeeze=False,
            layout="constrained",
        )
        marker = "." if np.isnan(self.measured).any() else None  # A lone value draws no line.
        for j, (run_axes, auto_axes, *cross_axes) in enumerate(grid):
            run_axes.plot(self.measured[:, j], color="0.5", label="measured", marker=marker)
            run_axes.plot(self.simulated[:, j], label="simulated")
            title = f"Free run: RMSE {self.rmse[j]:.3g}, fit {self.fit[j]:.1f}%"
            run_axes.set(xlabel="Step", ylabel=output_names[j], title=title)
            run_axes.legend()
            self._plot_correlation(
                auto_axes, "Residual", self.autocorrelation[:, j], self.autocorrelation_band
            )
            for i, axes in enumerate(cross_axes):
                values = self.cross_correlation[:, i, j]
                band = self.cross_correlation_band[i, j]
                self._plot_correlation(axes, f"Residual–{input_names[i]}", values, band)
        return figure

    def _plot_correlation(self, axes: "Axes", name: str, values: np.ndarray, band: float) -> None:
        """Draw correlations that end at the largest lag, over their band."""
        end = len(self.autocorrelation)
        axes.axhspan(-band, band, color="0.85")
        axes.vlines(np.arange(end - len(values), end), 0, values)
        axes.set(xlabel="Lag", title=f"{name} correlation")


def diagnose(
    model: DynamicModel,
    u: Records | None,
    y: Records,
    *,
    warmup: int | None = None,
    max_lag: int = 25,
    level: float = 0.95,
) -> Diagnosis:
    """Score the free run of an identified model on records, and test its residuals.

    Cross-correlation outside its band at a positive lag points to a missing input lag, and at a
    negative lag to feedback in the experiment. Autocorrelation is a fault in a one-step predictor.
    It is to be expected in a model that was fitted for free runs under measurement noise.

    Args:
        model: An identified `AR`, `NARX` or `StateSpace`.
        u: The inputs, `(time, inputs)`, or None for a model without any.
        y: The outputs, `(time, outputs)`, preferably of records that `identify` has not seen.
        warmup: The time steps of each recording that start its run and are not scored. The
            default is `model.lags`, or up to 50 for a `StateSpace`.
        max_lag: How far the correlations reach.
        level: The probability with which a band holds each correlation of a correct model.

    Returns:
        A `Diagnosis`.

    Raises:
        ValueError: If the model is of another class or not identified, if `warmup` is below
            `model.lags`, or if no recording is longer than `warmup`.

    Examples:
        >>> u = np.random.default_rng(0).normal(size=100)
        >>> model = rb.models.AR(1)
        >>> history = model.identify(u, np.cumsum(u))
        >>> rb.models.diagnose(model, u, np.cumsum(u)).fit.round(3).tolist()
        [100.0]
    """
    if not isinstance(model, DynamicModel):
        raise ValueError(f"Expected an `rb.models.AR`, `NARX` or `StateSpace`. Received: {model!r}")
    # The residuals are to show what the network lacks, which the residual model would hide.
    predictor = get_predictor(model)._replace(residual_model=None)
    network = predictor.network
    input_count = predictor.inputs.width
    recordings = records.values_of(predictor.read(u, y))
    shortest = min(len(outputs) for _, outputs in recordings)
    default_warmup = max(min(network.warmup, shortest // 2), network.lags)
    warmup = _checks.optional_integer("warmup", warmup, model.lags) or default_warmup
    max_lag = _checks.integer("max_lag", max_lag)
    quantile = normal_quantile(level)
    parts = records.usable_parts(recordings, warmup, network.has_filter, "`warmup`")

    measured = np.concatenate([outputs[warmup:] for _, outputs in parts])
    simulated = np.concatenate([_free_run(predictor, part, warmup) for part in parts])
    rmse = np.sqrt(np.mean((simulated - measured) ** 2, axis=0, where=~np.isnan(measured)))
    deviation = np.where(varies(measured), np.nanstd(measured, axis=0), np.nan)

    one_step_errors = [_one_step_errors(predictor, part)[warmup:] for part in parts]
    residuals = _normalize_and_join(one_step_errors, max_lag)
    inputs = _normalize_and_join([part_u[warmup:, :input_count] for part_u, _ in parts], max_lag)
    residual_autocorrelation = _autocorrelate(residuals, max_lag)
    # Bartlett's formula, since two coloured signals correlate more by chance than white ones do.
    colouring = _autocorrelate(inputs, max_lag).T @ residual_autocorrelation
    cross_variance = np.maximum(colouring, 0) / len(measured)

    all_u, all_y = concatenate_parts(parts)
    mean_u, mean_y = network.to_scaled(np.nanmean(all_u, axis=0), np.nanmean(all_y, axis=0))
    return Diagnosis(
        rmse=rmse,
        fit=100 * (1 - rmse / deviation),
        autocorrelation=residual_autocorrelation[max_lag:],
        autocorrelation_band=quantile / len(measured) ** 0.5,
        cross_correlation=_correlate(inputs, residuals, max_lag),
        cross_correlation_band=quantile * np.sqrt(cross_variance),
        measured=measured,
        simulated=simulated,
        _names=(_column_names(predictor.inputs, "u"), _column_names(predictor.outputs, "y")),
        linearization=linearize_network(network, mean_u, mean_y, input_count),
    )


def _free_run(predictor: Predictor, part: Pair, warmup: int) -> np.ndarray:
    u, y = part
    return predictor.free_run(predictor.make_history(u[:warmup], y[:warmup]), u[warmup:])


def _one_step_errors(predictor: Predictor, part: Pair) -> np.ndarray:
    u, y = part
    return y - predictor.predict_ahead(predictor.make_history(u, y), steps=1)


def _column_names(columns: Columns, prefix: str) -> list[str]:
    return columns.names or [f"{prefix}{i}" for i in range(columns.width)]


def _normalize_and_join(arrays: list[np.ndarray], max_lag: int) -> np.ndarray:
    """Return the arrays end to end, with channels of zero mean and unit norm.

    Zeros follow each array, so that no lag reaches from one into the next.
    """
    joined = np.concatenate(arrays)
    mean = np.nanmean(joined, axis=0)
    norm = np.where(varies(joined), np.nansum((joined - mean) ** 2, axis=0) ** 0.5, np.inf)
    padded = [np.pad((x - mean) / norm, [(0, max_lag), (0, 0)]) for x in arrays]
    return np.nan_to_num(np.concatenate(padded))


def _correlate(a: np.ndarray, b: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the sums of `a[t - lag] b[t]`, as `(2 max_lag + 1, channels of a, channels of b)`."""
    return np.stack([np.roll(a, lag, axis=0).T @ b for lag in range(-max_lag, max_lag + 1)])


def _autocorrelate(x: np.ndarray, max_lag: int) -> np.ndarray:
    """Return each channel's correlation with itself, `(2 max_lag + 1, channels)`."""
    return np.einsum("kii->ki", _correlate(x, x, max_lag))
