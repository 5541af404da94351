"""One batch of `fit` or `evaluate`, worked through window by window."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data, Mask, State, Tensors, Values
from keras_rnnbook.gradients import BPTT, GradientMethod, GradientSums, LossSum, PureModel
from keras_rnnbook.graph import Batch, Signal
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.ops import add_nested, device, ensure_shapes_like, join_time, masks
from keras_rnnbook.training import metrics, replicas
from keras_rnnbook.training.losses import Pairing
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.slicing import Slicer
from keras_rnnbook.training.targets import pair_by_step
from keras_rnnbook.training.update import TrainState, UpdateStep

# Without updates inside a sequence, XLA is handed this many steps at a time, so one program and
# one amount of memory serve every length.
_WINDOW = 1024
_GPU_WINDOW = 128  # A GPU runs a window to its end, however few steps are left.
_WRONG_CLASS = "Expected classes in [0, {}), and finite inputs. Received a loss of NaN."

Advanced = tuple[Any, Tensors, list[Mask], list[LossSum]]  # what is carried, outputs, masks, scores


def pure_for_fit(model: keras.Model, method: GradientMethod) -> PureModel:
    return PureModel(model, method.name, pooled=isinstance(method, BPTT))


def window_size(method: GradientMethod) -> int:
    return method.period or (_GPU_WINDOW if device.has_gpu() else _WINDOW)


class _Windowed:
    """Keras traces a step more than once, so this keeps what is slow to trace."""

    def __init__(self, model: keras.Model, pure: PureModel) -> None:
        self._model, self._pure, self._steps = model, pure, _compat.Cache()
        self.outputs = pure.graph.output_structure

    def __call__(self, x: Data, y: Data, sample_weight: Data) -> tuple[tf.Tensor, Data]:
        """Returns this replica's share of the loss, and the outputs if metrics still need them."""
        pure, pairing = self._pure, pair_by_step(self._model, self._pure, y, sample_weight)
        redraws = isinstance(self._model.gradient, BPTT)
        objective, data = Objective(pure, pairing.terms), Slicer(pure, x, pairing, redraws)
        state, held = pure.initial_state(data.height), self._held_state()
        for i, variable in held.items():
            state[i] += tf.ensure_shape(variable.value, state[i].shape)
        weights, zero = pure.read_weights(), tf.zeros((), pure.dtype)
        carried = self._start(objective, state, data)
        scores = [LossSum(zero, zero) for _ in (*objective.terms, *pure.penalties)]
        outputs = dict[Signal, tf.Tensor]()
        for phase in pure.phases:
            carried, scores, found = self._read(phase, objective, pairing, data, carried, scores)
            outputs |= found
        checks = [
            tf.debugging.Assert(~wrong, [_WRONG_CLASS.format(output.shape[-1])])
            for output, wrong in objective.wrong_classes(scores)
        ]
        with tf.control_dependencies(checks):
            self._finish(objective, carried)
            for i, variable in held.items():
                variable.assign(self._state(carried)[i])
        y_pred = outputs and pure.graph.pack_outputs([outputs[y] for y in pure.graph.outputs])
        return objective.report(weights, scores, data.rows), y_pred

    def _start(self, objective: Objective, state: State, data: Slicer) -> Any:
        return state

    def _state(self, carried: Any) -> State:
        return carried

    def _advance(
        self, objective: Objective, carried: Any, window: Batch, used: Tensors, continued: tf.Tensor
    ) -> Advanced:
        raise NotImplementedError

    def _finish(self, objective: Objective, carried: Any) -> None:
        pass

    def _read(
        self,
        phase: int,
        objective: Objective,
        pairing: Pairing,
        data: Slicer,
        carried: Any,
        scores: list[LossSum],
    ) -> tuple[Any, list[LossSum], dict[Signal, tf.Tensor]]:
        pure, clock, signals = self._pure, self._pure.clock, self._pure.graph.outputs
        size = clock.hops(window_size(self._model.gradient))
        steps = replicas.largest(data.hops([x for x in pure.sequence_inputs if x.phase == phase]))
        count, masked = (steps + size - 1) // size, list[Mask]()
        by_window = metrics.go_by_window(self._model, pairing, pure.graph)
        wanted = _compat.has_metrics(self._model) and by_window is None
        own = [j for j, y in enumerate(signals) if wanted and y.phase == phase]

        def body(i: tf.Tensor, loop: tuple[Any, list[LossSum], list[tf.TensorArray]]) -> Any:
            (before, scores, stores), window = loop, data.window(phase, i * size, size)
            used = [tf.convert_to_tensor(data.rows), tf.minimum(steps - i * size, size)]
            continued = tf.logical_or(phase != pure.phases[-1], i + 1 < count)
            after, outputs, valid, new = self._advance(objective, before, window, used, continued)
            for j, metric, weighted in by_window or []:
                if signals[j].phase == phase:
                    shown = _compat.set_mask(tf.identity(outputs[j]), valid[j])
                    y, y_pred, weight = objective.steps_of(j, shown, window, self._state(before))
                    metrics.update(metric, pairing, j, y, y_pred, weight if weighted else None)
            masked[:] = [valid[j] for j in own]
            kept = [outputs[j] for j in own] + [
                masks.materialize(valid[j], outputs[j]) for j in own
            ]
            stores = [store.write(i, x) for store, x in zip(stores, kept, strict=True)]
            return ensure_shapes_like(after, before), add_nested(scores, new), stores

        dtypes = [signals[j].dtype for j in own] + ["bool"] * len(own)
        start = carried, scores, [tf.TensorArray(dtype, count) for dtype in dtypes]
        carried, scores, stores = replicas.repeat(count, body, start)
        whole, outputs = [join_time(store.stack())[: data.rows] for store in stores], {}
        for j, given, y, mask in zip(own, masked, whole, whole[len(own) :], strict=False):
            if (signal := signals[j]).is_sequence:
                end, timing = data.steps(signal.aligned_with), signal.timing
                y = _compat.set_mask(y, None if given is None else mask)
                y = _compat.map_with_mask(y, partial(clock.unfold, timing=timing))
                outputs[signal] = _compat.map_with_mask(
                    y, partial(clock.trim, timing=timing, length=end)
                )
            else:
                outputs[signal] = masks.first_valid_step(y, data.batch.last_steps[phase])
        return carried, scores, outputs

    def _held_state(self) -> dict[int, keras.Variable]:
        """The variables in which stateful layers keep pieces of the state, by their places."""
        held: dict[int, keras.Variable] = {}
        for rule, places in self._pure.split_by_rule(range(len(self._pure.state_specs))):
            if isinstance(rule.operation, Recurrent):
                held.update(zip(places, rule.operation.states or [], strict=False))
        return held


class WindowedFit(_Windowed):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, pure_for_fit(model, model.gradient))

    def _step(self, objective: Objective) -> UpdateStep:
        return self._steps.get(
            (), lambda: UpdateStep(self._model, objective, skip_non_finite=False)
        )

    def _start(self, objective: Objective, state: State, data: Slicer) -> TrainState:
        step = self._step(objective)
        pending = GradientSums([], []) if self._model.gradient.period else step.gradient.zeros()
        return TrainState(
            *step.read_variables(), step.initial_carry(data.height)._replace(state=state), pending
        )

    def _state(self, carried: TrainState) -> State:
        return carried.carry.state

    def _advance(
        self, objective: Objective, carried: Any, window: Batch, used: Tensors, continued: tf.Tensor
    ) -> Advanced:
        after, outcome = self._step(objective).compiled(
            carried, window, used[0], used[1], continued
        )
        return after, outcome.outputs, outcome.masks, outcome.loss_sums

    def _finish(self, objective: Objective, carried: TrainState) -> None:
        self._step(objective).write_variables(carried)


class WindowedEvaluation(_Windowed):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, PureModel(model, model.gradient.name, training=False))

    def _advance(
        self, objective: Objective, carried: Any, window: Batch, used: Tensors, continued: tf.Tensor
    ) -> Advanced:
        pure = self._pure

        def step(values: Values, state: State, window: Batch) -> Advanced:
            computed = pure.apply(values, window, state)
            outputs = pure.fold_outputs(computed.outputs, window.mask.shape[1])
            valid = list(map(_compat.get_mask, outputs))
            return computed.state, outputs, valid, objective.scores(computed, window)

        compiled = partial(_compat.function, step, jit_compile=pure.use_xla, reduce_retracing=True)
        return self._steps.get((), compiled)(pure.read_weights(), carried, window)
