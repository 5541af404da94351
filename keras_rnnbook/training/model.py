"""Keras's models, with a choice of gradient method."""

from typing import Any

import keras

from keras_rnnbook import _compat
from keras_rnnbook._types import Config
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.training.trainer import Trainer


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Sequential(Trainer, keras.Sequential):
    """`keras.Sequential`, whose `compile` also takes `gradient=`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4), keras.layers.Dense(1)])
    >>> model.compile("adam", "mse", gradient="rtrl")
    >>> history = model.fit(np.ones((8, 5, 3)), np.ones((8, 1)), verbose=0)
    """

    def add(self, layer: keras.Layer, rebuild: bool = True) -> None:
        if isinstance(layer, keras.layers.Layer):
            time_distributed.mend(layer)
        super().add(layer, rebuild)


class Model(Trainer, keras.Model):
    """`keras.Model`, whose `compile` also takes `gradient=`.

    Build it as `Model(inputs, outputs)`. A subclass with its own `call` has no graph, so it
    trains by untruncated BPTT only.

    >>> x = keras.Input((None, 3))
    >>> model = rb.Model(x, keras.layers.Dense(1)(rb.layers.GRU(4)(x)))
    >>> model.compile("adam", "mse", gradient="rtrl")
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(Functional if cls is Model and _is_graph(args, kwargs) else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _is_graph(args, kwargs) and not isinstance(self, Functional):
            # Keras would rewrite the bases of this very class, and so of all its subclasses.
            _rebase(type(self))
            Functional.__init__(self, *args, **kwargs)
        else:
            super().__init__(*args, **kwargs)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        if cls is Model:
            return Functional.from_config(config, custom_objects)
        return super().from_config(config, custom_objects)


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Functional(Model, _compat.Functional):
    """What `Model(inputs, outputs)` makes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras saves the graph only of a class with this very signature.
        super().__init__(*args, **kwargs)
        time_distributed.mend(self)


def _is_graph(args: tuple[object, ...], kwargs: Config) -> bool:
    return len(args) == 2 or ("outputs" in kwargs and (len(args) == 1 or "inputs" in kwargs))


def _rebase(cls: type) -> type:
    if cls is Model:
        return Functional
    if issubclass(cls, Model):
        cls.__bases__ = tuple(map(_rebase, cls.__bases__))
    return cls
