"""The nonlinear autoregressive model with exogenous inputs."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_rnnbook._types import Activation, Delays
from keras_rnnbook.sysid.estimation.narx_fit import NARXFit
from keras_rnnbook.sysid.fitted import FittedModel


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class NARX(FittedModel):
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

    _recipe, _horizon_alone = NARXFit, 1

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
