"""The time steps that an `rb` model masks by itself, as its `CausalModel` has to handle them.

Where every signal has the time steps of the inputs, masks simply travel on the tensors. Strides
and unpadded windows count steps, so a model that has them can only skip whole hops of its inputs.
"""

from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cached_property, reduce

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.masking.base import step_mask_of
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings
from keras_rnnbook.graph.masking.masked_graph import MaskedGraph, starts_a_mask
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.ops import masks


class _BatchWithModelMasks(Batch):
    """A batch whose masks already include those that the model makes."""


class InputMasking:
    """Computes the masks that a model makes from the values of its inputs.

    Make it before `CausalModel` annotates the graph's signals, and call `set_clock` afterwards.

    Attributes:
        makes_masks: Whether the model is an `rb` model in which some layer makes a mask.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._masked_graph = MaskedGraph(graph.copy())
        self._first_counting_call: Call | None = None
        is_rb_model = all(call.skips_padding for call in graph.calls)
        self.makes_masks = self._masked_graph.makes_masks and is_rb_model

    @property
    def masks_whole_hops(self) -> bool:
        """Whether the model both masks time steps and counts them, so it can skip only hops."""
        return self.makes_masks and self._first_counting_call is not None

    @property
    def shifts_outputs(self) -> bool:
        """Whether padding would come between an output sequence's steps and their positions.

        A look-ahead waits for the next valid time steps, however far off those are.
        """
        has_sequences = any(y.is_sequence for y in self._graph.outputs)
        return self.masks_whole_hops and bool(self._clock.tail) and has_sequences

    @property
    def requirement(self) -> str:
        """What the padding of the inputs must keep to, as the first sentence of a message."""
        if self.shifts_outputs:
            return (
                "Expected no padding, as the model looks ahead, and its outputs from before the "
                "padding would come out after it."
            )
        hop = self._clock.hop
        steps = f"whole hops of {hop} steps" if hop > 1 else "the same steps"
        return (
            f"Expected the model to mask {steps} in all its inputs, as "
            f"{self._first_counting_call} counts them."
        )

    def set_clock(self, clock: HopClock, reading_first_steps: Collection[Call]) -> None:
        """Take the model's clock, and find the calls that count time steps, beside those given.

        Raises:
            NotCausalError: If such a call reads a mask that cannot be known from the inputs.
        """
        self._clock = clock
        # For each signal whose mask is not known from the inputs, the call that made that mask.
        late_mask_maker: dict[Signal, Call] = {}
        for call in self._graph.calls:
            maker = next((late_mask_maker[x] for x in call.inputs if x in late_mask_maker), None)
            if maker is None and starts_a_mask(call) and not self._is_known_from_inputs(call):
                maker = call
            if changes_timing(call) or call in reading_first_steps:
                self._first_counting_call = self._first_counting_call or call
                if maker and call.skips_padding:
                    raise NotCausalError(
                        f"{call} counts the steps that {maker} leaves, and a stream must know "
                        "those from its inputs. Put the masking layer first in the model."
                    )
            if maker:
                late_mask_maker.update({y: maker for y in call.outputs if y.is_sequence})

    def masks_of_inputs(self, inputs: Sequence[tf.Tensor]) -> list[Mask]:
        """Return the mask that the model makes of each input, for inputs as `call` takes them."""
        if not self.makes_masks:
            return [None] * len(inputs)
        copied_signals = self._masked_graph.graph.inputs
        tensors = dict(zip(copied_signals, map(tf.identity, inputs), strict=True))
        input_masks = self._masked_graph.input_masks(tensors)
        return [
            input_masks.get(copied) if signal.is_sequence else None
            for copied, signal in zip(copied_signals, self._graph.inputs, strict=True)
        ]

    def masks_at_input_rate(self, inputs: Sequence[tf.Tensor]) -> list[Mask]:
        """Return `masks_of_inputs`, each with the time steps of the fastest input."""
        pairs = zip(self.masks_of_inputs(inputs), self._graph.inputs, strict=True)
        return [signal.timing.at_input_rate(mask) for mask, signal in pairs]

    def masks_of_batch(self, batch: Batch) -> list[Mask]:
        """Return `masks_at_input_rate` for a batch. Past a sequence's end, nothing is padding."""
        input_masks = self.masks_at_input_rate(
            batch.unfolded_inputs(self._graph.inputs, self._clock)
        )
        if not batch.steps_left:
            return input_masks
        is_past_end = ~self._clock.before_end(batch.steps_left[0], Timing())
        return [None if mask is None else masks.union(mask, is_past_end) for mask in input_masks]

    def add_model_masks(self, batch: Batch) -> Batch:
        """Return the batch with each hop masked in which the model would mask a time step."""
        if not self.masks_whole_hops or isinstance(batch, _BatchWithModelMasks):
            return batch
        unpadded = reduce(masks.intersect, self.masks_of_batch(batch))
        if unpadded is None:
            return _BatchWithModelMasks(*batch)
        unpadded = self._clock.fold(unpadded, Timing())

        def narrow(mask: Mask) -> tf.Tensor:
            mask = tf.ones_like(unpadded) if mask is None else tf.convert_to_tensor(mask)
            if self._clock.hop == 1:
                return mask & unpadded
            return mask & tf.reduce_all(unpadded | ~mask, axis=2, keepdims=True)

        narrowed = [
            narrow(mask) if signal.is_sequence else mask
            for signal, mask in zip(self._graph.inputs, batch.masks, strict=True)
        ]
        return _BatchWithModelMasks(*batch._replace(masks=narrowed))

    def dropped_steps(self, batch: Batch) -> tf.Tensor | None:
        """Return the steps, `(batch, time)`, that break the `requirement`.

        Those are the ones that hold data but are skipped with their hop, or else all the padding.
        """
        if not self.masks_whole_hops:
            return None
        holds_data = reduce(masks.union, self.masks_of_batch(batch))
        if holds_data is None:
            return None
        given = self._clock.unfold(reduce(masks.union, batch.masks), Timing())
        kept = reduce(masks.union, self.add_model_masks(batch).masks)
        wanted = given if self.shifts_outputs else masks.intersect(holds_data, given)
        skipped = ~self._clock.unfold(kept, Timing())
        return skipped if wanted is None else wanted & skipped

    def check_computed_ids(self, inputs: Sequence[np.ndarray], valid: np.ndarray) -> None:
        """Raise `ValueError` for an unknown id that is computed from the inputs, as by a slice."""
        if not self._computes_ids:
            return
        signals = self._graph.inputs
        # The valid time steps run as one sequence, unless each batch element has inputs of its own.
        groups = [slice(None)]
        if not all(signal.is_sequence for signal in signals):
            groups = [slice(i, i + 1) for i in range(len(valid))]
        for group in groups:
            valid_steps = []
            for signal, x in zip(signals, inputs, strict=True):
                part = x[group]
                if signal.is_sequence:
                    part = part[signal.timing.at_own_rate(valid[group])][None]
                valid_steps.append(tf.cast(part, signal.dtype))
            self._masked_graph.assert_ids(valid_steps)

    def find_hidden_lookups(self, not_after: Collection[str] = ()) -> list[Signal]:
        """See `MaskedGraph.find_hidden_lookups`."""
        return self._masked_graph.find_hidden_lookups(not_after)

    def run_lookups(self, inputs: Tensors, lookups: list[Signal]) -> Tensors:
        """Return tensors that fail on an unknown id in these lookups, to run before XLA does."""
        return self._masked_graph.run_lookups(inputs, lookups)

    @cached_property
    def _computes_ids(self) -> bool:
        """Whether an embedding reads something other than one of the model's inputs."""
        lookups = [call for call in self._graph.calls if holds_embeddings(call.operation)]
        return any(x not in self._graph.inputs for call in lookups for x in call.inputs)

    def _is_known_from_inputs(self, call: Call) -> bool:
        """Return whether the mask that a call makes can be computed before the graph runs."""
        if not self.makes_masks:
            return False
        early_calls = [search.rule.call.name for search in self._masked_graph.plan.searches]
        return type(call.operation) is MaskNaN or call.name in early_calls


def changes_timing(call: Call) -> bool:
    """Return whether a call's output has other steps in a stream than its input."""

    def extent(timing: Timing) -> tuple[Fraction, int, int]:
        return timing.hop, timing.warm_up, timing.tail

    return any(y.is_sequence and extent(y.timing) != extent(call.timing) for y in call.outputs)


def carried_mask(call: Call, tensors: dict[Signal, tf.Tensor]) -> Mask:
    """Return the mask that a call's input tensors carry, if it is a call of an `rb` model."""
    if not call.skips_padding:
        return None
    carried = [step_mask_of(tensors[x]) for x in call.inputs if x.is_sequence]
    return reduce(masks.intersect, carried, None)
