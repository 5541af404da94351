"""The base class of the task models, and the layers from which they are built."""

from typing import Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Nested
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.stock import convert_stock_layer
from keras_rnnbook.ops import accumulation_dtype
from keras_rnnbook.training import Functional, settings
from keras_rnnbook.training.model import have_same_config

# One id is padding, so a vocabulary needs another.
_SMALLEST_VOCABULARY = 2


class TaskModel(Functional):
    """A Functional model that is saved as the arguments of its constructor, not as a graph."""

    def __init__(
        self,
        inputs: Nested[keras.KerasTensor],
        outputs: Nested[keras.KerasTensor],
        arguments: Config,
        **kwargs: Any,
    ) -> None:
        super().__init__(inputs, outputs, **kwargs)
        self._arguments = _compat.Untracked(arguments)

    def get_config(self) -> Config:
        config = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy}
        config = keras.saving.serialize_keras_object(config | self._arguments.value)
        return settings.add_to_config(config, self)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        def make(config: Config) -> keras.Model:
            config = keras.saving.deserialize_keras_object(config, custom_objects)
            if config.get("trainable"):
                del config["trainable"]  # Setting it would unfreeze the layers that were frozen.
            return cls(**config)

        return settings.build_with_settings(make, config)

    def _on_graph_of(self, clone: keras.Model) -> keras.Model:
        """Return a task model for a plain clone, and a graph model if any layer was changed."""
        for cloned, layer in zip(clone.layers, self.layers, strict=False):
            if not isinstance(cloned, keras.layers.InputLayer) and not _is_copy(cloned, layer):
                return super()._on_graph_of(clone)
        return self.from_config(self.get_config(), _compat.custom_objects(self))


def prepare_recurrent_layer(argument: str, layer: keras.Layer, **flags: bool) -> Recurrent:
    """Return the user's layer with the flags that the model needs, converted if it is Keras's."""
    recurrent = layer if isinstance(layer, Recurrent) else convert_stock_layer(layer)
    # A converted layer would not share the weights of one that is already built.
    loses_weights = recurrent is not layer and recurrent is not None and layer.built
    if recurrent is None or loses_weights or len(get_recurrence(recurrent).output_widths) != 1:
        raise ValueError(
            f"Expected `{argument}` to be a recurrent layer with one output, such as "
            f"`rb.layers.LSTM(64)`. Received: {argument}={layer!r}"
        )
    for flag, value in flags.items():
        if recurrent.built and getattr(recurrent, flag) != value:
            raise ValueError(
                f"Expected {_checks.describe(recurrent)}, which is already in use, to have "
                f"{flag}={value}. Received: {flag}={getattr(recurrent, flag)}"
            )
        setattr(recurrent, flag, value)
    if recurrent.go_backwards and recurrent.return_sequences:
        raise ValueError(
            f"Expected `{argument}` to give its outputs in order. Received go_backwards=True."
        )
    return recurrent


def make_input(
    name: str,
    *,
    vocabulary_size: int | None,
    features: int | None,
    embedding_dim: int,
    dtype: keras.DTypePolicy,
    prefix: str = "",
) -> tuple[keras.KerasTensor, keras.Layer]:
    """Return an input of ids or of vectors, and the layer that turns it into masked vectors.

    The prefix starts the layer's name, and the names of the arguments in an error.
    """
    if (vocabulary_size is None) == (features is None):
        raise ValueError(
            f"Expected either `{prefix}vocabulary_size`, for token ids, or `{prefix}features`, for "
            f"vectors. Received: {prefix}vocabulary_size={vocabulary_size}, "
            f"{prefix}features={features}"
        )
    if features is not None:
        shape = (None, _checks.integer(f"{prefix}features", features))
        vectors = keras.Input(shape, dtype=dtype.variable_dtype, name=name)
        return vectors, MaskNaN(dtype=dtype.name, name=f"{prefix}mask")
    embedding = keras.layers.Embedding(
        _checks.integer(f"{prefix}vocabulary_size", vocabulary_size, _SMALLEST_VOCABULARY),
        _checks.integer("embedding_dim", embedding_dim),
        mask_zero=True,
        dtype=dtype,
        name=f"{prefix}embedding",
    )
    return keras.Input((None,), dtype="int32", name=name), embedding


def add_dropout(x: keras.KerasTensor, rate: float, name: str) -> keras.KerasTensor:
    """Return `x` behind a dropout layer, or `x` itself if the rate is zero."""
    if _checks.rate("dropout", rate) == 0:
        return x
    return keras.layers.Dropout(rate, dtype=x.dtype, name=f"{name}_dropout")(x)


def make_head(
    name: str, units: int, activation: str | None, dtype: keras.DTypePolicy
) -> keras.layers.Dense:
    """Return the last layer, in float32 or wider: half precision rounds small probabilities."""
    head_dtype = accumulation_dtype(dtype.variable_dtype)
    return keras.layers.Dense(units, activation, dtype=head_dtype.name, name=name)


def _is_copy(cloned: keras.Layer, layer: keras.Layer) -> bool:
    return cloned is not layer and type(cloned) is type(layer) and have_same_config(cloned, layer)
