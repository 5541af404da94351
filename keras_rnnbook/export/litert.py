"""Export to one LiteRT file, for phones and small devices."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.engines import StaticUnrollPolicy, UnrollInputs, unrolls, use_policy
from keras_rnnbook.export import endpoints, limits, nans, verification
from keras_rnnbook.export.endpoints import Endpoint, signature_keys
from keras_rnnbook.export.report import ExportError, Report, describe, failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph.masking import ignore_mask_warnings

_LONGEST = 512  # steps of one recurrent layer in a chunk, each of which is written out
_ADVICE = (
    "Replace any layer that LiteRT has no built-in operator for, or export ONNX or a SavedModel."
)


class _Loopless(StaticUnrollPolicy):
    """Many delegates and microcontrollers take no loop."""

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        way, steps = super().select_unroll(job), job.x.shape[1]
        if way is unrolls.static_unroll and steps > _LONGEST:
            raise ExportError(
                f"Expected a chunk to give a recurrent layer at most {_LONGEST} steps, as each is "
                f"written out. It gives {steps}. Pass fewer `steps`."
            )
        return way


def to_litert(
    model: keras.Model,
    path: _files.PathLike,
    *,
    steps: int | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
) -> Report:
    """Writes one chunk of one stream as a `.tflite` file, with built-in operators only.

    Its signature takes `(1, steps, ...)` and each `state_<name>`, and gives the outputs and each
    `next_state_<name>`. Zeros start a stream. The file takes the place of `path` only once the
    LiteRT interpreter has loaded it and agreed with Keras.

    Args:
        steps: The length of a chunk: a multiple of the model's hop, and by default one hop.
        samples, tolerance, verify: As for `to_onnx`.

    >>> model = rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.GRU(4, name="gru")])
    >>> rb.export.to_litert(model, "model.tflite", steps=4).inputs
    {'x': 'float32 (1, 4, 3)', 'state_gru_h': 'float32 (1, 4)'}
    """
    from ai_edge_litert.interpreter import Interpreter

    _files.check_not_directory(path)
    limits.check_variables(getattr(model, "weights", []), "Export a SavedModel")
    source = Source(model, samples)
    if wide := [x for x in source.layers if x.weights and x.compute_dtype == "float64"]:
        raise ValueError(
            "Expected float32, as LiteRT lacks most operators in float64. Received "
            f'{_checks.describe(wide[-1])} in float64. Make the model with `dtype="float32"`, '
            "after taking any large offset off its signals; or export ONNX."
        )
    verifier = verification.Verifier(tolerance, source.tolerance)
    endpoint = endpoints.fixed_step(source, steps, float64=False)
    inputs, outputs = signature_keys(endpoint.inputs), signature_keys(endpoint.outputs)
    with failing_as("Converting the model failed", _ADVICE):
        content, specs = _convert(endpoint)

    with _files.replace_atomically(path) as draft:
        draft.write_bytes(content)
        with failing_as("LiteRT cannot load the converted model"):
            signature = Interpreter(model_content=content).get_signature_runner()

        def run(given: Arrays) -> Arrays:
            results = signature(**dict(zip(inputs, map(np.asarray, given), strict=True)))
            return [results[key] for key in outputs]

        error = verifier.largest_error(endpoint, run) if verify else None

    layers = dict.fromkeys(source.leaves(), "built-in operators, no loop")
    given = describe(dict(zip(inputs, endpoint.inputs.values(), strict=True)))
    return Report(
        Path(path), layers, given, describe({key: specs[key] for key in outputs}), (), error
    )


def _convert(endpoint: Endpoint) -> tuple[bytes, dict[str, tf.TensorSpec]]:
    """The file's content, and the specs of its outputs."""
    with use_policy(_Loopless(portable=True)), nans.kept_in_litert(), ignore_mask_warnings():
        traced = endpoint.signature()
    holder = tf.Module()
    holder.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], holder)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert(), traced.structured_outputs
