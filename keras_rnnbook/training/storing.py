"""Files and pickles of a model, which keep all that affects its next output or update."""

import os
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import h5py
import keras
import numpy as np

from keras_rnnbook import _compat, _files
from keras_rnnbook._types import Arrays, Config
from keras_rnnbook.cells import SRNCell
from keras_rnnbook.gradients import BPTT
from keras_rnnbook.layers import SRN
from keras_rnnbook.training import settings, user_objects
from keras_rnnbook.training.compilation import compile_state
from keras_rnnbook.training.stateful import StatefulLayersMixin

# Keras stores a layer's weights under the name of its class. Under these subclasses, our layers
# find the weights of the stock layers from which they were converted.
_WITH_STOCK_NAME = {
    SRN: type("SimpleRNN", (SRN,), {}),
    SRNCell: type("SimpleRNNCell", (SRNCell,), {}),
}


class StoringMixin(StatefulLayersMixin):
    """Overrides the methods by which Keras saves, loads and pickles a model."""

    def get_compile_config(self) -> Config:
        """Return Keras's config, with the gradient method and what else it would leave out."""
        config = super().get_compile_config()
        if not config:
            return config
        extra: Config = {"gradient": self.gradient, "missing": compile_state(self).missing}
        if _compat.xla_is_disabled(self):
            extra["xla"] = False  # Keras writes `jit_compile=False` for "auto" too.
        if self.optimizer is not None:
            # This is the optimiser in use, so the dtype policy at loading must not wrap it anew.
            extra["optimizer"] = self.optimizer
            extra["auto_scale_loss"] = False
            extra |= _compat.optimizer_settings(self.optimizer, self)
        return config | keras.saving.serialize_keras_object(extra)

    def compile_from_config(self, config: Config) -> None:
        """Compile the model as `get_compile_config` describes, and build its optimiser."""
        config = keras.saving.deserialize_keras_object(config)
        optimized_indices = config.pop("optimized", None) or []
        undecayed_indices = config.pop("undecayed", [])
        allows_xla = config.pop("xla", True)
        if allows_xla and config.get("jit_compile") is False:
            config["jit_compile"] = "auto"
        config.setdefault("missing", "step")  # Formats 1 and 2 leave that out.
        self.compile(**config)

        if self.optimizer is None or not self.built:
            return
        if undecayed_indices:
            inner: keras.Optimizer = getattr(self.optimizer, "inner_optimizer", self.optimizer)
            inner.exclude_from_weight_decay([self.weights[i] for i in undecayed_indices])
        optimized = [self.weights[i] for i in optimized_indices]
        self.optimizer.build(optimized or self.trainable_variables)

    def get_build_config(self) -> Config:
        """Return Keras's config. For a subclass, whose config is the user's, add the settings."""
        config = super().get_build_config()
        if config and not _compat.is_graph(self):
            return settings.add_to_config(config, self)
        return config

    def build_from_config(self, config: Config) -> None:
        """Build the model as in Keras, and restore any settings in the config."""

        def build(config: Config) -> keras.Model:
            super(StoringMixin, self).build_from_config(config)
            return self

        settings.build_with_settings(build, config)

    def save(
        self, filepath: _files.PathLike, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save as in Keras, but replace a local file only once the new one is complete."""
        self._build_optimizer()
        path = str(filepath)
        is_h5 = path.endswith((".h5", ".hdf5"))
        if is_h5 and (self.gradient != BPTT() or compile_state(self).missing != "value"):
            raise ValueError(
                "Expected a path that ends in `.keras`, as an `.h5` file cannot hold the "
                f"`gradient` or `missing` that the model is compiled with. Received: {filepath}"
            )
        is_local_file = "://" not in path and (is_h5 or path.endswith(".keras"))
        if not is_local_file:
            super().save(filepath, overwrite, *args, **kwargs)
            return
        must_ask = not overwrite and _files.local_path(filepath).exists()
        if must_ask and not _compat.confirm_overwrite(filepath):
            return
        with _files.replace_atomically(filepath) as temporary_path:
            super().save(temporary_path, True, *args, **kwargs)
            if is_h5:
                with h5py.File(temporary_path, "r+") as file:
                    _compat.write_registered_name_to_h5(file, self)

    def load_weights(self, filepath: _files.PathLike, *args: Any, **kwargs: Any) -> None:
        """Load weights as in Keras, also those of the stock model that this was converted from."""
        if str(filepath).endswith(".keras") and os.path.isfile(filepath):
            _files.check_checksums(filepath, f"'{filepath}'")
        renamed = [layer for layer in _compat.sublayers(self) if type(layer) in _WITH_STOCK_NAME]
        file_has = partial(_compat.checkpoint_has_layer, filepath)
        if not (renamed and file_has("simple_rnn") and not file_has("srn")):
            super().load_weights(filepath, *args, **kwargs)
            return
        # The copies share this model's variables, so loading into them loads into it.
        copy_of = _compat.ShallowCopier()
        for layer in renamed:
            object.__setattr__(copy_of(layer), "__class__", _WITH_STOCK_NAME[type(layer)])
        super(StoringMixin, copy_of(self)).load_weights(filepath, *args, **kwargs)
        _refresh_normalization(self)

    def set_weights(self, weights: Arrays) -> None:
        """Set the weights as in Keras, and make `Normalization` layers use their new statistics."""
        super().set_weights(weights)
        _refresh_normalization(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by way of a `.keras` file as Keras does, with the states and generators too."""
        self._build_optimizer()
        load, (file,) = super().__reduce__()
        custom_objects = user_objects.find_custom_objects(user_objects.read_config(file), self)
        unregistered = {name: x for name, x in custom_objects.items() if name == x.__name__}
        states = [np.array(variable) for variable in _non_weight_variables(self)]
        return _unpickled, (load, (file,), unregistered, settings.get_settings(self), states)

    def _build_optimizer(self) -> None:
        """Create the optimiser's variables, because loading expects them in the file."""
        if self.built and getattr(self, "optimizer", None) and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)


def _unpickled(
    load: Callable[..., keras.Model],
    load_arguments: tuple[object, ...],
    custom_objects: Config,
    model_settings: Config,
    states: Arrays,
) -> keras.Model:
    """Return the model of a pickle. Stored pickles refer to this function by module and name."""
    with keras.saving.custom_object_scope(custom_objects):
        model = load(*load_arguments)
    settings.restore(model, model_settings)
    for variable, value in zip(_non_weight_variables(model), states, strict=True):
        variable.assign(value)
    return model


def _non_weight_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return the states of random generators and stateful layers, which a file leaves out."""
    variables = list(_compat.generator_states(layer))
    if getattr(layer, "stateful", False):
        states = keras.tree.flatten(getattr(layer, "states", None))
        variables += [variable for variable in states if variable is not None]
    for child in settings.child_layers(layer).values():
        variables += _non_weight_variables(child)
    return variables


def _refresh_normalization(model: keras.Layer) -> None:
    """Renew the copy of its weights from which each `Normalization` layer computes."""
    for layer in _compat.sublayers(model, include_self=True):
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            old_mean, old_variance = layer.mean, layer.variance
            layer.finalize_state()
            if np.array_equal(old_mean, layer.mean) and np.array_equal(
                old_variance, layer.variance
            ):
                # New tensors would make the layer's traces look stale, for nothing.
                layer.mean, layer.variance = old_mean, old_variance


def _check_loaded_file(model: keras.Model, file: IO[bytes]) -> None:
    """Verify the checksums of a model's file, if the model holds a layer from this library."""
    if not isinstance(model, keras.Layer):
        return
    layers = _compat.sublayers(model, include_self=True)
    classes = [cls for layer in layers for cls in type(layer).__mro__]
    if any(cls.__module__.startswith("keras_rnnbook.") for cls in classes):
        _files.check_checksums(file, f"the file of the model '{model.name}'")


_compat.patch_load_model(_check_loaded_file)
