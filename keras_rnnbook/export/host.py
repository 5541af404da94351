"""Keeps the converters and runtimes from changing the host process or reporting on it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_DISABLE_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_ENVIRONMENT_LOCK = threading.Lock()


def import_onnx_runtime() -> ModuleType:
    """Import ONNX Runtime with its telemetry off, and leave the environment as it was."""
    with _environment_variable_kept(_DISABLE_TELEMETRY):
        os.environ[_DISABLE_TELEMETRY] = "1"  # It reads the variable once, on import.
        import onnxruntime
    onnxruntime.disable_telemetry_events()  # The user's program may have imported it first.
    return onnxruntime


def onnx_converter() -> ModuleType:
    """Import tf2onnx, without letting it silence TensorFlow in the user's later child processes."""
    with _environment_variable_kept("TF_CPP_MIN_LOG_LEVEL"):
        import tf2onnx.convert
    return tf2onnx


@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Open a scope in which the converters cannot configure the root logger.

    They log through Abseil, which configures a root logger that has no handler. The user's own
    `logging.basicConfig` would then do nothing.
    """
    if logging.root.handlers:
        yield
        return
    handler = logging.lastResort or logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def _environment_variable_kept(name: str) -> Iterator[None]:
    """Open a scope after which an environment variable is as it was before."""
    with _ENVIRONMENT_LOCK:
        before = os.environ.get(name)
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = before
