"""A Keras optimiser as a pure function, which Keras offers on every back end but TensorFlow."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rnnbook._types import Tensors, Values


class _OnKerasVariables(TFOptimizer):
    """Undoes the back end's overrides, which reach past a `StatelessScope` to the `tf.Variable`."""

    assign, assign_add = BaseOptimizer.assign, BaseOptimizer.assign_add
    assign_sub = BaseOptimizer.assign_sub
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def _var_key(self, variable: keras.Variable) -> str:
        return super()._var_key(variable._value)


class _Scope(keras.StatelessScope):
    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        # A constraint may hand the variable itself back.
        super().add_update((update[0], tf.convert_to_tensor(update[1])))


def stateless_apply(
    optimizer: keras.Optimizer, weights: list[keras.Variable], trainable: list[keras.Variable]
) -> Callable[[Values, Values, Tensors], tuple[Values, Values]] | None:
    """`(weights, the optimiser's values, gradients)` to the next of the first two.

    None for an optimiser that needs real variables: one that assigns under a condition or across
    replicas, and one of the user's, which may.
    """
    kind = type(optimizer)
    conditional = optimizer.gradient_accumulation_steps or optimizer.ema_overwrite_frequency
    plain = kind.__module__.startswith("keras.") and kind.apply is BaseOptimizer.apply
    if conditional or not plain or tf.distribute.has_strategy():
        return None
    copy: keras.Optimizer = object.__new__(type(kind.__name__, (kind, _OnKerasVariables), {}))

    def apply(values: Values, slots: Values, gradients: Tensors) -> tuple[Values, Values]:
        vars(copy).update(vars(optimizer))
        with _Scope(zip(weights + optimizer.variables, values + slots, strict=True)):
            copy.apply(gradients, trainable)
            return list(map(tf.identity, weights)), list(map(tf.identity, optimizer.variables))

    return apply
