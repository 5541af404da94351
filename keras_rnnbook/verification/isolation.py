"""Runs a user's code on made-up numbers, and leaves no trace of it.

Whatever the library derives from a model is held to the model's own `call` in such a trial.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, Shape, T
from keras_rnnbook.engines import UnrollInputs, UnrollPolicy, UnrollResult, unrolls, use_policy

# A layer that takes logarithms, say, is defined on only some of these ranges.
DOMAINS = [(-2.0, 2.0), (0.1, 0.9), (1.0, 1000.0)]
MISSING_VALUE_MARKERS = (0, -1, -999)  # which often stand for a missing value
_INERT = {"CheckNumerics", "Const", "EnsureShape", "Identity", "Placeholder"}
_LONGEST_BY_HAND = 256
_ROUNDINGS = 32  # how many roundings of its inputs a sound computation may be off by


class _Stepwise(UnrollPolicy):
    """To compile a loop takes longer than to run a short one by hand."""

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        way, steps = super().select_unroll(job), job.x.shape[1]
        if way in (unrolls.single_step_unroll, unrolls.convolution_unroll):
            return way

        def compiled(job: UnrollInputs) -> UnrollResult:
            with _compat.inline_functions(False):
                return way(job)

        return unrolls.static_unroll if 0 < (steps or 0) <= _LONGEST_BY_HAND else compiled


def run_isolated(body: Callable[[], T]) -> T:
    """Runs eagerly on the CPU, also during a trace, and with random generators of its own."""

    def run() -> T:
        engine = _Stepwise(xla=_compat.xla_is_supported())
        with (
            tf.device("CPU"),
            _compat.inline_functions(),
            _compat.private_random_generators(),
            use_policy(engine),
        ):
            return body()

    return _compat.call_eagerly(run)


def layers_of(operation: object) -> list[keras.Layer]:
    """It and all within it, if it is a layer."""
    return _compat.sublayers(operation, True) if isinstance(operation, keras.Layer) else []


def contains_user_code(operation: object) -> bool:
    """Whether it, a layer within it or a function that one of them holds is a user's."""
    parts = layers_of(operation)
    held = [x for part in parts for x in (type(part), *_compat.public_attributes(part).values())]
    return any(map(_checks.is_user_defined, filter(callable, held)))


def state_variables(operation: object) -> list[keras.Variable]:
    stateful = [x for x in layers_of(operation) if getattr(x, "stateful", False)]
    held = keras.tree.flatten([x.states for x in stateful])
    return [v for v in held if isinstance(v, keras.Variable)]


@contextmanager
def sandbox(
    layer: object, lively: bool = False, nudge: "Perturbation | None" = None
) -> Iterator[None]:
    """Stateful layers start from zero in it, and no variable keeps what it is assigned.

    If `lively`, a weight that is still constant varies, as zeros would hide what they multiply.
    """
    values = [(v, tf.zeros(v.shape, v.dtype)) for v in state_variables(layer)]
    varied = isinstance(layer, keras.Layer) and (lively or nudge) and layer.trainable_weights
    for weight in varied or []:
        value = np.asarray(weight.value)
        if lively and value.size and (value == value.flat[0]).all():
            variation = np.random.default_rng(0).uniform(0, 0.1, value.shape)
            value = value + variation.astype(value.dtype)
        elif not nudge:
            continue
        values.append((weight, nudge(value) if nudge else value))
    with keras.StatelessScope(values, initialize_variables=False):
        yield


def made_up(
    shape: Shape, dtype: str, domain: int, generator: np.random.Generator, ids: int | None = None
) -> np.ndarray:
    """Values from one of the `DOMAINS`, or below a number of `ids`."""
    kind, (low, high) = tf.as_dtype(dtype), DOMAINS[domain]
    if kind == tf.string:
        return generator.choice(["a", "b c", "the"], shape).astype(object)
    if ids or kind.is_bool or kind.is_integer:
        top = ids or (2 if kind.is_bool else [2, 10, 100][domain])
        return generator.integers(0, top, shape).astype(kind.as_numpy_dtype)
    return generator.uniform(low, high, shape).astype(kind.as_numpy_dtype)


def default_tolerance(layer: object, dtypes: Iterable[str] = ()) -> float:
    """The share of an output's scale by which two sound ways to compute it may differ."""
    found = {*dtypes, *(part.compute_dtype for part in layers_of(layer))}
    return 1e-1 if "bfloat16" in found else 2e-2 if "float16" in found else 1e-4


class Perturbation:
    """Moves numbers by about one rounding, in the precision that goes with a tolerance."""

    def __init__(self, tolerance: float) -> None:
        self._size, self._random = 2e-7 if tolerance < 1e-2 else 4e-3, np.random.default_rng(0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if not tf.as_dtype(x.dtype).is_floating:
            return x
        return np.asarray(x * (1 + self._random.uniform(-1, 1, x.shape) * self._size), x.dtype)


def max_difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference where `expected` is finite."""
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind in "OSU":
        return 0.0 if np.array_equal(found, expected) else np.inf
    exact = complex if expected.dtype.kind == "c" else float
    found, expected = found.astype(exact), expected.astype(exact)
    finite = np.isfinite(expected)
    differences = np.nan_to_num(abs(found[finite] - expected[finite]), nan=np.inf, posinf=np.inf)
    return float(differences.max(initial=0))


def magnitude(x: np.ndarray) -> float:
    return 0.0 if x.dtype.kind in "OSU" else max_difference(np.zeros_like(x), x)


def rounding(
    expected: Arrays, nudged: Callable[[Perturbation], Arrays], close: float
) -> list[float]:
    """How far rounding alone may move each output. In a chaotic network that is far."""
    nudge = Perturbation(close)
    moves = [list(map(max_difference, nudged(nudge), expected)) for _ in range(3)]
    return [_ROUNDINGS * max(own) for own in zip(*moves, strict=True)]


def outputs_agree(
    found: Arrays,
    expected: Arrays,
    close: float,
    nudged: Callable[[Perturbation], Arrays] | None = None,
) -> bool:
    """`nudged` computes `expected` again from nudged numbers, to tell a fault from rounding."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    excess = [
        max_difference(x, y) - close * magnitude(y) for x, y in zip(found, expected, strict=True)
    ]
    if nudged and max(excess) > 0:
        return all(a <= b for a, b in zip(excess, rounding(expected, nudged, close), strict=True))
    return max(excess) <= 0


def to_arrays(outputs: object) -> Arrays:
    """Flat, and zero where they are masked."""
    flat = [y for y in keras.tree.flatten(outputs) if y is not None]
    masks = list(map(_compat.get_mask, flat))
    flat = [np.array(y.to_tensor() if isinstance(y, tf.RaggedTensor) else y) for y in flat]
    for y, mask in zip(flat, masks, strict=True):
        if mask is not None and tuple(mask.shape) == y.shape[: len(mask.shape)]:
            y[~np.asarray(mask, bool)] = 0
    return flat


def adds_operations(layer: keras.Layer, base: Callable[..., object], specs: Sequence[Any]) -> bool:
    """Whether the layer's outputs come of other operations than those of `base`, in either mode.

    Unlike numbers, this also shows what acts only on rare values, or on the gradient.
    """

    def operations(call: Callable[..., object], training: bool) -> Counter[str]:
        def body(*args: object) -> object:
            with sandbox(layer):
                return call(*args, training=training)

        pending = list(_compat.function(body).get_concrete_function(*specs).outputs)
        found = set()
        while pending:
            if (operation := pending.pop().op) not in found:
                found.add(operation)
                pending += operation.inputs
        return Counter(x.type for x in found if x.type not in _INERT)

    try:
        return run_isolated(
            lambda: any(operations(layer, m) != operations(base, m) for m in (False, True))
        )
    except Exception:  # It cannot be traced, so numbers alone decide.
        return False


def override_changes_result(layer: keras.Layer, base: Any, *shapes: Sequence[Any]) -> bool:
    """Whether a user's `call` does more than that of `base`, on inputs of such shapes."""

    def differs() -> bool:
        generator = np.random.default_rng(0)

        def draw(shape: Shape) -> tf.Tensor:
            return tf.cast(generator.uniform(0.1, 0.9, shape), layer.compute_dtype)

        args = keras.tree.map_shape_structure(draw, list(shapes))
        # During `build` the weights may have no values yet.
        values = [(w, generator.uniform(-0.5, 0.5, w.shape).astype(w.dtype)) for w in layer.weights]
        results = []
        for call in layer, lambda *args: base.call(layer, *args):
            with keras.StatelessScope(values, initialize_variables=False):
                results.append(to_arrays(call(*args)))
        return not outputs_agree(results[0], results[1], default_tolerance(layer))

    def plain(*args: object, **kwargs: object) -> object:
        view = _compat.view_of(layer, call=partial(base.call, layer))
        return keras.Layer.__call__(view, *args, **kwargs)

    if not _checks.overrides_call(layer):
        return False
    specs = keras.tree.map_shape_structure(
        partial(tf.TensorSpec, dtype=layer.compute_dtype), [*shapes]
    )
    return run_isolated(differs) or adds_operations(layer, plain, specs)
