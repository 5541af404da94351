"""The steps that an `rb` model masks itself, as its state-passing form meets them.

Where each signal has the steps of the inputs, masks travel on the tensors. Strides and unpadded
windows count steps, so a model that has them can only skip whole hops of its inputs.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.engines import current_policy
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Call, Graph, Signal
from keras_rnnbook.graph.masking.base import step_mask_of
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings
from keras_rnnbook.graph.masking.masked_graph import MaskedGraph, starts_a_mask
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.assertions import with_assertion


class _Completed(Batch):
    """Its masks include the model's own."""


class InputMasking:
    def __init__(self, graph: Graph) -> None:
        """Before anything is noted on the graph's signals."""
        self._graph, self._masked = graph, MaskedGraph(graph.copy())
        self._programs = _compat.Cache()
        self.makes_masks = self._masked.makes_masks and all(x.skips_padding for x in graph.calls)
        self.counting: Call | None = None  # the first call that goes by the number of steps

    @property
    def masks_whole_hops(self) -> bool:
        """Whether the model both masks steps and counts them."""
        return self.makes_masks and self.counting is not None

    def set_clock(self, clock: HopClock) -> None:
        self._clock, late = clock, dict[Signal, Call]()
        early = (
            [rule.call.name for rule, _ in self._masked.plan.searches] if self.makes_masks else []
        )
        for call in self._graph.calls:
            maker = next((late[x] for x in call.inputs if x in late), None)
            gaps = self.makes_masks and type(call.operation) is MaskNaN
            if starts_a_mask(call) and not (gaps or call.name in early):
                maker = maker or call
            if moves_steps(call):
                self.counting = self.counting or call
                if maker and call.skips_padding:
                    raise NotCausalError(
                        f"{call} counts the steps that {maker} leaves, and a stream must know "
                        "those from its inputs. Put the masking layer first in the model."
                    )
            late.update({y: maker for y in call.outputs if maker and y.is_sequence})

    def masks_of_inputs(self, inputs: Sequence[tf.Tensor]) -> list[Mask]:
        """The mask of each input, for inputs as `call` takes them."""
        if not self.makes_masks:
            return [None] * len(inputs)
        signals = self._masked.graph.inputs
        found = self._masked.input_masks(dict(zip(signals, map(tf.identity, inputs), strict=True)))
        pairs = zip(signals, self._graph.inputs, strict=True)
        return [found.get(x) if own.is_sequence else None for x, own in pairs]

    def masks_of_batch(self, batch: Batch) -> list[Mask]:
        """The same for a batch, unfolded."""
        pairs = zip(self._graph.inputs, batch.inputs, strict=True)
        return self.masks_of_inputs(
            [self._clock.unfold(x, s.timing) if s.is_sequence else x[:, 0] for s, x in pairs]
        )

    def add_model_masks(self, batch: Batch) -> Batch:
        """With each hop masked in which the model would mask a step."""
        if not self.masks_whole_hops or isinstance(batch, _Completed):
            return batch
        kept = self._clock.fold(reduce(masks.intersect, self.masks_of_batch(batch)), Timing())
        if kept is None:
            return _Completed(*batch)

        def narrowed(mask: Mask) -> tf.Tensor:
            mask = tf.ones_like(kept) if mask is None else tf.convert_to_tensor(mask)
            return mask & (tf.reduce_all(kept | ~mask, 2, True) if self._clock.hop > 1 else kept)

        pairs = zip(self._graph.inputs, batch.masks, strict=True)
        return _Completed(
            *batch._replace(masks=[narrowed(m) if x.is_sequence else m for x, m in pairs])
        )

    def dropped_steps(self, batch: Batch) -> tf.Tensor | None:
        """The steps, `(batch, time)`, that `completed` masks though the model would read them."""
        if not self.masks_whole_hops:
            return None
        read = reduce(masks.union, self.masks_of_batch(batch))
        given, kept = (reduce(masks.union, x.masks) for x in (batch, self.add_model_masks(batch)))
        if read is None:
            return None
        unfold = partial(self._clock.unfold, timing=Timing())
        return masks.intersect(read, unfold(given)) & ~unfold(kept)

    def check_sequences(self, batch: Batch, found: list[Mask], whole_hops: bool) -> Batch:
        """Sequences under the `found` masks. Unless `whole_hops`, a row may end within one."""
        if all(mask is None for mask in found):
            return batch
        holds = tf.reduce_all(reduce(masks.intersect, found) == reduce(masks.union, found))
        if self._clock.hop > 1:
            mask = batch.step_mask
            whole, used = tf.reduce_all(mask, 2), tf.reduce_any(mask, 2)
            ends = masks.last_step_mask(used) & tf.reduce_all(mask[:, :, :-1] | ~mask[:, :, 1:], 2)
            holds &= tf.reduce_all(whole | ~used | (ends & (not whole_hops)))
        message = f"{self.requirement} Pad on the right, or by whole hops; or use untruncated BPTT."
        check = partial(with_assertion, holds, message=message, portable=current_policy().portable)
        return batch._replace(inputs=list(map(check, batch.inputs)))

    def evaluate(self, method: Callable[[Batch], Any], batch: Batch) -> list[np.ndarray | None]:
        """Runs `found_in` or `lost` as one program."""
        given, present = Batch(batch.inputs, batch.masks), list[bool]()

        def body(batch: Batch) -> Tensors:
            found = keras.tree.flatten(method(batch))
            present[:] = [x is not None for x in found]
            return [x for x in found if x is not None]

        def trace() -> tuple[_compat.FlatFunction, list[bool]]:
            specs = given.map(lambda x: tf.TensorSpec((None, None, *x.shape[2:]), x.dtype))
            return _compat.trace_flat(body, [specs], serial=True), present

        run, present = self._programs.get((method, *(x.dtype for x in batch.inputs)), trace)
        results = iter(run(*given.flatten()))
        return [next(results).numpy() if own else None for own in present]

    def check_computed_ids(self, inputs: Sequence[np.ndarray], valid: np.ndarray) -> None:
        """Those that an embedding reads from a column of an input, say."""
        if self._computes_ids:
            pairs = zip(self._graph.inputs, inputs, strict=True)
            xs = [tf.cast(x[valid][None] if s.is_sequence else x[:1], s.dtype) for s, x in pairs]
            self._masked.checked_ids(xs)

    @cached_property
    def _computes_ids(self) -> bool:
        lookups = [call for call in self._graph.calls if holds_embeddings(call.operation)]
        return any(x not in self._graph.inputs for call in lookups for x in call.inputs)

    @property
    def requirement(self) -> str:
        """What its inputs must keep to, as the start of a message."""
        hops = f"whole hops of {self._clock.hop} steps" if self._clock.hop > 1 else "the same steps"
        return (
            f"Expected the model to mask {hops} in all its inputs, as {self.counting} counts them."
        )


def moves_steps(call: Call) -> bool:
    return any(y.is_sequence and y.timing[:2] != call.timing[:2] for y in call.outputs)


def carried_mask(call: Call, tensors: dict[Signal, tf.Tensor]) -> Mask:
    """The mask that the tensors of an `rb` model bring to a call."""
    read = [tensors[x] for x in call.inputs if x.is_sequence and call.skips_padding]
    return reduce(masks.intersect, map(step_mask_of, read), None)
