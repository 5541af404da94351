"""Keras's optimisers as pure functions and across replicas, and what their configs leave out."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rnnbook._compat.scopes import StatelessScope
from keras_rnnbook._compat.tracing import hidden_from_trace
from keras_rnnbook._types import Tensors, Values


class _OnKerasVariables(TFOptimizer):
    """Undoes the back end's overrides, which reach past a `StatelessScope` to the `tf.Variable`."""

    assign = BaseOptimizer.assign
    assign_add = BaseOptimizer.assign_add
    assign_sub = BaseOptimizer.assign_sub
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def _var_key(self, variable: keras.Variable) -> str:
        return super()._var_key(variable._value)


class _TensorScope(StatelessScope):
    """Stores each update as a tensor, as a constraint may hand back the variable itself."""

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        super().add_update((variable, tf.convert_to_tensor(value)))


def stateless_apply(
    optimizer: keras.Optimizer, weights: list[keras.Variable], trainable: list[keras.Variable]
) -> Callable[[Values, Values, Tensors], tuple[Values, Values]] | None:
    """Return the optimiser as a pure function, which Keras offers on every back end but this one.

    The function takes the values of `weights`, those of the optimiser's variables, and the
    gradients of `trainable`, and returns the next values of the first two.

    Return None for an optimiser that needs real variables: one that assigns under a condition or
    across replicas, and a user-defined one, which may do either.
    """
    cls = type(optimizer)
    is_conditional = optimizer.gradient_accumulation_steps or optimizer.ema_overwrite_frequency
    is_stock = cls.__module__.startswith("keras.") and cls.apply is BaseOptimizer.apply
    if is_conditional or not is_stock or tf.distribute.has_strategy():
        return None
    view: keras.Optimizer = object.__new__(type(cls.__name__, (cls, _OnKerasVariables), {}))

    def apply(values: Values, slots: Values, gradients: Tensors) -> tuple[Values, Values]:
        vars(view).update(vars(optimizer))
        with _TensorScope(zip(weights + optimizer.variables, values + slots, strict=True)):
            view.apply(gradients, trainable)
            return list(map(tf.identity, weights)), list(map(tf.identity, optimizer.variables))

    return apply


def build_optimizer(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Build the optimiser if it is not built, without causing a running trace to be repeated."""
    if not optimizer.built:
        with hidden_from_trace(), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True


def apply_across_replicas(
    optimizer: keras.Optimizer, gradients: Tensors, variables: list[keras.Variable]
) -> None:
    """Apply the gradients, clipping and accumulating their sum over the replicas.

    Keras would clip and accumulate each replica's gradient separately.
    """
    build_optimizer(optimizer, variables)
    inner = _unwrap(optimizer)
    clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
    needs_sum_first = clips or inner.gradient_accumulation_steps
    if not (tf.distribute.has_strategy() and needs_sum_first):
        optimizer.apply(gradients, variables)
        return

    replica_context = tf.distribute.get_replica_context()
    present = [tf.convert_to_tensor(g) for g in gradients if g is not None]
    sums = iter(replica_context.all_reduce("SUM", present))
    summed = [None if g is None else next(sums) for g in gradients]

    def apply_once(strategy: tf.distribute.Strategy, per_replica: Tensors) -> None:
        first_replica = strategy.experimental_local_results(per_replica)[0]
        apply = getattr(optimizer, "_common_apply", optimizer.apply)
        # The replicas wait meanwhile. This keeps Keras from trying to leave their context again.
        strategy.extended._use_merge_call = lambda: False
        try:
            apply(list(first_replica), variables)
        finally:
            del strategy.extended._use_merge_call

    replica_context.merge_call(apply_once, (summed,))


def optimizer_settings(optimizer: keras.Optimizer, model: keras.Model) -> dict[str, list[int]]:
    """Return what the optimiser's config leaves out, as indices into the model's weights.

    "undecayed" lists the weights that are excluded from weight decay. "optimized" lists those for
    which the optimiser was built, if they are not the trainable ones. An empty list is left out.
    """
    inner = _unwrap(optimizer)
    weights = model.weights if model.built else []
    index_of = {id(weight): index for index, weight in enumerate(weights)}

    def indices(variables: list[keras.Variable]) -> list[int]:
        return [index_of[id(variable)] for variable in variables if id(variable) in index_of]

    settings = {}
    undecayed = indices([weight for weight in weights if _is_excluded_from_decay(inner, weight)])
    if undecayed:
        settings["undecayed"] = undecayed
    optimized = indices(inner._trainable_variables)
    if optimized and optimized != indices(model.trainable_weights):
        settings["optimized"] = optimized
    return settings


def _is_excluded_from_decay(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    excluded_keys = getattr(optimizer, "_exclude_from_weight_decay", None) or ()
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    if optimizer._var_key(weight) in excluded_keys:
        return True
    return bool(pattern and pattern.search(weight.name))


def _unwrap(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimiser within a `LossScaleOptimizer`, or else the optimiser itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)
