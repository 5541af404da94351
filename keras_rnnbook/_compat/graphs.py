"""The graph of a Functional model."""

from operator import attrgetter
from typing import Any, NamedTuple

import keras
from keras.src.models.functional import Functional

from keras_rnnbook import _checks
from keras_rnnbook._compat.layers import call_parameters, view_of
from keras_rnnbook._types import Config, Nested

# Whether `layer(x, training=False)` in a graph outlasts the model's own mode. Older versions note
# every layer's default in that way, and override them all.
GRAPHS_KEEP_TRAINING_ARGUMENT = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


class _Inherited(int):
    """True, but told apart from a `training=True` that a user has written."""


INHERITED_TRAINING = _Inherited(1)  # A graph that is traced in this mode follows its caller's.


class Node(NamedTuple):
    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: Config
    outputs: list[keras.KerasTensor]


def graph_of(layer: object) -> Functional:
    """The Functional model behind a model, or None."""
    return layer if isinstance(layer, Functional) else getattr(layer, "_functional", None)


def is_graph(layer: object) -> bool:
    return isinstance(layer, Functional | keras.Sequential)


def build_if_known(model: keras.Model) -> None:
    """A Sequential model fresh from its config may know its input, and still be unbuilt."""
    if isinstance(model, keras.Sequential) and not model.built:
        model._maybe_rebuild()


def graph_of_call(model: keras.Model) -> Functional:
    """The graph of what the model's `call` does: its plain graph, unless a user overrides that.

    An override that cannot run on symbolic tensors is passed over, so check the result on numbers.
    """
    graph = graph_of(model)
    if graph is None or not _checks.is_user_defined(model.call):
        return graph
    inputs = graph._inputs_struct
    try:
        if "training" in call_parameters(model):
            model.call(inputs, training=True)  # That branch must run on them too.
        return Functional(inputs, model.call(inputs), name=model.name)
    except Exception:
        return graph


def any_length_view(model: keras.Model) -> keras.Model:
    """The model, or a view of it that does not hold inputs to their declared shapes."""
    if not isinstance(model, Functional):
        return model
    return view_of(model, _manual_input_spec=None)


def input_name(x: keras.KerasTensor) -> str:
    """The name of the input's layer. The tensor's own differs if unnamed, and is lost in saving."""
    return x._keras_history.operation.name


def input_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    return graph._inputs_struct


def output_structure(graph: Functional) -> Nested[keras.KerasTensor]:
    outputs = graph._outputs_struct
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def flat_inputs(graph: Functional, inputs: Any) -> list[Any]:
    """As tensors, with the order, the dtypes and the ranks that the graph declares."""
    return graph._standardize_inputs(inputs)


def nodes(graph: Functional) -> list[Node]:
    """The graph's calls, in the order in which Keras makes them."""

    operation_of = vars(graph).get("_get_operation_for_node", attrgetter("operation"))  # of a copy

    def call_of(node: Any) -> Node:
        args = tuple(None if x is INHERITED_TRAINING else x for x in node.arguments.args)
        kwargs = {key: x for key, x in node.arguments.kwargs.items() if x is not INHERITED_TRAINING}
        return Node(operation_of(node), args, kwargs, node.outputs)

    return [
        call_of(node)
        for _, level in sorted(graph._nodes_by_depth.items(), reverse=True)
        for node in level
        if node.operation and not node.is_input
    ]
