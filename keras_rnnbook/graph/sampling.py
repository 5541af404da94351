"""Text generation for `Stream`: a causal model read as a language model, and decoded."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.engines import use_policy
from keras_rnnbook.graph import decoding, selectors
from keras_rnnbook.graph.calls import padding_value
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.prompts import Prompt, reads_one_hot
from keras_rnnbook.graph.step import Chunk, ModelStep, NamedState
from keras_rnnbook.ops import accumulation_dtype, masks

# The graph gives this in the place of a token whose scores hold NaN.
_INVALID_TOKEN = -1
# Probabilities in half precision sum to one only this closely.
_PROBABILITY_SUM_TOLERANCE = 1e-2


class NextTokenStep(ModelStep):
    """The step function of a language model, whose output is the next token's logits.

    The logits are `(batch, ids)`, and rule out padding.

    Args:
        model: The language model.
        token_input: The index of the input that reads the tokens.
    """

    def __init__(self, model: CausalModel, token_input: int = 0) -> None:
        super().__init__(model)
        self.outputs = {"logits": None}
        self._token_input = token_input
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
        if _has_padding_token(self.model, self._token_input):
            num_ids = logits.shape[-1]
            logits += tf.one_hot(decoding.PADDING_TOKEN, num_ids, -np.inf, 0.0, dtype=logits.dtype)
        return dict(zip(self.state, result.state, strict=True)), [logits]

    def prompt_inputs(self, given: Tensors) -> Tensors:
        """Return the inputs of a `Prompt` with each sequence cut to the length of its tokens."""
        steps = tf.shape(given[self._token_input])[1]
        pairs = zip(self.model.graph.inputs, given, strict=True)
        return [x[:, :steps] if signal.is_sequence else x for signal, x in pairs]

    def next_inputs(self, given: Tensors, tokens: tf.Tensor, position: tf.Tensor) -> Tensors:
        """Return the time step that reads `tokens`, `(batch,)`, the ones before `position`."""
        step = tf.shape(given[self._token_input])[1] + position - 1
        inputs = []
        for index, (signal, x) in enumerate(zip(self.model.graph.inputs, given, strict=True)):
            if index == self._token_input:
                # The loop runs on after an invalid token, so the model must be able to read it.
                x = tf.maximum(tokens, 0)[:, None]
                x = tf.one_hot(x, signal.shape[-1]) if reads_one_hot(signal) else x
                x = tf.cast(x, signal.dtype)
            elif signal.is_sequence:
                x = x[:, step][:, None]
            inputs.append(x)
        return inputs


class Sampler:
    """Generates tokens from a causal model. It holds traced programs, and no state."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._traces = _compat.Cache()

    def generate(
        self,
        prompt: Prompt,
        state: NamedState,
        length: int,
        sampling: selectors.Sampling | None,
        end_token: int | None,
    ) -> tuple[NamedState, np.ndarray]:
        """Return the state before each last token, and the tokens, `(batch, at most length)`.

        An empty state is the initial one.
        """
        model = self._model
        batch_size, steps = prompt.inputs[prompt.token_input].shape[:2]
        state_tensors = list(state.values()) or model.initial_state(batch_size)
        hops_seen = model.hops_seen(state_tensors)
        latency = model.clock.latency
        if hops_seen is not None and np.min(hops_seen) + steps <= latency:
            raise ValueError(
                f"Expected a prompt longer than the model's latency, {latency}. Received "
                f"{steps} steps."
            )
        if end_token is not None:
            end_token = self._check_end_token(end_token, prompt.token_input)

        variant = prompt.token_input, sampling is not None, end_token is not None
        run = self._traces.get(variant, partial(self._trace, *variant))
        arguments = [*prompt.inputs, length, end_token or 0, *(sampling or ())]
        tokens, *state_tensors = run(*map(tf.constant, arguments), *state_tensors)
        tokens = tokens.numpy()
        if (tokens == _INVALID_TOKEN).any():
            raise ValueError("Expected finite scores for the tokens. The model has given NaN.")
        return dict(zip(model.state_specs, state_tensors, strict=True)), tokens

    def _check_end_token(self, end_token: int, token_input: int) -> int:
        first = int(_has_padding_token(self._model, token_input))
        stop = self._model.graph.outputs[0].shape[-1] or 0
        if not first <= _checks.integer("end_token", end_token, minimum=0) < stop:
            raise ValueError(
                f"Expected an `end_token` that the model can give, in [{first}, {stop}). "
                f"Received: {end_token=}"
            )
        return int(end_token)

    def _trace(self, token_input: int, is_sampled: bool, can_end: bool) -> _compat.FlatFunction:
        step = NextTokenStep(self._model, token_input)

        def generate(
            given: Tensors,
            length: tf.Tensor,
            end_token: tf.Tensor,
            sampling: selectors.Sampling | None,
            state_tensors: Tensors,
        ) -> tuple[tf.Tensor, Tensors]:
            select = selectors.select_greedily if sampling is None else sampling.select
            strategy = decoding.TokenChoice(
                partial(_select_unless_nan, select), end_token if can_end else None
            )
            state = dict(zip(step.state, state_tensors, strict=True))
            loop = decoding.DecodingLoop(step, strategy, partial(step.next_inputs, given))
            decoded = loop.from_prompt(step.prompt_inputs(given), state, length)
            return decoded.outputs, [decoded.state[name] for name in step.state]

        specs = [
            [x.spec for x in step.inputs.values()],
            tf.TensorSpec((), tf.int32),
            tf.TensorSpec((), tf.int32),
            selectors.Sampling.specs() if is_sampled else None,
            list(step.state.values()),
        ]
        with use_policy(self._model.unroll_policy):
            return _compat.trace_flat(generate, specs)


def _has_padding_token(model: CausalModel, token_input: int) -> bool:
    signal = model.graph.inputs[token_input]
    return not reads_one_hot(signal) and padding_value(signal) == decoding.PADDING_TOKEN


def _select_unless_nan(
    select: selectors.TokenSelector, logits: tf.Tensor, position: tf.Tensor
) -> tf.Tensor:
    has_nan = tf.reduce_any(tf.math.is_nan(logits), axis=1)
    return tf.where(has_nan, _INVALID_TOKEN, select(logits, position))


def _to_logits(scores: tf.Tensor) -> tf.Tensor:
    """Return the logarithm of scores that form a distribution, and other scores as they are."""
    is_nonnegative = tf.reduce_min(scores, 1, keepdims=True) >= 0
    sums_to_one = abs(tf.reduce_sum(scores, 1, keepdims=True) - 1) < _PROBABILITY_SUM_TOLERANCE
    return tf.where(is_nonnegative & sums_to_one, tf.math.log(scores), scores)
