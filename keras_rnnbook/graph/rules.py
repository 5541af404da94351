"""How each call of a graph streams. Every rule follows the protocol that users' layers do."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, trials
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import PORTABLE, Context, using
from keras_rnnbook.graph.calls import Call, Signal, signals, substitute
from keras_rnnbook.graph.per_step import is_declared, is_per_step, is_stock
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent, core_of, diverting
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable, Streamed
from keras_rnnbook.ops import DelayLine, Noise, apply, drop, masks

_SCALING_NOISE = keras.layers.Dropout | keras.layers.SpatialDropout1D | keras.layers.GaussianDropout


class Rule(Streamable):
    """Makes the call as it is, which is right if it treats each step alone."""

    calls_layer = True  # so Keras sees to its activity regularizer
    exact_state = False  # whether its state is held in float64, whatever the layer's dtype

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
        if isinstance(layer, keras.Layer) and "training" in _compat.parameters(layer):
            options["training"] = context.training
        if time_distributed.is_time_distributed(layer):
            layer = time_distributed.mended_view(layer)
        return layer(*xs, **options), state


class LayerRule(Rule):
    """Does for a layer's `stream_call` what Keras does for its `call`: dtypes and masks."""

    calls_layer = False

    def __init__(self, call: Call, layer: keras.Layer | None = None) -> None:
        super().__init__(call)
        self.layer = layer or call.operation
        self.exact_state = isinstance(self.layer, MaskedMean)  # float32 counts to 2^24 only
        first, *_ = names = _compat.parameters(self.layer)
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


class OverriddenRule(LayerRule):
    """Runs a subclass's own `call`, in which that of the recurrent layer goes on from a state."""

    calls_layer = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        asked: list[tuple[Any, Any]] = []

        def note(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            asked.append((sequences, initial_state))
            with diverting(None, note):
                return Recurrent.call(self.layer, sequences, initial_state, mask)

        def trace(*flat: tf.Tensor) -> None:
            tensors = dict(zip(call.inputs, flat, strict=True))
            args, kwargs = substitute((call.args, call.kwargs), tensors.__getitem__)
            with trials.sandbox(self.layer), diverting(self.layer, note), using(PORTABLE):
                self.layer(*args, **kwargs)

        _compat.program(trace, [tf.TensorSpec(x.shape, x.dtype) for x in call.inputs])
        if len(asked) != 1:
            raise NotCausalError(
                f"the `call` of {call} runs its base class's {len(asked)} times. Run it once, or "
                "give the layer a `stream_call` of its own."
            )
        sequences, self._initial = asked[0]
        self.width = sum(x.shape[-1] for x in keras.tree.flatten(sequences))
        self.noises, self._reads_mask = core_of(self.layer).noises(self.width), True

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return self.layer.stream_state(input_shape, initial_state=self._initial)

    def stream_call(self, xs: Any, state: State, context: Context, /, **options: Any) -> Streamed:
        after: State = []

        def resumed(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            named = {"initial_state": initial_state, "mask": mask}
            outputs, after[:] = LayerRule.stream_call(self, sequences, state, context, **named)
            return outputs

        with diverting(self.layer, resumed):
            return Rule.stream_call(self, (xs,), state, context, **options)[0], after


class NoiseRule(Rule):
    """A dropout or noise layer, whose draw is made beforehand."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        layer, (x,), timed = _unwrap(call.operation), call.outputs, bool(call.follows)
        self.additive = isinstance(layer, keras.layers.GaussianNoise)
        shared: Shape = getattr(layer, "noise_shape", None) or ()
        spatial = isinstance(call.operation, keras.layers.SpatialDropout1D)
        held = spatial or (len(shared) == len(x.shape) and shared[1] == 1)
        per_step = timed and not held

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
    for part in trials.layers_of(operation):
        if getattr(part, "stateful", False) and not (timed and isinstance(operation, Recurrent)):
            raise NotCausalError(f"{call} hides a state. Try `rb.convert(model)`.")
    if isinstance(inner, _SCALING_NOISE | keras.layers.GaussianNoise) and is_stock(inner):
        return NoiseRule(call)
    if timed and isinstance(operation, Recurrent) and _is_overridden(operation):
        return OverriddenRule(call)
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


def _is_overridden(layer: Recurrent) -> bool:
    return _checks.overrides_call(layer) and not _checks.is_users(layer.stream_call)


def _unwrap(operation: keras.Operation) -> keras.Operation:
    return operation.layer if time_distributed.is_time_distributed(operation) else operation
