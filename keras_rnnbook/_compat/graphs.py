"""Reads the graph of a Functional model."""

from operator import attrgetter
from typing import Any, NamedTuple

import keras
from keras.src.models.functional import Functional

from keras_rnnbook import _checks
from keras_rnnbook._compat.layers import call_parameters
from keras_rnnbook._compat.views import view_of
from keras_rnnbook._types import Config, Nested

_KERAS_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
# Whether `layer(x, training=False)` in a graph holds when the model is called in training. Older
# versions record every layer's default in that way, and so override them all.
GRAPHS_KEEP_TRAINING_ARGUMENT = _KERAS_VERSION >= (3, 16)


class _InheritedTraining(int):
    """A true value that can be told apart from a `training=True` which a user has written."""


# A graph that is traced with this as `training` follows the `training` of whoever calls it.
INHERITED_TRAINING = _InheritedTraining(1)


class Node(NamedTuple):
    """One call in a graph."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: Config
    outputs: list[keras.KerasTensor]


def graph_of(layer: object) -> Functional:
    """Return the Functional model behind a model, or None if it has none."""
    return layer if isinstance(layer, Functional) else getattr(layer, "_functional", None)


def is_graph(layer: object) -> bool:
    """Return whether it is a Functional or a Sequential model."""
    return isinstance(layer, Functional | keras.Sequential)


def build_if_known(model: keras.Model) -> None:
    """Build a Sequential model that is fresh from its config, if it knows its input."""
    if isinstance(model, keras.Sequential) and not model.built:
        model._maybe_rebuild()


def graph_of_call(model: keras.Model) -> Functional:
    """Return the graph of what the model's `call` does, which a user may have overridden.

    An override that cannot run on symbolic tensors is ignored, so verify the result on numbers.
    """
    graph = graph_of(model)
    if graph is None or not _checks.is_user_defined(model.call):
        return graph
    inputs = graph._inputs_struct
    try:
        if "training" in call_parameters(model):
            model.call(inputs, training=True)  # That branch must run on symbolic tensors too.
        return Functional(inputs, model.call(inputs), name=model.name)
    except Exception:  # A user's code may raise anything on a symbolic tensor.
        return graph


def any_length_view(model: keras.Model) -> keras.Model:
    """Return a view of the model that does not check its inputs against their declared shapes."""
    if not isinstance(model, Functional):
        return model
    return view_of(model, _manual_input_spec=None)


def input_name(x: keras.KerasTensor) -> str:
    """Return the name of an input's layer, which, unlike the tensor's name, survives saving."""
    return x._keras_history.operation.name


def input_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    """Return the graph's inputs, nested as they were given."""
    return graph._inputs_struct


def output_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    """Return the graph's outputs, nested as its `call` returns them."""
    outputs = graph._outputs_struct
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        return outputs[0]
    return outputs


def flat_inputs(graph: Functional, inputs: Any) -> list[Any]:
    """Return the inputs as tensors with the order, dtypes and ranks that the graph declares."""
    return graph._standardize_inputs(inputs)


def nodes(graph: Functional) -> list[Node]:
    """Return the graph's calls, in the order in which Keras makes them."""
    # A shallow copy shares the original's nodes, and maps their operations to its copies.
    get_operation = vars(graph).get("_get_operation_for_node", attrgetter("operation"))
    calls = []
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if not node.operation or node.is_input:
                continue
            arguments = node.arguments
            args = tuple(None if x is INHERITED_TRAINING else x for x in arguments.args)
            kwargs = {key: x for key, x in arguments.kwargs.items() if x is not INHERITED_TRAINING}
            calls.append(Node(get_operation(node), args, kwargs, node.outputs))
    return calls
