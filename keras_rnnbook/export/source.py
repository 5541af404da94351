"""The model as an export sees it: a copy on this library's layers, and in full precision."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import gt
from types import MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Arrays, Data, Mask, Nested
from keras_rnnbook.conversion import lost_masks
from keras_rnnbook.export.ids import check_ids
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.graph import CausalModel, is_stock, unique_names
from keras_rnnbook.graph.calls import SkipsPadding
from keras_rnnbook.graph.masking import ignore_mask_warnings
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stock import convert_stock_layer, is_stock_recurrent


class Source:
    """The user's `model` is only ever called. What is traced is a `copy`, on the same weights."""

    def __init__(self, model: keras.Model, samples: Data) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(
                "Expected a Keras model, or for `to_onnx` and `to_saved_model` an `OnlineLearner`. "
                f"Received: model={model!r}"
            )
        self.model, self._known = model, _compat.Cache()
        self.cases = cache(lambda *free: self.samples.cases(*free))
        with ignore_mask_warnings():
            self.samples = Samples(model, samples)
            self.samples.lengthen(self.expected)
        self.layers = _compat.sublayers(model, include_self=True)
        self.stateful = [layer for layer in self.layers if getattr(layer, "stateful", False)]
        if not isinstance(model, SkipsPadding) and (lost := lost_masks(model)):
            _checks.warn(
                f"This Keras drops the mask after {lost}, so padding changes the model's results, "
                "and the exported file will do the same. `rb.convert(model)` keeps the mask."
            )
        self.output_names, self._copies = self._output_names(), _compat.ShallowCopier()
        self._stand_ins: dict[keras.Layer, Recurrent] = {}
        self._recurrent: list[keras.Layer] = []
        self._find(model)
        self.copy = self._copies(model)
        for root in model, *self._stand_ins.values():
            for layer in _compat.sublayers(root, include_self=True):
                self._prepare(layer)
        owners = [model, *self._stand_ins.values()]
        self.weights = list({id(w): w for layer in owners for w in layer.weights}.values())

    @property
    def tolerance(self) -> float:
        """Half precision is exported as float32, so Keras's own rounding is what differs."""
        return verification.default_tolerance(self.model)

    def leaves(self) -> dict[str, keras.Layer]:
        """Each layer that runs one cell, or is a stock layer with no stand-in, by name."""
        found: dict[str, keras.Layer] = {}
        for layer in self._recurrent:
            inner = [part for part in _compat.sublayers(layer) if isinstance(part, RNN)]
            found |= {f"{layer.name}/{part.name}": part for part in inner} or {layer.name: layer}
        return {name: self._copies(layer) for name, layer in found.items()}

    def call(self, model: keras.Model, inputs: Sequence[tf.Tensor]) -> Nested[tf.Tensor]:
        """Calls the model or its copy, without the check of the declared batch size and length."""
        x = self.samples.pack(list(map(tf.identity, inputs)))
        return _compat.any_length_view(model)(x, training=False)

    def expected(self, inputs: Arrays, nudge: verification.Perturbation | None = None) -> Arrays:
        """What the model's own `call` gives."""

        def run() -> Arrays:
            return self.evaluate(lambda *xs: self.call(self.model, xs), inputs, nudge)

        return run() if nudge else self._known.get(id(inputs), lambda: (inputs, run()))[1]

    def evaluate(
        self, f: Callable[..., Any], inputs: Arrays, nudge: verification.Perturbation | None
    ) -> Arrays:
        """From a zero state, on the CPU. The model's states and seeds do not move."""
        outputs = self._isolated(f, list(map(nudge, inputs)) if nudge else inputs, nudge)
        return [np.asarray(y) for y in keras.tree.flatten(outputs)]

    def causal(self) -> CausalModel:
        def stand_in(operation: keras.Operation) -> keras.Operation:
            return self._copies(self._stand_ins.get(operation, operation))

        return CausalModel(self.model, "A streaming export", stand_in).require_one_phase()

    def _isolated(self, f: Callable[..., Any], inputs: Arrays, nudge: Any = None) -> Any:
        def run() -> Any:
            with verification.sandbox(self.model, nudge=nudge):
                return f(*map(tf.constant, inputs))

        with ignore_mask_warnings():
            return verification.run_isolated(run)

    def _output_names(self) -> list[str]:
        graph = _compat.graph_of(self.model)
        if graph and not _checks.overrides_call(self.model):
            outputs = _compat.output_structure(graph)
        else:
            inputs = next(self.samples.batches(False, False))
            outputs = self._isolated(lambda *xs: self.call(self.model, xs), inputs)
        count = len(keras.tree.flatten(outputs))
        named = graph and len(graph.output_names) == count
        names = unique_names(outputs, graph.output_names if named else ["output"] * count)
        return [_checks.unique_name(name, [x.name for x in self.samples.signals]) for name in names]

    def _find(self, layer: keras.Layer) -> None:
        """Gives each stock recurrent layer a stand-in: one of ours, with the same weights."""
        if own := layer.built and convert_stock_layer(layer):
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
        elif isinstance(layer, keras.layers.Embedding):
            check_ids(copy)
        elif _is_grouped(layer):
            copy.call = MethodType(_grouped_call, copy)
        elif _skips_steps(layer):
            copy.call = partial(_padded_call, copy)


def _call_of(layer: Recurrent) -> Callable[..., tf.Tensor]:
    def call(sequences: tf.Tensor, initial_state: Any = None, mask: Mask = None, **_: Any) -> Any:
        # The copy has no mask attached, so the layer sees only what Keras hands the stock one.
        return layer(tf.identity(sequences), initial_state=initial_state, mask=mask, training=False)

    return call


def _is_grouped(layer: keras.Layer) -> bool:
    """Keras would run it through XLA, which no file may hold."""
    grouped = is_stock(layer) and getattr(layer, "groups", 1) > 1 and hasattr(layer, "kernel_size")
    return grouped and layer.data_format == "channels_last"


def _grouped_call(layer: keras.Layer, x: tf.Tensor, **_: Any) -> tf.Tensor:
    if layer.padding == "causal":
        x = tf.pad(x, [[0, 0], [(layer.kernel_size[0] - 1) * layer.dilation_rate[0], 0], [0, 0]])
    padding = "SAME" if layer.padding == "same" else "VALID"
    y = tf.nn.convolution(x, layer.kernel, layer.strides, padding, dilations=layer.dilation_rate)
    return layer.activation(y + layer.bias if layer.use_bias else y)


def _skips_steps(layer: keras.Layer) -> bool:
    """Where a stride passes the window, ONNX Runtime's own "same" padding can be negative."""
    window = getattr(layer, "kernel_size", ())
    plain = is_stock(layer) and getattr(layer, "data_format", None) == "channels_last"
    same = plain and window and layer.padding == "same" and "Transpose" not in type(layer).__name__
    return bool(same) and any(map(gt, layer.strides, window))


def _padded_call(layer: keras.Layer, x: tf.Tensor, **_: Any) -> tf.Tensor:
    margins = [[0, 0]] * x.shape.rank
    for axis, (size, stride) in enumerate(zip(layer.kernel_size, layer.strides, strict=True), 1):
        total = size - 1 - (keras.ops.shape(x)[axis] - 1) % stride
        # In Python where it can be, so that later layers still know this axis's size.
        total = tf.maximum(total, 0) if tf.is_tensor(total) else max(total, 0)
        margins[axis] = [total // 2, total - total // 2]
    return type(layer).call(_compat.view_of(layer, padding="valid"), tf.pad(x, margins))
