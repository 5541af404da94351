"""Targets for a loss that is a sum over time steps, as every method but untruncated BPTT needs."""

from collections.abc import Collection
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, Mask, Shape
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, CausalModel, Signal, match_names, reading
from keras_rnnbook.training import ctc, losses
from keras_rnnbook.training.loss_properties import get_loss_properties
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.pairing import Pairing, pair_targets
from keras_rnnbook.training.target_formats import (
    check_target_shape,
    ignored_classes,
    target_format,
)


class UnsplitLossError(ValueError):
    """The loss is not a sum over time steps."""


def build_objective(model: keras.Model, pure: PureModel) -> Objective:
    """Return the objective of a compiled model, before any target is at hand.

    Raises:
        ValueError: If the model is not compiled, or its loss is not a sum over time steps.
    """
    if not model.compiled:
        raise ValueError(f"{pure.purpose} needs a loss. Call `compile` on the model first.")
    # The symbolic outputs stand in for the targets, without the last axis where a loss wants that.
    graph = pure.graph
    targets = keras.tree.flatten(graph.output_structure)
    outputs = graph.pack_outputs(list(targets))
    for term in _compat.compiled_losses(model, outputs, outputs) or []:
        signal = graph.outputs[term.output]
        if target_format(term.loss, signal).drops_last_axis:
            targets[term.output] = keras.KerasTensor(signal.shape[:-1])
    try:
        pairing = pair_stepwise_targets(model, pure, graph.pack_outputs(targets), None)
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(
            f"{pure.purpose} needs a loss whose targets have the shape of its output, or are class "
            f"ids. Received {model.loss!r}, which fails on those. Pad the targets to the output's "
            "width and slice them in the loss, which must give one value for each time step."
        ) from error
    return Objective(pure, pairing.terms)


def pair_stepwise_targets(
    model: keras.Model, causal: CausalModel, y: Data, sample_weight: Data
) -> Pairing:
    """Pair the model's losses with targets and sample weights, if they all split over time.

    Raises:
        UnsplitLossError: If the loss is not a sum over time steps.
        ValueError: If a target does not have the shape that its loss takes.
    """

    def refusal(reason: str) -> UnsplitLossError:
        return UnsplitLossError(
            f"{causal.purpose} needs a loss that splits over time, but {reason}. Compile with one "
            "that maps each step's target and output to one value, or train by untruncated BPTT."
        )

    graph = causal.graph
    if _checks.is_user_defined(model.compute_loss):
        raise refusal("this model overrides `compute_loss`")
    pairing = pair_targets(model, y, graph.output_structure, sample_weight)
    if pairing is None or not pairing.terms:
        raise refusal(f"it did not get one target for each of the outputs {graph.output_names}")

    for term in pairing.terms:
        signal = graph.outputs[term.output]
        target = pairing.targets[term.output]
        if ctc.is_ctc(term.loss):
            raise refusal(f"the loss '{term.loss.name}', CTC, aligns whole sequences")
        if len(target.shape) not in (len(signal.shape) - 1, len(signal.shape)):
            raise ValueError(
                f"Expected a target for each step of the output of shape {signal.shape}. "
                f"Received targets of shape {tuple(target.shape)}."
            )
        leading_axes = 2 if signal.is_sequence else 1
        target_step_shape = tuple(target.shape[leading_axes:])
        output_step_shape = tuple(signal.shape[leading_axes:])
        free = (None,) * leading_axes
        check_target_shape(
            term.loss,
            tf.TensorSpec(free + target_step_shape),
            tf.TensorSpec(free + output_step_shape),
        )
        with tf.init_scope():
            splits = _splits_over_time(term, leading_axes, target_step_shape, output_step_shape)
        if not splits:
            raise refusal(
                f"the loss '{term.loss.name}' mixes time steps or batch elements, or weighs steps "
                "by their position, which is a job for `sample_weight`"
            )
    return pairing


def read_targets(
    objective: Objective,
    batch: Batch,
    targets: Data,
    last: Mask,
    hops_seen: tf.Tensor = 0,
    raw: Collection[int] = (),
) -> Batch:
    """Check a user's targets, and return the batch with one array of them for each loss.

    Args:
        objective: The model and its losses.
        batch: The inputs and masks, as arrays `(batch, time, ...)`.
        targets: The targets, nested like the outputs. None means that all are missing.
        last: Flags `(batch, time)` for the hop at which an output without a time axis is scored.
        hops_seen: The number of hops before this batch, if the model has a warm-up.
        raw: The indices of the losses whose targets are yet to be standardised. Those are read as
            float64, to keep all their digits.

    Raises:
        ValueError: If a target has the wrong shape, or holds a class that is out of range.
    """
    model = objective.model
    names = model.graph.output_names
    by_output = [None] * len(names) if targets is None else match_names(targets, names, "targets")
    arrays = []
    for term_index, term in enumerate(objective.terms):
        signal = model.graph.outputs[term.output]
        description = f"target '{names[term.output]}'"
        expected_format = target_format(term.loss, signal)
        expected = signal
        if expected_format.drops_last_axis:
            expected = replace(expected, shape=(*signal.shape[:-1], 1))
        if term_index in raw:
            expected = replace(expected, dtype="float64")
        target = by_output[term.output]
        array = reading.read_target(model, expected, target, description, batch, last, hops_seen)
        if expected_format.is_class_id:
            _check_classes(array, term.loss, signal, description)
        arrays.append(array)
    return batch._replace(targets=arrays).repeat_over_time()


def _check_classes(ids: np.ndarray, loss: keras.Loss, output: Signal, description: str) -> None:
    """Refuse a class id that is out of range, unless the loss ignores it."""
    class_count = output.shape[-1]
    invalid = ids[(ids < 0) | (ids >= class_count)]
    if invalid.size:  # Finding the ignored classes is slow.
        invalid = invalid[~np.isin(invalid, ignored_classes(loss, output))]
    if invalid.size:
        raise ValueError(
            f"Expected the classes in {description} to lie in [0, {class_count}). Received "
            f"{invalid[0]:g}. Mark a missing one with NaN."
        )


def _splits_over_time(
    term: _compat.LossTerm, leading_axes: int, target_step_shape: Shape, output_step_shape: Shape
) -> bool:
    """Return whether the loss of a random batch is the sum of the losses of its single steps."""
    generator = np.random.default_rng(0)
    leading = (2, 3)[:leading_axes]
    y_pred = generator.uniform(0.1, 0.9, (*leading, *output_step_shape)).astype("float32")
    y = generator.uniform(0.1, 0.9, (*leading, *target_step_shape)).astype("float32")
    if y.size != y_pred.size:
        y = y.round()  # The targets are class ids.
    if not get_loss_properties(term.loss, y, tf.constant(y_pred)).time_invariant:
        return False

    def total_loss(part: tuple[slice, ...]) -> float:
        loss_sum = losses.sum_stepwise_loss(term, y[part], tf.constant(y_pred[part]), None, None)
        return float(loss_sum.total)

    single_steps = [tuple(slice(i, i + 1) for i in index) for index in np.ndindex(leading)]
    sum_of_steps = sum(total_loss(step) for step in single_steps)
    return bool(np.isclose(total_loss(()), sum_of_steps, rtol=1e-4, equal_nan=True))
