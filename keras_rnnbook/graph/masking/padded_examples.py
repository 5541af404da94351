"""Padded sequences, with what an unknown call gives on them without the padding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays
from keras_rnnbook.graph.masking.base import MaskRule, step_mask_of
from keras_rnnbook.graph.masking.inner_layers import InnerLayers
from keras_rnnbook.graph.masking.layout import SequenceLayout
from keras_rnnbook.graph.masking.sandboxed_call import Lengths, Masks, SandboxedCall, all_valid
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.layers.stock import is_stock_recurrent

_PADDING = 5  # steps in each row; no usual stride divides that
_LONG, _VALUES = (1030, 260, 70), 2**18  # steps of one long example, and its most values in a row


class Example(NamedTuple):
    padded: Arrays
    masks: Masks
    training: bool
    expected: Arrays
    nudged: Callable[[verification.Perturbation], Arrays]  # tells a fault from rounding


class PaddedExamples:
    """One for each mode and range of values in which the call is finite, and not random."""

    def __init__(
        self, sandboxed: SandboxedCall, layout: SequenceLayout, readers: InnerLayers
    ) -> None:
        self._sandboxed, self._layout, self._readers = sandboxed, layout, readers
        operation = sandboxed.call.operation
        self._tolerance = verification.default_tolerance(
            operation, [x.dtype for x in sandboxed.call.inputs]
        )
        self._metrics = _compat.layer_metrics(operation)
        modal = any(
            "training" in _compat.call_parameters(x) for x in verification.layers_of(operation)
        )
        cases = [(domain, False) for domain in range(len(verification.DOMAINS))]
        cases += [(0, True), (1, True)] * modal
        # The lengths vary, so that some end within a frame.
        found = [
            self._example(turn, *case, layout.steps - turn % 3) or self._example(turn, *case)
            for turn, case in enumerate(cases)
        ]
        long = (self._example(len(cases), 0, False, n) for n in self._long_lengths())
        self._examples = list(filter(None, [*found, next(filter(None, long), None)]))

    def __bool__(self) -> bool:
        return bool(self._examples)

    @property
    def has_side_effects(self) -> bool:
        """Whether the call keeps a metric or adds a loss."""
        return bool(self._metrics) or any(x.expected[-1] for x in self._examples)

    def verify(self, rule: MaskRule) -> bool:
        def passes(example: Example) -> bool:
            found = self._sandboxed.try_run(self._result, rule, *example[:3])
            if found is None:
                return False
            return verification.outputs_agree(
                found, example.expected, self._tolerance, example.nudged
            )

        return bool(self) and all(map(passes, self._examples))

    def _long_lengths(self) -> list[int]:
        """Only a long sequence shows a long lag. Keras's own loops are too slow for the longest."""
        layers = verification.layers_of(self._sandboxed.call.operation)
        width = max(
            x[0, :1].size
            for x in self._sandboxed.integer_inputs(self._layout.sequences())
            if x.ndim > 1
        )
        lengths = _LONG[2 * any(map(is_stock_recurrent, layers)) :]
        reach = 2 * sum(window[0] for window in map(window_of, layers) if window)
        return [n + reach for n in lengths if n * width <= _VALUES and n > self._layout.steps]

    def _example(self, turn: int, domain: int, training: bool, steps: int = 0) -> Example | None:
        steps, generator = steps or self._layout.steps, np.random.default_rng(turn)
        sequences = dict.fromkeys(self._layout.sequences(), steps)
        xs = self._drawn(sequences, domain, generator)
        if not (expected := self._sandboxed.try_run(self._truth, xs, sequences, training)):
            return None
        junk = self._drawn(dict.fromkeys(sequences, steps + _PADDING), domain, generator)
        padded, masks = list(xs), {}
        for g, group in enumerate(self._layout.groups):
            for i in group:
                masks[i] = _pattern(self._sandboxed.batch_size, steps, turn + g)
                padded[i] = self._padding(junk[i], i)
                padded[i][masks[i]] = xs[i].reshape(-1, *xs[i].shape[2:])

        def nudged(nudge: verification.Perturbation) -> Arrays:
            moved = [x if self._readers.vocabulary_size(i) else nudge(x) for i, x in enumerate(xs)]
            return self._sandboxed.try_run(self._truth, moved, sequences, training) or expected

        return Example(padded, masks, training, expected, nudged)

    def _truth(self, xs: Arrays, sequences: Lengths, training: bool) -> Arrays | None:
        given = self._sandboxed.plain_call, xs, all_valid(xs, sequences), training
        first, again = self._result(*given), self._result(*given)
        stateful = verification.state_variables(self._sandboxed.call.operation)
        steady = stateful or verification.outputs_agree(again, first, self._tolerance)
        finite = all(x.dtype.kind != "f" or np.isfinite(x).all() for x in first)
        return first if steady and finite else None

    def _drawn(self, lengths: Lengths, domain: int, generator: np.random.Generator) -> Arrays:
        """A flag is True, as it may be a mask, and no id is 0."""
        xs = self._sandboxed.integer_inputs(lengths)
        for i, x in enumerate(self._sandboxed.call.inputs):
            ids = self._readers.vocabulary_size(i)
            if ids or tf.as_dtype(x.dtype).is_integer:
                drawn = verification.made_up(
                    xs[i].shape, x.dtype, domain, generator, ids and ids - 1
                )
                xs[i] = drawn + xs[i]
            elif x.dtype != "bool":
                xs[i] = verification.made_up(xs[i].shape, x.dtype, domain, generator)
        return xs

    def _padding(self, junk: np.ndarray, place: int) -> np.ndarray:
        """Some of it lies beyond the valid values, so that a maximum or a minimum shows it."""
        if place in self._readers.padding_values or junk.dtype == bool:
            return np.full_like(junk, self._readers.padding_values.get(place, False))
        if self._readers.vocabulary_size(place) or not tf.as_dtype(junk.dtype).is_floating:
            return junk
        factors = (1.1, 0.1) if junk.min() > 0 else (3, -3)
        return (junk * np.where(np.indices(junk.shape)[1] % 2, *factors)).astype(junk.dtype)

    def _result(self, rule: MaskRule, xs: Arrays, masks: Masks, training: bool) -> Arrays:
        """The valid values of each output, then the call's metrics, and the sum of its losses."""
        (losses := _compat.collected_losses()).clear()
        for variable in (v for metric in self._metrics for v in metric.variables):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        ys, found = rule(self._sandboxed.to_tensors(xs, masks), training), []
        for y, axes in zip(ys, self._layout.axes, strict=True):
            if y is None:
                continue
            rows, own = list(np.asarray(y)) if axes else [], step_mask_of(y)
            for axis, group in axes.items():
                kept = masks[self._layout.groups[group][0]]
                if axis == 1:  # On unpadded inputs, a mask that Keras has handed on may not fit.
                    fits = own is not None and own.shape == y.shape[:2]
                    kept = np.asarray(own, bool) if fits else np.ones(y.shape[:2], bool)
                rows = [np.compress(m, row, axis - 1) for m, row in zip(kept, rows, strict=True)]
            found.append(np.concatenate([x.ravel() for x in rows]) if axes else np.asarray(y))
        updated = [x for x in self._metrics if any(np.any(v.value) for v in x.variables)]
        found += verification.to_arrays([metric.result() for metric in updated])
        return [*found, np.array(sum(float(tf.reduce_sum(x)) for x in losses))]


def _pattern(rows: int, steps: int, turn: int) -> np.ndarray:
    """Rows take turns: one is padded on the right, and the next on the left and in between."""
    mask = np.ones((rows, steps + _PADDING), bool)
    mask[turn % 2 :: 2, steps:] = False
    mask[1 - turn % 2 :: 2, [0, 1, 2, steps // 2 + 3, steps + 3]] = False
    return mask
