"""Targets for a loss that is a sum over steps, as every method but whole BPTT needs."""

from collections.abc import Collection
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, Mask, Shape
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, CausalModel, match_names, reading
from keras_rnnbook.training import ctc, losses
from keras_rnnbook.training.losses import Pairing
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.target_formats import checked_target, ignored_classes, target_format


class UnsplitLossError(ValueError):
    """The loss is no sum over steps."""


def pair_by_step(model: keras.Model, causal: CausalModel, y: Data, weights: Data) -> Pairing:
    """The model's losses with these targets and sample weights, or a refusal."""

    def refuse(reason: str) -> ValueError:
        return UnsplitLossError(
            f"{causal.purpose} needs a loss that splits over time, but {reason}. Compile with one "
            "that maps each step's target and output to one value, or train by untruncated BPTT."
        )

    graph = causal.graph
    if _checks.is_user_defined(model.compute_loss):
        raise refuse("this model overrides `compute_loss`")
    pairing = losses.pair(model, y, graph.output_structure, weights)
    if pairing is None or not pairing.terms:
        raise refuse(f"it did not get one target for each of the outputs {graph.output_names}")
    for term in pairing.terms:
        signal, target = graph.outputs[term.output], pairing.targets[term.output]
        leading = 1 + signal.is_sequence
        if ctc.is_ctc(term.loss):
            raise refuse(f"the loss '{term.loss.name}', CTC, aligns whole sequences")
        if len(target.shape) not in (len(signal.shape) - 1, len(signal.shape)):
            raise ValueError(
                f"Expected a target for each step of the output of shape {signal.shape}. "
                f"Received targets of shape {tuple(target.shape)}."
            )
        checked_target(
            term.loss,
            *(
                tf.TensorSpec((None,) * leading + tuple(x.shape[leading:]))
                for x in (target, signal)
            ),
        )
        with tf.init_scope():
            if not _splits(term, leading, target.shape[leading:], signal.shape[leading:]):
                raise refuse(
                    f"the loss '{term.loss.name}' mixes steps or rows, or weighs steps by their "
                    "position, which is a job for `sample_weight`"
                )
    return pairing


def build_objective(model: keras.Model, pure: PureModel) -> Objective:
    """The compiled model's, before any target is at hand."""
    if not model.compiled:
        raise ValueError(f"{pure.purpose} needs a loss. Call `compile` on the model first.")
    graph, like = pure.graph, keras.tree.flatten(pure.graph.output_structure)
    outputs = graph.pack_outputs(list(like))
    for term in _compat.compiled_losses(model, outputs, outputs) or []:
        if target_format(term.loss, graph.outputs[term.output]).drops_last_axis:
            like[term.output] = keras.KerasTensor(graph.outputs[term.output].shape[:-1])
    return Objective(pure, pair_by_step(model, pure, graph.pack_outputs(like), None).terms)


def read_targets(
    objective: Objective,
    batch: Batch,
    targets: Data,
    last: Mask,
    seen: tf.Tensor = 0,
    raw: Collection[int] = (),
) -> Batch:
    """The batch with a target for each loss, checked against it. None is missing throughout.

    Those at the places `raw` are yet to be standardised, and keep all their digits.
    """
    pure, graph, arrays = objective.model, objective.model.graph, []
    names = graph.output_names
    given = [None] * len(names) if targets is None else match_names(targets, names, "targets")
    for place, (i, loss, *_) in enumerate(objective.terms):
        signal, what = graph.outputs[i], f"target '{names[i]}'"
        form = target_format(loss, signal)
        like = replace(signal, shape=(*signal.shape[:-1], 1)) if form.drops_last_axis else signal
        like = replace(like, dtype="float64") if place in raw else like
        arrays.append(y := reading.read_target(pure, like, given[i], what, batch, last, seen))
        wrong = y[(y < 0) | (y >= signal.shape[-1])] if form.is_class_id else y[:0]
        if wrong.size and (wrong := wrong[~np.isin(wrong, ignored_classes(loss, signal))]).size:
            raise ValueError(
                f"Expected the classes in {what} to lie in [0, {signal.shape[-1]}). Received "
                f"{wrong[0]:g}. Mark a missing one with NaN."
            )
    return batch._replace(targets=arrays).repeat_over_time()


def count_discarded_values(objective: Objective, batch: Batch) -> int:
    """How many measured values give no loss, as their step also holds a NaN."""
    count = 0
    for term, y in zip(objective.terms, batch.targets, strict=True):
        if not term.by_value and y.ndim > 2 and (gaps := np.isnan(y)).any():
            gaps = gaps[batch.mask]
            count += np.sum(~gaps & gaps.any(axis=-1, keepdims=True))
    return int(count)


def _splits(term: _compat.LossTerm, leading: int, target: Shape, output: Shape) -> bool:
    """Tries the loss on made-up numbers, whole and one step of one row at a time."""
    generator, shape = np.random.default_rng(0), (2, 3)[:leading]
    y_pred = generator.uniform(0.1, 0.9, (*shape, *output)).astype("float32")
    y = generator.uniform(0.1, 0.9, (*shape, *target)).astype("float32")
    y = y if y.size == y_pred.size else y.round()  # class numbers
    if not losses.anatomy_of(term.loss, y, tf.constant(y_pred)).timeless:
        return False

    def total(at: tuple[slice, ...]) -> float:
        return float(losses.score(term, y[at], tf.constant(y_pred[at]), None, None).total)

    steps = sum(total(tuple(slice(i, i + 1) for i in at)) for at in np.ndindex(shape))
    return bool(np.isclose(total(()), steps, rtol=1e-4, equal_nan=True))
