"""Keras's models, with a choice of gradient method."""

from functools import partial
from typing import Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Data, Shape
from keras_rnnbook.graph.masking import MaskedCall, call_graph
from keras_rnnbook.training import settings
from keras_rnnbook.training.trainer import Trainer

_FUNCTIONAL_ARGUMENTS = {"inputs", "outputs", "name", "trainable", "dtype"}


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Sequential(Trainer, keras.Sequential, MaskedCall):
    """A `keras.Sequential` whose `compile` also takes `gradient=`. It has the same arguments.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4), keras.layers.Dense(1)])
        >>> model.compile("adam", "mse", gradient="rtrl")
        >>> history = model.fit(np.ones((8, 5, 3)), np.ones((8, 1)), verbose=0)
    """

    def build(self, input_shape: Shape | None = None) -> None:
        # Each layer casts its own inputs, and a masking layer must see the exact values.
        self.autocast = False
        with _compat.ignore_mask_warnings():
            super().build(input_shape)

    def call(
        self, inputs: Data, training: bool | None = None, mask: Data = None, **kwargs: Any
    ) -> Data:
        keras_call = partial(super().call, inputs, training=training, mask=mask, **kwargs)
        return call_graph(self, inputs, training, mask, keras_call)

    def get_config(self) -> Config:
        return settings.add_to_config(super().get_config(), self)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        make = partial(super().from_config, custom_objects=custom_objects)
        return settings.build_with_settings(make, config)


class Model(Trainer, keras.Model, MaskedCall):
    """A `keras.Model` whose `compile` also takes `gradient=`.

    Build it as `Model(inputs, outputs)`, or subclass it. A subclass trains by every gradient method
    if its `call` uses only layers and `keras.ops`, and otherwise by untruncated BPTT.

    It differs from a plain Keras model in these ways, and so does `rb.Sequential`:

    - Masked time steps count in no layer, loss, metric or activity regulariser. A `Softmax` layer
      does not take a mask of time steps for one of classes.
    - Keras's metrics weigh each valid time step alike. The logged loss is still the mean over
      batches, so on unequal sequences it depends on the batching.
    - `set_weights` also brings a `Normalization`'s statistics into use.
    - A copy by `.keras` file, pickle, `copy.deepcopy` or `clone_model` keeps the class, the dtype
      policy, frozen variables, exclusions from weight decay, and the plain attributes of your
      layers. An `.h5` file cannot hold `gradient` or `missing`, and is refused with either.
    - Keras's `export` is refused for a stateful model, as its file could not carry the state.

    Args:
        *args: The symbolic `inputs` and `outputs` of a functional model, or none for a subclass.
        **kwargs: The keywords of `keras.Model`, such as `inputs`, `outputs` and `name`.

    Raises:
        ValueError: If a functional model gets an unknown keyword, or a `dtype` that none of its
            layers has.

    Examples:
        >>> x = keras.Input((None, 3))
        >>> model = rb.Model(x, keras.layers.Dense(1)(rb.layers.GRU(4)(x)))
        >>> model.compile("adam", "mse", gradient="rtrl")
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "Model":
        if cls is Model and _has_graph_arguments(args, kwargs):
            return super().__new__(Functional)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _has_graph_arguments(args, kwargs) and not isinstance(self, Functional):
            # Keras would rewrite the bases of this very class, and so of all its subclasses.
            _rebase_on_functional(type(self))
            Functional.__init__(self, *args, **kwargs)
            return
        super().__init__(*args, **kwargs)
        if isinstance(self, Functional):
            _refuse_ignored_arguments(self, kwargs)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        if cls is Model:
            return Functional.from_config(config, custom_objects)
        make = partial(super().from_config, custom_objects=custom_objects)
        if _describes_graph(config):
            return settings.build_with_settings(make, config)
        return make(config)


@keras.saving.register_keras_serializable("keras_rnnbook.training")
class Functional(Model, _compat.Functional):
    """The class of the model that `Model(inputs, outputs)` makes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras saves the graph only of a class with this very signature.
        super().__init__(*args, **kwargs)

    def call(
        self, inputs: Data, training: bool | None = None, mask: Data = None, **kwargs: Any
    ) -> Data:
        keras_call = partial(super().call, inputs, training=training, mask=mask, **kwargs)
        return call_graph(self, inputs, training, mask, keras_call)

    def get_config(self) -> Config:
        config = super().get_config()
        return settings.add_to_config(config, self) if _describes_graph(config) else config

    def _on_graph_of(self, clone: keras.Model) -> keras.Model:
        """Return a model on the graph of Keras's clone, of this class where that matters."""
        if isinstance(clone, Functional):
            return clone
        inputs = _compat.input_structure(clone)
        outputs = _compat.output_structure(clone)
        model = Functional(inputs, outputs, name=clone.name)
        if _checks.overrides_call(self):
            _copy_class_and_attributes(self, model)
        return model


def have_same_config(a: keras.Layer, b: keras.Layer) -> bool:
    """Return whether two layers would be stored with the same config."""
    serialize = keras.saving.serialize_keras_object
    return serialize(a.get_config()) == serialize(b.get_config())


def _finish_clone(original: keras.Model, clone: keras.Model) -> keras.Model:
    """Return Keras's clone of one of our models, with the class, settings and `compile` it lost."""
    if isinstance(original, Sequential):
        inputs = [clone.inputs[0]] if _compat.graph_of(clone) else []
        clone = Sequential([*inputs, *clone.layers], original.trainable, original.name)
        _copy_class_and_attributes(original, clone)
    else:
        clone = original._on_graph_of(clone)  # noqa: SLF001
    clone.dtype_policy = original.dtype_policy
    settings.restore(clone, _settings_for_clone(original, clone))
    if original.compiled:
        clone.compile_from_config(original.get_compile_config())
    return clone


def _settings_for_clone(original: keras.Model, clone: keras.Model) -> Config:
    """Return the original's settings, without those of layers that a `clone_function` changed."""
    old_layers = settings.child_layers(original)
    new_layers = settings.child_layers(clone)

    def is_unchanged(key: str) -> bool:
        old, new = old_layers[key], new_layers.get(key)
        return type(new) is type(old) and have_same_config(new, old)

    model_settings = settings.get_settings(original)
    by_layer = model_settings.get("parts", {})
    model_settings["parts"] = {key: value for key, value in by_layer.items() if is_unchanged(key)}
    return model_settings


def _copy_class_and_attributes(original: keras.Model, clone: keras.Model) -> None:
    """Make the clone an instance of the original's class, whose constructor may take anything."""
    object.__setattr__(clone, "__class__", type(original))
    for name, value in _compat.public_attributes(original).items():
        if name in vars(clone):
            continue
        if isinstance(value, keras.Layer) and value in original.layers:
            value = clone.layers[original.layers.index(value)]
        vars(clone)[name] = value


def _has_graph_arguments(args: tuple[object, ...], kwargs: Config) -> bool:
    """Return whether a constructor's arguments are the inputs and outputs of a graph."""
    return len(args) == 2 or ("outputs" in kwargs and (len(args) == 1 or "inputs" in kwargs))


def _describes_graph(config: Config) -> bool:
    return "input_layers" in config


def _refuse_ignored_arguments(model: keras.Model, kwargs: Config) -> None:
    """Refuse the keywords that Keras's functional model would drop without a word."""
    unknown = sorted(set(kwargs) - _FUNCTIONAL_ARGUMENTS)
    if unknown:
        raise ValueError(
            f"Unrecognized keyword arguments passed to {type(model).__name__}: {unknown}. Check "
            "their spelling against the reference."
        )
    dtype = kwargs.get("dtype")
    used = {layer.dtype_policy.name for layer in _compat.sublayers(model, include_self=True)}
    if dtype and keras.dtype_policies.get(dtype).name not in used:
        raise ValueError(
            f"Expected the `dtype` of {_checks.describe(model)} to be that of its layers, among "
            f"{sorted(used)}; to change it, pass `dtype=` to them. Received: dtype={dtype!r}"
        )


def _rebase_on_functional(cls: type) -> type:
    """Put `Functional` in the place of `Model` among a class's ancestors, and return the class."""
    if cls is Model:
        return Functional
    if issubclass(cls, Model):
        cls.__bases__ = tuple(map(_rebase_on_functional, cls.__bases__))
    return cls


_compat.patch_clone_model(Trainer, _finish_clone)
