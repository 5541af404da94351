"""A causal model as a pure function of its weights, which training may run as often as it needs."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import Cell
from keras_rnnbook.engines import Transitions
from keras_rnnbook.gradients import requirements
from keras_rnnbook.gradients.requirements import rule_cells
from keras_rnnbook.graph import (
    Batch,
    CausalModel,
    ChunkResult,
    NormalizationRule,
    Signal,
    StreamRule,
)
from keras_rnnbook.graph.calls import Substitution
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.ops import join_time, masks, scan, split_time


class ActivityPenalty(NamedTuple):
    """An activity regulariser, and the output of a layer to which it applies."""

    signal: Signal
    regularizer: Callable[[tf.Tensor], tf.Tensor]


class PureModel(CausalModel):
    """A causal model whose `apply` maps `(weights, batch, state)` to the outputs and next state.

    `apply` reads and writes no variable, and takes its dropout masks from the batch. So it can be
    differentiated by its arguments, tried at other weights, or run twice with the same result.

    Args:
        model: The Keras model.
        purpose: What the model is needed for, such as "RTRL". Error messages start with it.
        training: The mode in which `apply` runs by default.
        allow_batch_statistics: Whether `BatchNormalization` may train. That is right only if the
            whole batch runs together, and each window just once, as in truncated `fit`.
        substitution: A function that gives the layer to call in place of each of the model's.

    Attributes:
        variables: All the model's weights. An argument named `weights` holds their values.
        trainable: The trainable ones among them. Gradients are in this order.
        moving_statistics: The moving means and variances that a window changes.
        penalties: The activity regularisers, which the objective adds to the loss.
        random_rules: The calls that sample noise by themselves in training, out of our control.
        has_summaries: Whether an output or a penalised signal has no time axis, as a last state.
        dtype: The dtype of influences and of sums over time, float32 or float64.
        use_xla: Whether XLA may compile the model.

    Raises:
        ValueError: If the model is not causal, or cannot be trained window by window.
    """

    substitutes_stock_layers = False  # Training would not save a substitute's dropout seeds.
    runs_hop_by_hop = False  # The method `hop_by_hop` sets it on a copy.

    def __init__(
        self,
        model: keras.Model,
        purpose: str,
        training: bool = True,
        allow_batch_statistics: bool = False,
        substitution: Substitution | None = None,
    ) -> None:
        # The base class calls `_verify`, which uses these four.
        self.training = training
        self._allow_batch_statistics = allow_batch_statistics
        self.moving_statistics: list[keras.Variable] = []
        self.random_rules: list[StreamRule] = []
        super().__init__(model, purpose, substitution)

        self.variables = model.weights
        self.trainable = model.trainable_weights
        has_float64 = any(variable.dtype == "float64" for variable in self.variables)
        self.dtype = tf.float64 if has_float64 else tf.float32
        layers = _compat.sublayers(model)
        self.use_xla = self.unroll_policy.xla and all(layer.supports_jit for layer in layers)

        requirements.check_activity_regularizers(model, self.rules, purpose, substitution)
        self.penalties: list[ActivityPenalty] = []
        self._expected_layer_losses = 0  # Keras adds one for each penalised call of a layer.
        for rule in self.rules:
            if isinstance(rule.operation, keras.Layer) and rule.operation.activity_regularizer:
                regularizer = rule.operation.activity_regularizer
                outputs = rule.call.outputs
                self.penalties += [ActivityPenalty(y, regularizer) for y in outputs]
                if rule.calls_layer:
                    self._expected_layer_losses += len(outputs)
        self.has_summaries = not all(signal.is_sequence for signal in self._loss_signals())

    def apply(
        self,
        weights: Values,
        batch: Batch,
        state: State,
        training: bool | None = None,
        transitions: Transitions = None,
    ) -> ChunkResult:
        """Run the model on some time steps with the given weights.

        Args:
            weights: The value of each of `variables`.
            batch: The inputs, masks and noise samples, each `(batch, time, ...)`.
            state: The state before the first time step, as `(batch, size)` tensors.
            training: Whether to run in training mode. None means `self.training`.
            transitions: A list to which each cell appends its inputs and states.

        Returns:
            The outputs, the next state, and the change in each of `moving_statistics`.

        Raises:
            ValueError: If a layer calls `add_loss`.
        """
        if training is None:
            training = self.training
        if self.runs_hop_by_hop and batch.mask.shape[1] > 1:
            return self._apply_hop_by_hop(weights, batch, state, training)

        # In this scope each variable reads as its value in `weights`, and assignments are local.
        values = zip(self.variables, weights, strict=True)
        with _compat.StatelessScope(values, collect_losses=True) as scope:
            statistics = self.moving_statistics
            before = [tf.convert_to_tensor(variable.value) for variable in statistics]
            result = self(batch, state, training=training, transitions=transitions)
            changes = [v.value - old for v, old in zip(statistics, before, strict=True)]
        if len(scope.losses) > self._expected_layer_losses:
            raise ValueError(
                f"{self.purpose} needs a loss that splits over time, but a layer of this model "
                "calls `add_loss`. Make that loss an output of the model, or train by BPTT."
            )
        return result._replace(statistics=changes)

    def read_weights(self) -> Values:
        """Return the present value of each of `variables`."""
        return [tf.convert_to_tensor(variable.value) for variable in self.variables]

    def select_trainable(self, weights: Values) -> Values:
        """Return the values of the `trainable` weights, from those of all `variables`."""
        by_id = dict(zip(map(id, self.variables), weights, strict=True))
        return [by_id[id(variable)] for variable in self.trainable]

    def replace_trainable(self, weights: Values, trainable: Values) -> Values:
        """Return the values of all `variables`, with new ones for the `trainable` weights."""
        by_id = dict(zip(map(id, self.trainable), trainable, strict=True))
        return [by_id.get(id(v), old) for v, old in zip(self.variables, weights, strict=True)]

    def fold_outputs(self, outputs: Tensors, hops: int) -> Tensors:
        """Return the outputs in the layout of a `Batch`, each `(batch, hops, ...)`.

        An output with several time steps in a hop gets an axis for them. An output without a time
        axis is repeated at each hop.
        """
        folded = []
        for signal, y in zip(self.graph.outputs, outputs, strict=True):
            if signal.is_sequence:
                fold = partial(self.clock.fold, timing=signal.timing)
                folded.append(_compat.map_with_mask(y, fold))
            else:
                folded.append(tf.repeat(y[:, None], hops, 1))
        return folded

    def hop_by_hop(self) -> Self:
        """Return a copy whose `apply` loops over single hops.

        It is needed if an input without a time axis, such as a set point, changes within a batch.
        """
        model = copy(self)
        model.runs_hop_by_hop = True
        return model

    def cells(self) -> list[Cell]:
        """Return the cells that the model's recurrent layers run."""
        return [cell for rule in self.rules for cell, _ in rule_cells(rule)]

    def has_feedthrough(self) -> bool:
        """Return whether the input at a masked time step can reach an output.

        A recurrent layer stops it, because that repeats its last output at a masked time step.
        """
        reached = set(self.graph.inputs)
        for rule in self.rules:
            is_recurrent = isinstance(rule.operation, Recurrent) and not rule.calls_layer
            if is_recurrent and rule.state_sizes:
                continue
            if reached.intersection(rule.call.inputs):
                reached.update(rule.call.outputs)
        return bool(reached.intersection(self.graph.outputs))

    def state_weight_indices(self) -> list[int]:
        """Return the indices of the `trainable` weights on which the state depends."""
        feeds_state: set[Signal] = set()
        weight_ids: set[int] = set()
        for rule in reversed(self.rules):
            if rule.state_sizes or feeds_state.intersection(rule.call.outputs):
                feeds_state.update(rule.call.inputs)
                weight_ids |= requirements.weights_read(rule, self.trainable)
        return [i for i, variable in enumerate(self.trainable) if id(variable) in weight_ids]

    def _loss_signals(self) -> list[Signal]:
        """Return each signal that the loss may read: the outputs, and the penalised ones."""
        penalised = [penalty.signal for penalty in self.penalties]
        return list(dict.fromkeys([*self.graph.outputs, *penalised]))

    def _apply_hop_by_hop(
        self, weights: Values, batch: Batch, state: State, training: bool
    ) -> ChunkResult:
        """Do what `apply` does, in a loop. The result holds only the signals of the loss."""
        signals = self._loss_signals()
        has_mask: dict[Signal, bool] = {}  # It is filled in when the loop's body is traced.

        def run_hop(state: State, hop: Batch) -> tuple[State, Tensors]:
            result = self.apply(weights, hop, state, training=training)
            values, full_masks = [], []
            for signal in signals:
                y = result.tensors[signal]
                mask = _compat.get_mask(y) if signal.is_sequence else None
                has_mask[signal] = mask is not None
                values.append(y if signal.is_sequence else y[:, None])
                full_masks.append(masks.materialize(mask, values[-1]))
            return result.state, values + full_masks

        hops_seen = self.hops_seen(state)
        hops = batch.without_targets().map(lambda x: split_time(x, 1))
        dtypes = [signal.dtype for signal in signals] + [tf.bool] * len(signals)
        state, stacked = scan(run_hop, state, hops, dtypes, taped=True)
        joined = [join_time(x) for x in stacked]

        batch_size, hop_count = batch.mask.shape
        tensors = {}
        for i, signal in enumerate(signals):
            y = joined[i]
            steps_per_hop = self.clock.steps_per_hop(signal.timing) if signal.is_sequence else 1
            y.set_shape([batch_size, hop_count * steps_per_hop, *y.shape[2:]])
            if not signal.is_sequence:
                y = masks.first_valid_step(y, _summary_steps(batch))
            mask = joined[len(signals) + i] if has_mask[signal] else None
            tensors[signal] = _compat.set_mask(y, mask)
        outputs = [tensors[signal] for signal in self.graph.outputs]
        return ChunkResult(outputs, state, tensors, hops_seen)

    def _verify(self, model: keras.Model) -> None:
        """Check that each call can be trained, and compare this model with Keras's in each mode."""
        for rule in self.rules:
            if not (isinstance(rule.operation, keras.Layer) and rule.training(self.training)):
                continue
            if (
                self._allow_batch_statistics
                and isinstance(rule, NormalizationRule)
                and rule.updates_statistics(self.training)
            ):
                self._add_moving_statistics(rule.operation)
            else:
                requirements.check_replayable(rule, self.purpose)
        self._verify_in_mode(model, training=False)
        if self.training:
            self.random_rules = self._verify_in_mode(model, training=True)

    def _add_moving_statistics(self, layer: keras.Layer) -> None:
        known = set(map(id, self.moving_statistics))  # A shared layer has several calls.
        self.moving_statistics += [v for v in layer.non_trainable_weights if id(v) not in known]


def _summary_steps(batch: Batch) -> tf.Tensor:
    """Flag the hop, `(batch, time)`, at which to read a value that has no time axis.

    It is the hop at which that value is scored, or else the batch element's last valid one.
    """
    scored = batch.last_steps[0] if batch.last_steps else masks.last_step_mask(batch.mask)
    is_scored = tf.reduce_any(scored, axis=1, keepdims=True)
    return masks.last_step_mask(scored | (batch.mask & ~is_scored))
