"""Class weights as sample weights. Keras would take a row's labels, one a step, for one-hot."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config, Data
from keras_rnnbook.training.compilation import compile_state


def checked_table(class_weight: Mapping[int, float]) -> dict[int, float]:
    try:
        return {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            "Expected `class_weight` to be a dictionary from class numbers to weights. "
            f"Received: class_weight={class_weight!r}"
        ) from None


def weighted(data: Data, table: Mapping[int, float], output_rank: int) -> tuple[Data, ...]:
    """The batch with a weight for each label. A class that is not in the table has weight 1."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if sample_weight is not None or keras.tree.is_nested(y):
        raise ValueError(
            "Expected `class_weight` for one target, and without sample weights. Otherwise pass "
            "it as a part of the sample weights."
        )
    labels = tf.cast(y, tf.float32)
    if labels.shape.rank == output_rank > 1:
        one_hot = labels.shape[-1] != 1
        labels = tf.cast(tf.argmax(labels, -1), tf.float32) if one_hot else labels[..., 0]
    classes, order = sorted(table), tf.reshape(tf.round(labels), [-1])
    place = tf.searchsorted(tf.constant(classes[:-1], tf.float32), order)
    known = tf.gather(tf.constant(classes, tf.float32), place) == order
    weights = tf.gather(tf.constant([table[c] for c in classes], keras.config.floatx()), place)
    weights = tf.reshape(tf.where(known, weights, 1), tf.shape(labels))
    return x, y, tf.ensure_shape(weights, labels.shape)


@contextmanager
def weighing(model: keras.Model, arguments: Config) -> Iterator[None]:
    """Takes `class_weight` out of the arguments of `fit`, unless each row has one label."""
    graph, books = _compat.graph_of(model), compile_state(model)
    if not arguments.get("class_weight") or (graph and len(graph.outputs[0].shape) < 3):
        yield
        return
    books.class_weight = checked_table(arguments.pop("class_weight"))
    plain, model.train_function = model.train_function, None
    try:
        yield
    finally:
        books.class_weight, model.train_function = None, plain


def output_rank(model: keras.Model, x: Data) -> int:
    if graph := _compat.graph_of(model):
        return len(graph.outputs[0].shape)
    specs = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), x)
    return len(keras.tree.flatten(model(specs))[0].shape)
