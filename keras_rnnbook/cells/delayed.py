"""What the TDNN and NARX cells share: feed-forward layers over delay lines."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.options import WeightOptions
from keras_rnnbook.ops.tensors import Tensors, fold
from keras_rnnbook.ops.weights import Weights

Affine = tuple[keras.Variable, keras.Variable | None]


class DelayedCell(Cell):
    """A cell whose output is a feed-forward function of the taps of its delay lines."""

    def __init__(self, units: int, activation: Any, use_bias: bool, **kwargs: Any) -> None:
        options = WeightOptions(kwargs, kernel="glorot_uniform", bias="zeros")
        if kwargs.get("recurrent_dropout"):
            raise ValueError(
                f"{type(self).__name__} has no recurrent product to drop; use `dropout`. "
                f"Received: recurrent_dropout={kwargs['recurrent_dropout']}"
            )
        super().__init__(**kwargs)
        self._options = options
        self.units = _checks.integer("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        # The lines' widths depend on the input's, and are filled in by `build`.
        self.state_size = [self.units] + [None] * (len(self.state_names) - 1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._options.get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
        }

    def _respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        """The output for `(rows, taps)`."""
        raise NotImplementedError

    def _respond_to_all(self, weights: Weights, taps: Tensors) -> tf.Tensor:
        windows = tf.concat(taps, axis=2)
        shape = [tf.shape(windows)[0], tf.shape(windows)[1], self.units]
        return tf.reshape(self._respond(weights, fold(windows)), shape)

    def _add_affine(self, prefix: str, inputs: int, outputs: int) -> Affine:
        kernel = self.add_weight(
            name=f"{prefix}kernel", shape=(inputs, outputs), **self._options["kernel"]
        )
        if not self.use_bias:
            return kernel, None
        return kernel, self.add_weight(
            name=f"{prefix}bias", shape=(outputs,), **self._options["bias"]
        )

    @staticmethod
    def _affine(weights: Weights, x: tf.Tensor, layer: Affine) -> tf.Tensor:
        kernel, bias = layer
        return weights.dot(x, kernel, None if bias is None else weights[bias])
