"""Checks on the arrays that users hand to a stream or a learner, made before any state moves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.streaming.form import Form
from keras_rnnbook.streaming.graph import Signal


class Arrays(NamedTuple):
    inputs: list[np.ndarray]
    mask: np.ndarray  # (batch, time)
    faults: np.ndarray  # (batch, time): valid steps that hold a value that is not finite


def vocabulary(signal: Signal) -> int | None:
    """How many ids an input may take, if it feeds an embedding."""
    layers = [call.operation for call in signal.readers]
    sizes = [layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding)]
    return min(sizes, default=None)


def masks_nan(signal: Signal) -> bool:
    """Whether the model itself skips the steps at which this input holds NaN."""
    # Older versions of Keras put the mask's own operations into the graph.
    others = [call for call in signal.readers if type(call.operation).__name__ != "Isnan"]
    return bool(others) and all(isinstance(call.operation, MaskNaN) for call in others)


def as_array(x: Any, what: str, shape: tuple[Any, ...], dtype: Any) -> np.ndarray:
    """`x` with the given dtype and shape, in which text stands for any size."""
    try:
        array = np.asarray(x)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected {what} to be an array of numbers; `rb.pad` makes one from unequal "
            f"sequences. Received {type(x).__name__} of dtype {array.dtype}."
        )
    if array.ndim == len(shape) - 1 and shape[-1] == 1:
        array = array[..., None]
    if array.ndim != len(shape) or any(
        isinstance(n, int) and n != m for n, m in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"Expected {what} of shape ({wanted}). Received shape {np.shape(x)}.")
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind in "iu" and not np.array_equal(cast, array):
        raise ValueError(f"Expected {what} to hold integers. Received {array[cast != array][0]}.")
    return cast


def read_input(signal: Signal, x: Any, leading: tuple[Any, ...]) -> np.ndarray:
    shape = (*leading, *signal.shape[len(leading) :])
    return as_array(x, f"input '{signal.name}'", shape, tf.as_dtype(signal.dtype).as_numpy_dtype)


def check_ids(signal: Signal, x: np.ndarray) -> None:
    if (size := vocabulary(signal)) and (wrong := x[(x < 0) | (x >= size)]).size:
        raise ValueError(
            f"Expected the ids in input '{signal.name}' to lie in [0, {size}). Received {wrong[0]}."
        )


def read_chunk(form: Form, chunk: Any, mask: Any, batch: int | None) -> Arrays:
    """Checks one chunk of a model's inputs. `batch` is the stream's, once it has one."""
    leading: tuple[Any, ...] = (batch or "batch", "time")
    inputs = []
    for signal, x in zip(form.graph.inputs, form.graph.flatten_inputs(chunk), strict=True):
        timed = signal in form.clocks
        x = read_input(signal, x, leading[: 1 + timed])
        leading = x.shape[:2] if timed else (len(x), leading[1])
        inputs.append(x)
    if 0 in leading:
        raise ValueError(f"Expected at least one row and one step. Received {leading} of them.")
    mask = np.ones(leading, bool) if mask is None else as_array(mask, "`mask`", leading, bool)

    faults = np.zeros(leading, bool)
    for signal, x in zip(form.graph.inputs, inputs, strict=True):
        check_ids(signal, x[mask] if signal in form.clocks else x)
        steps = x.reshape(len(x), leading[1] if signal in form.clocks else 1, -1)
        if x.dtype.kind not in "biu" and not np.isfinite(x).all():
            skipped = np.isnan(steps).any(-1) & masks_nan(signal)
            faults |= ~np.isfinite(steps).all(-1) & ~skipped
    return Arrays(inputs, mask, faults & mask)


def read_finite_chunk(
    form: Form, chunk: Any, mask: Any, batch: int | None
) -> tuple[list[np.ndarray], np.ndarray]:
    inputs, mask, faults = read_chunk(form, chunk, mask, batch)
    if faults.any():
        raise ValueError(
            f"Expected finite inputs. Received {describe_faults(faults)}. Mask those steps, as "
            "`rb.layers.MaskNaN()` at the model's start does. Nothing has changed."
        )
    return inputs, mask


def along_time(
    form: Form, arrays: list[np.ndarray], steps: int, signals: Any = None
) -> list[np.ndarray]:
    """Repeats the inputs, or other signals, that have no time axis along one."""
    return [
        x if signal in form.clocks else np.repeat(x[:, None], steps, axis=1)
        for signal, x in zip(signals or form.graph.inputs, arrays, strict=True)
    ]


def describe_faults(faults: np.ndarray) -> str:
    row, step = np.argwhere(faults)[0]
    return f"NaN or infinity in {faults.sum()} unmasked step(s), first at row {row}, step {step}"


def read_state(form: Form, state: Mapping[str, Any]) -> list[tf.Tensor]:
    if not isinstance(state, Mapping) or set(state) != set(form.state):
        received = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"Expected a state with the names {list(form.state)}. Received: {received}"
        )
    batch: Any = "batch"
    pieces = []
    for name, spec in form.state.items():
        shape, dtype = (batch, spec.shape[1]), spec.dtype.as_numpy_dtype
        piece = as_array(state[name], f"state '{name}'", shape, dtype)
        if not np.isfinite(piece).all():
            raise ValueError(f"Expected state '{name}' to be finite. Received NaN or infinity.")
        batch = len(piece)
        pieces.append(tf.constant(piece.copy()))
    return pieces


def kept_rows(rows: Any, batch: int) -> np.ndarray:
    """Which rows a reset leaves alone. `rows` holds row numbers, or one flag a row."""
    chosen = np.asarray(rows)
    keep = np.ones(batch, bool)
    try:
        keep[chosen if chosen.size else []] = False
    except IndexError:
        raise ValueError(
            f"Expected `rows` to be row numbers below {batch}, or {batch} flags. "
            f"Received: rows={rows!r}"
        ) from None
    return keep
