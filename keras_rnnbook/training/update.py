"""The one update step, which `fit` and the learner share."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Tensors, Values
from keras_rnnbook.gradients import (
    Block,
    Carry,
    GradientMethod,
    GradientSums,
    LossSum,
    WindowGradient,
)
from keras_rnnbook.graph import Batch
from keras_rnnbook.ops import add_nested, map_tensors, masks
from keras_rnnbook.training import replicas
from keras_rnnbook.training.guard import UpdateStats, norm_of
from keras_rnnbook.training.objective import Objective


class TrainState(NamedTuple):
    weights: Values  # of all the model's weights
    optimizer: Values
    carry: Carry
    pending: GradientSums = GradientSums(
        [], []
    )  # of earlier windows; not empty if updates wait for the end
    update_stats: Sequence[tf.Tensor] = ()  # a `UpdateStats`, if each update is to be judged


class UpdateResult(NamedTuple):
    outputs: Tensors  # from before the update
    masks: list[Mask]
    loss_sums: list[LossSum]
    is_finite: tf.Tensor  # False if something that was not finite was left out
    diverged: tf.Tensor  # True if the update was undone, or cut to less than half


class UpdateStep:
    """`(train state, window) -> (train state, outcome)`, a pure function of tensors.

    Only `read` and `write` touch variables, unless the optimiser cannot do without them: then it
    updates them in place, to the same values.
    """

    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        skip_non_finite: bool,
        method: GradientMethod | None = None,
    ) -> None:
        self.model = pure = objective.model
        self.objective, self._optimizer, self._guarded = objective, model.optimizer, skip_non_finite
        parts = len(objective.terms) + len(pure.penalties)
        influence = (method or model.gradient).influence(pure)
        self.influence = influence
        self.gradient = WindowGradient(pure, influence, objective.scores, parts)
        _compat.build_optimizer(model.optimizer, pure.trainable)
        self._optimize = _compat.stateless_apply(model.optimizer, pure.variables, pure.trainable)
        self._slots = model.optimizer.variables if self._optimize else []
        # XLA gets all that is pure: the whole step, or else its gradient.
        xla = partial(_compat.function, jit_compile=pure.use_xla, reduce_retracing=True)
        self.compiled = xla(self) if self._optimize else self
        self._gradient = self.gradient if self._optimize else xla(self.gradient.__call__)

    def __call__(
        self,
        state: TrainState,
        window: Batch,
        rows: tf.Tensor,
        length: tf.Tensor,
        continued: tf.Tensor = True,
    ) -> tuple[TrainState, UpdateResult]:
        """Learns from `length` steps of a window, whose sequence may be `continued`."""
        loss_scale = tf.cast(self._optimizer.scale_loss(tf.ones(())), self.model.dtype)
        scale = loss_scale / tf.cast(tf.size(window.mask), self.model.dtype)  # in float16's range
        start = Block(state.weights, state.carry.state, window, continued)
        carry, own, y, valid = self._gradient(start, state.carry.influence, length, scale)
        if replicas.count() > 1:  # One without rows has run on zeros, which the model may not take.
            own = map_tensors(partial(masks.select, tf.greater(rows, 0)), own)
        if not state.pending.scores:
            sums, wanted = own, replicas.total(tf.add_n([abs(n) for _, n in own.scores])) > 0
        else:
            sums, wanted = add_nested(state.pending, own), tf.logical_not(continued)
        gradients = self.objective.gradients(state.weights, sums, rows, scale, loss_scale)
        sound = True
        for _, wrong in self.objective.wrong_classes(sums.scores):
            wanted &= ~wrong
        if self._guarded:
            # Optimisers square the gradient. The one that scales the loss needs to see an overflow.
            scaling = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
            squares = [(g / tf.cast(loss_scale, g.dtype)) ** 2 for g in gradients if not scaling]
            sound = _finite([total for total, _ in own.scores] + squares + carry.state)
            sound = tf.squeeze(sound)
            carry, tracked = keep_finite_carry(state.carry, carry, window.mask.shape[0])
            wanted, sound = wanted & sound, sound & tracked
        pending = sums if state.pending.scores else state.pending
        if state.update_stats:
            loss = self.objective.loss(own.scores, rows)
            new, diverged = self._apply_judged(state, gradients, wanted, window, loss, loss_scale)
            weights, slots, usual = new
        else:
            (weights, slots), usual, diverged = self._apply(state, gradients, wanted), (), False
        moved = dict(zip(map(id, self.model.statistics), own.statistics, strict=True))
        weights = [
            old + moved[id(v)] if id(v) in moved else new
            for v, old, new in zip(self.model.variables, state.weights, weights, strict=True)
        ]
        after = TrainState(weights, slots, carry, pending, usual)
        return after, UpdateResult(y, valid, own.scores, sound, diverged)

    def initial_carry(self, rows: tf.Tensor | int) -> Carry:
        return Carry(self.model.initial_state(rows), self.gradient.influence.zeros(rows))

    def read_variables(self) -> tuple[Values, Values]:
        """The weights and the optimiser, as their variables hold them."""
        return self.model.read_weights(), list(map(tf.convert_to_tensor, self._slots))

    def write_variables(self, state: TrainState) -> None:
        values = self.model.select_trainable(state.weights) + state.optimizer
        for variable, value in zip(self.model.trainable + self._slots, values, strict=True):
            if self._optimize:
                variable.assign(value)
        moving = set(map(id, self.model.statistics))
        for variable, value in zip(self.model.variables, state.weights, strict=True):
            if id(variable) in moving:
                variable.assign(value)

    def _apply(
        self, state: TrainState, gradients: Tensors, wanted: tf.Tensor
    ) -> tuple[Values, Values]:
        if self._optimize:
            update = partial(self._optimize, *state[:2], gradients)
            return tf.cond(wanted, update, lambda: state[:2])
        given = self._optimizer, gradients, self.model.trainable
        replicas.when(wanted, partial(_compat.apply_across_replicas, *given))
        return self.read_variables()

    def _apply_judged(
        self,
        state: TrainState,
        gradients: Tensors,
        wanted: tf.Tensor,
        window: Batch,
        loss: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> tuple[tuple[Values, Values, Sequence[tf.Tensor]], tf.Tensor]:
        """Clips a steep gradient. A far move is cut short, or undone if it raises the loss."""
        model, usual = self.model, UpdateStats(*state.update_stats)
        held = [] if self._optimize else list(map(tf.identity, self._optimizer.variables))
        norm = norm_of(gradients, model.dtype) / loss_scale
        factor = usual.clipping(norm)
        clipped = [g * tf.cast(factor, g.dtype) for g in gradients]
        moved, slots = self._apply(state, clipped, wanted)
        before, after = map(model.select_trainable, (state.weights, moved))
        move = norm_of(list(map(tf.subtract, after, before)), model.dtype)
        reach = usual.max_step_norm(before, loss)
        far = wanted & ~(move <= reach)

        def worse() -> tf.Tensor:
            scores = self.objective.scores(model.apply(moved, window, state.carry.state), window)
            harm = usual.is_worse(loss, self.objective.loss(scores, window.mask.shape[0]))
            return harm | ~tf.math.is_finite(move)

        def kept(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            short = old + tf.cast(reach / move, old.dtype) * (new - old)
            return tf.where(undone, old, tf.where(far, short, new))

        undone = tf.cond(far, worse, lambda: tf.constant(False))
        own = dict(zip(map(id, model.trainable), map(kept, before, after), strict=True))
        weights = [own.get(id(v), x) for v, x in zip(model.variables, moved, strict=True)]
        slots = list(map(partial(tf.where, undone), state.optimizer, slots))
        if not self._optimize:
            for variable, old in zip(self._optimizer.variables, held, strict=True):
                variable.assign(tf.where(undone, old, variable))
            for variable in model.trainable:
                variable.assign(own[id(variable)])
        telling = wanted & ~undone & tf.math.is_finite(norm) & (norm > 0)
        # A far move counts for little, or a run of them would soon be usual.
        counted = usual.after(norm * factor, tf.where(far, reach / 2, move), loss)
        usual = UpdateStats(*map(partial(tf.where, telling), counted, usual))
        return (weights, slots, usual), undone | (far & (move > 2 * reach))


def keep_finite_carry(before: Carry, after: Carry, rows: int) -> tuple[Carry, tf.Tensor]:
    """A row whose state overflows keeps its old one. Also says whether all influence was finite."""
    moved, tracked = _finite(after.state, rows), _finite(after.influence, rows)
    state = masks.select_state(moved, after.state, before.state)
    # An influence that has overflowed would do so again, so it starts afresh.
    influence = [masks.select(moved & tracked, x) for x in after.influence]
    return Carry(state, influence), tf.reduce_all(tracked)


def _finite(tensors: Tensors, rows: int = 1) -> tf.Tensor:
    """For each row. A sum is finite only if its terms are, and takes a fraction of the time."""
    sums = [tf.reduce_sum(tf.reshape(x, [rows, -1]), 1) for x in tensors] or [tf.zeros(rows)]
    dtype = max((x.dtype for x in sums), key=attrgetter("size"))
    return tf.math.is_finite(tf.add_n([tf.cast(x, dtype) for x in sums]))
