"""The state-passing form as a pure function of the weights, which training may replay at will."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, State, Tensors, Values
from keras_rnnbook.cells import Cell
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.graph import (
    Batch,
    CausalModel,
    ChunkResult,
    LayerRule,
    NormalizationRule,
    Signal,
    StreamRule,
)
from keras_rnnbook.graph.calls import Substitution
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.ops import join_time, masks, scan, split_time

_ELEMENTWISE_PENALTIES = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class PureModel(CausalModel):
    substitutes_stock_layers = False  # Training would not save a substitute's dropout seeds.
    by_step = False  # see `stepwise`

    def __init__(
        self,
        model: keras.Model,
        purpose: str,
        training: bool = True,
        pooled: bool = False,
        substitution: Substitution | None = None,
    ) -> None:
        """If `pooled`, all rows of a window run at once and once only, so it has statistics."""
        self.training, self._pooled = training, pooled
        self.statistics: list[keras.Variable] = []  # the moving ones, which a window changes
        self.random_rules: list[StreamRule] = []  # those that draw noise of their own in training
        super().__init__(model, purpose, substitution)
        self.variables, self.trainable = model.weights, model.trainable_weights
        # That of sensitivities and sums.
        self.dtype = tf.float64 if any(v.dtype == "float64" for v in self.variables) else tf.float32
        self.penalties: list[tuple[Signal, Callable[[tf.Tensor], tf.Tensor]]] = []  # on activity
        self._own_penalties = 0
        self.use_xla = self.unroll_policy.xla and all(
            x.supports_jit for x in _compat.sublayers(model)
        )
        called = {id(rule.operation) for rule in self.rules}
        for layer in _compat.sublayers(model, include_self=True):
            penalty = layer.activity_regularizer
            is_called = id(substitution(layer) if substitution else layer) in called
            if penalty and (type(penalty) not in _ELEMENTWISE_PENALTIES or not is_called):
                advice = "Use L1 or L2, on a layer that is not inside a wrapper or a cell"
                self._refuse(layer, f"has an activity regularizer that does not split. {advice}")
        for rule in self.rules:
            if isinstance(rule.operation, keras.Layer) and rule.operation.activity_regularizer:
                own = [(y, rule.operation.activity_regularizer) for y in rule.call.outputs]
                self.penalties += own
                self._own_penalties += len(own) * rule.calls_layer
        scored = [*self.graph.outputs, *(signal for signal, _ in self.penalties)]
        self.has_summaries = not all(
            x.is_sequence for x in scored
        )  # that is, values with no time axis

    def cells(self) -> list[tuple[Cell, int]]:
        return [found for rule in self.rules for found in rule_cells(rule)]

    def read_weights(self) -> Values:
        return [tf.convert_to_tensor(variable.value) for variable in self.variables]

    def select_trainable(self, values: Values) -> Values:
        by_id = dict(zip(map(id, self.variables), values, strict=True))
        return [by_id[id(variable)] for variable in self.trainable]

    def fold_outputs(self, outputs: Tensors, steps: int) -> Tensors:
        """Folds the outputs as in a batch. Those that have no time axis are repeated along one."""
        return [
            _compat.map_with_mask(y, partial(self.clock.fold, timing=x.timing))
            if x.is_sequence
            else tf.repeat(y[:, None], steps, 1)
            for x, y in zip(self.graph.outputs, outputs, strict=True)
        ]

    def has_feedthrough(self) -> bool:
        """Whether an output shows what a masked step holds. A recurrent layer's does not."""
        showing = set(self.graph.inputs)
        for rule in self.rules:
            if not (
                rule.state_sizes and isinstance(rule.operation, Recurrent) and not rule.calls_layer
            ):
                showing.update(rule.call.outputs if showing.intersection(rule.call.inputs) else ())
        return bool(showing.intersection(self.graph.outputs))

    def state_weight_indices(self) -> list[int]:
        """The places, among the trainable weights, of those on which the state depends."""
        needed: set[Signal] = set()
        found: set[int] = set()
        for rule in reversed(self.rules):
            if rule.state_sizes or needed.intersection(rule.call.outputs):
                needed.update(rule.call.inputs)
                found.update(map(id, getattr(rule.operation, "weights", [])))
        return [i for i, variable in enumerate(self.trainable) if id(variable) in found]

    def apply(self, values: Values, batch: Batch, state: State, **options: Any) -> ChunkResult:
        """Takes the `values` of all weights, and the options of a call."""
        options.setdefault("training", self.training)
        mapping = zip(self.variables, values, strict=True)
        if self.by_step and batch.mask.shape[1] > 1:
            return self._step_by_step(values, batch, state, options["training"])
        with _compat.StatelessScope(mapping, collect_losses=True) as scope:
            before = [tf.convert_to_tensor(v.value) for v in self.statistics]
            computed = self(batch, state, **options)
            moved = [v.value - old for v, old in zip(self.statistics, before, strict=True)]
        if len(scope.losses) > self._own_penalties:
            raise ValueError(
                f"{self.purpose} needs a loss that splits over time, but a layer of this model "
                "calls `add_loss`. Make that loss an output of the model, or train by BPTT."
            )
        return computed._replace(statistics=moved)

    def hop_by_hop(self) -> Self:
        """The same, for batches in which an input without a time axis changes from step to step."""
        model = copy(self)
        model.by_step = True
        return model

    def _step_by_step(
        self, values: Values, batch: Batch, state: State, training: bool
    ) -> ChunkResult:
        wanted = list(dict.fromkeys([*self.graph.outputs, *(x for x, _ in self.penalties)]))
        own: list[Mask] = []

        def step(state: State, row: Batch) -> tuple[State, Tensors]:
            computed = self.apply(values, row, state, training=training)
            ys = [computed.tensors[x] for x in wanted]
            own[:] = [
                _compat.get_mask(y) if x.is_sequence else None
                for x, y in zip(wanted, ys, strict=True)
            ]
            ys = [y if x.is_sequence else y[:, None] for x, y in zip(wanted, ys, strict=True)]
            return computed.state, ys + list(map(masks.materialize, own, ys))

        dtypes = [x.dtype for x in wanted] + [tf.bool] * len(wanted)
        hop_by_hop = Batch(batch.inputs, batch.masks, batch.noise).map(lambda x: split_time(x, 1))
        seen, (state, stacks) = (
            self.hops_seen(state),
            scan(step, state, hop_by_hop, dtypes, taped=True),
        )
        last = batch.last_steps[0] if batch.last_steps else masks.last_step_mask(batch.mask)
        tensors, whole = {}, list(map(join_time, stacks))
        for x, y, mask, valid in zip(wanted, whole, own, whole[len(wanted) :], strict=False):
            rows, hops = batch.mask.shape
            y.set_shape(
                [
                    rows,
                    hops * (self.clock.steps_per_hop(x.timing) if x.is_sequence else 1),
                    *y.shape[2:],
                ]
            )
            if not x.is_sequence:
                y = masks.first_valid_step(
                    y, masks.last_step_mask(last | (batch.mask & ~tf.reduce_any(last, 1, True)))
                )
            tensors[x] = _compat.set_mask(y, None if mask is None else valid)
        return ChunkResult([tensors[x] for x in self.graph.outputs], state, tensors, seen)

    def _probe(self, model: keras.Model) -> None:
        for rule in self.rules:
            if isinstance(rule.operation, keras.Layer) and rule.training(self.training):
                self._admit(rule)
        self._random_calls(model, training=False)
        self.random_rules = self._random_calls(model, training=True) if self.training else []

    def _admit(self, rule: StreamRule) -> None:
        if (
            self._pooled
            and isinstance(rule, NormalizationRule)
            and rule.updates_statistics(self.training)
        ):
            known = set(map(id, self.statistics))
            self.statistics += [
                v for v in rule.operation.non_trainable_weights if id(v) not in known
            ]
            return
        for cell, _ in rule_cells(rule):
            if isinstance(cell, KerasCellAdapter) and cell.differs_in_training:
                advice = "Write it as an `rb.cells.Cell`, which takes `dropout`"
                self._refuse(cell.cell, f"does other work in training, such as dropout. {advice}")
        replayed = Cell | Recurrent if isinstance(rule, LayerRule) else keras.Layer
        for layer in _compat.sublayers(rule.operation, include_self=True):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                advice = "Use LayerNormalization, or freeze it with `trainable=False`"
                if isinstance(rule, NormalizationRule):
                    advice += "; or use `fit` with `rb.BPTT(truncate=k)`"
                self._refuse(layer, f"takes statistics over all steps in training. {advice}")
            dropping = getattr(layer, "dropout", True) or getattr(layer, "recurrent_dropout", True)
            own = dropping and _seeds(layer).difference(*map(_seeds, _compat.children(layer)))
            if own and not (rule.noises and isinstance(layer, replayed)):
                self._refuse(layer, "draws noise that cannot be replayed. Use a separate Dropout")

    def _refuse(self, layer: keras.Layer, reason: str) -> None:
        raise ValueError(
            f"{self.purpose} works through a sequence piece by piece, but "
            f"{_checks.describe(layer)} {reason}; or train by untruncated BPTT."
        )


def rule_cells(rule: StreamRule) -> list[tuple[Cell, int]]:
    """Those that a call runs, each with the width of its input."""
    if isinstance(rule, LayerRule) and isinstance(rule.layer, Recurrent):
        return get_recurrence(rule.layer).get_cells(rule.width)
    return []


def _seeds(layer: keras.Layer) -> set[int]:
    return set(map(id, layer.variables)) - set(map(id, layer.weights))
