"""Keeps the converters and runtimes from changing the host process or reporting on it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_IMPORTING = threading.Lock()


def onnx_runtime() -> ModuleType:
    """Imports ONNX Runtime with its telemetry off, and leaves the environment as it was."""
    with _variable_kept(_NO_TELEMETRY):
        os.environ[_NO_TELEMETRY] = "1"  # It reads the variable once, on import.
        import onnxruntime
    onnxruntime.disable_telemetry_events()  # The user's program may have imported it first.
    return onnxruntime


def onnx_converter() -> ModuleType:
    """Imports tf2onnx, which would silence TensorFlow in the user's later child processes."""
    with _variable_kept("TF_CPP_MIN_LOG_LEVEL"):
        import tf2onnx.convert
    return tf2onnx


@contextmanager
def _variable_kept(name: str) -> Iterator[None]:
    with _IMPORTING:
        before = os.environ.get(name)
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = before


@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Abseil, which the converters log through, configures a root logger that has no handler.

    The user's own `logging.basicConfig` would then do nothing.
    """
    if logging.root.handlers:
        yield
        return
    logging.root.addHandler(handler := logging.lastResort or logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
