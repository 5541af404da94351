"""A Keras model as a flat list of calls, with nested models opened up."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Data, Mask, Nested, Shape, T
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.streamable import Streamable
from keras_rnnbook.layers.time_distributed import is_time_distributed

Substitution = Callable[[keras.Operation], keras.Operation]  # gives what runs in its place


@dataclass(eq=False, repr=False)
class Signal:
    """A tensor of the graph. A model that is nested twice has separate signals each time."""

    name: str
    shape: Shape
    dtype: str
    is_sequence: bool = False  # whether axis 1 is time
    consumers: list[keras.Operation] = field(default_factory=list)
    # `CausalModel` fills in the rest.
    aligned_with: set["Signal"] = field(
        default_factory=set
    )  # the input sequences whose steps it has
    depends_on: set["Signal"] = field(default_factory=set)  # all those on which it depends
    first_phase: int = 0  # for an input: the phases that must end before it is read
    timing: Timing = field(default_factory=Timing)

    @property
    def phase(self) -> int:
        return max((x.first_phase for x in self.depends_on), default=0)

    def spec(self, rows: int | None, steps: int | None) -> tf.TensorSpec:
        leading = (rows, steps)[: 1 + self.is_sequence]
        return tf.TensorSpec((*leading, *self.shape[len(leading) :]), self.dtype)


Signals = list[Signal]


@dataclass(eq=False)
class Call:
    operation: keras.Operation
    name: str  # unique within the graph
    args: tuple[Any, ...]
    kwargs: Config
    outputs: Signals
    owner: keras.Model | None = None  # the model whose own `call` makes it, if a user wrote that
    skips_padding: bool = False  # whether it is part of an `rb` model

    @property
    def inputs(self) -> Signals:
        return signals((self.args, self.kwargs))

    @property
    def aligned_with(self) -> set[Signal]:
        return {x for signal in self.inputs for x in signal.aligned_with}

    @property
    def timing(self) -> Timing:
        """That of its sequences, which agree but for the step of a hop that completes them."""
        return max((x.timing for x in self.inputs if x.is_sequence), default=Timing())

    def __str__(self) -> str:
        owner = f" in the `call` of {_checks.describe(self.owner)}" if self.owner else ""
        return _checks.describe(self.operation) + owner


class SkipsPadding:
    """Marks the models whose `call` carries masks by `graph.masking`, and not as Keras does."""


class AttachMask:
    """The operation behind `nested_model(x, mask=mask)`."""

    name = "mask"

    def __call__(self, x: tf.Tensor, mask: Mask) -> tf.Tensor:
        return _compat.set_mask(keras.ops.copy(x), mask)


class Graph:
    """Its `inputs` and `outputs` are flat, in the order of `keras.tree.flatten`."""

    def __init__(
        self,
        model: keras.Model,
        purpose: str,
        substitution: Substitution | None = None,
        opens: Callable[[_compat.Node], bool] = lambda _: True,
    ) -> None:
        """Without a `substitution` it is only looked at, so overrides of `call` are not followed.

        `opens` says which nested models to open up. Any other stays one call.
        """
        self._opens = opens
        self._stand_in = substitution or (lambda x: x)
        self._open = _compat.graph_of_call if substitution else _compat.graph_of
        self._traces = substitution is not None
        self.traced_layers: list[keras.Layer] = []  # subclasses, whose `call` has been made a graph
        if not isinstance(model, keras.Model):
            raise ValueError(f"{purpose} needs a Keras model. Received: {model!r}")
        if (graph := self._open(model)) is None:
            try:
                graph, self.traced_layers = tracing.trace_as_built(model).graph, [model]
            except tracing.UntraceableError as error:
                raise type(error)(
                    f"{purpose} needs a model's graph, but {error} Without one it still trains by "
                    "untruncated BPTT, and exports whole sequences."
                ) from error.__cause__
        self.calls: list[Call] = []
        self.input_structure = _compat.input_structure(graph)
        self.output_structure = _compat.output_structure(graph)
        self.input_names = unique_names(
            self.input_structure, [*map(_compat.input_name, graph.inputs)]
        )
        names = (_compat.graph_of(model) or graph).output_names  # which `compile` and `fit` go by
        names = names if len(names) == len(graph.outputs) else graph.output_names
        self.output_names = unique_names(self.output_structure, names)
        self.inputs = list(map(_signal, self.input_names, graph.inputs))
        self.outputs = self._inline(model, graph, self.inputs, "", None)
        masks = self._masks()
        for x in self.inputs:
            x.is_sequence = x in masks or _has_time(x)
        if not any(x.is_sequence for x in self.inputs):
            for x in self.inputs:  # a waveform of fixed length
                x.is_sequence = len(x.shape) == 2 and any(map(_adds_features, x.consumers))

    def copy(self) -> "Graph":
        """With signals and calls of its own, on the same operations."""
        every = [*self.inputs, *(y for call in self.calls for y in call.outputs)]
        twins, graph = {x: replace(x) for x in every}, copy(self)
        graph.inputs, graph.outputs = substitute((self.inputs, self.outputs), twins.__getitem__)
        graph.calls = []
        for call in self.calls:
            args, kwargs, ys = substitute((call.args, call.kwargs, call.outputs), twins.__getitem__)
            graph.calls.append(replace(call, args=args, kwargs=kwargs, outputs=ys))
        return graph

    def pack_outputs(self, flat: Sequence[T]) -> Nested[T]:
        if isinstance(self.output_structure, keras.KerasTensor):
            return flat[0]
        return keras.tree.pack_sequence_as(self.output_structure, flat)

    def flatten_inputs(self, x: Data) -> list[Data]:
        return match_names(x, self.input_names, "inputs")

    def _masks(self) -> set[Signal]:
        """The signals that serve as masks, or are made into one step by step."""
        found = {x for call in self.calls for x in signals(call.kwargs.get("mask"))}
        for call in reversed(self.calls):
            if isinstance(call.operation, AttachMask):
                found.add(call.inputs[1])
            for y in found.intersection(call.outputs):
                found.update(x for x in call.inputs if x.shape[1:] == y.shape[1:])
        return found

    def _traced(self, node: _compat.Node) -> keras.Model | None:
        """The graph of a user's block of layers, or of a function that sums up a sequence."""
        layer, given = node.operation, keras.tree.flatten(node.args[:1])
        if not (
            self._traces
            and isinstance(layer, keras.Layer)
            and tracing.is_undeclared_user_layer(layer)
        ):
            return None
        if not tracing.has_plain_arguments(node):
            return None
        if _compat.children(layer) or len(node.outputs[0].shape) < len(given[0].shape):
            with suppress(tracing.UntraceableError):
                graph = tracing.trace(layer, node.args[0]).graph
                self.traced_layers.append(layer)
                return graph
        return None

    def _inline(
        self, model: keras.Model, graph: keras.Model, inputs: Signals, prefix: str, training: Any
    ) -> Signals:
        start = len(self.calls)
        known = {id(x): signal for x, signal in zip(graph.inputs, inputs, strict=True)}
        for node in _compat.nodes(graph):
            args, kwargs = keras.tree.map_structure(lambda x: known.get(id(x), x), node[1:3])
            if not _compat.GRAPHS_KEEP_TRAINING_ARGUMENT and not kwargs.get("training"):
                kwargs.pop("training", None)
            if training is not None and isinstance(node.operation, keras.layers.Layer):
                kwargs["training"] = kwargs.get("training") or training
            name = prefix + node.operation.name
            if graph is not _compat.graph_of(model) and not isinstance(node.operation, keras.Layer):
                name = re.sub(r"_\d+$", "", name)  # Each trace would number it anew.
            if self._opens(node) and (nested := self._open(node.operation) or self._traced(node)):
                fed = signals(args[0] if args else kwargs["inputs"])
                for i, mask in enumerate(keras.tree.flatten(kwargs.get("mask"))):
                    if mask is not None:
                        (fed[i],) = self._add(AttachMask(), name, (fed[i], mask), {}, [fed[i]])
                mode = kwargs.get("training", training)
                outputs = self._inline(node.operation, nested, fed, f"{name}_", mode)
            else:
                operation = self._stand_in(node.operation)
                outputs = self._add(operation, name, args, kwargs, node.outputs)
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        for call in self.calls[start:] if graph is not _compat.graph_of(model) else []:
            call.owner = call.owner or model
        for call in self.calls[start:]:
            call.skips_padding |= isinstance(model, SkipsPadding)
        return [known[id(x)] for x in graph.outputs]

    def _add(self, op: object, name: str, args: Any, kwargs: Config, like: Signals) -> Signals:
        name = _checks.unique_name(name, [call.name for call in self.calls])
        call = Call(op, name, args, kwargs, [_signal(name, x) for x in like])
        for signal in call.inputs:
            signal.consumers.append(op)
        self.calls.append(call)
        return call.outputs


def can_inline(node: _compat.Node) -> bool:
    """Whether a nested model's graph holds all that a call of the model does."""
    model = node.operation
    if (graph := _compat.graph_of(model)) is None:
        return False
    fed = keras.tree.flatten(node.args[:1] or node.kwargs.get("inputs"))
    if isinstance(model, keras.Sequential):  # It declares its first sizes, but takes others.
        sizes = zip(graph.inputs[0].shape[:2], fed[0].shape, strict=False)
        if any(declared not in (None, given) for declared, given in sizes):
            return False
    kinds = [[(len(x.shape), x.dtype) for x in xs if x is not None] for xs in (fed, graph.inputs)]
    return kinds[0] == kinds[1] and not (
        _checks.overrides_call(model) or model.activity_regularizer
    )


def vocabulary_size(signal: Signal) -> int | None:
    """How many ids a signal may take, if it feeds an embedding."""
    readers = [x.layer if is_time_distributed(x) else x for x in signal.consumers]
    sizes = [x.input_dim for x in readers if isinstance(x, keras.layers.Embedding)]
    return min(sizes, default=None)


def padding_value(signal: Signal) -> float | None:
    """What marks a step of this signal as padding."""
    for layer in signal.consumers:
        if isinstance(layer, MaskNaN):
            return float("nan")
        if isinstance(layer, keras.layers.Masking):
            return layer.mask_value
        if getattr(layer, "mask_zero", False):
            return 0
    return None


def _has_time(x: Signal) -> bool:
    """Axis 1 is time, unless the input is a plain vector or a single id."""
    if len(x.shape) != 2 or x.shape[1] is None:
        return len(x.shape) >= 2
    return x.shape[1] > 1 and any(
        type(op).__name__ in ("Embedding", "OneHot") for op in x.consumers
    )


def _adds_features(operation: object) -> bool:
    kinds = ("ExpandDims", "GetItem", "Reshape")
    return isinstance(operation, Streamable) or type(operation).__name__ in kinds


def signals(structure: object) -> Signals:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, Signal)]


def substitute(structure: object, value: Callable[[Signal], object]) -> Any:
    """The structure with a value in the place of each signal."""
    return keras.tree.map_structure(lambda x: value(x) if isinstance(x, Signal) else x, structure)


def match_names(given: Any, names: list[str], what: str) -> list[Any]:
    """One item for each name, from a dictionary, a list, or a lone item."""
    if isinstance(given, dict):
        if set(given) != set(names):
            raise ValueError(f"Expected {what} named {names}. Received: {list(given)}")
        return [given[name] for name in names]
    listed = isinstance(given, list | tuple)
    if len(names) == 1:
        # A plain nested list is the data itself, while `[array]` lists one input.
        return [given[0] if listed and len(given) == 1 and hasattr(given[0], "shape") else given]
    if not listed or len(given) != len(names):
        received = f"a list of {len(given)}" if listed else f"one {type(given).__name__}"
        raise ValueError(f"Expected {len(names)} {what}, {names}. Received {received}.")
    return list(given)


def unique_names(structure: object, defaults: list[str]) -> list[str]:
    if isinstance(structure, dict) and len(structure) == len(defaults):
        defaults = [str(path[0]) for path, _ in keras.tree.flatten_with_path(structure)]
    names: list[str] = []
    for name in defaults:
        names.append(_checks.unique_name(name, names))
    return names


def _signal(name: str, like: keras.KerasTensor) -> Signal:
    return Signal(name, tuple(like.shape), like.dtype)
