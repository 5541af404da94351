"""A stock model, rebuilt on this library's layers."""

import warnings
from collections.abc import Callable

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook.graph.overrides import is_followed, overridden
from keras_rnnbook.graph.probe import same_call
from keras_rnnbook.layers.mending import mend_penalties
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import counterpart, is_stock_recurrent
from keras_rnnbook.training import Model, Sequential, settings
from keras_rnnbook.training.storing import held_variables, refresh_statistics

Pair = tuple[keras.Layer, keras.Layer]  # an original, and what stands for it


def convert(model: keras.Model) -> keras.Model:
    """Rebuilds a stock Sequential or Functional model as an `rb.Sequential` or `rb.Model`.

    SimpleRNN, LSTM, GRU and Bidirectional layers, nested ones too, become this library's. The
    weights are copied, so the original is left as it is, and the result is tried against it.
    Compile the result before training it.

    >>> stock = keras.Sequential([keras.Input((None, 3)), keras.layers.LSTM(4)])
    >>> x = np.ones((2, 5, 3))
    >>> np.allclose(rb.convert(stock)(x), stock(x), atol=1e-6)
    True
    """
    if _compat.graph_of(model) is None:
        raise ValueError(
            "Expected a built Sequential or Functional model. In a subclassed one, replace the "
            f"layers yourself and call `set_weights`. Received: {model!r}"
        )
    if not is_followed(model):
        raise ValueError(
            f"Cannot convert {_checks.describe(model)}: its `call` does work that a graph cannot "
            "hold. Write that with `keras.ops` in `call`, or put it into a layer."
        )
    if lost := lost_masks(model):
        warnings.warn(
            f"This Keras drops the mask after {lost}, so padding was changing the model's results. "
            "The converted model keeps the mask, and so differs on padded input.",
            stacklevel=2,
        )

    def replace(layer: keras.layers.Layer) -> keras.layers.Layer:
        own = counterpart(layer)
        if own is None and (is_stock_recurrent(layer) or _compat.graph_of(layer)):
            warnings.warn(f"{_checks.describe(layer)} has no counterpart, and stays.", stacklevel=2)
        # Training leaves these alone, and their configuration is not enough to copy them.
        shared = isinstance(layer, keras.layers.Lambda) or hasattr(layer, "adapt")
        return own or (layer if shared else _compat.fresh_copy(layer))

    result, pairs = _rebuild(model, replace)
    _check(model, result, pairs, mended=bool(lost))
    if len(result.weights) != len(model.weights):
        warnings.warn(
            f"The converted model has {len(result.weights)} weights in the place of "
            f"{len(model.weights)}, so it will train differently. A layer may use the weights of "
            "another, which it cannot do in a copy.",
            stacklevel=2,
        )
    return result


def _rebuild(
    model: keras.Model, replace: Callable[[keras.Layer], keras.Layer]
) -> tuple[keras.Model, list[Pair]]:
    """The same graph and weights, with each layer passed through `replace`."""
    pairs: dict[int, Pair] = {}
    copied: list[Pair] = []

    def visit(layer: keras.Operation) -> keras.Operation:
        if id(layer) not in pairs and isinstance(layer, keras.layers.Layer):
            opened = _compat.graph_of(layer) and is_followed(layer)
            pairs[id(layer)] = layer, (clone if opened else replace)(layer)
            copied.extend([] if opened else [pairs[id(layer)]])
        return pairs[id(layer)][1] if id(layer) in pairs else layer

    def clone(model: keras.Model) -> keras.Model:
        graph = _compat.graph_of_call(model)
        inputs = [
            keras.Input(batch_shape=x.shape, dtype=x.dtype, name=_compat.input_name(x))
            for x in graph.inputs
        ]
        if isinstance(model, keras.Sequential) and graph is _compat.graph_of(model):
            return _like(model, Sequential([*inputs, *map(visit, model.layers)], name=model.name))
        known = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for node in _compat.nodes(graph):
            args, kwargs = keras.tree.map_structure(lambda x: known.get(id(x), x), node[1:3])
            if kwargs.get("training", False) is None:  # An overridden `call` hands its own on.
                del kwargs["training"]
            outputs = keras.tree.flatten(visit(node.operation)(*args, **kwargs))
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        ends = _compat.input_structure(graph), _compat.output_structure(graph)
        ends = keras.tree.map_structure(lambda x: known[id(x)], ends)
        return _like(model, Model(*ends, name=model.name))

    result = clone(model)
    for old, new in copied:
        if new is not old:
            new.set_weights(old.get_weights())
            settings.restore(new, settings.settings_of(old))
            refresh_statistics(new)
            for own, theirs in zip(_held_state(new), _held_state(old), strict=True):
                own.assign(theirs)
    return result, list(pairs.values())


def _like(model: keras.Model, clone: keras.Model) -> keras.Model:
    """With what is set on the model itself."""
    clone.dtype_policy, clone.activity_regularizer = model.dtype_policy, model.activity_regularizer
    flags = [(layer, layer.trainable) for layer in clone.layers]
    if not model.trainable:
        clone.trainable = False
        for layer, flag in flags:
            layer.trainable = flag
    mend_penalties(clone)
    return clone


def _check(model: keras.Model, result: keras.Model, pairs: list[Pair], mended: bool) -> None:
    """Refuses a result that computes something else than the model, and names the layer."""
    layers = _compat.sublayers(model, include_self=True)
    own = overridden(model)
    # This library's recurrent dropout draws other masks, so they could not be compared.
    dropping = any(isinstance(x, keras.layers.RNN | Recurrent) and _drops(x) for x in layers)
    for training in [False, True] if own and not dropping else [False]:
        if not same_call(model, result, training):
            wrong = (old for old, new in pairs if not same_call(old, new, training))
            excused = (culprit := next(wrong, model)) is model and mended and not own
            if excused and same_call(model, result, training, exact=False):
                return  # The random inputs held padding.
            raise ValueError(
                f"Cannot convert {_checks.describe(culprit)}: on random inputs its copy "
                f"computes something else{' in training' * training}. A layer's `get_config` must "
                "hold all its settings, and a model's own `call` must use layers and `keras.ops`."
            )


def _drops(layer: keras.Layer) -> bool:
    parts = _compat.sublayers(layer, include_self=True)
    return any(getattr(x, "dropout", 0) or getattr(x, "recurrent_dropout", 0) for x in parts)


def _held_state(layer: keras.layers.Layer) -> list[keras.Variable]:
    """Where a stateful layer stands in its stream, or a noise layer in its random numbers."""
    if isinstance(layer, keras.layers.Bidirectional):
        return _held_state(layer.forward_layer) + _held_state(layer.backward_layer)
    if isinstance(layer, keras.layers.RNN | Recurrent):
        return keras.tree.flatten(layer.states) if layer.stateful else []
    return held_variables(layer)


def lost_masks(model: keras.Model) -> list[str]:
    """The stock layers that are given a mask and return a sequence without it."""
    lost = []
    for graph in filter(None, map(_compat.graph_of, _compat.sublayers(model, include_self=True))):
        for layer, args, kwargs, outputs in _compat.nodes(graph):
            wrapped = isinstance(layer, keras.layers.TimeDistributed)
            sequential = wrapped or is_stock_recurrent(layer)
            given = [kwargs.get("mask"), *map(_compat.get_mask, keras.tree.flatten(args))]
            masked = any(mask is not None for mask in given)
            if sequential and masked and not layer.supports_masking and len(outputs[0].shape) > 2:
                lost.append(layer.name)
    return list(dict.fromkeys(lost))
