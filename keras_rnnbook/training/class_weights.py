"""Class weights as sample weights. Keras would take a label for each time step to be one-hot."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config, Data
from keras_rnnbook.training.compilation import compile_state


def read_class_weight(class_weight: Mapping[int, float]) -> dict[int, float]:
    """Check a user's `class_weight`, and return it with plain numbers as keys and values."""
    try:
        return {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            "Expected `class_weight` to be a dictionary from class numbers to weights. "
            f"Received: class_weight={class_weight!r}"
        ) from None


def add_sample_weights(
    data: Data, class_weight: Mapping[int, float], output_rank: int
) -> tuple[Data, Data, tf.Tensor]:
    """Return a batch `(x, y)` with a weight for each label. A class that is not listed gets 1."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if sample_weight is not None or keras.tree.is_nested(y):
        raise ValueError(
            "Expected `class_weight` for one target, and without sample weights. Otherwise pass "
            "it as a part of the sample weights."
        )
    labels = tf.cast(y, tf.float32)
    if labels.shape.rank == output_rank > 1:
        is_one_hot = labels.shape[-1] != 1
        labels = tf.cast(tf.argmax(labels, -1), tf.float32) if is_one_hot else labels[..., 0]

    classes = sorted(class_weight)
    table = tf.constant([class_weight[c] for c in classes], keras.config.floatx())
    flat_labels = tf.reshape(tf.round(labels), [-1])
    # Without the last class, the search cannot give an index past the end.
    indices = tf.searchsorted(tf.constant(classes[:-1], tf.float32), flat_labels)
    is_listed = tf.gather(tf.constant(classes, tf.float32), indices) == flat_labels
    weights = tf.reshape(tf.where(is_listed, tf.gather(table, indices), 1), tf.shape(labels))
    return x, y, tf.ensure_shape(weights, labels.shape)


@contextmanager
def weighing_each_step(model: keras.Model, fit_arguments: Config) -> Iterator[None]:
    """Move `class_weight` from the arguments of `fit` into the train step, for this block.

    It is left to Keras if the output is known to have no time axis.
    """
    graph = _compat.graph_of(model)
    if not fit_arguments.get("class_weight") or (graph and len(graph.outputs[0].shape) < 3):
        yield
        return
    state = compile_state(model)
    state.class_weight = read_class_weight(fit_arguments.pop("class_weight"))
    # The weights become constants of the traced step, so that must be traced anew.
    unweighted_function = model.train_function
    model.train_function = None
    try:
        yield
    finally:
        state.class_weight = None
        model.train_function = unweighted_function


def output_rank(model: keras.Model, x: Data) -> int:
    """Return the rank of the model's first output on these inputs."""
    graph = _compat.graph_of(model)
    if graph:
        return len(graph.outputs[0].shape)
    symbolic_inputs = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), x)
    return len(keras.tree.flatten(model(symbolic_inputs))[0].shape)
