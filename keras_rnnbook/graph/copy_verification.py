"""Holds a copy of a layer to its original, on numbers: outputs, penalties and gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Mask, State, Tensors
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.masking.per_step import is_masking_layer
from keras_rnnbook.graph.probe import Trial
from keras_rnnbook.graph.timing import HopClock, Timing, steps_consumed

Twins = Sequence[tuple[keras.Variable, keras.Variable]]  # each an original's, and its copy
_STEPS = 6
_SMALL = 1e-2  # of the largest gradient, below which one is judged as if it were that large


class _PaddedError(Exception):
    """Padding is where a copy is meant to differ."""


def copy_agrees(
    original: keras.Layer, copy: keras.Layer, twins: Twins, training: bool
) -> bool | None:
    """Whether a copy computes and learns as the original does, from variables of its own.

    They are tried on inputs without padding, like those that the original first had. The answer
    is None if it takes none of those, as when two sequences must have lengths that match.
    """
    if _compat.graph_of(original) or _compat.graph_of(copy):
        graph = Graph(original if _compat.graph_of(original) else copy, "Conversion")
        structure, inputs = graph.input_structure, graph.inputs
    elif (structure := getattr(original, "input", None)) is None:
        return None  # It runs within a wrapper, and is tried with that.
    else:
        flat = keras.tree.flatten(structure)
        inputs = [Signal("x", x.shape, x.dtype, len(x.shape) > 2, [original]) for x in flat]
    old, new = _on_trial(original, refusing=True), _on_trial(copy, refusing=False)
    tried: list[bool] = []

    def run(layer: keras.Layer, side: int, xs: Tensors) -> Arrays:
        x = keras.tree.pack_sequence_as(structure, list(map(_unpadded, xs)))
        return _results(layer, x, twins, side, training)

    def copied(xs: Tensors, state: State, mask: Mask) -> tuple[Arrays, State]:
        tried.append(True)
        return run(new, 1, xs), state

    clock = HopClock([Timing(delay=steps_consumed(original)[0])])
    trial = Trial(original, inputs, [], partial(run, old, 0), copied, lambda _: [], clock, False)
    verdict = trial.run(_STEPS)
    return verdict != "differs" if tried else None


def _on_trial(layer: keras.Layer, refusing: bool) -> keras.Layer:
    """A view without the dropout of cells, which this library draws in another way."""
    view = _compat.ShallowCopier()(layer)
    for part in _compat.sublayers(view, include_self=True):
        if hasattr(part, "state_size"):
            rates = [key for key in ("dropout", "recurrent_dropout") if key in vars(part)]
            vars(part).update({key: 0.0 for key in rates if isinstance(vars(part)[key], float)})
        if refusing and "mask" in _compat.call_parameters(part):
            vars(part)["call"] = _refusing_padding(part.call)
        if refusing and is_masking_layer(part):  # Its mask may be lost before any layer reads it.
            vars(part)["call"] = _refusing_marks(part, part.call)
    return _compat.any_length_view(view)


def _refusing_padding(call: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in keras.tree.flatten(kwargs.get("mask")) if x is not None]
        if tf.executing_eagerly() and not all(map(np.all, given)):
            raise _PaddedError
        return call(*args, **kwargs)

    return checked


def _refusing_marks(masker: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
    def checked(inputs: tf.Tensor, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and not np.all(masker.compute_mask(inputs, None)):
            raise _PaddedError
        return call(inputs, **kwargs)

    return checked


def _unpadded(x: tf.Tensor) -> tf.Tensor:
    """Without zero and False, from which a model may make a mask."""
    return x if x.dtype == tf.string else tf.where(x == tf.zeros_like(x), tf.ones_like(x), x)


def _results(layer: keras.Layer, x: Any, twins: Twins, side: int, training: bool) -> Arrays:
    """Of the original if `side` is 0, or else of its copy, at the original's present values."""
    values = [tf.convert_to_tensor(old.value) for old, _ in twins]
    state = [(pair[side], value) for pair, value in zip(twins, values, strict=True)]
    floats = [(pair, v) for pair, v in zip(twins, values, strict=True) if v.dtype.is_floating]
    if side:  # so that it shows if the copy reads one of the original's variables
        state += [(old, value * np.nan) for (old, _), value in floats]
    trained = set(map(id, layer.trainable_weights))
    sources = [(pair[side], value) for pair, value in floats if pair[0].trainable]
    scope = keras.StatelessScope(state, collect_losses=True, initialize_variables=False)
    with scope, tf.GradientTape() as tape:
        read = [v.value if id(v) in trained else tf.identity(value) for v, value in sources]
        tape.watch(read)
        outputs = layer(x, training=training)
        penalties = [tf.reduce_sum(tf.cast(loss, "float64")) for loss in layer.losses]
        targets = [y for y in keras.tree.flatten(outputs) if _is_dense_float(y)]
        targets = [*map(_weighted, targets), *penalties]
    try:
        gradients = tape.gradient(targets, read, unconnected_gradients="zero") if targets else []
    except LookupError:  # An operation has no gradient.
        gradients = []
    flat = [np.ravel(tf.cast(tf.convert_to_tensor(g), "float64")) for g in gradients]
    floor = _SMALL * max(map(verification.magnitude, flat), default=0)
    total = [np.array(sum(penalties))] if any(penalties) else []
    return [*verification.to_arrays(outputs), *total, *(np.append(g, floor) for g in flat)]


def _is_dense_float(y: object) -> bool:
    return isinstance(y, tf.Tensor) and y.dtype.is_floating


def _weighted(y: tf.Tensor) -> tf.Tensor:
    """A plain sum would have no gradient after a softmax or a normalisation."""
    return y * tf.cast(np.random.default_rng(0).uniform(-1, 1, tuple(y.shape)), y.dtype)
