"""The step function: the one form in which anything runs on a stream or is exported.

    (weights, state, chunk) -> (next state, outputs)

`Stream`, generation, the verifier and the exporters take a `StepFunction` and nothing else. A
causal model is one (`ModelStep`), and so is a learner, whose state includes its weights. A function
of whole sequences is the case without state.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Mask, Tensors
from keras_rnnbook.engines import UnrollPolicy, use_policy
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.timing import Timing

if TYPE_CHECKING:  # A causal model is itself verified as a step function when it is made.
    from keras_rnnbook.graph.causal import CausalModel, ChunkResult

NamedState: TypeAlias = dict[str, tf.Tensor]

# The state tensors by which a step function is told that its stream ends. See `end_state`.
ENDING = "ending"
STEPS_LEFT = "steps_left"


class Chunk(NamedTuple):
    """Some consecutive time steps of a stream, in whole hops.

    Attributes:
        inputs: One tensor for each input of the step function, in their order. A sequence is
            `(batch, time, ...)`, and an input without a time axis is `(batch, ...)`.
        mask: `(batch, time)` at the rate of the fastest input, False at the time steps to skip.
            None skips nothing.
    """

    inputs: Sequence[tf.Tensor]
    mask: Mask = None


class Input(NamedTuple):
    """One input of a step function.

    Attributes:
        spec: Its dtype and shape. A batch size or a length that is free is None.
        timing: When its time steps fall, or None if it has no time axis.
    """

    spec: tf.TensorSpec
    timing: Timing | None = None


class StepFunction(ABC):
    """A pure function from weights, a named state and a chunk to the next state and the outputs.

    How a stream is cut into chunks does not change the outputs.

    Attributes:
        inputs: The inputs by name, in the order of `Chunk.inputs`.
        outputs: The name of each output in order, with its timing, or None if it has no time axis.
        state: The name, the shape and the dtype of each state tensor.
        variables: The variables whose values the argument `weights` stands for.
        hop: The number of input time steps of which a chunk's length is a multiple.
        latency: The number of input time steps that come before the first output.
        tail: The number of input time steps for which it must run on past the end of a stream. It
            is None if the step function cannot be told of an end. See `end_state`.
        remainder: The fewest input time steps after a whole hop at which a stream may end.
        trims_warm_up: Whether the outputs leave out the time steps of warm-up, and any past the
            end. Otherwise they hold zeros there, so that the length of a chunk fixes theirs.
        summarizes_each_chunk: Whether an output without a time axis is that of its chunk alone, as
            a learner's is. Otherwise it is the value for the whole stream so far.
        propagates_nan: Whether an unmasked NaN in the inputs must reach the outputs, also in an
            exported file. A learner skips such a time step instead.
        running_totals: The names of the state tensors that add up over the whole stream, and are
            float64 for that reason.
    """

    inputs: dict[str, Input]
    outputs: dict[str, Timing | None]
    state: dict[str, tf.TensorSpec]
    variables: Sequence[keras.Variable] = ()
    hop: int = 1
    latency: int = 0
    tail: int | None = None
    remainder: int = 0
    trims_warm_up: bool = False
    summarizes_each_chunk: bool = False
    propagates_nan: bool = True
    running_totals: Sequence[str] = ()

    @abstractmethod
    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        """Return the state after the chunk, and the chunk's outputs.

        Args:
            weights: A value for each of `variables`, or that list itself to read them in place.
            state: A tensor for each name in `state`.
            chunk: The next time steps.
        """

    def initial_state(self, batch_size: int | tf.Tensor) -> NamedState:
        """Return the state with which a stream starts. It is all zeros unless overridden."""
        state = {}
        for name, spec in self.state.items():
            shape = [batch_size if size is None else size for size in spec.shape]
            state[name] = tf.zeros(shape, spec.dtype)
        return state

    def reading(self, weights: Sequence[tf.Tensor]) -> AbstractContextManager[object]:
        """Return a scope in which `variables` read as `weights`."""
        if weights is self.variables:
            return nullcontext()
        return _compat.StatelessScope(list(zip(self.variables, weights, strict=True)))


class StepWrapper(StepFunction):
    """The base of a step function that calls another, `wrapped`, and starts out described as it."""

    def __init__(self, wrapped: StepFunction) -> None:
        self.wrapped = wrapped
        self.inputs = dict(wrapped.inputs)
        self.outputs = dict(wrapped.outputs)
        self.state = dict(wrapped.state)
        self.variables = wrapped.variables
        self.hop = wrapped.hop
        self.latency = wrapped.latency
        self.tail = wrapped.tail
        self.remainder = wrapped.remainder
        self.trims_warm_up = wrapped.trims_warm_up
        self.summarizes_each_chunk = wrapped.summarizes_each_chunk
        self.propagates_nan = wrapped.propagates_nan
        self.running_totals = wrapped.running_totals


class ModelStep(StepFunction):
    """The step function of a causal model.

    Args:
        model: The model as read from its graph.
        batch_size: The fixed batch size, or None to leave it free.
        length: The fixed length of a chunk in input time steps, or None to leave it free.
        trims_warm_up: See `StepFunction`.
        can_end: Whether it can be told of a stream's end. By default it can if the model needs it.
    """

    def __init__(
        self,
        model: "CausalModel",
        batch_size: int | None = None,
        length: int | None = None,
        trims_warm_up: bool = True,
        can_end: bool | None = None,
    ) -> None:
        self.model = model.require_one_phase()
        graph = model.graph
        self.inputs = {
            name: Input(signal.spec(batch_size, length), timing_of(signal))
            for name, signal in zip(graph.input_names, graph.inputs, strict=True)
        }
        self.outputs = dict(zip(graph.output_names, map(timing_of, graph.outputs), strict=True))
        self.state = {
            name: tf.TensorSpec((batch_size, spec.shape[1]), spec.dtype)
            for name, spec in model.state_specs.items()
        }
        if model.needs_end if can_end is None else can_end:
            self.tail = model.clock.tail
            self.remainder = model.lengths.steps_to_add(0)
            self.state |= dict.fromkeys([ENDING, STEPS_LEFT], tf.TensorSpec((batch_size, 1)))
        self.variables = _weights_of(model)
        self.hop = model.clock.hop
        self.latency = model.latency
        self.trims_warm_up = trims_warm_up
        names_by_rule = model.split_by_rule(list(model.state_specs))
        self.running_totals = [
            x for rule, names in names_by_rule if rule.float64_state for x in names
        ]

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        batch, next_end = self.read_chunk(state, chunk)
        inputs = batch if chunk.mask is None else self._hide_masked_inputs(batch)
        names = self.model.state_specs
        with self.reading(weights):
            computed = self.model(inputs, [state[name] for name in names])
            outputs = self._outputs(computed, batch)
        return dict(zip(names, computed.state, strict=True)) | next_end, outputs

    def read_chunk(self, state: NamedState, chunk: Chunk) -> tuple[Batch, NamedState]:
        """Return the chunk as a batch, and what the state says of the stream's end after it."""
        batch = self.model.make_batch(chunk.inputs, chunk.mask)
        if self.tail is None:
            return batch, {}
        is_read = self.model.all_hops(batch) if chunk.mask is None else batch.mask
        hop_steps = tf.cast(is_read, tf.float32) * self.hop
        steps_through = tf.cumsum(hop_steps, axis=1)
        is_ending = state[ENDING] > 0
        steps_left = state[STEPS_LEFT] - (steps_through - hop_steps)
        batch = batch._replace(steps_left=[tf.where(is_ending, steps_left, float(self.hop))])
        steps_read = tf.where(is_ending, tf.reduce_sum(hop_steps, axis=1, keepdims=True), 0.0)
        return batch, {ENDING: state[ENDING], STEPS_LEFT: state[STEPS_LEFT] - steps_read}

    def _hide_masked_inputs(self, batch: Batch) -> Batch:
        """A masked time step may hold NaN, which must not reach the layers."""
        return batch.zero_masked_inputs()

    def _outputs(self, computed: "ChunkResult", batch: Batch) -> Tensors:
        return self.model.hide_outside(
            computed.outputs, batch, computed.hops_seen, self.trims_warm_up
        )

    def to_chunk(self, batch: Batch) -> Chunk:
        """Return the chunk that a batch holds, which undoes `CausalModel.batch`."""
        clock = self.model.clock
        inputs = batch.unfolded_inputs(self.model.graph.inputs, clock)
        return Chunk(inputs, clock.unfold(batch.step_mask, Timing()))


class StepRunner:
    """Runs a step function on arrays in this process, with the variables' current values.

    It traces the function on first use, and holds no state. The arrays must already have been
    checked, and the chunk must have a mask.
    """

    def __init__(self, step: StepFunction, unroll_policy: UnrollPolicy) -> None:
        self.step = step
        self._unroll_policy = unroll_policy
        self._traces = _compat.Cache()

    def __call__(self, state: Mapping[str, tf.Tensor], chunk: Chunk) -> tuple[NamedState, Arrays]:
        """Return the next state and the outputs. An empty state stands for the initial one."""
        step = self.step
        batch_size, length = chunk.mask.shape  # type: ignore[union-attr]
        state = state or step.initial_state(batch_size)
        # A single hop needs no loop, so it has a faster trace of its own.
        fixed_length = length if length == step.hop else None
        run = self._traces.get(fixed_length, lambda: self._trace(fixed_length))
        results = run(*[state[name] for name in step.state], *chunk.inputs, chunk.mask)
        next_state = dict(zip(step.state, results, strict=False))
        return next_state, [y.numpy() for y in results[len(step.state) :]]

    def _trace(self, length: int | None) -> _compat.FlatFunction:
        step = self.step

        def body(tensors: Tensors, chunk: Chunk) -> tuple[Tensors, Tensors]:
            state = dict(zip(step.state, tensors, strict=True))
            next_state, outputs = step(step.variables, state, chunk)
            return [next_state[name] for name in step.state], outputs

        inputs = [_with_length(x, length) for x in step.inputs.values()]
        specs = list(step.state.values()), Chunk(inputs, tf.TensorSpec((None, length), tf.bool))
        with use_policy(self._unroll_policy):
            return _compat.trace_flat(body, specs, serial=length is not None)


def end_state(steps_left: np.ndarray) -> dict[str, np.ndarray]:
    """Return the state tensors that end a stream after so many more input steps, `(batch,)`.

    The chunks must then go on for `tail` steps past that end, with any finite inputs.
    """
    steps_left = np.asarray(steps_left, "float32")[:, None]
    return {ENDING: np.ones_like(steps_left), STEPS_LEFT: steps_left}


def timing_of(signal: Signal) -> Timing | None:
    """Return a signal's timing, or None if it has no time axis."""
    return signal.timing if signal.is_sequence else None


def _with_length(step_input: Input, length: int | None) -> tf.TensorSpec:
    spec, timing = step_input
    if timing is None or length is None:
        return spec
    return tf.TensorSpec((spec.shape[0], timing.chunk_steps(length), *spec.shape[2:]), spec.dtype)


def _weights_of(model: "CausalModel") -> list[keras.Variable]:
    """Return each weight that the model's calls read, once."""
    weights = [w for rule in model.rules for w in getattr(rule.operation, "weights", [])]
    return list({id(weight): weight for weight in weights}.values())
