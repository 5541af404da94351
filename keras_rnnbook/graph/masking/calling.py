"""Where an `rb` model's `call` meets the rules: on its graph, or around a `call` of the user's."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Data, T, Tensors
from keras_rnnbook.graph.calls import Call, Graph, Signal, SkipsPadding
from keras_rnnbook.graph.masking.counts import is_like_ids, refuse_counts
from keras_rnnbook.graph.masking.model import MaskedGraph, opaque_rule
from keras_rnnbook.graph.masking.opaque import Opaque, holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.rules import Training


def call_graph(
    model: keras.Model, inputs: Data, training: Training, mask: Data, plain: Callable[[], Data]
) -> Data:
    """The outputs of the model's graph. `plain` gives Keras's own, for where they are the same."""
    graph = _compat.graph_of(model)
    if graph is None or any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs)):
        return plain()
    masked, given = masked_graph(model), keras.tree.flatten(mask)
    attached = map(_compat.get_mask, keras.tree.flatten(inputs))
    if masked.is_plain and all(x is None for x in (*given, *attached)):
        return plain()
    check_counts(model, inputs)
    xs = _compat.flat_inputs(graph, inputs)
    if not all(map(_is_dense, xs)):
        return plain()  # Ragged inputs have no padding.
    for i, own in enumerate(given[: len(xs)]):
        xs[i] = xs[i] if own is None else _compat.under_mask(xs[i], tf.cast(own, tf.bool))
    return masked.graph.pack_outputs(masked(xs, training))


def masked_graph(model: keras.Model) -> MaskedGraph:
    graph = _compat.graph_of(model)
    return _kept(model, id(graph), lambda: MaskedGraph(Graph(graph, "Masking", opens=_opens)))


def check_counts(model: keras.Model, inputs: Data) -> None:
    """It needs the inputs as they were given, before any cast or new axis."""
    if _compat.graph_of(model) and any(map(is_like_ids, keras.tree.flatten(inputs))):
        refuse_counts(masked_graph(model).graph, inputs)


def checked_ids(model: keras.Model, inputs: Data) -> Tensors:
    """Tensors that fail where the model's inputs hold an unknown id, for a step that XLA runs."""
    if not (holds_embeddings(model) and all(map(_is_dense, keras.tree.flatten(inputs)))):
        return []
    if not _is_users(model):
        xs = _compat.flat_inputs(_compat.graph_of(model), inputs)
        return masked_graph(model).checked_ids(xs)
    rule = _users_rule(model, (inputs,), {})[0] if model.built else None
    return rule.checked(keras.tree.flatten(inputs)) if rule else []


class MaskedCall(SkipsPadding, keras.Operation):
    """Comes last among a model's bases. So it runs once Keras has built the model, around `call`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = partial(super().__call__, *args, **kwargs)
        if vars(self).get("_probed_plainly") or not _is_users(self):
            return plain()
        mode = kwargs.pop("training", None)
        given = {key: kwargs.pop(key) for key in [*kwargs] if key == "mask"}
        leaves = keras.tree.flatten((args, kwargs))
        xs = list(filter(_is_dense, leaves))
        if not xs or any(
            tf.is_tensor(x) or keras.backend.is_keras_tensor(x) for x in leaves if not _is_dense(x)
        ):
            return plain()
        for i, mask in enumerate(keras.tree.flatten(given)[: len(xs)]):
            xs[i] = xs[i] if mask is None else _compat.under_mask(xs[i], tf.cast(mask, tf.bool))
        masked = any(_compat.get_mask(x) is not None for x in xs)
        if not (
            masked or _kept(self, "inner", lambda: makes_masks(self) or holds_embeddings(self))
        ):
            return plain()
        rule, structure = _users_rule(self, args, kwargs, plain)
        return keras.tree.pack_sequence_as(structure, rule(xs, mode)) if rule else plain()


def _is_users(model: keras.Model) -> bool:
    """Whether its `call` is more than its graph."""
    return _compat.graph_of(model) is None or _checks.is_users(model.call)


def _is_dense(x: object) -> bool:
    return isinstance(x, tf.Tensor)


def _users_rule(
    model: keras.Model, args: Any, kwargs: Config, build: Callable[[], object] = lambda: None
) -> tuple[Opaque | None, Any]:
    """The rule for the whole model as one call, and the structure of its outputs."""
    stateful = any(getattr(x, "stateful", False) for x in _compat.sublayers(model))

    def signal(x: Any, free: bool = True) -> Any:
        if not _is_dense(x):
            return x
        shape = [x.shape[0] if stateful else None, *x.shape[1:]][: x.shape.rank]
        if free and x.shape.rank > 1 and (x.shape.rank > 2 or not x.dtype.is_floating):
            shape[1] = 1 if shape[1] == 1 and x.shape.rank == 2 else None
        return Signal("input", tuple(shape), x.dtype.name)

    def make(free: bool) -> tuple[Opaque | None, Any]:
        if not all(x.built for x in _compat.sublayers(model)):
            with _compat.without_effects(initialize=True):
                build()
        like = keras.tree.map_structure(partial(signal, free=free), (args, kwargs))
        call = Call(_plainly(model), model.name, *like, outputs=[], within=model)
        trial = opaque_rule(call).trial
        if (outputs := trial.outputs(trial.ones(trial.base()), trial.base())) is None:
            return None, None
        flat = keras.tree.flatten(outputs)
        for y, axes in zip(
            flat, trial.layout.axes if trial.layout else [{}] * len(flat), strict=True
        ):
            sizes = enumerate(getattr(y, "shape", ()))
            shape = tuple(None if k == 0 or k in axes else n for k, n in sizes)
            call.outputs.append(Signal(model.name, shape, getattr(y, "dtype", tf.float32).name))
        vars(rule := opaque_rule(call))["trial"] = trial
        return rule, keras.tree.map_structure(lambda _: 0, outputs)

    def key(free: bool) -> str:
        like = keras.tree.map_structure(partial(signal, free=free), (args, kwargs))
        return repr(
            keras.tree.map_structure(lambda x: vars(x) if isinstance(x, Signal) else x, like)
        )

    found = _kept(model, key(True), partial(make, True))
    if found[0] and found[0].trial.layout:
        return found
    return _kept(model, key(False), partial(make, False))


def _plainly(model: keras.Model) -> keras.Model:
    """A view whose call is Keras's alone. The model's own `__call__` is already under way."""
    view = _compat.view_of(model, _probed_plainly=True, activity_regularizer=None, built=True)
    if _checks.is_users(type(model).__call__):
        kind = type(model)
        methods = {"__call__": keras.Layer.__call__, "__module__": kind.__module__}
        object.__setattr__(view, "__class__", type(kind.__name__, (kind,), methods))
    return view


def _kept(model: keras.Model, key: Hashable, make: Callable[[], T]) -> T:
    """Made again once a setting of the model has changed."""
    programs = vars(model).get("_probed_masks") or _compat.Programs()
    vars(model)["_probed_masks"] = programs
    with programs.of(model):
        return programs.get(key, make)


def _opens(node: _compat.Node) -> bool:
    """Whether a nested model's graph holds all that a call of the model does."""
    model = node.operation
    if (graph := _compat.graph_of(model)) is None:
        return False
    fed = keras.tree.flatten(node.args[:1] or node.kwargs.get("inputs"))
    kinds = [[(len(x.shape), x.dtype) for x in xs if x is not None] for xs in (fed, graph.inputs)]
    plain = not (_checks.overrides_call(model) or model.activity_regularizer)
    return plain and kinds[0] == kinds[1]
