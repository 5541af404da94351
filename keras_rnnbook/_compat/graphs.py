"""The graph of a Functional model."""

from typing import Any, NamedTuple

import keras
from keras.src.models.functional import Functional

from keras_rnnbook._types import Config, Nested

# Whether `layer(x, training=False)` in a graph outlasts the model's own mode. Older versions note
# every layer's default in that way, and override them all.
GRAPHS_FIX_MODES = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


class Node(NamedTuple):
    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: Config
    outputs: list[keras.KerasTensor]


def graph_of(layer: object) -> Functional:
    """The Functional model behind a model, or None."""
    return layer if isinstance(layer, Functional) else getattr(layer, "_functional", None)


def input_name(x: keras.KerasTensor) -> str:
    """The name of the input's layer. The tensor's own differs if unnamed, and is lost in saving."""
    return x._keras_history.operation.name


def input_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    return graph._inputs_struct


def output_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    outputs = graph._outputs_struct
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def nodes(graph: Functional) -> list[Node]:
    """The graph's calls, in the order in which Keras makes them."""
    return [
        Node(node.operation, tuple(node.arguments.args), dict(node.arguments.kwargs), node.outputs)
        for _, level in sorted(graph._nodes_by_depth.items(), reverse=True)
        for node in level
        if node.operation and not node.is_input
    ]
