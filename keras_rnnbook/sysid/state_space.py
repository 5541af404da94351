"""The neural state-space model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_rnnbook._types import Activation, Config, Delays
from keras_rnnbook.cells.state_space import StateSpaceCell
from keras_rnnbook.layers import RNN
from keras_rnnbook.sysid.estimation.fitting import SERIES_HORIZON
from keras_rnnbook.sysid.estimation.state_space_fit import StateSpaceFit
from keras_rnnbook.sysid.fitted import FittedModel
from keras_rnnbook.sysid.prediction.network import PlantNetwork, StateSpaceNetwork
from keras_rnnbook.sysid.preparation.signals import Pair

_MIN_STEPS_PER_STATE = 3  # The output counts as one more state.


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class StateSpace(FittedModel):
    """A state-space model with a neural network beside its linear part.

    It is `x_{t+1} = A x_t + B u_t + f(x_t, u_t)` and `y_t = C x_t + D u_t + g(x_t, u_t)`, where
    `f` and `g` are the outputs of one MLP. The model has the methods of `rb.models.NARX`. An
    extended Kalman filter estimates `x` from measured history, of which 50 time steps are usually
    enough. Outputs may be NaN wherever they were not measured.

    Its linear part is kept stable. For a plant that is unstable on its own, give `identify` a
    `horizon` of 64 or less.

    Args:
        states: The size of `x`.
        hidden_units: The widths of the MLP's hidden layers. With none the model is linear.
        activation: The activation of the hidden layers.
        input_delays: The lags at which it reads `u`, as for `NARX`: `[5]` is a dead time of five
            steps, which would otherwise take five states.
        **kwargs: Keras's `name`, `trainable` and `dtype`, which is "float32" or "float64".

    Raises:
        ValueError: If the number of states, a lag, a width or the dtype is not valid.

    Examples:
        >>> u = np.random.default_rng(0).normal(size=200)
        >>> y = np.convolve(u, 0.5 ** np.arange(40))[:200]
        >>> model = rb.models.StateSpace(states=1, hidden_units=())
        >>> history = model.identify(u, y, verbose=False)
        >>> np.allclose(model.simulate(u, y[:50]), y, atol=1e-3)
        True
    """

    _cell_class = StateSpaceCell
    _fit_class = StateSpaceFit
    _series_horizon = SERIES_HORIZON

    def __init__(
        self,
        states: int,
        hidden_units: int | Sequence[int] = (8,),
        activation: Activation = "tanh",
        input_delays: Delays = 0,
        **kwargs: Any,
    ) -> None:
        cell_arguments = {
            "states": states,
            "hidden_units": hidden_units,
            "activation": activation,
            "input_delays": input_delays,
        }
        super().__init__(cell_arguments, **kwargs)

    def _check_identifiable(self, network: PlantNetwork, parts: Sequence[Pair]) -> None:
        super()._check_identifiable(network, parts)
        states = network.cell.states
        dead_time = network.lags - states
        longest = max(len(y) for _, y in parts) - dead_time
        measured = sum(np.sum(~np.isnan(y).all(axis=1)) for _, y in parts)
        required = _MIN_STEPS_PER_STATE * (states + 1)
        if min(longest, measured) < required:
            raise ValueError(
                f"Expected more measured rows: {required} for {states} state(s), and a "
                f"recording that long. Received {min(longest, measured)}. Use fewer states."
            )

    def _make_layers(self, input_count: int, output_count: int, arguments: Config) -> PlantNetwork:
        cell = StateSpaceCell(output_count, **arguments, name="cell", dtype=self.dtype_policy)
        return StateSpaceNetwork(RNN(cell, return_sequences=True, name="plant"), input_count)
