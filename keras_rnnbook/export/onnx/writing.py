"""Export to one ONNX file."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _files, verification
from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.engines import use_policy
from keras_rnnbook.export import endpoints, generation, host, limits, nans
from keras_rnnbook.export.endpoints import Endpoint, state_names
from keras_rnnbook.export.learning import is_learner, learning
from keras_rnnbook.export.onnx import converter
from keras_rnnbook.export.onnx.native import NativeNodes
from keras_rnnbook.export.report import Report, describe, failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verification import Verifier
from keras_rnnbook.graph.masking import ignore_mask_warnings
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.online.learner import OnlineLearner

if TYPE_CHECKING:
    from onnx import ModelProto

METADATA_KEY = "keras_rnnbook"
Converted = tuple[Any, list[tf.TensorSpec]]  # the ONNX model, and the specs of its outputs
_OPSETS = range(13, 19)  # tf2onnx goes no higher
_ADVICE = "Export a SavedModel, or leave out layers that only training needs, such as a loss's."


def to_onnx(
    model: keras.Model | OnlineLearner,
    path: _files.PathLike,
    *,
    streaming: bool = False,
    steps: int | None = None,
    part: str | None = None,
    opset: int = 17,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
    rows: int | None = None,
) -> Report:
    """Writes a model, with native RNN, LSTM and GRU nodes and a dynamic batch and time.

    The layers may be this library's or stock ones. The file takes the place of `path` only once
    ONNX Runtime has loaded it and agreed with Keras.

    An `rb.OnlineLearner` gives a file that predicts and then learns, as its `learn` does. It takes
    `target` too, and zeros in its `state_*` start it from where the learner stands.

    Args:
        streaming: Add an input `state_<name>` and an output `next_state_<name>`, each
            `(batch, size)`, for every piece of a causal model's state. Zeros start a stream.
        steps: Fix a streaming file to one row and this many steps, which makes a call
            cheaper. As in LiteRT, the steps of warm-up then come out as zeros.
        part: For an EncoderDecoder: "generate" (the default), "encoder" or "decoder".
        opset: The ONNX operator set, 13 to 18.
        samples: A batch of inputs to compare on, instead of made-up ones. For a learner,
            `(inputs, targets)`.
        tolerance: The largest error allowed, as a share of each output's largest value. The
            default is 1e-4, or more for half precision.
        verify: False skips the comparison.
        rows: For a learner that has seen no chunk: how many streams the file takes. One by default.

    >>> model = rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.GRU(4, name="gru")])
    >>> list(rb.export.to_onnx(model, "model.onnx", streaming=True).inputs)
    ['x', 'state_gru_h']
    """
    _checks.choice("opset", opset, _OPSETS)
    _files.check_not_directory(path)
    if part is not None and not isinstance(model, EncoderDecoder):
        raise ValueError(f"Expected `part` only for an EncoderDecoder. Received: part={part!r}")
    if is_learner(model, rows):
        with learning(model, samples, steps, rows) as (endpoint, layers):
            verifier = Verifier(tolerance, verification.default_tolerance(model.model))
            converted = _converted(endpoint, NativeNodes(), opset)
            return _written(converted, endpoint, path, verifier if verify else None, layers)
    limits.check_variables(getattr(model, "weights", []), "Export a SavedModel")
    source = Source(model, samples)
    verifier = Verifier(tolerance, source.tolerance)
    endpoint, nodes = _endpoint(source, streaming, steps, part), NativeNodes()
    converted = _converted(endpoint, nodes, opset)
    cells = {name: getattr(layer, "cell", layer) for name, layer in source.leaves().items()}
    layers = {
        name: nodes.outcomes.get(cell, "Loop: a stock layer with no counterpart")
        for name, cell in cells.items()
        if cell in nodes.outcomes or part is None
    }
    return _written(converted, endpoint, path, verifier if verify else None, layers)


def _converted(endpoint: Endpoint, nodes: NativeNodes, opset: int) -> Converted:
    with failing_as("Converting the model failed", _ADVICE):
        keeping_nans = nullcontext() if endpoint.pure else nans.kept_in_onnx()
        with use_policy(nodes), ignore_mask_warnings(), keeping_nans:  # A learner skips a NaN.
            traced = converter.trace(endpoint.function, endpoint.inputs, endpoint.outputs)
        model = converter.convert(traced, opset, nodes)
        _describe(model, endpoint)
    return model, list(traced.outputs.values())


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


def _written(
    converted: Converted,
    endpoint: Endpoint,
    path: _files.PathLike,
    verifier: Verifier | None,
    layers: dict[str, str],
) -> Report:
    import onnx

    onnxruntime, (proto, outputs), error = host.onnx_runtime(), converted, None
    with _files.replace_atomically(path) as draft:
        with failing_as("The converted model is not valid ONNX"):
            draft.write_bytes(proto.SerializeToString())
            onnx.checker.check_model(draft)
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            session = onnxruntime.InferenceSession(draft, options, ["CPUExecutionProvider"])

        def run(inputs: Arrays) -> Arrays:
            feed = dict(zip(endpoint.inputs, map(np.asarray, inputs), strict=True))
            return session.run(endpoint.outputs, feed)

        if verifier:
            error = verifier.largest_error(endpoint, run)

    results = describe(dict(zip(endpoint.outputs, outputs, strict=True)))
    return Report(Path(path), layers, describe(endpoint.inputs), results, (), error)


def _endpoint(source: Source, streaming: bool, steps: int | None, part: str | None) -> Endpoint:
    if steps is not None and not streaming:
        raise ValueError(f"Expected `steps` only for a streaming file. Received: steps={steps}")
    if isinstance(source.model, EncoderDecoder):
        if streaming:
            raise ValueError('An EncoderDecoder steps by `part="encoder"` and `part="decoder"`.')
        parts = generation.endpoints(source)
        return parts[_checks.choice("part", part or "generate", parts)]
    if steps is not None:
        return endpoints.fixed_step(source, steps)
    if streaming:
        return endpoints.step(source, source.causal())
    if source.stateful:
        raise ValueError(
            f"{_checks.describe(source.stateful[0])} is stateful, and an ONNX file keeps nothing "
            "between calls. Pass `streaming=True`, which makes the state an input and an output."
        )
    return endpoints.whole(source)
