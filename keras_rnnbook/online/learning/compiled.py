"""Runs a learner's step on arrays, under XLA, with the model's variables as its weights.

XLA compiles for one shape, so a chunk is cut into blocks and each is padded to one length. All
chunks then run through the same program, so that the weights do not depend on how they were cut.
Only the predictions for an unfinished window may differ in their rounding.
"""

from functools import cached_property, partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T, Tensors
from keras_rnnbook.engines import use_policy
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import ModelStep, NamedState, StepRunner
from keras_rnnbook.online.atomic import Variables
from keras_rnnbook.online.learning.feed import Feed, PreparedInputs
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.state import LearnerState, fresh_state
from keras_rnnbook.online.learning.step import LearnerStep, StepResult
from keras_rnnbook.online.learning.time_steps import Steps
from keras_rnnbook.online.named_state import from_names, to_names
from keras_rnnbook.ops import flatten, map_tensors, partition, unflatten
from keras_rnnbook.training import UpdateStep, build_objective

# A block has as many whole windows as fit in this many hops, and at least one.
_BLOCK_HOPS = 64


class BlockResult(NamedTuple):
    state: NamedState
    result: StepResult  # as arrays, without the padding
    counts: np.ndarray  # in the order of `StepCounts`


class CompiledLearner:
    """One reading of a model, with the programs that were traced from it. It holds no state.

    Args:
        model: The compiled model.
        options: The learner's settings.
        with_noise: Whether to learn with dropout and other noise, which an exported file lacks.

    Attributes:
        is_stale: Whether an attribute of the model has been set since it was read.
        template: The reading of another model, which differed from this one only in the values of
            its variables. If there is one, its traces serve here too, which saves their making.
    """

    def __init__(
        self, model: keras.Model, options: LearnerOptions, with_noise: bool = True
    ) -> None:
        self.keras_model = model
        self.options = options
        self.model = pure = PureModel(model, "Online learning")
        if pure.noises and not with_noise:
            pure.training = False
            pure.noises = []
        self.objective = build_objective(model, pure)
        self.update = UpdateStep(model, self.objective, skip_non_finite=True)
        self.update.influence.check_memory(1)
        if options.delay % pure.clock.hop:
            raise ValueError(
                f"Expected `delay` to be a multiple of the model's hop, {pure.clock.hop}, as it "
                f"counts input steps. Received: delay={options.delay}"
            )
        self.feed = Feed(self.objective, options)
        self.window_size = pure.clock.hops(options.update_every)
        self.block_hops = max(_BLOCK_HOPS // self.window_size, 1) * self.window_size
        self.seeds = _seed_variables(model, pure)
        self.variables = Variables([*pure.trainable, *model.optimizer.variables, *self.seeds])
        self.model_step = ModelStep(pure, trims_warm_up=False, can_end=False)
        self.predict = StepRunner(self.model_step, pure.unroll_policy)
        self.is_stale = False
        self.template: CompiledLearner | None = None
        self._programs = _compat.Cache()

    def fresh_state(self, batch_size: int) -> NamedState:
        """Return the state of a new learner as arrays, without the weights and the optimiser."""
        return to_names(fresh_state(self.update, self.feed, self.options, batch_size))

    @cached_property
    def empty_state(self) -> LearnerState:
        """A state with no batch elements, which shows the structure and what has a batch axis."""
        return fresh_state(self.update, self.feed, self.options, 0)

    @cached_property
    def input_state_names(self) -> list[str]:
        """The names of the state tensors of the inputs' preprocessors."""
        return list(to_names({"inputs": self.empty_state.inputs}))

    def run_block(
        self,
        state: NamedState,
        block: Steps,
        had_summary_target: bool,
        is_last: bool,
        hop_by_hop: bool,
    ) -> BlockResult:
        """Predict at most `block_hops` hops, learn from them, and write the variables.

        Args:
            state: The state after the block before.
            block: The raw inputs and targets.
            had_summary_target: See `LearnerStep.advance`.
            is_last: Whether this block ends its chunk.
            hop_by_hop: Whether an input without a time axis changes within a window.
        """
        length = block.mask.shape[1]
        padded = block.padded_to(self.block_hops)
        program, result_sizes = self.trace_block(state, block, hop_by_hop)
        controls = np.array([length, had_summary_target, is_last], np.int32)
        counts, *tensors = program(
            *state.values(), *padded.inputs, padded.mask, *padded.targets, controls
        )
        next_state = dict(zip(state, tensors, strict=False))
        arrays = [_without_padding(y, length, self.block_hops) for y in tensors[len(state) :]]
        return BlockResult(next_state, StepResult(*partition(arrays, result_sizes)), counts.numpy())

    def trace_block(
        self, state: NamedState, block: Steps, hop_by_hop: bool
    ) -> tuple[_compat.FlatTrace, list[int]]:
        """Return the program for such a block, and the length of each list in its result."""
        key = "block", len(block.mask), hop_by_hop
        return self._programs.get(key, lambda: self._trace_block(state, block, hop_by_hop))

    def prepare_inputs(
        self, state: NamedState, steps: Steps, as_candidates: bool = False
    ) -> PreparedInputs:
        """Return a whole chunk's inputs as the model would get them, and change nothing.

        Args:
            state: Holds at least the `input_state_names`.
            steps: The raw inputs.
            as_candidates: Whether they are only tried. Then none is an outlier, as a candidate may
                well lie outside the range so far.
        """
        tensors = [state[name] for name in self.input_state_names]
        batch_size, length = steps.mask.shape
        block_hops = 1 if length == 1 else _BLOCK_HOPS
        blocks = []
        for start in range(0, length, block_hops):
            block = steps.between(start, start + block_hops)
            hops = block.mask.shape[1]
            padded = block.padded_to(block_hops)
            trace = partial(self._trace_inputs, tensors, padded, as_candidates)
            program = self._programs.get(("inputs", batch_size, block_hops, as_candidates), trace)
            results = program(*tensors, *padded.inputs, padded.mask, np.array(hops, np.int32))
            arrays = [_without_padding(y, hops, block_hops) for y in results[len(tensors) :]]
            tensors = results[: len(tensors)]
            mask, nonfinite, *rest = arrays
            inputs, events = partition(rest, [len(steps.inputs), len(self.feed.inputs)])
            blocks.append(PreparedInputs(Steps(inputs, mask, []), events, nonfinite))
        return join_blocks(blocks)

    def _trace_block(
        self, state: NamedState, block: Steps, hop_by_hop: bool
    ) -> tuple[_compat.FlatTrace, list[int]]:
        if self.template:
            program, sizes = self.template.trace_block(state, block, hop_by_hop)
            variables = map(_all_variables, (self.template.keras_model, self.keras_model))
            return program.with_variables(*variables), sizes

        padded = block.padded_to(self.block_hops)
        update = self.update
        if hop_by_hop:
            objective = self.objective._replace(model=self.model.hop_by_hop())
            update = UpdateStep(self.keras_model, objective, skip_non_finite=True)
        step = LearnerStep(update, self.feed, self.options, len(padded.mask))
        names = list(state)
        structure = self.empty_state
        result_sizes: list[int] = []

        def run(
            tensors: Tensors, block: Steps, controls: tf.Tensor
        ) -> tuple[tf.Tensor, Tensors, StepResult]:
            length, had_summary_target, is_last = tf.unstack(controls, 3)
            before = from_names(structure, dict(zip(names, tensors, strict=True)))
            weights, optimizer = update.read_variables()
            before = before._replace(
                weights=self.model.select_trainable(weights), optimizer=optimizer
            )
            frozen = [tf.convert_to_tensor(variable.value) for variable in step.variables]
            with use_policy(self.model.unroll_policy):
                after, result, counts = step.advance(
                    frozen, before, block, length, had_summary_target > 0, is_last > 0
                )
            update.write_variables(step.train_state(frozen, after))
            result_sizes[:] = map(len, result)
            named = to_names(after)
            return tf.stack(counts), [named[name] for name in names], result

        specs = _specs_of([list(state.values()), padded, np.zeros(3, np.int32)])
        return _compat.trace_flat(run, specs, self.model.use_xla), result_sizes

    def _trace_inputs(
        self, tensors: Tensors, padded: Steps, as_candidates: bool
    ) -> _compat.FlatFunction:
        feed = self.feed.without_outliers() if as_candidates else self.feed

        def run(tensors: Tensors, block: Steps, length: tf.Tensor) -> Tensors:
            before = unflatten(self.empty_state.inputs, tensors)
            after, (steps, events, nonfinite) = feed.prepare_inputs(before, block, length)
            return [*flatten(after), steps.mask, nonfinite, *steps.inputs, *events]

        specs = _specs_of([tensors, padded, np.zeros((), np.int32)])
        return _compat.trace_flat(run, specs, self.model.use_xla)


def join_blocks(blocks: list[T]) -> T:
    """Join the nested arrays of consecutive blocks along time."""
    if len(blocks) == 1:
        return blocks[0]
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays, axis=1), *blocks)


def _without_padding(x: tf.Tensor, length: int, padded_length: int) -> np.ndarray:
    """Return the first `length` hops of a result, which may have several time steps in each."""
    array = np.asarray(x)
    return array[:, : array.shape[1] // padded_length * length].copy()


def _specs_of(structure: T) -> T:
    return map_tensors(lambda x: tf.TensorSpec(x.shape, x.dtype), structure)


def _all_variables(model: keras.Model) -> list[tf.Variable]:
    return [variable.value for variable in (*model.weights, *model.optimizer.variables)]


def _seed_variables(model: keras.Model, pure: PureModel) -> list[keras.Variable]:
    """Return the states of the layers' random generators, which a `.keras` file leaves out."""
    weights = set(map(id, model.weights))
    layers = [rule.operation for rule in pure.rules if isinstance(rule.operation, keras.Layer)]
    return [v for layer in layers for v in layer.variables if id(v) not in weights]
