"""Keeps the converter's chatter out of the user's log."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def complaints() -> Iterator[list[str]]:
    """Collects tf2onnx's errors, and drops the rest of its messages."""
    logger, errors = logging.getLogger("tf2onnx"), []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.append(str(record.exc_info[1] if record.exc_info else record.getMessage()))

    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector(logging.ERROR)], False
    try:
        yield errors
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def without_notices() -> Iterator[None]:
    """TensorFlow's optimiser writes straight to the standard error, which no logger can filter."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(x for x in held if not re.match(rb"I\d{4} |.*: I |.*absl::Init", x))
