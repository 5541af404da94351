"""Runs NumPy code on the tensors of a trace, so that a file gets the very rules of a feed."""

import math
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import numpy as np
import tensorflow as tf

_UFUNCS: dict[np.ufunc, Callable[..., tf.Tensor]] = {
    **{np.add: tf.add, np.subtract: tf.subtract, np.multiply: tf.multiply, np.divide: tf.divide},
    **{np.power: tf.pow, np.sqrt: tf.sqrt, np.negative: tf.negative, np.absolute: tf.abs},
    **{np.maximum: tf.maximum, np.minimum: tf.minimum, np.equal: tf.equal},
    **{np.not_equal: tf.not_equal, np.less: tf.less, np.less_equal: tf.less_equal},
    **{np.greater: tf.greater, np.greater_equal: tf.greater_equal, np.isnan: tf.math.is_nan},
    **{np.isfinite: tf.math.is_finite, np.invert: tf.logical_not},
    **{np.bitwise_and: tf.logical_and, np.bitwise_or: tf.logical_or},
}


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor of known shape, with as much of an array's behaviour as a feed needs."""

    def __init__(self, value: tf.Tensor) -> None:
        self.value, self.shape = value, tuple(value.shape)
        self.dtype, self.ndim = np.dtype(value.dtype.as_numpy_dtype), len(self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *xs: Any, out: Any = None) -> "Traced":
        kinds = [type(x) if type(x) in (int, float) else x.dtype for x in xs]
        return Traced(_UFUNCS[ufunc](*map(tensor, xs, ufunc.resolve_dtypes((*kinds, None)))))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> "Traced":
        return Traced(_FUNCTIONS[function](*args, **kwargs))

    def __bool__(self) -> bool:
        raise TypeError("A trace cannot branch on the values of an array.")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Traced":
        return Traced(_taken(self.value, self._places()[key]))

    def __setitem__(self, key: Any, x: Any) -> None:
        places = self._places()
        given = _broadcast(tensor(x, self.dtype), shape := places[key].shape)
        places[key] = places.size + np.arange(math.prod(shape)).reshape(shape)
        if places.min() < places.size:
            self.value = _taken(tf.concat([_flat(self.value), _flat(given)], 0), places)
        else:
            self.value = _taken(given, places - places.size)

    def astype(self, dtype: Any) -> "Traced":
        return Traced(tensor(self, dtype))

    def copy(self) -> "Traced":
        return Traced(self.value)

    def reshape(self, *shape: Any) -> "Traced":
        return Traced(_taken(self.value, self._places().reshape(*shape)))

    def _reduce(self, f: Any, axis: int | None = None, keepdims: bool = False) -> "Traced":
        counts = f is tf.reduce_sum and self.dtype == bool
        x = self.astype(int) if counts else self
        if axis is not None and self.shape[axis] == 1:
            return x if keepdims else x.reshape(np.delete(self.shape, axis))
        return Traced(f(x.value, axis, keepdims))

    any, all = partialmethod(_reduce, tf.reduce_any), partialmethod(_reduce, tf.reduce_all)
    min, max = partialmethod(_reduce, tf.reduce_min), partialmethod(_reduce, tf.reduce_max)
    sum = partialmethod(_reduce, tf.reduce_sum)

    def _places(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)


def tensor(x: Any, dtype: Any = None) -> tf.Tensor:
    if isinstance(x, Traced):
        return x.value if dtype is None else tf.cast(x.value, np.dtype(dtype))
    return tf.constant(np.asarray(x, dtype))


def _taken(x: tf.Tensor, places: np.ndarray) -> tf.Tensor:
    if np.array_equal(places.ravel(), np.arange(x.shape.num_elements())):
        return x if x.shape == places.shape else tf.reshape(x, places.shape)
    return tf.gather(_flat(x), places.astype(np.int32))


def _broadcast(x: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return _taken(x, np.broadcast_to(np.arange(x.shape.num_elements()).reshape(x.shape), shape))


def _common(*xs: Any) -> list[tf.Tensor]:
    dtype = np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in xs))
    return [tensor(x, dtype) for x in xs]


_flat = partial(tf.reshape, shape=[-1])
_FUNCTIONS: dict[Any, Callable[..., tf.Tensor]] = {
    np.where: lambda condition, a, b: tf.where(tensor(condition), *_common(a, b)),
    np.concatenate: lambda xs, axis: tf.concat([x for x in _common(*xs) if x.shape[axis]], axis),
    np.empty: tf.zeros,
    np.isin: lambda x, among: tf.reduce_any(tf.equal(*_common(x[..., None], among)), -1),
}
