"""A stock model, rebuilt on this library's layers."""

import inspect
from contextlib import suppress

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.overrides import is_followed, overridden
from keras_rnnbook.graph.probe import same_call
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import cell_counterpart, counterpart, is_stock_recurrent, obstacle
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.training import Model, Sequential, settings
from keras_rnnbook.training.storing import held_variables, refresh_statistics

Pair = tuple[keras.Layer, keras.Layer]  # an original, and what stands for it
_TRAINING = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


def convert(model: keras.Model) -> keras.Model:
    """Rebuilds a stock model as an `rb.Sequential` or `rb.Model`.

    Its recurrent layers, nested ones too, become this library's. A subclass becomes the graph of
    its `call`, which must use layers and `keras.ops`. The weights are copied, so the original is
    left as it is, and the result is tried against it. Compile the result before training it.

    >>> stock = keras.Sequential([keras.Input((None, 3)), keras.layers.LSTM(4)])
    >>> x = np.ones((2, 5, 3))
    >>> np.allclose(rb.convert(stock)(x), stock(x), atol=1e-6)
    True
    """
    graph = _graph_of_model(model)
    if own := [name for name in _TRAINING if _checks.is_users(getattr(model, name))]:
        _checks.warn(f"The converted model will lack this one's own {own}.")
    if lost := lost_masks(model, graph):
        _checks.warn(
            f"This Keras drops the mask after {lost}, so padding was changing the model's results. "
            "The converted model keeps the mask, and so differs on padded input."
        )

    rebuilt = _Rebuilder()
    result, pairs = rebuilt.model(model, graph), list(rebuilt.pairs.values())
    rebuilt.copy_weights()
    _check(model, result, pairs, mended=bool(lost))
    if len(result.weights) != len(model.weights):
        _checks.warn(
            f"The converted model has {len(result.weights)} weights in the place of "
            f"{len(model.weights)}, so it will train differently. A layer may use the weights of "
            "another, which it cannot do in a copy."
        )
    return result


def _graph_of_model(model: keras.Model) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise ValueError(f"Expected a Keras model. Received: {model!r}")
    try:
        return _graph_of(model)
    except tracing.UntraceableError as error:
        raise ValueError(
            f"Cannot convert {_checks.describe(model)}: {error} Or put `rb.layers` in the place of "
            "its recurrent layers by hand, and call `set_weights`. `rb.export` takes it as it is."
        ) from error.__cause__


def _graph_of(layer: keras.Layer) -> keras.Model:
    """One that holds all that the layer's `call` does, in either mode."""
    if getattr(inspect.signature(layer.call).parameters.get("training"), "default", None) is True:
        _checks.warn(
            f"The `call` of {_checks.describe(layer)} has `training=True` by default, and its copy "
            "does not. Pass that where you call the converted model."
        )
    if _compat.graph_of(layer):
        if not is_followed(layer):
            raise tracing.UntraceableError(
                "its `call` does work that a graph cannot hold. Write that with `keras.ops` in "
                "`call`, or put it into a layer."
            )
        return _compat.graph_of_call(layer)
    if (traced := tracing.trace_as_built(layer)).modal:
        raise tracing.UntraceableError(
            "its `call` does other work in training. Put that work into a layer."
        )
    return traced.graph


class _Rebuilder:
    """Makes the same graph of new layers. What was shared stays so."""

    def __init__(self) -> None:
        self.pairs: dict[int, Pair] = {}
        self._copied: list[Pair] = []  # those that hold no other pair
        self._given_more: set[keras.Operation] = set()  # than a model could take in their place

    def model(self, model: keras.Layer, graph: keras.Model) -> keras.Model:
        self._given_more |= {x.operation for x in _compat.nodes(graph) if not tracing.is_plain(x)}
        inputs = [
            keras.Input(batch_shape=x.shape, dtype=x.dtype, name=_compat.input_name(x))
            for x in graph.inputs
        ]
        if isinstance(model, keras.Sequential) and graph is _compat.graph_of(model):
            layers = map(self._visit, model.layers)
            return _like(model, Sequential([*inputs, *layers], name=model.name))
        known = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for node in _compat.nodes(graph):
            args, kwargs = keras.tree.map_structure(lambda x: known.get(id(x), x), node[1:3])
            if kwargs.get("training", False) is None:  # An overridden `call` hands its own on.
                del kwargs["training"]
            outputs = keras.tree.flatten(self._visit(node.operation)(*args, **kwargs))
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        ends = _compat.input_structure(graph), _compat.output_structure(graph)
        ends = keras.tree.map_structure(lambda x: known[id(x)], ends)
        return _like(model, Model(*ends, name=model.name))

    def copy_weights(self) -> None:
        while self._copied:
            old, new = self._copied.pop()
            _build_cells(new)
            new.set_weights(old.get_weights())
            settings.restore(new, settings.settings_of(old))
            refresh_statistics(new)
            for own, theirs in zip(_held_state(new), _held_state(old), strict=True):
                own.assign(theirs)

    def _visit(self, layer: keras.Operation) -> keras.Operation:
        if not isinstance(layer, keras.Layer):
            return layer
        if id(layer) not in self.pairs:
            self.pairs[id(layer)] = layer, self._opened(layer) or self._copy(layer)
        return self.pairs[id(layer)][1]

    def _opened(self, layer: keras.Layer) -> keras.Layer | None:
        """A wrapper or a block, rebuilt around new layers; None if it is to be copied whole."""
        within = [x for x in _compat.sublayers(layer) if is_stock_recurrent(x)]
        if within and is_time_distributed(layer):
            return type(layer)(self._visit(layer.layer), **keras.Layer.get_config(layer))
        if not (_compat.graph_of(layer) or (within and not is_stock_recurrent(layer))):
            return None
        try:
            return self._as_model(layer)
        except tracing.UntraceableError as error:
            _checks.warn(f"{_checks.describe(layer)} has no counterpart, and stays, as {error}")
            return None

    def _as_model(self, layer: keras.Layer) -> keras.Model:
        block = tracing.is_unknown(layer) and layer not in self._given_more
        if not (block or _compat.graph_of(layer)):
            raise tracing.UntraceableError(
                "it is called with more than its inputs, or has a streaming form of its own."
            )
        return self.model(layer, _graph_of(layer))

    def _copy(self, layer: keras.Layer) -> keras.Layer:
        # Training leaves these alone, and their configuration is not enough to copy them.
        if isinstance(layer, keras.layers.Lambda) or hasattr(layer, "adapt"):
            return layer
        if is_stock_recurrent(layer) and (reason := obstacle(layer)):
            _checks.warn(f"{_checks.describe(layer)} has no counterpart, and stays. {reason}")
        new = counterpart(layer, self._visit) or cell_counterpart(layer)
        try:
            new = new or _compat.fresh_copy(layer)
        except (NotImplementedError, TypeError) as error:
            with suppress(tracing.UntraceableError):
                return self._as_model(layer)
            raise ValueError(
                f"Cannot convert {_checks.describe(layer)}: Keras cannot make another from its "
                "config. Give your layers a `get_config`, and `**kwargs` in `__init__`; or put "
                "`rb.layers` into the model by hand. `rb.export` takes it as it is."
            ) from error
        new.name = layer.name  # which a user's config may lack
        self._copied.append((layer, new))
        return new


def _build_cells(layer: keras.Layer) -> None:
    """The stock layer leaves a cell's own layers without weights until it first runs."""
    for part in _compat.sublayers(layer, include_self=True):
        if type(part) is keras.layers.RNN and not all(x.built for x in _compat.sublayers(part)):
            step = keras.ops.zeros((1, *_compat.built_shapes(part)[0][2:]))
            part.cell(step, part.get_initial_state(1))


def _like(model: keras.Model, clone: keras.Model) -> keras.Model:
    """With what is set on the model itself."""
    clone.dtype_policy, clone.activity_regularizer = model.dtype_policy, model.activity_regularizer
    flags = [(layer, layer.trainable) for layer in clone.layers]
    if not model.trainable:
        clone.trainable = False
        for layer, flag in flags:
            layer.trainable = flag
    return clone


def _check(model: keras.Model, result: keras.Model, pairs: list[Pair], mended: bool) -> None:
    """Refuses a result that computes something else than the model, and names the layer."""
    layers = _compat.sublayers(model, include_self=True)
    own = overridden(model) + [x for x, new in [(model, result), *pairs] if _was_traced(x, new)]
    # This library's recurrent dropout draws other masks, so they could not be compared.
    dropping = any(isinstance(x, keras.layers.RNN | Recurrent) and _drops(x) for x in layers)
    for training in [False, True] if own and not dropping else [False]:
        if not same_call(model, result, training):
            wrong = (old for old, new in pairs if not same_call(old, new, training))
            excused = (culprit := next(wrong, model)) is model and mended
            if excused and same_call(model, result, training, exact=False):
                return  # The random inputs held padding.
            raise ValueError(
                f"Cannot convert {_checks.describe(culprit)}: on random inputs its copy "
                f"computes something else{' in training' * training}. A layer's `get_config` must "
                "hold all its settings, and a model's own `call` must use layers and `keras.ops`, "
                "and no tensor's size: use `Reshape` or `TimeDistributed`."
            )


def _was_traced(original: keras.Layer, copy: keras.Layer) -> bool:
    return bool(_compat.graph_of(copy)) and not _compat.graph_of(original)


def _drops(layer: keras.Layer) -> bool:
    parts = _compat.sublayers(layer, include_self=True)
    return any(getattr(x, "dropout", 0) or getattr(x, "recurrent_dropout", 0) for x in parts)


def _held_state(layer: keras.layers.Layer) -> list[keras.Variable]:
    """Where a stateful layer stands in its stream, or a noise layer in its random numbers."""
    if isinstance(layer, keras.layers.Bidirectional):
        return _held_state(layer.forward_layer) + _held_state(layer.backward_layer)
    if isinstance(layer, keras.layers.RNN | Recurrent):
        return keras.tree.flatten(layer.states) if layer.stateful else []
    if hasattr(layer, "state_size"):  # A cell's counterpart draws in its own way.
        return []
    return held_variables(layer)


def lost_masks(model: keras.Model, traced: keras.Model | None = None) -> list[str]:
    """The stock layers that are given a mask and return a sequence without it."""
    lost = []
    for graph in filter(None, [*map(_compat.graph_of, _compat.sublayers(model, True)), traced]):
        for layer, args, kwargs, outputs in _compat.nodes(graph):
            wrapped = isinstance(layer, keras.layers.TimeDistributed)
            sequential = wrapped or is_stock_recurrent(layer)
            given = [kwargs.get("mask"), *map(_compat.get_mask, keras.tree.flatten(args))]
            masked = any(mask is not None for mask in given)
            if sequential and masked and not layer.supports_masking and len(outputs[0].shape) > 2:
                lost.append(layer.name)
    return list(dict.fromkeys(lost))
