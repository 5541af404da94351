"""The ONNX back end: one step function as an ONNX model, and as a file."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Config
from keras_rnnbook.engines import use_policy
from keras_rnnbook.export import host, nans, signatures
from keras_rnnbook.export.onnx import converter
from keras_rnnbook.export.onnx.native import NativeNodes
from keras_rnnbook.export.report import failing_as
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.verification.chunks import RunStep

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

OPSETS = range(13, 19)  # tf2onnx goes no higher.
DEFAULT_OPSET = 17
METADATA_KEY = "keras_rnnbook"
_METADATA_VERSION = 1
_LOG_ONLY_FATAL_ERRORS = 4  # ONNX Runtime's severity level
_ADVICE = "Export a SavedModel, or leave out layers that only training needs, such as a loss's."


class OnnxModel(NamedTuple):
    """A step function converted to ONNX, in memory.

    Attributes:
        proto: The model, with its metadata.
        inputs: The dtype and shape of each input by name, in order.
        outputs: The same for each output.
        cell_outcomes: What each recurrent cell became, such as "GRU node".
    """

    proto: "ModelProto"
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]
    cell_outcomes: dict[keras.Layer, str]


def convert_step(
    step: StepFunction, opset: int = DEFAULT_OPSET, native_nodes: bool = True
) -> OnnxModel:
    """Return a step function as an ONNX model, with the current weights as its constants.

    Args:
        step: The step function.
        opset: The version of ONNX's standard operator set.
        native_nodes: False uses no RNN, LSTM or GRU node. Each cell then becomes plain matrix
            products, in a Loop unless a chunk is one time step.

    Raises:
        ExportError: If the step function cannot be traced, or ONNX lacks one of its operations.
    """
    policy = NativeNodes(native_nodes)
    function = signatures.flat_function(step, step.variables)
    inputs = signatures.input_specs(step)
    nan_scope = nans.propagated_in_onnx() if step.propagates_nan else nullcontext()
    with failing_as("Converting the model failed", _ADVICE):
        with use_policy(policy), _compat.ignore_mask_warnings(), nan_scope:
            traced = converter.trace(function, inputs, signatures.output_names(step))
        proto = converter.convert(traced, opset, policy)
        _name_free_axes(proto, step)
        proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(_metadata(step)))
    return OnnxModel(proto, inputs, traced.outputs, policy.outcomes)


def save_onnx(step: StepFunction, model: OnnxModel, path: Path) -> RunStep:
    """Write the ONNX model of a step function to a file, check that, and return what runs it.

    Raises:
        ExportError: If the model is not valid.
    """
    import onnx

    with failing_as("The converted model is not valid ONNX"):
        path.write_bytes(model.proto.SerializeToString())
        onnx.checker.check_model(path)
        session = open_session(path)

    def run_file(inputs: Arrays) -> Arrays:
        return session.run(list(model.outputs), dict(zip(model.inputs, inputs, strict=True)))

    return signatures.as_run_step(step, run_file)


def open_session(model: Path | bytes) -> "InferenceSession":
    """Load an ONNX file, or its content, into ONNX Runtime on the CPU."""
    onnxruntime = host.import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _name_free_axes(proto: "ModelProto", step: StepFunction) -> None:
    """Name the batch axis and the time axis of each input, where their sizes are free."""
    shapes = [spec.shape for spec in signatures.input_specs(step).values()]
    sequence_count = sum(shape.rank > 1 and shape[1] is None for shape in shapes)
    # Axes with one name must have one size, which only a stream promises.
    share_time_axis = sequence_count == 1 or bool(step.state)
    for value in proto.graph.input:
        names = ["batch", "time" if share_time_axis else f"{value.name}_time"]
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.HasField("dim_value"):
                axis.dim_param = name


def _metadata(step: StepFunction) -> Config:
    """Return what a client needs to know: the state tensors, and a stream's hop and latency."""
    input_names = signatures.state_input_names(step.state)
    output_names = signatures.state_output_names(step.state)
    state = []
    for name, input_name, output_name in zip(step.state, input_names, output_names, strict=True):
        spec = step.state[name]
        size = spec.shape[1:].num_elements()
        entry = {"name": name, "input": input_name, "output": output_name, "size": size}
        if rows := spec.shape[:1].num_elements():
            entry["rows"] = rows
        entry["dtype"] = spec.dtype.name
        state.append(entry)
    metadata = {"version": _METADATA_VERSION, "state": state}
    is_stream = any(step_input.timing is not None for step_input in step.inputs.values())
    if is_stream:
        metadata |= {"hop": step.hop, "latency": step.latency}
    if step.tail is not None:
        metadata["tail"] = step.tail
    return metadata
