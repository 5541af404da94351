"""What the task models are made of: an input of ids or features, a recurrent layer, a head."""

from typing import Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.stock import convert_stock_layer
from keras_rnnbook.ops import accumulation_dtype
from keras_rnnbook.training import Functional, settings
from keras_rnnbook.training.model import have_same_config


class TaskModel(Functional):
    """A Functional model that is saved as its own arguments."""

    def __init__(self, inputs: Any, outputs: Any, arguments: Config, **kwargs: Any) -> None:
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
                del config["trainable"]  # Setting it would thaw the layers that were frozen.
            return cls(**config)

        return settings.build_with_settings(make, config)

    def _on_graph_of(self, clone: keras.Model) -> keras.Model:
        pairs = zip(clone.layers, self.layers, strict=False)
        own = [(a, b) for a, b in pairs if not isinstance(a, keras.layers.InputLayer)]
        if all(a is not b and type(a) is type(b) and have_same_config(a, b) for a, b in own):
            return self.from_config(self.get_config(), _compat.custom_objects(self))
        return super()._on_graph_of(clone)


def recurrent(name: str, layer: keras.Layer, **flags: bool) -> Recurrent:
    """The user's layer, set to return what the model needs."""
    own = layer if isinstance(layer, Recurrent) else convert_stock_layer(layer)
    if (
        own is None
        or len(get_recurrence(own).output_widths) != 1
        or (own is not layer and layer.built)
    ):
        raise ValueError(
            f"Expected `{name}` to be a recurrent layer with one output, such as "
            f"`rb.layers.LSTM(64)`. Received: {name}={layer!r}"
        )
    for flag, value in flags.items():
        if own.built and getattr(own, flag) != value:
            raise ValueError(
                f"Expected {_checks.describe(own)}, which is already in use, to have "
                f"{flag}={value}. Received: {flag}={getattr(own, flag)}"
            )
        setattr(own, flag, value)
    if own.go_backwards and own.return_sequences:
        raise ValueError(
            f"Expected `{name}` to give its outputs in order. Received go_backwards=True."
        )
    return own


def entrance(
    name: str, prefix: str, vocabulary: int | None, features: int | None, width: int, dtype: Any
) -> tuple[keras.KerasTensor, keras.layers.Layer]:
    """An input, and the layer that turns it into masked vectors."""
    if (vocabulary is None) == (features is None):
        raise ValueError(
            f"Expected either `{prefix}vocabulary_size`, for token ids, or `{prefix}features`, for "
            f"vectors. Received: {prefix}vocabulary_size={vocabulary}, {prefix}features={features}"
        )
    if features is not None:
        shape = (None, _checks.integer(f"{prefix}features", features))
        x = keras.Input(shape, dtype=dtype.variable_dtype, name=name)
        return x, MaskNaN(dtype=dtype.name, name=f"{prefix}mask")
    embedding = keras.layers.Embedding(
        _checks.integer(f"{prefix}vocabulary_size", vocabulary, 2),
        _checks.integer("embedding_dim", width),
        mask_zero=True,
        dtype=dtype,
        name=f"{prefix}embedding",
    )
    return keras.Input((None,), dtype="int32", name=name), embedding


def dropped(x: keras.KerasTensor, rate: float, name: str) -> keras.KerasTensor:
    if not _checks.rate("dropout", rate):
        return x
    return keras.layers.Dropout(rate, dtype=x.dtype, name=f"{name}_dropout")(x)


def head(name: str, units: int, activation: str | None, dtype: keras.DTypePolicy) -> keras.Layer:
    # In half precision a softmax rounds small probabilities to zero.
    return keras.layers.Dense(
        units, activation, dtype=accumulation_dtype(dtype.variable_dtype).name, name=name
    )
