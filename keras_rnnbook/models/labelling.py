"""Models that give one label for a sequence, or one for each of its time steps."""

from typing import Any, Literal

import keras

from keras_rnnbook import _checks
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.models.task_model import (
    TaskModel,
    add_dropout,
    make_head,
    make_input,
    prepare_recurrent_layer,
)


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class SequenceClassifier(TaskModel):
    """A model that assigns one class to each sequence.

    It takes ids `(batch, time)` or vectors `(batch, time, features)`, and gives probabilities
    `(batch, num_classes)`. Id 0 and time steps that hold NaN are padding, as `rb.pad` and
    `rb.batches` make it.

    Args:
        layer: Any recurrent layer.
        num_classes: The number of classes, at least 2.
        vocabulary_size: The number of token ids, 0 included. Give this or `features`.
        features: The width of a feature vector.
        embedding_dim: The width of the ids' embedding.
        pooling: "last" reads the last valid state, and "mean" the mean over valid time steps.
        dropout: The share dropped after the embedding and before the head.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Raises:
        ValueError: If `layer` is not recurrent, an argument is out of range, or not exactly one
            of `vocabulary_size` and `features` is given.

    Examples:
        >>> model = rb.models.SequenceClassifier(rb.layers.GRU(8), 3, vocabulary_size=10)
        >>> model(rb.pad([[4, 2, 7], [5]])).shape
        TensorShape([2, 3])
    """

    def __init__(
        self,
        layer: Recurrent,
        num_classes: int,
        *,
        vocabulary_size: int | None = None,
        features: int | None = None,
        embedding_dim: int = 64,
        pooling: Literal["last", "mean"] = "last",
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        takes_mean = _checks.choice("pooling", pooling, ("last", "mean")) == "mean"
        layer = prepare_recurrent_layer(
            "layer", layer, return_sequences=takes_mean, return_state=False
        )
        arguments: dict[str, Any] = {
            "layer": layer,
            "num_classes": num_classes,
            "vocabulary_size": vocabulary_size,
            "features": features,
            "embedding_dim": embedding_dim,
            "dropout": dropout,
        }
        inputs, outputs = _build_graph(**arguments, takes_mean=takes_mean)
        super().__init__(inputs, outputs, arguments | {"pooling": pooling}, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class SequenceTagger(TaskModel):
    """A model that assigns a class to each time step.

    It takes ids `(batch, time)` or vectors `(batch, time, features)`, and gives probabilities
    `(batch, time, num_classes)`. Id 0 and time steps that hold NaN are padding. Labels at padded
    time steps are ignored, so 0 may be a real label.

    Args:
        layer: Any recurrent layer that gives its outputs in order.
        num_classes: The number of classes, at least 2.
        vocabulary_size: The number of token ids, 0 included. Give this or `features`.
        features: The width of a feature vector.
        embedding_dim: The width of the ids' embedding.
        dropout: The share dropped after the embedding and before the head.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Raises:
        ValueError: If `layer` is not recurrent or runs backwards, an argument is out of range, or
            not exactly one of `vocabulary_size` and `features` is given.

    Examples:
        >>> model = rb.models.SequenceTagger(rb.layers.GRU(8), 3, vocabulary_size=10)
        >>> model(rb.pad([[4, 2, 7], [5]])).shape
        TensorShape([2, 3, 3])
    """

    def __init__(
        self,
        layer: Recurrent,
        num_classes: int,
        *,
        vocabulary_size: int | None = None,
        features: int | None = None,
        embedding_dim: int = 64,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        layer = prepare_recurrent_layer("layer", layer, return_sequences=True, return_state=False)
        arguments: dict[str, Any] = {
            "layer": layer,
            "num_classes": num_classes,
            "vocabulary_size": vocabulary_size,
            "features": features,
            "embedding_dim": embedding_dim,
            "dropout": dropout,
        }
        inputs, outputs = _build_graph(**arguments, takes_mean=False)
        super().__init__(inputs, outputs, arguments, **kwargs)


def _build_graph(
    layer: Recurrent,
    num_classes: int,
    vocabulary_size: int | None,
    features: int | None,
    embedding_dim: int,
    dropout: float,
    takes_mean: bool,
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """Return the input and the output of a classifier or a tagger."""
    dtype = layer.dtype_policy
    reads_ids = vocabulary_size is not None
    inputs, input_layer = make_input(
        "tokens" if reads_ids else "features",
        vocabulary_size=vocabulary_size,
        features=features,
        embedding_dim=embedding_dim,
        dtype=dtype,
    )
    x = input_layer(inputs)
    if reads_ids:
        x = add_dropout(x, dropout, "embedding")
    x = layer(x)
    if takes_mean:
        x = MaskedMean(dtype=dtype.name, name="mean")(x)
    num_classes = _checks.integer("num_classes", num_classes, minimum=2)
    head = make_head("probabilities", num_classes, "softmax", dtype)
    return inputs, head(add_dropout(x, dropout, "head"))
