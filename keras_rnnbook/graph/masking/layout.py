"""What trials show of a call whose code is unknown: its sequences, and how it pads and sizes."""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, trials
from keras_rnnbook._types import Arrays, Shape, T, Tensors
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.masking.rules import MaskRule, is_masker, unpadded
from keras_rnnbook.graph.masking.windows import Length
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import masks

_LENGTHS = (6, 3, 60, 960)  # in the order in which they are tried
_STRIDES = (*range(1, 9), *(2**n for n in range(4, 13)))
_NOISE = ("dropout", "rate", "recurrent_dropout", "stddev")


class Reader(NamedTuple):
    """A masker or an embedding within a call, which reads one of the call's inputs."""

    layer: keras.Layer
    place: int
    column: int | None

    def part(self, xs: Any) -> Any:
        return xs[self.place] if self.column is None else xs[self.place][..., self.column]


class Layout(NamedTuple):
    steps: int  # a length that the call takes
    groups: list[list[int]]  # the places of the sequences; those of one length form a group
    axes: list[dict[int, int]]  # for each output, the group that each of its axes follows
    lengths: list[Length]  # for each output, how long its axis 1 is


class Subject(MaskRule):
    """Makes the call as Keras does, with masks whether or not the layer declares them."""

    @cached_property
    def layer(self) -> Any:
        layer = super().layer
        return _compat.with_masks(layer) if isinstance(layer, keras.Layer) else layer


class Trial:
    """Runs a copy of the call, without its dropout, on made-up inputs."""

    def __init__(self, call: Call) -> None:
        self.original, self._copies = call, _compat.ShallowCopies()
        self.call = replace(call, operation=self._copies(call.operation))
        for part in trials.layers_of(self.call.operation):
            rates = [name for name in _NOISE if isinstance(vars(part).get(name), float)]
            vars(part).update({} if _checks.is_users(type(part)) else dict.fromkeys(rates, 0.0))
        self.rule = Subject(self.call)
        self.rows = next((x.shape[0] for x in call.inputs if x.shape and x.shape[0]), 2)

    def attempt(self, body: Callable[[], T]) -> T | None:
        """None if the call does not take what it is given."""

        def run() -> T:
            with trials.sandbox(self.call.operation, lively=True), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Layer .* does not support masking")
                return body()

        try:
            return trials.isolated(run)
        except Exception:
            return None

    def shapes(self, lengths: dict[int, int]) -> list[Shape]:
        """Of the inputs, if those at some places have these lengths."""
        found = [[n or 4 for n in x.shape] for x in self.call.inputs]
        for i, shape in enumerate(found):
            shape[:1] = [self.call.inputs[i].shape[0] or self.rows] if shape else []
            shape[1:2] = [lengths[i]] if i in lengths else shape[1:2]
        return list(map(tuple, found))

    def tensors(self, xs: Arrays, given: dict[int, np.ndarray]) -> Tensors:
        found = [tf.constant(x, s.dtype) for x, s in zip(xs, self.call.inputs, strict=True)]
        for i, mask in given.items():
            _compat.set_mask(found[i], tf.constant(mask))
        return found

    def ones(self, lengths: dict[int, int], top: int = 1) -> Arrays:
        """Whole numbers from 1 to `top`, which nearly every layer takes."""
        generator, pairs = (
            np.random.default_rng(0),
            zip(self.shapes(lengths), self.call.inputs, strict=True),
        )
        dtypes = lambda x: "S1" if x.dtype == "string" else tf.as_dtype(x.dtype).as_numpy_dtype  # noqa: E731
        return [generator.integers(1, top + 1, shape).astype(dtypes(x)) for shape, x in pairs]

    def outputs(self, xs: Arrays, places: Any) -> Any:
        """Nested as the call nests them, for inputs whose steps are all valid."""

        def run() -> Any:
            valid = {i: np.ones(xs[i].shape[:2], bool) for i in places}
            args, kwargs = self.rule.arguments(self.tensors(xs, valid), False)
            return self.rule.layer(*args, **kwargs)

        return self.attempt(run)

    def sizes(self, lengths: dict[int, int]) -> list[Shape] | None:
        if (ys := self.outputs(self.ones(lengths), lengths)) is None:
            return None
        return [tuple(getattr(y, "shape", ())) for y in keras.tree.flatten(ys)]

    @cached_property
    def layout(self) -> Layout | None:
        """None if it takes no two lengths."""
        for places in self._guesses():
            found = None
            declared = {self.call.inputs[i].shape[1] for i in places} - {None}
            for n in (*_LENGTHS, *(n // 2 for n in declared)):
                short = self.sizes(dict.fromkeys(places, n))
                if short and (long := self.sizes(dict.fromkeys(places, 2 * n))):
                    found = n, short, long
                    if (
                        all(shape[1] > 1 for shape in short if len(shape) > 2)
                        or long == short
                        and n > 60
                    ):
                        break
            if found:
                return self._layout(places, *found)
        return None

    def _guesses(self) -> list[list[int]]:
        """Sets of inputs that may be its sequences."""
        inputs = self.call.inputs
        if known := [i for i, x in enumerate(inputs) if x.timed and x.shape[1] != 1]:
            return [known]
        wide = [i for i, x in enumerate(inputs) if len(x.shape) > 1]
        deep = [i for i in wide if len(inputs[i].shape) > 2]
        whole = [i for i in wide if i in deep or not tf.as_dtype(inputs[i].dtype).is_floating]
        many = [i for i in whole if i in deep or inputs[i].shape[1] != 1]
        return [list(x) for x in dict.fromkeys(map(tuple, [many, deep, wide, *zip(wide)])) if x]

    def _layout(self, places: list[int], n: int, short: list[Shape], long: list[Shape]) -> Layout:
        base = dict.fromkeys(places, n)
        alone = {i: self.sizes(base | {i: 2 * n}) for i in places} if places[1:] else {}
        groups, grown = [[i] for i in alone if alone[i]], list(filter(None, alone.values()))
        if rest := [i for i in places if not alone.get(i)]:
            grown.append(groups and self.sizes(base | dict.fromkeys(rest, 2 * n)) or long)
            groups.append(rest)
        axes: list[dict[int, int]] = [{} for _ in short]
        for g, sizes in enumerate(grown):
            for own, before, after in zip(axes, short, sizes, strict=True):
                changed = [k for k, size in enumerate(before) if size != after[k]]
                own.update({k: -1 if k in own else g for k in changed})  # -1: it follows several

        def length(output: int) -> Length:
            if (g := axes[output].get(1, -1)) < 0:
                return Length()
            if (short[output][1], grown[g][output][1]) == (n, 2 * n):
                return Length()
            return _fitted(partial(size, output, groups[g]), n)

        def size(output: int, group: list[int], steps: int) -> int:
            found = self.sizes(base | dict.fromkeys(group, steps))
            return found[output][1] if found else 0

        return Layout(n, groups, axes, list(map(length, range(len(short)))))

    @cached_property
    def readers(self) -> list[Reader]:
        parts = trials.layers_of(self.original.operation)[1:]
        if not (watched := [x for x in parts if is_masker(x) or embedding_of(x) is x]):
            return []
        spy, seen = Trial(self.original), {}

        def noting(layer: keras.Layer) -> Callable[..., object]:
            def call(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> object:
                seen.setdefault(layer, []).append(np.asarray(inputs))
                return type(layer).call(layer, inputs)

            return call

        for layer in watched:
            vars(spy._copies(layer))["call"] = noting(layer)  # noqa: SLF001
        xs = spy.ones(lengths := self.base(), top=2)
        spy.outputs(xs, lengths)
        parts = [(i, None) for i in range(len(xs))]
        parts += [(i, c) for i, x in enumerate(xs) if x.ndim > 2 for c in range(x.shape[-1])]
        possible = [Reader(layer, *part) for layer in seen for part in parts]
        return [r for r in possible if any(np.array_equal(r.part(xs), x) for x in seen[r.layer])]

    def base(self) -> dict[int, int]:
        layout = self.layout
        return {i: 2 * layout.steps for group in layout.groups for i in group} if layout else {}

    @cached_property
    def padding(self) -> dict[int, float]:
        """For each input in whose values the call finds padding, a value that marks it."""
        maskers = [r for r in self.readers if is_masker(r.layer) and r.place in self.base()]
        found = {r.place: _mark(r.layer) for r in maskers}
        if found or not self._makes_a_mask:
            return found
        for mark in (*trials.MARKS, np.nan) if self.call.inputs[0].dtype != "string" else ():
            xs = self.ones(self.base())
            xs[0] = np.where(np.indices(xs[0].shape)[1] == 1, mark, xs[0])
            mask = self.attempt(lambda xs=xs: self.find(self.tensors(xs, {}), 0).numpy())  # type: ignore[misc]
            if mask is not None and mask.shape == xs[0].shape[:2] and mask[0, 0] > mask[0, 1]:
                return {0: mark}
        return {}

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        own = [r for r in self.readers if r.place == place and is_masker(r.layer)]
        found = [masks.of_steps(unpadded(r.layer, r.part(xs))) for r in own]
        if not found:
            return masks.of_steps(tf.cast(self.call.operation.compute_mask(xs[0], None), tf.bool))
        return tf.reduce_any(found, axis=0) if found[1:] else found[0]

    @property
    def _makes_a_mask(self) -> bool:
        return (
            len(self.call.inputs) == 1 and 0 in self.base() and has_own_masks(self.call.operation)
        )

    def carries_nan(self) -> bool:
        """Whether a step of NaN spoils its outputs. A layer that fills gaps does not."""
        xs = self.ones(lengths := self.base())
        for i in lengths:
            if tf.as_dtype(xs[i].dtype).is_floating:
                xs[i][:, 1::2] = xs[i][:, 2::4] = np.nan
        ys = [y for y in keras.tree.flatten(self.outputs(xs, lengths)) if tf.is_tensor(y)]
        return any(np.isnan(np.asarray(y, complex)).any() for y in ys if y.dtype != tf.string)


def has_own_masks(operation: object) -> bool:
    return isinstance(operation, keras.Layer) and _checks.is_users(type(operation).compute_mask)


def _mark(masker: keras.Layer) -> float:
    return np.nan if isinstance(masker, MaskNaN) else getattr(masker, "mask_value", 0)


def _fitted(size: Callable[[int], int], start: int) -> Length:
    """From the next two lengths at which the size rises."""

    def rise(n: int) -> int:
        before = size(n)
        far = next((step for step in _STRIDES if size(n + step) > before), 1)
        return n + bisect_left(range(far), True, far // 2, key=lambda k: size(n + k) > before)

    first = rise(start)
    second = rise(first)
    up, down = max(size(second) - size(first), 1), second - first
    return Length(up, size(first) * down - first * up, down)
