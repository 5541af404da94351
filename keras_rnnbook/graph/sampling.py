"""A language model that reads its own tokens, in a loop inside the graph."""

from numbers import Real
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import State
from keras_rnnbook.engines import use_policy
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import padding_value, vocabulary_size
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.ops import (
    accumulation_dtype,
    ensure_shapes_like,
    make_random_key,
    masks,
    swap_batch_time,
)


class Sampler:
    def __init__(self, model: CausalModel) -> None:
        self._model, self._programs = model, _compat.Cache()

    def __call__(
        self, prompt: Batch, state: State, length: int, temperature: float | None, seed: int | None
    ) -> tuple[np.ndarray, State]:
        """The tokens, and the state before the last of them. An empty state stands for zeros."""
        self._check(x := prompt.inputs[0])
        if temperature is not None and not (isinstance(temperature, Real) and temperature > 0):
            raise ValueError(f"Expected a positive temperature. Received: {temperature=}")
        state = state or self._model.initial_state(len(x))
        seen, latency = self._model.hops_seen(state), self._model.clock.latency
        if seen is not None and np.min(seen) + x.shape[1] <= latency:
            raise ValueError(
                f"Expected a prompt longer than the model's latency, {latency}. Received "
                f"{x.shape[1]} steps."
            )
        given = [
            *map(tf.constant, (x, length, float(temperature or 0), make_random_key(seed))),
            *state,
        ]

        def trace() -> _compat.FlatFunction:
            specs = [self._model.graph.inputs[0].spec(None, None)]
            specs += map(tf.TensorSpec.from_tensor, given[1:4])
            specs += [tf.TensorSpec((None, piece.shape[1]), piece.dtype) for piece in state]
            with use_policy(self._model.unroll_policy):
                return _compat.trace_flat(self._unfold, specs)

        tokens, *state = self._programs.get((), trace)(*given)
        if (tokens := tokens.numpy()).min() < 0:
            raise ValueError("Expected finite scores for the tokens. The model has given NaN.")
        return tokens, state

    def encoded(self, prompt: Any) -> Any:
        """Ids as one-hot vectors, if the model reads those."""
        shape = self._model.graph.inputs[0].shape
        if len(shape) != 3 or (ids := np.asarray(prompt)).ndim != 2 or ids.dtype.kind not in "iu":
            return prompt
        if not (vectors := ids[..., None] == np.arange(shape[2])).any(2).all():
            raise ValueError(f"Expected ids in [0, {shape[2]}). Received: {prompt=}")
        return vectors

    def _check(self, prompt: np.ndarray) -> None:
        model, (x, *_), (y, *_) = self._model, self._model.graph.inputs, self._model.graph.outputs
        read = (vocabulary_size(x) or y.shape[-1]) if len(x.shape) == 2 else x.shape[-1]
        ids = len(x.shape) == 2 and (vocabulary_size(x) or "int" in x.dtype)
        one_hot = len(x.shape) == 3 and np.isin(prompt, (0, 1)).all() and prompt.sum(2).max() == 1
        lone = len(model.graph.inputs) == len(model.graph.outputs) == model.clock.hop == 1
        scores = len(y.shape) == 2 + y.is_sequence and 1 < (y.shape[-1] or 0) <= (read or 0)
        if not (lone and (ids or one_hot) and scores):
            raise ValueError(
                "Expected a language model, which reads one sequence of ids or one-hot vectors, "
                "and gives logits or probabilities for those ids. Received inputs "
                f"{[x.shape for x in model.graph.inputs]}, outputs "
                f"{[y.shape for y in model.graph.outputs]} and a prompt of dtype {prompt.dtype}."
            )

    def _unfold(
        self, prompt: tf.Tensor, length: Any, heat: Any, key: Any, *state: tf.Tensor
    ) -> Any:
        (signal,), (output,) = self._model.graph.inputs, self._model.graph.outputs

        def choose(x: tf.Tensor, state: State, i: tf.Tensor) -> tuple[tf.Tensor, State]:
            (y,), after, *_ = self._model(self._model.make_batch([x], None), state)
            if output.is_sequence:  # A prompt may be padded.
                y = masks.first_valid_step(
                    y, masks.last_step_mask(masks.materialize(_compat.get_mask(y), y))
                )
            logits = _logits(tf.cast(y, accumulation_dtype(y.dtype)))
            if len(signal.shape) == 2 and padding_value(signal) == 0:
                logits += tf.one_hot(0, y.shape[-1], -np.inf, 0.0, dtype=logits.dtype)
            # The largest of the logits, once Gumbel noise is added, is a sample of them.
            own = tf.random.fold_in(key, i)
            uniform = tf.random.stateless_uniform(tf.shape(logits), own, 1e-30, 1, logits.dtype)
            noisy = logits - tf.cast(heat, logits.dtype) * tf.math.log(-tf.math.log(uniform))
            sound = ~tf.reduce_any(tf.math.is_nan(logits), axis=1)
            return tf.where(sound, tf.argmax(noisy, 1, tf.int32), -1), ensure_shapes_like(
                after, state
            )

        def body(i: tf.Tensor, token: tf.Tensor, state: State, tokens: tf.TensorArray) -> Any:
            x = tf.maximum(token, 0)[:, None]
            x = x if len(signal.shape) == 2 else tf.one_hot(x, signal.shape[-1])
            token, state = choose(tf.cast(x, signal.dtype), state, i)
            return i + 1, token, state, tokens.write(i, token)

        first, after = choose(prompt, list(state), tf.constant(0))
        start = 1, first, after, tf.TensorArray(tf.int32, length).write(0, first)
        _, _, after, tokens = tf.while_loop(lambda i, *_: i < length, body, start)
        return swap_batch_time(tokens.stack()), after


def _logits(y: tf.Tensor) -> tf.Tensor:
    """Scores that are a distribution are taken for probabilities, and any others for logits."""
    total, least = tf.reduce_sum(y, 1, keepdims=True), tf.reduce_min(y, 1, keepdims=True)
    return tf.where((least >= 0) & (abs(total - 1) < 1e-2), tf.math.log(y), y)
