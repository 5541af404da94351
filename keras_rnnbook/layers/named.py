"""The built-in cells as layers, each taking its cell's arguments and the layer's together."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Config, Delays, Shape
from keras_rnnbook.cells import (
    Cell,
    GRUCell,
    LRUCell,
    LSTMCell,
    MinGRUCell,
    NARXCell,
    SRNCell,
    TDNNCell,
)
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN

_LAYER_ARGUMENTS = {
    *("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask"),
    *("unroll", "name", "trainable", "activity_regularizer", "autocast", "input_shape"),
}
# Stock layers take these to choose between kernels, which makes no difference here.
_IGNORED = {"use_cudnn", "implementation"}


class _Named(RNN):
    def __init__(self, cell_class: type[Cell], *args: object, **kwargs: Any) -> None:
        own = {key: kwargs.pop(key) for key in _LAYER_ARGUMENTS & kwargs.keys()}
        kernel = kwargs.get("use_cudnn", "auto")
        kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        cell = cell_class(*args, name="cell", trainable=own.get("trainable", True), **kwargs)
        super().__init__(cell, **own)
        if cell_class in (GRUCell, LSTMCell):
            self.use_cudnn = kernel

    @property
    def units(self) -> int:
        return self.cell.output_size

    def get_config(self) -> Config:
        kernel = getattr(self, "use_cudnn", "auto")
        own = {} if kernel == "auto" else {"use_cudnn": kernel}
        return self.cell.get_config() | Recurrent.get_config(self) | own


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class SRN(_Named):
    """Elman's simple recurrent network: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.SimpleRNN`, and `layer_norm`.
    See `rb.cells.SRNCell` for the equation and `rb.layers.RNN` for the flags.

    >>> rb.layers.SRN(4, return_sequences=True)(np.ones((2, 5, 3))).shape
    TensorShape([2, 5, 4])
    """

    def __init__(
        self, units: int, activation: Activation = "tanh", use_bias: bool = True, **kwargs: Any
    ):
        super().__init__(SRNCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class LSTM(_Named):
    """Long short-term memory: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.LSTM`, and `layer_norm`.
    See `rb.cells.LSTMCell` for the equations and `rb.layers.RNN` for the flags.

    >>> output, h, c = rb.layers.LSTM(4, return_state=True)(np.ones((2, 5, 3)))
    >>> c.shape
    TensorShape([2, 4])
    """

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(LSTMCell, units, activation, recurrent_activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class GRU(_Named):
    """The gated recurrent unit: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.GRU`, and `layer_norm`.
    See `rb.cells.GRUCell` for the equations and `rb.layers.RNN` for the flags.

    >>> rb.layers.GRU(4, reset_after=False)(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(GRUCell, units, activation, recurrent_activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class LRU(_Named):
    """The linear recurrent unit: `(batch, time, features) -> (batch, units)`.

    Its recurrence is element-wise, so RTRL is exact at any width. It is linear, so put a
    non-linear layer after it. See `rb.cells.LRUCell` for the equations and how long it remembers,
    and `rb.layers.RNN` for the flags.

    >>> y, real, imaginary = rb.layers.LRU(4, return_state=True)(np.ones((2, 5, 3)))
    >>> y.shape, real.shape
    (TensorShape([2, 4]), TensorShape([2, 4]))
    """

    def __init__(
        self, units: int, activation: Activation = None, use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(LRUCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class MinGRU(_Named):
    """The minimal GRU: `(batch, time, features) -> (batch, units)`.

    Its recurrence is element-wise, so RTRL is exact at any width. See `rb.cells.MinGRUCell` for
    the equations and `rb.layers.RNN` for the flags.

    >>> rb.layers.MinGRU(4, return_sequences=True)(np.ones((2, 5, 3))).shape
    TensorShape([2, 5, 4])
    """

    def __init__(
        self, units: int, activation: Activation = "tanh", use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(MinGRUCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class TDNN(_Named):
    """A time-delay layer: `(batch, time, features) -> (batch, time, units)`.

    Whole sequences run as a causal convolution, and single steps through a delay line. Lags
    count valid steps, and the input is zero before the first.

    Args:
        delays: `K` for lags 0…K, a list of exact lags, or one such list for each feature.
        **kwargs: `dropout`, `seed`, the initializer, regularizer and constraint of `kernel` and
            `bias`, and the flags of `rb.layers.RNN`.

    >>> layer = rb.layers.TDNN(4, delays=[0, 1, 24])
    >>> layer(np.ones((2, 5, 3))).shape, layer.receptive_field
    (TensorShape([2, 5, 4]), 25)
    """

    def __init__(
        self,
        units: int,
        delays: Delays,
        activation: Activation = "tanh",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("return_sequences", True)
        super().__init__(TDNNCell, units, delays, activation, use_bias, **kwargs)

    @property
    def receptive_field(self) -> int:
        """How many steps an output spans, the present one included."""
        return self.cell.receptive_field


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class NARX(_Named):
    """A network fed by its own past outputs: `(batch, time, features) -> (batch, time, units)`.

    Called on `x` it runs in closed loop. Called on `[x, y]` it runs in open loop, and predicts
    each `y_t` from the measured `y`, of shape `(batch, time, units)`, before it.

    Args:
        units: The number of outputs.
        input_delays: `Kx` for lags 0…Kx, a list of exact lags, or one list for each feature.
        output_delays: `Ky` for lags 1…Ky, a list of exact lags, or one list for each output.
        hidden_units: The widths of the hidden layers. With none the model is linear.
        activation: That of the hidden layers. The output is linear.
        **kwargs: `bypass=False` drops the linear path from the taps to the output. The rest
            are as for `rb.layers.TDNN`.

    >>> layer = rb.layers.NARX(1, input_delays=2, output_delays=2)
    >>> x, y = np.ones((2, 5, 3)), np.ones((2, 5, 1))
    >>> layer(x).shape, layer([x, y]).shape
    (TensorShape([2, 5, 1]), TensorShape([2, 5, 1]))
    """

    def __init__(
        self,
        units: int,
        input_delays: Delays,
        output_delays: Delays,
        hidden_units: int | Sequence[int] = (16,),
        activation: Activation = "tanh",
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("return_sequences", True)
        super().__init__(
            NARXCell, units, input_delays, output_delays, hidden_units, activation, **kwargs
        )

    def _checked_shape(self, shape: Shape) -> Shape:
        if len(shape) != 2 or not isinstance(shape[0], list | tuple | tf.TensorShape):
            return super()._checked_shape(shape)
        inputs = super()._checked_shape(shape[0])
        expected = (*inputs[:2], self.units)
        if not tf.TensorShape(expected).is_compatible_with(shape[1]):
            raise ValueError(
                f"Expected measured outputs of shape {expected} for {_checks.describe(self)}. "
                f"Received shape {tuple(shape[1])}."
            )
        return inputs
