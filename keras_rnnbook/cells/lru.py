"""The cell of the linear recurrent unit (Orvieto et al. 2023)."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Shape, State
from keras_rnnbook.cells.standard import ElementwiseCell
from keras_rnnbook.ops import Weights, accumulation_dtype, affine

# Initial values stay this far inside their range, so that their logarithms are finite.
_RANGE_MARGIN = 1e-6


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class LRUCell(ElementwiseCell):
    """The LRU cell, in which each unit is a complex number that decays and rotates.

        h' = λ h + γ B x,    λ = exp(-e^ν + i e^θ)
        y = activation(Re(C h') + D x + b)

    The state is `[real, imaginary]`, the two parts of `h`. The weights are
    `kernel (features, 2 units)`, `nu`, `theta` and `log_gamma`, each `(units,)`,
    `output_kernel (2 units, units)`, `skip_kernel (features, units)` and `bias (units,)`. The
    first holds `[Re B, Im B]`, and the output kernel `[Re C; -Im C]`.

    Args:
        units: The number of complex units, and the width of the output.
        activation: The function of the output. With None the cell is linear.
        use_bias: Whether to add `b`.
        min_radius: The least initial `|λ|`. A unit remembers for about `1 / (1 - |λ|)` time steps.
        max_radius: The greatest initial `|λ|`. `|λ|²` starts uniform between the two squares.
        max_phase: The greatest initial angle, in radians, by which a unit rotates in a time step.
        **kwargs: `dropout`, `seed`, `name`, `dtype`, and the initializer, regularizer and
            constraint of `kernel` and `bias`, as in `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, the radii are not an interval within
            [0, 1], `max_phase` is not positive, or `recurrent_dropout` is given.

    Examples:
        >>> rb.layers.RNN(rb.cells.LRUCell(4, max_radius=0.9999))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("real", "imaginary")
    _config_keys = ("min_radius", "max_radius", "max_phase")

    def __init__(
        self,
        units: int,
        activation: Activation = None,
        use_bias: bool = True,
        *,
        min_radius: float = 0.9,
        max_radius: float = 0.999,
        max_phase: float = math.pi,
        **kwargs: Any,
    ) -> None:
        if not (0 <= min_radius <= max_radius <= 1 and min_radius < 1 and max_radius > 0):
            raise ValueError(
                "Expected `0 <= min_radius <= max_radius <= 1`, and not both at one end. "
                f"Received: min_radius={min_radius}, max_radius={max_radius}"
            )
        if not 0 < max_phase < math.inf:
            raise ValueError(f"Expected a positive angle. Received: max_phase={max_phase}")
        super().__init__(units, activation, use_bias, **kwargs)
        self.min_radius = min_radius
        self.max_radius = max_radius
        self.max_phase = max_phase

    def build(self, input_shape: Shape) -> None:
        features = input_shape[-1]
        units = self.units
        self.kernel = self._add_weight_as("kernel", "kernel", (features, 2 * units))
        # Keras may run an initialiser late and more than once, so these are drawn from fixed seeds.
        for_nu, for_theta = (
            keras.initializers.RandomUniform(_RANGE_MARGIN, 1 - _RANGE_MARGIN) for _ in range(2)
        )
        self.nu = self._add_log_weight("nu", lambda: self._decay_rates(for_nu((units,), "float64")))
        self.theta = self._add_log_weight(
            "theta", lambda: self.max_phase * for_theta((units,), "float64")
        )
        self.log_gamma = self._add_log_weight("log_gamma", self._compute_input_gains)
        self.output_kernel = self._add_weight_as("kernel", "output_kernel", (2 * units, units))
        self.skip_kernel = self._add_weight_as("kernel", "skip_kernel", (features, units))
        self.bias = self._add_weight_as("bias", "bias", (units,)) if self.use_bias else None

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        gamma = tf.exp(weights[self.log_gamma])
        drive = tf.matmul(inputs, weights[self.kernel] * tf.concat([gamma, gamma], 0))
        return tf.concat([drive, inputs], 1)  # `step_output` needs the inputs for `D x`.

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        # In half precision a radius of 0.999 would be rounded to 1, or to 0.996.
        dtype = accumulation_dtype(projected.dtype)
        nu = tf.cast(weights[self.nu], dtype)
        theta = tf.cast(weights[self.theta], dtype)
        h_real, h_imag = (tf.cast(part, dtype) for part in state)

        radius = tf.exp(-tf.exp(nu))
        phase = tf.exp(theta)
        lambda_real = radius * tf.cos(phase)
        lambda_imag = radius * tf.sin(phase)
        rotated_real = lambda_real * h_real - lambda_imag * h_imag
        rotated_imag = lambda_imag * h_real + lambda_real * h_imag

        drive_real, drive_imag, _ = tf.split(projected, [self.units, self.units, -1], 1)
        return [
            tf.cast(rotated_real, projected.dtype) + drive_real,
            tf.cast(rotated_imag, projected.dtype) + drive_imag,
        ]

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        inputs = projected[:, 2 * self.units :]
        bias = weights[self.bias] if self.use_bias else None
        skip = affine(inputs, weights[self.skip_kernel], bias)
        return self.activation(weights.dot(tf.concat(state, 1), self.output_kernel, plus=skip))

    def _add_log_weight(self, name: str, make_values: Callable[[], tf.Tensor]) -> keras.Variable:
        """Add a weight `(units,)` that starts as the logarithm of `make_values()`."""

        def initialize(shape: Shape, dtype: str) -> tf.Tensor:
            return tf.cast(tf.math.log(make_values()), dtype)

        return self.add_weight(name=name, shape=(self.units,), initializer=initialize)

    def _decay_rates(self, fractions: tf.Tensor) -> tf.Tensor:
        """Return `e^ν`, which is `-log |λ|`, at these fractions of the range of `|λ|²`."""
        low, high = self.min_radius**2, self.max_radius**2
        return -tf.math.log(low + (high - low) * fractions) / 2

    def _compute_input_gains(self) -> tf.Tensor:
        """Return `γ = √(1 - |λ|²)`, which gives each unit the variance of its input."""
        return tf.sqrt(-tf.math.expm1(-2 * tf.exp(self.nu)))
