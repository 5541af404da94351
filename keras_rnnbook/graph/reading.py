"""What users hand over, checked and converted once, before any state moves."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import ArrayLike, Data, Mask, Shape, State
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signal, vocabulary_size
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import accumulation_dtype

Sizes = tuple[int | str | None, ...]  # Text or None stands for any size.


def read_array(x: Data, what: str, shape: Sizes, dtype: tf.DType | str) -> tf.Tensor:
    """`x` with this shape and dtype: an array, or inside a trace a tensor."""
    if type(x) is np.ndarray and x.dtype == numpy_dtype(dtype) and _fits(x.shape, shape):
        return x
    traced = tf.is_symbolic_tensor(x)
    given: tf.Tensor = x if traced else _array(x, what, dtype)
    found = with_feature_axis(given, shape)
    if not _fits(found.shape, shape):
        wanted, received = ", ".join(map(str, shape)), tuple(given.shape)
        raise ValueError(f"Expected {what} of shape ({wanted}). Received shape {received}.")
    if traced:
        fixed = [n if isinstance(n, int) else None for n in shape]
        return tf.ensure_shape(tf.cast(found, dtype), fixed)
    if found.dtype == (dtype := numpy_dtype(dtype)):
        return found
    with np.errstate(over="ignore", invalid="ignore"):
        cast = found.astype(dtype)
    if cast.dtype.kind in "iu" and not np.array_equal(cast, found):
        raise ValueError(f"Expected {what} to hold integers. Received {found[cast != found][0]}.")
    return cast


def with_feature_axis(x: tf.Tensor, shape: Sizes) -> tf.Tensor:
    """Restores a last axis of size one."""
    return x[..., None] if len(x.shape) == len(shape) - 1 and shape[-1] == 1 else x


def read_input(signal: Signal, x: Data, leading: Sizes) -> tf.Tensor:
    shape = (*leading, *signal.shape[len(leading) :])
    return read_array(x, f"input '{signal.name}'", shape, signal.dtype)


def read_batch(
    model: CausalModel,
    x: Data,
    mask: Data = None,
    rows: int | None = None,
    raw: Collection[int] = (),
) -> Batch:
    """A chunk of the model's inputs. Those at the places `raw` keep all their digits."""
    leading: Shape = (rows or "batch", "time")
    inputs: list[np.ndarray] = []
    for signal, given in zip(model.graph.inputs, model.graph.flatten_inputs(x), strict=True):
        signal = replace(signal, dtype="float64") if len(inputs) in raw else signal
        inputs.append(array := read_input(signal, given, leading[: 1 + signal.is_sequence]))
        leading = array.shape[:2] if signal.is_sequence else (len(array), leading[1])
    if 0 in leading:
        raise ValueError(f"Expected at least one row and one step. Received {leading} of them.")
    valid = np.ones(leading, bool) if mask is None else read_array(mask, "`mask`", leading, "bool")
    for signal, array in zip(model.graph.inputs, inputs, strict=True):
        if vocabulary_size(signal):
            check_ids(signal, array[valid] if signal.is_sequence else array)
    model.input_masking.check_computed_ids(inputs, valid)
    if valid.shape[1] % (hop := model.clock.hop):
        raise ValueError(
            f"Expected a chunk whose length is a multiple of the model's hop, {hop}. Received "
            f"{valid.shape[1]} steps. Keep the last {valid.shape[1] % hop} for the next chunk."
        )
    batch = model.make_batch(inputs, valid)
    if hop > 1 and (batch.step_mask != batch.mask[..., None]).any():
        raise ValueError(
            f"Expected `mask` to skip whole hops of {hop} steps. Received one that changes within "
            "a hop. Mask all of that hop, or fill its gap."
        )
    return batch


def find_nonfinite_steps(model: CausalModel, batch: Batch) -> np.ndarray | None:
    """The unmasked steps, `(batch, time)`, that hold NaN or infinity, if there are any."""
    if all(x.dtype.kind in "biuO" or np.isfinite(x).all() for x in batch.inputs):
        return None
    if (faults := nonfinite_steps(model, batch)).any() and model.input_masking.makes_masks:
        found = model.input_masking.evaluate(model.input_masking.masks_of_batch, batch)
        faults = nonfinite_steps(model, batch, found)
    return faults if faults.any() else None


def nonfinite_steps(model: CausalModel, batch: Batch, found: Sequence[Mask] = ()) -> np.ndarray:
    """`found` has the mask that the model makes of each input, if that is known."""
    valid = sound = batch.step_mask.reshape(len(batch.mask), -1)
    for signal, array, mask in zip_longest(model.graph.inputs, batch.inputs, found):
        if array.dtype.kind not in "biuO":
            steps = array.reshape(len(array), valid.shape[1] if signal.is_sequence else 1, -1)
            finite = np.isfinite(steps).all(-1)
            finite = finite if mask is None else finite | ~mask
            sound = sound & _excused(signal, steps, finite)
    return valid & ~sound


def mask_hops(model: CausalModel, batch: Batch, faults: np.ndarray) -> Batch:
    """With each hop masked that holds one of these steps."""
    hop = model.clock.hop
    sound = ~faults.reshape(len(faults), -1, hop).any(2, keepdims=hop > 1)
    return batch._replace(masks=[x if x is None else x & sound for x in batch.masks])


def read_finite_batch(model: CausalModel, *args: Any) -> Batch:
    batch = read_batch(model, *args)
    if (faults := find_nonfinite_steps(model, batch)) is not None:
        raise ValueError(
            f"Expected finite inputs. Received {describe_nonfinite(faults)}. Mask those steps, "
            "as `rb.layers.MaskNaN()` at the model's start does. Nothing has changed."
        )
    if model.input_masking.masks_whole_hops:
        (lost,) = model.input_masking.evaluate(model.input_masking.dropped_steps, batch)
        if lost is not None and lost.any():
            row, step = np.argwhere(lost)[0]
            raise ValueError(
                f"{model.input_masking.requirement} Received padding beside step {step} of "
                f"row {row}. Mask all of that hop, or fill its gap. Nothing has changed."
            )
    return batch


def read_target(
    model: CausalModel, output: Signal, y: Any, what: str, batch: Batch, last: Mask, seen: Any = 0
) -> np.ndarray:
    """A target or NaN at every step. That of an output without a time axis stands at `last`.

    Those of the steps of warm-up, if any is left after `seen` hops, may be left out.
    """
    clock, silent = model.clock, int(model.warm_up_steps(batch, output, seen))
    rows, steps = len(batch.mask), batch.mask.shape[1] * clock.steps_per_hop(output.timing)
    silent *= y is not None and (not silent or np.shape(y)[1:2] != (steps,))
    shape = (
        *(rows, steps - silent)[: 1 + output.is_sequence],
        *output.shape[1 + output.is_sequence :],
    )
    array = read_array(
        np.full(shape, np.nan) if y is None else y, what, shape, accumulation_dtype(output.dtype)
    )
    if output.is_sequence:
        if silent:
            array = np.hstack([np.full((rows, silent, *shape[2:]), np.nan, array.dtype), array])
        return clock.fold(array, output.timing)
    spread = np.full((*batch.mask.shape, *array.shape[1:]), np.nan, array.dtype)
    spread[last] = array
    return spread


def describe_nonfinite(faults: np.ndarray) -> str:
    row, step = np.argwhere(faults)[0]
    return f"NaN or infinity in {faults.sum()} unmasked step(s), first at row {row}, step {step}"


def check_ids(signal: Signal, x: np.ndarray) -> None:
    if (size := vocabulary_size(signal)) and (wrong := x[(x < 0) | (x >= size)]).size:
        raise ValueError(
            f"Expected the ids in input '{signal.name}' to lie in [0, {size}). Received {wrong[0]}."
        )


def read_state(model: CausalModel, state: Mapping[str, ArrayLike]) -> State:
    """An empty mapping gives an empty list, which stands for zeros of any batch size."""
    if not isinstance(state, Mapping) or (state and set(state) != set(model.state_specs)):
        given = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"Expected a state with the names {list(model.state_specs)}. Received: {given}"
        )
    if not state:
        return []
    pieces: State = []
    for name, spec in model.state_specs.items():
        shape = (len(pieces[0]) if pieces else "batch", spec.shape[1])
        piece = read_array(state[name], f"state '{name}'", shape, spec.dtype)
        if not np.isfinite(piece).all():
            raise ValueError(f"Expected state '{name}' to be finite. Received NaN or infinity.")
        pieces.append(tf.constant(piece.copy()))
    if (seen := model.hops_seen(pieces)) is not None and np.any((seen < 0) | (seen % 1 != 0)):
        raise ValueError(
            f"Expected state '{[*model.state_specs][-1]}' to count the hops that a row has read. "
            f"Received {seen.numpy().ravel()}."
        )
    return pieces


def check_storable(state: State, owner: str) -> None:
    """`read_state` would refuse it when it is loaded."""
    if not all(np.isfinite(piece).all() for piece in state):
        raise ValueError(
            f"Expected the state of {owner} to be finite, so nothing was saved. It holds NaN or "
            "infinity, as the model has overflowed. Call `reset` for those rows."
        )


def state_to_dict(model: CausalModel, state: State) -> dict[str, np.ndarray]:
    """A copy by name."""
    return {name: np.array(x) for name, x in zip(model.state_specs, state, strict=False)}


def unselected_elements(rows: ArrayLike, count: int) -> np.ndarray:
    """Which rows a reset leaves alone. `rows` holds row numbers, or one flag a row."""
    chosen, keep = np.asarray(rows), np.ones(count, bool)
    try:
        keep[chosen if chosen.size else []] = False
    except IndexError:
        raise ValueError(
            f"Expected `rows` to be row numbers below {count}, or {count} flags. "
            f"Received: rows={rows!r}"
        ) from None
    return keep


def _fits(found: Shape, shape: Sizes) -> bool:
    for n, m in zip(found, shape, strict=False):
        if n != m and n is not None and isinstance(m, int):
            return False
    return len(found) == len(shape)


@cache
def numpy_dtype(dtype: tf.DType | str) -> np.dtype:
    return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)


def _array(x: object, what: str, dtype: object) -> np.ndarray:
    try:
        array = np.asarray(x)
    except ValueError:
        array = np.asarray(None)
    if not np.can_cast(array.dtype, float, "same_kind") and dtype != "string":
        raise ValueError(
            f"Expected {what} to be an array of numbers; `rb.pad` makes one from unequal "
            f"sequences. Received {type(x).__name__} of dtype {array.dtype}."
        )
    return array


def _excused(signal: Signal, steps: np.ndarray, finite: np.ndarray) -> np.ndarray:
    """The steps that are finite, or that every reader of this input masks."""
    # Older versions of Keras put the mask's own operations into the graph.
    readers = [x for x in signal.consumers if type(x).__name__ not in ("Isnan", "NotEqual")]
    if readers and all(isinstance(x, MaskNaN) for x in readers):
        return finite | np.isnan(steps).any(-1)
    values = {getattr(x, "mask_value", None) for x in readers}
    return finite | (steps == values.pop()).all(-1) if values in ({np.inf}, {-np.inf}) else finite
