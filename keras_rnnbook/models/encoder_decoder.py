"""From one sequence to another of a different length."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.engines import policy_for, use_policy
from keras_rnnbook.graph import Graph, reading
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.models import parts
from keras_rnnbook.models.decoding import Decoder
from keras_rnnbook.ops import make_random_key, masks


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class EncoderDecoder(parts.TaskModel):
    """The decoder starts from the encoder's last state, and reads its own previous output.

    `fit(source, target)` trains by teacher forcing. Each side is ids `(batch, time)` or vectors
    `(batch, time, features)`, padded as by `rb.pad`. A target of ids ends with `end_token`.
    Called on `[source, previous]`, where `previous` is the target delayed by one step, the model
    gives probabilities `(batch, time, ids)` or values `(batch, time, features)`.

    Args:
        encoder: Any recurrent layer. If its state differs in shape from the decoder's, a linear
            map is learned between them.
        decoder: Any recurrent layer that runs forward only.
        source_vocabulary_size, source_features: Give one: the number of ids, or a vector's width.
        target_vocabulary_size, target_features: Likewise.
        start_token: What the decoder reads first. For vectors it reads zeros.
        dropout: The share dropped after the embeddings and before the head.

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
        if encoder is decoder:
            raise ValueError("Expected two layers as `encoder` and `decoder`. Received one twice.")
        encoder = parts.recurrent("encoder", encoder, return_sequences=False, return_state=True)
        decoder = parts.recurrent("decoder", decoder, return_sequences=True, return_state=False)
        if any(isinstance(part, Bidirectional) for part in _compat.sublayers(decoder, True)):
            raise ValueError("Expected a decoder that runs forward only. Received a Bidirectional.")
        ids, dtype = target_vocabulary_size, decoder.dtype_policy
        source, read = parts.entrance(
            "source", "source_", source_vocabulary_size, source_features, embedding_dim, dtype
        )
        previous, reread = parts.entrance(
            "previous", "target_", ids, target_features, embedding_dim, dtype
        )
        for name, token in {"start_token": start_token, "end_token": end_token}.items():
            if ids and _checks.integer(name, token) >= ids:
                raise ValueError(f"Expected `{name}` to lie in [1, {ids}). Received: {token}")

        x = parts.dropped(read(source), dropout if source_vocabulary_size else 0, "source")
        y = parts.dropped(reread(previous), dropout if ids else 0, "target")
        _, *state = encoder(x)
        if not decoder.built:
            decoder.build(y.shape)
        sizes = get_recurrence(decoder).state_sizes
        if [piece.shape[-1] for piece in state] != list(sizes.values()):
            joined = keras.layers.Concatenate(dtype=dtype, name="encoded")(state)
            state = [
                keras.layers.Dense(size, dtype=dtype, name=f"bridge_{name}")(joined)
                for name, size in sizes.items()
            ]
        head = parts.head("next", ids or target_features or 0, "softmax" if ids else None, dtype)
        outputs = head(parts.dropped(decoder(y, initial_state=state), dropout, "head"))
        arguments = {
            "encoder": encoder,
            "decoder": decoder,
            "source_vocabulary_size": source_vocabulary_size,
            "source_features": source_features,
            "target_vocabulary_size": ids,
            "target_features": target_features,
            "embedding_dim": embedding_dim,
            "start_token": start_token,
            "end_token": end_token,
            "dropout": dropout,
        }
        super().__init__([source, previous], outputs, arguments, **kwargs)
        self.start_token, self.end_token, self._ids = start_token, end_token, ids
        tokens = start_token, end_token if ids else None
        pieces = _compat.Functional(source, state), reread, decoder, head, previous
        self._decoder = _compat.Untracked(Decoder(*pieces, *tokens))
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
        """Decodes a batch, greedily by default, in one call of the graph.

        Returns ids `(batch, at most max_length)`, with 0 after each row's `end_token`, or values
        `(batch, max_length, features)`.

        Args:
            beam_width: Above 1, search with this many hypotheses.
            length_penalty: Hypotheses are ranked by log-probability over `length ** penalty`.
            temperature: Sample from the distribution with its logarithm divided by this.
            seed: Seeds the sampling.
        """
        width, sampled = _checks.integer("beam_width", beam_width), temperature is not None
        if (width > 1) + sampled > bool(self._ids) or (sampled and (temperature or 0) <= 0):
            raise ValueError(
                "Expected a beam or a positive temperature, not both, and only for token targets. "
                f"Received: beam_width={beam_width}, temperature={temperature}"
            )
        signal = Graph(self, "Decoding").inputs[0]
        given = reading.read_input(signal, source, ("batch", "time"))
        reading.check_ids(signal, given)
        if not len(given):
            raise ValueError(f"Expected at least one source. Received shape {given.shape}.")
        specs = [tf.TensorSpec(signal.shape, signal.dtype), tf.TensorSpec((), "int32")]
        specs += [tf.TensorSpec((), self.outputs[0].dtype), tf.TensorSpec((2,), "int64")]

        def search(x: tf.Tensor, length: tf.Tensor, setting: tf.Tensor, key: tf.Tensor) -> Any:
            def sample(logs: tf.Tensor, i: tf.Tensor) -> tf.Tensor:
                own = tf.random.fold_in(key, i)
                return tf.random.stateless_categorical(logs / setting, 1, own, tf.int32)[:, 0]

            with use_policy(policy_for(self)):
                if width == 1:
                    return decoder_of(self).unfold(x, length, sample if sampled else None)
                return decoder_of(self).beam_search(x, length, width, setting)

        length = _checks.integer("max_length", max_length)
        with self._searches.of(self):
            run = self._searches.get(
                (width, sampled), lambda: _compat.function(search, input_signature=specs)
            )
            return run(given, length, temperature or length_penalty, make_random_key(seed)).numpy()

    def _complete_batch(self, data: Data) -> Data:
        """Teacher forcing: given just a source, the decoder reads the target a valid step late."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if len(keras.tree.flatten(x)) != 1:
            return data
        if y is None:
            raise ValueError("Expected `[source, previous]`. For a source alone, call `generate`.")
        target = tf.cast(y, self.inputs[1].dtype)
        target = target if target.shape.rank == 3 else target[..., None]
        mask = tf.not_equal(target, 0) if self._ids else ~tf.math.is_nan(target)
        mask = tf.reduce_all(mask, axis=2)
        first = tf.reshape(decoder_of(self).first(tf.shape(target)[0]), [-1, target.shape[-1]])
        seen = masks.cumulative_lengths(mask) - tf.cast(mask, tf.int32)
        previous = masks.select(
            mask, masks.output_after(masks.pack(target, mask), first, seen), target
        )
        previous.set_shape(target.shape)
        x = [keras.tree.flatten(x)[0], previous[..., 0] if self._ids else previous]
        return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)


def decoder_of(model: EncoderDecoder) -> Decoder:
    return model._decoder.value  # noqa: SLF001
