"""The model as an export sees it: on this library's layers, and in full precision."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.conversion import lost_masks
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stock import counterpart, is_stock_recurrent
from keras_rnnbook.ops import modes


class Source:
    """
    Attributes:
        stand_ins: For each stock recurrent layer, by id, one of ours with the same weights.
        stateful: The layers that keep a state between batches.
    """

    def __init__(self, model: keras.Model, samples: Any) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"Expected a Keras model. Received: model={model!r}")
        self.model = model
        with self._undisturbed():
            self.samples = Samples(model, samples)
        self.layers = _keras.sublayers(model, include_self=True)
        self.stateful = [layer for layer in self.layers if getattr(layer, "stateful", False)]
        if lost := lost_masks(model):
            warnings.warn(
                f"This Keras drops the mask after {lost}, so padding changes the model's results, "
                "and the exported file will do the same. `rb.convert(model)` keeps the mask.",
                stacklevel=3,
            )
        self.stand_ins: dict[int, Recurrent] = {}
        self.recurrent: list[Any] = []
        self._find(model)
        replaced = {id(w) for x in self.layers if id(x) in self.stand_ins for w in x.weights}
        self.weights = [w for w in model.weights if id(w) not in replaced]
        self.weights += [w for layer in self.stand_ins.values() for w in layer.weights]

    @property
    def tolerance(self) -> float:
        """Half precision is exported as float32, so Keras's own rounding is what differs."""
        dtypes = {layer.compute_dtype for layer in self.layers}
        return 1e-1 if "bfloat16" in dtypes else 2e-2 if "float16" in dtypes else 1e-4

    def leaves(self) -> dict[str, Any]:
        """Each layer that runs one cell, or is a stock layer with no stand-in, by name."""
        found: dict[str, Any] = {}
        for layer in self.recurrent:
            inner = [part for part in _keras.sublayers(layer) if isinstance(part, RNN)]
            found |= {f"{layer.name}/{part.name}": part for part in inner} or {layer.name: layer}
        return found

    def call(self, inputs: list[Any]) -> Any:
        """Calls the model without its check of the declared batch size and length."""
        graph, x = _keras.graph_of(self.model), self.samples.pack(inputs)
        return self.model(x, training=False) if graph is None else graph.call(x, training=False)

    def expected(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """What Keras itself computes, from a zero state."""
        with self._undisturbed():
            outputs = self.call([tf.convert_to_tensor(x) for x in inputs])
        return [np.asarray(y) for y in keras.tree.flatten(outputs)]

    @contextmanager
    def tracing(self, lowering: modes.Lowering = lambda *_: None) -> Iterator[None]:
        """Changes the model's layers for the length of a trace."""
        with ExitStack() as stack:
            own = [
                part for layer in self.stand_ins.values() for part in _keras.sublayers(layer, True)
            ]
            for layer in self.layers + own:
                if (
                    layer.compute_dtype in ("float16", "bfloat16")
                    and layer.variable_dtype == "float32"
                ):
                    stack.enter_context(_changed(layer, "dtype_policy", "float32"))
                # TensorFlow takes few characters in the name of a scope.
                stack.enter_context(
                    _changed(layer, "name", "n" + re.sub(r"[^\w]", "_", layer.name, flags=re.A))
                )
                if id(layer) in self.stand_ins:
                    stack.enter_context(
                        _changed(layer, "call", _call_of(self.stand_ins[id(layer)]))
                    )
                elif time_distributed.is_time_distributed(layer):
                    stack.enter_context(
                        _changed(layer, "call", partial(time_distributed.call, layer))
                    )
            stack.enter_context(_quiet_masks())
            stack.enter_context(modes.exporting(lowering))
            yield

    def _find(self, layer: keras.layers.Layer) -> None:
        if own := layer.built and counterpart(layer):
            own.stateful = False
            own.build((None, None, _keras.built_shapes(layer)[0][-1]))
            own.set_weights(layer.get_weights())
            own.supports_masking = layer.supports_masking
            self.stand_ins[id(layer)] = own
        if own or isinstance(layer, Recurrent) or is_stock_recurrent(layer):
            self.recurrent.append(own or layer)
        else:
            for part in _keras.children(layer):
                if id(part) not in self.stand_ins and not any(part is x for x in self.recurrent):
                    self._find(part)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Starts stateful layers from zero, and then gives them their state back."""
        layers = _keras.sublayers(self.model)
        held = [
            v
            for layer in layers
            if getattr(layer, "stateful", False)
            for v in keras.tree.flatten(layer.states)
            if v is not None
        ]
        before = [v.numpy() for v in held]
        try:
            for variable, value in zip(held, before, strict=True):
                variable.assign(np.zeros_like(value))
            with _quiet_masks():
                yield
        finally:
            for variable, value in zip(held, before, strict=True):
                variable.assign(value)


def _call_of(layer: Recurrent) -> Any:
    def call(sequences: Any, initial_state: Any = None, mask: Any = None, **_: Any) -> Any:
        # The copy has no mask attached, so the layer sees only what Keras hands the stock one.
        return layer(tf.identity(sequences), initial_state=initial_state, mask=mask, training=False)

    return call


@contextmanager
def _changed(layer: keras.layers.Layer, attribute: str, value: Any) -> Iterator[None]:
    before = getattr(layer, attribute)
    inherited = attribute == "call" and attribute not in vars(layer)
    object.__setattr__(layer, attribute, value)
    try:
        yield
    finally:
        if inherited:
            object.__delattr__(layer, attribute)
        else:
            object.__setattr__(layer, attribute, before)


@contextmanager
def _quiet_masks() -> Iterator[None]:
    """Keras has warned of a dropped mask when the model was built, and would at every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking")
        yield
