"""The nonlinear autoregressive model with exogenous inputs."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Config, Delays
from keras_rnnbook.sysid.dynamic import DynamicModel
from keras_rnnbook.sysid.identification import LONGEST_HORIZON, Identification
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS, checked_decay
from keras_rnnbook.sysid.network import Network
from keras_rnnbook.sysid.records import Records


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class NARX(DynamicModel):
    """`y_t = f(u_t, …, u_{t-Kx}, y_{t-1}, …, y_{t-Ky})`, with `f` an MLP plus a linear term.

    `identify` builds, scales and fits it. Its methods take records, `(time, channels)` or
    `(time,)`, as lists, arrays, Series or DataFrames. A list of arrays is several recordings.
    As a Keras model it runs in closed loop, `(batch, time, inputs) -> (batch, time, outputs)`, in
    the user's units. One that was identified with `u=None` takes a single input and ignores it.

    Args:
        input_delays: `Kx` for lags 0…Kx, a list of exact lags, or one such list for each input.
        output_delays: `Ky` for lags 1…Ky, a list of exact lags, or one for each output.
        hidden_units: The widths of the hidden layers.
        activation: That of the hidden layers.

    >>> u = np.random.default_rng(0).uniform(-1, 1, 200)
    >>> y = np.convolve(np.tanh(2 * u), 0.5 ** np.arange(20))[:200]
    >>> model = rb.models.NARX(input_delays=0, output_delays=1, hidden_units=2)
    >>> history = model.identify(u, y, horizon=1, verbose=False)
    >>> np.allclose(model.simulate(u, y[:1]), y, atol=0.01)
    True
    """

    def __init__(
        self,
        input_delays: Delays,
        output_delays: Delays,
        hidden_units: int | Sequence[int] = (8,),
        activation: Activation = "tanh",
        **kwargs: Any,
    ) -> None:
        layer = {"input_delays": input_delays, "output_delays": output_delays}
        super().__init__(layer | {"hidden_units": hidden_units, "activation": activation}, **kwargs)

    def identify(
        self,
        u: Records | None,
        y: Records,
        *,
        horizon: int | None = None,
        iterations: int = 100,
        weight_decay: float | str = "evidence",
        verbose: bool = True,
    ) -> dict[str, list[float]]:
        """Fits the model afresh by Levenberg–Marquardt: in open loop, then on ever longer runs.

        It keeps the weights that ran best over `horizon` steps, also if it is interrupted.
        `keras.utils.set_random_seed` fixes the starting weights.

        Args:
            u, y: Records `(time, inputs)` and `(time, outputs)`. `u` may be None. A row with NaN
                splits a recording.
            horizon: The longest free run to fit; 1 fits one-step predictions only. The default
                is 1024 with inputs, and 1 without, where a long run only decays to the mean.
            iterations: The most for a stage. Those that only lead up to `horizon` take up to 20.
            weight_decay: As for `rb.levenberg_marquardt`, on the scaled records.

        Returns:
            For each iteration its `stage`, `horizon`, `weight_decay` and `loss`, which is the
            mean squared error in units of the outputs' variance.
        """
        default = 1 if u is None else LONGEST_HORIZON
        horizon = _checks.optional_integer("horizon", horizon) or default
        iterations, decay = _checks.integer("iterations", iterations), checked_decay(weight_decay)
        parts = self._prepare(u, y)
        job = Identification(self._network, parts, horizon, verbose)
        try:
            job.run(iterations, decay)
        finally:
            self._errors.value = job.finish()
        return job.history

    def get_config(self) -> Config:
        return super().get_config() | self._arguments.value

    def _admit(self, network: Network, rows: int) -> None:
        if (size := network.layer.count_params()) > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `identify`. Received {size}. Use "
                "fewer lags or units, or train an `rb.layers.NARX` with `fit`."
            )

    def _spread(self, steps: int) -> np.ndarray:
        if steps > len(self._errors.value):
            raise ValueError(
                f"Expected at most {len(self._errors.value)} steps with `level`, which is as far "
                f"as `identify` could measure the errors. Received: steps={steps}"
            )
        return self._errors.value[:steps]
