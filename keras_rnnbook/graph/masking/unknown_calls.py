"""The rule for a call whose code is unknown: the cheapest way that gives the unpadded result."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Graph, Signal, Signals
from keras_rnnbook.graph.masking import strategies
from keras_rnnbook.graph.masking.base import KEPT, MaskRule, RefusingRule, Training, mask_of
from keras_rnnbook.graph.masking.inner_layers import InnerLayers, has_own_masks
from keras_rnnbook.graph.masking.intercepting import InterceptStrategy
from keras_rnnbook.graph.masking.layout import SEVERAL, SequenceLayout, layout_of
from keras_rnnbook.graph.masking.padded_examples import PaddedExamples
from keras_rnnbook.graph.masking.sandboxed_call import SandboxedCall
from keras_rnnbook.graph.masking.windows import LengthMap
from keras_rnnbook.graph.operations import is_product
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.ops import masks

Way = Callable[[Call], MaskRule]


class UnknownCallRule(MaskRule):
    """Each trial waits until its result is needed."""

    def __init__(self, call: Call, masked_graph: Callable[[Graph], strategies.Run]) -> None:
        super().__init__(call)
        self._opened: Way = partial(strategies.TraceStrategy, masked_graph=masked_graph)

    @cached_property
    def sandboxed(self) -> SandboxedCall:
        return SandboxedCall(self.call)

    @cached_property
    def layout(self) -> SequenceLayout | None:
        return layout_of(self.sandboxed)

    @property
    def one_length(self) -> bool:  # type: ignore[override]
        return not self.layout and None not in [
            x.shape[1] for x in self.call.inputs if x.is_sequence
        ]

    @property
    def per_step(self) -> bool:  # type: ignore[override]
        return self._way.per_step

    def steps(self, output: Signal) -> Hashable:
        if not self.layout:
            return None if self.one_length else super().steps(output)
        if not self.sources(output):
            return None
        length = self.layout.lengths[self.call.outputs.index(output)]
        return KEPT if length == LengthMap() else length

    def sources(self, output: Signal) -> Signals:
        if not self.layout:
            return super().sources(output)
        group = self.layout.group_of(self.call.outputs.index(output))
        return [] if group is None else self.joined()[group]

    def joined(self) -> list[Signals]:
        groups = self.layout.groups if self.layout else []
        return [[self.call.inputs[i] for i in group] for group in groups]

    def strays(self, output: Signal) -> set[int]:
        axes = self.layout.axes[self.call.outputs.index(output)] if self.layout else {}
        return {axis - len(output.shape) for axis in axes if axis != 1}

    @property
    def searched(self) -> list[int]:
        return list(self._readers.padding_values)

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        return self._readers.find(xs, place)

    def checked(self, xs: Tensors) -> Tensors:
        return self._readers.checked(xs)

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        xs = self.checked(xs)
        for i in self.searched:
            xs[i] = _compat.replace_mask(xs[i], masks.intersect(mask_of(xs[i]), self.find(xs, i)))
        if self._readers.hides_a_masker or any(mask_of(x) is not None for x in xs):
            return self._way(xs, training)
        return super().__call__(xs, training)

    @cached_property
    def _readers(self) -> InnerLayers:
        return InnerLayers(self.call, self.layout.sequences() if self.layout else {})

    @cached_property
    def _way(self) -> MaskRule:
        layout = self.layout
        if not layout or any(SEVERAL in axes.values() for axes in layout.axes):
            if self.one_length or reads_masks(self.operation) or self.call.owner:
                return MaskRule(self.call)
            return RefusingRule(
                self.call,
                f"cannot be tried on sequences of other lengths. {_advice(self.operation)}",
            )
        examples = PaddedExamples(self.sandboxed, layout, self._readers)
        for way in self._ways(layout):
            if examples.verify(way(self.sandboxed.call)):
                return way(self.call)
        if not examples and self._splits_by_row(layout):  # It is random, so only this is sure.
            return strategies.PerElementStrategy(self.call, layout, self._readers.padding_values)
        if examples.has_side_effects:
            return RefusingRule(
                self.call,
                "gives other outputs, losses or metrics on a padded sequence. Let its `call` take "
                "a `mask`, and heed that in all three",
            )
        return RefusingRule(
            self.call, f"gives other results on a padded sequence. {_advice(self.operation)}"
        )

    def _ways(self, layout: SequenceLayout) -> Iterator[Way]:
        def way(kind: type[strategies.PassMasksStrategy]) -> Way:
            return partial(kind, layout=layout, marks=self._readers.padding_values)

        # A trial is short, so a window that is known to be there gets its own rule if it can.
        windows = any(map(window_of, verification.layers_of(self.operation)))
        if windows or self._readers.hides_a_masker:
            yield self._opened
        if all(length == LengthMap() for length in layout.lengths):
            if len(layout.groups) == 1 and all(axes == {1: 0} for axes in layout.axes):
                yield way(strategies.PerStepStrategy)
            yield way(
                strategies.ZeroFillStrategy
                if is_product(self.operation)
                else strategies.PassMasksStrategy
            )
        if verification.contains_user_code(self.operation):
            yield self._opened
        if len(layout.groups) == 1 and verification.layers_of(self.operation)[1:]:
            yield way(InterceptStrategy)
        if all(set(axes) <= {1} for axes in layout.axes):
            yield way(strategies.PadRightStrategy)
        if self._splits_by_row(layout):
            yield way(strategies.PerElementStrategy)

    def _splits_by_row(self, layout: SequenceLayout) -> bool:
        stepped = all(set(axes) <= {1} for axes in layout.axes)
        return stepped and not verification.state_variables(self.operation)


def reads_masks(operation: object) -> bool:
    own = isinstance(operation, keras.Layer) and _checks.is_user_defined(type(operation))
    return own and (has_own_masks(operation) or "mask" in _compat.call_parameters(operation))


def _advice(operation: object) -> str:
    if verification.contains_user_code(operation):
        return "Write it with layers and `keras.ops`, or let its `call` take a `mask` and heed it"
    return "Put a layer of your own in its place, whose `call` takes a `mask` and heeds it"
