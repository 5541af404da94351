"""One interface to a Keras optimiser, whether or not it can run as a pure function."""

from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors, Values
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.training import replicas


class OptimizerStep:
    """Maps `(weights, optimiser state, gradients)` to the next weights and optimiser state.

    Most optimisers are *pure* here: `apply` touches no variable, and `write` stores the result.
    The others need real variables. They are a user's own class, a wrapper such as
    `LossScaleOptimizer`, one that accumulates gradients or overwrites the weights by their average,
    and any under `tf.distribute`. For those, `apply` updates the variables in place and returns
    their values, and the optimiser state is an empty list.

    Attributes:
        is_pure: Whether `apply` leaves all variables alone.
        scales_loss: Whether it is a `LossScaleOptimizer`, which skips an overflow by itself.
    """

    def __init__(self, optimizer: keras.Optimizer, model: PureModel) -> None:
        self._optimizer = optimizer
        self._model = model
        _compat.build_optimizer(optimizer, model.trainable)
        self._pure_apply = _compat.stateless_apply(optimizer, model.variables, model.trainable)
        self.is_pure = self._pure_apply is not None
        self.scales_loss = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        self._state_variables = optimizer.variables if self.is_pure else []

    def loss_scale(self) -> tf.Tensor:
        """Return the scalar by which the optimiser expects gradients to be multiplied."""
        return tf.cast(self._optimizer.scale_loss(tf.ones(())), self._model.dtype)

    def apply(
        self, weights: Values, state: Values, gradients: Tensors, condition: tf.Tensor
    ) -> tuple[Values, Values]:
        """Return all weights and the optimiser state, after one update if `condition` holds."""
        if self._pure_apply is not None:
            update = partial(self._pure_apply, weights, state, gradients)
            return tf.cond(condition, update, lambda: (weights, state))

        def update_in_place() -> None:
            _compat.apply_across_replicas(self._optimizer, gradients, self._model.trainable)

        replicas.run_if(condition, update_in_place)
        return self._model.read_weights(), []

    def read(self) -> Values:
        """Return the optimiser state that its variables hold."""
        return [tf.convert_to_tensor(variable) for variable in self._state_variables]

    def write(self, weights: Values, state: Values) -> None:
        """Store the trainable weights and the optimiser state, unless `apply` has done so."""
        if self.is_pure:
            variables = self._model.trainable + self._state_variables
            values = self._model.select_trainable(weights) + state
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def snapshot(self) -> Values:
        """Return the values of the optimiser's variables that `apply` would overwrite."""
        return [] if self.is_pure else [tf.identity(v) for v in self._optimizer.variables]

    def revise(self, trainable: Values, snapshot: Values, undo: tf.Tensor) -> None:
        """Correct an update that `apply` has made in place.

        The trainable weights get these values. If `undo`, the optimiser returns to the `snapshot`.
        """
        if self.is_pure:
            return
        for variable, old in zip(self._optimizer.variables, snapshot, strict=True):
            variable.assign(tf.where(undo, old, variable))
        for variable, value in zip(self._model.trainable, trainable, strict=True):
            variable.assign(value)
