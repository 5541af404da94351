"""The LiteRT back end: one step function as a `.tflite` file, for phones and small devices."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import Arrays
from keras_rnnbook.engines import StaticUnrollPolicy, UnrollInputs, unrolls, use_policy
from keras_rnnbook.export import nans, signatures
from keras_rnnbook.export.report import ExportError, failing_as
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.graph.masking import ignore_mask_warnings
from keras_rnnbook.verification.chunks import RunStep

# Each time step of a recurrent layer is written out, so this bounds the size of the file.
_MAX_UNROLLED_STEPS = 512
_ADVICE = (
    "Replace any layer that LiteRT has no built-in operator for, or export ONNX or a SavedModel."
)


class LiteRTFile(NamedTuple):
    """A LiteRT file that has been written and loaded.

    Attributes:
        run: Runs it in the LiteRT interpreter.
        inputs: The dtype and shape of each input, by its key in the signature.
        outputs: The same for each output.
    """

    run: RunStep
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]


class _LoopFreePolicy(StaticUnrollPolicy):
    """Writes out every time step, because many delegates and microcontrollers take no loop."""

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        unroll = super().select_unroll(inputs)
        length = inputs.x.shape[1]
        if unroll is unrolls.static_unroll and length > _MAX_UNROLLED_STEPS:
            raise ExportError(
                f"Expected a chunk to give a recurrent layer at most {_MAX_UNROLLED_STEPS} steps, "
                f"as each is written out. It gives {length}. Pass fewer `steps`."
            )
        return unroll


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
        policy = _LoopFreePolicy(portable=True)
        with use_policy(policy), nans.propagated_in_litert(), ignore_mask_warnings():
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
    return LiteRTFile(signatures.as_run_step(step, run_file), inputs, outputs)


def _convert(traced: signatures.ConcreteFunction) -> bytes:
    owner = tf.Module()
    owner.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], owner)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert()
