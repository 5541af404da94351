"""The model as an export sees it: a copy on this library's layers, and in full precision."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, Data, Mask, Nested
from keras_rnnbook.conversion import lost_masks
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.graph import CausalModel, names_of
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stock import counterpart, is_stock_recurrent


class Source:
    """The user's `model` is only ever called. What is traced is a `copy`, on the same weights."""

    def __init__(self, model: keras.Model, samples: Data) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"Expected a Keras model. Received: model={model!r}")
        self.model = model
        with quiet_masks():
            self.samples = Samples(model, samples)
        self.layers = _compat.sublayers(model, include_self=True)
        self.stateful = [layer for layer in self.layers if getattr(layer, "stateful", False)]
        if lost := lost_masks(model):
            warnings.warn(
                f"This Keras drops the mask after {lost}, so padding changes the model's results, "
                "and the exported file will do the same. `rb.convert(model)` keeps the mask.",
                stacklevel=3,
            )
        self.output_names, self._copies = self._output_names(), _compat.ShallowCopies()
        self._stand_ins: dict[keras.Layer, Recurrent] = {}
        self._recurrent: list[keras.Layer] = []
        self._find(model)
        self.copy = self._copies(model)
        for root in model, *self._stand_ins.values():
            for layer in _compat.sublayers(root, include_self=True):
                self._prepare(layer)
        replaced = {id(w) for layer in self._stand_ins for w in layer.weights}
        self.weights = [w for w in model.weights if id(w) not in replaced]
        self.weights += [w for layer in self._stand_ins.values() for w in layer.weights]

    @property
    def tolerance(self) -> float:
        """Half precision is exported as float32, so Keras's own rounding is what differs."""
        dtypes = {layer.compute_dtype for layer in self.layers}
        return 1e-1 if "bfloat16" in dtypes else 2e-2 if "float16" in dtypes else 1e-4

    def leaves(self) -> dict[str, keras.Layer]:
        """Each layer that runs one cell, or is a stock layer with no stand-in, by name."""
        found: dict[str, keras.Layer] = {}
        for layer in self._recurrent:
            inner = [part for part in _compat.sublayers(layer) if isinstance(part, RNN)]
            found |= {f"{layer.name}/{part.name}": part for part in inner} or {layer.name: layer}
        return {name: self._copies(layer) for name, layer in found.items()}

    def call(self, model: keras.Model, inputs: Sequence[tf.Tensor]) -> Nested[tf.Tensor]:
        """Calls the model or its copy, without the check of the declared batch size and length."""
        graph, x = _compat.graph_of(model), self.samples.pack(list(map(tf.identity, inputs)))
        return model(x, training=False) if graph is None else graph.call(x, training=False)

    def expected(self, inputs: Arrays) -> Arrays:
        return [np.asarray(y) for y in keras.tree.flatten(self._from_zero(inputs))]

    def causal(self) -> CausalModel:
        def stand_in(operation: keras.Operation) -> keras.Operation:
            return self._copies(self._stand_ins.get(operation, operation))

        return CausalModel(self.model, "A streaming export", stand_in).in_one_phase()

    def _from_zero(self, inputs: Arrays) -> Nested[tf.Tensor]:
        """What Keras itself computes. The scope keeps its states and seeds from moving."""
        held = keras.tree.flatten([layer.states for layer in self.stateful])
        zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in held if v is not None]
        with keras.StatelessScope(zeros), quiet_masks():
            return self.call(self.model, inputs)

    def _output_names(self) -> list[str]:
        if graph := _compat.graph_of(self.model):
            names = names_of(_compat.output_structure(graph), graph.output_names)
        else:
            outputs = self._from_zero(next(self.samples.batches(False, False)))
            names = names_of(outputs, ["output"] * len(keras.tree.flatten(outputs)))
        return [_checks.unique(name, [x.name for x in self.samples.signals]) for name in names]

    def _find(self, layer: keras.Layer) -> None:
        """Gives each stock recurrent layer a stand-in: one of ours, with the same weights."""
        if own := layer.built and counterpart(layer):
            own.stateful = False
            own.build((None, None, _compat.built_shapes(layer)[0][-1]))
            own.set_weights(layer.get_weights())
            own.supports_masking = layer.supports_masking
            self._stand_ins[layer] = own
        if own or isinstance(layer, Recurrent) or is_stock_recurrent(layer):
            self._recurrent.append(own or layer)
        else:
            for part in _compat.children(layer):
                if part not in self._stand_ins and part not in self._recurrent:
                    self._find(part)

    def _prepare(self, layer: keras.Layer) -> None:
        copy = self._copies(layer)
        if layer.compute_dtype in ("float16", "bfloat16") and layer.variable_dtype == "float32":
            copy.dtype_policy = "float32"
        copy.name = re.sub(r"^_|\W", "x", layer.name, flags=re.A)  # as the name of a scope
        if layer in self._stand_ins:
            copy.call = _call_of(self._copies(self._stand_ins[layer]))
        elif time_distributed.is_time_distributed(layer):
            copy.call = partial(time_distributed.call, copy)


def _call_of(layer: Recurrent) -> Callable[..., tf.Tensor]:
    def call(sequences: tf.Tensor, initial_state: Any = None, mask: Mask = None, **_: Any) -> Any:
        # The copy has no mask attached, so the layer sees only what Keras hands the stock one.
        return layer(tf.identity(sequences), initial_state=initial_state, mask=mask, training=False)

    return call


@contextmanager
def quiet_masks() -> Iterator[None]:
    """Keras has warned of a dropped mask when the model was built, and would at every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking")
        yield
