"""The conversion of a TensorFlow function to an ONNX model, in two stages: trace and convert."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config
from keras_rnnbook.export import host
from keras_rnnbook.export.onnx import control_flow
from keras_rnnbook.export.onnx.native import PLACEHOLDER, NativeNodes
from keras_rnnbook.export.onnx.operators import HANDLERS
from keras_rnnbook.export.report import ExportError

if TYPE_CHECKING:
    from onnx import ModelProto


class TracedFunction(NamedTuple):
    """A TensorFlow graph with the names that its inputs and outputs are to have in ONNX.

    Attributes:
        function: The trace. It takes and returns flat lists of tensors.
        inputs: The dtype and shape of each input by name, in order.
        outputs: The dtype and shape of each output by name, in order.
    """

    function: tf.types.experimental.ConcreteFunction
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]


def trace(
    function: Callable[..., Sequence[tf.Tensor]],
    inputs: Mapping[str, tf.TensorSpec],
    output_names: Sequence[str],
) -> TracedFunction:
    """Trace a function from flat tensors to flat tensors, in the scopes that the caller has open.

    The function may read variables and captured tensors. `convert` makes constants of both.
    """
    # TensorFlow allows few characters in a name, so the real names are put in after conversion.
    specs = [
        tf.TensorSpec.from_spec(spec, f"rnnbook_input_{i}")
        for i, spec in enumerate(inputs.values())
    ]
    keys = [f"rnnbook_output_{i:04}" for i in range(len(output_names))]
    body = _compat.function(lambda *x: dict(zip(keys, function(*x), strict=True)))
    traced = body.get_concrete_function(*specs)
    output_specs = [tf.TensorSpec(y.shape, y.dtype) for y in traced.outputs]
    return TracedFunction(traced, dict(inputs), dict(zip(output_names, output_specs, strict=True)))


def convert(function: TracedFunction, opset: int, native: NativeNodes) -> "ModelProto":
    """Return the ONNX model of a traced function.

    Args:
        function: The result of `trace`.
        opset: The version of ONNX's standard operator set.
        native: The unroll policy under which the function was traced.

    Raises:
        ExportError: If ONNX has no operator for one of the function's operations.
    """
    import onnx

    tf2onnx, traced = host.onnx_converter(), function.function
    inputs = {f"rnnbook_input_{i}": name for i, name in enumerate(function.inputs)}
    outputs = {f"rnnbook_output_{i:04}": name for i, name in enumerate(function.outputs)}
    with _complaints() as complaints:
        own = {PLACEHOLDER: native.convert, **HANDLERS}
        handlers: Config = {kind: (handler, []) for kind, handler in own.items()}
        if any(name.startswith("state_learner_") for name in function.inputs):
            model = control_flow.converted(traced, opset, handlers)
        else:
            specs = traced.structured_input_signature[0]
            body = _compat.function(lambda *x: x)
            body.get_concrete_function = lambda *_: traced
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
    # tf2onnx makes an input of a tensor that a layer holds, such as a Normalization's mean.
    held = {x.name: value for value, x in traced.graph.captures}
    read = {name for node in used for name in node.input}
    for value in [value for value in model.graph.input if value.name in held]:
        model.graph.input.remove(value)
        if value.name in read:
            constant = onnx.numpy_helper.from_array(held[value.name].numpy(), value.name)
            model.graph.initializer.append(constant)
    standard = [entry for entry in model.opset_import if not entry.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    return model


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
