"""Matches the targets and sample weights of a batch with a model's outputs and compiled losses."""

from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data, Tensors
from keras_rnnbook.training.compilation import compile_state
from keras_rnnbook.training.loss_properties import get_loss_properties
from keras_rnnbook.training.target_formats import check_target_shape


class Pairing(NamedTuple):
    """The compiled losses, and the data that they need.

    Attributes:
        terms: The losses. `term.output` is an index into the other two lists.
        targets: The target of each of the flattened outputs, or None.
        sample_weights: The sample weights of each of them, or None.
    """

    terms: list[_compat.LossTerm]
    targets: Tensors
    sample_weights: Tensors


def pair_targets(model: keras.Model, y: Data, y_pred: Data, sample_weight: Data) -> Pairing | None:
    """Pair targets and weights with the outputs. Return None if only Keras can make sense of them.

    Raises:
        ValueError: If a target does not have the shape that its loss takes.
    """
    outputs = keras.tree.flatten(y_pred)
    targets = _order_like_outputs(model, y, y_pred)
    if keras.tree.is_nested(sample_weight):
        weights = _order_like_outputs(model, sample_weight, y_pred)
    else:
        weights = [sample_weight] * len(outputs)
    if targets is None or weights is None:
        return None
    terms = _compat.compiled_losses(model, keras.tree.pack_sequence_as(y_pred, targets), y_pred)
    if terms is None or any(targets[term.output] is None for term in terms):
        return None

    for term in terms:
        i = term.output
        targets[i] = check_target_shape(term.loss, targets[i], outputs[i])
    if compile_state(model).missing == "value":
        for position, term in enumerate(terms):
            i = term.output
            by_value = _can_drop_single_values(term.loss, targets[i], outputs[i], weights[i])
            terms[position] = term._replace(by_value=by_value)
    return Pairing(terms, targets, weights)


def _can_drop_single_values(
    loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None
) -> bool:
    """Return whether a missing value can be left out without the rest of its time step."""
    properties = get_loss_properties(loss, y, y_pred)
    if properties.order_invariant:
        # Such a loss is handed just the measured values, and XLA needs a fixed number of them.
        return sample_weight is None and not (properties.handles_nan or _compat.inside_xla())
    return properties.additive and y_pred.shape[-1] != 1


def _order_like_outputs(model: keras.Model, data: object, y_pred: Data) -> Tensors | None:
    """Return one item of `data` for each of the flattened outputs, or None if they do not match."""
    items = keras.tree.flatten(data)
    output_count = len(keras.tree.flatten(y_pred))
    if not isinstance(data, dict):
        return items if len(items) == output_count else None
    names = sorted(y_pred) if isinstance(y_pred, dict) else getattr(model, "output_names", [])
    is_flat = len(items) == len(data)
    if len(names) == output_count and is_flat and set(data) <= set(names):
        return [data.get(name) for name in names]
    return None
