"""Finds out whether a user's `call` does more than the `call` that it overrides."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, Shape
from keras_rnnbook.verification.comparison import default_tolerance, outputs_agree, to_arrays
from keras_rnnbook.verification.inputs import FRACTIONS, WEIGHTS, InputGenerator
from keras_rnnbook.verification.isolation import run_isolated, sandbox

# These operations change neither a value nor its gradient.
_INERT_OPERATIONS = {"CheckNumerics", "Const", "EnsureShape", "Identity", "Placeholder"}


def override_changes_result(
    layer: keras.Layer, base: type[keras.Layer], *shapes: Sequence[Any]
) -> bool:
    """Return whether a layer's `call` does more than that of a base class.

    Args:
        layer: An instance of a subclass of `base`.
        base: The class whose `call` the layer may override.
        *shapes: For each argument of `call`, its shape or its nested shapes.
    """
    if not _checks.overrides_call(layer):
        return False
    if run_isolated(lambda: _outputs_differ(layer, base, list(shapes))):
        return True

    def call_base(*args: object, **kwargs: object) -> object:
        view = _compat.view_of(layer, call=partial(base.call, layer))
        return keras.Layer.__call__(view, *args, **kwargs)

    make_spec = partial(tf.TensorSpec, dtype=layer.compute_dtype)
    specs = keras.tree.map_shape_structure(make_spec, list(shapes))
    return adds_operations(layer, call_base, specs)


def adds_operations(
    layer: keras.Layer, call_base: Callable[..., object], specs: Sequence[Any]
) -> bool:
    """Return whether a layer's trace has other operations than that of `call_base`, in any mode.

    Unlike a comparison of numbers, this shows what acts only on rare values or on the gradient.
    A layer that cannot be traced counts as adding none, which leaves the decision to the numbers.
    """

    def traces_differ() -> bool:
        return any(
            _count_operations(layer, layer, specs, training)
            != _count_operations(layer, call_base, specs, training)
            for training in (False, True)
        )

    try:
        return run_isolated(traces_differ)
    except Exception:
        return False


def _outputs_differ(layer: keras.Layer, base: type[keras.Layer], shapes: list[Any]) -> bool:
    generator = InputGenerator()

    def sample_input(shape: Shape) -> tf.Tensor:
        return tf.constant(generator.sample(shape, layer.compute_dtype, FRACTIONS))

    args = keras.tree.map_shape_structure(sample_input, shapes)
    # During `build` the weights may have no values yet.
    weights = [(w, generator.sample(w.shape, w.dtype, WEIGHTS)) for w in layer.weights]

    def outputs_of(call: Callable[..., object]) -> Arrays:
        with keras.StatelessScope(weights, initialize_variables=False):
            return to_arrays(call(*args))

    overridden = outputs_of(layer)
    inherited = outputs_of(partial(base.call, layer))
    return not outputs_agree(overridden, inherited, default_tolerance(layer))


def _count_operations(
    layer: keras.Layer, call: Callable[..., object], specs: Sequence[Any], training: bool
) -> Counter[str]:
    """Return how many operations of each type the outputs of `call` depend on."""

    def call_in_sandbox(*args: object) -> object:
        with sandbox(layer):
            return call(*args, training=training)

    pending = list(_compat.function(call_in_sandbox).get_concrete_function(*specs).outputs)
    operations = set()
    while pending:
        operation = pending.pop().op
        if operation not in operations:
            operations.add(operation)
            pending += operation.inputs
    return Counter(op.type for op in operations if op.type not in _INERT_OPERATIONS)
