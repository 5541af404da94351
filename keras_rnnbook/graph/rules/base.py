"""How each call of a graph streams. Every rule follows the protocol that users' layers do."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from math import prod
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import PORTABLE, Context, use_policy
from keras_rnnbook.graph.calls import Call, Signal, signals, substitute
from keras_rnnbook.graph.masking.base import MaskRule
from keras_rnnbook.graph.masking.masked_graph import stepwise_rule
from keras_rnnbook.graph.masking.per_step import normalized
from keras_rnnbook.graph.operations import keeps_zeros
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence, redirect_call
from keras_rnnbook.layers.streamable import NotCausalError, Streamable, StreamResult
from keras_rnnbook.ops import NoiseSource, apply_dropout, map_tensors, masks


class StreamRule(Streamable):
    """Makes the call as it is, which is right if it treats each step alone."""

    calls_layer = True  # so Keras sees to its activity regularizer
    float64_state = False  # whether its state is held in float64, whatever the layer's dtype
    zeros_warm_up = False  # whether it wants those steps as zeros, and not masked
    needs_whole_hops = False  # whether it is right only for a sequence that ends with a hop

    def __init__(self, call: Call) -> None:
        self.call, self.operation = call, call.operation
        self.inputs: Any = call.args  # with `options`, as the protocol takes its arguments
        self.options = {key: x for key, x in call.kwargs.items() if key != "training"}
        self.noises: list[NoiseSource] = []

    @cached_property
    def state_sizes(self) -> Mapping[str, int]:
        shapes, options = substitute((self.inputs, self.options), lambda x: x.shape)
        return self.stream_state(shapes, **options)

    @cached_property
    def mask_rule(self) -> MaskRule | None:
        """What makes a call that treats each step alone, if it is one of an `rb` model."""
        plain = type(self) in (StreamRule, NoiseRule, NormalizationRule) and self.call.skips_padding
        return stepwise_rule(self.call) if plain else None

    def keeps_time(self, output: Signal) -> bool:
        return True

    def timing(self) -> Timing:
        """That of the call's outputs."""
        if self.call.timing.padding and not keeps_zeros(self.operation):
            raise NotCausalError(
                f"{self.call} reads steps of padding. Put the padding just before the convolution "
                "or the pooling that it is for."
            )
        return self.call.timing

    def as_first_call(self) -> tuple[Self, Timing]:
        """The rule, and the timing of its outputs, as if it were a model's first."""
        return self, Timing()

    def step_size(self) -> int:
        """The number of values in a step of its first input."""
        if None in (shape := self.call.inputs[0].shape)[2:]:
            raise NotCausalError(f"{self.call} reads steps of no fixed size, in shape {shape}.")
        return prod(shape[2:])

    def replay(self, x: tf.Tensor, operation: keras.Operation | None = None) -> tf.Tensor:
        """Makes a call that has one sequence on another, and without a mask."""
        args, kwargs = substitute((self.call.args, self.call.kwargs), lambda _: x)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("mask", "training")}
        return (operation or self.operation)(*args, **kwargs)

    def training(self, training: bool) -> bool:
        """The graph may fix a layer's mode, as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        return training if fixed is None else bool(fixed)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        if self.mask_rule:
            places, given = map(keras.tree.flatten, [(self.inputs, self.options), (xs, options)])
            tensors = [x for at, x in zip(places, given, strict=True) if isinstance(at, Signal)]
            return self.mask_rule(tensors, context.training), state
        layer = self.operation
        if isinstance(layer, keras.Layer) and "training" in _compat.call_parameters(layer):
            options["training"] = context.training
        if time_distributed.is_time_distributed(layer):
            layer = time_distributed.patched_view(layer)
        return layer(*xs, **options), state


class LayerRule(StreamRule):
    """Does for a layer's `stream_call` what Keras does for its `call`: dtypes and masks."""

    calls_layer = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.layer = layer = call.operation
        self._hop = _checks.integer("stream_hop", layer.stream_hop)
        self._latency = _checks.integer("stream_latency", layer.stream_latency, 0)
        self.needs_whole_hops = self._hop > 1
        self.float64_state = isinstance(self.layer, MaskedMean)  # float32 counts to 2^24 only
        first, *_ = names = _compat.call_parameters(self.layer)
        self.options = dict(zip(names, call.args, strict=False)) | self.options
        self.inputs, self._reads_mask = self.options.pop(first), "mask" in names
        self.width = sum(x.shape[-1] or 0 for x in signals(self.inputs))
        if isinstance(self.layer, Recurrent):
            self.noises = get_recurrence(self.layer).get_noise_sources(self.width)

    def keeps_time(self, output: Signal) -> bool:
        return len(output.shape) > 2 or output.shape[1:] == (None,)

    def timing(self) -> Timing:
        if (before := super().timing()).warm_up % self._hop:
            raise NotCausalError(
                f"{self.call} has a hop of {self._hop}, and the layers before it drop the first "
                f"{before.warm_up} steps. Pad or crop there, so that they drop whole hops."
            )
        return before.windowed(self._latency + self._hop - 1, self._hop)

    def as_first_call(self) -> tuple[Self, Timing]:
        return self, Timing().windowed(self._latency + self._hop - 1, self._hop)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        options.pop("mask", None)
        return self.layer.stream_state(input_shape, **options)

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        layer, mask = self.layer, options.pop("mask", None)
        mask = keras.tree.map_structure(_compat.get_mask, xs) if mask is None else mask
        if self._reads_mask:
            mask = map_tensors(lambda m: masks.to_step_mask(tf.cast(m, tf.bool)), mask)
            own = [m for m in keras.tree.flatten(mask) if m is not None]
            context = replace(context, mask=reduce(masks.intersect, own, context.mask))
        convert = partial(layer.dtype_policy.convert_input, autocast=layer.autocast)
        xs, options = map_tensors(partial(convert, dtype=layer.input_dtype), (xs, options))
        with _compat.autocast(layer):
            outputs, state = layer.stream_call(xs, state, context, **options)
        passed_on = layer.compute_mask(xs, mask) if layer.supports_masking else None
        for y, own in zip(*map(keras.tree.flatten, (outputs, passed_on)), strict=False):
            _compat.set_mask(y, own)
        return outputs, list(state)


class OverriddenCallRule(LayerRule):
    """Runs a subclass's own `call`, in which that of the recurrent layer goes on from a state."""

    calls_layer = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        asked: list[tuple[Any, Any]] = []

        def note(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            asked.append((sequences, initial_state))
            with redirect_call(None, note):
                return Recurrent.call(self.layer, sequences, initial_state, mask)

        def trace(*flat: tf.Tensor) -> None:
            asked.clear()  # TensorFlow may trace a function more than once.
            tensors = dict(zip(call.inputs, flat, strict=True))
            args, kwargs = substitute((call.args, call.kwargs), tensors.__getitem__)
            with (
                verification.sandbox(self.layer),
                redirect_call(self.layer, note),
                use_policy(PORTABLE),
            ):
                self.layer(*args, **kwargs)

        _compat.trace_flat(trace, [tf.TensorSpec(x.shape, x.dtype) for x in call.inputs])
        if len(asked) != 1:
            raise NotCausalError(
                f"the `call` of {call} runs its base class's {len(asked)} times. Run it once, or "
                "give the layer a `stream_call` of its own."
            )
        sequences, self._initial = asked[0]
        self.width = sum(x.shape[-1] for x in keras.tree.flatten(sequences))
        self.noises, self._reads_mask = (
            get_recurrence(self.layer).get_noise_sources(self.width),
            True,
        )

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return self.layer.stream_state(input_shape, initial_state=self._initial)

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        after: State = []

        def resumed(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            named = {"initial_state": initial_state, "mask": mask}
            outputs, after[:] = LayerRule.stream_call(self, sequences, state, context, **named)
            return outputs

        with redirect_call(self.layer, resumed):
            return StreamRule.stream_call(self, (xs,), state, context, **options)[0], after


class NoiseRule(StreamRule):
    """A dropout or noise layer, whose draw is made beforehand."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        layer, (x,), timed = unwrap(call.operation), call.outputs, bool(call.aligned_with)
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

        self.noises = [NoiseSource(call, sample, x.shape[1 + timed :], x.dtype, per_step)]

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (noise,) = self.noises
        if noise not in context.noise_samples:
            return super().stream_call(xs, state, context, **options)
        quiet = replace(context, training=False)
        (x,) = keras.tree.flatten(super().stream_call(xs, state, quiet, **options)[0])
        y = (
            x + context.noise_samples[noise]
            if self.additive
            else apply_dropout(x, noise, context.noise_samples)
        )
        return _compat.set_mask(y, _compat.get_mask(x)), state


class NormalizationRule(StreamRule):
    """`BatchNormalization`. In training it takes the statistics of the chunk's valid steps."""

    def updates_statistics(self, training: bool) -> bool:
        return self.training(training) and self.operation.trainable

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        layer, x = self.operation, xs[0] if xs else options["inputs"]
        if not self.updates_statistics(context.training) or context.mask is None:
            return super().stream_call(xs, state, context, **options)
        own = _compat.get_mask(x) if options.get("mask") is None else options["mask"]
        y = normalized(layer, x, masks.intersect(context.mask, own))
        return _compat.set_mask(tf.identity(y), own), state


def flat_steps(x: tf.Tensor) -> tf.Tensor:
    """`(batch, time, ...) -> (batch, time, features)`."""
    size = x.shape[2:].num_elements()
    return x if x.shape.rank == 3 else tf.reshape(x, [*keras.ops.shape(x)[:2], size])


def unwrap(operation: keras.Operation) -> keras.Operation:
    return operation.layer if time_distributed.is_time_distributed(operation) else operation
