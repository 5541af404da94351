"""The layers that are named after a built-in cell, such as `LSTM` for `RNN(LSTMCell(...))`.

Each takes the arguments of its cell and those of `RNN` together. Pickles name this module.
"""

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

# These arguments go to the layer, and all others to its cell.
_LAYER_ARGUMENTS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "zero_output_for_mask",
    "unroll",
    "name",
    "trainable",
    "activity_regularizer",
    "autocast",
    "input_shape",
)


class _BuiltInRNN(RNN):
    """An `RNN` that makes its own cell, and whose config is flat as a stock layer's is."""

    def __init__(self, cell_class: type[Cell], *args: object, **kwargs: Any) -> None:
        layer_kwargs = {key: kwargs.pop(key) for key in _LAYER_ARGUMENTS if key in kwargs}
        use_cudnn = kwargs.pop("use_cudnn", "auto")
        kwargs.pop("implementation", None)  # Stock layers take this. It changes no result.
        trainable = layer_kwargs.get("trainable", True)
        cell = cell_class(*args, name="cell", trainable=trainable, **kwargs)
        super().__init__(cell, **layer_kwargs)
        if cell_class in (GRUCell, LSTMCell):
            _checks.choice("use_cudnn", use_cudnn, ("auto", True, False))
            # Keras gives cuDNN no unrolled layer.
            self.use_cudnn = False if layer_kwargs.get("unroll") else use_cudnn

    @property
    def units(self) -> int:
        """The number of units. It is the width of the output, unless an LSTM has a `proj_size`."""
        return self.cell.units

    def get_config(self) -> Config:
        config = self.cell.get_config() | Recurrent.get_config(self)
        if getattr(self, "use_cudnn", "auto") != "auto":
            config["use_cudnn"] = self.use_cudnn
        return config


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class SRN(_BuiltInRNN):
    """Elman's simple recurrent network: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.SimpleRNN`. See `rb.cells.SRNCell`
    for the equation.

    Args:
        units: The width of the state and of the output.
        activation: The function that gives the next state.
        use_bias: Whether the layer has a bias.
        **kwargs: The flags of `rb.layers.RNN`, such as `return_sequences`, and the other
            arguments of `rb.cells.SRNCell`, such as `dropout` and `layer_norm`.

    Raises:
        ValueError: If the cell refuses an argument.

    Examples:
        >>> rb.layers.SRN(4, return_sequences=True)(np.ones((2, 5, 3))).shape
        TensorShape([2, 5, 4])
    """

    def __init__(
        self, units: int, activation: Activation = "tanh", use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(SRNCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class LSTM(_BuiltInRNN):
    """Long short-term memory: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.LSTM`. See `rb.cells.LSTMCell` for
    the equations.

    cuDNN can run a layer with the default activations and a bias, and without `recurrent_dropout`,
    `layer_norm`, `proj_size`, `unroll` or bfloat16. Any other takes the loop, even with
    `use_cudnn=True`. So does any layer under `jit_compile=True`, under nested tapes, or in an
    exported file. At its first use a layer compares cuDNN with its own loop. If they differ, it
    warns and takes the loop.

    Args:
        units: The width of the output, and of each state tensor, `h` and `c`. With `proj_size`,
            the output and `h` have that width instead.
        activation: The function of the candidate and of the output.
        recurrent_activation: The function of the gates.
        use_bias: Whether the layer has a bias.
        **kwargs: The flags of `rb.layers.RNN`, such as `return_sequences`, and the other
            arguments of `rb.cells.LSTMCell`, such as `dropout`, `layer_norm` and `proj_size`.
            On a GPU, `use_cudnn` says whether cuDNN runs a layer that it can run: always if True,
            never if False, and by default ("auto") at the sizes where it is faster.

    Raises:
        ValueError: If the cell refuses an argument.

    Examples:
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
class GRU(_BuiltInRNN):
    """The gated recurrent unit: `(batch, time, features) -> (batch, units)`.

    It has the arguments, weights and results of `keras.layers.GRU`. See `rb.cells.GRUCell` for the
    equations.

    Args:
        units: The width of the state and of the output.
        activation: The function of the candidate.
        recurrent_activation: The function of the gates.
        use_bias: Whether the layer has a bias.
        **kwargs: The flags of `rb.layers.RNN`, such as `return_sequences`, and the other
            arguments of `rb.cells.GRUCell`, such as `reset_after`, `dropout` and `layer_norm`.
            `use_cudnn` is as for `rb.layers.LSTM`.

    Raises:
        ValueError: If the cell refuses an argument.

    Examples:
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
class LRU(_BuiltInRNN):
    """The linear recurrent unit: `(batch, time, features) -> (batch, units)`.

    Its recurrence is element-wise, so RTRL is exact at any width. It is linear, so put a
    non-linear layer after it. See `rb.cells.LRUCell` for the equations and how long it remembers.

    Args:
        units: The number of complex units, and the width of the output.
        activation: The function of the output.
        use_bias: Whether the output has a bias.
        **kwargs: The flags of `rb.layers.RNN`, such as `return_sequences`, and the other
            arguments of `rb.cells.LRUCell`, such as `max_radius` and `dropout`.

    Raises:
        ValueError: If the cell refuses an argument.

    Examples:
        >>> y, real, imaginary = rb.layers.LRU(4, return_state=True)(np.ones((2, 5, 3)))
        >>> y.shape, real.shape
        (TensorShape([2, 4]), TensorShape([2, 4]))
    """

    def __init__(
        self, units: int, activation: Activation = None, use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(LRUCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class MinGRU(_BuiltInRNN):
    """The minimal GRU: `(batch, time, features) -> (batch, units)`.

    Its recurrence is element-wise, so RTRL is exact at any width. See `rb.cells.MinGRUCell` for
    the equations.

    A unit remembers for about two time steps at the start. For a long memory, start the first half
    of the bias below zero, as `examples/recall.py` does.

    Args:
        units: The width of the state and of the output.
        activation: The function of the candidate.
        use_bias: Whether the layer has a bias.
        **kwargs: The flags of `rb.layers.RNN`, such as `return_sequences`, and the other
            arguments of `rb.cells.MinGRUCell`, such as `dropout`.

    Raises:
        ValueError: If the cell refuses an argument.

    Examples:
        >>> rb.layers.MinGRU(4, return_sequences=True)(np.ones((2, 5, 3))).shape
        TensorShape([2, 5, 4])
    """

    def __init__(
        self, units: int, activation: Activation = "tanh", use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(MinGRUCell, units, activation, use_bias, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class TDNN(_BuiltInRNN):
    """A time-delay layer: `(batch, time, features) -> (batch, time, units)`.

    Whole sequences run as a causal convolution, and single time steps through a delay line. Lags
    count valid time steps, and the input is zero before the first.

    Args:
        units: The width of the output.
        delays: `K` for the lags 0…K, a list of exact lags, or one such list for each feature.
        activation: The function of the output.
        use_bias: Whether the layer has a bias.
        **kwargs: The flags of `rb.layers.RNN`, of which `return_sequences` is True by default,
            and the other arguments of `rb.cells.TDNNCell`, such as `dropout`.

    Raises:
        ValueError: If the cell refuses an argument, such as a negative or repeated lag.

    Examples:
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
        """The number of time steps that an output spans, including the present one."""
        return self.cell.receptive_field


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class NARX(_BuiltInRNN):
    """A network fed by its own past outputs: `(batch, time, features) -> (batch, time, units)`.

    Called on `x`, it runs in closed loop. Called on `[x, y]`, it runs in open loop, and predicts
    each `y_t` from the measured outputs before it. `y` is `(batch, time, units)`.

    Args:
        units: The number of outputs.
        input_delays: `Kx` for the lags 0…Kx, a list of exact lags, or one list for each feature.
        output_delays: `Ky` for the lags 1…Ky, a list of exact lags, or one list for each output.
        hidden_units: The widths of the hidden layers. With none, the model is linear.
        activation: The function of the hidden layers. The output is linear.
        **kwargs: The flags of `rb.layers.RNN`, of which `return_sequences` is True by default,
            and the other arguments of `rb.cells.NARXCell`. Among those, `bypass=False` drops the
            linear path from the taps to the output.

    Raises:
        ValueError: If the cell refuses an argument, such as a lag that is out of range.

    Examples:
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

    def _parse_input_shape(self, shape: Shape) -> Shape:
        """Return the shape of `x`, given that or, in open loop, the shapes of `[x, y]`."""
        is_open_loop = len(shape) == 2 and isinstance(shape[0], list | tuple | tf.TensorShape)
        if not is_open_loop:
            return super()._parse_input_shape(shape)
        input_shape = super()._parse_input_shape(shape[0])
        expected = (*input_shape[:2], self.units)
        if not tf.TensorShape(expected).is_compatible_with(shape[1]):
            raise ValueError(
                f"Expected measured outputs of shape {expected} for {_checks.describe(self)}. "
                f"Received shape {tuple(shape[1])}."
            )
        return input_shape
