"""The decoder of an `EncoderDecoder` as a step function."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.engines import Context
from keras_rnnbook.graph import decoding
from keras_rnnbook.graph.step import Chunk, Input, NamedState, StepFunction
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.wrapping import check_call_not_overridden
from keras_rnnbook.ops import accumulation_dtype


class DecoderParts(NamedTuple):
    """The parts of an encoder-decoder that decoding needs.

    Attributes:
        encoder: The model from a source to the decoder's initial state.
        previous: The model's input for the previous outputs, `(batch, time, ...)`.
        input_layer: The layer that turns those into vectors.
        recurrent_layer: The decoder itself.
        head: The layer that gives the probabilities or the values.
        start_token: What the decoder reads first.
        end_token: What ends a target. It is None if the targets are vectors.
    """

    encoder: keras.Model
    previous: keras.KerasTensor
    input_layer: keras.Layer
    recurrent_layer: Recurrent
    head: keras.Layer
    start_token: int
    end_token: int | None


class DecoderStep(StepFunction):
    """One time step of a decoder. Neither its input nor its output has a time axis.

    The input `previous` is ids `(batch,)` or vectors `(batch, features)`. The output `next` is the
    next token's log-probabilities, which rule out padding, or the next vector. Its state starts
    from `encode`.
    """

    def __init__(self, parts: DecoderParts) -> None:
        self._parts = parts
        previous = parts.previous
        self._previous_spec = tf.TensorSpec((None, *previous.shape[2:]), previous.dtype)
        self.inputs = {previous.name: Input(self._previous_spec)}
        self.outputs = {"next": None}
        state_dtype = accumulation_dtype(parts.head.compute_dtype)
        self.state = {
            name: tf.TensorSpec((None, size), state_dtype)
            for name, size in get_recurrence(parts.recurrent_layer).state_sizes.items()
        }
        layers = [parts.input_layer, parts.recurrent_layer, parts.head]
        self.variables = [weight for layer in layers for weight in layer.weights]

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        parts = self._parts
        (previous,) = chunk.inputs
        # `tf.identity` makes tensors of arrays, and drops the mask of the input layer.
        state_tensors = [tf.identity(state[name]) for name in self.state]
        with self.reading(weights):
            x = tf.identity(parts.input_layer(tf.expand_dims(previous, 1)))
            check_call_not_overridden(parts.recurrent_layer, x.shape[-1])
            recurrence = get_recurrence(parts.recurrent_layer)
            result = recurrence.unroll(x, state_tensors, Context(), return_sequences=False)
            prediction = parts.head(result.last)
        if parts.end_token is not None:
            no_padding = np.zeros(parts.head.units)
            no_padding[decoding.PADDING_TOKEN] = -np.inf
            prediction = tf.math.log(prediction) + tf.constant(no_padding, prediction.dtype)
        return self._name_state(result.state), [prediction]

    def encode(self, source: tf.Tensor) -> NamedState:
        """Return the state from which the decoder starts, given a source `(batch, time, ...)`."""
        state = self._parts.encoder(tf.identity(source), training=False)
        return self._name_state(keras.tree.flatten(state))

    def start_input(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        """Return what the decoder reads before its first output: the start token, or zeros."""
        if self._parts.end_token is not None:
            return tf.fill([batch_size], self._parts.start_token)
        return tf.zeros([batch_size, self._previous_spec.shape[-1]], self._previous_spec.dtype)

    def generate(
        self,
        source: tf.Tensor,
        max_length: tf.Tensor,
        select: decoding.TokenSelector = decoding.select_greedily,
    ) -> tf.Tensor:
        """Return the target of a source, as tokens that `select` takes or as vectors."""
        end_token = self._parts.end_token
        if end_token is None:
            return self._decode(source, max_length, decoding.FeedBack())
        return self._decode(source, max_length, decoding.TokenChoice(select, end_token))

    def beam_search(
        self, source: tf.Tensor, max_length: tf.Tensor, width: int, length_penalty: tf.Tensor
    ) -> tf.Tensor:
        """Return the best of `width` hypotheses for each source, as tokens."""
        assert self._parts.end_token is not None, "Beam search needs token targets."
        search = decoding.BeamSearch(width, length_penalty, self._parts.end_token)
        best = self._decode(source, max_length, search)[::width]
        # The search may have gone on for hypotheses that lost.
        longest = tf.reduce_max(tf.math.count_nonzero(best, axis=1, dtype=tf.int32))
        return best[:, :longest]

    def _decode(
        self, source: tf.Tensor, max_length: tf.Tensor, strategy: decoding.Strategy
    ) -> tf.Tensor:
        start = self.start_input(tf.shape(source)[0])
        loop = decoding.DecodingLoop(self, strategy)
        return loop.from_start(start, self.encode(source), max_length).outputs

    def _name_state(self, tensors: Tensors) -> NamedState:
        pairs = zip(self.state.items(), tensors, strict=True)
        return {name: tf.cast(x, spec.dtype) for (name, spec), x in pairs}
