"""Export to a TensorFlow SavedModel."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_rnnbook import _checks, _files, _keras
from keras_rnnbook.export import endpoints, generation, verification
from keras_rnnbook.export.endpoints import Arrays, Endpoint
from keras_rnnbook.export.report import ExportError, Report, describe, failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.ops import modes
from keras_rnnbook.streaming.graph import unique
from keras_rnnbook.streaming.rules import NotCausalError

_OWN_FILES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
_DEFAULT = "serving_default"


def to_saved_model(
    model: keras.Model,
    path: _files.PathLike,
    *,
    version: int | None = None,
    samples: Any = None,
    tolerance: float | None = None,
    verify: bool = True,
) -> Report:
    """Writes a folder that TensorFlow serves without Keras, XLA or this package.

    Its signature `serving_default` takes whole sequences. A causal model also gets
    `initial_state(batch_size)` and `step`, which takes a chunk and each `state_<name>`, and
    returns the outputs and each `next_state_<name>`. For an EncoderDecoder `serving_default`
    generates greedily, beside `encoder` and `decoder`.

    Args:
        version: Write to `path/<version>`, as TensorFlow Serving expects.
        samples, tolerance, verify: As for `to_onnx`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4)])
    >>> rb.export.to_saved_model(model, "served", version=1).signatures
    ('serving_default', 'initial_state', 'step')
    """
    target = Path(path).expanduser()
    target = target if version is None else target / str(_checks.integer("version", version, 0))
    if target.is_file() or {file.name for file in target.glob("*")} - _OWN_FILES:
        raise ValueError(
            f"Expected '{target}' to be new, or to hold just a SavedModel to replace. It holds "
            "something else, which would be lost. Choose another path."
        )
    source = Source(model, samples)
    tolerance = verification.checked_tolerance(tolerance, source.tolerance)
    offered = _endpoints(source)

    with _files.replacing(target) as draft:
        with failing_as("Writing the SavedModel failed"):
            holder = _holder(source)
            with source.tracing():
                functions = {name: _traced(e, source, holder) for name, e in offered.items()}
            tf.saved_model.save(holder, str(draft), functions)
            _check_portable(draft)
            loaded = tf.saved_model.load(str(draft))
        errors = [
            verification.largest_error(
                endpoint, partial(_run, loaded.signatures[name], endpoint), tolerance
            )
            for name, endpoint in offered.items()
            if verify
        ]

    main = loaded.signatures[_DEFAULT]
    layers = dict.fromkeys(source.leaves(), "plain TensorFlow operations")
    inputs, outputs = main.structured_input_signature[1], main.structured_outputs
    return Report(
        target,
        layers,
        describe(inputs),
        describe(outputs),
        tuple(offered),
        max(errors, default=None),
    )


def _endpoints(source: Source) -> dict[str, Endpoint]:
    if isinstance(source.model, EncoderDecoder):
        parts = generation.endpoints(source)
        return {_DEFAULT: parts.pop("generate"), **parts}
    offered = {_DEFAULT: endpoints.whole(source)}
    try:
        form = _keras.graph_of(source.model) and endpoints.causal_form(source)
    except NotCausalError:
        return offered
    if form and form.state:
        offered |= {
            "initial_state": endpoints.initial_state(form),
            "step": endpoints.step(source, form),
        }
    return offered


def _keys(names: Any) -> list[str]:
    """A signature's inputs become Python arguments on loading, so other characters turn to `_`."""
    keys: list[str] = []
    for name in names:
        keys.append(unique(re.sub(r"^(?=[\d_])", "x", re.sub(r"\W", "_", name, flags=re.A)), keys))
    return keys


def _traced(endpoint: Endpoint, source: Source, holder: tf.Module) -> Any:
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, key)
        for key, spec in zip(_keys(endpoint.inputs), endpoint.inputs.values(), strict=True)
    ]

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(source.weights, holder.weights, strict=True))):
            return dict(zip(_keys(endpoint.outputs), endpoint.function(*inputs), strict=True))

    return modes.function(serve).get_concrete_function(*specs)


def _holder(source: Source) -> tf.Module:
    """Owns copies of the weights, free of their names and devices, and any lookup table."""
    holder = tf.Module()
    holder.weights = [tf.Variable(w.numpy(), name="weight") for w in source.weights]
    tables = [getattr(layer, "lookup_table", None) for layer in source.layers]
    holder.tables = [
        t for t in tables if isinstance(t, tf.saved_model.experimental.TrackableResource)
    ]
    return holder


def _run(signature: Any, endpoint: Endpoint, inputs: Arrays) -> Arrays:
    results = signature(**dict(zip(_keys(endpoint.inputs), map(tf.constant, inputs), strict=True)))
    return [results[key].numpy() for key in _keys(endpoint.outputs)]


def _check_portable(folder: Path) -> None:
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
            if compiled or re.search("^Xla|^Cudnn|PyFunc", node.op):
                raise ExportError(
                    f"'{node.name}' needs XLA, cuDNN or Python ({node.op}), which a server may "
                    "lack. Remove `jit_compile=True` or `tf.py_function` from the layer."
                )
