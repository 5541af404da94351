"""The one decoding loop, which feeds a step function its own output inside the graph.

A `Strategy` turns the output of each time step into the next input. `FeedBack` passes a continuous
output on as it is, `TokenChoice` takes one token, and `BeamSearch` keeps several hypotheses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.selectors import TokenSelector
from keras_rnnbook.graph.step import Chunk, NamedState, StepFunction
from keras_rnnbook.ops import ensure_shapes_like, masks, merge_leading_axes, swap_batch_time
from keras_rnnbook.ops.scan import scan

PADDING_TOKEN = 0

Progress = TypeVar("Progress")


class Choice(NamedTuple, Generic[Progress]):
    """What a strategy has chosen at one position.

    Attributes:
        output: `(hypotheses, ...)`, the token or the vector that extends each hypothesis.
        progress: What the strategy carries to the next position.
        parents: `(hypotheses,)`, the earlier hypothesis that each one extends. It is None if
            there is one hypothesis for each batch element.
    """

    output: tf.Tensor
    progress: Progress
    parents: tf.Tensor | None = None


class Strategy(ABC, Generic[Progress]):
    """The rule by which the decoding loop chooses each output.

    Attributes:
        width: The number of hypotheses for each batch element. They lie next to each other on
            the batch axis, the best first.
    """

    width: int = 1

    @abstractmethod
    def start(self, batch_size: tf.Tensor) -> Progress:
        """Return the progress before the first choice, as a structure of tensors."""

    @abstractmethod
    def choose(
        self, prediction: tf.Tensor, position: tf.Tensor, progress: Progress
    ) -> Choice[Progress]:
        """Return the choice that follows from the step function's output, `(hypotheses, ...)`."""

    def find_unfinished(self, progress: Progress) -> Mask:
        """Flag the hypotheses that go on, or return None if only the length ends the loop."""
        return None

    def repeat_for_hypotheses(self, tensors: Any) -> Any:
        """Return a structure of tensors `(batch, ...)` as tensors `(hypotheses, ...)`."""
        if self.width == 1:
            return tensors
        return tf.nest.map_structure(lambda x: tf.repeat(x, self.width, axis=0), tensors)


class FeedBack(Strategy[tuple[()]]):
    """Takes a continuous prediction itself as the next input."""

    def start(self, batch_size: tf.Tensor) -> tuple[()]:
        return ()

    def choose(
        self, prediction: tf.Tensor, position: tf.Tensor, progress: tuple[()]
    ) -> Choice[tuple[()]]:
        return Choice(prediction, progress)


class TokenChoice(Strategy[tf.Tensor]):
    """Takes one token from the logits. Its progress flags the batch elements that have ended.

    Args:
        select: How the token is taken.
        end_token: The token after which a batch element gives only padding, if there is one.
    """

    def __init__(self, select: TokenSelector, end_token: tf.Tensor | int | None = None) -> None:
        self._select = select
        self._end_token = end_token

    def start(self, batch_size: tf.Tensor) -> tf.Tensor:
        return tf.zeros([batch_size], tf.bool)

    def choose(
        self, prediction: tf.Tensor, position: tf.Tensor, progress: tf.Tensor
    ) -> Choice[tf.Tensor]:
        tokens = self._select(prediction, position)
        if self._end_token is None:
            return Choice(tokens, progress)
        tokens = tf.where(progress, PADDING_TOKEN, tokens)
        return Choice(tokens, progress | tf.equal(tokens, self._end_token))

    def find_unfinished(self, progress: tf.Tensor) -> Mask:
        return None if self._end_token is None else ~progress


class Beam(NamedTuple):
    """The hypotheses of a beam search. Each tensor is `(batch, width)`."""

    log_probabilities: tf.Tensor
    lengths: tf.Tensor
    finished: tf.Tensor


class BeamSearch(Strategy[Beam]):
    """Keeps the best hypotheses by log-probability over `length ** length_penalty`.

    The step function must give normalised log-probabilities.
    """

    def __init__(self, width: int, length_penalty: tf.Tensor, end_token: int) -> None:
        self.width = width
        self._length_penalty = length_penalty
        self._end_token = end_token

    def start(self, batch_size: tf.Tensor) -> Beam:
        # The hypotheses start out alike, so only the first may be extended.
        log_probabilities = self._certainty(tf.zeros([batch_size], tf.int32), self.width)
        lengths = tf.zeros_like(log_probabilities)
        return Beam(log_probabilities, lengths, tf.zeros_like(lengths, tf.bool))

    def choose(self, prediction: tf.Tensor, position: tf.Tensor, progress: Beam) -> Choice[Beam]:
        batch_size = tf.shape(progress.finished)[0]
        num_ids = prediction.shape[-1]
        dtype = self._length_penalty.dtype
        by_token = tf.reshape(tf.cast(prediction, dtype), [batch_size, self.width, num_ids])
        # A finished hypothesis has one continuation, padding, which costs nothing.
        only_padding = self._certainty(PADDING_TOKEN, num_ids)
        by_token = tf.where(progress.finished[..., None], only_padding, by_token)

        lengths = progress.lengths + tf.cast(~progress.finished, dtype)
        totals = progress.log_probabilities[..., None] + by_token
        scores = self.score(totals, lengths[..., None])
        candidates_shape = [batch_size, self.width * num_ids]
        best = tf.math.top_k(tf.reshape(scores, candidates_shape), self.width).indices
        parents = best // num_ids
        tokens = best % num_ids

        beam = Beam(
            log_probabilities=tf.gather(tf.reshape(totals, candidates_shape), best, batch_dims=1),
            lengths=tf.gather(lengths, parents, batch_dims=1),
            finished=tf.equal(tokens, self._end_token) | tf.equal(tokens, PADDING_TOKEN),
        )
        offsets = tf.range(batch_size)[:, None] * self.width
        return Choice(merge_leading_axes(tokens), beam, merge_leading_axes(parents + offsets))

    def find_unfinished(self, progress: Beam) -> tf.Tensor:
        return ~merge_leading_axes(progress.finished)

    def score(self, log_probabilities: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Return the numbers by which hypotheses are ranked."""
        return log_probabilities / lengths**self._length_penalty

    def _certainty(self, index: tf.Tensor | int, size: int) -> tf.Tensor:
        """Return log-probabilities over `size` outcomes, of which only `index` can happen."""
        dtype = self._length_penalty.dtype
        return tf.one_hot(index, size, tf.zeros((), dtype), tf.constant(float("-inf"), dtype))


class Decoded(NamedTuple):
    """The result of the decoding loop.

    Attributes:
        outputs: `(hypotheses, time, ...)`, with at most `max_length` time steps.
        state: The step function's state, which has yet to read each hypothesis's last output.
        progress: The strategy's progress at the end.
    """

    outputs: tf.Tensor
    state: NamedState
    progress: Any


class DecodingLoop:
    """Runs a step function on its own outputs.

    Args:
        step: A step function whose first output is the prediction, without a time axis.
        strategy: How each output is chosen.
        to_inputs: Takes the previous output of each hypothesis and the position that is to be
            chosen, and returns the step function's inputs.
    """

    def __init__(
        self,
        step: StepFunction,
        strategy: Strategy,
        to_inputs: Callable[[tf.Tensor, tf.Tensor], Tensors],
    ) -> None:
        self._step = step
        self._strategy = strategy
        self._to_inputs = to_inputs

    def from_start(self, start: tf.Tensor, state: NamedState, max_length: tf.Tensor) -> Decoded:
        """Decode from `start`, `(batch, ...)`, which stands for the output before the first."""
        progress = self._strategy.start(tf.shape(start)[0])
        start, state = self._strategy.repeat_for_hypotheses((start, state))
        choice = Choice(start, progress)
        return self._run(0, choice, state, self._empty_history(start), max_length)

    def from_prompt(self, prompt: Tensors, state: NamedState, max_length: tf.Tensor) -> Decoded:
        """Decode at least one output after `prompt`, which holds the step function's inputs."""
        progress = self._strategy.start(tf.shape(prompt[0])[0])
        prompt, state = self._strategy.repeat_for_hypotheses((prompt, state))
        # The prompt has another shape than the later inputs, so it is read before the loop.
        position = tf.constant(0)
        choice, state = self._advance(prompt, state, position, progress)
        history = _record(self._empty_history(choice.output), position, choice)
        return self._run(1, choice, state, history, max_length)

    def _run(
        self,
        first_position: int,
        previous: Choice,
        state: NamedState,
        history: list[tf.TensorArray],
        max_length: tf.Tensor,
    ) -> Decoded:
        def goes_on(position: tf.Tensor, carry: tuple, history: list[tf.TensorArray]) -> tf.Tensor:
            _, _, progress = carry
            unfinished = self._strategy.find_unfinished(progress)
            if unfinished is None:
                return position < max_length
            return (position < max_length) & tf.reduce_any(unfinished)

        def iterate(position: tf.Tensor, carry: tuple, history: list[tf.TensorArray]) -> tuple:
            output, state, progress = carry
            inputs = self._to_inputs(output, position)
            choice, state = self._advance(inputs, state, position, progress)
            next_carry = ensure_shapes_like((choice.output, state, choice.progress), carry)
            return position + 1, next_carry, _record(history, position, choice)

        carry = (previous.output, state, previous.progress)
        _, carry, history = tf.while_loop(goes_on, iterate, (first_position, carry, history))
        _, state, progress = carry
        outputs = history[0].stack()
        if self._strategy.width > 1:
            outputs = _backtrack(outputs, parents=history[1].stack())
        return Decoded(swap_batch_time(outputs), state, progress)

    def _advance(
        self, inputs: Tensors, state: NamedState, position: tf.Tensor, progress: Any
    ) -> tuple[Choice, NamedState]:
        """Return the choice at one position, and the state of each hypothesis that it keeps."""
        next_state, (prediction, *_) = self._step(self._step.variables, state, Chunk(inputs))
        # A hypothesis that has ended must not read on while it waits for the others.
        unfinished = self._strategy.find_unfinished(progress)
        state = {name: masks.select(unfinished, x, state[name]) for name, x in next_state.items()}
        choice = self._strategy.choose(prediction, position, progress)
        if choice.parents is not None:
            state = {name: tf.gather(x, choice.parents) for name, x in state.items()}
        return choice, state

    def _empty_history(self, output: tf.Tensor) -> list[tf.TensorArray]:
        """Return an array for the outputs, and one for their parents if there are any."""
        specs = [(output.dtype, output.shape)]
        if self._strategy.width > 1:
            specs.append((tf.int32, output.shape[:1]))
        return [
            tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=shape)
            for dtype, shape in specs
        ]


def _record(
    history: list[tf.TensorArray], position: tf.Tensor, choice: Choice
) -> list[tf.TensorArray]:
    entries = [choice.output, choice.parents]
    return [array.write(position, x) for array, x in zip(history, entries, strict=False)]


def _backtrack(outputs: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
    """Return the outputs that led to each final hypothesis. All three are `(time, hypotheses)`."""

    def step_back(hypotheses: tf.Tensor, entries: Tensors) -> tuple[tf.Tensor, Tensors]:
        outputs_here, parents_here = entries
        return tf.gather(parents_here, hypotheses), [tf.gather(outputs_here, hypotheses)]

    final = tf.range(tf.shape(parents)[1])
    _, (paths,) = scan(step_back, final, [outputs, parents], [outputs.dtype], reverse=True)
    return tf.ensure_shape(paths, outputs.shape)
