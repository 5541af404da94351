"""Reads a Keras model into a flat list of calls, with nested models inlined."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Data, Nested, T
from keras_rnnbook.graph import analysis, inlining, tracing
from keras_rnnbook.graph.axes.pieces import Piece, transposed_piece
from keras_rnnbook.graph.calls import (
    AttachMask,
    Call,
    Signal,
    Signals,
    SkipsPadding,
    Substitution,
    match_names,
    signals,
    substitute,
    unique_names,
)
from keras_rnnbook.layers.streamable import Streamable
from keras_rnnbook.layers.subclasses import as_stock


class Graph:
    """A model as a flat list of calls, in the order in which Keras makes them.

    Args:
        model: The model to read. A subclass without a graph of its own is traced.
        purpose: What the graph is for, such as "Streaming". Error messages start with it.
        substitution: Returns the operation to run in the place of each one. With None the graph is
            only inspected, so users' layers and overrides of `call` are not traced.
        inlines: Says whether to inline a nested model. One that is not stays a single call.

    Attributes:
        calls: The calls, in order.
        inputs: The input signals, in the order of `keras.tree.flatten`.
        outputs: The output signals, likewise.
        input_names: A distinct name for each input.
        output_names: A distinct name for each output.
        input_structure: How the model nests its inputs.
        output_structure: How the model nests its outputs.
        traced_layers: The subclassed layers and models whose `call` was traced into calls.

    Raises:
        ValueError: If `model` is no Keras model, or has no graph and cannot be traced.
    """

    def __init__(
        self,
        model: keras.Model,
        purpose: str,
        substitution: Substitution | None = None,
        inlines: Callable[[_compat.Node], bool] = lambda _: True,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"{purpose} needs a Keras model. Received: {model!r}")
        self._inlines = inlines
        self._substitution = substitution or (lambda operation: operation)
        self._traces_user_code = substitution is not None
        self.calls: list[Call] = []
        self.traced_layers: list[keras.Layer] = []

        functional = self._functional_of(model)
        if functional is None:
            functional = self._trace_model(model, purpose)
        self.input_structure = _compat.input_structure(functional)
        self.output_structure = _compat.output_structure(functional)
        input_names = [_compat.input_name(x) for x in functional.inputs]
        self.input_names = unique_names(self.input_structure, input_names)
        self.output_names = unique_names(self.output_structure, _output_names(model, functional))
        self.inputs = list(map(_make_signal, self.input_names, functional.inputs))
        self.outputs = self._inline(model, functional, self.inputs, prefix="", training=None)
        self._mark_input_sequences()

    def copy(self) -> "Graph":
        """Return a graph with signals and calls of its own, on the same operations."""
        originals = [*self.inputs, *(y for call in self.calls for y in call.outputs)]
        copy_of = {signal: replace(signal) for signal in originals}.__getitem__
        graph = copy(self)
        graph.inputs = substitute(self.inputs, copy_of)
        graph.outputs = substitute(self.outputs, copy_of)
        graph.calls = []
        for call in self.calls:
            args, kwargs, outputs = substitute((call.args, call.kwargs, call.outputs), copy_of)
            graph.calls.append(replace(call, args=args, kwargs=kwargs, outputs=outputs))
        return graph

    def pack_outputs(self, flat: Sequence[T]) -> Nested[T]:
        """Return one item for each output, nested as the model nests its outputs."""
        if isinstance(self.output_structure, keras.KerasTensor):
            return flat[0]
        return keras.tree.pack_sequence_as(self.output_structure, flat)

    def flatten_inputs(self, x: Data) -> list[Data]:
        """Return what a user has passed as one item for each input."""
        return match_names(x, self.input_names, "inputs")

    def _functional_of(self, operation: keras.Operation) -> keras.Model | None:
        """Return the Functional model behind an operation, if it has one."""
        if self._traces_user_code:
            return _compat.graph_of_call(operation)
        return _compat.graph_of(operation)

    def _trace_model(self, model: keras.Model, purpose: str) -> keras.Model:
        """Return the graph of a subclassed model's `call`."""
        try:
            functional = tracing.trace_as_built(model).graph
            inputs = _compat.input_structure(functional)
            if fault := inlining.find_length_branch(inlining.make_call(model, (inputs,), {})):
                name = _checks.describe(model)
                raise tracing.UntraceableError(f"{name} cannot run step by step: {fault}.")
        except tracing.UntraceableError as error:
            raise type(error)(
                f"{purpose} needs a model's graph, but {error} Without one it still trains by "
                "untruncated BPTT, and exports whole sequences."
            ) from error.__cause__
        self.traced_layers.append(model)
        return functional

    def _trace_layer(self, node: _compat.Node) -> keras.Model | None:
        """Return the graph of a user's layer or function, unless it is better made as one call."""
        layer = node.operation
        if not (self._traces_user_code and isinstance(layer, keras.Layer)):
            return None
        functional = None
        if tracing.is_undeclared_user_layer(layer) and tracing.has_plain_arguments(node):
            functional = inlining.graph_to_inline(node)
        if functional is not None:
            self.traced_layers.append(layer)
        elif _checks.is_user_defined(type(layer)):
            tracing.finish_building(node)
        return functional

    def _inline(
        self,
        model: keras.Model,
        functional: keras.Model,
        inputs: Signals,
        prefix: str,
        training: bool | None,
    ) -> Signals:
        """Append the calls of a model's graph on the given signals, and return its outputs."""
        first_call = len(self.calls)
        is_traced = functional is not _compat.graph_of(model)
        signal_by_id = dict(zip(map(id, functional.inputs), inputs, strict=True))
        for node in _compat.nodes(functional):
            args, kwargs = keras.tree.map_structure(
                lambda x: signal_by_id.get(id(x), x), (node.args, node.kwargs)
            )
            if not _compat.GRAPHS_KEEP_TRAINING_ARGUMENT and not kwargs.get("training"):
                kwargs.pop("training", None)
            is_layer = isinstance(node.operation, keras.Layer)
            if training is not None and is_layer:
                kwargs["training"] = kwargs.get("training") or training
            name = prefix + node.operation.name
            if is_traced and (not is_layer or isinstance(node.operation, Piece)):
                # Each trace numbers its operations anew, and the names of a state must not change.
                name = re.sub(r"_\d+$", "", name)
            outputs = self._add_node(node, name, args, kwargs, training)
            signal_by_id.update(zip(map(id, node.outputs), outputs, strict=True))

        for call in self.calls[first_call:]:
            if is_traced:
                call.owner = call.owner or model
            if isinstance(model, SkipsPadding):
                call.skips_padding = True
        return [signal_by_id[id(y)] for y in functional.outputs]

    def _add_node(
        self, node: _compat.Node, name: str, args: Any, kwargs: Config, training: bool | None
    ) -> Signals:
        """Append a node's call, or all the calls of a nested model, and return the outputs."""
        nested = None
        if self._inlines(node):
            nested = self._functional_of(node.operation) or self._trace_layer(node)
        if not nested:
            operation = self._substitution(node.operation)
            if self._traces_user_code:
                operation = as_stock(operation)
                piece = transposed_piece(node, (node.args, node.kwargs), node.outputs[0].dtype)
                if piece and not analysis.runs_as_written(inlining.as_call(node)):
                    return self._add_call(piece, name, args[:1], {}, node.outputs)
                if parts := inlining.windows_of_outputs(node):
                    pairs = zip(parts, node.outputs, strict=True)
                    return [self._add_call(x, name, args, {}, [y])[0] for x, y in pairs]
            return self._add_call(operation, name, args, kwargs, node.outputs)

        inputs = signals(args[0] if args else kwargs["inputs"])
        for i, mask in enumerate(keras.tree.flatten(kwargs.get("mask"))):
            if mask is not None:
                x = inputs[i]
                (inputs[i],) = self._add_call(AttachMask(), name, (x, mask), {}, [x])
        nested_training = kwargs.get("training", training)
        return self._inline(node.operation, nested, inputs, f"{name}_", nested_training)

    def _add_call(
        self, operation: object, name: str, args: Any, kwargs: Config, outputs_like: Signals
    ) -> Signals:
        """Append one call, and return its outputs."""
        name = _checks.unique_name(name, [call.name for call in self.calls])
        outputs = [_make_signal(name, y) for y in outputs_like]
        call = Call(operation, name, args, kwargs, outputs)
        for signal in call.inputs:
            signal.consumers.append(operation)
        self.calls.append(call)
        return outputs

    def _mark_input_sequences(self) -> None:
        """Decide for each input whether its axis 1 is time."""
        mask_signals = self._find_mask_signals()
        for x in self.inputs:
            x.is_sequence = x in mask_signals or _has_time_axis(x)
        if not any(x.is_sequence for x in self.inputs):
            # A waveform of fixed length looks like a vector, until it is given a feature axis.
            for x in self.inputs:
                x.is_sequence = len(x.shape) == 2 and any(map(_may_add_features, x.consumers))

    def _find_mask_signals(self) -> set[Signal]:
        """Return the signals that serve as masks, or from which one is computed step by step."""
        mask_signals = {x for call in self.calls for x in signals(call.kwargs.get("mask"))}
        for call in reversed(self.calls):
            if isinstance(call.operation, AttachMask):
                mask_signals.add(call.inputs[1])
            for y in mask_signals.intersection(call.outputs):
                mask_signals.update(x for x in call.inputs if x.shape[1:] == y.shape[1:])
        return mask_signals


def can_inline(node: _compat.Node) -> bool:
    """Return whether the node calls a nested model whose graph holds all that the call does."""
    model = node.operation
    functional = _compat.graph_of(model)
    if functional is None:
        return False
    inputs = keras.tree.flatten(node.args[:1] or node.kwargs.get("inputs"))
    if isinstance(model, keras.Sequential):
        # It declares the batch size and the length of its first call, but also takes others.
        sizes = zip(functional.inputs[0].shape[:2], inputs[0].shape, strict=False)
        if any(declared not in (None, given) for declared, given in sizes):
            return False
    if _ranks_and_dtypes(inputs) != _ranks_and_dtypes(functional.inputs):
        return False
    return not (_checks.overrides_call(model) or model.activity_regularizer)


def _ranks_and_dtypes(tensors: Sequence[keras.KerasTensor | None]) -> list[tuple[int, str]]:
    return [(len(x.shape), x.dtype) for x in tensors if x is not None]


def _output_names(model: keras.Model, functional: keras.Model) -> list[str]:
    """Return the output names that `compile` and `fit` go by, unless their number is wrong."""
    declared = (_compat.graph_of(model) or functional).output_names
    return declared if len(declared) == len(functional.outputs) else functional.output_names


def _has_time_axis(x: Signal) -> bool:
    """Return whether axis 1 of an input is time. It is not for a plain vector or a single id."""
    if len(x.shape) < 2:
        return False
    if len(x.shape) > 2 or x.shape[1] is None:
        return True
    return x.shape[1] > 1 and any(map(tracing.reads_ids, x.consumers))


def _may_add_features(operation: object) -> bool:
    """Return whether an operation may turn `(batch, time)` into `(batch, time, features)`."""
    reshapes = type(operation).__name__ in ("ExpandDims", "GetItem", "Reshape")
    return reshapes or isinstance(operation, Streamable)


def _make_signal(name: str, like: keras.KerasTensor) -> Signal:
    return Signal(name, tuple(like.shape), like.dtype)
