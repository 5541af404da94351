"""The rule for a call that is in no table and declares nothing, and is judged by its operations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Config, Mask, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph import analysis
from keras_rnnbook.graph.axes import BATCH, TIME, Axis, AxisError, MixingError, static_shape
from keras_rnnbook.graph.axes.pieces import TransposedPiece
from keras_rnnbook.graph.axes.static_lengths import check_static_lengths
from keras_rnnbook.graph.calls import Call, Signal, signals, substitute
from keras_rnnbook.graph.masking.per_step import fill_masked_steps
from keras_rnnbook.graph.redirection import redirect_inner_calls, redirectable_copy
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.reductions import ReductionRule
from keras_rnnbook.graph.rules.upsampling import TransposedConvolutionRule
from keras_rnnbook.graph.rules.windows import WindowRule
from keras_rnnbook.graph.timing import LengthMap, Timing
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.streamable import NotCausalError, StreamResult
from keras_rnnbook.ops import partition


class TracedRule(StreamRule):
    """Makes a call as it is written, once its operations are seen to keep the time steps apart.

    A layer within it that runs along time is redirected to its own rule. Such a layer may have
    several rows for each batch element, as one for each band, and their states lie side by side.

    Args:
        call: The call.
        find_rule: Returns the rule for an inner call.

    Attributes:
        inner_rules: The rules of the inner calls that run along time, in order.
        borrowed: The trainable variables of other layers that the call reads.

    Raises:
        AxisError: If the operations do not show that.
    """

    def __init__(self, call: Call, find_rule: Callable[[Call], StreamRule]) -> None:
        super().__init__(call)
        self._copy = redirectable_copy(call.operation)
        outputs, self._inner_calls, _, self.borrowed = self._trace(self.training(False))
        if len(outputs) != len(call.outputs):
            raise AxisError("it returns other outputs than it declares")
        self._sequences = [y for y, x in zip(call.outputs, outputs, strict=True) if TIME in x.free]
        if call.aligned_with and not any(y.reads_steps or TIME in y.free for y in outputs):
            # What the other inputs have taken from a sequence still ties the outputs to it.
            others = [x for x in call.inputs if not x.is_sequence]
            self.reads_only_batch_size = not any(x.depends_on or x.timing.start for x in others)

        along_time = [inner for inner in self._inner_calls if inner.along_time]
        self._rows = [_Rows(inner.layout[0]) for inner in along_time]
        self.inner_rules = [find_rule(x.along_time) for x in along_time if x.along_time]
        for rule in self.inner_rules:
            if rule.timing() != Timing():
                raise AxisError(f"its layer {rule.call} has a stride or a latency")
        self.float64_state = any(rule.float64_state for rule in self.inner_rules)
        is_per_step = not self.inner_rules and self._sequences == call.outputs
        on_copy = replace(
            call, operation=self._copy, skips_padding=call.skips_padding and is_per_step
        )
        self._as_written = StreamRule(on_copy)
        if is_per_step:
            self.mask_rule = self._as_written.mask_rule

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        # The layers are numbered, as a block names them anew each time that it is loaded.
        return {
            f"{i}_{name}": rows.count * width
            for i, (rule, rows) in enumerate(zip(self.inner_rules, self._rows, strict=True))
            for name, width in rule.state_sizes.items()
        }

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        tensors = self._tensors_of(xs, options)
        length = next((x.shape[1] for signal, x in tensors.items() if signal.is_sequence), None)
        states = partition(state, [len(rule.state_sizes) for rule in self.inner_rules])
        memories = zip(self.inner_rules, self._rows, states, strict=True)
        inner_calls = iter(self._inner_calls)
        next_state: State = []

        def make_inner_call(layer: keras.Layer, first: Any, inner_options: Config) -> Any:
            inner = next(inner_calls, None)
            if inner is None:
                raise NotCausalError(f"{self.call} calls other layers on a chunk than on a whole.")
            # A reshape hides sizes, and a loop can be written out only for a known length.
            shape = static_shape(inner.layout)
            shape[1] = length if inner.along_time else shape[1]
            keras.tree.flatten(first)[0].set_shape(shape)
            if not inner.along_time:
                return layer(first, **inner_options)
            with _compat.inline_functions(False):  # so that XLA compiles the layer's time loop
                outputs, after = _continue(*next(memories), context, first, inner_options)
            next_state.extend(after)
            return outputs

        if self.call.skips_padding and context.mask is not None and not self.mask_rule:
            tensors = self._hide_padding(tensors, context)
            xs, options = substitute((self.inputs, self.options), tensors.__getitem__)
        with redirect_inner_calls(make_inner_call):
            outputs, _ = self._as_written.stream_call(xs, [], context, **options)
        for signal, y in zip(self.call.outputs, keras.tree.flatten(outputs), strict=True):
            leading = [None, length] if signal in self._sequences else [None]
            if tf.is_symbolic_tensor(y):
                y.set_shape([*leading, *signal.shape[len(leading) :]])
        return outputs, next_state

    def keeps_time(self, output: Signal) -> bool:
        return output in self._sequences

    def find_fault_in_training(self) -> str | None:
        """Return why the rule does not hold in training mode, as a clause, or None if it does."""
        try:
            trace = self._trace(training=True)
        except AxisError as error:
            return str(error)
        if _outline(trace.inner_calls) != _outline(self._inner_calls):
            return "it calls other layers than in inference"
        return None

    def _trace(self, training: bool) -> analysis.Trace:
        """Trace the call, and also with masks on its inputs if it can read those."""
        trace = analysis.trace_call(self.call, training=training, copy=self._copy)
        analysis.check_outputs(trace)
        check_static_lengths(self.call, training)
        if self.call.aligned_with and analysis.reads_masks(self.operation):
            try:
                masked = analysis.trace_call(self.call, None, training, True, self._copy)
            except AxisError as error:
                # A call that raises on such a mask does so in the model too.
                if error.__cause__ is None:
                    raise AxisError(f"under a mask {error}", error.is_certain) from None
            else:
                if _outline(masked.inner_calls) != _outline(trace.inner_calls):
                    raise AxisError("under a mask it calls other layers")
        return trace

    def _tensors_of(self, xs: Any, options: Config) -> dict[Signal, tf.Tensor]:
        declared = keras.tree.flatten((self.inputs, self.options))
        arguments = zip(declared, keras.tree.flatten((xs, options)), strict=True)
        return {signal: x for signal, x in arguments if isinstance(signal, Signal)}

    def _hide_padding(
        self, tensors: dict[Signal, tf.Tensor], context: Context
    ) -> dict[Signal, tf.Tensor]:
        """Return the inputs with safe values at masked steps, and with no mask that is not read."""
        sequences = [i for i, signal in enumerate(tensors) if signal.is_sequence]
        xs = fill_masked_steps([*tensors.values()], sequences, context.mask, context.training)
        if not analysis.reads_masks(self.operation):
            xs = [_compat.replace_mask(x, None) for x in xs]
        return dict(zip(tensors, xs, strict=True))


class TracedWindowRule(WindowRule):
    """Streams a call on one sequence whose operations are seen to read a fixed window of it.

    The call runs as it is written. The outputs for which it has padded the chunk are left out.

    Raises:
        AxisError: If the operations do not show that.
    """

    def __init__(self, call: Call) -> None:
        y = analysis.trace_window(call)
        if None in call.outputs[0].shape[2:]:
            raise MixingError("its steps have no fixed size, so it needs `compute_output_shape`")
        window = y.window
        outputs_per_window = prod(n for n in y.axes[1] if isinstance(n, int))
        self._padding = max(-window.first, 0)
        span = max(window.last, window.end, 0) + self._padding + 1
        super().__init__(call, span, window.stride, self._padding, outputs_per_window)
        self.length_maps = [
            LengthMap.of_window(window.end + 1, window.stride),
            LengthMap(up=outputs_per_window),
        ]

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        count = (keras.ops.shape(x)[1] - self.span) // self.stride + 1
        # With these steps in front, one of the call's own windows starts where the chunk does.
        filler = -self._padding % self.stride
        if filler:
            x = tf.pad(x, [[0, 0], [filler, 0]] + [[0, 0]] * (x.shape.rank - 2))
        first = (self._padding + filler) // self.stride
        start, stop = first * self.outputs_per_window, (first + count) * self.outputs_per_window
        return self._with_step_shape(self.call_on(x)[:, start:stop])


def traced_rule(call: Call, find_rule: Callable[[Call], StreamRule]) -> StreamRule:
    """Return the rule that a call's operations allow, or else raise an `AxisError`."""
    if isinstance(call.operation, TransposedPiece) and call.inputs[0].is_sequence:
        return TransposedConvolutionRule(call)
    try:
        return TracedRule(call, find_rule)
    except AxisError as error:
        if error.__cause__:  # It cannot be traced at all.
            raise
        try:
            statistics: Any = analysis.trace_window(call).statistics
        except AxisError:
            raise error from None
    for training in False, True:
        check_static_lengths(call, training)
    return ReductionRule(call, *statistics) if statistics else TracedWindowRule(call)


class _Rows:
    """The rows of an inner call, among which each batch element has `count`."""

    def __init__(self, axis: Axis) -> None:
        place = axis.index(BATCH)
        self._before = prod(n for n in axis[:place] if isinstance(n, int))
        self._after = prod(n for n in axis[place:] if isinstance(n, int))
        self.count = self._before * self._after

    def spread_state(self, x: tf.Tensor) -> tf.Tensor:
        """Turn `(batch, count * width)` into `(rows, width)`."""
        width = x.shape[1] // self.count
        if self._before > 1:
            x = tf.transpose(tf.reshape(x, [-1, self._before, self._after * width]), [1, 0, 2])
        return tf.reshape(x, [-1, width])

    def collect_state(self, x: tf.Tensor, width: int) -> tf.Tensor:
        """Undo `spread_state`."""
        if self._before > 1:
            x = tf.transpose(tf.reshape(x, [self._before, -1, self._after * width]), [1, 0, 2])
        return tf.reshape(x, [-1, self.count * width])

    def spread_mask(self, mask: Mask) -> Mask:
        """Turn `(batch, time)` into `(rows, time)`."""
        if mask is None or self.count == 1:
            return mask
        copies = tf.tile(
            tf.cast(mask, tf.float32)[None, :, None], [self._before, 1, self._after, 1]
        )
        return tf.reshape(copies, [-1, keras.ops.shape(mask)[1]]) > 0


def _continue(
    rule: StreamRule, rows: _Rows, state: State, context: Context, first: Any, options: Config
) -> StreamResult:
    """Run an inner call from its state, which goes in and comes out with one row an element."""
    tensors = dict(zip(signals(rule.call.args), keras.tree.flatten(first), strict=True))
    options = dict(options)
    training = bool(options.pop("training", context.training))
    outputs, after = rule.stream_call(
        substitute(rule.inputs, tensors.__getitem__),
        list(map(rows.spread_state, state)),
        Context(rows.spread_mask(context.mask), training),
        **options,
    )
    pairs = zip(after, state, rule.state_sizes.values(), strict=True)
    return outputs, [rows.collect_state(tf.cast(x, old.dtype), width) for x, old, width in pairs]


def _outline(inner_calls: list[analysis.InnerCall]) -> list[object]:
    return [(x.layout, x.along_time and id(x.along_time.operation)) for x in inner_calls]


def check_functions(call: Call) -> None:
    """Refuse a stock layer that is given a function or a layer which is seen to mix steps."""
    layer = call.operation
    if not (call.aligned_with and verification.contains_user_code(layer)):
        return
    try:
        if time_distributed.is_time_distributed(layer):
            analysis.trace_call(call)
        elif callable(getattr(layer, "activation", None)):
            (y,) = call.outputs
            steps = analysis.value_of(replace(y, is_sequence=True))
            analysis.trace_function(layer.activation, steps, y.dtype)
            check_static_lengths(call)
    except AxisError as error:
        # What the analysis cannot follow is left to the verification on numbers.
        if error.is_certain:
            raise NotCausalError(
                f"{call} looks across steps or batch elements: {error}. Give it code that treats "
                "each time step of each batch element alone, or use whole sequences."
            ) from None
