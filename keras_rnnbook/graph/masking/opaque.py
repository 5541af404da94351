"""The rule for a call whose code is unknown: the cheapest way that gives the unpadded result."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, trials
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph.calls import Call, Graph, Signal, Signals
from keras_rnnbook.graph.ids import checked, embedding_of
from keras_rnnbook.graph.masking import feeding
from keras_rnnbook.graph.masking.layout import Layout, Subject, Trial, has_own_masks
from keras_rnnbook.graph.masking.rules import (
    KEPT,
    MaskRule,
    Refusal,
    Training,
    is_masker,
    mask_of,
    steps_of,
)
from keras_rnnbook.graph.masking.windows import Length
from keras_rnnbook.graph.per_step import is_stock
from keras_rnnbook.ops import masks

Way = Callable[[Call], MaskRule]
_PRODUCTS = ("Dot", "Einsum", "Matmul")
_PADDING = 5  # steps in each row of a trial; no usual stride divides that


class Example(NamedTuple):
    padded: Arrays
    masks: dict[int, np.ndarray]
    training: bool
    expected: Arrays  # without the padding


class Opaque(MaskRule):
    def __init__(self, call: Call, masked_graph: Callable[[Graph], feeding.Run]) -> None:
        super().__init__(call)
        self._opened: Way = partial(feeding.Opened, masked_graph=masked_graph)

    @cached_property
    def trial(self) -> Trial:
        return Trial(self.call)

    @property
    def one_length(self) -> bool:  # type: ignore[override]
        declared = [x.shape[1] for x in self.call.inputs if x.timed]
        return self.trial.layout is None and None not in declared

    @property
    def per_step(self) -> bool:  # type: ignore[override]
        return self._way.per_step

    def steps(self, output: Signal) -> Hashable:
        if not (layout := self.trial.layout):
            return None if self.one_length else super().steps(output)
        if not self.sources(output):
            return None
        length = layout.lengths[self.call.outputs.index(output)]
        return KEPT if length == Length() else length

    def sources(self, output: Signal) -> Signals:
        if not (layout := self.trial.layout):
            return super().sources(output)
        group = layout.axes[self.call.outputs.index(output)].get(1, -1)
        return self.joined()[group] if group >= 0 else []

    def joined(self) -> list[Signals]:
        groups = self.trial.layout.groups if self.trial.layout else []
        return [[self.call.inputs[i] for i in group] for group in groups]

    def strays(self, output: Signal) -> bool:
        layout = self.trial.layout
        return bool(layout and set(layout.axes[self.call.outputs.index(output)]) - {1})

    @property
    def searched(self) -> list[int]:
        return list(self.trial.padding) if makes_masks(self.operation) else []

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        return self.trial.find(xs, place)

    def checked(self, xs: Tensors) -> Tensors:
        xs = list(xs)
        for reader in self.trial.readers if holds_embeddings(self.operation) else []:
            if embedding_of(reader.layer):
                xs[reader.place] = checked(reader.layer, xs[reader.place], reader.column)
        return xs

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        xs = self.checked(xs)
        for i in self.searched:
            xs[i] = _compat.under_mask(xs[i], masks.both(mask_of(xs[i]), self.find(xs, i)))
        if self._hides_a_masker or any(steps_of(x) is not None for x in xs):
            return self._way(xs, training)
        return super().__call__(xs, training)

    @cached_property
    def _hides_a_masker(self) -> bool:
        """Whether a masker within it reads what the call has computed."""
        maskers = {x for x in trials.layers_of(self.operation)[1:] if is_masker(x)}
        return bool(maskers and maskers - {x.layer for x in self.trial.readers})

    @cached_property
    def _way(self) -> MaskRule:
        layout = self.trial.layout
        if not layout or any(-1 in axes.values() for axes in layout.axes):
            if self.one_length or _reads_masks(self.operation) or self.call.within:
                return MaskRule(self.call)
            return Refusal(self.call, f"cannot be tried on sequences of other lengths. {_ADVICE}")
        examples = list(self._examples(layout))
        for way in self._ways(layout):
            if examples and all(map(partial(self._passes, way(self.trial.call)), examples)):
                return way(self.call)
        if not examples and self._is_separable(layout):  # It is random, so only this is sure.
            return feeding.RowByRow(self.call, layout, self.trial.padding)
        return Refusal(self.call, f"gives other results on a padded sequence. {_ADVICE}")

    def _ways(self, layout: Layout) -> Iterator[Way]:
        def way(kind: type[feeding.WithMasks]) -> Way:
            return partial(kind, layout=layout, padding=self.trial.padding)

        opens = isinstance(self.operation, keras.Layer) and (
            bool(_compat.children(self.operation)) or trials.holds_users_code(self.operation)
        )
        if opens and self._hides_a_masker:
            yield self._opened
        if all(length == Length() for length in layout.lengths):
            if all(axes == {1: 0} for axes in layout.axes) and len(layout.groups) == 1:
                yield way(feeding.StepByStep)
            sums = is_stock(self.operation) and type(self.operation).__name__ in _PRODUCTS
            yield way(feeding.WithZeros if sums else feeding.WithMasks)
        if opens:
            yield self._opened
        if all(set(axes) <= {1} for axes in layout.axes):
            yield way(feeding.PaddedRight)
        if self._is_separable(layout):
            yield way(feeding.RowByRow)

    def _is_separable(self, layout: Layout) -> bool:
        """Whether each row can run alone. A loss that it adds is caught by the trials."""
        stepped = all(set(axes) <= {1} for axes in layout.axes)
        return stepped and not trials.held_states(self.operation)

    def _examples(self, layout: Layout) -> Iterator[Example]:
        """One for each mode and range of values in which it gives the same finite result twice."""
        trial, lengths = self.trial, self.trial.base()
        moody = isinstance(self.operation, keras.Layer) and _is_moody(self.operation)
        domains = range(len(trials.DOMAINS))
        for turn, (domain, training) in enumerate(
            [*zip(domains, [False] * 3), *[(0, True), (1, True)][: 2 * moody]]
        ):
            generator = np.random.default_rng(turn)
            xs = self._drawn(lengths, domain, generator)
            valid = {i: np.ones(xs[i].shape[:2], bool) for i in lengths}
            truth = partial(self._result, trial.rule, xs, valid, training)
            # Zeros would hide the layers that the first call builds.
            both = trial.attempt(lambda truth=truth: (truth(), truth()))  # type: ignore[misc]
            stateful = bool(trials.held_states(self.operation))
            if not both or not (stateful or trials.agree(both[1], both[0], self._tolerance)):
                continue
            if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in both[0]):
                continue
            padded = self._drawn({i: n + _PADDING for i, n in lengths.items()}, domain, generator)
            given = {}
            for g, group in enumerate(layout.groups):
                mask = _pattern(trial.rows, lengths[group[0]], turn + g)
                for i in group:
                    padded[i] = _junk(padded[i], trial.padding.get(i), i in self._id_places)
                    padded[i][mask], given[i] = xs[i].reshape(-1, *xs[i].shape[2:]), mask
            padded = [padded[i] if i in lengths else x for i, x in enumerate(xs)]
            yield Example(padded, given, training, both[0])

    def _drawn(
        self, lengths: dict[int, int], domain: int, generator: np.random.Generator
    ) -> Arrays:
        xs = self.trial.ones(lengths)
        for i, x in enumerate(xs):
            kind = tf.as_dtype(self.call.inputs[i].dtype)
            if i in self._id_places or kind.is_integer:
                top = self._id_places.get(i, [3, 10, 100][domain])
                xs[i] = generator.integers(min(1, top - 1), top, x.shape).astype(x.dtype)
            elif not kind.is_bool:
                xs[i] = trials.made_up(x.shape, kind.name, domain, generator)
        return xs

    @cached_property
    def _id_places(self) -> dict[int, int]:
        """The size of the smallest vocabulary of each input that holds ids."""
        readers = [x for x in self.trial.readers if embedding_of(x.layer)]
        return {
            x.place: x.layer.input_dim for x in sorted(readers, key=lambda x: -x.layer.input_dim)
        }

    @property
    def _tolerance(self) -> float:
        return trials.tolerance(self.operation, [x.dtype for x in self.call.inputs])

    def _passes(self, way: MaskRule, example: Example) -> bool:
        found = self.trial.attempt(partial(self._result, way, *example[:3]))
        return found is not None and trials.agree(found, example.expected, self._tolerance)

    def _result(
        self, way: MaskRule, xs: Arrays, given: dict[int, np.ndarray], training: bool
    ) -> Arrays:
        """The valid values of each row of each output, and then the sum of its losses."""
        losses, layout, found = _compat.collected_losses(), self.trial.layout, []
        assert layout
        losses.clear()
        ys = way(self.trial.tensors(xs, given), training)
        for y, axes, length in zip(ys, layout.axes, layout.lengths, strict=True):
            rows, own = list(np.asarray(y)) if axes else [np.asarray(y)], steps_of(y)
            for axis, group in axes.items():
                mask = given[layout.groups[group][0]]
                if axis == 1:
                    known = own is not None and (
                        own.shape == y.shape[:2] or type(way) is not Subject
                    )
                    known &= length == Length() or type(way) is not Subject
                    mask = np.asarray(own, bool) if known else np.ones(y.shape[:2], bool)
                rows = [np.compress(m, row, axis - 1) for m, row in zip(mask, rows, strict=True)]
            found.append(
                np.concatenate([row.ravel() for row in rows]) if y is not None else np.zeros(0)
            )
        return [*found, np.array(sum(float(tf.reduce_sum(x)) for x in losses))]


_ADVICE = "Let its `call` take a `mask`, and leave the masked steps out"


def makes_masks(operation: object) -> bool:
    """Whether a mask may start within it."""
    return any(is_masker(x) or has_own_masks(x) for x in trials.layers_of(operation))


def holds_embeddings(operation: object) -> bool:
    return any(map(embedding_of, trials.layers_of(operation)))


def _reads_masks(operation: object) -> bool:
    own = isinstance(operation, keras.Layer) and _checks.is_users(type(operation))
    return own and (has_own_masks(operation) or "mask" in _compat.parameters(operation))


def _is_moody(layer: keras.Layer) -> bool:
    return any("training" in _compat.parameters(x) for x in trials.layers_of(layer))


def _pattern(rows: int, steps: int, turn: int) -> np.ndarray:
    """Rows take turns: one is padded on the right, and the next on the left and in between."""
    mask = np.ones((rows, steps + _PADDING), bool)
    mask[turn % 2 :: 2, steps:] = False
    mask[1 - turn % 2 :: 2, [0, 1, 2, steps // 2 + 3, steps + 3]] = False
    return mask


def _junk(x: np.ndarray, mark: float | None, holds_ids: bool) -> np.ndarray:
    """What stands at masked steps. It lies beyond the valid values, so that a maximum shows it."""
    if mark is not None or x.dtype.kind == "b":
        return np.full_like(x, mark or 0)
    if holds_ids or not tf.as_dtype(x.dtype).is_floating:
        return x
    return (x * np.where(np.indices(x.shape)[1] % 2, 1.1, 0.1 if x.min() > 0 else -3)).astype(
        x.dtype
    )
