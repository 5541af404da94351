"""The SavedModel back end: several step functions as the signatures of one folder."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.engines import PORTABLE, use_policy
from keras_rnnbook.export import signatures
from keras_rnnbook.export.batching import batched_form
from keras_rnnbook.export.report import ExportError, failing_as
from keras_rnnbook.export.signatures import ConcreteFunction
from keras_rnnbook.graph import Chunk, NamedState, StepFunction, StepWrapper
from keras_rnnbook.verification.chunks import RunStep

# The files of a SavedModel, apart from its assets.
_STANDARD_FILES = r"saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
_UNPORTABLE_OPERATIONS = "^Xla|^Cudnn|PyFunc"


class SavedSignature(NamedTuple):
    """One signature of a SavedModel that has been written and loaded.

    Attributes:
        run: Runs it on the CPU. A batched signature takes the chunks of the step function that it
            was made from, and pads them as a server would.
        inputs: The dtype and shape of each input, by its key.
        outputs: The same for each output.
    """

    run: RunStep
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]


def write_saved_model(
    steps: Mapping[str, StepFunction],
    folder: Path,
    batched_steps: Mapping[str, StepFunction] = MappingProxyType({}),
    tables: Iterable[tf.saved_model.experimental.TrackableResource] = (),
) -> dict[str, SavedSignature]:
    """Write step functions to a SavedModel, and load that.

    Args:
        steps: The step function of each signature, by the signature's name.
        folder: The folder to write.
        batched_steps: Further signatures, which hold these step functions in `batched_form`.
        tables: The lookup tables that the step functions use.

    Returns:
        Each loaded signature by its name.

    Raises:
        ExportError: If a step function cannot be traced, or needs XLA, cuDNN or Python.
    """
    with failing_as("Writing the SavedModel failed"):
        tracer = _Tracer()
        with use_policy(PORTABLE), _compat.ignore_mask_warnings():
            functions = {name: tracer.trace(step) for name, step in steps.items()}
            # A batched form calls its step function twice, so it is given the finished trace.
            batched = {
                name: batched_form(_TracedStep(step, tracer.trace(step)))
                for name, step in batched_steps.items()
            }
            functions |= {name: tracer.trace(step) for name, step in batched.items()}
        tf.saved_model.save(_owner(functions.values(), tables), str(folder), functions)
        _check_portable(folder)
        with tf.device("CPU"):
            loaded = tf.saved_model.load(str(folder))

    saved = {}
    for name, step in {**steps, **batched}.items():
        run = signatures.as_run_step(step, partial(_run_on_cpu, loaded, name, step))
        if name in batched:
            run = batched[name].run_as_server(run)
        signature = loaded.signatures[name]
        _, inputs = signature.structured_input_signature
        saved[name] = SavedSignature(run, inputs, signature.structured_outputs)
    return saved


def find_foreign_files(target: Path) -> list[Path]:
    """Return the files, besides those of a SavedModel, that replacing `target` would destroy."""
    files = [
        path
        for path in [target, *target.rglob("*")]
        if path.is_file() or (path.is_symlink() and path != target)
    ]
    try:
        assets = {f"assets/{name}" for name in _compat.saved_assets(target)}
    except Exception:  # There is no SavedModel.
        return files

    def belongs_to_saved_model(file: Path) -> bool:
        name = file.relative_to(target).as_posix()
        return name in assets or re.fullmatch(_STANDARD_FILES, name) is not None

    return [file for file in files if not belongs_to_saved_model(file)]


class _Tracer:
    """Traces each step function once, on copies of the weights that all the traces share.

    The copies are free of the names and the devices of the model's variables.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tf.Variable] = {}  # by the id of the original
        self._traces: dict[StepFunction, ConcreteFunction] = {}

    def trace(self, step: StepFunction) -> ConcreteFunction:
        if step not in self._traces:
            for variable in step.variables:
                if id(variable) not in self._copies:
                    self._copies[id(variable)] = tf.Variable(variable.numpy(), name="weight")
            weights = [self._copies[id(variable)] for variable in step.variables]
            self._traces[step] = signatures.trace_signature(step, weights)
        return self._traces[step]


class _TracedStep(StepWrapper):
    """A step function that calls its trace, to which the weights are already bound."""

    def __init__(self, step: StepFunction, trace: ConcreteFunction) -> None:
        super().__init__(step)
        self._call_trace = partial(signatures.call_signature, step, trace)
        self.variables = ()

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        return signatures.call_flat(self, self._call_trace, state, chunk)


def _owner(functions: Iterable[ConcreteFunction], tables: Iterable[object]) -> tf.Module:
    """Return the object to save, which must own the variables and the tables that are used."""
    variables = {id(v): v for function in functions for v in function.variables}
    owner = tf.Module()
    owner.weights = list(variables.values())
    owner.tables = list(tables)
    return owner


def _run_on_cpu(loaded: tf.Module, name: str, step: StepFunction, inputs: Arrays) -> Arrays:
    """Run a signature on the CPU, because a GPU rounds its products more coarsely."""
    with tf.device("CPU"):
        tensors = [tf.constant(x) for x in inputs]
        outputs = signatures.call_signature(step, loaded.signatures[name], tensors)
    return [np.asarray(y) for y in outputs]


def _check_portable(folder: Path) -> None:
    for name, operation_type, is_compiled in _compat.saved_operations(folder):
        if is_compiled or re.search(_UNPORTABLE_OPERATIONS, operation_type):
            raise ExportError(
                f"'{name}' needs XLA, cuDNN or Python ({operation_type}), which a server may lack. "
                "Remove `jit_compile=True` or `tf.py_function` from the layer."
            )
