"""Export to a TensorFlow SavedModel."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files, verification
from keras_rnnbook._types import Arrays, Data, Tensors
from keras_rnnbook.engines import PORTABLE, use_policy
from keras_rnnbook.export import endpoints, generation
from keras_rnnbook.export.batching import batched
from keras_rnnbook.export.endpoints import ConcreteFunction, Endpoint, signature_keys
from keras_rnnbook.export.learning import is_learner, learning
from keras_rnnbook.export.report import ExportError, Report, describe, failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verification import Verifier
from keras_rnnbook.graph.masking import ignore_mask_warnings
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.online.learner import OnlineLearner

_OWN_FILES = r"saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
_DEFAULT = "serving_default"


def to_saved_model(
    model: keras.Model | OnlineLearner,
    path: _files.PathLike,
    *,
    version: int | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
    rows: int | None = None,
) -> Report:
    """Writes a folder that TensorFlow serves without Keras, XLA or this package.

    Its signature `serving_default` takes whole sequences. A causal model also gets
    `initial_state(batch_size)` and `step`, which takes a chunk and each `state_<name>`, and
    returns the outputs and each `next_state_<name>`. For an EncoderDecoder `serving_default`
    generates greedily, beside `encoder` and `decoder`. For a server that batches requests, each
    has a `batched_*` form in which every row brings its own length.

    For an `rb.OnlineLearner`, `step` and `serving_default` take `target` too, and learn from it.

    Args:
        version: Write to `path/<version>`, as TensorFlow Serving expects.
        samples, tolerance, verify, rows: As for `to_onnx`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4)])
    >>> rb.export.to_saved_model(model, "served", version=1).signatures[:3]
    ('serving_default', 'initial_state', 'step')
    """
    target = _files.local_path(path)
    target = target if version is None else target / str(_checks.integer("version", version, 0))
    if foreign := _foreign_files(target):
        raise ValueError(
            f"Expected '{target}' to be new, or to hold just a SavedModel to replace. It holds "
            f"'{foreign[0].name}', which would be lost. Choose another path."
        )
    if target.name.isdigit() and (target / "saved_model.pb").exists():
        _checks.warn(
            f"Replacing version {target.name} in '{target.parent}'. A running TensorFlow Serving "
            "does not load a version again, so pass a higher `version` to have it served."
        )
    if is_learner(model, rows):
        verifier = Verifier(tolerance, verification.default_tolerance(model.model))
        with learning(model, samples, None, rows) as (step, layers):
            offered = {_DEFAULT: step, "initial_state": endpoints.zeros_of(step), "step": step}
            with failing_as("Writing the SavedModel failed"), ignore_mask_warnings():
                learn, start = (_traced(x, []) for x in (step, offered["initial_state"]))
            functions = dict(zip(offered, (learn, start, learn), strict=True))
            return _written(
                tf.Module(), functions, offered, target, verifier if verify else None, layers
            )
    source = Source(model, samples)
    verifier, (offered, uncut) = Verifier(tolerance, source.tolerance), _endpoints(source)
    with failing_as("Writing the SavedModel failed"), use_policy(PORTABLE), ignore_mask_warnings():
        # Copies of the weights, free of their names and devices.
        copies = [tf.Variable(w.numpy(), name="weight") for w in source.weights]
        trace = partial(_traced, values=list(zip(source.weights, copies, strict=True)))
        functions = {name: trace(endpoint) for name, endpoint in offered.items()}
        for name, endpoint in (offered | uncut).items():
            function = trace(endpoint) if name in uncut else functions[name]
            if own := batched(endpoint, partial(_flat, function, endpoint)):
                name = f"batched_{name.removeprefix('serving_')}"
                offered[name], functions[name] = own, trace(own)
    layers = dict.fromkeys(source.leaves(), "plain TensorFlow operations")
    holder = _holder(source, functions.values())
    return _written(holder, functions, offered, target, verifier if verify else None, layers)


def _written(
    holder: tf.Module,
    functions: dict[str, ConcreteFunction],
    offered: dict[str, Endpoint],
    target: Path,
    verifier: Verifier | None,
    layers: dict[str, str],
) -> Report:
    with _files.replace_atomically(target) as draft:
        with failing_as("Writing the SavedModel failed"):
            tf.saved_model.save(holder, str(draft), functions)
            _check_portable(draft)
            with tf.device("CPU"):
                loaded = tf.saved_model.load(str(draft))
        runs = {name: partial(_run, loaded.signatures[name], e) for name, e in offered.items()}
        errors = [verifier.largest_error(offered[n], run) for n, run in runs.items() if verifier]

    main = loaded.signatures[_DEFAULT]
    inputs, outputs = map(describe, (main.structured_input_signature[1], main.structured_outputs))
    return Report(target, layers, inputs, outputs, tuple(offered), max(errors, default=None))


def _endpoints(source: Source) -> tuple[dict[str, Endpoint], dict[str, Endpoint]]:
    """Also what stands for some in a server's batch, where a row must not shape the others."""
    if isinstance(source.model, EncoderDecoder):
        parts = generation.endpoints(source)
        return {_DEFAULT: parts.pop("generate"), **parts}, {}
    offered = {_DEFAULT: endpoints.whole(source)}
    try:
        causal = source.causal()
    except NotCausalError:
        return offered, {}
    if causal.state_specs:
        offered["initial_state"] = endpoints.initial_state(causal)
        offered["step"] = endpoints.step(source, causal)
    uncut = {"step": endpoints.step(source, causal, cut=False)} if causal.clock.latency else {}
    return offered, uncut


def _traced(
    endpoint: Endpoint, values: list[tuple[keras.Variable, tf.Variable]]
) -> ConcreteFunction:
    def function(*inputs: tf.Tensor) -> Tensors:
        with _compat.StatelessScope(values):
            return endpoint.function(*inputs)

    return endpoint._replace(function=function).signature()


def _holder(source: Source, functions: Iterable[ConcreteFunction]) -> tf.Module:
    """Owns the weights that the functions use, and any lookup table."""
    holder = tf.Module()
    holder.weights = list({id(v): v for f in functions for v in f.variables}.values())
    tables = [getattr(layer, "lookup_table", None) for layer in source.layers]
    resource = tf.saved_model.experimental.TrackableResource
    holder.tables = [table for table in tables if isinstance(table, resource)]
    return holder


def _flat(signature: ConcreteFunction, endpoint: Endpoint, *inputs: tf.Tensor) -> Tensors:
    results = signature(**dict(zip(signature_keys(endpoint.inputs), inputs, strict=True)))
    return [results[key] for key in signature_keys(endpoint.outputs)]


def _run(signature: ConcreteFunction, endpoint: Endpoint, inputs: Arrays) -> Arrays:
    with tf.device("CPU"):  # A GPU rounds its products more coarsely.
        return list(map(np.asarray, _flat(signature, endpoint, *map(tf.constant, inputs))))


def _foreign_files(target: Path) -> list[Path]:
    """What replacing the target would destroy, besides a SavedModel."""
    files = [
        x for x in [target, *target.rglob("*")] if x.is_file() or (x.is_symlink() and x != target)
    ]
    try:
        assets = {f"assets/{name}" for name in _compat.saved_assets(target)}
    except Exception:  # no SavedModel
        return files
    names = {file: file.relative_to(target).as_posix() for file in files}
    return [
        x for x, name in names.items() if name not in assets and not re.fullmatch(_OWN_FILES, name)
    ]


def _check_portable(folder: Path) -> None:
    for name, kind, compiled in _compat.saved_operations(folder):
        if compiled or re.search("^Xla|^Cudnn|PyFunc", kind):
            raise ExportError(
                f"'{name}' needs XLA, cuDNN or Python ({kind}), which a server may lack. Remove "
                "`jit_compile=True` or `tf.py_function` from the layer."
            )
