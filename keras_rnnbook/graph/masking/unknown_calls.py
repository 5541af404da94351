"""The mask rule for a call whose code is unknown, such as a user's layer or a `Lambda`."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Signal, Signals
from keras_rnnbook.graph.masking import strategies
from keras_rnnbook.graph.masking.base import SAME_STEPS, MaskRule, RefusingRule, Training, mask_of
from keras_rnnbook.graph.masking.inner_layers import InnerLayers, computes_own_mask
from keras_rnnbook.graph.masking.intercepting import InterceptStrategy
from keras_rnnbook.graph.masking.layout import SEVERAL_GROUPS, SequenceLayout, measure_layout
from keras_rnnbook.graph.masking.padded_examples import PaddedExamples
from keras_rnnbook.graph.masking.sandboxed_call import SandboxedCall
from keras_rnnbook.graph.operations import is_product
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.ops import masks

# A strategy is made twice: for a copy of the call to verify it, and then for the call itself.
StrategyFactory = Callable[[Call], MaskRule]


class UnknownCallRule(MaskRule):
    """Makes a call by the cheapest strategy that gives the unpadded results on padded examples.

    The layout, the inner layers and the strategy are each found by running the call, and only when
    they are first needed.

    Args:
        call: The call.
        make_masked_graph: Makes the `MaskedGraph` of a Functional model.
    """

    def __init__(self, call: Call, make_masked_graph: strategies.MaskedGraphFactory) -> None:
        super().__init__(call)
        self._make_masked_graph = make_masked_graph

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        xs = self.assert_ids(xs)
        for i in self.searched_indices:
            mask = masks.intersect(mask_of(xs[i]), self.find_mask(xs, i))
            xs[i] = _compat.replace_mask(xs[i], mask)
        if self._inner_layers.hides_a_masking_layer or any(mask_of(x) is not None for x in xs):
            return self._strategy(xs, training)
        return super().__call__(xs, training)

    @cached_property
    def sandboxed(self) -> SandboxedCall:
        """A copy of the call that can be run without any effect on the model."""
        return SandboxedCall(self.call)

    @cached_property
    def layout(self) -> SequenceLayout | None:
        """How the outputs grow with the sequences, or None if the call takes only one length."""
        return measure_layout(self.sandboxed)

    @property
    def fixed_length(self) -> bool:  # type: ignore[override]
        if self.layout:
            return False
        return all(x.shape[1] is not None for x in self.call.inputs if x.is_sequence)

    @property
    def per_step(self) -> bool:  # type: ignore[override]
        return self._strategy.per_step

    def step_change(self, output: Signal) -> Hashable:
        if not self.layout:
            return None if self.fixed_length else super().step_change(output)
        if not self.step_sources(output):
            return None
        length_map = self.layout.lengths[self.call.outputs.index(output)]
        return SAME_STEPS if length_map.is_identity else length_map

    def step_sources(self, output: Signal) -> Signals:
        if not self.layout:
            return super().step_sources(output)
        group = self.layout.group_of(self.call.outputs.index(output))
        return [] if group is None else self.paired_inputs()[group]

    def paired_inputs(self) -> list[Signals]:
        if not self.layout:
            return []
        inputs = self.call.inputs
        return [[inputs[i] for i in group] for group in self.layout.groups]

    def unmasked_time_axes(self, output: Signal) -> set[int]:
        if not self.layout:
            return set()
        growing_axes = self.layout.axes[self.call.outputs.index(output)]
        return {axis - len(output.shape) for axis in growing_axes if axis != 1}

    @property
    def searched_indices(self) -> list[int]:
        return list(self._inner_layers.padding_values)

    def find_mask(self, xs: Tensors, index: int) -> tf.Tensor:
        return self._inner_layers.find_mask(xs, index)

    def assert_ids(self, xs: Tensors) -> Tensors:
        return self._inner_layers.assert_ids(xs)

    @cached_property
    def _inner_layers(self) -> InnerLayers:
        return InnerLayers(self.call, self.layout.sequences() if self.layout else {})

    @cached_property
    def _strategy(self) -> MaskRule:
        """The first strategy that passes verification, or else a rule that refuses masks."""
        layout = self.layout
        if not layout or any(SEVERAL_GROUPS in axes.values() for axes in layout.axes):
            return self._rule_without_verification()
        examples = PaddedExamples(self.sandboxed, layout, self._inner_layers)
        for make_strategy in self._candidates(layout):
            if examples.verify(make_strategy(self.sandboxed.call)):
                return make_strategy(self.call)
        if not examples and self._can_run_per_element(layout):
            # A random call has no examples, and only this strategy is right without verification.
            padding_values = self._inner_layers.padding_values
            return strategies.PerElementStrategy(self.call, layout, padding_values)
        if examples.has_side_effects:
            return RefusingRule(
                self.call,
                "gives other outputs, losses or metrics on a padded sequence. Let its `call` take "
                "a `mask`, and heed that in all three",
            )
        return RefusingRule(
            self.call, f"gives other results on a padded sequence. {_advice(self.operation)}"
        )

    def _rule_without_verification(self) -> MaskRule:
        """Return the rule for a call that cannot be compared with itself on unpadded sequences."""
        if self.fixed_length or reads_masks(self.operation) or self.call.owner:
            return MaskRule(self.call)
        return RefusingRule(
            self.call, f"cannot be tried on sequences of other lengths. {_advice(self.operation)}"
        )

    def _candidates(self, layout: SequenceLayout) -> Iterator[StrategyFactory]:
        """Yield the strategies that may suit the call, from the cheapest to the most costly."""

        def with_layout(strategy: type[strategies.PassMasksStrategy]) -> StrategyFactory:
            return partial(
                strategy, layout=layout, padding_values=self._inner_layers.padding_values
            )

        trace = partial(strategies.TraceStrategy, make_masked_graph=self._make_masked_graph)
        layers = verification.layers_of(self.operation)
        has_one_group = len(layout.groups) == 1

        # The examples are short, so a window that is known to be there gets its own rule if it can.
        if any(map(window_of, layers)) or self._inner_layers.hides_a_masking_layer:
            yield trace
        if all(length_map.is_identity for length_map in layout.lengths):
            if has_one_group and all(axes == {1: 0} for axes in layout.axes):
                yield with_layout(strategies.PerStepStrategy)
            if is_product(self.operation):
                yield with_layout(strategies.ZeroFillStrategy)
            else:
                yield with_layout(strategies.PassMasksStrategy)
        if verification.contains_user_code(self.operation):
            yield trace
        if has_one_group and len(layers) > 1:
            yield with_layout(InterceptStrategy)
        if layout.grows_only_along_time:
            yield with_layout(strategies.PadRightStrategy)
        if self._can_run_per_element(layout):
            yield with_layout(strategies.PerElementStrategy)

    def _can_run_per_element(self, layout: SequenceLayout) -> bool:
        """Return whether the batch can be split. A stateful layer needs all of it at once."""
        return layout.grows_only_along_time and not verification.state_variables(self.operation)


def reads_masks(operation: object) -> bool:
    """Return whether an operation is a user's layer that takes a mask or computes one."""
    if not (isinstance(operation, keras.Layer) and _checks.is_user_defined(type(operation))):
        return False
    return computes_own_mask(operation) or "mask" in _compat.call_parameters(operation)


def _advice(operation: object) -> str:
    if verification.contains_user_code(operation):
        return "Write it with layers and `keras.ops`, or let its `call` take a `mask` and heed it"
    return "Put a layer of your own in its place, whose `call` takes a `mask` and heeds it"
