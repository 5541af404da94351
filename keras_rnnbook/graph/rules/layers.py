"""The rules for layers that bring their own `stream_call`: recurrent layers and `Streamable`s."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import PORTABLE, Context, use_policy
from keras_rnnbook.graph.calls import Call, Signal, signals, substitute
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.timing import Count, LengthMap, Timing
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence, redirect_call
from keras_rnnbook.layers.streamable import NotCausalError, StreamResult
from keras_rnnbook.ops import map_tensors, masks


class LayerRule(StreamRule):
    """Runs a layer's `stream_call`, and handles dtypes and masks as Keras does around `call`.

    Attributes:
        layer: The `Streamable` layer.
        width: The number of features that the layer reads, over all its sequences.
    """

    calls_layer = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.layer = call.operation
        self._hop = _checks.integer("stream_hop", self.layer.stream_hop)
        self._latency = _checks.integer("stream_latency", self.layer.stream_latency, 0)
        # A count of time steps in float32 would stop growing at 2^24.
        self.float64_state = isinstance(self.layer, MaskedMean)

        # `stream_call` takes the first argument of `call` by position, and all others by name.
        parameters = _compat.call_parameters(self.layer)
        self.options = dict(zip(parameters, call.args, strict=False)) | self.options
        self.inputs = self.options.pop(parameters[0])
        self._reads_mask = "mask" in parameters
        self.width = sum(x.shape[-1] or 0 for x in signals(self.inputs))
        if isinstance(self.layer, Recurrent):
            self.noises = get_recurrence(self.layer).get_noise_sources(self.width)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        options.pop("mask", None)
        return self.layer.stream_state(input_shape, **options)

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        layer = self.layer
        input_masks = options.pop("mask", None)
        if input_masks is None:
            input_masks = keras.tree.map_structure(_compat.get_mask, xs)
        if self._reads_mask:
            input_masks = map_tensors(_as_step_mask, input_masks)
            step_mask = reduce(masks.intersect, keras.tree.flatten(input_masks), context.mask)
            context = replace(context, mask=step_mask)

        cast_input = partial(
            layer.dtype_policy.convert_input, autocast=layer.autocast, dtype=layer.input_dtype
        )
        xs, options = map_tensors(cast_input, (xs, options))
        with _compat.autocast(layer):
            outputs, next_state = layer.stream_call(xs, state, context, **options)

        if layer.supports_masking:
            output_masks = keras.tree.flatten(layer.compute_mask(xs, input_masks))
            for y, mask in zip(keras.tree.flatten(outputs), output_masks, strict=False):
                _compat.set_mask(y, mask)
        return outputs, list(next_state)

    def timing(self) -> Timing:
        return self._output_timing(self.call.timing)

    def input_start(self, earliest: int) -> int:
        start = super().input_start(earliest)
        return start + -start % self._hop  # The layer is promised whole hops.

    def takes_length(self, steps: Count) -> Count | bool:
        return self._hop == 1 or steps % self._hop == 0

    def as_first_call(self) -> tuple[Self, Timing]:
        return self, self._output_timing(Timing())

    def keeps_time(self, output: Signal) -> bool:
        return len(output.shape) > 2 or output.shape[1:] == (None,)

    def _output_timing(self, input_timing: Timing) -> Timing:
        span = self._latency + self._hop
        start = (input_timing.start + span - 1) // self._hop
        return input_timing.mapped(start, LengthMap.of_window(span, self._hop))


class OverriddenCallRule(LayerRule):
    """Streams a subclass of a recurrent layer that overrides `call`.

    The override runs as it is written. Its `super().call(...)` is redirected to the layer's
    `stream_call`, and so continues from the stream's state.
    """

    calls_layer = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        sequences, self._initial_state = self._trace_base_call()
        self._reads_mask = True
        self.width = sum(x.shape[-1] for x in keras.tree.flatten(sequences))
        self.noises = get_recurrence(self.layer).get_noise_sources(self.width)

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return self.layer.stream_state(input_shape, initial_state=self._initial_state)

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        next_state: State = []

        def stream_base_call(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            nonlocal next_state
            outputs, next_state = LayerRule.stream_call(
                self, sequences, state, context, initial_state=initial_state, mask=mask
            )
            return outputs

        with redirect_call(self.layer, stream_base_call):
            outputs, _ = StreamRule.stream_call(self, (xs,), state, context, **options)
        return outputs, next_state

    def _trace_base_call(self) -> tuple[Any, Any]:
        """Return the sequences and the initial state that the override hands its base class."""
        call = self.call
        base_calls: list[tuple[Any, Any]] = []

        def record(sequences: Any, initial_state: Any, mask: Mask) -> Any:
            base_calls.append((sequences, initial_state))
            # Lifting the redirection lets the base class's `call` really run.
            with redirect_call(None, record):
                return Recurrent.call(self.layer, sequences, initial_state, mask)

        def run_override(*inputs: tf.Tensor) -> None:
            base_calls.clear()  # TensorFlow may trace a function more than once.
            tensors = dict(zip(call.inputs, inputs, strict=True))
            args, kwargs = substitute((call.args, call.kwargs), tensors.__getitem__)
            with (
                verification.sandbox(self.layer),
                redirect_call(self.layer, record),
                use_policy(PORTABLE),
            ):
                self.layer(*args, **kwargs)

        _compat.trace_flat(run_override, [tf.TensorSpec(x.shape, x.dtype) for x in call.inputs])
        if len(base_calls) != 1:
            raise NotCausalError(
                f"the `call` of {call} runs its base class's {len(base_calls)} times. Run it once, "
                "or give the layer a `stream_call` of its own."
            )
        return base_calls[0]


def _as_step_mask(mask: tf.Tensor) -> Mask:
    return masks.to_step_mask(tf.cast(mask, tf.bool))
