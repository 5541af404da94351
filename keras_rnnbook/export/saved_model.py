"""Export to a TensorFlow SavedModel."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files
from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.engines import PORTABLE, using
from keras_rnnbook.export import endpoints, generation
from keras_rnnbook.export.endpoints import Endpoint
from keras_rnnbook.export.report import ExportError, Report, describe, failing_as
from keras_rnnbook.export.source import Source, quiet_masks
from keras_rnnbook.export.verification import checked_tolerance, largest_error
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.models.encoder_decoder import EncoderDecoder

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
_OWN_FILES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
_DEFAULT = "serving_default"


def to_saved_model(
    model: keras.Model,
    path: _files.PathLike,
    *,
    version: int | None = None,
    samples: Data = None,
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
    tolerance = checked_tolerance(tolerance, source.tolerance)
    offered = _endpoints(source)

    with _files.replacing(target) as draft:
        with failing_as("Writing the SavedModel failed"):
            holder = _holder(source)
            with using(PORTABLE), quiet_masks():
                functions = {name: _traced(e, source, holder) for name, e in offered.items()}
            tf.saved_model.save(holder, str(draft), functions)
            _check_portable(draft)
            loaded = tf.saved_model.load(str(draft))
        runs = {name: partial(_run, loaded.signatures[name], e) for name, e in offered.items()}
        errors = [largest_error(offered[n], run, tolerance) for n, run in runs.items() if verify]

    main = loaded.signatures[_DEFAULT]
    layers = dict.fromkeys(source.leaves(), "plain TensorFlow operations")
    inputs, outputs = map(describe, (main.structured_input_signature[1], main.structured_outputs))
    return Report(target, layers, inputs, outputs, tuple(offered), max(errors, default=None))


def _endpoints(source: Source) -> dict[str, Endpoint]:
    if isinstance(source.model, EncoderDecoder):
        parts = generation.endpoints(source)
        return {_DEFAULT: parts.pop("generate"), **parts}
    offered = {_DEFAULT: endpoints.whole(source)}
    try:
        causal = _compat.graph_of(source.model) and source.causal()
    except NotCausalError:
        return offered
    if causal and causal.state:
        offered["initial_state"] = endpoints.initial_state(causal)
        offered["step"] = endpoints.step(source, causal)
    return offered


def _keys(names: Iterable[str]) -> list[str]:
    """A signature's inputs become Python arguments on loading, so other characters turn to `_`."""
    keys: list[str] = []
    for name in names:
        key = re.sub(r"^(?=[\d_])", "x", re.sub(r"\W", "_", name, flags=re.A))
        keys.append(_checks.unique(key, keys))
    return keys


def _traced(endpoint: Endpoint, source: Source, holder: tf.Module) -> ConcreteFunction:
    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(source.weights, holder.weights, strict=True))):
            return dict(zip(_keys(endpoint.outputs), endpoint.function(*inputs), strict=True))

    return _compat.function(serve).get_concrete_function(*endpoint.specs(_keys(endpoint.inputs)))


def _holder(source: Source) -> tf.Module:
    """Owns copies of the weights, free of their names and devices, and any lookup table."""
    holder = tf.Module()
    holder.weights = [tf.Variable(w.numpy(), name="weight") for w in source.weights]
    tables = [getattr(layer, "lookup_table", None) for layer in source.layers]
    resource = tf.saved_model.experimental.TrackableResource
    holder.tables = [table for table in tables if isinstance(table, resource)]
    return holder


def _run(signature: ConcreteFunction, endpoint: Endpoint, inputs: Arrays) -> Arrays:
    results = signature(**dict(zip(_keys(endpoint.inputs), map(tf.constant, inputs), strict=True)))
    return [results[key].numpy() for key in _keys(endpoint.outputs)]


def _check_portable(folder: Path) -> None:
    for name, kind, compiled in _compat.saved_operations(folder):
        if compiled or re.search("^Xla|^Cudnn|PyFunc", kind):
            raise ExportError(
                f"'{name}' needs XLA, cuDNN or Python ({kind}), which a server may lack. Remove "
                "`jit_compile=True` or `tf.py_function` from the layer."
            )
