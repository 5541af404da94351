"""A Keras model as a flat list of calls, with nested models opened up."""

from dataclasses import dataclass, field
from typing import Any

import keras

from keras_rnnbook import _checks, _keras


@dataclass(eq=False)
class Signal:
    """A tensor of the graph. A model that is nested twice has separate signals each time."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    readers: list["Call"] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Call:
    operation: Any
    name: str  # unique within the graph
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Signal]

    @property
    def inputs(self) -> list[Signal]:
        return signals((self.args, self.kwargs))

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def __str__(self) -> str:
        return _checks.describe(self.operation)


class AttachMask:
    """The operation behind `nested_model(x, mask=mask)`."""

    name = "mask"

    def __call__(self, x: Any, mask: Any) -> Any:
        return _keras.set_mask(keras.ops.copy(x), mask)


class Graph:
    """
    Attributes:
        inputs, outputs: Flat, in the order of `keras.tree.flatten`.
    """

    def __init__(self, model: keras.Model, purpose: str, stand_ins: Any = None) -> None:
        """`stand_ins` maps the ids of some layers to others that take their place."""
        self._stand_ins = stand_ins or {}
        graph = _keras.graph_of(model)
        if graph is None and isinstance(model, keras.Model) and not model.built:
            raise ValueError(
                f"{purpose} needs a built model. Start '{model.name}' with `keras.Input(...)`, or "
                "call it once. A subclassed model has no graph even then."
            )
        if graph is None:
            raise ValueError(
                f"{purpose} needs the graph of a Sequential or Functional model. Received "
                f"{model!r}. Build it as `rb.Model(inputs, outputs)`; a subclassed model trains "
                "by BPTT and exports whole sequences."
            )
        self.calls: list[Call] = []
        self.input_structure = _keras.input_structure(graph)
        self.output_structure = _keras.output_structure(graph)
        self.input_names = names_of(self.input_structure, [*map(_keras.input_name, graph.inputs)])
        self.output_names = names_of(self.output_structure, graph.output_names)
        self.inputs = list(map(_signal, self.input_names, graph.inputs))
        self.outputs = self._inline(graph, self.inputs, "", None)

    def pack_outputs(self, flat: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.output_structure, flat)

    def flatten_inputs(self, x: Any) -> list[Any]:
        return arrange(x, self.input_names, "inputs")

    def _inline(self, graph: Any, inputs: list[Signal], prefix: str, training: Any) -> list[Signal]:
        known = {id(x): signal for x, signal in zip(graph.inputs, inputs, strict=True)}

        def resolve(x: Any) -> Any:
            return known[id(x)] if isinstance(x, keras.KerasTensor) else x

        for node in _keras.nodes(graph):
            args, kwargs = keras.tree.map_structure(resolve, (tuple(node.args), dict(node.kwargs)))
            if not _keras.GRAPHS_FIX_MODES:
                kwargs.pop("training", None)
            if training is not None and isinstance(node.operation, keras.layers.Layer):
                kwargs["training"] = kwargs.get("training") or training
            name = prefix + node.operation.name
            if nested := _keras.graph_of(node.operation):
                fed = signals(args[0] if args else kwargs["inputs"])
                for i, mask in enumerate(keras.tree.flatten(kwargs.get("mask"))):
                    if mask is not None:
                        (fed[i],) = self._add(AttachMask(), name, (fed[i], mask), {}, [fed[i]])
                outputs = self._inline(nested, fed, f"{name}_", kwargs.get("training", training))
            else:
                operation = self._stand_ins.get(id(node.operation), node.operation)
                outputs = self._add(operation, name, args, kwargs, node.outputs)
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(x)] for x in graph.outputs]

    def _add(self, operation: Any, name: str, args: Any, kwargs: Any, like: Any) -> list[Signal]:
        name = unique(name, [call.name for call in self.calls])
        call = Call(operation, name, args, kwargs, [_signal(name, x) for x in like])
        for signal in call.inputs:
            signal.readers.append(call)
        self.calls.append(call)
        return call.outputs


def has_time(x: Signal) -> bool:
    """Axis 1 is time, unless the input is a plain vector or a single id."""
    if len(x.shape) != 2 or x.shape[1] is None:
        return len(x.shape) >= 2
    return x.shape[1] > 1 and any(
        type(call.operation).__name__ in ("Embedding", "OneHot") for call in x.readers
    )


def signals(structure: Any) -> list[Signal]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, Signal)]


def unique(name: str, taken: Any) -> str:
    candidates = (f"{name}_{i}" if i else name for i in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def arrange(given: Any, names: list[str], what: str) -> list[Any]:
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


def names_of(structure: Any, defaults: list[str]) -> list[str]:
    if isinstance(structure, dict) and len(structure) == len(defaults):
        defaults = [str(path[0]) for path, _ in keras.tree.flatten_with_path(structure)]
    names: list[str] = []
    for name in defaults:
        names.append(unique(name, names))
    return names


def _signal(name: str, like: Any) -> Signal:
    return Signal(name, tuple(like.shape), like.dtype)
