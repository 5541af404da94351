"""The graph of a subclassed model or layer, found by running its `call` on symbolic tensors."""

from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Nested
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable

NOISE = keras.layers.Dropout | keras.layers.GaussianDropout | keras.layers.GaussianNoise


class UntraceableError(NotCausalError):
    """Its text says why, as a clause."""


class TracedGraph(NamedTuple):
    graph: keras.Model
    differs_in_training: bool  # whether `call` does other work in training, which the graph lacks


def is_undeclared_user_layer(layer: keras.Layer) -> bool:
    """Whether it runs a user's code, and says nothing of how that streams."""
    own = _checks.is_user_defined(type(layer).call) or type(layer) is keras.layers.Lambda
    told = isinstance(layer, Streamable) or getattr(layer, "per_step", False) is True
    return own and not told and not is_stock_recurrent(layer)


def has_plain_arguments(node: _compat.Node) -> bool:
    """Whether the call passes only what a model takes: tensors, a mask and the mode."""
    tensors = all(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(node.args))
    return tensors and len(node.args) == 1 and set(node.kwargs) <= {"mask", "training"}


def trace(layer: keras.Layer, like: Nested[Any]) -> TracedGraph:
    """On inputs with the shapes and dtypes of `like`. Numbers must then confirm the graph."""
    name = _checks.describe(layer)
    if _checks.is_user_defined(type(layer).__call__):
        raise UntraceableError(f"{name} overrides `__call__`. Move that work into `call`.")
    # Whatever is computed from a weight outside a layer would stand in the graph as a constant.
    floats = [w for w in layer.weights if tf.as_dtype(w.dtype).is_floating]
    try:
        with tf.init_scope(), _compat.StatelessScope() as scope:
            for weight in floats:
                scope.add_update((weight, tf.fill(weight.shape, tf.cast(np.nan, weight.dtype))))
            plain, noisy = (
                _graph(layer, like, mode) for mode in (None, _compat.INHERITED_TRAINING)
            )
    except Exception as error:
        cause = next(filter(None, str(error).splitlines()), type(error).__name__)[:200]
        raise UntraceableError(
            f"the `call` of {name} cannot be traced ({cause}). Write it with layers and "
            "`keras.ops`, and put any `tf.*` work or use of a tensor's size into a layer."
        ) from error
    arguments = keras.tree.flatten(
        [node[1:3] for node in _compat.nodes(noisy) + _compat.nodes(plain)]
    )
    if len(scope.state_mapping) > len(floats) or any(map(_comes_of_a_weight, arguments)):
        raise UntraceableError(
            f"the `call` of {name} uses a variable outside any layer. Put that work into a layer "
            "which owns the variable."
        )
    # `if training: x = self.dropout(x)` is what the layer does anyway.
    same = _outline(plain) == _outline(noisy)
    return TracedGraph(noisy if same else plain, not same)


def trace_as_built(layer: keras.Layer) -> TracedGraph:
    """On inputs like those of its first call, of any length if it takes that."""
    like = built_inputs(layer)
    traced = trace(layer, like)
    nodes, inputs = _compat.nodes(traced.graph), traced.graph.inputs
    embedding = [x for x in nodes if type(x.operation).__name__ in ("Embedding", "OneHot")]
    ids = {id(x) for node in embedding for x in node.args[:1]}
    masks = {id(node.kwargs.get("mask")) for node in nodes}

    def freed(x: keras.KerasTensor) -> tf.TensorSpec:
        stepped = id(x) in ids | masks or len(inputs) == 1
        timed = len(x.shape) > 2 or (len(x.shape) == 2 and x.shape[1] != 1 and stepped)
        shape = (None, None, *x.shape[2:]) if timed else x.shape
        return tf.TensorSpec(shape, "int32" if id(x) in ids else x.dtype)

    def call_on_longer(specs: list[tf.TensorSpec]) -> None:
        """A symbolic call would pass where a real one needs the length, as after `Flatten`."""
        pairs = zip(specs, inputs, strict=True)
        shapes = [
            [n or 2 * (m or 1) for n, m in zip(s.shape, x.shape, strict=True)] for s, x in pairs
        ]
        ones = [tf.ones(n, s.dtype) for n, s in zip(shapes, specs, strict=True)]
        with verification.sandbox(layer):
            layer(keras.tree.pack_sequence_as(like, ones))

    with suppress(Exception):  # It takes one length only.
        verification.run_isolated(partial(call_on_longer, specs := list(map(freed, inputs))))
        return trace(layer, keras.tree.pack_sequence_as(like, specs))
    return traced


def built_inputs(layer: keras.Layer) -> Nested[tf.TensorSpec]:
    """Keras keeps their shapes only, so all are taken for floats."""
    if not (shapes := _compat.built_shapes(layer)):
        raise UntraceableError(
            f"{_checks.describe(layer)} has never been called. Call it once, or start it with "
            "`keras.Input(...)`."
        )
    return keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec((None, *shape[1:]), layer.input_dtype), shapes[0]
    )


def input_names(structure: object) -> list[str]:
    """The keys of a dictionary, or else `input`, numbered if there are several."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    keyed = [bool(path) and isinstance(path[-1], str) for path in paths]
    return [
        p[-1] if k else "_".join(["input", *map(str, p)]) for p, k in zip(paths, keyed, strict=True)
    ]


def _graph(layer: keras.Layer, like: Nested[Any], training: object) -> keras.Model:
    flat = [
        keras.Input(batch_shape=tuple(x.shape), dtype=tf.as_dtype(x.dtype).name, name=name)
        for x, name in zip(keras.tree.flatten(like), input_names(like), strict=True)
    ]
    inputs = keras.tree.pack_sequence_as(like, flat)
    mode = {"training": training} if "training" in _compat.call_parameters(layer) else {}
    return _compat.Functional(inputs, layer.call(inputs, **mode), name=layer.name)


def _comes_of_a_weight(x: Any) -> bool:
    if isinstance(x, keras.Variable | tf.Variable):
        return True
    numbers = isinstance(x, tf.Tensor | np.ndarray) and tf.as_dtype(x.dtype).is_floating
    return numbers and bool(np.isnan(x).any())


def _is_plain_noise(node: _compat.Node) -> bool:
    return isinstance(node.operation, NOISE) and not node.kwargs.get("training")


def _outline(graph: keras.Model) -> list[str]:
    """Its layers and the kinds of its other operations, apart from noise."""
    operations = [node.operation for node in filterfalse(_is_plain_noise, _compat.nodes(graph))]
    return sorted(str(id(x) if isinstance(x, keras.Layer) else type(x)) for x in operations)
