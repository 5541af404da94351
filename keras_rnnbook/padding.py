"""From lists of sequences of unequal lengths to padded arrays and batches."""

import math
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any, Literal, TypeGuard

import keras
import narwhals as nw
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Arrays, Data, Nested
from keras_rnnbook.data import frames

_NO_EXAMPLE = -1  # fills up the indices of the last batch
_SEED_LIMIT = 2**31
_PREFETCHED_BATCHES = 2


def pad(
    sequences: Iterable[ArrayLike],
    *,
    side: Literal["right", "left"] = "right",
    value: float | None = None,
) -> np.ndarray:
    """Pad sequences of unequal lengths to the longest, and stack them.

    Token ids and labels (one integer for each time step) are padded with 0, for
    `Embedding(mask_zero=True)`. Anything else becomes floating point and is padded with NaN, for
    `rb.layers.MaskNaN`.

    Args:
        sequences: A list of `(time, ...)` arrays, lists or data frames, or a ragged tensor.
        side: Where the padding goes, "right" or "left".
        value: Another value to pad with.

    Returns:
        An array of shape `(count, longest, ...)`.

    Raises:
        ValueError: If there are no sequences, if one does not hold numbers, or if their shapes
            differ after the time axis.

    Examples:
        >>> rb.pad([[5, 6, 7], [8]])
        array([[5, 6, 7],
               [8, 0, 0]])
        >>> rb.pad([np.ones((3, 2)), np.ones((1, 2))])[1, :, 0]
        array([ 1., nan, nan], dtype=float32)
    """
    _checks.choice("side", side, ("right", "left"))
    return _pad_and_stack(_read_column(sequences, "sequences", min_rank=1), side, value)


def batches(
    sequences: Data,
    targets: Data = None,
    batch_size: int = 32,
    *,
    shuffle: bool | None = None,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Make a dataset for `fit` whose batches hold similar lengths, padded as by `rb.pad`.

    Args:
        sequences: A list of `(time, ...)` sequences. For several inputs, a tuple or a dictionary
            of such lists, or a list of them where that cannot be taken for one input.
        targets: One label, vector or sequence for each sequence, nested likewise for several
            outputs.
        batch_size: The number of sequences in each batch but the last.
        shuffle: Group by length and use a new order in each epoch. It is the default when there
            are targets. Otherwise the order is kept, so that predictions line up.
        seed: Fixes the order of a shuffled dataset.

    Returns:
        A dataset of inputs, or of pairs of inputs and targets. Each sequence in it has the shape
        `(batch, longest in the batch, ...)`.

    Raises:
        ValueError: If the lists differ in length, or if `rb.pad` would refuse one of them.

    Examples:
        >>> data = rb.batches([[1, 2, 3], [4], [5, 6]], [0, 1, 0], batch_size=2, shuffle=False)
        >>> [tuple(x.shape) for x, y in data]
        [(2, 3), (1, 2)]
    """
    batch_size = _checks.integer("batch_size", batch_size)
    columns, structure = _read_columns(sequences, targets)
    lengths = np.array([len(x) if x.ndim else 0 for x in columns[0]])
    batch_count = math.ceil(len(lengths) / batch_size)
    generator = np.random.default_rng(np.random.randint(_SEED_LIMIT) if seed is None else seed)
    if shuffle is None:
        shuffle = targets is not None
    dtypes = [column[0].dtype for column in columns]
    shapes = [_batch_shape(column) for column in columns]

    def plan_epoch() -> np.ndarray:
        """Return the indices of the examples in each batch, `(batch_count, batch_size)`."""
        order = np.arange(len(lengths))
        if shuffle:
            order = np.lexsort((generator.random(len(lengths)), lengths))  # Ties fall at random.
        filling = [_NO_EXAMPLE] * (batch_count * batch_size - len(order))
        plan = np.append(order, filling).reshape(batch_count, batch_size)
        if shuffle:
            plan = generator.permutation(plan)
        return plan.astype(np.int64)

    def gather(indices: np.ndarray) -> Arrays:
        indices = indices[indices != _NO_EXAMPLE]
        return [_pad_and_stack([column[i] for i in indices]) for column in columns]

    @tf.autograph.experimental.do_not_convert
    def start_epoch(_: tf.Tensor) -> tf.data.Dataset:
        plan = tf.numpy_function(plan_epoch, [], tf.int64)
        return tf.data.Dataset.from_tensor_slices(tf.ensure_shape(plan, (batch_count, batch_size)))

    @tf.autograph.experimental.do_not_convert
    def load_batch(indices: tf.Tensor) -> Nested[tf.Tensor]:
        tensors = tf.nest.flatten(tf.numpy_function(gather, [indices], dtypes))
        tensors = [tf.ensure_shape(x, shape) for x, shape in zip(tensors, shapes, strict=True)]
        return tf.nest.map_structure(lambda column: tensors[column], structure)

    # `from_generator` would set the process's allocator to a mode that slows training.
    dataset = tf.data.Dataset.range(1).flat_map(start_epoch).map(load_batch)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(batch_count))
    return _compat.without_autotuning(dataset.prefetch(_PREFETCHED_BATCHES))


def _read_columns(sequences: Any, targets: Any) -> tuple[list[Arrays], Nested[int]]:
    """Return one column for each input and target, and their indices, nested as a batch is.

    A column is a list with one array for each example.
    """
    columns: list[Arrays] = []

    def collect(part: Any, name: str) -> Nested[int]:
        if isinstance(part, dict):
            return {key: collect(value, name) for key, value in part.items()}
        if isinstance(part, tuple):
            return tuple(collect(value, name) for value in part)
        columns.append(_read_column(part, name, min_rank=0))
        return len(columns) - 1

    target_count = len(targets) if _is_column(targets) else None
    structure = collect(_split_if_several(sequences, target_count), "sequences")
    if targets is not None:
        structure = (structure, collect(_split_if_several(targets, len(columns[0])), "targets"))
    elif isinstance(structure, tuple):
        structure = (structure,)  # Keras would read a bare tuple as inputs and targets.
    sizes = [len(column) for column in columns]
    if len(set(sizes)) != 1:
        raise ValueError(
            "Expected as many targets as sequences, in every list. Received lists of lengths "
            f"{sizes}. Pass several inputs or outputs as a tuple."
        )
    return columns, structure


def _split_if_several(given: Any, example_count: int | None) -> Any:
    """Return a list of several columns as a tuple, and anything else as it is.

    Keras takes several inputs as a list too. A list that could be either is taken for one column,
    unless only the other reading gives `example_count` examples.
    """
    if not isinstance(given, list) or not all(map(_is_column, given)):
        return given
    item_sizes = {len(item) for item in given}
    if len(item_sizes) != 1:
        return given
    with suppress(ValueError):  # Then it cannot be one column.
        items_are_vectors = _read_column(given, "", min_rank=0)[0].ndim == 1
        if items_are_vectors or example_count == len(given) or example_count not in item_sizes:
            return given
    return tuple(given)


def _is_column(x: object) -> TypeGuard[Sized]:
    return isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim > 0)


def _read_column(items: Any, name: str, min_rank: int) -> Arrays:
    """Return the items as arrays with one dtype, and with one shape after their first axis."""
    if isinstance(items, tf.RaggedTensor | tf.Tensor):
        items = items.numpy()
    if isinstance(items, Iterable):
        items = _read_frames(items, name)
    try:
        arrays = [np.asarray(x.tolist() if _is_object_array(x) else x) for x in items]
    except (TypeError, ValueError) as error:
        raise ValueError(f"Expected `{name}` to be a list of arrays. {error}") from error
    if not arrays:
        raise ValueError(f"Expected `{name}` to hold at least one item. Received none.")

    # An empty list has no dtype or width, so it takes those of the first item that is not empty.
    first = next((x for x in arrays if x.size), arrays[0])
    step_shape = first.shape[1:]
    arrays = [x if x.size else np.zeros((0, *step_shape), first.dtype) for x in arrays]
    for index, x in enumerate(arrays):
        if x.dtype.kind not in "biuf":
            raise ValueError(f"Expected numbers in `{name}`. Item {index} has dtype {x.dtype}.")
        if x.ndim < min_rank or x.ndim != first.ndim or x.shape[1:] != step_shape:
            raise ValueError(
                f"Expected every item of `{name}` to have shape {('time', *step_shape)}. "
                f"Item {index} has shape {x.shape}."
            )
    are_ids = first.ndim <= 1 and all(x.dtype.kind != "f" for x in arrays)
    dtype = np.int64 if are_ids else keras.config.floatx()
    return [x.astype(dtype) for x in arrays]


def _read_frames(items: Iterable[Any], name: str) -> list[Any]:
    """Replace each data frame by an array, with its columns in the order of the first frame."""
    result = list(items)
    column_names: list[str] = []
    for index, item in enumerate(result):
        if isinstance(item, np.ndarray | list | int | float | np.generic):
            continue
        description = f"item {index} of `{name}`"
        frame = frames.to_narwhals(item, description)
        if not isinstance(frame, nw.DataFrame):
            continue
        column_names = column_names or list(map(str, frame.columns))
        if len(frame.columns) == len(column_names):
            frame = frames.select_columns(frame, description, column_names)
        result[index] = frame.to_numpy()
    return result


def _is_object_array(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _batch_shape(column: Arrays) -> tuple[int | None, ...]:
    """Return the shape of a column's batches. The length is known only if all items share it."""
    shape = column[0].shape
    if all(x.shape == shape for x in column):
        return (None, *shape)
    return (None, None, *shape[1:])


def _pad_and_stack(arrays: Arrays, side: str = "right", value: float | None = None) -> np.ndarray:
    first = arrays[0]
    if first.ndim == 0:
        return np.stack(arrays)
    if value is None:
        value = np.nan if first.dtype.kind == "f" else 0
    longest = max(map(len, arrays))
    shape = (len(arrays), longest, *first.shape[1:])
    stacked = np.full(shape, value, np.result_type(first.dtype, value))
    for padded, x in zip(stacked, arrays, strict=True):
        start = 0 if side == "right" else longest - len(x)
        padded[start : start + len(x)] = x
    return stacked
