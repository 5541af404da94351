"""The state-passing form as a pure function of the weights, which training may replay at will."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.form import Chunk, Feed, Form
from keras_rnnbook.streaming.graph import Signal
from keras_rnnbook.streaming.rules import NoiseRule, RecurrentRule, Rule

_ELEMENTWISE_PENALTIES = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class PureForm:
    """
    Attributes:
        variables: All weights, in the order in which their values are passed.
        penalties: Each signal that has an activity regularizer, with that regularizer.
        dtype: That of sensitivities and sums: float32 or wider.
    """

    def __init__(self, model: keras.Model, purpose: str, training: bool = True) -> None:
        self.form, self.purpose, self.training = Form(model, purpose), purpose, training
        self.variables, self.trainable = model.weights, model.trainable_weights
        self.dtype = tf.float64 if any(v.dtype == "float64" for v in self.variables) else tf.float32
        self.penalties: list[tuple[Signal, Callable[[tf.Tensor], tf.Tensor]]] = []
        self._own_penalties = 0
        self.xla = all(layer.supports_jit for layer in _keras.sublayers(model))
        called = {id(rule.operation) for rule in self.form.rules}
        for layer in _keras.sublayers(model, include_self=True):
            penalty = layer.activity_regularizer
            if penalty and (type(penalty) not in _ELEMENTWISE_PENALTIES or id(layer) not in called):
                self._refuse(layer, "has an activity regularizer that is not L1 or L2 on a layer")
        for rule in self.form.rules:
            if isinstance(rule.operation, keras.layers.Layer):
                self._admit(rule)

    def values(self) -> Tensors:
        return [tf.convert_to_tensor(variable.value) for variable in self.variables]

    def trainable_of(self, values: Tensors) -> Tensors:
        by_id = dict(zip(map(id, self.variables), values, strict=True))
        return [by_id[id(variable)] for variable in self.trainable]

    def shaping_state(self) -> list[int]:
        """The places, among the trainable weights, of those on which the state depends."""
        needed: set[Signal] = set()
        found: set[int] = set()
        for rule in reversed(self.form.rules):
            if rule.sizes or needed.intersection(rule.call.outputs):
                needed.update(rule.call.inputs)
                found.update(map(id, getattr(rule.operation, "weights", [])))
        return [i for i, variable in enumerate(self.trainable) if id(variable) in found]

    def __call__(
        self,
        values: Tensors,
        feed: Feed,
        state: Tensors,
        observer: Callable[[Any], None] | None = None,
        training: bool = True,
    ) -> Chunk:
        """Every tensor of `feed` has a time axis, along which those without one are repeated."""
        form = self.form
        valid = reduce(tf.logical_or, [mask for mask in feed.masks if mask is not None])
        inputs = [
            x if signal in form.clocks else masks.first(x, valid)
            for signal, x in zip(form.graph.inputs, feed.inputs, strict=True)
        ]
        draws = [
            draw if draw is None or noise.per_step else draw[:, 0]
            for (_, noise), draw in zip(form.noises, feed.draws, strict=False)
        ]
        mapping = list(zip(self.variables, values, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            chunk = form(
                Feed(inputs, feed.masks, draws), state, training and self.training, observer
            )
        if len(scope.losses) > self._own_penalties:
            raise ValueError(
                f"{self.purpose} needs a loss that splits over time, but a layer of this model "
                "calls `add_loss`. Make that loss an output of the model, or train by BPTT."
            )
        return chunk

    def _admit(self, rule: Rule) -> None:
        if penalty := rule.operation.activity_regularizer:
            self.penalties += [(signal, penalty) for signal in rule.call.outputs]
            self._own_penalties += len(rule.call.outputs) * (not isinstance(rule, RecurrentRule))
        if not rule.training(self.training) or isinstance(rule, NoiseRule | RecurrentRule):
            return
        for layer in _keras.sublayers(rule.operation, include_self=True):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                self._refuse(
                    layer,
                    "takes statistics over all steps in training. Use LayerNormalization, or "
                    "freeze it with `trainable=False`",
                )
            dropping = getattr(layer, "dropout", True) or getattr(layer, "recurrent_dropout", True)
            if len(layer.variables) > len(layer.weights) and dropping:
                self._refuse(layer, "draws noise that cannot be replayed. Use Dropout")

    def _refuse(self, layer: Any, reason: str) -> None:
        raise ValueError(
            f"{self.purpose} works through a sequence piece by piece, but "
            f"{_checks.describe(layer)} {reason}; or train by untruncated BPTT."
        )
