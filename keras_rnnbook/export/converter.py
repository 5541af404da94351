"""From an endpoint to an ONNX model with the endpoint's names, through tf2onnx."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from keras_rnnbook.export.endpoints import Endpoint, state_names
from keras_rnnbook.export.native import PLACEHOLDER, NativeNodes
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.ops import modes

METADATA_KEY = "keras_rnnbook"


def convert(endpoint: Endpoint, nodes: NativeNodes, opset: int) -> tuple[Any, list[tf.TensorSpec]]:
    """The ONNX model, and the specs of its outputs."""
    import onnx
    import tf2onnx

    # TensorFlow takes few characters in a name, so the real ones are put in afterwards.
    inputs = {f"rnnbook_input_{i}": name for i, name in enumerate(endpoint.inputs)}
    outputs = {f"rnnbook_output_{i:04}": name for i, name in enumerate(endpoint.outputs)}
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, name)
        for name, spec in zip(inputs, endpoint.inputs.values(), strict=True)
    ]
    function = modes.function(lambda *x: dict(zip(outputs, endpoint.function(*x), strict=True)))
    with _complaints() as complaints:
        handlers: Any = {PLACEHOLDER: (nodes.convert, []), "SelectV2": (_select, [])}
        model, _ = tf2onnx.convert.from_function(
            function, specs, opset, custom_op_handlers=handlers
        )
    graphs = list(_graphs(model.graph))
    foreign = {
        node.op_type
        for graph in graphs
        for node in graph.node
        if node.domain or not onnx.defs.has(node.op_type)
    }
    if foreign:
        # tf2onnx only logs this, and returns a model that no runtime can load.
        raise ExportError(
            f"ONNX has no operator for {sorted(foreign)} at opset {opset}. Replace the layer that "
            f"uses it, or export a SavedModel. {' '.join(complaints[:1])}"
        )
    for graph in graphs:
        _rename(graph, inputs | outputs)
    _describe(model, endpoint)
    results = function.get_concrete_function(*specs).structured_outputs
    return model, [tf.TensorSpec(y.shape, y.dtype) for y in results.values()]


def _select(graph: Any, node: Any, *_: Any) -> None:
    """Left alone, tf2onnx selects by multiplying, which lets NaN through a mask."""
    import onnx
    from tf2onnx.onnx_opset.controlflow import Select

    if graph.get_dtype(node.output[0]) == onnx.TensorProto.BOOL:
        Select.version_9(graph, node)  # ONNX Runtime's Where takes no booleans.
    else:
        node.type = "Where"


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _rename(graph: Any, names: dict[str, str]) -> None:
    for value in [*graph.input, *graph.output, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for edges in (node.input, node.output):
            edges[:] = [names.get(edge, edge) for edge in edges]


def _describe(model: Any, endpoint: Endpoint) -> None:
    """Names the dynamic axes, and lists the state in the metadata."""
    sequences = [name for name, x in endpoint.inputs.items() if x.shape[1:2].as_list() == [None]]
    # Axes with one name must be equal, which only a stream promises.
    shared = len(sequences) == 1 or endpoint.state
    for value in model.graph.input:
        names = ["batch", "time" if shared else f"{value.name}_time"]
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.HasField("dim_value"):
                axis.dim_param = name
    pieces = zip(
        endpoint.state,
        state_names(endpoint.state),
        state_names(endpoint.state, "next_"),
        strict=True,
    )
    state = [
        {
            "name": name,
            "input": given,
            "output": returned,
            "size": endpoint.inputs[given].shape[1],
            "dtype": endpoint.inputs[given].dtype.name,
        }
        for name, given, returned in pieces
    ]
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"version": 1, "state": state}))
    used = [entry for entry in model.opset_import if not entry.domain]
    del model.opset_import[:]
    model.opset_import.extend(used)


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """Collects tf2onnx's errors, and keeps its chatter out of the user's log."""
    logger, errors = logging.getLogger("tf2onnx"), []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.append(str(record.exc_info[1] if record.exc_info else record.getMessage()))

    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector(logging.ERROR)], False
    try:
        yield errors
    finally:
        logger.handlers, logger.propagate = before
