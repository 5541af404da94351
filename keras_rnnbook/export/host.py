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
    with _IMPORTING:
        # It reads the variable once, on import.
        before, os.environ[_NO_TELEMETRY] = os.environ.get(_NO_TELEMETRY), "1"
        try:
            import onnxruntime
        finally:
            if before is None:
                del os.environ[_NO_TELEMETRY]
            else:
                os.environ[_NO_TELEMETRY] = before
    onnxruntime.disable_telemetry_events()  # The user's program may have imported it first.
    return onnxruntime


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
