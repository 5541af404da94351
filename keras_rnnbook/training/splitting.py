"""Whether a model's loss is a sum over steps, as every method but whole BPTT needs."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.streaming.form import Form
from keras_rnnbook.training import objective


def split_objective(
    model: Any, form: Form, y: Any, sample_weight: Any, purpose: str
) -> objective.Objective:
    """The model's objective on these targets, or a refusal."""

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"{purpose} needs a loss that splits over time, but {reason}. Compile with a loss "
            "that maps each step's target and output to one value, or train by untruncated BPTT."
        )

    if overrides_loss(model):
        raise refuse("this model overrides `compute_loss`")
    outputs = form.graph.pack_outputs(_keras.graph_of(model).outputs)
    goal = objective.objective(model, y, outputs, sample_weight)
    if goal is None or not goal.terms:
        raise refuse(f"it did not get one target for each of the outputs {form.graph.output_names}")
    for term in goal.terms:
        signal, target = form.graph.outputs[term.output], goal.targets[term.output]
        leading = 1 + (signal in form.clocks)
        if len(target.shape) not in (len(signal.shape) - 1, len(signal.shape)):
            raise ValueError(
                f"Expected a target for each step of the output of shape {signal.shape}. "
                f"Received targets of shape {tuple(target.shape)}."
            )
        with tf.init_scope():
            if not _splits(term.loss, leading, target.shape[leading:], signal.shape[leading:]):
                raise refuse(f"the loss '{term.loss.name}' mixes steps or rows")
    return goal


def overrides_loss(model: keras.Model) -> bool:
    return not model.compute_loss.__module__.startswith(("keras.", "keras_rnnbook."))


def _splits(loss: keras.losses.Loss, leading: int, target: Any, output: Any) -> bool:
    """Tries the loss on made-up numbers, whole and one step of one row at a time."""
    generator, shape = np.random.default_rng(0), (2, 3)[:leading]
    y_pred = generator.uniform(0.1, 0.9, (*shape, *output)).astype("float32")
    y = generator.uniform(0.1, 0.9, (*shape, *target)).astype("float32")
    y = y if y.size == y_pred.size else y.round()  # class numbers
    if not objective.is_stepwise(loss, y, tf.constant(y_pred)):
        return False

    def total(at: Any) -> float:
        return float(objective.score(loss, y[at], tf.constant(y_pred[at]), None, None).total)

    steps = sum(total(tuple(slice(i, i + 1) for i in at)) for at in np.ndindex(shape))
    return bool(np.isclose(total(...), steps, rtol=1e-4, equal_nan=True))
