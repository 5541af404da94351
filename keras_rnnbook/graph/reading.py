"""Checks and converts what users hand to a stream or a learner, once, before any state moves."""

from collections.abc import Callable, Collection
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Data, Mask, Shape
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signal, vocabulary_size
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.nonfinite import nonfinite_steps
from keras_rnnbook.graph.step import Chunk
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.ops import accumulation_dtype

# An expected shape. None stands for any size, and so does a word, which messages then show.
Sizes = tuple[int | str | None, ...]

# NumPy's codes for booleans, signed and unsigned integers, and objects, which here are strings.
_ALWAYS_FINITE_KINDS = "biuO"


def read_array(x: Data, what: str, shape: Sizes, dtype: tf.DType | str) -> tf.Tensor:
    """Return `x` with this shape and dtype: as a NumPy array, or as a tensor if it is symbolic.

    A last axis of size one may be missing from `x`.

    Raises:
        ValueError: If `x` is not numeric, has another shape, or has fractions in the place of
            integers. The message calls it `what`.
    """
    if type(x) is np.ndarray and x.dtype == numpy_dtype(dtype) and _has_shape(x.shape, shape):
        return x
    is_symbolic = tf.is_symbolic_tensor(x)
    given: tf.Tensor = x if is_symbolic else _as_numeric_array(x, what, dtype)
    shaped = with_feature_axis(given, shape)
    if not _has_shape(shaped.shape, shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(
            f"Expected {what} of shape ({expected}). Received shape {tuple(given.shape)}."
        )
    if is_symbolic:
        static_shape = [size if isinstance(size, int) else None for size in shape]
        return tf.ensure_shape(tf.cast(shaped, dtype), static_shape)
    return _cast_array(shaped, what, numpy_dtype(dtype))


def with_feature_axis(x: tf.Tensor, shape: Sizes) -> tf.Tensor:
    """Return `x` with a last axis of size one, if `shape` ends with one that `x` lacks."""
    lacks_last_axis = len(x.shape) == len(shape) - 1 and shape[-1] == 1
    return x[..., None] if lacks_last_axis else x


@cache
def numpy_dtype(dtype: tf.DType | str) -> np.dtype:
    """Return NumPy's dtype for one of TensorFlow's."""
    return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)


def read_input(signal: Signal, x: Data, leading: Sizes) -> tf.Tensor:
    """Return the data for one input of a model. Its first axes must have the sizes `leading`."""
    shape = (*leading, *signal.shape[len(leading) :])
    return read_array(x, f"input '{signal.name}'", shape, signal.dtype)


def read_batch(
    model: CausalModel,
    x: Data,
    mask: Data = None,
    batch_size: int | None = None,
    float64_inputs: Collection[int] = (),
) -> Batch:
    """Return a chunk in whole hops as a NumPy batch. It takes the arguments of `read_chunk`."""
    return to_batch(model, read_chunk(model, x, mask, batch_size, float64_inputs))


def read_finite_batch(
    model: CausalModel, x: Data, mask: Data = None, batch_size: int | None = None
) -> Batch:
    """Return a chunk as `read_batch` does, provided that `check_values` passes it."""
    batch = read_batch(model, x, mask, batch_size)
    check_values(model, batch)
    return batch


def read_chunk(
    model: CausalModel,
    x: Data,
    mask: Data = None,
    batch_size: int | None = None,
    float64_inputs: Collection[int] = (),
) -> Chunk:
    """Return a chunk of a model's inputs as arrays, with a mask. Its values may still be NaN.

    Args:
        model: The model that is to read the chunk.
        x: The inputs as the user gave them. Each sequence is `(batch, time, ...)`.
        mask: `(batch, time)` at the rate of the fastest input, False at the time steps to skip.
        batch_size: The batch size that the chunk must have, if that is fixed already.
        float64_inputs: The indices of the inputs that are read as float64, to keep all digits.

    Raises:
        ValueError: For a wrong shape or an unknown id.
    """
    # The first input fixes the sizes that are still free, and the others must agree with it.
    size: Any = batch_size or "batch"
    steps_by_hop: dict[Fraction, Any] = {}
    inputs: list[np.ndarray] = []
    given = model.graph.flatten_inputs(x)
    for i, signal in enumerate(model.graph.inputs):
        if i in float64_inputs:
            signal = replace(signal, dtype="float64")
        if signal.is_sequence:
            hop = signal.timing.hop
            array = read_input(signal, given[i], (size, steps_by_hop.get(hop, "time")))
            steps_by_hop[hop] = array.shape[1]
        else:
            array = read_input(signal, given[i], (size,))
        size = len(array)
        inputs.append(array)
    shape = (size, steps_by_hop[Fraction(1)])
    if 0 in shape:
        raise ValueError(f"Expected at least one row and one step. Received {shape} of them.")
    if len(steps_by_hop) > 1:
        _check_rates(model, inputs, shape[1])

    valid = np.ones(shape, bool) if mask is None else read_array(mask, "`mask`", shape, "bool")
    for signal, array in zip(model.graph.inputs, inputs, strict=True):
        if vocabulary_size(signal):
            is_read = signal.timing.at_own_rate(valid) if signal.is_sequence else ...
            check_ids(signal, array[is_read])
    model.input_masking.check_computed_ids(inputs, valid)
    return Chunk(inputs, valid)


def to_batch(model: CausalModel, chunk: Chunk) -> Batch:
    """Return a result of `read_chunk` as a batch.

    Raises:
        ValueError: For a length or a mask that splits a hop.
    """
    hop = model.clock.hop
    length = chunk.mask.shape[1]  # type: ignore[union-attr]
    if length % hop:
        raise ValueError(
            f"Expected a chunk whose length is a multiple of the model's hop, {hop}. Received "
            f"{length} steps. Keep the last {length % hop} for the next chunk."
        )
    batch = model.make_batch(chunk.inputs, chunk.mask)
    if hop > 1 and (batch.step_mask != batch.mask[..., None]).any():
        raise ValueError(
            f"Expected `mask` to skip whole hops of {hop} steps. Received one that changes within "
            "a hop. Mask all of that hop, or fill its gap."
        )
    return batch


def check_values(model: CausalModel, batch: Batch, given: slice = slice(None)) -> None:
    """Raise `ValueError` unless the model can read all of a NumPy batch.

    It cannot read NaN or infinity at an unmasked step, padding within a hop, or an unknown id.
    A message counts only the time steps that the user has just `given`.
    """
    nonfinite = find_nonfinite_steps(model, batch)
    if nonfinite is not None:
        flags = nonfinite[:, given] if nonfinite[:, given].any() else nonfinite
        raise ValueError(
            f"Expected finite inputs. Received {describe_nonfinite(flags)}. Mask those steps, "
            "as `rb.layers.MaskNaN()` at the model's start does. Nothing has changed."
        )
    masking = model.input_masking
    if masking.masks_whole_hops:
        dropped = _evaluate(model, _dropped_steps, batch)
        if dropped is not None and dropped.any():
            element, step = np.argwhere(dropped)[0]
            step = max(step - (given.start or 0), 0)
            advice = "Mask all of that hop, or fill its gap"
            if masking.shifts_outputs:
                advice = "Stream each sequence alone and `flush` it, or skip steps with `mask`"
            raise ValueError(
                f"{masking.requirement} Received padding at or beside step {step} of row "
                f"{element}. {advice}. Nothing has changed."
            )
    check_hidden_ids(model, batch)


def find_valid_hops(model: CausalModel, batch: Batch) -> np.ndarray:
    """Flag the hops of a NumPy batch that neither its mask nor the model skips."""
    if not model.input_masking.masks_whole_hops:
        return batch.mask
    return _evaluate(model, _valid_hops, batch)  # type: ignore[return-value]


def check_ids(signal: Signal, x: np.ndarray) -> None:
    """Raise `ValueError` if an input that feeds an embedding holds an id outside its range."""
    size = vocabulary_size(signal)
    if not size:
        return
    unknown = x[(x < 0) | (x >= size)]
    if unknown.size:
        raise ValueError(
            f"Expected the ids in input '{signal.name}' to lie in [0, {size}). "
            f"Received {unknown[0]}."
        )


def check_hidden_ids(model: CausalModel, batch: Batch) -> None:
    """Raise `ValueError` for an unknown id that is computed with weights, or inside a layer."""
    if not model.per_step_lookups or not batch.mask.any():
        return
    try:
        _evaluate(model, _look_up_hidden_ids, batch)
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(
            "Expected the ids that the model computes to lie in their vocabulary. Nothing has "
            f"changed. The lookup failed with: {error.message.splitlines()[-1].strip()}"
        ) from error


def find_nonfinite_steps(model: CausalModel, batch: Batch) -> np.ndarray | None:
    """Return the unmasked steps, `(batch, time)`, that hold NaN or infinity, or None if none do."""
    if all(x.dtype.kind in _ALWAYS_FINITE_KINDS or np.isfinite(x).all() for x in batch.inputs):
        return None
    nonfinite = _evaluate(model, nonfinite_steps, batch)
    return nonfinite if nonfinite is not None and nonfinite.any() else None


def find_last_steps(model: CausalModel, batch: Batch) -> np.ndarray | None:
    """Return `CausalModel.last_steps` for a NumPy batch, or None if every output is a sequence."""
    model.require_one_phase()
    if all(y.is_sequence for y in model.graph.outputs):
        return None
    return _evaluate(model, _last_steps, batch)


def describe_nonfinite(nonfinite: np.ndarray) -> str:
    """Return a phrase that says how many steps are flagged, and which is the first."""
    element, step = np.argwhere(nonfinite)[0]
    return (
        f"NaN or infinity in {nonfinite.sum()} unmasked step(s), first at row {element}, "
        f"step {step}"
    )


def read_target(
    model: CausalModel,
    output: Signal,
    y: Any,
    what: str,
    batch: Batch,
    last_steps: Mask,
    hops_seen: Any = 0,
) -> np.ndarray:
    """Return the targets of one output as a batch holds them, with NaN where there is none.

    Args:
        model: The model that reads the batch.
        output: The output that the targets are for.
        y: The targets, shaped like the output, or None. Those of the warm-up may be left out.
        what: What an error message calls them.
        batch: The inputs that go with the targets.
        last_steps: `(batch, hops)`, True where the target of an output without a time axis stands.
        hops_seen: `(batch, 1)`, the number of hops that came before the batch.
    """
    batch_size, hops = batch.mask.shape
    dtype = accumulation_dtype(output.dtype)
    shape: Shape
    if not output.is_sequence:
        shape = (batch_size, *output.step_shape)
        array = read_array(np.full(shape, np.nan) if y is None else y, what, shape, dtype)
        targets = np.full((batch_size, hops, *array.shape[1:]), np.nan, array.dtype)
        targets[last_steps] = array
        return targets

    length = hops * model.clock.steps_per_hop(output.timing)
    # A look-ahead makes an output late, but its targets still come with the inputs.
    on_time = output.timing._replace(start=output.timing.start - output.timing.look_ahead)
    left_out = int(model.warm_up_steps(batch, replace(output, timing=on_time), hops_seen))
    if left_out and (y is None or np.shape(y)[1:2] == (length,)):
        left_out = 0
    if left_out:
        what = f"{what}, unless it has all {length} time steps with those of the warm-up, to be"
    shape = (batch_size, length - left_out, *output.step_shape)
    targets = read_array(np.full(shape, np.nan) if y is None else y, what, shape, dtype)
    if left_out:
        warm_up = np.full((batch_size, left_out, *output.step_shape), np.nan, targets.dtype)
        targets = np.hstack([warm_up, targets])
    return model.clock.fold(targets, output.timing)


def _check_rates(model: CausalModel, inputs: Arrays, length: int) -> None:
    """Refuse sequences at different rates that do not span the same time."""
    fastest = next(x for x in model.sequence_inputs if x.timing.hop == 1)
    for signal, x in zip(model.graph.inputs, inputs, strict=True):
        hop = signal.timing.hop
        if signal.is_sequence and x.shape[1] * hop != length:
            raise ValueError(
                f"Expected {hop} steps of input '{fastest.name}' for each step of '{signal.name}'. "
                f"Received {length} and {x.shape[1]}. Cut both at the same time."
            )


def _has_shape(actual: Shape, expected: Sizes) -> bool:
    """Return whether the ranks agree, and so do the sizes that both shapes fix."""
    for size, expected_size in zip(actual, expected, strict=False):
        if size != expected_size and size is not None and isinstance(expected_size, int):
            return False
    return len(actual) == len(expected)


def _as_numeric_array(x: object, what: str, dtype: object) -> np.ndarray:
    """Return `x` as an array of numbers. Anything passes for an input of strings."""
    try:
        array = np.asarray(x)
    except ValueError:
        # Sequences of unequal length are reported below, as an array of objects.
        array = np.asarray(None)
    if not np.can_cast(array.dtype, float, "same_kind") and dtype != "string":
        raise ValueError(
            f"Expected {what} to be an array of numbers; `rb.pad` makes one from unequal "
            f"sequences. Received {type(x).__name__} of dtype {array.dtype}."
        )
    return array


def _cast_array(array: np.ndarray, what: str, dtype: np.dtype) -> np.ndarray:
    """Cast an array. A cast to integers must change no value."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind in "iu" and not np.array_equal(cast, array):
        raise ValueError(f"Expected {what} to hold integers. Received {array[cast != array][0]}.")
    return cast


def _evaluate(
    model: CausalModel, function: Callable[[CausalModel, Batch], Mask], batch: Batch
) -> np.ndarray | None:
    """Return a mask of a NumPy batch. The function is traced, as eager operations are slow."""
    batch = Batch(batch.inputs, batch.masks)

    def trace() -> _compat.FlatFunction:
        specs = batch.map(lambda x: tf.TensorSpec((None, None, *x.shape[2:]), x.dtype))
        return _compat.trace_flat(partial(function, model), [specs], serial=True)

    run = model.mask_traces.get((function, *(x.dtype for x in batch.inputs)), trace)
    results = run(*batch.flatten())
    return results[0].numpy() if results else None


def _last_steps(model: CausalModel, batch: Batch) -> tf.Tensor:
    return model.last_steps(batch.zero_masked_inputs())


def _look_up_hidden_ids(model: CausalModel, batch: Batch) -> tf.Tensor:
    """Run each valid time step as a sequence of its own, so that an unknown id raises."""
    positions = tf.where(model.clock.unfold(batch.step_mask, Timing()))
    signals = model.graph.inputs
    inputs = []
    for signal, x in zip(signals, batch.unfolded_inputs(signals, model.clock), strict=True):
        if signal.is_sequence:
            own_positions = [positions[:, 0], signal.timing.chunk_steps(positions[:, 1])]
            inputs.append(tf.gather_nd(x, tf.stack(own_positions, axis=1))[:, None])
        else:
            inputs.append(tf.gather(x, positions[:, 0]))
    outputs = model.input_masking.run_lookups(inputs, model.per_step_lookups)
    # TensorFlow would leave out a lookup on which no result depends.
    return tf.stack([tf.reduce_any(tf.cast(y, tf.bool)) for y in outputs])


def _valid_hops(model: CausalModel, batch: Batch) -> tf.Tensor:
    return model.input_masking.add_model_masks(batch).mask


def _dropped_steps(model: CausalModel, batch: Batch) -> Mask:
    return model.input_masking.dropped_steps(batch)
