"""The one conversion of a TensorFlow function to an ONNX model.

1. `trace` makes a TensorFlow graph of the function.
2. TensorFlow makes constants of its weights, inlines its calls and folds its constants.
3. `tf2onnx_adapter.py` has tf2onnx translate the operations, apart from the control flow.
   `operators.py` and `native.py` translate some of them in tf2onnx's place.
4. `control_flow.py` joins the translated graphs with ONNX's `If` and `Loop`.
5. `passes.py` tidies the result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.export.onnx.native import PLACEHOLDER, NativeNodes
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.export.substitutes import missing_operations_replaced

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
    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs.values()]
    with missing_operations_replaced():
        traced = _compat.function(lambda *x: list(function(*x))).get_concrete_function(*specs)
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
    # These take long to import, so only a conversion does.
    import onnx
    import onnx_ir as ir

    from keras_rnnbook.export.onnx import control_flow, operators, passes, tf2onnx_adapter

    traced = function.function
    graph_def = _compat.freeze_graph(traced)
    _refuse_operations(_readers_of_resources(graph_def), opset)
    translation = tf2onnx_adapter.translate(
        graph_def,
        inputs=[x.name for x in traced.inputs[: len(function.inputs)]],
        outputs=[y.name for y in traced.outputs],
        opset=opset,
        handlers={PLACEHOLDER: native.convert, **operators.HANDLERS},
        left_alone=control_flow.OPERATIONS,
    )
    # The oldest version of the file format that has this opset loads in the most runtimes.
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    graph = control_flow.assemble(translation, opset)
    model = ir.Model(graph, ir_version=ir_version, producer_name="keras_rnnbook")
    passes.optimize(model)

    # tf2onnx only logs an operation that it cannot translate, and leaves it in the graph.
    unknown = {x.op_type for x in graph.all_nodes() if x.domain or not onnx.defs.has(x.op_type)}
    _refuse_operations(unknown, opset, translation.first_error)
    passes.name_interface(model, list(function.inputs), list(function.outputs))
    return ir.to_proto(model)


def _readers_of_resources(graph_def: tf.compat.v1.GraphDef) -> set[str]:
    """Return the types of the operations that read a resource, such as a lookup table."""
    resources = {
        node.name
        for node in graph_def.node
        if node.op == "Placeholder" and node.attr["dtype"].type == tf.resource.as_datatype_enum
    }
    return {node.op for node in graph_def.node if resources.intersection(node.input)}


def _refuse_operations(op_types: set[str], opset: int, cause: str = "") -> None:
    if op_types:
        raise ExportError(
            f"ONNX has no operator for {sorted(op_types)} at opset {opset}. Replace the layer that "
            f"uses it, or export a SavedModel. {cause}".rstrip()
        )
