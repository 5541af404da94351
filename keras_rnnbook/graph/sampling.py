"""Text generation for `Stream`: a causal model read as a language model, and decoded."""

from collections.abc import Sequence
from functools import partial
from numbers import Real

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import ArrayLike, Tensors
from keras_rnnbook.engines import use_policy
from keras_rnnbook.graph import decoding
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import padding_value, vocabulary_size
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.step import Chunk, ModelStep, NamedState
from keras_rnnbook.ops import accumulation_dtype, make_random_key, masks

# The graph gives this in the place of a token whose scores hold NaN.
_INVALID_TOKEN = -1
# Probabilities in half precision sum to one only this closely.
_PROBABILITY_SUM_TOLERANCE = 1e-2
_RANK_OF_IDS = 2
_RANK_OF_ONE_HOT = 3


class NextTokenStep(ModelStep):
    """The step function of a language model, whose output is the next token's logits.

    The logits are `(batch, ids)`, and rule out padding.
    """

    def __init__(self, model: CausalModel) -> None:
        super().__init__(model)
        self.outputs = {"logits": None}
        (self._input,) = model.graph.inputs
        (self._output,) = model.graph.outputs

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        batch = self.model.make_batch(chunk.inputs, chunk.mask)
        with self.reading(weights):
            result = self.model(batch, [state[name] for name in self.state])
        (scores,) = result.outputs
        if self._output.is_sequence:
            # A prompt may be padded, so its last valid time step counts.
            valid = masks.materialize(_compat.get_mask(scores), scores)
            scores = masks.first_valid_step(scores, masks.last_step_mask(valid))
        logits = _to_logits(tf.cast(scores, accumulation_dtype(scores.dtype)))
        reads_ids = len(self._input.shape) == _RANK_OF_IDS
        if reads_ids and padding_value(self._input) == decoding.PADDING_TOKEN:
            num_ids = logits.shape[-1]
            logits += tf.one_hot(decoding.PADDING_TOKEN, num_ids, -np.inf, 0.0, dtype=logits.dtype)
        return dict(zip(self.state, result.state, strict=True)), [logits]

    def to_input(self, tokens: tf.Tensor) -> tf.Tensor:
        """Return tokens, `(batch,)`, as one time step of the model's input."""
        # The loop runs on after an invalid token, so the model must be able to read it.
        x = tf.maximum(tokens, 0)[:, None]
        if len(self._input.shape) == _RANK_OF_ONE_HOT:
            x = tf.one_hot(x, self._input.shape[-1])
        return tf.cast(x, self._input.dtype)


class Sampler:
    """Generates tokens from a causal model. It holds traced programs, and no state."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._traces = _compat.Cache()

    def encode_prompt(self, prompt: ArrayLike) -> ArrayLike:
        """Return ids as one-hot vectors if the model reads those, and else the prompt itself."""
        shape = self._model.graph.inputs[0].shape
        if len(shape) != _RANK_OF_ONE_HOT:
            return prompt
        ids = np.asarray(prompt)
        if ids.ndim != _RANK_OF_IDS or ids.dtype.kind not in "iu":
            return prompt
        one_hot = ids[..., None] == np.arange(shape[-1])
        if not one_hot.any(axis=-1).all():
            raise ValueError(f"Expected ids in [0, {shape[-1]}). Received: {prompt=}")
        return one_hot

    def generate(
        self,
        batch: Batch,
        state: NamedState,
        length: int,
        temperature: float | None,
        seed: int | None,
    ) -> tuple[NamedState, np.ndarray]:
        """Return the state before the last token, and the tokens, `(batch, length)`.

        The batch holds the checked prompt. An empty state is the initial one.
        """
        model = self._model
        prompt = batch.inputs[0]
        _check_language_model(model, prompt)
        is_sampled = temperature is not None
        if is_sampled and not (isinstance(temperature, Real) and temperature > 0):
            raise ValueError(f"Expected a positive temperature. Received: {temperature=}")
        state_tensors = list(state.values()) or model.initial_state(len(prompt))
        hops_seen = model.hops_seen(state_tensors)
        latency = model.clock.latency
        if hops_seen is not None and np.min(hops_seen) + prompt.shape[1] <= latency:
            raise ValueError(
                f"Expected a prompt longer than the model's latency, {latency}. Received "
                f"{prompt.shape[1]} steps."
            )

        arguments = [prompt, length, float(temperature or 0), make_random_key(seed)]
        run = self._traces.get(is_sampled, partial(self._trace, is_sampled))
        tokens, *state_tensors = run(*map(tf.constant, arguments), *state_tensors)
        tokens = tokens.numpy()
        if (tokens == _INVALID_TOKEN).any():
            raise ValueError("Expected finite scores for the tokens. The model has given NaN.")
        return dict(zip(model.state_specs, state_tensors, strict=True)), tokens

    def _trace(self, is_sampled: bool) -> _compat.FlatFunction:
        step = NextTokenStep(self._model)

        def generate(
            prompt: tf.Tensor,
            length: tf.Tensor,
            temperature: tf.Tensor,
            key: tf.Tensor,
            state_tensors: Tensors,
        ) -> tuple[tf.Tensor, Tensors]:
            select: decoding.TokenSelector = decoding.select_greedily
            if is_sampled:
                select = decoding.gumbel_sampler(temperature, key)
            strategy = decoding.TokenChoice(partial(_select_unless_nan, select))
            state = dict(zip(step.state, state_tensors, strict=True))
            loop = decoding.DecodingLoop(step, strategy, step.to_input)
            decoded = loop.from_prompt(prompt, state, length)
            return decoded.outputs, [decoded.state[name] for name in step.state]

        (prompt,) = step.inputs.values()
        specs = [
            prompt.spec,
            tf.TensorSpec((), tf.int32),
            tf.TensorSpec((), tf.float32),
            tf.TensorSpec((2,), tf.int64),
            list(step.state.values()),
        ]
        with use_policy(self._model.unroll_policy):
            return _compat.trace_flat(generate, specs)


def _check_language_model(model: CausalModel, prompt: np.ndarray) -> None:
    if not _is_language_model(model, prompt):
        raise ValueError(
            "Expected a language model, which reads one sequence of ids or one-hot vectors, "
            "and gives logits or probabilities for those ids. Received inputs "
            f"{[x.shape for x in model.graph.inputs]}, outputs "
            f"{[y.shape for y in model.graph.outputs]} and a prompt of dtype {prompt.dtype}."
        )


def _is_language_model(model: CausalModel, prompt: np.ndarray) -> bool:
    """Return whether the model scores tokens that it can read, once at each and none too late."""
    if len(model.graph.inputs) != 1 or len(model.graph.outputs) != 1:
        return False
    (tokens,) = model.graph.inputs
    (scores,) = model.graph.outputs
    if model.clock.hop != 1 or model.clock.tail or scores.timing.hop != 1:
        return False
    rank_of_scores = 3 if scores.is_sequence else 2
    if len(scores.shape) != rank_of_scores:
        return False
    num_scored = scores.shape[-1] or 0
    if len(tokens.shape) == _RANK_OF_IDS:
        reads_tokens = bool(vocabulary_size(tokens)) or "int" in tokens.dtype
        num_readable = vocabulary_size(tokens) or num_scored
    elif len(tokens.shape) == _RANK_OF_ONE_HOT:
        reads_tokens = bool(np.isin(prompt, (0, 1)).all() and prompt.sum(axis=2).max() == 1)
        num_readable = tokens.shape[-1] or 0
    else:
        return False
    return reads_tokens and 1 < num_scored <= num_readable


def _select_unless_nan(
    select: decoding.TokenSelector, logits: tf.Tensor, position: tf.Tensor
) -> tf.Tensor:
    has_nan = tf.reduce_any(tf.math.is_nan(logits), axis=1)
    return tf.where(has_nan, _INVALID_TOKEN, select(logits, position))


def _to_logits(scores: tf.Tensor) -> tf.Tensor:
    """Return the logarithm of scores that form a distribution, and other scores as they are."""
    is_nonnegative = tf.reduce_min(scores, 1, keepdims=True) >= 0
    sums_to_one = abs(tf.reduce_sum(scores, 1, keepdims=True) - 1) < _PROBABILITY_SUM_TOLERANCE
    return tf.where(is_nonnegative & sums_to_one, tf.math.log(scores), scores)
