"""Keras's models, with a choice of gradient method."""

from functools import partial
from typing import Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Data, Shape
from keras_rnnbook.graph.masking import MaskedCall, call_graph, ignore_mask_warnings
from keras_rnnbook.training import settings
from keras_rnnbook.training.trainer import Trainer


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Sequential(Trainer, keras.Sequential, MaskedCall):
    """`keras.Sequential`, whose `compile` also takes `gradient=`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4), keras.layers.Dense(1)])
    >>> model.compile("adam", "mse", gradient="rtrl")
    >>> history = model.fit(np.ones((8, 5, 3)), np.ones((8, 1)), verbose=0)
    """

    def build(self, input_shape: Shape | None = None) -> None:
        self.autocast = False  # Each layer casts for itself, and a masker must see exact values.
        with ignore_mask_warnings():
            super().build(input_shape)

    def call(
        self, inputs: Data, training: bool | None = None, mask: Data = None, **more: Any
    ) -> Data:
        plain = partial(super().call, inputs, training=training, mask=mask, **more)
        return call_graph(self, inputs, training, mask, plain)

    def get_config(self) -> Config:
        return settings.add_to_config(super().get_config(), self)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        make = partial(super().from_config, custom_objects=custom_objects)
        return settings.build_with_settings(make, config)


class Model(Trainer, keras.Model, MaskedCall):
    """`keras.Model`, whose `compile` also takes `gradient=`.

    Build it as `Model(inputs, outputs)`. A subclass trains by the other methods too, if its `call`
    uses only layers and `keras.ops`.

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
            _refuse_ignored(self, kwargs)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        if cls is Model:
            return Functional.from_config(config, custom_objects)
        make = partial(super().from_config, custom_objects=custom_objects)
        return (
            settings.build_with_settings(make, config) if "input_layers" in config else make(config)
        )


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Functional(Model, _compat.Functional):
    """What `Model(inputs, outputs)` makes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras saves the graph only of a class with this very signature.
        super().__init__(*args, **kwargs)

    def call(
        self, inputs: Data, training: bool | None = None, mask: Data = None, **more: Any
    ) -> Data:
        plain = partial(super().call, inputs, training=training, mask=mask, **more)
        return call_graph(self, inputs, training, mask, plain)

    def get_config(self) -> Config:
        config = super().get_config()
        return settings.add_to_config(config, self) if "input_layers" in config else config

    def _on_graph_of(self, clone: keras.Model) -> keras.Model:
        """A model of this class, as far as that can be had, on the graph of a clone."""
        if isinstance(clone, Functional):
            return clone
        ends = _compat.input_structure(clone), _compat.output_structure(clone)
        if _checks.overrides_call(self):
            return _adopted(Functional(*ends, name=clone.name), self)
        return Functional(*ends, name=clone.name)


def _finished_clone(model: keras.Model, clone: keras.Model) -> keras.Model:
    """Gives it the class, the settings and the `compile` of the original."""
    if isinstance(model, Sequential):
        start = [clone.inputs[0]] if _compat.graph_of(clone) else []
        clone = _adopted(Sequential([*start, *clone.layers], model.trainable, model.name), model)
    else:
        clone = model._on_graph_of(clone)  # noqa: SLF001
    clone.dtype_policy, own = model.dtype_policy, settings.get_settings(model)
    # A `clone_function` may have changed a layer on purpose.
    new, old = settings.child_layers(clone), settings.child_layers(model)
    alike = {key for key in new.keys() & old.keys() if type(new[key]) is type(old[key])}
    parts = own.get("parts", {}).items()
    own["parts"] = {k: x for k, x in parts if k in alike and have_same_config(new[k], old[k])}
    settings.restore(clone, own)
    if model.compiled:
        clone.compile_from_config(model.get_compile_config())
    return clone


def _adopted(clone: keras.Model, model: keras.Model) -> keras.Model:
    """A subclass's constructor may take anything, so it is not called."""
    object.__setattr__(clone, "__class__", type(model))
    for name, value in _compat.public_attributes(model).items():
        if name not in vars(clone):
            shared = isinstance(value, keras.Layer) and value in model.layers
            vars(clone)[name] = clone.layers[model.layers.index(value)] if shared else value
    return clone


def have_same_config(a: keras.Layer, b: keras.Layer) -> bool:
    first, second = (keras.saving.serialize_keras_object(x.get_config()) for x in (a, b))
    return first == second


_compat.patch_clone_model(Trainer, _finished_clone)


def _is_graph(args: tuple[object, ...], kwargs: Config) -> bool:
    return len(args) == 2 or ("outputs" in kwargs and (len(args) == 1 or "inputs" in kwargs))


def _refuse_ignored(model: keras.Model, kwargs: Config) -> None:
    """Keras's Functional model takes any keyword, and drops all but a few."""
    if not isinstance(model, Functional):
        return
    if unknown := sorted(set(kwargs) - {"inputs", "outputs", "name", "trainable", "dtype"}):
        raise ValueError(
            f"Unrecognized keyword arguments passed to {type(model).__name__}: {unknown}. Check "
            "their spelling against the reference."
        )
    used = {layer.dtype_policy.name for layer in _compat.sublayers(model, include_self=True)}
    if (dtype := kwargs.get("dtype")) and keras.dtype_policies.get(dtype).name not in used:
        raise ValueError(
            f"Expected the `dtype` of {_checks.describe(model)} to be that of its layers, among "
            f"{sorted(used)}; to change it, pass `dtype=` to them. Received: dtype={dtype!r}"
        )


def _rebase(cls: type) -> type:
    if cls is Model:
        return Functional
    if issubclass(cls, Model):
        cls.__bases__ = tuple(map(_rebase, cls.__bases__))
    return cls
