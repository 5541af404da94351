"""The linear autoregressive model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_rnnbook._types import Config, Delays
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.ops import parse_lags
from keras_rnnbook.sysid.dynamic import DynamicModel
from keras_rnnbook.sysid.estimation.tracking import Information
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS
from keras_rnnbook.sysid.prediction.network import Network
from keras_rnnbook.sysid.preparation import cleaning
from keras_rnnbook.sysid.preparation.records import Pair, Records


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class AR(DynamicModel):
    """`y_t = c + Σ_k y_{t-k} A_k + Σ_k u_{t-k} B_k + ε_t`, fitted by least squares.

    It has the methods of `rb.models.NARX`, and computes in float64 unless given a `dtype`.

    Args:
        order: `K` for lags 1…K of `y`, a list of exact lags, or one such list for each output.
        input_delays: The same for `u`, if there is one, but from lag 0.

    >>> model = rb.models.AR(1)
    >>> history = model.identify(None, [0, 2, 3, 3.5, 3.75])
    >>> model.intercept.round(3).tolist(), model.coefficients.round(3).tolist()
    ([2.0], [[[0.5]]])
    """

    def __init__(self, order: Delays, input_delays: Delays = 0, **kwargs: Any) -> None:
        layer = {"input_delays": input_delays, "output_delays": parse_lags("order", order, 1)}
        super().__init__(layer | {"hidden_units": ()}, **{"dtype": "float64"} | kwargs)

    def identify(
        self, u: Records | None, y: Records, *, error_codes: ErrorCodes = None
    ) -> dict[str, list[float]]:
        """Fits the one-step predictions of `y`, `(time, outputs)`, given `u` or None.

        `error_codes` is as for `NARX.identify`.

        Returns `loss`: a list of one mean squared error, in units of the outputs' variance.
        """
        parts = self._prepare(*cleaning.for_identification(u, y, error_codes))
        lags, taps = self.lags, self._network.taps()

        def delayed(signal: int, lag: int) -> np.ndarray:
            return np.concatenate([p[signal][lags - lag : len(p[signal]) - lag] for p in parts])

        targets = delayed(1, 0)
        columns = [delayed(signal, lag)[:, channel] for signal, lag, channel in taps]
        regressors = np.column_stack([*columns, np.ones(len(targets))])
        solution = np.linalg.lstsq(regressors, targets, rcond=None)[0]
        self._network.layer.set_weights([solution[:-1], solution[-1]])
        residuals = targets - regressors @ solution
        loss = float(np.mean(residuals**2))
        # Past the size that `adapt` takes, the curvature would only fill the model's files.
        gram, known = regressors.T @ regressors, None
        if solution.size <= MAX_WEIGHTS:
            known = Information(np.kron(gram, np.eye(targets.shape[1])), targets.size, loss, 0, 1)
        self._learned(residuals.T @ residuals / len(residuals), known)
        return {"loss": [loss]}

    @property
    def intercept(self) -> np.ndarray:
        """`c`, of shape `(outputs,)`. Like the coefficients, it is in the user's units."""
        network = self._network
        at_means = network.y.exactly(network.layer.get_weights()[1], back=True)
        inputs = network.u.mean.numpy() @ self._by_lag(0).sum(axis=0)
        return at_means - inputs - network.y.mean.numpy() @ self.coefficients.sum(axis=0)

    @property
    def coefficients(self) -> np.ndarray:
        """`A_1, A_2, …` as `(lags, outputs, outputs)`, with zeros at lags that are left out."""
        return self._by_lag(1)[1:]

    @property
    def input_coefficients(self) -> np.ndarray:
        """`B_0, B_1, …` as `(lags, inputs, outputs)`."""
        return self._by_lag(0)[:, : self._identified().inputs.width]

    @property
    def noise_variance(self) -> np.ndarray:
        """The mean square of the residuals in `identify`, `(outputs,)`."""
        return self._network.y.scale.numpy() ** 2 * np.diag(self._errors.value)

    def get_config(self) -> Config:
        given = self._arguments.value
        own = {"order": given["output_delays"], "input_delays": given["input_delays"]}
        return super().get_config() | own

    def _admit(self, network: Network, parts: Sequence[Pair]) -> None:
        rows = sum(len(y) - network.lags for _, y in parts)
        if rows <= (unknowns := len(network.taps()) + 1):
            raise ValueError(
                f"Expected more rows than the {unknowns} coefficients of each output. Received "
                f"{rows} after the first {network.lags}. Use a longer record or fewer lags."
            )

    def _by_lag(self, signal: int) -> np.ndarray:
        network = self._network
        rows = zip(network.taps(), network.layer.get_weights()[0], strict=True)
        own = {(lag, channel): row for (s, lag, channel), row in rows if s == signal}
        depth = max((lag for lag, _ in own), default=-1) + 1
        table = np.zeros((depth, network.widths[signal], network.layer.units))
        for place, row in own.items():
            table[place] = row
        scale = (network.u, network.y)[signal].scale.numpy()
        return table * network.y.scale.numpy() / scale[:, None]

    def _spread(self, steps: int, age: int) -> np.ndarray:
        # Row i starts with a unit shock in output i. The last row has none, and is subtracted.
        network, lags = self._network, self.lags
        (inputs, outputs), steps = network.widths, age + steps
        u, y = np.zeros((outputs + 1, lags + steps, inputs)), np.zeros((outputs + 1, lags, outputs))
        y[:-1, -1] = np.eye(outputs)
        starts = [network.state_after(*history) for history in zip(u[:, :lags], y, strict=True)]
        runs = network.run(np.concatenate(starts), u[:, lags:])
        response = np.concatenate([y[:-1, -1:], (runs[:-1] - runs[-1])[:, :-1]], axis=1)
        variance = np.einsum("itk,ij,jtk->tk", response, self._errors.value, response)
        return np.sqrt(np.maximum(variance, 0).cumsum(axis=0))[age:]
