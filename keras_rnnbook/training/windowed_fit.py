"""One batch of `fit` or `evaluate`, worked through window by window.

Every gradient method but untruncated BPTT runs this way.
"""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data, Mask, State, Tensors, Values
from keras_rnnbook.gradients import BPTT, GradientMethod, LossSum, PureModel
from keras_rnnbook.gradients.window import drop_filler_masks
from keras_rnnbook.graph import Batch, Signal
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.ops import add_nested, device, ensure_shapes_like, join_time, masks
from keras_rnnbook.training import metrics, replicas
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.pairing import Pairing
from keras_rnnbook.training.slicing import WindowSlicer
from keras_rnnbook.training.targets import pair_stepwise_targets
from keras_rnnbook.training.update import TrainState, UpdateStep

# Without updates inside a sequence, XLA is handed this many time steps at a time, so that one
# program and one amount of memory serve every length.
_DEFAULT_WINDOW = 1024
_DEFAULT_GPU_WINDOW = 128  # A GPU runs a window to its end, however few time steps are left.

LoopState = TypeVar("LoopState")  # What passes from one window to the next.


def make_pure_model(model: keras.Model, method: GradientMethod) -> PureModel:
    """Return the model as `fit` runs it. Only truncated BPTT allows batch statistics."""
    return PureModel(model, method.name, allow_batch_statistics=isinstance(method, BPTT))


def window_size(method: GradientMethod) -> int:
    """Return the number of time steps in a window."""
    return method.period or (_DEFAULT_GPU_WINDOW if device.has_gpu() else _DEFAULT_WINDOW)


class _Problem(NamedTuple):
    """The loss and the data of one batch."""

    objective: Objective
    pairing: Pairing
    slicer: WindowSlicer


class _WindowOutputs(NamedTuple):
    """The outputs of one window, each `(batch, time, ...)`, with their masks and its losses."""

    outputs: Tensors
    masks: list[Mask]
    loss_sums: list[LossSum]


class _WindowedStep(Generic[LoopState]):
    """The loop over the windows of a batch. A subclass says what to do with each window.

    Keras traces a step more than once, so an instance keeps what is slow to trace.

    Attributes:
        symbolic_outputs: The model's outputs as Keras tensors, for their shapes.
    """

    def __init__(self, model: keras.Model, pure: PureModel) -> None:
        self._model = model
        self._pure = pure
        self._cache = _compat.Cache()
        self.symbolic_outputs = pure.graph.output_structure

    def __call__(self, x: Data, y: Data, sample_weight: Data) -> tuple[tf.Tensor, Data]:
        """Work through a batch of whole sequences.

        Returns:
            This replica's share of the loss, and the predictions. Those are None if there are no
            metrics, or if all the metrics have been updated window by window.
        """
        pure = self._pure
        pairing = pair_stepwise_targets(self._model, pure, y, sample_weight)
        objective = Objective(pure, pairing.terms)
        is_truncated = isinstance(self._model.gradient, BPTT)
        slicer = WindowSlicer(pure, x, pairing, resample_noise=is_truncated)
        problem = _Problem(objective, pairing, slicer)

        state = pure.initial_state(slicer.padded_batch_size)
        state_variables = self._stateful_variables()
        for i, variable in state_variables.items():
            state[i] += tf.ensure_shape(variable.value, state[i].shape)
        initial_weights = pure.read_weights()
        loop_state = self._start(problem, state)

        zero = tf.zeros((), pure.dtype)
        loss_sums = [LossSum(zero, zero) for _ in range(objective.part_count)]
        outputs: dict[Signal, tf.Tensor] = {}
        for phase in pure.phases:
            loop_state, loss_sums, kept = self._run_phase(problem, phase, loop_state, loss_sums)
            outputs.update(kept)

        with tf.control_dependencies(_assert_classes(objective, loss_sums)):
            self._finish(objective, loop_state)
            for i, variable in state_variables.items():
                variable.assign(self._model_state(loop_state)[i])
        y_pred = None
        if outputs:
            y_pred = pure.graph.pack_outputs([outputs[signal] for signal in pure.graph.outputs])
        return objective.report_loss(initial_weights, loss_sums, slicer.batch_size), y_pred

    def _start(self, problem: _Problem, state: State) -> LoopState:
        """Return the loop's first state, given the model's."""
        raise NotImplementedError

    def _model_state(self, loop_state: LoopState) -> State:
        """Return the model's state within the loop's."""
        raise NotImplementedError

    def _run_window(
        self,
        problem: _Problem,
        loop_state: LoopState,
        window: Batch,
        length: tf.Tensor,
        continues: tf.Tensor,
    ) -> tuple[LoopState, _WindowOutputs]:
        """Run one window, of which the first `length` hops hold data."""
        raise NotImplementedError

    def _finish(self, objective: Objective, loop_state: LoopState) -> None:
        """Store what is to outlast the batch."""

    def _run_phase(
        self, problem: _Problem, phase: int, loop_state: LoopState, loss_sums: list[LossSum]
    ) -> tuple[LoopState, list[LossSum], dict[Signal, tf.Tensor]]:
        """Run all windows of one phase. Also return the whole outputs that metrics still need."""
        pure, slicer = self._pure, problem.slicer
        signals = pure.graph.outputs
        size = pure.clock.hops(window_size(self._model.gradient))
        inputs = [signal for signal in pure.sequence_inputs if signal.phase == phase]
        hop_count = replicas.max_across(slicer.count_hops(inputs))
        window_count = (hop_count + size - 1) // size

        windowed_metrics = metrics.find_windowed_metrics(self._model, problem.pairing, pure.graph)
        kept_indices = []
        if windowed_metrics is None:
            kept_indices = [i for i, signal in enumerate(signals) if signal.phase == phase]
        has_mask: list[bool] = []  # It is filled in when the loop's body is traced.

        def run_next_window(
            index: tf.Tensor, loop: tuple[LoopState, list[LossSum], list[tf.TensorArray]]
        ) -> tuple[LoopState, list[LossSum], list[tf.TensorArray]]:
            before, loss_sums, buffers = loop
            window = slicer.window(phase, index * size, size)
            length = tf.minimum(hop_count - index * size, size)
            continues = tf.logical_or(phase != pure.phases[-1], index + 1 < window_count)
            after, result = self._run_window(problem, before, window, length, continues)
            for entry in windowed_metrics or []:
                if signals[entry.output_index].phase == phase:
                    _update_metric(entry, problem, result, window, self._model_state(before))

            outputs = [result.outputs[i] for i in kept_indices]
            output_masks = [result.masks[i] for i in kept_indices]
            has_mask[:] = [mask is not None for mask in output_masks]
            values = outputs + list(map(masks.materialize, output_masks, outputs))
            buffers = [buffer.write(index, x) for buffer, x in zip(buffers, values, strict=True)]
            loss_sums = add_nested(loss_sums, result.loss_sums)
            return ensure_shapes_like(after, before), loss_sums, buffers

        kept_count = len(kept_indices)
        dtypes = [signals[i].dtype for i in kept_indices] + ["bool"] * kept_count
        buffers = [tf.TensorArray(dtype, window_count) for dtype in dtypes]
        loop_state, loss_sums, buffers = replicas.repeat(
            window_count, run_next_window, (loop_state, loss_sums, buffers)
        )

        joined = [join_time(buffer.stack())[: slicer.batch_size] for buffer in buffers]
        joined_masks = drop_filler_masks(joined[kept_count:], has_mask)
        outputs = {}
        for i, y, mask in zip(kept_indices, joined[:kept_count], joined_masks, strict=True):
            outputs[signals[i]] = self._unfold_output(signals[i], y, mask, slicer)
        return loop_state, loss_sums, outputs

    def _unfold_output(
        self, signal: Signal, y: tf.Tensor, mask: Mask, slicer: WindowSlicer
    ) -> tf.Tensor:
        """Return the output of all windows, `(batch, hops, ...)`, as the model's `call` would."""
        if not signal.is_sequence:
            return masks.first_valid_step(y, slicer.batch.last_steps[signal.phase])
        clock = self._pure.clock
        length = slicer.count_steps(signal.aligned_with)
        y = _compat.set_mask(y, mask)
        y = _compat.map_with_mask(y, partial(clock.unfold, timing=signal.timing))
        return _compat.map_with_mask(y, partial(clock.trim, timing=signal.timing, length=length))

    def _stateful_variables(self) -> dict[int, keras.Variable]:
        """Return the variables of stateful layers, by the indices of their state tensors."""
        variables: dict[int, keras.Variable] = {}
        for rule, indices in self._pure.split_by_rule(range(len(self._pure.state_specs))):
            if isinstance(rule.operation, Recurrent):
                variables.update(zip(indices, rule.operation.states or [], strict=False))
        return variables


class WindowedFit(_WindowedStep[TrainState]):
    """Trains on one batch, by running the update step on each window."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, make_pure_model(model, model.gradient))

    def _update_step(self, objective: Objective) -> UpdateStep:
        make = partial(UpdateStep, self._model, objective, skip_non_finite=False)
        return self._cache.get("update step", make)

    def _start(self, problem: _Problem, state: State) -> TrainState:
        step = self._update_step(problem.objective)
        weights, optimizer_state = step.read_variables()
        carry = step.initial_carry(problem.slicer.padded_batch_size)._replace(state=state)
        if self._model.gradient.period:
            return TrainState(weights, optimizer_state, carry)
        return TrainState(weights, optimizer_state, carry, pending=step.zero_sums())

    def _model_state(self, loop_state: TrainState) -> State:
        return loop_state.carry.state

    def _run_window(
        self,
        problem: _Problem,
        loop_state: TrainState,
        window: Batch,
        length: tf.Tensor,
        continues: tf.Tensor,
    ) -> tuple[TrainState, _WindowOutputs]:
        step = self._update_step(problem.objective)
        batch_size = tf.convert_to_tensor(problem.slicer.batch_size)
        after, result = step.compiled(loop_state, window, batch_size, length, continues)
        return after, _WindowOutputs(result.outputs, result.masks, result.loss_sums)

    def _finish(self, objective: Objective, loop_state: TrainState) -> None:
        self._update_step(objective).write_variables(loop_state)


class WindowedEvaluation(_WindowedStep[State]):
    """Evaluates one batch, in no more memory than training on it takes."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, PureModel(model, model.gradient.name, training=False))

    def _start(self, problem: _Problem, state: State) -> State:
        return state

    def _model_state(self, loop_state: State) -> State:
        return loop_state

    def _run_window(
        self,
        problem: _Problem,
        loop_state: State,
        window: Batch,
        length: tf.Tensor,
        continues: tf.Tensor,
    ) -> tuple[State, _WindowOutputs]:
        pure = self._pure

        def evaluate(weights: Values, state: State, window: Batch) -> tuple[State, _WindowOutputs]:
            forward = pure.apply(weights, window, state)
            outputs = pure.fold_outputs(forward.outputs, window.mask.shape[1])
            output_masks = [_compat.get_mask(y) for y in outputs]
            loss_sums = problem.objective.compute_loss_sums(forward, window)
            return forward.state, _WindowOutputs(outputs, output_masks, loss_sums)

        make = partial(_compat.function, evaluate, jit_compile=pure.use_xla, reduce_retracing=True)
        return self._cache.get("evaluation", make)(pure.read_weights(), loop_state, window)


def _update_metric(
    entry: metrics.OutputMetric,
    problem: _Problem,
    result: _WindowOutputs,
    window: Batch,
    state: State,
) -> None:
    """Update one metric with a window, before which the model had this `state`."""
    i = entry.output_index
    output = _compat.set_mask(tf.identity(result.outputs[i]), result.masks[i])
    y, y_pred, sample_weight = problem.objective.metric_arguments(i, output, window, state)
    metrics.update_metric(entry, problem.pairing, y, y_pred, sample_weight)


def _assert_classes(objective: Objective, loss_sums: list[LossSum]) -> list[tf.Operation]:
    """Return assertions that no class id in the targets was out of range."""
    assertions = []
    for output, has_invalid_class in objective.find_invalid_classes(loss_sums):
        message = (
            f"Expected classes in [0, {output.shape[-1]}), and finite inputs. "
            "Received a loss of NaN."
        )
        assertions.append(tf.debugging.Assert(~has_invalid_class, [message]))
    return assertions
