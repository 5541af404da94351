"""Verifies a copy of a layer against its original: the outputs, the penalties and the gradients."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph.calls import Signal, Signals
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.layer_probe import Agreement, LayerProbe
from keras_rnnbook.graph.masking.per_step import is_masking_layer
from keras_rnnbook.graph.timing import HopClock, LengthMap, Timing, steps_consumed
from keras_rnnbook.verification.inputs import PLUS_MINUS_ONE, InputGenerator

# Each pair is a variable of the original, and its copy.
VariablePairs: TypeAlias = Sequence[tuple[keras.Variable, keras.Variable]]

_HOPS = 6  # the length of the inputs
# A gradient below this share of the largest one is judged as if it were that large.
_SMALLEST_GRADIENT_SHARE = 1e-2


class _PaddedError(Exception):
    """The inputs hold padding, on which a copy is meant to differ from its original."""


def copy_agrees(
    original: keras.Layer, copy: keras.Layer, variables: VariablePairs, training: bool
) -> bool | None:
    """Return whether a copy computes and learns as the original does, from its own variables.

    They are compared on inputs without padding, shaped like those that the original first had.
    The result is None if it takes none of those, as when two sequences' lengths must match.
    """
    described = _describe_inputs(original, copy)
    if described is None:
        return None
    structure, signals = described
    original_view = _view_without_dropout(original, refuses_padding=True)
    copy_view = _view_without_dropout(copy, refuses_padding=False)

    def nest(inputs: Tensors) -> Any:
        return keras.tree.pack_sequence_as(structure, [_without_zeros(x) for x in inputs])

    def run_original(inputs: Tensors) -> Arrays:
        return _run(original_view, nest(inputs), variables, training, is_copy=False)

    def run_copy(inputs: Tensors) -> Arrays:
        return _run(copy_view, nest(inputs), variables, training, is_copy=True)

    consumed_steps, _ = steps_consumed(original)
    clock = HopClock([Timing(consumed_steps, (LengthMap(shift=-consumed_steps),))])
    probe = LayerProbe(original, run_original, signals, [], clock)
    agreement = probe.compare_function(run_copy, _HOPS)
    return None if agreement is Agreement.UNTESTED else agreement is not Agreement.DIFFERS


def _describe_inputs(original: keras.Layer, copy: keras.Layer) -> tuple[Any, Signals] | None:
    """Return how the inputs are nested, and each of them.

    The result is None for a layer that runs within a wrapper, and is verified with that.
    """
    for layer in original, copy:
        if _compat.graph_of(layer):
            graph = Graph(layer, "Conversion")
            return graph.input_structure, graph.inputs
    structure = getattr(original, "input", None)
    if structure is None:
        return None
    flat = keras.tree.flatten(structure)
    return structure, [Signal("x", x.shape, x.dtype, len(x.shape) > 2, [original]) for x in flat]


def _view_without_dropout(layer: keras.Layer, refuses_padding: bool) -> keras.Layer:
    """Return a view without the dropout of cells, which this library samples in another way."""
    view = _compat.ShallowCopier()(layer)
    for part in _compat.sublayers(view, include_self=True):
        attributes = vars(part)
        if hasattr(part, "state_size"):
            for name in "dropout", "recurrent_dropout":
                if isinstance(attributes.get(name), float):
                    attributes[name] = 0.0
        if refuses_padding and "mask" in _compat.call_parameters(part):
            attributes["call"] = _refuse_masked_steps(part.call)
        if refuses_padding and is_masking_layer(part):
            # Its mask may be lost before any layer reads it.
            attributes["call"] = _refuse_padding_values(part, part.call)
    return _compat.any_length_view(view)


def _refuse_masked_steps(call: Callable[..., Any]) -> Callable[..., Any]:
    def checked_call(*args: Any, **kwargs: Any) -> Any:
        masks = [mask for mask in keras.tree.flatten(kwargs.get("mask")) if mask is not None]
        if tf.executing_eagerly() and not all(map(np.all, masks)):
            raise _PaddedError
        return call(*args, **kwargs)

    return checked_call


def _refuse_padding_values(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
    def checked_call(inputs: tf.Tensor, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and not np.all(layer.compute_mask(inputs, None)):
            raise _PaddedError
        return call(inputs, **kwargs)

    return checked_call


def _without_zeros(x: tf.Tensor) -> tf.Tensor:
    """Return `x` with one for zero and True for False, as a model may make a mask from those."""
    if x.dtype == tf.string:
        return x
    return tf.where(x == tf.zeros_like(x), tf.ones_like(x), x)


def _run(
    layer: keras.Layer, inputs: Any, variables: VariablePairs, training: bool, is_copy: bool
) -> Arrays:
    """Return the outputs, any total penalty, and the gradients, at the original's weights."""
    values = []
    differentiated = []
    for original, copied in variables:
        variable = copied if is_copy else original
        value = tf.convert_to_tensor(original.value)
        values.append((variable, value))
        if value.dtype.is_floating and original.trainable:
            differentiated.append((variable, value))
    if is_copy:
        # NaN shows if the copy reads a variable of the original.
        floats = [original for original, _ in variables if tf.as_dtype(original.dtype).is_floating]
        values += [(original, tf.convert_to_tensor(original.value) * np.nan) for original in floats]

    trainable = set(map(id, layer.trainable_weights))
    scope = keras.StatelessScope(values, collect_losses=True, initialize_variables=False)
    with scope, tf.GradientTape() as tape:
        # A variable that the layer does not train gets a tensor that nothing reads, and so zeros.
        sources = [v.value if id(v) in trainable else tf.identity(x) for v, x in differentiated]
        tape.watch(sources)
        outputs = layer(inputs, training=training)
        penalties = [tf.reduce_sum(tf.cast(loss, "float64")) for loss in layer.losses]
        targets = [_weighted(y) for y in keras.tree.flatten(outputs) if _is_dense_float(y)]
    gradients = _flat_gradients(tape, targets + penalties, sources)
    total_penalty = [np.array(sum(penalties))] if any(penalties) else []
    return [*verification.to_arrays(outputs), *total_penalty, *gradients]


def _flat_gradients(tape: tf.GradientTape, targets: Tensors, sources: Tensors) -> Arrays:
    """Return the gradients as vectors. Each has a last entry that gives it a least magnitude."""
    if not targets:
        return []
    try:
        gradients = tape.gradient(targets, sources, unconnected_gradients="zero")
    except LookupError:  # An operation has no gradient.
        return []
    vectors = [np.ravel(tf.cast(tf.convert_to_tensor(g), "float64")) for g in gradients]
    floor = _SMALLEST_GRADIENT_SHARE * max(map(verification.magnitude, vectors), default=0)
    return [np.append(vector, floor) for vector in vectors]


def _is_dense_float(y: object) -> bool:
    return isinstance(y, tf.Tensor) and y.dtype.is_floating


def _weighted(y: tf.Tensor) -> tf.Tensor:
    """Return `y` times random weights. A plain sum has no gradient after a softmax, say."""
    return y * InputGenerator().sample(tuple(y.shape), y.dtype, PLUS_MINUS_ONE)
