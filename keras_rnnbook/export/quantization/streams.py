"""The user's samples as batches for the calibration, and as one long stream."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.export.signatures import is_stream
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import Signal, StepFunction, padding_value
from keras_rnnbook.verification import Case
from keras_rnnbook.verification.inputs import resized

LONG_STREAM_HOPS = 1000
_CALIBRATION_BATCH_SIZE = 32


def calibration_cases(source: Source, step: StepFunction) -> Iterator[Case]:
    """Yield the samples in batches. A stream also gets them joined, to reach its later states."""
    samples = _without_padding(source)
    fixed_batch_size = next(iter(step.inputs.values())).spec.shape[0]
    batch_size = fixed_batch_size or _CALIBRATION_BATCH_SIZE
    for start in range(0, len(samples[0]), batch_size):
        yield Case(_in_whole_chunks(step, [x[start : start + batch_size] for x in samples]))
    if is_stream(step):
        yield from long_stream_cases(source, step)


def long_stream_cases(source: Source, step: StepFunction) -> list[Case]:
    """Return the samples end to end, and repeated until there are enough hops after the warm-up.

    The list is empty if the file takes no sequence of that length.
    """
    signals = source.samples.signals
    samples = _without_padding(source)
    lengths = [x.shape[1] for x, signal in zip(samples, signals, strict=True) if signal.is_sequence]
    free = source.samples.find_free_axes(source.expected)
    if not lengths or not (free.length or is_stream(step)):
        return []
    count = ceil((LONG_STREAM_HOPS * step.hop + step.latency) / min(lengths))
    inputs = []
    for x, signal in zip(samples, signals, strict=True):
        joined = np.concatenate(resized(x, count, axis=0))[None] if signal.is_sequence else x
        inputs.append(resized(joined, 1 if free.batch else len(x), axis=0))
    # A model of whole sequences may have a limit of its own, such as a table of positions.
    return [Case(_in_whole_chunks(step, inputs), label="joined", optional=not is_stream(step))]


def _in_whole_chunks(step: StepFunction, inputs: Arrays) -> Arrays:
    """Return the inputs with a stream's sequences repeated up to a length at which it can end."""
    filled = []
    for x, (spec, timing) in zip(inputs, step.inputs.values(), strict=True):
        if timing is not None:
            chunk_length = spec.shape[1] or timing.chunk_steps(step.hop)
            length = x.shape[1] + -x.shape[1] % chunk_length + timing.chunk_steps(step.remainder)
            x = resized(x, length, axis=1)
        filled.append(x)
    return filled


def _without_padding(source: Source) -> Arrays:
    """Return the samples in their shapes, but with each one's valid time steps repeated to fill it.

    A file computes products at padded time steps too, from values that are nothing like the data.
    """
    given = source.samples.example()
    valid_by_length: dict[int, np.ndarray] = {}
    for x, signal in zip(given, source.samples.signals, strict=True):
        if signal.is_sequence:
            length = x.shape[1]
            valid_by_length[length] = _valid_steps(signal, x) & valid_by_length.get(length, True)
    if not valid_by_length:
        return given
    usable = np.all([valid.any(axis=1) for valid in valid_by_length.values()], axis=0)
    if not usable.any():
        raise ExportError(
            "Expected `samples=` to hold time steps to calibrate on. Received only padding, NaN "
            "and infinity. Pass a batch of real inputs."
        )

    rows = resized(np.flatnonzero(usable), len(usable), axis=0)
    steps_by_length = {
        length: np.stack([resized(np.flatnonzero(valid[row]), length, axis=0) for row in rows])
        for length, valid in valid_by_length.items()
    }
    return [
        x[rows[:, None], steps_by_length[x.shape[1]]] if signal.is_sequence else x[rows]
        for x, signal in zip(given, source.samples.signals, strict=True)
    ]


def _valid_steps(signal: Signal, x: np.ndarray) -> np.ndarray:
    """Return a `(batch, time)` flag for each time step that is finite, and is not padding."""
    features = x.reshape(*x.shape[:2], -1)
    valid = np.ones(x.shape[:2], bool)
    if x.dtype.kind == "f":
        valid &= np.isfinite(features).all(axis=2)
    if (padding := padding_value(signal)) is not None:
        valid &= (features != padding).any(axis=2)
    return valid
