"""Models whose `call` a user has overridden, and whether their graph holds all that it does."""

from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Data


def models_overriding_call(model: keras.Model) -> list[keras.Model]:
    """Return those of a model and its nested models that have both a graph and a user's `call`."""
    layers = _compat.sublayers(model, include_self=True)
    return [layer for layer in layers if _compat.graph_of(layer) and _checks.overrides_call(layer)]


def graph_covers_call(model: keras.Model) -> bool:
    """Return False if an override that could not be traced does more than hand the call on."""
    graph = _compat.graph_of(model)
    overrides_dunder_call = _checks.is_user_defined(type(model).__call__)
    call_is_untraced = _checks.is_user_defined(model.call) and _compat.graph_of_call(model) is graph
    if not (overrides_dunder_call or call_is_untraced):
        return True

    call = partial(_stock_call_method(graph), graph) if call_is_untraced else model.call
    view = _compat.view_of(model, call=call)

    def call_without_overrides(x: Data, training: bool) -> Data:
        return keras.Layer.__call__(view, x, training=training)

    specs = keras.tree.map_structure(_fixed_size_spec, _compat.input_structure(graph))
    return not verification.adds_operations(model, call_without_overrides, [specs])


def _stock_call_method(graph: keras.Model) -> Callable[..., Data]:
    """Return Keras's own `call`. For a Functional subclass, `graph.call` is the override."""
    stock_classes = [cls for cls in type(graph).__mro__ if not _checks.is_user_defined(cls)]
    return next(vars(cls)["call"] for cls in stock_classes if "call" in vars(cls))


def _fixed_size_spec(x: keras.KerasTensor) -> tf.TensorSpec:
    return tf.TensorSpec([size or 2 for size in x.shape], x.dtype)
