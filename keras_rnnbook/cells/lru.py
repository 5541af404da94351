"""The linear recurrent unit (Orvieto et al. 2023)."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Shape, State
from keras_rnnbook.cells.standard import ElementwiseCell
from keras_rnnbook.ops import Weights, accumulation_dtype, affine


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class LRUCell(ElementwiseCell):
    """Each unit is a complex number that decays and turns, held as a pair of real ones.

        h' = λ h + γ B x,    λ = exp(-e^ν + i e^θ)
        y = activation(Re(C h') + D x + b)

    The weights are `kernel (features, 2 units)`, `nu`, `theta` and `log_gamma`, each `(units,)`,
    `output_kernel (2 units, units)`, `skip_kernel (features, units)` and `bias (units,)`. The
    first holds `[Re B, Im B]`, and the output kernel `[Re C; -Im C]`.

    Args:
        min_radius, max_radius: At the start `|λ|²` is uniform between their squares. A unit
            remembers for about `1 / (1 - |λ|)` steps.
        max_phase: At the start a unit turns by up to this angle in a step.

    >>> rb.layers.RNN(rb.cells.LRUCell(4, max_radius=0.9999))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    state_names = ("real", "imaginary")
    _saved = ("min_radius", "max_radius", "max_phase")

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
        self.min_radius, self.max_radius, self.max_phase = min_radius, max_radius, max_phase

    def build(self, input_shape: Shape) -> None:
        features, n = input_shape[-1], self.units

        def uniform(low: float, high: float) -> tf.Tensor:
            return low + (high - low) * keras.random.uniform((n,), 1e-6, 1 - 1e-6, "float64")

        def vector(name: str, logarithm_of: Any) -> keras.Variable:
            def values(shape: Shape, dtype: str) -> tf.Tensor:
                return tf.cast(tf.math.log(logarithm_of()), dtype)

            return self.add_weight(name=name, shape=(n,), initializer=values)

        def decay() -> tf.Tensor:
            return -tf.math.log(uniform(self.min_radius**2, self.max_radius**2)) / 2

        self.kernel = self._add("kernel", "kernel", (features, 2 * n))
        self.nu = vector("nu", decay)
        self.theta = vector("theta", lambda: uniform(0, self.max_phase))
        # It gives every unit the variance of its input, however long it remembers.
        self.log_gamma = vector("log_gamma", lambda: tf.sqrt(-tf.math.expm1(-2 * tf.exp(self.nu))))
        self.output_kernel = self._add("output_kernel", "kernel", (2 * n, n))
        self.skip_kernel = self._add("skip_kernel", "kernel", (features, n))
        self.bias = self._add("bias", "bias", (n,)) if self.use_bias else None

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        gamma = tf.exp(weights[self.log_gamma])
        driven = tf.matmul(inputs, weights[self.kernel] * tf.concat([gamma, gamma], 0))
        return tf.concat([driven, inputs], 1)

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        # In half precision a radius of 0.999 would be 1, or 0.996.
        dtype, n = accumulation_dtype(projected.dtype), self.units
        nu, theta, real, imaginary = (
            tf.cast(x, dtype) for x in (weights[self.nu], weights[self.theta], *state)
        )
        radius, phase = tf.exp(-tf.exp(nu)), tf.exp(theta)
        a, b = radius * tf.cos(phase), radius * tf.sin(phase)
        turned = a * real - b * imaginary, b * real + a * imaginary
        driven = tf.split(projected, [n, n, -1], 1)
        return [tf.cast(h, x.dtype) + x for h, x in zip(turned, driven, strict=False)]

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        bias = weights[self.bias] if self.use_bias else None
        skip = affine(projected[:, 2 * self.units :], weights[self.skip_kernel], bias)
        return self.activation(weights.dot(tf.concat(state, 1), self.output_kernel, skip))
