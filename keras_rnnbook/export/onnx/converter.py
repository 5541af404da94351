"""From an endpoint to an ONNX model with the endpoint's names, through tf2onnx."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config
from keras_rnnbook.engines import use_policy
from keras_rnnbook.export import host, nans
from keras_rnnbook.export.endpoints import Endpoint, state_names
from keras_rnnbook.export.onnx import control_flow
from keras_rnnbook.export.onnx.native import PLACEHOLDER, NativeNodes
from keras_rnnbook.export.onnx.operators import HANDLERS
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.graph.masking import ignore_mask_warnings

if TYPE_CHECKING:
    from onnx import ModelProto

METADATA_KEY = "keras_rnnbook"
Converted = tuple[Any, list[tf.TensorSpec]]  # the ONNX model, and the specs of its outputs


def convert(endpoint: Endpoint, nodes: NativeNodes, opset: int) -> Converted:
    import onnx

    tf2onnx = host.onnx_converter()
    # TensorFlow takes few characters in a name, so the real ones are put in afterwards.
    inputs = {f"rnnbook_input_{i}": name for i, name in enumerate(endpoint.inputs)}
    outputs = {f"rnnbook_output_{i:04}": name for i, name in enumerate(endpoint.outputs)}
    specs = endpoint.specs(inputs)
    body = _compat.function(lambda *x: dict(zip(outputs, endpoint.function(*x), strict=True)))
    with _complaints() as complaints, use_policy(nodes), ignore_mask_warnings():
        own = {PLACEHOLDER: nodes.convert, **HANDLERS}
        handlers: Config = {kind: (handler, []) for kind, handler in own.items()}
        with nullcontext() if endpoint.pure else nans.kept_in_onnx():  # A learner skips a NaN.
            traced = body.get_concrete_function(*specs)
        if endpoint.pure:
            model = control_flow.converted(traced, opset, handlers)
        else:
            model, _ = tf2onnx.convert.from_function(body, specs, opset, None, handlers)
    graphs = list(control_flow.graphs(model.graph))
    used = [node for graph in graphs for node in graph.node]
    if foreign := {x.op_type for x in used if x.domain or not onnx.defs.has(x.op_type)}:
        # tf2onnx only logs this, and returns a model that no runtime can load.
        cause = next((x.exc_info[1] if x.exc_info else x.getMessage() for x in complaints), "")
        raise ExportError(
            f"ONNX has no operator for {sorted(foreign)} at opset {opset}. Replace the layer that "
            f"uses it, or export a SavedModel. {cause}"
        )
    names = inputs | outputs
    for graph in graphs:
        control_flow.rename(graph, lambda name: names.get(name, name))
    _describe(model, endpoint)
    # tf2onnx makes an input of a tensor that a layer holds, such as a Normalization's mean.
    held = {x.name: value for value, x in traced.graph.captures}
    read = {name for node in used for name in node.input}
    for value in [value for value in model.graph.input if value.name in held]:
        model.graph.input.remove(value)
        if value.name in read:
            constant = onnx.numpy_helper.from_array(held[value.name].numpy(), value.name)
            model.graph.initializer.append(constant)
    return model, [tf.TensorSpec(y.shape, y.dtype) for y in traced.structured_outputs.values()]


@contextmanager
def _complaints() -> Iterator[list[logging.LogRecord]]:
    """Collects tf2onnx's errors, which it only logs. Its doubts about our placeholders are idle."""

    def is_news(record: logging.LogRecord) -> bool:
        return PLACEHOLDER not in record.getMessage()

    logger, handler = logging.getLogger("tf2onnx"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    (shapes := logger.getChild("shape_inference")).addFilter(is_news)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        shapes.removeFilter(is_news)


def _describe(model: "ModelProto", endpoint: Endpoint) -> None:
    """Names the dynamic axes, and lists the state in the metadata."""
    sequences = [name for name, x in endpoint.inputs.items() if x.shape[1:2].as_list() == [None]]
    # Axes with one name must be equal, which only a stream promises.
    shared = len(sequences) == 1 or endpoint.state
    for value in model.graph.input:
        names = ["batch", "time" if shared else f"{value.name}_time"]
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.HasField("dim_value"):
                axis.dim_param = name
    state = []
    for name, given in zip(endpoint.state, state_names(endpoint.state), strict=True):
        spec, ends = endpoint.inputs[given], {"input": given, "output": f"next_{given}"}
        sizes = {"size": spec.shape[1]} | ({"rows": spec.shape[0]} if spec.shape[0] else {})
        state.append({"name": name, **ends, **sizes, "dtype": spec.dtype.name})
    entry = {"version": 1, "state": state, **endpoint.timing}
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(entry))
    used = [entry for entry in model.opset_import if not entry.domain]
    del model.opset_import[:]
    model.opset_import.extend(used)
