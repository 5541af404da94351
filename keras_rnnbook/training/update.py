"""The update step, which `fit` and the online learner both run on one window after another."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Tensors, Values
from keras_rnnbook.gradients import Carry, GradientMethod, GradientSums, LossSum, WindowGradient
from keras_rnnbook.graph import Batch
from keras_rnnbook.ops import add_nested, map_tensors, masks
from keras_rnnbook.training import guard, replicas
from keras_rnnbook.training.guard import UpdateStats
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.optimizer import OptimizerStep


class TrainState(NamedTuple):
    """All that an update step changes, as tensors.

    Attributes:
        weights: The values of all the model's weights, trainable or not.
        optimizer: The values of the optimiser's variables, such as Adam's moments.
        carry: The model's state and its influence.
        pending: The gradients of earlier windows, if there is one update for a whole sequence. The
            default, which holds no sums, means that each window makes an update.
        update_stats: An `UpdateStats`, which turns on the guard against divergence. The default,
            which is empty, leaves it off.
    """

    weights: Values
    optimizer: Values
    carry: Carry
    pending: GradientSums = GradientSums([], [])
    update_stats: Sequence[tf.Tensor] = ()


class UpdateResult(NamedTuple):
    """What an update step reports about its window.

    Attributes:
        outputs: The model's outputs from before the update, each `(batch, time, ...)`.
        masks: The mask of each output, or None if it has none.
        loss_sums: The sum of each part of the loss, from before the update.
        is_finite: A scalar, False if a loss, gradient, state or influence was left out because it
            was not finite.
        diverged: A scalar, True if the guard undid the update or cut it to less than half.
    """

    outputs: Tensors
    masks: list[Mask]
    loss_sums: list[LossSum]
    is_finite: tf.Tensor
    diverged: tf.Tensor


class UpdateStep:
    """A pure function, `(train state, window) -> (next train state, result)`.

    A caller starts from `read_variables` and `initial_carry`, calls the step for each window, and
    ends with `write_variables`. The step itself touches no variable, unless the optimiser cannot do
    without that (see `OptimizerStep`). The values are the same either way.

    Args:
        model: The compiled Keras model, which supplies the optimiser and the gradient method.
        objective: Its loss. The `PureModel` in it is the one that runs.
        skip_non_finite: Whether to leave out an update, state or influence that is not finite.
        method: A gradient method to use in place of the compiled one.

    Attributes:
        model: The objective's `PureModel`.
        influence: The gradient method's `Influence` for that model.
        compiled: The same function as the step, with as much of it under XLA as is possible.
    """

    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        skip_non_finite: bool,
        method: GradientMethod | None = None,
    ) -> None:
        self.objective = objective
        self.model = objective.model
        self._skip_non_finite = skip_non_finite
        self.influence = (method or model.gradient).make_influence(self.model)
        self._window_gradient = WindowGradient(
            self.model, self.influence, objective.compute_loss_sums, objective.part_count
        )
        self._optimizer = OptimizerStep(model.optimizer, self.model)

        # XLA gets all that is pure: the whole step, or else only its gradient.
        jit = partial(_compat.function, jit_compile=self.model.use_xla, reduce_retracing=True)
        if self._optimizer.is_pure:
            self.compiled = jit(self)
            self._differentiate = self._window_gradient
        else:
            self.compiled = self
            self._differentiate = jit(self._window_gradient.__call__)

    def __call__(
        self,
        state: TrainState,
        window: Batch,
        batch_size: tf.Tensor | int,
        length: tf.Tensor | int,
        continues: tf.Tensor | bool = True,
    ) -> tuple[TrainState, UpdateResult]:
        """Learn from one window.

        Args:
            state: The train state before the window.
            window: The inputs, masks, noise and targets, each `(batch, time, ...)`.
            batch_size: The number of batch elements that hold data. It is 0 for a replica that has
                got none, and whose window is therefore all padding.
            length: The number of hops that hold data. The later ones must be masked.
            continues: Whether the sequence goes on after this window.
        """
        # 1. Run the model, and differentiate the sum of each part of the loss. The number of
        # targets is not known yet. The window's size stands in for it, to stay in float16's range.
        loss_scale = self._optimizer.loss_scale()
        sum_scale = loss_scale / tf.cast(tf.size(window.mask), self.model.dtype)
        carry, window_sums, outputs, output_masks = self._differentiate(
            state.weights, state.carry, window, length, continues, sum_scale
        )
        if replicas.count() > 1:  # A replica without data has run on zeros, which may give NaN.
            window_sums = map_tensors(partial(masks.select, tf.greater(batch_size, 0)), window_sums)

        # 2. Decide whether an update is due, and turn the sums into the gradient of the mean loss.
        if state.pending.loss_sums:
            sums = add_nested(state.pending, window_sums)
            state = state._replace(pending=sums)
            should_update = tf.logical_not(continues)
        else:
            sums = window_sums
            should_update = _has_targets(sums.loss_sums)
        gradients = self.objective.total_gradients(
            state.weights, sums, batch_size, sum_scale, loss_scale
        )
        for _, has_invalid_class in self.objective.find_invalid_classes(sums.loss_sums):
            should_update &= ~has_invalid_class

        # 3. Leave out what is not finite.
        is_finite = True
        if self._skip_non_finite:
            update_is_finite = self._is_finite(window_sums.loss_sums, gradients, loss_scale, carry)
            carry, influence_is_finite = guard.keep_finite_carry(
                state.carry, carry, window.mask.shape[0]
            )
            should_update &= update_is_finite
            is_finite = update_is_finite & influence_is_finite

        # 4. Let the optimiser move the weights, under the guard if that is on.
        if state.update_stats:
            loss = self.objective.mean_loss(window_sums.loss_sums, batch_size)
            updated, diverged = self._apply_guarded(
                state, gradients, should_update, window, loss, loss_scale
            )
        else:
            weights, optimizer_state = self._optimizer.apply(
                state.weights, state.optimizer, gradients, should_update
            )
            updated = state._replace(weights=weights, optimizer=optimizer_state)
            diverged = False

        weights = self._move_statistics(state.weights, updated.weights, window_sums.statistics)
        result = UpdateResult(outputs, output_masks, window_sums.loss_sums, is_finite, diverged)
        return updated._replace(weights=weights, carry=carry), result

    def initial_carry(self, batch_size: tf.Tensor | int) -> Carry:
        """Return the state and the influence at the start of a sequence, which are zeros."""
        return Carry(self.model.initial_state(batch_size), self.influence.zeros(batch_size))

    def zero_sums(self) -> GradientSums:
        """Return the first `TrainState.pending` of a sequence that makes one update at its end."""
        return self._window_gradient.zero_sums()

    def read_variables(self) -> tuple[Values, Values]:
        """Return the `weights` and the `optimizer` of a train state, from their variables."""
        return self.model.read_weights(), self._optimizer.read()

    def write_variables(self, state: TrainState) -> None:
        """Store the `weights` and the `optimizer` of a train state in their variables."""
        self._optimizer.write(state.weights, state.optimizer)
        statistic_ids = set(map(id, self.model.moving_statistics))
        for variable, value in zip(self.model.variables, state.weights, strict=True):
            if id(variable) in statistic_ids:
                variable.assign(value)

    def _is_finite(
        self, loss_sums: list[LossSum], gradients: Tensors, loss_scale: tf.Tensor, carry: Carry
    ) -> tf.Tensor:
        """Return whether the losses, the gradients and the new state are all finite."""
        totals = [loss_sum.total for loss_sum in loss_sums]
        # Optimisers square the gradient, so its square must be finite too. One that scales the
        # loss has to see an overflow, in order to lower its scale.
        squares = []
        if not self._optimizer.scales_loss:
            squares = [(g / tf.cast(loss_scale, g.dtype)) ** 2 for g in gradients]
        return guard.all_finite(totals + squares + carry.state)

    def _apply_guarded(
        self,
        state: TrainState,
        gradients: Tensors,
        should_update: tf.Tensor,
        window: Batch,
        loss: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> tuple[TrainState, tf.Tensor]:
        """Make an update by the rules in `guard.py`. Also return whether it was diverging."""
        model = self.model
        stats = UpdateStats(*state.update_stats)

        # Clip a gradient that is far larger than usual, and let the optimiser propose a step.
        gradient_norm = guard.global_norm(gradients, model.dtype) / loss_scale
        clip_factor = stats.clip_factor(gradient_norm)
        clipped = [g * tf.cast(clip_factor, g.dtype) for g in gradients]
        snapshot = self._optimizer.snapshot()
        proposed, optimizer_state = self._optimizer.apply(
            state.weights, state.optimizer, clipped, should_update
        )

        # Only a step that is too long costs a second forward pass, at the proposed weights.
        old = model.select_trainable(state.weights)
        new = model.select_trainable(proposed)
        step_norm = guard.global_norm(list(map(tf.subtract, new, old)), model.dtype)
        max_norm = stats.max_step_norm(old, loss)
        too_long = should_update & ~(step_norm <= max_norm)  # A norm of NaN is too long.

        def is_harmful() -> tf.Tensor:
            forward = model.apply(proposed, window, state.carry.state)
            loss_sums = self.objective.compute_loss_sums(forward, window)
            new_loss = self.objective.mean_loss(loss_sums, window.mask.shape[0])
            return stats.is_much_worse(loss, new_loss) | ~tf.math.is_finite(step_norm)

        undo = tf.cond(too_long, is_harmful, lambda: tf.constant(False))

        # Undo such a step if it is harmful, and otherwise shorten it.
        def accept(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            shortened = old + tf.cast(max_norm / step_norm, old.dtype) * (new - old)
            return tf.where(undo, old, tf.where(too_long, shortened, new))

        accepted = list(map(accept, old, new))
        optimizer_state = list(map(partial(tf.where, undo), state.optimizer, optimizer_state))
        self._optimizer.revise(accepted, snapshot, undo)

        # A long step counts as half the limit, or a run of them would soon raise that limit.
        counted_norm = tf.where(too_long, max_norm / 2, step_norm)
        next_stats = stats.add(gradient_norm * clip_factor, counted_norm, loss)
        counts = should_update & ~undo & tf.math.is_finite(gradient_norm) & (gradient_norm > 0)
        updated = state._replace(
            weights=model.replace_trainable(proposed, accepted),
            optimizer=optimizer_state,
            update_stats=UpdateStats(*map(partial(tf.where, counts), next_stats, stats)),
        )
        return updated, undo | (too_long & (step_norm > 2 * max_norm))

    def _move_statistics(
        self, before: Values, after: Values, changes: Sequence[tf.Tensor]
    ) -> Values:
        """Return the weights `after` an update, with the window's changes to moving statistics."""
        change_by_id = dict(zip(map(id, self.model.moving_statistics), changes, strict=True))
        weights = list(after)
        for i, variable in enumerate(self.model.variables):
            if id(variable) in change_by_id:
                weights[i] = before[i] + change_by_id[id(variable)]
        return weights


def _has_targets(loss_sums: list[LossSum]) -> tf.Tensor:
    """Return whether any replica has had a target. Sample weights may make a count negative."""
    return replicas.sum_across(tf.add_n([abs(loss_sum.count) for loss_sum in loss_sums])) > 0
