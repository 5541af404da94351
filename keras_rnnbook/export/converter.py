"""From an endpoint to an ONNX model with the endpoint's names, through tf2onnx."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook.export import quiet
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
    with quiet.complaints() as complaints, quiet.without_notices():
        handlers: Any = {
            PLACEHOLDER: (nodes.convert, []),
            "SelectV2": (_select, []),
            "Erfc": (_erfc, []),
        }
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
    traced = function.get_concrete_function(*specs)
    # tf2onnx makes an input of a tensor that a layer holds, such as a Normalization's mean.
    held = {x.name: value for value, x in traced.graph.captures}
    read = {name for graph in graphs for node in graph.node for name in node.input}
    for value in [value for value in model.graph.input if value.name in held]:
        model.graph.input.remove(value)
        if value.name in read:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(held[value.name].numpy(), value.name)
            )
    results = traced.structured_outputs
    return model, [tf.TensorSpec(y.shape, y.dtype) for y in results.values()]


def _select(graph: Any, node: Any, *_: Any) -> None:
    """Left alone, tf2onnx selects by multiplying, which lets NaN through a mask."""
    import onnx
    from tf2onnx.onnx_opset.controlflow import Select

    if graph.get_dtype(node.output[0]) == onnx.TensorProto.BOOL:
        Select.version_9(graph, node)  # ONNX Runtime's Where takes no booleans.
    else:
        node.type = "Where"


def _erfc(graph: Any, node: Any, name: str, _: Any) -> None:
    """`1 - erf`, which GELU needs."""
    from tf2onnx.utils import make_name, map_onnx_to_numpy_type

    dtype = map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
    one = graph.make_const(make_name(name), np.ones((), dtype))
    graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", node.input).output[0]])
    node.type = "Sub"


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
