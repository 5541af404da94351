"""Where an `rb` model's call meets the rules: on its graph, or around a `call` of the user's."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, T, Tensors
from keras_rnnbook.graph.calls import Call, Graph, Signal, SkipsPadding, can_inline
from keras_rnnbook.graph.masking.base import Training
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.integer_inputs import is_like_ids, refuse_counts
from keras_rnnbook.graph.masking.masked_graph import MaskedGraph, unknown_call_rule
from keras_rnnbook.graph.masking.sandboxed_call import ignore_mask_warnings
from keras_rnnbook.graph.masking.unknown_calls import UnknownCallRule


def call_graph(
    model: keras.Model, inputs: Data, training: Training, mask: Data, plain: Callable[[], Data]
) -> Data:
    """The outputs of the model's graph. `plain` gives Keras's own, for where they are the same."""
    graph, given = _compat.graph_of(model), keras.tree.flatten(inputs)
    if graph is None or any(map(keras.backend.is_keras_tensor, given)):
        return plain()
    masked = _masked_graph(model)
    if masked.is_plain and not _has_masks(given, mask):
        return plain()
    check_integer_inputs(model, inputs)
    xs = _compat.flat_inputs(graph, inputs)
    if not all(map(_is_dense, xs)):
        return plain()  # Ragged inputs have no padding.
    if isinstance(model, keras.Sequential) and (masked.makes_masks or _has_masks(given, mask)):
        masked = _for_sizes(model, masked, xs[0].shape)
    return masked.graph.pack_outputs(masked(_with_masks(xs, mask), training))


class MaskedCall(SkipsPadding, keras.Operation):
    """As a model's last base it runs around `call`, once Keras has converted the inputs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = partial(super().__call__, *args, **kwargs)
        if vars(self).get("_probed_plainly") or not _has_own_call(self):
            return plain()
        training, mask = kwargs.pop("training", None), kwargs.pop("mask", None)
        xs = list(filter(keras.ops.is_tensor, leaves := keras.tree.flatten((args, kwargs))))
        symbolic = any(map(keras.backend.is_keras_tensor, leaves))
        if symbolic or not xs or not all(map(_is_dense, xs)):
            return plain()
        inner = _kept(self, "inner", lambda: makes_masks(self) or holds_embeddings(self))
        whole = (inner or _has_masks(xs, mask)) and _as_one_call(self, (args, kwargs), plain)
        if not whole:
            return plain()
        ys = whole.rule(_with_masks(xs, mask), training)
        return keras.tree.pack_sequence_as(whole.outputs, ys)


def check_integer_inputs(model: keras.Model, inputs: Data) -> None:
    """It needs the inputs as they were given, before any cast or new axis."""
    if _compat.graph_of(model) and any(map(is_like_ids, keras.tree.flatten(inputs))):
        refuse_counts(_masked_graph(model).graph, inputs)


def assert_model_ids(model: keras.Model, inputs: Data) -> Tensors:
    """Tensors that fail where the model's inputs hold an unknown id, for a step that XLA runs."""
    xs = keras.tree.flatten(inputs)
    if not (model.built and holds_embeddings(model) and all(map(_is_dense, xs))):
        return []
    if not _has_own_call(model):
        xs = _compat.flat_inputs(_compat.graph_of(model), inputs)
        return _masked_graph(model).checked_ids(xs)
    whole = _as_one_call(model, ((inputs,), {}), partial(model, inputs))
    return whole.rule.checked(xs) if whole else []


class _OneCall(NamedTuple):
    rule: UnknownCallRule
    outputs: Any  # nested as the model nests them


def _as_one_call(model: keras.Model, arguments: Any, build: Callable[[], Data]) -> _OneCall | None:
    """None if the model takes no made-up inputs."""
    stateful = any(getattr(x, "stateful", False) for x in _compat.sublayers(model))

    def signal(x: Any, free: bool) -> Any:
        if not _is_dense(x):
            return x
        shape = [x.shape[0] if stateful else None, *x.shape[1:]][: x.shape.rank]
        ids = x.shape.rank == 2 and shape[1] != 1 and not x.dtype.is_floating
        if free and (x.shape.rank > 2 or ids):
            shape[1] = None
        return Signal("input", tuple(shape), x.dtype.name)

    def make(like: Any) -> _OneCall | None:
        if not all(x.built for x in _compat.sublayers(model)):
            with _compat.without_effects(initialize=True):
                build()
        rule = unknown_call_rule(Call(_plainly(model), model.name, like[0], like[1], [], model))
        sequences = rule.layout.sequences() if rule.layout else {}
        if (
            outputs := rule.sandboxed.try_call(rule.sandboxed.integer_inputs(sequences), sequences)
        ) is None:
            return None
        for k, y in enumerate(keras.tree.flatten(outputs)):
            free = {0, *(rule.layout.axes[k] if rule.layout else ())}
            shape = tuple(None if i in free else n for i, n in enumerate(getattr(y, "shape", ())))
            rule.call.outputs.append(Signal(model.name, shape, getattr(y, "dtype", tf.bool).name))
        return _OneCall(rule, keras.tree.map_structure(lambda _: 0, outputs))

    for free in True, False:  # One trial serves all lengths, if the model takes more than one.
        like = keras.tree.map_structure(partial(signal, free=free), arguments)
        key = keras.tree.map_structure(lambda x: vars(x) if isinstance(x, Signal) else x, like)
        whole = _kept(model, repr(key), partial(make, like))
        if whole and whole.rule.layout:
            break
    return whole


def _plainly(model: keras.Model) -> keras.Model:
    """A view whose call is Keras's alone. The model's own `__call__` is already under way."""
    view = _compat.view_of(model, _probed_plainly=True, activity_regularizer=None, built=True)
    if _checks.is_user_defined((kind := type(model)).__call__):
        methods = {"__call__": keras.Layer.__call__, "__module__": kind.__module__}
        object.__setattr__(view, "__class__", type(kind.__name__, (kind,), methods))
    return view


def _masked_graph(model: keras.Model) -> MaskedGraph:
    graph = _compat.graph_of(model)
    return _kept(model, id(graph), lambda: MaskedGraph(Graph(graph, "Masking", opens=can_inline)))


def _for_sizes(model: keras.Sequential, masked: MaskedGraph, given: tf.TensorShape) -> MaskedGraph:
    """Without an `Input`, Keras declares the sizes of the first batch, and then takes others."""
    declared = masked.graph.inputs[0]
    rows, steps = (declared.shape[i : i + 1] not in [(None,), given[i : i + 1]] for i in (0, 1))
    if not (rows or steps):
        return masked
    shape = None, *([None] if steps else declared.shape[1:2]), *declared.shape[2:]

    def make() -> MaskedGraph:
        with (
            tf.init_scope(),
            ignore_mask_warnings(),
            suppress(Exception),
        ):  # It may take those sizes alone.
            y = x = keras.Input(batch_shape=shape, dtype=declared.dtype, name=declared.name)
            for layer in model.layers:
                y = _compat.unconnected_view(layer)(y)
            graph = _compat.Functional(x, y, name=model.name)
            return MaskedGraph(Graph(graph, "Masking", opens=can_inline))
        return masked

    return _kept(model, (masked, shape), make)


def _kept(model: keras.Model, key: Hashable, make: Callable[[], T]) -> T:
    """Made again once a setting of the model has changed."""
    programs = vars(model).setdefault("_probed_masks", _compat.TraceCache())
    with programs.of(model):
        return programs.get(key, make)


def _has_own_call(model: keras.Model) -> bool:
    return _compat.graph_of(model) is None or _checks.is_user_defined(model.call)


def _has_masks(xs: Tensors, mask: Data) -> bool:
    return any(x is not None for x in (*keras.tree.flatten(mask), *map(_compat.get_mask, xs)))


def _with_masks(xs: Tensors, mask: Data) -> Tensors:
    xs = list(xs)
    for i, own in enumerate(keras.tree.flatten(mask)[: len(xs)]):
        if own is not None:
            xs[i] = _compat.replace_mask(xs[i], tf.cast(own, tf.bool))
    return xs


def _is_dense(x: object) -> bool:
    return isinstance(x, tf.Tensor)
