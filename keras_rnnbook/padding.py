"""From lists of unequal sequences to arrays and batches."""

from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any, TypeGuard

import keras
import narwhals as nw
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike, Arrays, Data, Nested
from keras_rnnbook.data import frames


def pad(
    sequences: Iterable[ArrayLike], *, side: str = "right", value: float | None = None
) -> np.ndarray:
    """Stacks sequences of unequal lengths as `(count, longest, ...)`.

    Token ids and labels (one integer a step) are padded with 0, for `Embedding(mask_zero=True)`.
    Anything else becomes floating point and is padded with NaN, for `rb.layers.MaskNaN`.

    Args:
        sequences: A list of `(time, ...)` arrays, lists or data frames, or a ragged tensor.
        side: Where the padding goes, "right" or "left".
        value: Another value to pad with.

    >>> rb.pad([[5, 6, 7], [8]])
    array([[5, 6, 7],
           [8, 0, 0]])
    >>> rb.pad([np.ones((3, 2)), np.ones((1, 2))])[1, :, 0]
    array([ 1., nan, nan], dtype=float32)
    """
    _checks.choice("side", side, ("right", "left"))
    return _stack(_arrays(sequences, "sequences", least_rank=1), side, value)


def batches(
    sequences: Data,
    targets: Data = None,
    batch_size: int = 32,
    *,
    shuffle: bool | None = None,
    seed: int | None = None,
) -> tf.data.Dataset:
    """A dataset for `fit` of batches padded as by `rb.pad`, each of similar lengths.

    Args:
        sequences: A list of sequences; for several inputs, a tuple or dictionary of such lists, or
            a list of them where that cannot be taken for one input.
        targets: One label, vector or sequence for each, nested likewise for several outputs.
        shuffle: Group by length and draw a new order in each epoch. It is the default when there
            are targets. Otherwise the order is kept, so that predictions line up.

    >>> data = rb.batches([[1, 2, 3], [4], [5, 6]], [0, 1, 0], batch_size=2, shuffle=False)
    >>> [tuple(x.shape) for x, y in data]
    [(2, 3), (1, 2)]
    """
    batch_size = _checks.integer("batch_size", batch_size)
    columns: list[Arrays] = []

    def collect(part: Any, name: str) -> Nested[int]:
        if isinstance(part, dict):
            return {key: collect(value, name) for key, value in part.items()}
        if isinstance(part, tuple):
            return tuple(collect(value, name) for value in part)
        columns.append(_arrays(part, name, least_rank=0))
        return len(columns) - 1

    layout = collect(
        _as_tuple(sequences, len(targets) if _is_column(targets) else None), "sequences"
    )
    if targets is not None:
        layout = (layout, collect(_as_tuple(targets, len(columns[0])), "targets"))
    elif isinstance(layout, tuple):
        layout = (layout,)  # Keras would read a bare tuple as inputs and targets.
    if len({len(column) for column in columns}) != 1:
        raise ValueError(
            "Expected as many targets as sequences, in every list. Received lists of lengths "
            f"{[len(column) for column in columns]}. Pass several inputs or outputs as a tuple."
        )
    lengths = np.array([len(x) if x.ndim else 0 for x in columns[0]])
    count = -(-len(lengths) // batch_size)
    random = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
    shuffle = targets is not None if shuffle is None else shuffle

    def epoch() -> np.ndarray:
        """The rows of each batch, with -1 filling the last."""
        order = np.arange(len(lengths))
        if shuffle:
            order = np.lexsort((random.random(len(lengths)), lengths))
        table = np.append(order, [-1] * (count * batch_size - len(order))).reshape(count, -1)
        return (random.permutation(table) if shuffle else table).astype(np.int64)

    def stacks(rows: np.ndarray) -> Arrays:
        return [_stack([column[row] for row in rows[rows >= 0]]) for column in columns]

    # A column's first axis is known only if all its items agree on it.
    shapes = [
        c[0].shape if len({x.shape for x in c}) == 1 else (None, *c[0].shape[1:]) for c in columns
    ]

    def batch(rows: tf.Tensor) -> Nested[tf.Tensor]:
        flat = tf.numpy_function(stacks, [rows], [column[0].dtype for column in columns])
        flat = [
            tf.ensure_shape(x, (None, *s))
            for x, s in zip(tf.nest.flatten(flat), shapes, strict=True)
        ]
        return tf.nest.map_structure(flat.__getitem__, layout)

    def tables(_: tf.Tensor) -> tf.data.Dataset:
        table = tf.ensure_shape(tf.numpy_function(epoch, [], tf.int64), (count, batch_size))
        return tf.data.Dataset.from_tensor_slices(table)

    # Not `from_generator`, which sets the process's allocator to a mode that slows training.
    plain = tf.autograph.experimental.do_not_convert
    dataset = tf.data.Dataset.range(1).flat_map(plain(tables)).map(plain(batch))
    return dataset.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)


def _as_tuple(given: Any, count: int | None) -> Any:
    """Keras takes several inputs as a list too. Here one is a column of `count`, if it can be."""
    if not isinstance(given, list) or not all(map(_is_column, given)):
        return given
    if len(sizes := set(map(len, given))) != 1:
        return given
    with suppress(ValueError):
        flat = _arrays(given, "", least_rank=0)[0].ndim == 1
        if flat or count == len(given) or count not in sizes:
            return given
    return tuple(given)


def _is_column(x: Any) -> TypeGuard[Sized]:
    return isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim > 0)


def _arrays(items: Any, name: str, least_rank: int) -> Arrays:
    """Checks the items, and gives them one dtype and one shape after their first axis."""
    items = items.numpy() if isinstance(items, tf.RaggedTensor | tf.Tensor) else items
    items = _matched(items, name) if isinstance(items, Iterable) else items
    try:
        arrays = [np.asarray(x.tolist() if _is_object(x) else x) for x in items]
    except (TypeError, ValueError) as error:
        raise ValueError(f"Expected `{name}` to be a list of arrays. {error}") from error
    if not arrays:
        raise ValueError(f"Expected `{name}` to hold at least one item. Received none.")
    # An empty list has no dtype or width of its own.
    model = next((x for x in arrays if x.size), arrays[0])
    arrays = [x if x.size else np.zeros((0, *model.shape[1:]), model.dtype) for x in arrays]
    for i, x in enumerate(arrays):
        if x.dtype.kind not in "biuf":
            raise ValueError(f"Expected numbers in `{name}`. Item {i} has dtype {x.dtype}.")
        if x.ndim < least_rank or x.ndim != model.ndim or x.shape[1:] != model.shape[1:]:
            raise ValueError(
                f"Expected every item of `{name}` to have shape {('time', *model.shape[1:])}. "
                f"Item {i} has shape {x.shape}."
            )
    ids = model.ndim <= 1 and all(x.dtype.kind != "f" for x in arrays)
    return [x.astype(np.int64 if ids else keras.config.floatx()) for x in arrays]


def _matched(items: Iterable[Any], name: str) -> list[Any]:
    """Frames with the same columns, all in the order of the first."""
    matched, names = list(items), list[str]()
    for i, item in enumerate(matched):
        what = f"item {i} of `{name}`"
        plain = isinstance(item, np.ndarray | list | int | float | np.generic)
        if not plain and isinstance(frame := frames.table(item, what), nw.DataFrame):
            names = names or list(map(str, frame.columns))
            if len(frame.columns) == len(names):
                frame = frames.by_name(frame, what, names)
            matched[i] = frame.to_numpy()
    return matched


def _is_object(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _stack(arrays: Arrays, side: str = "right", value: float | None = None) -> np.ndarray:
    first = arrays[0]
    if not first.ndim:
        return np.stack(arrays)
    if value is None:
        value = np.nan if first.dtype.kind == "f" else 0
    longest = max(map(len, arrays))
    shape = (len(arrays), longest, *first.shape[1:])
    stack = np.full(shape, value, np.result_type(first.dtype, value))
    for row, x in zip(stack, arrays, strict=True):
        start = 0 if side == "right" else longest - len(x)
        row[start : start + len(x)] = x
    return stack
