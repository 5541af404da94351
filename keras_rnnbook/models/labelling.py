"""One label for a sequence, or one for each of its steps."""

from typing import Any

import keras

from keras_rnnbook import _checks
from keras_rnnbook._types import Config
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.models import parts


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class SequenceClassifier(parts.TaskModel):
    """Sequence to class: ids `(batch, time)` or vectors `(batch, time, features)` give
    probabilities `(batch, num_classes)`.

    Id 0 and steps that hold NaN are padding, as `rb.pad` and `rb.batches` make it.

    Args:
        layer: Any recurrent layer.
        vocabulary_size: The number of token ids, 0 included. Give this or `features`.
        features: The width of a feature vector.
        pooling: "last" reads the last valid state, and "mean" the mean over valid steps.
        dropout: The share dropped after the embedding and before the head.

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
        pooling: str = "last",
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        mean = _checks.choice("pooling", pooling, ("last", "mean")) == "mean"
        layer = parts.recurrent("layer", layer, return_sequences=mean, return_state=False)
        sizes = num_classes, vocabulary_size, features, embedding_dim
        inputs, outputs, arguments = _graph(layer, *sizes, dropout, pool=mean)
        super().__init__(inputs, outputs, arguments | {"pooling": pooling}, **kwargs)


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class SequenceTagger(parts.TaskModel):
    """A label for each step: ids `(batch, time)` or vectors `(batch, time, features)` give
    probabilities `(batch, time, num_classes)`.

    The arguments are those of `SequenceClassifier`. Labels at padded steps are ignored, so 0 may
    be a real label.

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
        layer = parts.recurrent("layer", layer, return_sequences=True, return_state=False)
        sizes = num_classes, vocabulary_size, features, embedding_dim
        super().__init__(*_graph(layer, *sizes, dropout, pool=False), **kwargs)


def _graph(
    layer: Recurrent,
    num_classes: int,
    vocabulary_size: int | None,
    features: int | None,
    embedding_dim: int,
    dropout: float,
    pool: bool,
) -> tuple[keras.KerasTensor, keras.KerasTensor, Config]:
    """The input, the output, and the arguments to save."""
    arguments = {"layer": layer, "num_classes": num_classes, "vocabulary_size": vocabulary_size}
    arguments |= {"features": features, "embedding_dim": embedding_dim, "dropout": dropout}
    dtype, name = layer.dtype_policy, "features" if vocabulary_size is None else "tokens"
    inputs, enter = parts.entrance(name, "", vocabulary_size, features, embedding_dim, dtype)
    x = layer(parts.dropped(enter(inputs), dropout if vocabulary_size else 0, "embedding"))
    x = MaskedMean(dtype=dtype.name, name="mean")(x) if pool else x
    classes = _checks.integer("num_classes", num_classes, 2)
    head = parts.head("probabilities", classes, "softmax", dtype)
    return inputs, head(parts.dropped(x, dropout, "head")), arguments
