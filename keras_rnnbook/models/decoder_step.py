"""The decoder of an `EncoderDecoder` as a step function."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.engines import Context
from keras_rnnbook.graph import decoding, selectors
from keras_rnnbook.graph.step import Chunk, Input, NamedState, StepFunction
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.wrapping import check_call_not_overridden
from keras_rnnbook.models.attention import SourceAttention
from keras_rnnbook.ops import accumulation_dtype, masks


class Hypotheses(NamedTuple):
    """The best targets that a beam search has found for each source, the best first.

    Attributes:
        tokens: The ids, `(batch, beam_width, time)`, with 0 after each `end_token`.
        scores: `(batch, beam_width)`, the log-probability over `length ** length_penalty`. If there
            are fewer targets than `beam_width`, the rest score minus infinity and are all 0.
        log_probabilities: `(batch, beam_width)`, the natural logarithm of each one's probability.
    """

    tokens: np.ndarray
    scores: np.ndarray
    log_probabilities: np.ndarray


class DecoderParts(NamedTuple):
    """The parts of an encoder-decoder that decoding needs.

    Attributes:
        encoder: The model from a source to the decoder's initial state. With attention, it gives
            the encoder's outputs last.
        previous: The model's input for the previous outputs, `(batch, time, ...)`.
        input_layer: The layer that turns those into vectors.
        recurrent_layer: The decoder itself.
        attention: The attention over the encoder's outputs, or None.
        head: The layer that gives the probabilities or the values.
        start_token: What the decoder reads first.
        end_token: What ends a target. It is None if the targets are vectors.
    """

    encoder: keras.Model
    previous: keras.KerasTensor
    input_layer: keras.Layer
    recurrent_layer: Recurrent
    attention: SourceAttention | None
    head: keras.Layer
    start_token: int
    end_token: int | None


class DecoderStep(StepFunction):
    """One time step of a decoder. Neither its input nor its output has a time axis.

    The input `previous` is ids `(batch,)` or vectors `(batch, features)`. The output `next` is the
    next token's log-probabilities, which rule out padding, or the next vector. Its state starts
    from `encode`.

    With attention it also takes what `encode` gives as `memory`, `(batch, source time, size)`, and
    `memory_mask`, and also gives its `alignment`, `(batch, source time)`.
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
        if parts.attention is not None:
            memory_shape = (None, None, parts.attention.score_kernel.shape[1])
            self.inputs["memory"] = Input(tf.TensorSpec(memory_shape, state_dtype))
            self.inputs["memory_mask"] = Input(tf.TensorSpec((None, None), tf.bool))
            self.outputs["alignment"] = None
            layers.append(parts.attention)
        self.variables = [weight for layer in layers for weight in layer.weights]

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        parts = self._parts
        previous, *attended = chunk.inputs
        # `tf.identity` makes tensors of arrays, and drops the mask of the input layer.
        state_tensors = [tf.identity(state[name]) for name in self.state]
        with self.reading(weights):
            x = tf.identity(parts.input_layer(tf.expand_dims(previous, 1)))
            check_call_not_overridden(parts.recurrent_layer, x.shape[-1])
            recurrence = get_recurrence(parts.recurrent_layer)
            result = recurrence.unroll(x, state_tensors, Context(), return_sequences=False)
            decoded, alignments = result.last, []
            if parts.attention is not None:
                memory, mask = map(tf.identity, attended)
                decoded, alignment = parts.attention([decoded[:, None], memory], mask=[None, mask])
                decoded, alignments = decoded[:, 0], [tf.cast(alignment[:, 0], memory.dtype)]
            prediction = parts.head(decoded)
        if parts.end_token is not None:
            no_padding = np.zeros(parts.head.units)
            no_padding[decoding.PADDING_TOKEN] = -np.inf
            prediction = tf.math.log(prediction) + tf.constant(no_padding, prediction.dtype)
        return self._name_state(result.state), [prediction, *alignments]

    def encode(self, source: tf.Tensor) -> tuple[NamedState, Tensors]:
        """Return the decoder's first state, and its inputs after `previous`, given a source."""
        encoded = keras.tree.flatten(self._parts.encoder(tf.identity(source), training=False))
        if self._parts.attention is None:
            return self._name_state(encoded), []
        *state, memory = encoded
        mask = masks.materialize(_compat.get_mask(memory), memory)
        return self._name_state(state), [tf.cast(memory, self.inputs["memory"].spec.dtype), mask]

    def start_input(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        """Return what the decoder reads before its first output: the start token, or zeros."""
        if self._parts.end_token is not None:
            return tf.fill([batch_size], self._parts.start_token)
        return tf.zeros([batch_size, self._previous_spec.shape[-1]], self._previous_spec.dtype)

    def generate(
        self,
        source: tf.Tensor,
        max_length: tf.Tensor,
        select: selectors.TokenSelector = selectors.select_greedily,
    ) -> tf.Tensor:
        """Return the target of a source, as tokens that `select` takes or as vectors."""
        end_token = self._parts.end_token
        if end_token is None:
            return self._decode(source, max_length, decoding.FeedBack()).outputs
        return self._decode(source, max_length, decoding.TokenChoice(select, end_token)).outputs

    def beam_search(
        self, source: tf.Tensor, max_length: tf.Tensor, width: int, length_penalty: tf.Tensor
    ) -> Hypotheses:
        """Return the best `width` hypotheses for each source, as tensors."""
        assert self._parts.end_token is not None, "Beam search needs token targets."
        search = decoding.BeamSearch(width, length_penalty, self._parts.end_token)
        tokens, _, beam = self._decode(source, max_length, search)
        tokens = tf.reshape(tokens, [tf.shape(source)[0], width, -1])
        is_possible = ~tf.math.is_inf(beam.log_probabilities)
        scores = search.score(beam.log_probabilities, beam.lengths)
        return Hypotheses(masks.select(is_possible, tokens), scores, beam.log_probabilities)

    def _decode(
        self, source: tf.Tensor, max_length: tf.Tensor, strategy: decoding.Strategy
    ) -> decoding.Decoded:
        state, attended = self.encode(source)
        attended = strategy.repeat_for_hypotheses(attended)
        loop = decoding.DecodingLoop(self, strategy, lambda previous, _: [previous, *attended])
        return loop.from_start(self.start_input(tf.shape(source)[0]), state, max_length)

    def _name_state(self, tensors: Tensors) -> NamedState:
        pairs = zip(self.state.items(), tensors, strict=True)
        return {name: tf.cast(x, spec.dtype) for (name, spec), x in pairs}
