"""The nonlinear autoregressive model with exogenous inputs."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_rnnbook._types import Activation, Delays
from keras_rnnbook.sysid.estimation.narx_fit import NARXFit
from keras_rnnbook.sysid.fitted import FittedModel


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class NARX(FittedModel):
    """A nonlinear autoregressive model with exogenous inputs.

    It is `y_t = f(u_t, …, u_{t-Kx}, y_{t-1}, …, y_{t-Ky})`, where `f` is an MLP plus a linear term.
    `identify` builds, scales and fits it. Its methods take records, `(time, channels)` or
    `(time,)`, as lists, arrays, Series or DataFrames. A list of arrays is several recordings.
    As a Keras model it runs in closed loop, `(batch, time, inputs) -> (batch, time, outputs)`, in
    the user's units. One that was identified with `u=None` takes a single input and ignores it.

    Results keep the pandas index or the column of times of their records. A gap splits a recording,
    with a warning. A constant column gets no weight. Without a `dtype`, the model computes in
    float64 if a column's mean is over 1,000 times its spread.

    Args:
        input_delays: `Kx` for lags 0…Kx, a list of exact lags, or one such list for each input.
        output_delays: `Ky` for lags 1…Ky, a list of exact lags, or one for each output.
        hidden_units: The widths of the hidden layers.
        activation: The activation of the hidden layers.
        **kwargs: Keras's `name`, `trainable` and `dtype`, which is "float32" or "float64".

    Raises:
        ValueError: If there is no lag at all, or if a lag, a width or the dtype is not valid.

    Examples:
        >>> u = np.random.default_rng(0).uniform(-1, 1, 200)
        >>> y = np.convolve(np.tanh(2 * u), 0.5 ** np.arange(20))[:200]
        >>> model = rb.models.NARX(input_delays=0, output_delays=1, hidden_units=2)
        >>> history = model.identify(u, y, horizon=1, verbose=False)
        >>> np.allclose(model.simulate(u, y[:1]), y, atol=0.01)
        True
    """

    _fit_class = NARXFit
    _series_horizon = 1

    def __init__(
        self,
        input_delays: Delays,
        output_delays: Delays,
        hidden_units: int | Sequence[int] = (8,),
        activation: Activation = "tanh",
        **kwargs: Any,
    ) -> None:
        cell_arguments = {
            "input_delays": input_delays,
            "output_delays": output_delays,
            "hidden_units": hidden_units,
            "activation": activation,
        }
        super().__init__(cell_arguments, **kwargs)
