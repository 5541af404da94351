"""How each call of a graph streams. Every rule follows the protocol that users' layers do."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, Signal, signals, substitute
from keras_rnnbook.graph.per_step import is_declared, is_per_step, is_stock
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent, core_of
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable, Streamed
from keras_rnnbook.ops import DelayLine, Noise, apply, drop, masks

_SCALING_NOISE = keras.layers.Dropout | keras.layers.SpatialDropout1D | keras.layers.GaussianDropout


class Rule(Streamable):
    """Makes the call as it is, which is right if it treats each step alone."""

    def __init__(self, call: Call) -> None:
        self.call, self.operation = call, call.operation
        self.inputs: Any = call.args  # with `options`, as the protocol takes its arguments
        self.options = {key: x for key, x in call.kwargs.items() if key != "training"}
        self.noises: list[Noise] = []

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        shapes, options = substitute((self.inputs, self.options), lambda x: x.shape)
        return self.stream_state(shapes, **options)

    def keeps_time(self, output: Signal) -> bool:
        return True

    def training(self, training: bool) -> bool:
        """The graph may fix a layer's mode, as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        return training if fixed is None else bool(fixed)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {}

    def stream_call(self, xs: Any, state: State, context: Context, /, **options: Any) -> Streamed:
        layer = self.operation
        if isinstance(layer, keras.Layer) and "training" in _parameters(layer):
            options["training"] = context.training
        if time_distributed.is_time_distributed(layer):
            mask = options.setdefault("mask", _compat.get_mask(xs[0]))
            y = time_distributed.call(layer, tf.cast(xs[0], layer.input_dtype), **options)
            return _compat.set_mask(y, mask if layer.supports_masking else None), state
        return layer(*xs, **options), state


class LayerRule(Rule):
    """Does for a layer's `stream_call` what Keras does for its `call`: dtypes and masks."""

    def __init__(self, call: Call, layer: keras.Layer | None = None) -> None:
        super().__init__(call)
        self.layer = layer or call.operation
        first, *_ = names = _parameters(self.layer)
        self.options = dict(zip(names, call.args, strict=False)) | self.options
        self.inputs, self._reads_mask = self.options.pop(first), "mask" in names
        self.width = sum(x.shape[-1] or 0 for x in signals(self.inputs))
        if isinstance(self.layer, Recurrent):
            self.noises = core_of(self.layer).noises(self.width)

    def keeps_time(self, output: Signal) -> bool:
        return len(output.shape) > 2 or output.shape[1:] == (None,)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        options.pop("mask", None)
        return self.layer.stream_state(input_shape, **options)

    def stream_call(self, xs: Any, state: State, context: Context, /, **options: Any) -> Streamed:
        layer, mask = self.layer, options.pop("mask", None)
        mask = keras.tree.map_structure(_compat.get_mask, xs) if mask is None else mask
        if self._reads_mask:
            own = [tf.cast(m, tf.bool) for m in keras.tree.flatten(mask) if m is not None]
            context = replace(context, mask=reduce(masks.both, own, context.mask))
        convert = partial(layer.dtype_policy.convert_input, autocast=layer.autocast)
        xs, options = apply(partial(convert, dtype=layer.input_dtype), (xs, options))
        with _compat.autocast(layer):
            outputs, state = layer.stream_call(xs, state, context, **options)
        passed_on = layer.compute_mask(xs, mask) if layer.supports_masking else None
        for y, own in zip(*map(keras.tree.flatten, (outputs, passed_on)), strict=False):
            _compat.set_mask(y, own)
        return outputs, list(state)


class NoiseRule(Rule):
    """A dropout or noise layer, whose draw is made beforehand."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        layer, (x,), timed = _unwrap(call.operation), call.outputs, bool(call.follows)
        self.additive = isinstance(layer, keras.layers.GaussianNoise)
        shared: Shape = getattr(layer, "noise_shape", None) or ()
        per_step = timed and not (len(shared) == len(x.shape) and shared[1] == 1)

        def sample(ones: tf.Tensor) -> tf.Tensor:
            blank = tf.zeros_like(ones) if self.additive else ones
            if timed and not per_step:
                return tf.squeeze(layer(blank[:, None], training=True), 1)
            return layer(blank, training=True)

        self.noises = [Noise(call, sample, x.shape[1 + timed :], x.dtype, per_step)]

    def stream_call(self, xs: Any, state: State, context: Context, /, **options: Any) -> Streamed:
        (noise,) = self.noises
        if noise not in context.draws:
            return super().stream_call(xs, state, context, **options)
        x, _ = super().stream_call(xs, state, replace(context, training=False), **options)
        y = x + context.draws[noise] if self.additive else drop(x, noise, context.draws)
        return _compat.set_mask(y, _compat.get_mask(x)), state


class ConvolutionRule(Rule):
    """A causal `Conv1D`. Like the layer itself, it takes no notice of a Keras mask."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        if tuple(self.operation.strides) != (1,):
            raise NotCausalError(f"{call} has a stride, so its steps are not the stream's.")
        depth = (self.operation.kernel_size[0] - 1) * self.operation.dilation_rate[0]
        self.line = DelayLine(((depth, 0),), call.inputs[0].shape[-1] or 0)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {"inputs": self.line.size}

    def stream_call(self, xs: Any, state: State, context: Context, /, **options: Any) -> Streamed:
        x = tf.cast(xs[0], state[0].dtype)
        mask = masks.full(context.mask, x)
        signal = self.line.extend(state[0], masks.pack(x, mask))
        packed = self.operation(signal)[:, self.line.depth :]
        outputs = masks.recall(packed, tf.zeros_like(packed[:, 0]), masks.counts(mask))
        outputs.set_shape([*x.shape[:2], None])
        return outputs, [self.line.after(signal, masks.lengths(mask))]


def _convolution(call: Call) -> Rule | None:
    return ConvolutionRule(call) if call.operation.padding == "causal" else None


def _mean(call: Call) -> Rule | None:
    mean = MaskedMean(name="mean", dtype=call.operation.dtype_policy)
    return None if call.operation.keepdims else LayerRule(call, mean)


# For the stock layers that have a memory, by their exact class: a subclass may compute anything.
_STOCK_RULES = {keras.layers.Conv1D: _convolution, keras.layers.GlobalAveragePooling1D: _mean}


def rule_of(call: Call) -> Rule:
    """The rule for a call, or a refusal that names it."""
    operation, inner, timed = call.operation, _unwrap(call.operation), bool(call.follows)
    for part in _compat.sublayers(operation, True) if isinstance(operation, keras.Layer) else []:
        if getattr(part, "stateful", False) and not (timed and isinstance(operation, Recurrent)):
            raise NotCausalError(f"{call} hides a state. Try `rb.convert(model)`.")
    if isinstance(inner, _SCALING_NOISE | keras.layers.GaussianNoise) and is_stock(inner):
        return NoiseRule(call)
    if isinstance(operation, Streamable):
        return LayerRule(call) if timed else Rule(call)
    if is_per_step(call) if timed else is_stock(operation) or is_declared(operation):
        return Rule(call)
    last = getattr(operation, "data_format", None) == "channels_last"
    if last and (make := _STOCK_RULES.get(type(operation))) and (rule := make(call)):
        return rule
    if is_stock_recurrent(operation):
        raise NotCausalError(f"{call} is a stock layer. `rb.convert(model)` rebuilds it.")
    raise NotCausalError(
        f"{call} looks across steps, or is not known not to. If a layer treats each step of each "
        "row alone, declare that with `per_step = True` on its class or on the instance. If it "
        "remembers earlier steps, make it an `rb.Streamable`."
    )


def _parameters(layer: keras.Layer) -> list[str]:
    return list(inspect.signature(layer.call).parameters)


def _unwrap(operation: keras.Operation) -> keras.Operation:
    return operation.layer if time_distributed.is_time_distributed(operation) else operation
