"""A model from one sequence to another of a different length."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.engines import policy_for, use_policy
from keras_rnnbook.graph import Graph, decoding, reading
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.models.decoder_step import DecoderParts, DecoderStep
from keras_rnnbook.models.task_model import (
    TaskModel,
    add_dropout,
    make_head,
    make_input,
    prepare_recurrent_layer,
)
from keras_rnnbook.ops import make_random_key, masks


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class EncoderDecoder(TaskModel):
    """A model whose decoder starts from the encoder's last state and reads its previous output.

    `fit(source, target)` trains by teacher forcing. Each side is ids `(batch, time)` or vectors
    `(batch, time, features)`, padded as by `rb.pad`. A target of ids ends with `end_token`.
    Called on `[source, previous]`, where `previous` is the target delayed by one time step, the
    model gives probabilities `(batch, time, ids)` or values `(batch, time, features)`.

    Args:
        encoder: Any recurrent layer. If its state differs in shape from the decoder's, a linear
            map is learned between them.
        decoder: Any recurrent layer that runs forward only.
        source_vocabulary_size: The number of source ids, 0 included. Give this or
            `source_features`.
        source_features: The width of a source vector.
        target_vocabulary_size: The number of target ids, 0 included. Give this or
            `target_features`.
        target_features: The width of a target vector.
        embedding_dim: The width of each embedding of ids.
        start_token: The id that the decoder reads first. For vectors it reads zeros.
        end_token: The id that ends a target.
        dropout: The share dropped after the embeddings and before the head.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Raises:
        ValueError: If a layer does not suit its role, an argument is out of range, or a side
            has not exactly one of its two sizes.

    >>> model = rb.models.EncoderDecoder(
    ...     rb.layers.GRU(8), rb.layers.GRU(8), source_vocabulary_size=9, target_features=2
    ... )
    >>> model.generate(rb.pad([[4, 3, 7], [5]]), max_length=6).shape
    (2, 6, 2)
    """

    def __init__(
        self,
        encoder: Recurrent,
        decoder: Recurrent,
        *,
        source_vocabulary_size: int | None = None,
        source_features: int | None = None,
        target_vocabulary_size: int | None = None,
        target_features: int | None = None,
        embedding_dim: int = 64,
        start_token: int = 1,
        end_token: int = 2,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        encoder, decoder = _prepare_layers(encoder, decoder)
        dtype = decoder.dtype_policy
        source, source_layer = make_input(
            "source",
            vocabulary_size=source_vocabulary_size,
            features=source_features,
            embedding_dim=embedding_dim,
            dtype=dtype,
            prefix="source_",
        )
        previous, target_layer = make_input(
            "previous",
            vocabulary_size=target_vocabulary_size,
            features=target_features,
            embedding_dim=embedding_dim,
            dtype=dtype,
            prefix="target_",
        )
        if target_vocabulary_size is not None:
            _check_token("start_token", start_token, target_vocabulary_size)
            _check_token("end_token", end_token, target_vocabulary_size)

        source_vectors = source_layer(source)
        if source_vocabulary_size is not None:
            source_vectors = add_dropout(source_vectors, dropout, "source")
        target_vectors = target_layer(previous)
        if target_vocabulary_size is not None:
            target_vectors = add_dropout(target_vectors, dropout, "target")
        _, *encoder_state = encoder(source_vectors)
        if not decoder.built:
            decoder.build(target_vectors.shape)
        initial_state = _bridge(encoder_state, decoder)
        if target_vocabulary_size is None:
            head = make_head("next", previous.shape[-1], None, dtype)
        else:
            head = make_head("next", target_vocabulary_size, "softmax", dtype)
        decoded = decoder(target_vectors, initial_state=initial_state)
        outputs = head(add_dropout(decoded, dropout, "head"))

        arguments = {
            "encoder": encoder,
            "decoder": decoder,
            "source_vocabulary_size": source_vocabulary_size,
            "source_features": source_features,
            "target_vocabulary_size": target_vocabulary_size,
            "target_features": target_features,
            "embedding_dim": embedding_dim,
            "start_token": start_token,
            "end_token": end_token,
            "dropout": dropout,
        }
        super().__init__([source, previous], outputs, arguments, **kwargs)
        self.start_token = start_token
        self.end_token = end_token
        self._has_token_targets = target_vocabulary_size is not None
        parts = DecoderParts(
            encoder=_compat.Functional(source, initial_state),
            previous=previous,
            input_layer=target_layer,
            recurrent_layer=decoder,
            head=head,
            start_token=start_token,
            end_token=end_token if self._has_token_targets else None,
        )
        self._decoder_parts = _compat.Untracked(parts)
        self._searches = _compat.TraceCache()

    def generate(
        self,
        source: ArrayLike,
        max_length: int,
        *,
        beam_width: int = 1,
        length_penalty: float = 1.0,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Decode a batch of sources, greedily by default, in one call of the graph.

        Args:
            source: Ids `(batch, time)` or vectors `(batch, time, features)`, padded as by `rb.pad`.
            max_length: The most time steps to generate.
            beam_width: Above 1, search with this many hypotheses.
            length_penalty: Hypotheses are ranked by log-probability over `length ** penalty`.
            temperature: Sample from the distribution with its logarithm divided by this.
            seed: The seed of the sampling.

        Returns:
            Ids `(batch, at most max_length)`, with 0 after each batch element's `end_token`, or
            values `(batch, max_length, features)`.

        Raises:
            ValueError: If the source is empty, has a wrong shape or holds an id out of range. If
                a beam and a temperature are given together, or either for vector targets.
        """
        width = _checks.integer("beam_width", beam_width)
        self._check_search(width, temperature)
        signal = Graph(self, "Decoding").inputs[0]
        source_array = reading.read_input(signal, source, ("batch", "time"))
        reading.check_ids(signal, source_array)
        if len(source_array) == 0:
            raise ValueError(f"Expected at least one source. Received shape {source_array.shape}.")
        max_length = _checks.integer("max_length", max_length)

        is_sampled = temperature is not None
        setting = temperature if is_sampled else length_penalty
        with self._searches.of(self):
            trace = partial(self._trace_search, width, is_sampled)
            search = self._searches.get((width, is_sampled), trace)
            return search(source_array, max_length, setting, make_random_key(seed)).numpy()

    def _check_search(self, width: int, temperature: float | None) -> None:
        if temperature is None:
            is_valid = width == 1 or self._has_token_targets
        else:
            is_valid = width == 1 and self._has_token_targets and not temperature <= 0
        if not is_valid:
            raise ValueError(
                "Expected a beam or a positive temperature, not both, and only for token targets. "
                f"Received: beam_width={width}, temperature={temperature}"
            )

    def _trace_search(self, width: int, is_sampled: bool) -> tf.types.experimental.Callable:
        """Return a compiled search, whose setting is the temperature or the length penalty."""

        def search(
            source: tf.Tensor, max_length: tf.Tensor, setting: tf.Tensor, key: tf.Tensor
        ) -> tf.Tensor:
            step = decoder_step(self)
            with use_policy(policy_for(self)):
                if width > 1:
                    return step.beam_search(source, max_length, width, length_penalty=setting)
                if is_sampled:
                    sample = decoding.categorical_sampler(temperature=setting, key=key)
                    return step.generate(source, max_length, sample)
                return step.generate(source, max_length)

        specs = [
            tf.TensorSpec(self.inputs[0].shape, self.inputs[0].dtype),
            tf.TensorSpec((), tf.int32),
            tf.TensorSpec((), self.outputs[0].dtype),
            tf.TensorSpec((2,), tf.int64),
        ]
        return _compat.function(search, input_signature=specs)

    def _complete_batch(self, data: Data) -> Data:
        """Add the decoder's input for teacher forcing to a batch that holds only the source."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        inputs = keras.tree.flatten(x)
        if len(inputs) != 1:
            return data
        if y is None:
            raise ValueError("Expected `[source, previous]`. For a source alone, call `generate`.")
        # An eager step gets the source as an array, which Keras would not take beside a tensor.
        inputs = [keras.ops.convert_to_tensor(inputs[0]), self._delay_target(y)]
        return keras.utils.pack_x_y_sample_weight(inputs, y, sample_weight)

    def _delay_target(self, target: tf.Tensor) -> tf.Tensor:
        """Return the target one valid time step late, with its padding left in place."""
        target = tf.cast(target, self.inputs[1].dtype)
        if target.shape.rank != 3:
            target = target[..., None]
        if self._has_token_targets:
            is_valid = tf.not_equal(target, decoding.PADDING_TOKEN)
        else:
            is_valid = ~tf.math.is_nan(target)
        mask = tf.reduce_all(is_valid, axis=2)

        start = decoder_step(self).start_input(tf.shape(target)[0])
        start = tf.reshape(start, [-1, target.shape[-1]])
        valid_before = masks.cumulative_lengths(mask) - tf.cast(mask, tf.int32)
        delayed = masks.output_after(masks.pack(target, mask), start, valid_before)
        delayed = masks.select(mask, delayed, target)
        delayed.set_shape(target.shape)
        return delayed[..., 0] if self._has_token_targets else delayed


def decoder_step(model: EncoderDecoder) -> DecoderStep:
    """Return the step function of a model's decoder."""
    return DecoderStep(model._decoder_parts.value)  # noqa: SLF001


def _prepare_layers(encoder: Recurrent, decoder: Recurrent) -> tuple[Recurrent, Recurrent]:
    if encoder is decoder:
        raise ValueError("Expected two layers as `encoder` and `decoder`. Received one twice.")
    encoder = prepare_recurrent_layer("encoder", encoder, return_sequences=False, return_state=True)
    decoder = prepare_recurrent_layer("decoder", decoder, return_sequences=True, return_state=False)
    if any(isinstance(layer, Bidirectional) for layer in _compat.sublayers(decoder, True)):
        raise ValueError("Expected a decoder that runs forward only. Received a Bidirectional.")
    return encoder, decoder


def _check_token(name: str, token: int, vocabulary_size: int) -> None:
    if _checks.integer(name, token) >= vocabulary_size:
        raise ValueError(f"Expected `{name}` to lie in [1, {vocabulary_size}). Received: {token}")


def _bridge(encoder_state: list[keras.KerasTensor], decoder: Recurrent) -> list[keras.KerasTensor]:
    """Return the decoder's initial state: the encoder's if it fits, or else linear maps of it."""
    sizes = get_recurrence(decoder).state_sizes
    if [x.shape[-1] for x in encoder_state] == list(sizes.values()):
        return encoder_state
    dtype = decoder.dtype_policy
    encoded = keras.layers.Concatenate(dtype=dtype, name="encoded")(encoder_state)
    return [
        keras.layers.Dense(size, dtype=dtype, name=f"bridge_{name}")(encoded)
        for name, size in sizes.items()
    ]
