"""A model from one sequence to another of a different length."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.engines import policy_for, use_policy
from keras_rnnbook.graph import Graph, reading
from keras_rnnbook.graph.selectors import Sampling
from keras_rnnbook.layers.bidirectional import Bidirectional
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.models.attention import SourceAttention, plot_alignment
from keras_rnnbook.models.decoder_step import DecoderParts, DecoderStep, Hypotheses
from keras_rnnbook.models.task_model import (
    TaskModel,
    add_dropout,
    make_head,
    make_input,
    prepare_recurrent_layer,
)
from keras_rnnbook.models.teacher_forcing import delay_target, find_valid_steps
from keras_rnnbook.ops import masks

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class EncoderDecoder(TaskModel):
    """A model whose decoder starts from the encoder's last state and reads its previous output.

    `fit(source, target)` trains by teacher forcing. Each side is ids `(batch, time)` or vectors
    `(batch, time, features)`, padded as by `rb.pad`. A target of ids ends with `end_token`.
    Called on `[source, previous]`, where `previous` is the target delayed by one time step, the
    model gives probabilities `(batch, time, ids)` or values `(batch, time, features)`.

    The attention's context is not fed back into the decoder, so teacher forcing still runs over the
    whole target at once. Its time and memory grow with the product of the two lengths. It trains by
    untruncated BPTT, and its encoder cannot have `go_backwards`.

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
        attention: Whether the head also reads a weighted mean of the encoder's outputs, with
            weights that the decoder's output chooses at each time step.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Raises:
        ValueError: If a layer does not suit its role, an argument is out of range, or a side
            has not exactly one of its two sizes.

    Examples:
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
        attention: bool = False,
        **kwargs: Any,
    ) -> None:
        encoder, decoder = _prepare_layers(encoder, decoder, attention)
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
        memory, *encoder_state = encoder(source_vectors)
        if not decoder.built:
            decoder.build(target_vectors.shape)
        initial_state = _bridge(encoder_state, decoder)
        if target_vocabulary_size is None:
            head = make_head("next", previous.shape[-1], None, dtype)
        else:
            head = make_head("next", target_vocabulary_size, "softmax", dtype)
        decoded = decoder(target_vectors, initial_state=initial_state)
        attention_layer = SourceAttention(dtype=dtype, name="attention") if attention else None
        if attention_layer is not None:
            decoded, alignments = attention_layer([decoded, memory])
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
            "attention": attention,
        }
        super().__init__([source, previous], outputs, arguments, **kwargs)
        self.start_token = start_token
        self.end_token = end_token
        self._has_token_targets = target_vocabulary_size is not None
        parts = DecoderParts(
            encoder=_compat.Functional(
                source, [*initial_state, memory] if attention else initial_state
            ),
            previous=previous,
            input_layer=target_layer,
            recurrent_layer=decoder,
            attention=attention_layer,
            head=head,
            start_token=start_token,
            end_token=end_token if self._has_token_targets else None,
        )
        self._decoder_parts = _compat.Untracked(parts)
        aligner = _compat.Functional([source, previous], alignments) if attention else None
        self._aligner = _compat.Untracked(aligner)
        self._traces = _compat.TraceCache()

    def generate(
        self,
        source: ArrayLike,
        max_length: int,
        *,
        beam_width: int = 1,
        length_penalty: float = 1.0,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Decode a batch of sources, greedily by default, in one call of the graph.

        Args:
            source: Ids `(batch, time)` or vectors `(batch, time, features)`, padded as by `rb.pad`.
            max_length: The most time steps to generate.
            beam_width: Above 1, search with this many hypotheses.
            length_penalty: Hypotheses are ranked by log-probability over `length ** penalty`.
            temperature: Sample from the distribution with its logarithm divided by this.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest likeliest tokens whose probability exceeds this.
            seed: The seed of the sampling.

        Returns:
            Ids `(batch, at most max_length)`, with 0 after each batch element's `end_token`, or
            values `(batch, max_length, features)`.

        Raises:
            ValueError: If the source is empty, has a wrong shape or holds an id out of range. If
                a beam and sampling are asked for together, or either for vector targets.
        """
        width = _checks.integer("beam_width", beam_width)
        sampling = Sampling.read(temperature, top_k, top_p, seed)
        if sampling is not None and (width > 1 or not self._has_token_targets):
            raise ValueError(
                "Expected a beam or sampling, not both, and only for token targets. Received: "
                f"{beam_width=}, {temperature=}, {top_k=}, {top_p=}"
            )
        if width > 1:
            found = self.beam_search(source, max_length, width, length_penalty=length_penalty)
            return _trim_padding(found.tokens[:, 0])

        def generate(source: tf.Tensor, max_length: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
            if settings:
                return decoder_step(self).generate(source, max_length, Sampling(*settings).select)
            return decoder_step(self).generate(source, max_length)

        arguments = [self._read(0, source), _read_length(max_length), *(sampling or ())]
        return self._run(("generate", sampling is None), generate, arguments)

    def beam_search(
        self,
        source: ArrayLike,
        max_length: int,
        beam_width: int = 4,
        *,
        length_penalty: float = 1.0,
    ) -> Hypotheses:
        """Find the best few targets for each of a batch of sources.

        Args:
            source: Ids `(batch, time)` or vectors `(batch, time, features)`, padded as by `rb.pad`.
            max_length: The most time steps to generate. A target that reaches it has no end token.
            beam_width: The number of hypotheses that are kept and returned.
            length_penalty: Hypotheses are ranked by log-probability over `length ** penalty`.

        Returns:
            A named tuple, with the best hypothesis first: `tokens`, `(batch, beam_width, time)`
            with 0 after each end token, and their `scores` and `log_probabilities`,
            `(batch, beam_width)`. If there are too few targets, the rest score minus infinity.

        Raises:
            ValueError: If the targets are vectors, or an argument is wrong as for `generate`.

        Examples:
            >>> sizes = {"source_vocabulary_size": 9, "target_vocabulary_size": 7}
            >>> model = rb.models.EncoderDecoder(rb.layers.GRU(8), rb.layers.GRU(8), **sizes)
            >>> model.beam_search(rb.pad([[4, 3, 7], [5]]), max_length=6, beam_width=3).scores.shape
            (2, 3)
        """
        width = _checks.integer("beam_width", beam_width)
        if not self._has_token_targets:
            raise ValueError("Expected a beam only for token targets. For vectors, use `generate`.")
        if not (isinstance(length_penalty, Real) and math.isfinite(length_penalty)):
            raise ValueError(f"Expected a finite `length_penalty`. Received: {length_penalty=}")

        def search(source: tf.Tensor, max_length: tf.Tensor, penalty: tf.Tensor) -> Hypotheses:
            return decoder_step(self).beam_search(source, max_length, width, penalty)

        penalty = np.asarray(length_penalty, self.outputs[0].dtype)
        arguments = [self._read(0, source), _read_length(max_length), penalty]
        found = self._run(("search", width), search, arguments)
        return found._replace(tokens=_trim_padding(found.tokens))

    def align(self, source: ArrayLike, target: ArrayLike) -> np.ndarray:
        """Return the attention weights with which the model predicts each step of a target.

        Args:
            source: A batch of sources, padded as by `rb.pad`.
            target: Their targets, as `fit` takes them or as `generate` gives them.

        Returns:
            The alignments, `(batch, target time, source time)`. They sum to one over the source,
            and are zero at the padding of either side.

        Raises:
            ValueError: If the model has no attention, or an argument has a wrong shape or id.
        """
        aligner = self._aligner.value
        if aligner is None:
            raise ValueError("Expected a model that was made with `attention=True`.")
        source, target = self._read(0, source), self._read(1, target)
        if len(source) != len(target):
            raise ValueError(
                f"Expected a target for each of {len(source)} sources. Received {len(target)}."
            )

        def align(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
            alignments = aligner([source, self._delay_target(target)], training=False)
            alignments = masks.select(find_valid_steps(target), alignments)
            return tf.cast(alignments, self.outputs[0].dtype)

        return self._run("align", align, [source, target])

    def plot_alignment(
        self,
        source: ArrayLike,
        target: ArrayLike,
        source_labels: Sequence[object] | None = None,
        target_labels: Sequence[object] | None = None,
    ) -> "Figure":
        """Plot the attention weights of one source and its target, without their padding.

        Args:
            source: One source, `(time,)` or `(time, features)`.
            target: Its target, likewise.
            source_labels: A label for each of the source's time steps, such as its letters.
            target_labels: The same for the target, whose end token counts.

        Returns:
            A Matplotlib figure.

        Raises:
            ValueError: As `align` does, or if the labels are too few or too many.
            ImportError: If Matplotlib is not installed.
        """
        source, target = (
            self._read(i, np.asarray(x)[None]) for i, x in enumerate([source, target])
        )
        source, target = (x[np.asarray(find_valid_steps(x))][None] for x in (source, target))
        return plot_alignment(self.align(source, target)[0], source_labels, target_labels)

    def _read(self, index: int, sequences: ArrayLike) -> np.ndarray:
        """Return the checked array of sources (index 0) or of targets (index 1)."""
        signal = Graph(self, "Decoding").inputs[index]
        array = reading.read_input(signal, sequences, ("batch", "time"))
        reading.check_ids(signal, array)
        if len(array) == 0:
            raise ValueError(f"Expected at least one source. Received shape {array.shape}.")
        return array

    def _run(self, key: object, function: Callable[..., Any], arguments: list[np.ndarray]) -> Any:
        """Return the arrays that a function gives. It is traced once for each key."""

        def traced(*tensors: tf.Tensor) -> Any:
            with use_policy(policy_for(self)):
                return function(*tensors)

        specs = [tf.TensorSpec(_with_free_sizes(x.shape), x.dtype) for x in arguments]
        with self._traces.of(self):
            run = self._traces.get(key, lambda: _compat.function(traced, input_signature=specs))
            return tf.nest.map_structure(np.array, run(*arguments))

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
        return delay_target(target, decoder_step(self).start_input(tf.shape(target)[0]))


def decoder_step(model: EncoderDecoder) -> DecoderStep:
    """Return the step function of a model's decoder."""
    return DecoderStep(model._decoder_parts.value)  # noqa: SLF001


def _with_free_sizes(shape: tuple[int, ...]) -> tuple[int | None, ...]:
    """Return the shape of sequences with any batch size and length, and another as it is."""
    return (None, None, *shape[2:]) if len(shape) > 1 else shape


def _read_length(max_length: int) -> np.ndarray:
    return np.asarray(_checks.integer("max_length", max_length), np.int32)


def _trim_padding(tokens: np.ndarray) -> np.ndarray:
    """Drop the time steps for which a search went on only with hypotheses that lost."""
    return tokens[..., : np.count_nonzero(tokens, axis=-1).max()]


def _prepare_layers(
    encoder: Recurrent, decoder: Recurrent, attention: bool
) -> tuple[Recurrent, Recurrent]:
    if encoder is decoder:
        raise ValueError("Expected two layers as `encoder` and `decoder`. Received one twice.")
    _checks.choice("attention", attention, (False, True))
    encoder = prepare_recurrent_layer(
        "encoder", encoder, return_sequences=attention, return_state=True
    )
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
