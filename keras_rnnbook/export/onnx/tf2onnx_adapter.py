"""All use of tf2onnx, which translates TensorFlow's operations one by one.

tf2onnx gets nested loops and conditions wrong, and is slow on them. So it is told to leave
those and the tensor lists alone, and `control_flow.py` joins the graphs that it returns.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from keras_rnnbook.export import host

tf2onnx = host.onnx_converter()

# The domain of the nodes that are left as TensorFlow's operations.
TENSORFLOW_DOMAIN = "tensorflow"
_FUNCTION_ATTRIBUTES = ("body", "cond", "then_branch", "else_branch")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
# tf2onnx keeps the functions of the graph that it is converting in a global table.
_TRANSLATING = threading.Lock()

# tf2onnx has no type annotations.
_Graph: TypeAlias = Any
_Node: TypeAlias = Any


class NodeEditor:
    """Puts ONNX nodes in the place of one TensorFlow operation. Values go by their names.

    Attributes:
        name: The operation's name.
        inputs: The names of its inputs.
        dtypes: The dtype of each input.
    """

    def __init__(self, graph: _Graph, node: _Node) -> None:
        self._graph = graph
        self._node = node
        self.name: str = node.name
        self.inputs: list[str] = list(node.input)

    @property
    def dtypes(self) -> list[np.dtype]:
        to_numpy = tf2onnx.utils.map_onnx_to_numpy_type
        return [np.dtype(to_numpy(self._graph.get_dtype(x))) for x in self.inputs]

    @property
    def op_type(self) -> str:
        """The operation's type."""
        return self._node.type

    @property
    def output(self) -> str:
        """The name of the operation's first output."""
        return self._node.output[0]

    def attribute(self, name: str, default: object = None) -> Any:
        """Return the value of one of the operation's attributes."""
        return self._node.get_attr_value(name, default)

    def rank(self, value: str) -> int:
        """Return the number of axes of a value."""
        return self._graph.get_rank(value)

    def constant_value(self, value: str) -> object:
        """Return a constant as a number or a nested list, or None if the value is no constant."""
        producer = self._graph.get_node_by_output(value)
        return producer.get_tensor_value() if producer.is_const() else None

    def consumers(self) -> list["NodeEditor"]:
        """Return an editor for each operation that reads the first output."""
        nodes = self._graph.find_output_consumers(self.output)
        return [NodeEditor(self._graph, node) for node in nodes]

    def add(self, op_type: str, *inputs: str, name: str = "", **attributes: object) -> str:
        """Add an ONNX node, and return its output. A runtime's errors cite the name."""
        unique_name = tf2onnx.utils.make_name(name) if name else None
        return self._graph.make_node(op_type, list(inputs), attributes, name=unique_name).output[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """Add a constant, which by default has the dtype of the operation's first input."""
        array = np.array(value, self.dtypes[0] if dtype is None else dtype)
        return self._graph.make_const(tf2onnx.utils.make_name(self.name), array).output[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        """Add a cast, and return its output."""
        return self.add("Cast", value, to=tf2onnx.utils.map_numpy_to_onnx_dtype(np.dtype(dtype)))

    def replace(self, op_type: str, *inputs: str, **attributes: object) -> None:
        """Turn the operation into an ONNX node that has the same outputs."""
        self._graph.replace_inputs(self._node, list(inputs))
        self._node.type = op_type
        self._node.attr.clear()
        for name, value in attributes.items():
            self._node.set_attr(name, value)


Handler: TypeAlias = Callable[[NodeEditor], None]


class Translation(NamedTuple):
    """The graphs that tf2onnx has made. Their nodes are in topological order.

    Attributes:
        main: The graph of the traced function.
        functions: The graph of each loop's body and condition and of each branch, by its name.
        first_error: The cause of the first operation that tf2onnx could not translate, or "".
    """

    main: onnx.GraphProto
    functions: dict[str, onnx.GraphProto]
    first_error: str


def translate(
    graph_def: tf.compat.v1.GraphDef,
    inputs: Sequence[str],
    outputs: Sequence[str],
    opset: int,
    handlers: Mapping[str, Handler],
    left_alone: Sequence[str],
) -> Translation:
    """Translate a graph without variables. An operation that fails keeps TensorFlow's type.

    Args:
        graph_def: The graph.
        inputs: The names of its input tensors.
        outputs: The names of its output tensors.
        opset: The version of ONNX's standard operator set.
        handlers: Our own translation for some types of operation.
        left_alone: The types of operation to keep, in `TENSORFLOW_DOMAIN`.
    """
    custom: dict[str, Callable[..., None]] = {
        op_type: partial(_run_handler, handler) for op_type, handler in handlers.items()
    }
    custom |= dict.fromkeys(left_alone, _leave_alone)
    # tf2onnx's own handler would copy each constant that an identity reads.
    custom["Identity"] = partial(_run_handler, lambda node: None)
    with _TRANSLATING, _collect_errors() as errors, tf.device("/cpu:0"):
        with tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(graph_def, name="")
            main = tf2onnx.tfonnx.process_tf_graph(
                tf_graph,
                continue_on_error=True,
                opset=opset,
                custom_op_handlers={op_type: (run, []) for op_type, run in custom.items()},
                custom_rewriter=[_merge_static_reshapes, _note_element_shapes],
                input_names=list(inputs),
                output_names=list(outputs),
            )
        functions = {name: _to_proto(graph) for name, graph in _called_functions(main)}
        tf2onnx.tf_loader.clear_functions()
    return Translation(_to_proto(main), functions, _first_cause(errors))


def _run_handler(handler: Handler, graph: _Graph, node: _Node, *_: object) -> None:
    handler(NodeEditor(graph, node))


def _leave_alone(graph: _Graph, node: _Node, *_: object) -> None:
    node.domain = TENSORFLOW_DOMAIN


def _merge_static_reshapes(graph: _Graph, nodes: list[_Node]) -> list[_Node]:
    """Turn each chain of reshapes to known shapes into one, or none, as each costs a dispatch."""
    static = {node.output[0]: node for node in nodes if _is_static_reshape(graph, node)}
    for node in static.values():
        source = node.input[0]
        producer = graph.get_node_by_output(source)
        while source in static or producer.type == "Identity":
            source = producer.input[0]
            producer = graph.get_node_by_output(source)
        shape = graph.get_shape(node.output[0])
        editor = NodeEditor(graph, node)
        if graph.get_shape(source) == shape:
            editor.replace("Identity", source)
        else:
            editor.replace("Reshape", source, editor.constant(shape, np.int64))
    return graph.get_nodes()


def _is_static_reshape(graph: _Graph, node: _Node) -> bool:
    if node.type not in _RESHAPES:
        return False
    shape = graph.get_shape(node.output[0])
    # An unknown size is -1, and ONNX's Reshape reads 0 as the size of its input.
    return shape is not None and all(size > 0 for size in shape)


def _note_element_shapes(graph: _Graph, nodes: list[_Node]) -> list[_Node]:
    """Note the shape of what is written to a tensor list, before any handler can spoil it."""
    for node in nodes:
        if node.type == "TensorListSetItem":
            element = _value_info(graph, node.input[2])
            node.set_attr("element_type", element.type)
    return nodes


def _called_functions(graph: _Graph) -> Iterator[tuple[str, _Graph]]:
    """Yield the name and the graph of each function that a graph calls, at any depth."""
    for node in graph.get_nodes():
        for attribute in _FUNCTION_ATTRIBUTES:
            if node.domain == TENSORFLOW_DOMAIN and attribute in node.attr:
                name = node.get_attr_str(attribute)
                function = tf2onnx.tf_loader.find_function(name)
                yield name, function
                yield from _called_functions(function)


def _to_proto(graph: _Graph) -> onnx.GraphProto:
    """Return a graph in which only inputs, outputs and TensorFlow's operations have types."""
    proto = onnx.GraphProto()
    proto.input.extend(_value_info(graph, name) for name in graph.input_names)
    proto.output.extend(_value_info(graph, name) for name in graph.outputs)
    for node in graph.get_nodes():
        if node.is_graph_input():
            continue
        if node.type == "Const":
            initializer = proto.initializer.add()
            initializer.CopyFrom(node.get_attr("value").t)
            initializer.name = node.output[0]
            continue
        proto.node.append(node.op)
        # The shapes around the nodes that tf2onnx adds may be wrong, so those are left out.
        if node.domain == TENSORFLOW_DOMAIN:
            proto.value_info.extend(_value_info(graph, name) for name in node.output)
    return proto


def _value_info(graph: _Graph, name: str) -> onnx.ValueInfoProto:
    dtype = graph.get_dtype(name)
    if not dtype:  # A tensor list has no dtype in ONNX.
        return onnx.helper.make_empty_tensor_value_info(name)
    shape = graph.get_shape(name)
    if shape is not None:
        shape = [None if size < 0 else size for size in shape]
    return onnx.helper.make_tensor_value_info(name, dtype, shape)


@contextmanager
def _collect_errors() -> Iterator[list[logging.LogRecord]]:
    """Collect tf2onnx's errors, which it only logs.

    Its log is kept from the user, since later stages make up for much of what it reports.
    """
    logger = logging.getLogger("tf2onnx")
    handler = BufferingHandler(sys.maxsize)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    did_propagate, logger.propagate = logger.propagate, False
    records = handler.buffer
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.propagate = did_propagate


def _first_cause(errors: list[logging.LogRecord]) -> str:
    if not errors:
        return ""
    first = errors[0]
    return str(first.exc_info[1]) if first.exc_info else first.getMessage()
