"""The streaming protocol."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context

StreamResult = tuple[Any, State]  # the outputs, nested as `call` nests them, and the next state


class NotCausalError(ValueError):
    """The model cannot run chunk by chunk."""


class Streamable:
    """A layer with a memory says here what its state is, and how it runs on a chunk.

    It then works in streams, truncated BPTT, RTRL, the learner and streaming export. Both methods
    also get, by name, any other arguments with which the model calls the layer.

    >>> class Total(rb.Streamable, keras.layers.Layer):
    ...     def call(self, x):
    ...         return tf.cumsum(x, axis=1)
    ...
    ...     def stream_state(self, input_shape):
    ...         return {"sum": input_shape[-1]}
    ...
    ...     def stream_call(self, x, state, context):
    ...         x = x if context.mask is None else tf.where(context.mask[..., None], x, 0.0)
    ...         y = tf.cast(state[0], x.dtype)[:, None] + tf.cumsum(x, axis=1)
    ...         return y, [y[:, -1]]
    >>> stream = rb.Stream(rb.Sequential([keras.Input((None, 1)), Total()]))
    >>> stream([[1, 2]]).ravel().tolist(), stream([[3]]).ravel().tolist()
    ([1.0, 3.0], [6.0])
    """

    stream_hop = 1  # input steps for each output step; chunks and masks come in whole hops
    stream_latency = 0  # input steps that its first output needs, besides one hop

    def stream_state(self, input_shape: Shape, /) -> Mapping[str, int]:
        """The width of each piece of the state, by name. Zeros start a sequence."""
        raise NotImplementedError(f"{type(self).__name__} must define `stream_state`.")

    def stream_call(self, inputs: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        """What `call` gives on these steps after all earlier ones, and the next state.

        A pure function. A step at which `context.mask`, `(batch, time)` or None, is False must
        leave the state alone. `context.training` is the mode.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `stream_call`.")
