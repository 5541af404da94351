"""Rebuilds a stock Keras model on this library's layers."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

import keras

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.copy_verification import copy_agrees
from keras_rnnbook.graph.overrides import graph_covers_call
from keras_rnnbook.layers.stock import find_conversion_obstacle, is_stock_recurrent
from keras_rnnbook.layers.substitution import substitute_stock_layer
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.training import Model, Sequential, settings

# A user's override of one of these would be lost in conversion.
_TRAINING_METHODS = (
    "compile",
    "compute_loss",
    "compute_metrics",
    "evaluate",
    "fit",
    "make_predict_function",
    "make_test_function",
    "make_train_function",
    "predict",
    "predict_on_batch",
    "predict_step",
    "test_on_batch",
    "test_step",
    "train_on_batch",
    "train_step",
)


def convert(model: keras.Model) -> Sequential | Model:
    """Rebuild a stock model as an `rb.Sequential` or `rb.Model`.

    Its recurrent layers, nested ones too, become this library's. A subclass becomes the graph of
    its `call`, which must use layers and `keras.ops`. A layer that has no counterpart is copied as
    it is, with a warning.

    - Tied weights and shared cells stay so, and a stateful layer keeps its state. The optimiser is
      not carried over.
    - A `Lambda` or a layer of your own is copied, with the layers and variables that it holds or
      names.
    - A block of your own that holds a recurrent layer becomes a nested model. `ConvLSTM`, a
      subclass of a recurrent layer that changes its work, and a block that cannot be traced stay as
      they are.
    - `load_weights` takes the original's checkpoints, unless a subclass or a block has become a
      graph. Load those into the original, and then convert.
    - A model with its own `compute_loss` or `train_step` is refused: derive it from `rb.Model`. So
      is one whose `call` has `training=True` by default: pass that to the layers.

    Args:
        model: A Sequential, Functional or subclassed Keras model. It must be built, and is not
            changed.

    Returns:
        A model with the same inputs, outputs and weight values, which shares no layer or variable
        with the original. Compile it before training it.

    Raises:
        ValueError: If the model overrides a training method such as `train_step`, if its `call`
            cannot be made a graph, or if the result has other outputs, penalties or gradients on
            random inputs.

    Examples:
        >>> stock = keras.Sequential([keras.Input((None, 3)), keras.layers.LSTM(4)])
        >>> x = np.ones((2, 5, 3))
        >>> np.allclose(rb.convert(stock)(x), stock(x), atol=1e-6)
        True
    """
    graph = _read_model_graph(model)
    _finish_building(graph)
    # If the traced graph of a block proves to be wrong, start again and copy that block whole.
    mistraced: set[keras.Layer] = set()
    while True:
        rebuilder = _Rebuilder(mistraced)
        result = rebuilder.rebuild_model(model, graph)
        mismatch = next(rebuilder.find_mismatches(model, result), None)
        if mismatch is None:
            break
        layer, training = mismatch
        if layer not in rebuilder.traced_blocks:
            mode = " in training" if training else ""
            raise ValueError(
                f"Cannot convert {_checks.describe(layer)}: on random inputs its copy has other "
                f"outputs, penalties or gradients{mode}. A layer must reach another's weights "
                "through an attribute, not through a global. A model's own `call` must use layers "
                "and `keras.ops`, and no tensor's size: use `Reshape` or `TimeDistributed`."
            )
        mistraced.add(layer)
    for warning in rebuilder.warnings:
        _checks.warn(warning)
    return result


def _read_model_graph(model: keras.Model) -> keras.Model:
    """Return the graph of the user's model, or raise an error that says why it cannot convert."""
    if not isinstance(model, keras.Model):
        raise ValueError(f"Expected a Keras model. Received: {model!r}")
    overridden = [
        name for name in _TRAINING_METHODS if _checks.is_user_defined(getattr(model, name))
    ]
    if overridden:
        raise ValueError(
            f"Cannot convert {_checks.describe(model)}: the result would lack its own "
            f"{overridden}. To keep them, derive its class from `rb.Model` or `rb.Sequential`, "
            "build it on `rb.layers`, and call `set_weights`. To convert its layers alone, call it "
            "within a plain `keras.Model`, and convert that."
        )
    try:
        return _read_graph(model)
    except tracing.UntraceableError as error:
        raise ValueError(
            f"Cannot convert {_checks.describe(model)}: {error} Or put `rb.layers` in the place of "
            "its recurrent layers by hand, and call `set_weights`. `rb.export` takes it as it is."
        ) from error.__cause__


def _read_graph(layer: keras.Layer) -> keras.Model:
    """Return a graph that holds all that the layer's `call` does, in training and in inference."""
    training = inspect.signature(layer.call).parameters.get("training")
    if training is not None and training.default is True:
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
    traced = tracing.trace_as_built(layer)
    if traced.differs_in_training:
        raise tracing.UntraceableError(
            "its `call` does other work in training. Put that work into a layer."
        )
    return traced.graph


def _finish_building(graph: keras.Model) -> None:
    """Run the graph symbolically. A layer that declares its output's shape is built only then."""
    if not all(layer.built for layer in _compat.sublayers(graph)):
        with suppress(Exception):  # The comparison of the models then says what is wrong.
            keras.Operation.compute_output_spec(graph, _compat.input_structure(graph))


class _Rebuilder:
    """Builds a model's graph again from new layers. What was shared stays shared."""

    def __init__(self, mistraced: set[keras.Layer]) -> None:
        self.traced_blocks: set[keras.Layer] = set()  # have become the graph of their `call`
        self.warnings: list[str] = []
        self._mistraced = mistraced  # blocks whose graph has proved to compute something else
        self._copier = _compat.DeepCopier()
        # By the original's id: the original layer, and what replaces it.
        self._replacements: dict[int, tuple[keras.Layer, keras.Layer]] = {}
        # These get arguments that a nested model in their place could not take.
        self._called_with_extra_arguments: set[keras.Operation] = set()

    def rebuild_model(self, model: keras.Layer, graph: keras.Model) -> Sequential | Model:
        """Return one of this library's models that makes the calls of `graph`."""
        for node in _compat.nodes(graph):
            if not tracing.has_plain_arguments(node):
                self._called_with_extra_arguments.add(node.operation)
        inputs = [
            keras.Input(batch_shape=x.shape, dtype=x.dtype, name=_compat.input_name(x))
            for x in graph.inputs
        ]
        if isinstance(model, keras.Sequential) and graph is _compat.graph_of(model):
            result = Sequential([*inputs, *map(self._replace, model.layers)], name=model.name)
        else:
            ends = _compat.replay_graph(graph, inputs, self._replace, self._copier)
            result = Model(*ends, name=model.name)
        result.dtype_policy = model.dtype_policy
        result.activity_regularizer = self._copier(model.activity_regularizer)
        _set_trainable_on_model_only(result, model.trainable)
        return result

    def find_mismatches(
        self, model: keras.Model, result: keras.Model
    ) -> Iterator[tuple[keras.Layer, bool]]:
        """Yield each layer whose copy differs, inner ones first, with the value of `training`."""
        # A weight that the result lacks gets a copy too, so the original must not depend on it.
        for weight in model.weights:
            self._copier(weight)
        variable_pairs = list(self._copier.variable_pairs)
        for training in (False, True):
            models_match = copy_agrees(model, result, variable_pairs, training)  # None if unknown
            if models_match:
                continue
            for original, replacement in self._replacements.values():
                if copy_agrees(original, replacement, variable_pairs, training) is False:
                    yield original, training
            if models_match is False:
                yield model, training

    def _replace(self, operation: keras.Operation) -> keras.Operation:
        """Return what stands for an operation in the new graph."""
        if not isinstance(operation, keras.Layer):
            return self._copier(operation)
        if id(operation) not in self._replacements:
            replacement = (
                self._rebuild_container(operation)
                or self._substitute(operation)
                or self._copier(operation)
            )
            self._replacements[id(operation)] = operation, replacement
        _, replacement = self._replacements[id(operation)]
        return replacement

    def _rebuild_container(self, layer: keras.Layer) -> keras.Layer | None:
        """Rebuild a wrapper or a block around new layers. Return None if it is copied whole."""
        holds_stock_recurrent = any(map(is_stock_recurrent, _compat.sublayers(layer)))
        if holds_stock_recurrent and is_time_distributed(layer):
            return type(layer)(self._replace(layer.layer), **keras.Layer.get_config(layer))
        is_recurrent_block = holds_stock_recurrent and not is_stock_recurrent(layer)
        is_needed = is_recurrent_block or _compat.graph_of(layer) is not None
        if not (is_needed or _is_block_without_config(layer)):
            return None
        try:
            return self._rebuild_as_model(layer)
        except tracing.UntraceableError as error:
            if is_needed:
                name = _checks.describe(layer)
                self.warnings.append(f"{name} has no counterpart, and stays, as {error}")
            return None

    def _rebuild_as_model(self, layer: keras.Layer) -> keras.Model:
        is_plain_block = (
            tracing.is_undeclared_user_layer(layer)
            and layer not in self._called_with_extra_arguments
        )
        if not (is_plain_block or _compat.graph_of(layer)):
            raise tracing.UntraceableError(
                "it is called with more than its inputs, or has a streaming form of its own."
            )
        if layer in self._mistraced:
            raise tracing.UntraceableError(
                "the graph of its `call` computes something else. Use no tensor's size there."
            )
        graph = _read_graph(layer)
        if _checks.overrides_call(layer):
            self.traced_blocks.add(layer)
        return self.rebuild_model(layer, graph)

    def _substitute(self, layer: keras.Layer) -> keras.Layer | None:
        """Return the counterpart of a stock recurrent layer or cell, or None if it has none."""
        obstacle = find_conversion_obstacle(layer) if is_stock_recurrent(layer) else None
        if obstacle:
            name = _checks.describe(layer)
            self.warnings.append(f"{name} has no counterpart, and stays. {obstacle}")
        substitute = substitute_stock_layer(layer, self._copier, self._replace)
        if substitute is not None:
            settings.restore(substitute, settings.get_settings(layer))
        return substitute


def _is_block_without_config(layer: keras.Layer) -> bool:
    """Return whether it is a block of layers that Keras cannot make again from its config."""
    if not (_compat.children(layer) and tracing.is_undeclared_user_layer(layer)):
        return False
    return verification.run_isolated(lambda: settings.rebuild_from_config(layer)) is None


def _set_trainable_on_model_only(model: keras.Model, trainable: bool) -> None:
    """Set the model's flag, and undo what Keras then sets on its layers and variables."""
    parts = [*_compat.sublayers(model), *model.weights]
    flags = [part.trainable for part in parts]
    model.trainable = trainable
    for part, flag in zip(parts, flags, strict=True):
        part.trainable = flag
