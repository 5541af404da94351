"""The state-passing form as a pure function of the weights, which training may replay at will."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.graph import Batch, CausalModel, Computed, LayerRule, Rule, Signal

_ELEMENTWISE_PENALTIES = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class PureModel(CausalModel):
    def __init__(self, model: keras.Model, purpose: str, training: bool = True) -> None:
        super().__init__(model, purpose)
        self.training = training
        self.variables, self.trainable = model.weights, model.trainable_weights
        # That of sensitivities and sums.
        self.dtype = tf.float64 if any(v.dtype == "float64" for v in self.variables) else tf.float32
        self.penalties: list[tuple[Signal, Callable[[tf.Tensor], tf.Tensor]]] = []  # on activity
        self._own_penalties = 0
        self.xla = all(layer.supports_jit for layer in _compat.sublayers(model))
        called = {id(rule.operation) for rule in self.rules}
        for layer in _compat.sublayers(model, include_self=True):
            penalty = layer.activity_regularizer
            if penalty and (type(penalty) not in _ELEMENTWISE_PENALTIES or id(layer) not in called):
                self._refuse(layer, "has an activity regularizer that is not L1 or L2 on a layer")
        for rule in self.rules:
            if isinstance(rule.operation, keras.Layer):
                self._admit(rule)
        scored = [*self.graph.outputs, *(signal for signal, _ in self.penalties)]
        self.has_summaries = not all(x.timed for x in scored)  # that is, values with no time axis

    def values(self) -> Values:
        return [tf.convert_to_tensor(variable.value) for variable in self.variables]

    def trainable_of(self, values: Values) -> Values:
        by_id = dict(zip(map(id, self.variables), values, strict=True))
        return [by_id[id(variable)] for variable in self.trainable]

    def draws(self, rows: tf.Tensor | int, per_step: int | None) -> list[tf.Tensor | None]:
        """Training noise, as a batch holds it. That which varies is drawn for `per_step` steps."""
        draws = []
        for rule, noise in self.noises:
            wanted = rule.training(True) and (per_step or not noise.per_step)
            draw = noise.draw(rows, per_step) if wanted else None
            draws.append(draw if draw is None or noise.per_step else draw[:, None])
        return draws

    def along_time(self, outputs: Tensors, steps: int) -> Tensors:
        """Repeats the outputs that have no time axis along one."""
        pairs = zip(self.graph.outputs, outputs, strict=True)
        return [y if signal.timed else tf.repeat(y[:, None], steps, 1) for signal, y in pairs]

    def shaping_state(self) -> list[int]:
        """The places, among the trainable weights, of those on which the state depends."""
        needed: set[Signal] = set()
        found: set[int] = set()
        for rule in reversed(self.rules):
            if rule.sizes or needed.intersection(rule.call.outputs):
                needed.update(rule.call.inputs)
                found.update(map(id, getattr(rule.operation, "weights", [])))
        return [i for i, variable in enumerate(self.trainable) if id(variable) in found]

    def apply(self, values: Values, batch: Batch, state: State, **options: Any) -> Computed:
        """Takes the `values` of all weights, and the options of a call."""
        options.setdefault("training", self.training)
        mapping = zip(self.variables, values, strict=True)
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            computed = self(batch, state, **options)
        if len(scope.losses) > self._own_penalties:
            raise ValueError(
                f"{self.purpose} needs a loss that splits over time, but a layer of this model "
                "calls `add_loss`. Make that loss an output of the model, or train by BPTT."
            )
        return computed

    def _admit(self, rule: Rule) -> None:
        if penalty := rule.operation.activity_regularizer:
            self.penalties += [(signal, penalty) for signal in rule.call.outputs]
            self._own_penalties += len(rule.call.outputs) * (not isinstance(rule, LayerRule))
        if not rule.training(self.training) or rule.noises:
            return
        for layer in _compat.sublayers(rule.operation, include_self=True):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                advice = "Use LayerNormalization, or freeze it with `trainable=False`"
                self._refuse(layer, f"takes statistics over all steps in training. {advice}")
            dropping = getattr(layer, "dropout", True) or getattr(layer, "recurrent_dropout", True)
            if len(layer.variables) > len(layer.weights) and dropping:
                self._refuse(layer, "draws noise that cannot be replayed. Use a separate Dropout")

    def _refuse(self, layer: keras.Layer, reason: str) -> None:
        raise ValueError(
            f"{self.purpose} works through a sequence piece by piece, but "
            f"{_checks.describe(layer)} {reason}; or train by untruncated BPTT."
        )
