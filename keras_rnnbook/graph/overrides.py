"""Models whose `call` is a user's, and whether their graph holds all that it does."""

from functools import partial
from itertools import filterfalse

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Data


def models_overriding_call(model: keras.Model) -> list[keras.Model]:
    """The model and those within it that have a graph, and a `call` of their own beside it."""
    layers = _compat.sublayers(model, include_self=True)
    return [x for x in layers if _compat.graph_of(x) and _checks.overrides_call(x)]


def graph_covers_call(model: keras.Model) -> bool:
    """False if an override that could not be made a graph does more than hand the call on."""
    plain = _compat.graph_of(model)
    wrapped = _checks.is_user_defined(type(model).__call__)
    opaque = _checks.is_user_defined(model.call) and _compat.graph_of_call(model) is plain
    if not (wrapped or opaque):
        return True
    # A Functional subclass is its own graph, so the graph's `call` would be the override again.
    kinds = filterfalse(_checks.is_user_defined, type(plain).__mro__)
    stock = next(vars(kind)["call"] for kind in kinds if "call" in vars(kind))
    base = _compat.view_of(model, call=partial(stock, plain) if opaque else model.call)

    def spec(x: keras.KerasTensor) -> tf.TensorSpec:
        return tf.TensorSpec([n or 2 for n in x.shape], x.dtype)

    def unwrapped(x: Data, training: bool) -> Data:
        return keras.Layer.__call__(base, x, training=training)

    specs = keras.tree.map_structure(spec, _compat.input_structure(plain))
    return not verification.adds_operations(model, unwrapped, [specs])
