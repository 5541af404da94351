"""The rules for calls that raise the rate: repeats and transposed convolutions."""

from operator import mul
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.operations import axes_of, is_channels_last
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.windows import WindowRule
from keras_rnnbook.graph.timing import LengthMap, window_of


class RepeatRule(WindowRule):
    """Streams a call that repeats each time step."""

    def __init__(self, call: Call) -> None:
        operation = call.operation
        repeats = operation.size if isinstance(operation, keras.Layer) else operation.repeats
        super().__init__(call, span=1, outputs_per_window=keras.tree.flatten(repeats)[0])


class _Phases(NamedTuple):
    """How a transposed convolution works along one axis, as a plain one with several outputs.

    Each window of input steps gives one stride of output steps, to which no later input adds.

    Attributes:
        taps: `(window, stride)`, the entry of the kernel that links an input step to an output
            step. Where none does, it is the kernel's length.
        delay: How many output steps come before the first that the layer gives.
        surplus: How many steps the layer gives besides a stride for each input step.
    """

    taps: np.ndarray
    delay: int
    surplus: int

    @classmethod
    def of(cls, call: Call, axis: int) -> "_Phases":
        layer = call.operation
        span, stride = window_of(layer, axis)  # type: ignore[misc]
        shape = (1, span, *call.inputs[0].shape[2:])
        surplus = layer.compute_output_shape(shape)[axis] - shape[axis] * stride
        cut_from_start = max(span - stride - surplus, 0) // 2
        delay = max(cut_from_start, -surplus)
        window = -(-(span + delay - cut_from_start) // stride)
        offsets = np.arange(window * stride).reshape(window, stride)[::-1] + cut_from_start - delay
        entries, gaps = np.divmod(offsets, layer.dilation_rate[axis - 1])
        is_linked = (offsets >= 0) & (offsets < span) & (gaps == 0)
        return cls(np.where(is_linked, entries, layer.kernel_size[axis - 1]), delay, surplus)


class TransposedConvolutionRule(WindowRule):
    """Streams a transposed convolution, in which the outputs of neighbouring steps overlap.

    The rule runs it as a plain convolution, whose channels hold a stride of steps. That computes
    no output twice, and RTRL can vectorise its gradient.
    """

    calls_layer = False

    def __init__(self, call: Call) -> None:
        self._phases = [_Phases.of(call, axis) for axis in range(1, len(call.inputs[0].shape) - 1)]
        taps, delay, surplus = self._phases[0]
        window, stride = taps.shape
        super().__init__(call, window, padding=window - 1, outputs_per_window=stride)
        self.start += delay
        self.length_maps = [LengthMap(up=stride, shift=surplus)]

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        layer = self.operation
        rank = len(self._phases)
        output_sizes = self.call.outputs[0].shape[2:-1]
        # The other axes are whole, so zeros stand for their history and for their tail.
        margins = [(0, 0), (0, 0)]
        kept = [slice(None), slice(None)]
        for (taps, delay, surplus), size in zip(self._phases[1:], output_sizes, strict=True):
            margins.append((len(taps) - 1, -(-(delay + surplus) // taps.shape[1])))
            kept.append(slice(delay, delay + size))
        x = tf.cast(x, layer.compute_dtype)
        x = tf.pad(x, [*margins, (0, 0)]) if rank > 1 else x
        y = tf.nn.convolution(x, tf.cast(self._plain_kernel(), x.dtype))

        # Move each axis's stride out of the channels, to just behind that axis.
        batch_size, *sizes, _ = keras.ops.shape(y)
        strides = [phases.taps.shape[1] for phases in self._phases]
        if rank > 1:
            y = tf.reshape(y, [batch_size, *sizes, *strides, layer.filters])
            pairs = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
            y = tf.transpose(y, [0, *pairs, 2 * rank + 1])
        y = tf.reshape(y, [batch_size, *map(mul, sizes, strides), layer.filters])[tuple(kept)]
        if layer.use_bias:
            y += tf.cast(layer.bias, y.dtype)
        return layer.activation(y)

    def _plain_kernel(self) -> tf.Tensor:
        """Return the kernel of the plain convolution, `(*windows, inputs, strides * filters)`."""
        kernel = tf.convert_to_tensor(self.operation.kernel)  # (*sizes, filters, inputs)
        rank = len(self._phases)
        kernel = tf.pad(kernel, [(0, 1)] * rank + [(0, 0)] * 2)
        for axis in reversed(range(rank)):
            kernel = tf.gather(kernel, self._phases[axis].taps, axis=axis)
        windows = list(range(0, 2 * rank, 2))
        strides = list(range(1, 2 * rank, 2))
        kernel = tf.transpose(kernel, [*windows, 2 * rank + 1, *strides, 2 * rank])
        return tf.reshape(kernel, [*kernel.shape[: rank + 1], -1])


def upsampling_rule(call: Call) -> StreamRule | None:
    """Return the rule for an upsampling layer, unless it interpolates."""
    layer = call.operation
    repeats_steps = getattr(layer, "interpolation", "nearest") == "nearest"
    return RepeatRule(call) if repeats_steps and is_channels_last(layer) else None


def repeat_rule(call: Call) -> StreamRule | None:
    """Return the rule for `keras.ops.repeat` along time, by one count for all steps."""
    is_uniform = isinstance(call.operation.repeats, int) and call.operation.repeats > 0
    return RepeatRule(call) if is_uniform and axes_of(call) == [1] else None


def transposed_convolution_rule(call: Call) -> StreamRule:
    """Return the rule for a transposed convolution."""
    return TransposedConvolutionRule(call)
