"""Runs a causal model on whole sequences of any lengths, as `fit` and a stateless file do."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.engines import current_policy
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.timing import Count, Timing
from keras_rnnbook.ops import masks, pad_to
from keras_rnnbook.ops.assertions import with_assertion

if TYPE_CHECKING:  # A causal model is itself verified on whole sequences when it is made.
    from keras_rnnbook.graph.causal import CausalModel


def run_sequences(model: "CausalModel", inputs: Tensors, training: bool = False) -> Tensors:
    """Return what the model's `call` gives on whole sequences."""
    batch = make_whole_batch(model, inputs)
    batch_size = tf.shape(inputs[0])[0]
    length = _input_length(model, inputs)
    if training:
        noise = model.sample_noise(batch_size, model.clock.hops_to_finish(length), length)
        batch = batch._replace(noise=noise)
    outputs = model(batch, model.initial_state(batch_size), training).outputs
    for i, signal in enumerate(model.graph.outputs):
        if signal.is_sequence and not model.at_input_rate:
            trim = partial(model.clock.trim, timing=signal.timing, length=length)
            outputs[i] = _compat.map_with_mask(outputs[i], trim)
    return outputs


def make_whole_batch(model: "CausalModel", inputs: Sequence[tf.Tensor]) -> Batch:
    """Return a batch of whole sequences, with as many hops as it takes to finish them.

    It fails when it is run, if the model's padding is such that windows would differ from `call`.
    """
    signals = model.graph.inputs
    masking = model.input_masking
    model_masks = _counted_masks(model, inputs)
    mask = reduce(masks.intersect, model_masks, None)
    if model.at_input_rate:
        input_masks = [
            masks.materialize(mask, x) if signal.is_sequence else None
            for signal, x in zip(signals, inputs, strict=True)
        ]
        batch = model.make_batch(inputs, None)._replace(masks=input_masks)
    else:
        batch = _finishing_batch(model, inputs, mask)
    if mask is None:
        return batch
    holds = tf.reduce_all(mask == reduce(masks.union, model_masks)) & _can_skip(model, mask)
    message = f"{masking.requirement} Pad on the right, or use untruncated BPTT."
    if masking.shifts_outputs:
        message = (
            "Expected padding only before or after a sequence, and in all inputs alike, as the "
            "model looks ahead. Before a sequence it must be whole hops. Pad on the right, or use "
            "untruncated BPTT."
        )
    portable = current_policy().portable
    return batch._replace(
        inputs=[with_assertion(holds, x, message, portable) for x in batch.inputs]
    )


def sequence_lengths(model: "CausalModel", inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return the length of each batch element in input steps, without its padding."""
    mask = reduce(masks.intersect, _counted_masks(model, inputs), None)
    if mask is None:
        return tf.fill(tf.shape(inputs[0])[:1], _input_length(model, inputs))
    return masks.lengths(mask)


def _counted_masks(model: "CausalModel", inputs: Sequence[tf.Tensor]) -> Tensors:
    """Return the masks that the model makes of its inputs, if it counts the steps they leave."""
    masking = model.input_masking
    model_masks = masking.masks_at_input_rate(inputs) if masking.masks_whole_hops else []
    return [masks.to_step_mask(mask) for mask in model_masks if mask is not None]


def _input_length(model: "CausalModel", inputs: Sequence[tf.Tensor]) -> Count:
    """Return the number of time steps in the fastest input."""
    pairs = zip(model.graph.inputs, inputs, strict=True)
    fastest = next(x for signal, x in pairs if signal.is_sequence and signal.timing.hop == 1)
    return keras.ops.shape(fastest)[1]


def _finishing_batch(model: "CausalModel", inputs: Sequence[tf.Tensor], mask: Mask) -> Batch:
    """Return a batch in which each sequence runs on past its end, until its tail has come out."""
    clock = model.clock
    length = _input_length(model, inputs)
    hops = clock.hops_to_finish(length)

    def extended(signal: Signal, x: tf.Tensor) -> tf.Tensor:
        # The last step repeats, as the model may not take zeros.
        positions = tf.range(hops * clock.steps_per_hop(signal.timing))
        return tf.gather(x, tf.minimum(positions, tf.shape(x)[1] - 1), axis=1)

    pairs = zip(model.graph.inputs, inputs, strict=True)
    inputs = [extended(signal, x) if signal.is_sequence else x for signal, x in pairs]
    if mask is None:
        mask = tf.ones((keras.ops.shape(inputs[0])[0], length), tf.bool)
    ends = masks.end_positions(mask)[:, None]
    steps_left = ends - tf.range(hops) * clock.hop
    starts_with_data = pad_to(mask, hops * clock.hop)[:, :: clock.hop]
    is_finishing = (ends > 0) & (steps_left <= 0) & (steps_left > -clock.tail)
    batch = model.make_batch(inputs, clock.spread(starts_with_data | is_finishing, Timing()))
    return batch._replace(steps_left=[tf.cast(tf.minimum(steps_left, clock.hop), tf.float32)])


def _can_skip(model: "CausalModel", mask: tf.Tensor) -> tf.Tensor:
    """Return whether padding covers whole hops up to each sequence's end.

    A model that looks ahead can have no gap within a sequence either. Its outputs from before the
    gap would come out after it, and so be paired with the wrong targets.
    """
    clock = model.clock
    length = keras.ops.shape(mask)[1]
    is_past_end = tf.range(length) >= masks.end_positions(mask)[:, None]
    hop_has_data = masks.repeat_steps(mask[:, :: clock.hop], clock.hop)[:, :length]
    allowed = mask == hop_has_data
    if model.input_masking.shifts_outputs:
        allowed &= mask | (masks.cumulative_lengths(mask) == 0)
    return tf.reduce_all(allowed | is_past_end)
