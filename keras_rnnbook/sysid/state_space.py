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
from keras_rnnbook.sysid.prediction.network import FilteredNetwork, Network
from keras_rnnbook.sysid.preparation.records import Pair


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class StateSpace(FittedModel):
    """`x_{t+1} = A x_t + B u_t + f(x_t, u_t)` and `y_t = C x_t + D u_t + g(x_t, u_t)`.

    `f` and `g` are the outputs of one MLP. The model has the methods of `rb.models.NARX`. An
    extended Kalman filter estimates `x` from measured history, of which 50 rows are usually
    enough. Outputs may be NaN wherever they were not measured.

    Args:
        states: The size of `x`.
        hidden_units: The widths of the MLP's hidden layers. With none the model is linear.
        activation: That of the hidden layers.
        input_delays: The lags at which it reads `u`, as for `NARX`: `[5]` is a dead time of five
            steps, which would otherwise take five states.

    >>> u = np.random.default_rng(0).normal(size=200)
    >>> y = np.convolve(u, 0.5 ** np.arange(40))[:200]
    >>> model = rb.models.StateSpace(states=1, hidden_units=())
    >>> history = model.identify(u, y, verbose=False)
    >>> np.allclose(model.simulate(u, y[:50]), y, atol=1e-3)
    True
    """

    _cell, _recipe, _horizon_alone = StateSpaceCell, StateSpaceFit, SERIES_HORIZON

    def __init__(
        self,
        states: int,
        hidden_units: int | Sequence[int] = (8,),
        activation: Activation = "tanh",
        input_delays: Delays = 0,
        **kwargs: Any,
    ) -> None:
        layer = {"states": states, "hidden_units": hidden_units, "activation": activation}
        super().__init__(layer | {"input_delays": input_delays}, **kwargs)

    def _admit(self, network: Network, parts: Sequence[Pair]) -> None:
        super()._admit(network, parts)
        rows = max(len(y) for _, y in parts) - network.lags + network.cell.states
        measured = sum(np.sum(~np.isnan(y).all(axis=1)) for _, y in parts)
        if min(rows, measured) < (least := 3 * network.cell.states + 3):
            raise ValueError(
                f"Expected more measured rows: {least} for {network.cell.states} state(s), and a "
                f"recording that long. Received {min(rows, measured)}. Use fewer states."
            )

    def _new_network(self, outputs: int, inputs: int, arguments: Config) -> Network:
        cell = StateSpaceCell(outputs, **arguments, name="cell", dtype=self.dtype_policy)
        return FilteredNetwork(RNN(cell, return_sequences=True, name="plant"), inputs)
