"""The linear autoregressive model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_rnnbook._types import Config, Delays
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.data.ridge import ridge
from keras_rnnbook.ops import parse_lags
from keras_rnnbook.sysid.dynamic import DynamicModel
from keras_rnnbook.sysid.estimation.tracking import Information
from keras_rnnbook.sysid.least_squares.solver import MAX_WEIGHTS
from keras_rnnbook.sysid.prediction.network import FEEDBACK, INPUTS, PlantNetwork
from keras_rnnbook.sysid.preparation.records import Records
from keras_rnnbook.sysid.preparation.signals import Pair


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class AR(DynamicModel):
    """A linear autoregressive model, with or without inputs, fitted by least squares.

    It is `y_t = c + Σ_k y_{t-k} A_k + Σ_k u_{t-k} B_k + ε_t`, and has the methods of
    `rb.models.NARX`.

    Args:
        order: `K` for lags 1…K of `y`, a list of exact lags, or one such list for each output.
        input_delays: The same for `u`, if there is one, but from lag 0.
        **kwargs: Keras's `name`, `trainable` and `dtype`, which is "float64" by default.

    Raises:
        ValueError: If a lag or the dtype is not valid.

    Examples:
        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [0, 2, 3, 3.5, 3.75])
        >>> model.intercept.round(3).tolist(), model.coefficients.round(3).tolist()
        ([2.0], [[[0.5]]])
    """

    def __init__(self, order: Delays, input_delays: Delays = 0, **kwargs: Any) -> None:
        cell_arguments = {
            "input_delays": input_delays,
            "output_delays": parse_lags("order", order, 1),
            "hidden_units": (),
        }
        kwargs.setdefault("dtype", "float64")
        super().__init__(cell_arguments, **kwargs)

    def identify(
        self, u: Records | None, y: Records, *, error_codes: ErrorCodes = None
    ) -> dict[str, list[float]]:
        """Fit the one-step predictions by least squares.

        Args:
            u: The inputs, `(time, inputs)`, or None for a time series.
            y: The outputs, `(time, outputs)`. A time step with NaN in either splits a recording.
            error_codes: As for `NARX.identify`.

        Returns:
            `loss`, a list of one mean squared error in units of the outputs' variance.

        Raises:
            ValueError: If the records are malformed, have no more time steps than an output has
                coefficients, or have other widths than in an earlier call.
        """
        parts = self._prepare_for_identification(u, y, error_codes)
        network = self._network

        def lagged(signal: int, lag: int, channel: int) -> np.ndarray:
            arrays = [part[signal] for part in parts]
            return np.concatenate([x[network.lags - lag : len(x) - lag, channel] for x in arrays])

        targets = np.concatenate([outputs[network.lags :] for _, outputs in parts])
        columns = [lagged(*tap) for tap in network.all_taps()]
        regressors = np.column_stack([*columns, np.ones(len(targets))])
        solution = ridge(regressors, targets, penalty=0)
        network.layer.set_weights([solution[:-1], solution[-1]])

        residuals = targets - regressors @ solution
        loss = float(np.mean(residuals**2))
        self._errors.value = residuals.T @ residuals / len(residuals)  # the noise covariance
        information = None
        # Past the size that `adapt` takes, the curvature would only fill the model's files.
        if solution.size <= MAX_WEIGHTS:
            curvature = np.kron(regressors.T @ regressors, np.eye(network.output_count))
            information = Information(curvature, targets.size, loss, weight_decay=0, horizon=1)
        self._set_information(information)
        return {"loss": [loss]}

    @property
    def intercept(self) -> np.ndarray:
        """The constant `c`, `(outputs,)`. Like the coefficients, it is in the user's units."""
        network = self._network
        _, bias = network.layer.get_weights()
        output_at_means = network.y_scaling.to_user_units(bias)
        from_inputs = network.u_scaling.mean.numpy() @ self._coefficients_by_lag(INPUTS).sum(axis=0)
        from_outputs = network.y_scaling.mean.numpy() @ self.coefficients.sum(axis=0)
        return output_at_means - from_inputs - from_outputs

    @property
    def coefficients(self) -> np.ndarray:
        """The matrices `A_1, A_2, …`, `(lags, outputs, outputs)`, with zeros at unused lags."""
        return self._coefficients_by_lag(FEEDBACK)[1:]

    @property
    def input_coefficients(self) -> np.ndarray:
        """The matrices `B_0, B_1, …`, `(lags, inputs, outputs)`, with zeros at unused lags."""
        return self._coefficients_by_lag(INPUTS)[:, : self._get_predictor().inputs.width]

    @property
    def noise_variance(self) -> np.ndarray:
        """The mean square of the residuals in `identify`, `(outputs,)`."""
        return self._network.y_scaling.scale.numpy() ** 2 * np.diag(self._errors.value)

    def get_config(self) -> Config:
        arguments = self._cell_arguments.value
        lags = {"order": arguments["output_delays"], "input_delays": arguments["input_delays"]}
        return super().get_config() | lags

    def _check_identifiable(self, network: PlantNetwork, parts: Sequence[Pair]) -> None:
        samples = sum(len(y) - network.lags for _, y in parts)
        unknowns = len(network.all_taps()) + 1
        if samples <= unknowns:
            raise ValueError(
                f"Expected more rows than the {unknowns} coefficients of each output. Received "
                f"{samples} after the first {network.lags}. Use a longer record or fewer lags."
            )

    def _coefficients_by_lag(self, signal: int) -> np.ndarray:
        """Return one signal's coefficients in the user's units, `(lags + 1, channels, outputs)`."""
        network = self._network
        scaling = network.u_scaling if signal == INPUTS else network.y_scaling
        scale = scaling.scale.numpy()
        lags = [lag for lag, _ in network.cell.delay_lines[signal].taps]
        table = np.zeros((max(lags, default=-1) + 1, len(scale), network.output_count))
        kernel, _ = network.layer.get_weights()
        for (tap_signal, lag, channel), row in zip(network.all_taps(), kernel, strict=True):
            if tap_signal == signal:
                table[lag, channel] = row
        return table * network.y_scaling.scale.numpy() / scale[:, None]

    def _forecast_std(self, steps: int, unmeasured_steps: int) -> np.ndarray:
        response = self._shock_responses(unmeasured_steps + steps)
        variances = np.einsum("itk,ij,jtk->tk", response, self._errors.value, response)
        return np.sqrt(np.maximum(variances, 0).cumsum(axis=0))[unmeasured_steps:]

    def _shock_responses(self, steps: int) -> np.ndarray:
        """Return the scaled response to a unit shock in each output, `(shocks, steps, outputs)`."""
        network = self._network
        shocks = np.eye(network.output_count)
        # One more run has no shock, and is subtracted from the others.
        run_count = len(shocks) + 1
        past_u = np.zeros((network.lags, network.input_count))
        past_y = np.zeros((run_count, network.lags, network.output_count))
        past_y[:-1, -1] = shocks
        states = np.concatenate([network.state_after(past_u, y) for y in past_y])
        outputs = network.run(states, np.zeros((run_count, steps, network.input_count)))
        responses = outputs[:-1] - outputs[-1]
        return np.concatenate([shocks[:, None], responses[:, :-1]], axis=1)
