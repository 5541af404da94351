"""A Keras optimiser as a pure function, which Keras offers on every back end but TensorFlow."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rnnbook._compat.scopes import StatelessScope
from keras_rnnbook._compat.tensorflow import hidden_from_trace
from keras_rnnbook._types import Tensors, Values


class _OnKerasVariables(TFOptimizer):
    """Undoes the back end's overrides, which reach past a `StatelessScope` to the `tf.Variable`."""

    assign, assign_add = BaseOptimizer.assign, BaseOptimizer.assign_add
    assign_sub = BaseOptimizer.assign_sub
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def _var_key(self, variable: keras.Variable) -> str:
        return super()._var_key(variable._value)


class _Scope(StatelessScope):
    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        # A constraint may hand the variable itself back.
        super().add_update((update[0], tf.convert_to_tensor(update[1])))


def optimizer_settings(optimizer: keras.Optimizer, model: keras.Model) -> dict[str, list[int]]:
    """By their places among the weights: those without decay, and those that it was built for."""
    inner, settings = getattr(optimizer, "inner_optimizer", optimizer), {}
    keys = getattr(inner, "_exclude_from_weight_decay", None) or ()
    pattern = getattr(inner, "_exclude_from_weight_decay_pattern", None)
    weights = list(enumerate(model.weights)) if model.built else []
    places = {id(weight): i for i, weight in weights}
    settings["undecayed"] = [
        i for i, w in weights if inner._var_key(w) in keys or (pattern and pattern.search(w.name))
    ]
    built_for = [places[id(v)] for v in inner._trainable_variables if id(v) in places]
    if built_for != [places[id(v)] for v in model.trainable_weights if id(v) in places]:
        settings["optimized"] = built_for
    return {key: found for key, found in settings.items() if found}


def build_optimizer(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    if not optimizer.built:
        with hidden_from_trace(), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True


def apply_across_replicas(
    optimizer: keras.Optimizer, gradients: Tensors, variables: list[keras.Variable]
) -> None:
    """Keras would clip and accumulate each replica's gradient, not their sum."""
    build_optimizer(optimizer, variables)
    context = tf.distribute.get_replica_context()
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
    if not (tf.distribute.has_strategy() and (clips or inner.gradient_accumulation_steps)):
        optimizer.apply(gradients, variables)
        return
    given = [tf.convert_to_tensor(g) for g in gradients if g is not None]
    sums = iter(context.all_reduce("SUM", given))
    gradients = [None if g is None else next(sums) for g in gradients]

    def once(strategy: tf.distribute.Strategy, gradients: Tensors) -> None:
        own = strategy.experimental_local_results(gradients)[0]
        # The replicas wait meanwhile. So told, Keras does not try to leave their context again.
        strategy.extended._use_merge_call = lambda: False
        try:
            getattr(optimizer, "_common_apply", optimizer.apply)(list(own), variables)
        finally:
            del strategy.extended._use_merge_call

    context.merge_call(once, (gradients,))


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
