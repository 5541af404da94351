"""Where the call of an `rb` model meets the mask rules: on its graph, or around a user's `call`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, T, Tensors
from keras_rnnbook.graph.calls import Call, Signal, SkipsPadding, substitute
from keras_rnnbook.graph.masking.base import Training
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.integer_inputs import looks_like_ids, refuse_integer_readings
from keras_rnnbook.graph.masking.masked_graph import MaskedGraph
from keras_rnnbook.graph.masking.unknown_calls import UnknownCallRule


def call_graph(
    model: keras.Model,
    inputs: Data,
    training: Training,
    mask: Data,
    keras_call: Callable[[], Data],
) -> Data:
    """Return the outputs of a model's graph, with masked time steps left out.

    Args:
        model: A Functional or Sequential model.
        inputs: The inputs, as its `call` gets them.
        training: The mode.
        mask: A mask or None for each input.
        keras_call: Makes Keras's own call, which is used wherever it gives the same outputs.
    """
    functional = _compat.graph_of(model)
    given = keras.tree.flatten(inputs)
    if functional is None or any(map(keras.backend.is_keras_tensor, given)):
        return keras_call()
    masked_graph = _masked_graph_of(model)
    has_masks = _has_masks(given, mask)
    if masked_graph.is_plain and not has_masks:
        return keras_call()
    check_integer_inputs(model, inputs)
    xs = _compat.flat_inputs(functional, inputs)
    if not all(map(_is_dense, xs)):
        return keras_call()  # Ragged inputs have no padding.
    if isinstance(model, keras.Sequential) and (masked_graph.makes_masks or has_masks):
        masked_graph = _masked_graph_for_shape(model, masked_graph, xs[0].shape)
    ys = masked_graph(_attach_masks(xs, mask), training)
    return masked_graph.graph.pack_outputs(ys)


class MaskedCall(SkipsPadding, keras.Operation):
    """Makes a model's user-written `call` leave out masked time steps.

    As the model's last base class it runs around `call`, after Keras has converted the inputs. It
    treats the whole model as a single call of unknown code.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keras_call = partial(super().__call__, *args, **kwargs)
        if vars(self).get("_probed_plainly") or not _has_user_call(self):
            return keras_call()
        training = kwargs.pop("training", None)
        mask = kwargs.pop("mask", None)
        leaves = keras.tree.flatten((args, kwargs))
        xs = [x for x in leaves if keras.ops.is_tensor(x)]
        is_symbolic = any(map(keras.backend.is_keras_tensor, leaves))
        if is_symbolic or not xs or not all(map(_is_dense, xs)):
            return keras_call()

        reads_values = _cached(
            self, "reads values", lambda: makes_masks(self) or holds_embeddings(self)
        )
        if not (reads_values or _has_masks(xs, mask)):
            return keras_call()
        model_call = _as_single_call(self, (args, kwargs), build=keras_call)
        if model_call is None:
            return keras_call()
        ys = model_call.rule(_attach_masks(xs, mask), training)
        return keras.tree.pack_sequence_as(model_call.output_structure, ys)


def check_integer_inputs(model: keras.Model, inputs: Data) -> None:
    """Raise `ValueError` for integers, which are padded with 0, where the model masks only NaN.

    The inputs must be as the user gave them, before any cast or new axis.
    """
    if _compat.graph_of(model) and any(map(looks_like_ids, keras.tree.flatten(inputs))):
        refuse_integer_readings(_masked_graph_of(model).graph, inputs)


def assert_model_ids(model: keras.Model, inputs: Data) -> Tensors:
    """Return tensors that fail if the inputs hold an unknown id, to run before an XLA step."""
    xs = keras.tree.flatten(inputs)
    if not (model.built and holds_embeddings(model) and all(map(_is_dense, xs))):
        return []
    if not _has_user_call(model):
        xs = _compat.flat_inputs(_compat.graph_of(model), inputs)
        return _masked_graph_of(model).assert_ids(xs)
    model_call = _as_single_call(model, ((inputs,), {}), build=partial(model, inputs))
    return model_call.rule.assert_ids(xs) if model_call else []


class _SingleCall(NamedTuple):
    """A whole model as one call of unknown code."""

    rule: UnknownCallRule
    output_structure: Any


def _as_single_call(
    model: keras.Model, arguments: Any, build: Callable[[], Data]
) -> _SingleCall | None:
    """Return the model as one call on `(args, kwargs)`, or None if it takes no generated inputs.

    `build` is called first if some layer of the model is not built yet.
    """
    is_stateful = any(getattr(layer, "stateful", False) for layer in _compat.sublayers(model))
    # With a free length, one verification serves all lengths. Some models take only one.
    for free_length in (True, False):
        to_signal = partial(_to_signal, free_batch_size=not is_stateful, free_length=free_length)
        signal_arguments = keras.tree.map_structure(to_signal, arguments)
        key = repr(substitute(signal_arguments, vars))
        model_call = _cached(model, key, partial(_make_single_call, model, signal_arguments, build))
        if model_call and model_call.rule.layout:
            break
    return model_call


def _to_signal(x: Any, free_batch_size: bool, free_length: bool) -> Any:
    """Return a signal in the place of a dense tensor, and any other argument as it is."""
    if not _is_dense(x):
        return x
    shape = list(x.shape)
    if shape and free_batch_size:
        shape[0] = None
    is_id_sequence = len(shape) == 2 and shape[1] != 1 and not x.dtype.is_floating
    if free_length and (len(shape) > 2 or is_id_sequence):
        shape[1] = None
    return Signal("input", tuple(shape), x.dtype.name)


def _make_single_call(
    model: keras.Model, signal_arguments: Any, build: Callable[[], Data]
) -> _SingleCall | None:
    """Make the rule for a whole model, and run the model once to learn what its outputs are."""
    if not all(layer.built for layer in _compat.sublayers(model)):
        with _compat.without_effects(initialize=True):
            build()
    args, kwargs = signal_arguments
    call = Call(_view_without_masking(model), model.name, args, kwargs, outputs=[], owner=model)
    rule = UnknownCallRule(call, MaskedGraph.from_model)
    layout = rule.layout
    lengths = layout.sequences() if layout else {}
    outputs = rule.sandboxed.try_call(rule.sandboxed.integer_inputs(lengths), lengths)
    if outputs is None:
        return None
    for i, y in enumerate(keras.tree.flatten(outputs)):
        free_axes = {0, *layout.axes[i]} if layout else {0}
        sizes = enumerate(getattr(y, "shape", ()))
        shape = tuple(None if axis in free_axes else size for axis, size in sizes)
        call.outputs.append(Signal(model.name, shape, getattr(y, "dtype", tf.bool).name))
    return _SingleCall(rule, keras.tree.map_structure(lambda _: 0, outputs))


def _view_without_masking(model: keras.Model) -> keras.Model:
    """Return a view of a model that Keras alone calls, without `MaskedCall`.

    The model's own `__call__` is already under way, so the view leaves out a user's override of
    that, and the activity regularizer.
    """
    view = _compat.view_of(model, _probed_plainly=True, activity_regularizer=None, built=True)
    cls = type(model)
    if _checks.is_user_defined(cls.__call__):
        members = {"__call__": keras.Layer.__call__, "__module__": cls.__module__}
        object.__setattr__(view, "__class__", type(cls.__name__, (cls,), members))
    return view


def _masked_graph_of(model: keras.Model) -> MaskedGraph:
    functional = _compat.graph_of(model)
    return _cached(model, id(functional), lambda: MaskedGraph.from_model(functional))


def _masked_graph_for_shape(
    model: keras.Sequential, masked_graph: MaskedGraph, shape: tf.TensorShape
) -> MaskedGraph:
    """Return a graph of a Sequential model whose declared sizes agree with an input's shape.

    Without an `Input`, Keras declares the sizes of the first batch, and then takes others too.
    """
    declared = masked_graph.graph.inputs[0]
    batch_size_differs = declared.shape[:1] not in [(None,), shape[:1]]
    length_differs = declared.shape[1:2] not in [(None,), shape[1:2]]
    if not (batch_size_differs or length_differs):
        return masked_graph
    length = (None,) if length_differs else declared.shape[1:2]
    free_shape = (None, *length, *declared.shape[2:])

    def rebuild() -> MaskedGraph:
        try:
            with tf.init_scope(), _compat.ignore_mask_warnings():
                x = keras.Input(batch_shape=free_shape, dtype=declared.dtype, name=declared.name)
                y = x
                for layer in model.layers:
                    y = _compat.unconnected_view(layer)(y)
                return MaskedGraph.from_model(_compat.Functional(x, y, name=model.name))
        except Exception:
            # The model takes only the declared sizes.
            return masked_graph

    return _cached(model, (masked_graph, free_shape), rebuild)


def _cached(model: keras.Model, key: Hashable, make: Callable[[], T]) -> T:
    """Return the result of `make`, which is kept on the model until one of its settings changes."""
    cache = vars(model).setdefault("_probed_masks", _compat.TraceCache())
    with cache.of(model):
        return cache.get(key, make)


def _has_user_call(model: keras.Model) -> bool:
    return _compat.graph_of(model) is None or _checks.is_user_defined(model.call)


def _has_masks(xs: Tensors, mask: Data) -> bool:
    """Return whether any mask is passed as an argument, or is attached to an input."""
    candidates = [*keras.tree.flatten(mask), *map(_compat.get_mask, xs)]
    return any(candidate is not None for candidate in candidates)


def _attach_masks(xs: Tensors, mask: Data) -> Tensors:
    """Return the inputs with the masks of the `mask` argument attached."""
    xs = list(xs)
    for i, passed in enumerate(keras.tree.flatten(mask)[: len(xs)]):
        if passed is not None:
            xs[i] = _compat.replace_mask(xs[i], tf.cast(passed, tf.bool))
    return xs


def _is_dense(x: object) -> bool:
    return isinstance(x, tf.Tensor)
