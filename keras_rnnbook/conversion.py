"""A stock model, rebuilt on this library's layers."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

import keras

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook.cells import Cell
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.copy_verification import copy_agrees
from keras_rnnbook.graph.overrides import graph_covers_call
from keras_rnnbook.layers import RNN
from keras_rnnbook.layers.stock import (
    convert_stock_cell,
    convert_stock_layer,
    find_conversion_obstacle,
    is_stock_recurrent,
)
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.training import Model, Sequential, settings

Pair = tuple[keras.Layer, keras.Layer]  # an original, and what stands for it
_TRAINING = """
    compile compute_loss compute_metrics evaluate fit make_predict_function make_test_function
    make_train_function predict predict_on_batch predict_step test_on_batch test_step
    train_on_batch train_step
"""


def convert(model: keras.Model) -> keras.Model:
    """Rebuilds a stock model as an `rb.Sequential` or `rb.Model`.

    Its recurrent layers, nested ones too, become this library's. A subclass becomes the graph of
    its `call`, which must use layers and `keras.ops`. The result shares no layer or variable with
    the original, and is refused unless it has the same outputs and gradients. Compile it before
    training it.

    >>> stock = keras.Sequential([keras.Input((None, 3)), keras.layers.LSTM(4)])
    >>> x = np.ones((2, 5, 3))
    >>> np.allclose(rb.convert(stock)(x), stock(x), atol=1e-6)
    True
    """
    graph = _graph_of_model(model)
    _finish_building(graph)
    kept: set[keras.Layer] = set()
    while True:
        rebuilt = _Rebuilder(kept)
        result = rebuilt.model(model, graph)
        if (fault := next(rebuilt.faults(model, result), None)) is None:
            break
        culprit, training = fault
        if culprit not in rebuilt.traced:
            raise ValueError(
                f"Cannot convert {_checks.describe(culprit)}: on random inputs its copy has other "
                f"outputs, penalties or gradients{' in training' * training}. A layer must reach "
                "another's weights through an attribute, not through a global. A model's own "
                "`call` must use layers and `keras.ops`, and no tensor's size: use `Reshape` or "
                "`TimeDistributed`."
            )
        kept.add(culprit)
    for warning in rebuilt.warnings:
        _checks.warn(warning)
    return result


def _graph_of_model(model: keras.Model) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise ValueError(f"Expected a Keras model. Received: {model!r}")
    if own := [name for name in _TRAINING.split() if _checks.is_user_defined(getattr(model, name))]:
        raise ValueError(
            f"Cannot convert {_checks.describe(model)}: the result would lack its own {own}. To "
            "keep them, derive its class from `rb.Model` or `rb.Sequential`, build it on "
            "`rb.layers`, and call `set_weights`. To convert its layers alone, call it within a "
            "plain `keras.Model`, and convert that."
        )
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
        raise tracing.UntraceableError(
            "its `call` has `training=True` by default, which a graph cannot have. Pass "
            "`training=True` to the layers that are to stay random, and make the default None."
        )
    if _compat.graph_of(layer):
        if not graph_covers_call(layer):
            raise tracing.UntraceableError(
                "its `call` does work that a graph cannot hold. Write that with `keras.ops` in "
                "`call`, or put it into a layer."
            )
        return _compat.graph_of_call(layer)
    if (traced := tracing.trace_as_built(layer)).differs_in_training:
        raise tracing.UntraceableError(
            "its `call` does other work in training. Put that work into a layer."
        )
    return traced.graph


def _finish_building(graph: keras.Model) -> None:
    """A block or a cell that knows its output's shape has no weights until it first runs."""
    if not all(layer.built for layer in _compat.sublayers(graph)):
        with suppress(Exception):  # The comparison then says what is wrong.
            keras.Operation.compute_output_spec(graph, _compat.input_structure(graph))


class _Rebuilder:
    """Makes the same graph of new layers. What was shared stays so."""

    def __init__(self, kept: set[keras.Layer]) -> None:
        self.traced: set[keras.Layer] = set()  # blocks that have become the graph of their `call`
        self.warnings: list[str] = []
        self._kept = kept  # blocks whose graph has proved to compute something else
        self._pairs: dict[int, Pair] = {}
        self._copies = _compat.DeepCopier()
        self._interim: set[int] = set()  # variables that a counterpart was built with
        self._given_more: set[keras.Operation] = set()  # than a model could take in their place

    def model(self, model: keras.Layer, graph: keras.Model) -> keras.Model:
        self._given_more |= {
            x.operation for x in _compat.nodes(graph) if not tracing.has_plain_arguments(x)
        }
        inputs = [
            keras.Input(batch_shape=x.shape, dtype=x.dtype, name=_compat.input_name(x))
            for x in graph.inputs
        ]
        if isinstance(model, keras.Sequential) and graph is _compat.graph_of(model):
            clone = Sequential([*inputs, *map(self._visit, model.layers)], name=model.name)
        else:
            ends = _compat.replay_graph(graph, inputs, self._visit, self._copies)
            clone = Model(*ends, name=model.name)
        clone.dtype_policy = model.dtype_policy
        clone.activity_regularizer = self._copies(model.activity_regularizer)
        _set_own_flag(clone, model.trainable)
        return clone

    def faults(self, model: keras.Model, result: keras.Model) -> Iterator[tuple[keras.Layer, bool]]:
        """Each layer whose copy differs, the inner ones first, and whether that is in training."""
        for weight in model.weights:  # One that the result lacks must have no gradient.
            self._copies(weight)
        twins = [pair for pair in self._copies.variables() if id(pair[0]) not in self._interim]
        for training in False, True:
            if whole := copy_agrees(model, result, twins, training):
                continue
            for old, new in self._pairs.values():
                if copy_agrees(old, new, twins, training) is False:
                    yield old, training
            if whole is False:
                yield model, training

    def _visit(self, layer: keras.Operation) -> keras.Operation:
        if not isinstance(layer, keras.Layer):
            return self._copies(layer)
        if id(layer) not in self._pairs:
            new = self._opened(layer) or self._counterpart(layer) or self._copies(layer)
            self._pairs[id(layer)] = layer, new
        return self._pairs[id(layer)][1]

    def _opened(self, layer: keras.Layer) -> keras.Layer | None:
        """A wrapper or a block, rebuilt around new layers; None if it is to be copied whole."""
        within = any(map(is_stock_recurrent, _compat.sublayers(layer)))
        if within and is_time_distributed(layer):
            return type(layer)(self._visit(layer.layer), **keras.Layer.get_config(layer))
        needed = _compat.graph_of(layer) or (within and not is_stock_recurrent(layer))
        if not (needed or _cannot_be_saved(layer)):
            return None
        try:
            return self._as_model(layer)
        except tracing.UntraceableError as error:
            if needed:
                name = _checks.describe(layer)
                self.warnings.append(f"{name} has no counterpart, and stays, as {error}")
            return None

    def _as_model(self, layer: keras.Layer) -> keras.Model:
        block = tracing.is_undeclared_user_layer(layer) and layer not in self._given_more
        if not (block or _compat.graph_of(layer)):
            raise tracing.UntraceableError(
                "it is called with more than its inputs, or has a streaming form of its own."
            )
        if layer in self._kept:
            raise tracing.UntraceableError(
                "the graph of its `call` computes something else. Use no tensor's size there."
            )
        graph = _graph_of(layer)
        if _checks.overrides_call(layer):
            self.traced.add(layer)
        return self.model(layer, graph)

    def _counterpart(self, layer: keras.Layer) -> keras.Layer | None:
        """For a stock recurrent layer or cell. It holds the copies of that one's variables."""
        if is_stock_recurrent(layer) and (reason := find_conversion_obstacle(layer)):
            name = _checks.describe(layer)
            self.warnings.append(f"{name} has no counterpart, and stays. {reason}")
        if new := convert_stock_layer(layer, self._visit):
            new.build(_compat.built_shapes(layer)[0])
        elif not isinstance(layer, Cell) and (new := convert_stock_cell(layer)):
            RNN(new).build((None, None, _compat.built_shapes(layer)[0][-1]))
        else:
            return None
        settings.restore(new, settings.get_settings(layer))
        for own, theirs in zip(_variables(new), _variables(layer), strict=True):
            if own is not self._copies(theirs):
                self._interim.add(id(own))
                self._copies.settle(own, self._copies(theirs))
        return self._copies(new)


def _variables(layer: keras.Layer) -> list[keras.Variable]:
    """Its weights, and where it stands in its stream if it is stateful."""
    if isinstance(layer, keras.layers.Bidirectional):
        ways = layer.forward_layer, layer.backward_layer
        return [*layer.weights, *(x for way in ways for x in _variables(way)[len(way.weights) :])]
    held = keras.tree.flatten(layer.states) if getattr(layer, "stateful", False) else []
    return [*layer.weights, *held]


def _cannot_be_saved(layer: keras.Layer) -> bool:
    """Whether it is a block of layers that Keras cannot make again from its config."""
    if not (_compat.children(layer) and tracing.is_undeclared_user_layer(layer)):
        return False
    return verification.run_isolated(lambda: settings.rebuild_from_config(layer)) is None


def _set_own_flag(model: keras.Model, trainable: bool) -> None:
    """Keras would set that of every layer and variable within it too."""
    flags = [(x, x.trainable) for x in (*_compat.sublayers(model), *model.weights)]
    model.trainable = trainable
    for part, flag in flags:
        part.trainable = flag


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
