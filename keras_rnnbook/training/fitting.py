"""One batch of `fit` by a method that works through its sequences window by window."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data, Mask
from keras_rnnbook.gradients import BPTT, Method, PureModel, Score, Sums
from keras_rnnbook.graph import Signal
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.ops import add, device, join, masks, shaped_like
from keras_rnnbook.training import replicas
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.slicing import Slicer
from keras_rnnbook.training.targets import pair_by_step
from keras_rnnbook.training.update import TrainState, UpdateStep

# Without updates inside a sequence, XLA is handed this many steps at a time, so one program and
# one amount of memory serve every length.
_WINDOW = 1024
_GPU_WINDOW = 128  # A GPU runs a window to its end, however few steps are left.
_WRONG_CLASS = "Expected classes in [0, {}), and finite inputs. Received a loss of NaN."


def pure_for_fit(model: keras.Model, method: Method) -> PureModel:
    return PureModel(model, method.name, pooled=isinstance(method, BPTT))


class WindowedFit:
    """Keras traces `train_step` more than once, so this keeps what is slow to trace."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._pure = model, pure_for_fit(model, model.gradient)
        self._steps, self._period = _compat.Cache(), model.gradient.period
        self.outputs = self._pure.graph.output_structure

    def __call__(self, x: Data, y: Data, sample_weight: Data) -> tuple[tf.Tensor, Data]:
        """Returns this replica's share of the loss, and the outputs if metrics need them."""
        pure, pairing = self._pure, pair_by_step(self._model, self._pure, y, sample_weight)
        objective, data = Objective(pure, pairing.terms), Slicer(pure, x, pairing)
        step = self._steps.get((), lambda: UpdateStep(self._model, objective, guarded=False))
        carry, held, zeros = step.start(data.height), self._held_state(), step.gradient.zeros()
        for i, variable in held.items():
            carry.state[i] += tf.ensure_shape(variable.value, carry.state[i].shape)
        state = start = TrainState(*step.read(), carry, Sums([], []) if self._period else zeros)
        scores, outputs = zeros.scores, dict[Signal, tf.Tensor]()
        for phase in pure.phases:
            state, scores, found = self._read(phase, step, data, state, scores)
            outputs |= found
        checks = [
            tf.debugging.Assert(~wrong, [_WRONG_CLASS.format(output.shape[-1])])
            for output, wrong in objective.wrong_classes(scores)
        ]
        with tf.control_dependencies(checks):
            step.write(state)
            for i, variable in held.items():
                variable.assign(state.carry.state[i])
        y_pred = outputs and pure.graph.pack_outputs([outputs[y] for y in pure.graph.outputs])
        return objective.report(start.weights, scores, data.rows), y_pred

    def _read(
        self, phase: int, step: UpdateStep, data: Slicer, state: TrainState, scores: list[Score]
    ) -> tuple[TrainState, list[Score], dict[Signal, tf.Tensor]]:
        pure, clock, signals = self._pure, self._pure.clock, self._pure.graph.outputs
        size = clock.hops(self._period or (_GPU_WINDOW if device.has_gpu() else _WINDOW))
        steps = replicas.largest(data.hops([x for x in pure.sequences if x.phase == phase]))
        count, masked = (steps + size - 1) // size, list[Mask]()
        wanted = _compat.has_metrics(self._model)
        own = [j for j, y in enumerate(signals) if wanted and y.phase == phase]

        def body(i: tf.Tensor, loop: tuple[TrainState, list[Score], list[tf.TensorArray]]) -> Any:
            (before, scores, stores), window = loop, data.window(phase, i * size, size)
            used = [tf.convert_to_tensor(data.rows), tf.minimum(steps - i * size, size)]
            continued = tf.logical_or(phase != pure.phases[-1], i + 1 < count)
            after, (outputs, valid, new, *_) = step.compiled(before, window, used, continued)
            masked[:] = [valid[j] for j in own]
            kept = [outputs[j] for j in own] + [masks.full(valid[j], outputs[j]) for j in own]
            stores = [store.write(i, x) for store, x in zip(stores, kept, strict=True)]
            return shaped_like(after, before), add(scores, new), stores

        dtypes = [signals[j].dtype for j in own] + ["bool"] * len(own)
        start = state, scores, [tf.TensorArray(dtype, count) for dtype in dtypes]
        state, scores, stores = replicas.repeat(count, body, start)
        whole, outputs = [join(store.stack())[: data.rows] for store in stores], {}
        for j, given, y, mask in zip(own, masked, whole, whole[len(own) :], strict=False):
            if (signal := signals[j]).timed:
                end, timing = data.steps(signal.follows), signal.timing
                y = _compat.set_mask(y, None if given is None else mask)
                y = _compat.with_mask(y, partial(clock.unfold, timing=timing))
                outputs[signal] = _compat.with_mask(
                    y, partial(clock.trimmed, timing=timing, length=end)
                )
            else:
                outputs[signal] = masks.first(y, data.batch.last[phase])
        return state, scores, outputs

    def _held_state(self) -> dict[int, keras.Variable]:
        """The variables in which stateful layers keep pieces of the state, by their places."""
        held: dict[int, keras.Variable] = {}
        for rule, places in self._pure.by_rule(range(len(self._pure.state))):
            if isinstance(rule.operation, Recurrent):
                held.update(zip(places, rule.operation.states or [], strict=False))
        return held
