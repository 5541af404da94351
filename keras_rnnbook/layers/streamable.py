"""The protocol by which a layer with a memory runs chunk by chunk."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context

# The outputs, nested as `call` nests them, and the next state.
StreamResult = tuple[Any, State]


class NotCausalError(ValueError):
    """The model cannot run chunk by chunk."""


class Streamable:
    """A mixin for a layer that remembers earlier time steps, which lets it run chunk by chunk.

    Inherit from this class and from `keras.layers.Layer`, and write three methods. `call` runs on
    whole sequences, as in any layer. `stream_state` says what must be remembered between chunks.
    `stream_call` runs on one chunk, and must give what `call` would give at those time steps.
    The two are compared on random numbers before a stream is used, and a difference is an error.

    The layer then works in `rb.Stream`, truncated BPTT, RTRL, the online learner and streaming
    export. RTRL cannot differentiate a TensorFlow loop such as `tf.scan`, so write a recurrence
    that goes one time step at a time as an `rb.cells.Cell`.

    Attributes:
        stream_hop: For a layer that cuts frames, the input time steps for each output. Chunks and
            masks then come in whole hops. For each hop the layer returns the frame that ends in it.
        stream_latency: The input time steps that the first output needs, beyond one hop. The
            frames before that one are thrown away. Frames of 400 samples every 160 have a hop of
            160 and a latency of 240.

    Examples:
        >>> class Total(rb.Streamable, keras.layers.Layer):
        ...     def call(self, x):
        ...         return tf.cumsum(x, axis=1)
        ...
        ...     def stream_state(self, input_shape):
        ...         return {"sum": input_shape[-1]}
        ...
        ...     def stream_call(self, x, state, context):
        ...         if context.mask is not None:  # A masked time step must not change the sum.
        ...             x = tf.where(context.mask[..., None], x, 0.0)
        ...         y = tf.cast(state[0], x.dtype)[:, None] + tf.cumsum(x, axis=1)
        ...         return y, [y[:, -1]]
        >>> stream = rb.Stream(rb.Sequential([keras.Input((None, 1)), Total()]))
        >>> stream([[1, 2]]).ravel().tolist(), stream([[3]]).ravel().tolist()
        ([1.0, 3.0], [6.0])
    """

    stream_hop = 1
    stream_latency = 0

    def stream_state(self, input_shape: Shape, /) -> Mapping[str, int]:
        """Declare the state that the layer carries from one chunk to the next.

        Each state tensor is `(batch, width)`, and is zero at the start of a sequence. So store a
        buffer of `k` time steps flat, with the width `k * features`. If the layer should start
        from another value, store the difference from it, or add a flag of width 1.

        If the model calls the layer with further arguments, this method gets them by name, with
        a shape in the place of each tensor.

        Args:
            input_shape: The shape of the first argument of `call`, `(batch, time, features)`. The
                batch size and the length may be None.

        Returns:
            The width of each state tensor, by name. `stream_call` gets the tensors in this order.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `stream_state`.")

    def stream_call(self, inputs: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        """Run the layer on the next chunk of its sequences.

        It must be a pure function, which treats each batch element alone: it may read the layer's
        weights, but not assign to variables or sample random numbers. It is traced, so a chunk's
        length may be known only as `tf.shape(inputs)[1]`, and can be as short as one hop.

        If the model calls the layer with further arguments, this method gets them by name.

        Args:
            inputs: The chunk, `(batch, time, features)`.
            state: A list with one tensor `(batch, width)` for each entry of `stream_state`. They
                are float32 or wider, so cast them if the layer may compute in half precision.
            context: Has the attributes `mask` and `training`. `mask` is a boolean `(batch, time)`,
                or None if every time step is valid. A time step at which it is False must leave
                the state as it is, wherever in the chunk it stands. `training` is a bool.

        Returns:
            A pair of the outputs and the next state. The outputs are what `call` gives at these
            time steps when it is run on all chunks so far: `(batch, time / stream_hop, units)`,
            or the value so far if it has no time axis. The next state has the shapes of `state`.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `stream_call`.")
