"""Files and copies of a model, which keep all that affects its next output or update."""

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
from keras_rnnbook.training.stateful import LayerStates

# Keras files a layer's weights under the name of its class.
_STOCK_NAMES = {SRN: type("SimpleRNN", (SRN,), {}), SRNCell: type("SimpleRNNCell", (SRNCell,), {})}


class Storing(LayerStates):
    def get_compile_config(self) -> Config:
        if not (config := super().get_compile_config()):
            return config
        own: Config = {"gradient": self.gradient, "missing": compile_state(self).missing}
        if _compat.xla_is_disabled(self):
            own["xla"] = False  # Keras writes `jit_compile=False` for "auto" too.
        if self.optimizer is not None:
            # The optimiser in use, so that the dtype policy at loading does not wrap it anew.
            own |= {"optimizer": self.optimizer, "auto_scale_loss": False}
            own |= _compat.optimizer_settings(self.optimizer, self)
        return config | keras.saving.serialize_keras_object(own)

    def compile_from_config(self, config: Config) -> None:
        config = keras.saving.deserialize_keras_object(config)
        optimized, undecayed = config.pop("optimized", None), config.pop("undecayed", [])
        if config.pop("xla", True) and config.get("jit_compile") is False:
            config["jit_compile"] = "auto"
        self.compile(**{"missing": "step"} | config)  # Formats 1 and 2 leave out "step".
        if self.optimizer is not None and self.built:
            if undecayed:
                inner: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)
                inner.exclude_from_weight_decay([self.weights[i] for i in undecayed])
            chosen = [self.weights[i] for i in optimized or []]
            self.optimizer.build(chosen or self.trainable_variables)

    def get_build_config(self) -> Config:
        config = super().get_build_config()
        subclassed = config and not _compat.is_graph(self)
        return settings.add_to_config(config, self) if subclassed else config

    def build_from_config(self, config: Config) -> None:
        def built(config: Config) -> keras.Model:
            super(Storing, self).build_from_config(config)
            return self

        settings.build_with_settings(built, config)

    def save(
        self, filepath: _files.PathLike, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras, but a local file is replaced only once the new one is whole."""
        self._build_optimizer()
        legacy = str(filepath).endswith((".h5", ".hdf5"))
        if legacy and (self.gradient != BPTT() or compile_state(self).missing != "value"):
            raise ValueError(
                "Expected a path that ends in `.keras`, as an `.h5` file cannot hold the "
                f"`gradient` or `missing` that the model is compiled with. Received: {filepath}"
            )
        if "://" in str(filepath) or not (legacy or str(filepath).endswith(".keras")):
            return super().save(filepath, overwrite, *args, **kwargs)
        if (
            not overwrite
            and _files.local_path(filepath).exists()
            and not _compat.confirm_overwrite(filepath)
        ):
            return None
        with _files.replace_atomically(filepath) as draft:
            super().save(draft, True, *args, **kwargs)
            if legacy:
                with h5py.File(draft, "r+") as file:
                    _compat.write_registered_name_to_h5(file, self)
        return None

    def load_weights(self, filepath: _files.PathLike, *args: Any, **kwargs: Any) -> None:
        """As in Keras. The file may also be that of the stock model which this was made from."""
        if str(filepath).endswith(".keras") and os.path.isfile(filepath):
            _files.check_checksums(filepath, f"'{filepath}'")
        renamed = [x for x in _compat.sublayers(self) if type(x) in _STOCK_NAMES]
        holds = partial(_compat.checkpoint_has_layer, filepath)
        if renamed and holds("simple_rnn") and not holds("srn"):
            copies = _compat.ShallowCopier()
            for layer in renamed:
                object.__setattr__(copies(layer), "__class__", _STOCK_NAMES[type(layer)])
            super(Storing, copies(self)).load_weights(filepath, *args, **kwargs)
            refresh_statistics(self)
        else:
            super().load_weights(filepath, *args, **kwargs)

    def set_weights(self, weights: Arrays) -> None:
        """As in Keras, but a `Normalization` goes by the statistics that it is given."""
        super().set_weights(weights)
        refresh_statistics(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As in Keras, by way of a `.keras` file, but with the states and the random generators."""
        self._build_optimizer()
        load, (file,) = super().__reduce__()
        named = user_objects.find_custom_objects(user_objects.read_config(file), self).items()
        unregistered = {name: x for name, x in named if name == x.__name__}
        held = [np.array(variable) for variable in held_variables(self)]
        return _unpickled, (load, (file,), unregistered, settings.get_settings(self), held)

    def _build_optimizer(self) -> None:
        """Loading expects the optimiser's variables."""
        if self.built and getattr(self, "optimizer", None) and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)


def refresh_statistics(layer: keras.Layer) -> None:
    """A `Normalization` computes from a copy of its weights. A new copy outdates its traces."""
    for part in _compat.sublayers(layer, include_self=True):
        if isinstance(part, keras.layers.Normalization) and part.weights:
            before = part.mean, part.variance
            part.finalize_state()
            if all(map(np.array_equal, before, (part.mean, part.variance))):
                part.mean, part.variance = before


def held_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The states of stateful layers and of random generators, which are not among the weights."""
    found = [*_compat.generator_states(layer)]
    if getattr(layer, "stateful", False):
        found += [x for x in keras.tree.flatten(getattr(layer, "states", None)) if x is not None]
    return found + [
        x for part in settings.child_layers(layer).values() for x in held_variables(part)
    ]


def _check_file(model: keras.Model, file: IO[bytes]) -> None:
    """Only for a model with a part from this library, as Keras's own are none of its business."""
    parts = _compat.sublayers(model, include_self=True) if isinstance(model, keras.Layer) else []
    if any(kind.__module__.startswith("keras_rnnbook.") for x in parts for kind in type(x).__mro__):
        _files.check_checksums(file, f"the file of the model '{model.name}'")


_compat.patch_load_model(_check_file)


def _unpickled(
    load: Callable[..., keras.Model], args: Any, classes: Config, own: Config, held: Arrays
) -> keras.Model:
    with keras.saving.custom_object_scope(classes):
        model = load(*args)
    settings.restore(model, own)
    for variable, value in zip(held_variables(model), held, strict=True):
        variable.assign(value)
    return model
