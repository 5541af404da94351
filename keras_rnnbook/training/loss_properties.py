"""Over what a loss or a metric may be split, as found by trying it on made-up numbers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from operator import and_
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook.ops import accumulation_dtype

Sizes = tuple[int | None, ...]
_STEPS = 16
_LONGEST, _VALUES = 2**14, 2**18  # of the row on which a loss shows a warm-up


class LossProperties(NamedTuple):
    shaped: bool = False  # It gives a value for each step,
    stepwise: bool = False  # which depends on no other step,
    timeless: bool = False  # nor on the step's number,
    additive: bool = False  # and is a sum over the step's values.
    any_length: bool = False  # It takes sequences of any length.
    by_row: bool = False  # It treats each row alone.
    pooled: bool = False  # It takes no notice of where one row ends and the next begins.
    flat: bool = False  # It gives one number, whatever the order and the shape of the values.
    takes_nan: bool = False  # It has its own way with a missing target.
    own_length: bool = False  # Its targets need not be as long as the outputs, as in CTC.


def values(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """The loss before its reduction."""
    dtype = accumulation_dtype(tf.float64 if loss.dtype == "float64" else y_pred.dtype)
    y, y_pred = tf.cast(y, dtype), _compat.map_prediction(lambda x: tf.cast(x, dtype), y_pred)
    plain = loss.call(y, y_pred)
    if not _checks.is_user_defined(type(loss).__call__):
        return plain
    unreduced = _compat.view_of(loss, reduction=None)
    return _compat.set_mask(tf.cast(unreduced(y, y_pred), dtype), _compat.get_mask(plain))


def is_users_loss(loss: keras.Loss) -> bool:
    return _checks.is_user_defined(type(loss)) or _checks.is_user_defined(
        getattr(loss, "fn", type(loss))
    )


def is_mean(loss: keras.Loss) -> bool:
    return loss.reduction not in ("sum", "none", None)


@lru_cache(256)
def anatomy(loss: keras.Loss, target: Sizes, output: Sizes) -> LossProperties | None:
    """None if the loss does not run on made-up numbers."""

    sizes: list[tuple[int, int | None]] = [(2, _STEPS), (output[0] or 2, None)]

    def examine() -> LossProperties | None:
        for rows, steps in sizes:
            try:
                with verification.sandbox(None):
                    found = _examine(loss, target, output, rows, steps, None)
            except Exception:  # It may need the sizes that it is used on.
                continue
            # Many a loss skips targets with such a mark, and divides by the number of the rest.
            for mark in verification.MISSING_VALUE_MARKERS:
                with suppress(Exception), verification.sandbox(None):
                    marked = _examine(loss, target, output, rows, steps, mark)
                    found = LossProperties(*map(and_, found, marked._replace(takes_nan=True)))
            return found
        return None

    return verification.run_isolated(examine)


def _examine(
    loss: keras.Loss, target: Sizes, output: Sizes, rows: int, steps: int | None, mark: int | None
) -> LossProperties:
    generator, rank = np.random.default_rng(0), max(len(output) - 1, 1)

    def draw(rows: int, steps: int | None) -> list[np.ndarray]:
        leading = [rows, steps] if steps and rank > 1 else [rows]
        shapes = [[*leading, *(n or 3 for n in x[len(leading) :])] for x in (target, output)]
        y, p = (generator.uniform(0.1, 0.9, shape).astype("float32") for shape in shapes)
        if y.size != p.size:
            return [y.round(), p]  # class numbers
        if mark is not None:
            y[0].flat[::3] = mark
        return [y, p]

    def each(y: np.ndarray, p: np.ndarray) -> np.ndarray:
        return np.asarray(values(loss, y, tf.constant(p)))

    def whole(y: np.ndarray, p: np.ndarray, weights: np.ndarray | None = None) -> float:
        return float(np.sum(loss(tf.constant(y), tf.constant(p), weights)))

    def reduced(x: Any) -> float:
        return float(np.mean(x) if is_mean(loss) else np.sum(x))

    y, p = draw(rows, steps)
    own, leading = each(y, p), p.shape[:rank]
    shaped = own.shape[:rank] == leading

    def is_local() -> bool:
        """Some steps keep their values among other steps, and among more of them."""
        at: Any = (0, *(slice(0, n, 2) for n in leading[1:]))
        others = draw(rows + 1, steps + 1) if steps else draw(rows, steps)
        others[0][at], others[1][at] = y[at], p[at]
        return _close(each(*others)[at], own[at])

    def positions() -> tuple[bool, bool]:
        """Whether a step's value is free of the row's length, and of the step's own number."""
        if rank == 1:
            return True, True
        length, more = p.shape[1], min(_VALUES // p[0, 0].size, _LONGEST)
        with suppress(Exception):  # It may not take so many steps.
            order = np.append(np.arange(length), generator.integers(0, length, more))
            found = each(y[:, order], p[:, order])
            return _close(found[:, :length], own), _close(found, own[:, order])
        y_next, p_next, expected = (np.roll(x, 1, axis=1) for x in (y, p, own))
        return True, _close(each(y_next, p_next), expected)

    def follows_call() -> bool:
        """An override of `__call__` may do more than change each value."""
        weights = generator.uniform(0.5, 2, own.shape).astype("float32")
        mean = weights.mean() if loss.reduction == "mean_with_sample_weight" else 1
        return _close(whole(y, p, weights), reduced(own * weights) / mean)

    def is_additive() -> bool:
        some = generator.random(p.shape) < 0.5
        halves = (each(np.where(kept, y, 1), np.where(kept, p, 1)) for kept in (some, ~some))
        return _close(sum(halves), own + each(np.ones_like(y), np.ones_like(p)))

    overridden = _checks.is_user_defined(type(loss).__call__)
    local = shaped and is_local() and (not overridden or _holds(follows_call))
    stepwise, timeless = positions() if local else (False, False)
    total, gapped = whole(y, p), y.copy()
    gapped.flat[0] = np.nan

    def is_by_row() -> bool:
        """One that has itself reduced over rows may weigh them by their values."""
        alone = [*map(whole, y[:, None], p[:, None])]
        return own.shape[:1] == (rows,) and _close(reduced(alone), total)

    def is_pooled() -> bool:
        return _close(whole(*(x.reshape(1, -1, *x.shape[2:]) for x in (y, p))), total)

    def is_flat() -> bool:
        order = generator.permutation(p.size)
        return _close(whole(*(as_column(x.ravel()[order], x.ndim) for x in (y, p))), total)

    return LossProperties(
        shaped=shaped,
        stepwise=stepwise,
        timeless=timeless,
        any_length=steps is not None,
        additive=stepwise and y.shape == p.shape and (mark is not None or _holds(is_additive)),
        by_row=_holds(is_by_row),
        pooled=_holds(is_pooled),
        flat=not own.shape and y.shape == p.shape and _holds(is_flat),
        # Keras's own take none, and TensorFlow would log the attempt.
        takes_nan=is_users_loss(loss) and _holds(lambda: bool(np.isfinite(whole(gapped, p)))),
        own_length=not shaped
        and rank > 1
        and _holds(lambda: bool(np.isfinite(whole(y[:, :3], p)))),
    )


@lru_cache(256)
def is_elementwise(metric: keras.Metric, width: int) -> bool:
    """Whether it gives the same if each of a step's values is a step of its own."""
    y, p = np.random.default_rng(0).uniform(0, 1, (2, 32, width or 3)).astype("float32")
    y = y.round()
    return _agree(metric, [(y, p)], [(y.reshape(-1, 1), p.reshape(-1, 1))])


def is_stepwise(metric: keras.Metric, target: Sizes, output: Sizes, sums: bool) -> bool:
    """Whether steps of these shapes may be rows to it; with `sums`, also a few at a time."""
    generator, leading = np.random.default_rng(0), (4, 7)
    p, y = (generator.uniform(0.1, 0.9, [*leading, *(n or 3 for n in x)]) for x in (output, target))
    if y.size != p.size and y.size == np.prod(p.shape[:-1]):
        right = p.argmax(-1).reshape(y.shape)  # class numbers
    else:
        right = p.round() if y.shape == p.shape else y
    # Some rows are all right and the others nearly, as a count of whole sentences needs.
    right[2:, 1::3] = (
        np.roll(right, 1, axis=1)[2:, 1::3] if y.size != p.size else y[2:, 1::3].round()
    )
    y, p = right.astype("float32"), p.astype("float32")
    rows = tuple(x.reshape(-1, *(x.shape[2:] or [1] * (p.ndim == 2))) for x in (y, p))
    pieces = [tuple(x[at] for x in rows) for at in (np.s_[:5], np.s_[5:])] if sums else [rows]
    return _agree(metric, [(y, p)], pieces)


def heeds_weights(metric: keras.Metric, target: Sizes, output: Sizes) -> bool:
    """Whether it leaves out a row whose weight is zero."""
    generator = np.random.default_rng(0)
    y, p = (generator.uniform(0.1, 0.9, [9, *(n or 3 for n in x)]) for x in (target, output))
    y, p, kept = y.round().astype("float32"), p.astype("float32"), np.arange(9) % 3 > 0
    blank = [(x.T * kept).T for x in (y, p)]
    return _agree(metric, [(y[kept], p[kept])], [(*blank, kept.astype("float32"))])


def _agree(metric: keras.Metric, *ways: list[Any]) -> bool:
    """Whether it comes to one finite result by two series of updates. Its own state stays."""

    def result(updates: list[Any]) -> np.ndarray:
        if not isinstance(metric, keras.metrics.MeanMetricWrapper):
            return updated(_fresh(metric), updates)
        with verification.sandbox(None):  # The function that it wraps may have no config.
            metric.reset_state()
            return updated(metric, updates)

    def updated(own: keras.Metric, updates: list[Any]) -> np.ndarray:
        for update in updates:
            own.update_state(*map(tf.constant, update))
        return np.asarray(keras.tree.flatten(own.result()))

    def agree() -> bool:
        with _compat.inline_functions(False):  # Some metrics vectorise, and would warn.
            first, second = map(result, ways)
        return _close(first, second) and bool(np.isfinite(first).all())

    return verification.run_isolated(lambda: _holds(agree))


def as_column(x: Any, rank: int) -> tf.Tensor:
    """A vector's values as steps of one value each, or as rows if the rank has no steps."""
    return tf.reshape(x, [*[1] * (rank - 2), -1, *[1] * (rank > 1)])


def _fresh(metric: keras.Metric) -> keras.Metric:
    takes_config = inspect.signature(type(metric)).parameters
    return type(metric).from_config(metric.get_config() if takes_config else {})


def _close(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, 1e-4, 1e-6, equal_nan=True))


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception:  # The loss does not take such arguments.
        return False
