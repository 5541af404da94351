"""The LiteRT back end: one step function as a `.tflite` file, for phones and small devices."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays
from keras_rnnbook.cells.keras_adapter import unwrap_cell
from keras_rnnbook.engines import (
    StaticUnrollPolicy,
    UnrollInputs,
    UnrollResult,
    unrolls,
    use_policy,
)
from keras_rnnbook.export import nans, signatures
from keras_rnnbook.export.report import ExportError, failing_as
from keras_rnnbook.export.substitutes import missing_operations_replaced
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.verification.chunks import RunStep

# Each time step of a recurrent layer is written out, so this bounds the size of the file.
_MAX_UNROLLED_STEPS = 512
# A whole sequence gets a loop much sooner, as writing a step out costs about 3 kB and 30 ms.
_MAX_STEPS_WITHOUT_LOOP = 64
_ADVICE = (
    "Replace any layer that LiteRT has no built-in operator for, or export ONNX or a SavedModel."
)


class LiteRTFile(NamedTuple):
    """A LiteRT file that has been written and loaded.

    Attributes:
        run: Runs it in the LiteRT interpreter.
        inputs: The dtype and shape of each input, by its key in the signature.
        outputs: The same for each output.
        looped_cells: The recurrent cells that run in a loop. The others' steps are written out.
    """

    run: RunStep
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]
    looped_cells: set[keras.Layer]


class _LiteRTPolicy(StaticUnrollPolicy):
    """Writes out the time steps, because many delegates and microcontrollers take no loop.

    Args:
        may_loop: Whether a layer with many time steps gets a loop all the same.

    Attributes:
        looped_cells: The cells that have got one.
    """

    def __init__(self, may_loop: bool) -> None:
        super().__init__(portable=True)
        self._may_loop = may_loop
        self.looped_cells: set[keras.Layer] = set()

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        unroll = super().select_unroll(inputs)
        length = inputs.x.shape[1]
        if unroll is not unrolls.static_unroll:
            return unroll
        if self._may_loop and length > _MAX_STEPS_WITHOUT_LOOP:
            self.looped_cells.add(unwrap_cell(inputs.cell))
            return _loop_of_fixed_length
        if length > _MAX_UNROLLED_STEPS:
            raise ExportError(
                f"Expected a chunk to give a recurrent layer at most {_MAX_UNROLLED_STEPS} steps, "
                f"as each is written out. It gives {length}. Pass fewer `steps`, or "
                "`streaming=False` if they are a whole sequence."
            )
        return unroll


def _loop_of_fixed_length(inputs: UnrollInputs) -> UnrollResult:
    """Run a loop, and give its outputs back the length that the converter loses in it."""
    result = unrolls.dynamic_unroll(inputs, forward_only=True)
    if result.outputs is None:
        return result
    shape = [*keras.ops.shape(inputs.x)[:2], result.outputs.shape[2]]
    return result._replace(outputs=tf.reshape(result.outputs, shape))


def write_litert(
    step: StepFunction, path: Path, rewrite: Callable[[bytes], bytes] | None = None
) -> LiteRTFile:
    """Write a step function to a file with built-in operators only, and load that.

    The step function must have fixed shapes and no float64. See `Float32Totals` for the latter.
    If `rewrite` is given, the file holds what that makes of the converter's result.

    Raises:
        ExportError: If the conversion fails, or the interpreter cannot load its result.
    """
    from ai_edge_litert.interpreter import Interpreter

    with failing_as("Converting the model failed", _ADVICE):
        policy = _LiteRTPolicy(may_loop=not signatures.is_stream(step))
        with (
            use_policy(policy),
            nans.propagated_in_litert(),
            missing_operations_replaced(),
            _compat.ignore_mask_warnings(),
        ):
            traced = signatures.trace_signature(step, step.variables)
        content = _convert(traced)
    if rewrite is not None:
        content = rewrite(content)
    path.write_bytes(content)
    with failing_as("LiteRT cannot load the converted model"):
        signature = Interpreter(model_content=content).get_signature_runner()

    def run_file(inputs: Arrays) -> Arrays:
        return signatures.call_signature(step, signature, inputs)

    specs = signatures.input_specs(step)
    inputs = dict(zip(signatures.signature_keys(specs), specs.values(), strict=True))
    output_keys = signatures.signature_keys(signatures.output_names(step))
    outputs = {key: traced.structured_outputs[key] for key in output_keys}
    return LiteRTFile(signatures.as_run_step(step, run_file), inputs, outputs, policy.looped_cells)


def _convert(traced: signatures.ConcreteFunction) -> bytes:
    owner = tf.Module()
    owner.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], owner)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert()
