"""`compile`, `fit` and the steps of a model, which leave the gradient to the compiled method."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data
from keras_rnnbook.engines import policy_for, use_policy
from keras_rnnbook.gradients import BPTT, GradientMethod, methods
from keras_rnnbook.graph import with_feature_axis
from keras_rnnbook.graph.masking import assert_model_ids, check_integer_inputs
from keras_rnnbook.training import class_weights, ctc, losses, replicas
from keras_rnnbook.training.compilation import CompileState, compile_state, set_compile_state
from keras_rnnbook.training.custom_loss import compute_checked_loss
from keras_rnnbook.training.metrics import update_metrics
from keras_rnnbook.training.pairing import pair_targets
from keras_rnnbook.training.sequence_losses import compute_compiled_losses
from keras_rnnbook.training.storing import StoringMixin
from keras_rnnbook.training.targets import UnsplitLossError
from keras_rnnbook.training.windowed_fit import (
    WindowedEvaluation,
    WindowedFit,
    make_pure_model,
    window_size,
)

Logs = dict[str, tf.Tensor]


class Trainer(_compat.TrainerHooks, StoringMixin):
    """The methods that `rb.Sequential` and `rb.Model` add to a Keras model, or override.

    Untruncated BPTT differentiates the model's own `call`, as Keras does. Every other gradient
    method is *windowed*, and hands each batch to a `WindowedFit`.
    """

    _gradient: GradientMethod = BPTT()
    predict_function: Any

    @property
    def gradient(self) -> GradientMethod:
        """The gradient method that the model is compiled with."""
        return self._gradient

    def compile(
        self,
        *args: Any,
        gradient: str | GradientMethod = "bptt",
        missing: Literal["value", "step"] = "value",
        **kwargs: Any,
    ) -> None:
        """Configure the model for training, as in Keras, and choose how it computes gradients.

        By default XLA compiles the time loops. `jit_compile=True` compiles the whole step, and
        `jit_compile=False` turns XLA off, also in the model's streams and learners.

        `jit_compile` reads False after "auto", as that attribute means the whole step.

        A target has its output's shape, or lacks a last axis that has size 1 or holds classes. Only
        a loss of your own may take a last axis of another size, as for quantiles. `missing="value"`
        needs a loss that is a sum over a time step's values. Without sample weights and
        `jit_compile=True`, one that reduces all values to a number will do too. Any other drops the
        whole time step, and warns.

        A loss that looks across time steps, or weighs them by position, trains by untruncated BPTT.
        It gets the sequences without their padding, unless it takes only one length. A metric that
        looks across time steps gets them so too. Under `jit_compile=True`, whatever looks across
        masked time steps is refused. A loss is judged by trying it, on up to 16,384 time steps.

        Args:
            *args: The arguments of Keras's `compile`, starting with the optimiser and the loss.
            gradient: "bptt", "rtrl", "snap1", or a method with options, such as `rb.BPTT(20)`.
            missing: Whether a NaN in a target drops just that "value", or its whole time "step".
            **kwargs: The keywords of Keras's `compile`.

        Raises:
            ValueError: If `gradient` or `missing` is unknown, or the method cannot train the model.
        """
        _checks.choice("missing", missing, ("step", "value"))
        method = methods.resolve(gradient)
        can_be_traced = self.built and not isinstance(self, keras.Sequential)
        if method != BPTT() and (_compat.graph_of(self) or can_be_traced):
            # These raise now what would otherwise come up only in `fit`.
            influence = method.make_influence(make_pure_model(self, method))
            influence.check_memory(1)
        super().compile(*args, **kwargs)
        self._gradient = method
        state = CompileState(missing)
        with self.distribute_strategy.scope():
            state.discarded = keras.metrics.Sum("discarded", "float64")
        set_compile_state(self, state)

    def compute_mask(self, inputs: Data, previous_mask: Data) -> None:
        """Return None, because `call` has already attached the masks to its outputs."""

    def fit(self, x: Data = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as in Keras. Class weights apply to each label, also if every time step has one."""
        bound = inspect.signature(super().fit).bind_partial(self._read_inputs(x), *args, **kwargs)
        if isinstance(x, tf.data.Dataset):
            bound.arguments.setdefault("shuffle", False)  # Keras would warn that it cannot shuffle.
        with (
            compile_state(self).reporting_discarded(),
            class_weights.weighing_each_step(self, bound.arguments),
        ):
            return super().fit(*bound.args, **bound.kwargs)

    def train_on_batch(
        self,
        x: Data,
        y: Data = None,
        sample_weight: Data = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Train on one batch as in Keras, with class weights as in `fit`."""
        if class_weight:
            rank = class_weights.output_rank(self, x)
            if rank > 2:
                table = class_weights.read_class_weight(class_weight)
                batch = x, y, sample_weight
                _, _, sample_weight = class_weights.add_sample_weights(batch, table, rank)
                class_weight = None
        with compile_state(self).reporting_discarded():
            return super().train_on_batch(x, y, sample_weight, class_weight, return_dict)

    def evaluate(self, x: Data = None, *args: Any, **kwargs: Any) -> Any:
        with compile_state(self).reporting_discarded():
            return super().evaluate(self._read_inputs(x), *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with compile_state(self).reporting_discarded():
            return super().test_on_batch(*args, **kwargs)

    def reset_metrics(self) -> None:
        compile_state(self).report_discarded()  # This warns after the first epoch, not the last.
        super().reset_metrics()

    def predict(self, x: Data, *args: Any, **kwargs: Any) -> Any:
        """Predict as in Keras, but return dense arrays for batches of different lengths too."""

        def to_dense(y: Data) -> Data:
            # Keras joins such batches into a ragged tensor, whose padding would pass for steps.
            return y.to_tensor().numpy() if isinstance(y, tf.RaggedTensor) else y

        outputs = super().predict(self._read_inputs(x), *args, **kwargs)
        return keras.tree.map_structure(to_dense, outputs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Export as in Keras, unless a layer is stateful."""
        for layer in _compat.sublayers(self):
            if getattr(layer, "stateful", False):
                raise ValueError(
                    f"{_checks.describe(layer)} is stateful, and `export` would hide its state in "
                    "the file. Use `rb.export.to_onnx(..., streaming=True)` or "
                    "`rb.export.to_saved_model`."
                )
        return super().export(*args, **kwargs)

    def train_step(self, data: Data) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))
        if not self.built:
            self(x, training=False)
        if not self.trainable_weights:
            _checks.warn("The model does not have any trainable weights.")
            return self.test_step(data)

        with use_policy(policy_for(self)):
            if self._is_windowed():
                # Freezing a layer or replacing the optimiser calls for a new step.
                key = self.optimizer, *map(id, self.trainable_weights)
                step = compile_state(self).get(key, partial(WindowedFit, self))
                return self._run_windowed(step, x, y, sample_weight)
            loss, y_pred = self._backpropagate(x, y, sample_weight)
        self._record_loss(loss, x, y, y_pred)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def test_step(self, data: Data) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))
        with use_policy(policy_for(self)):
            if self._is_windowed() and self.built and _may_exceed(x, window_size(self._gradient)):
                # If the loss does not split, `fit` says so. Here whole sequences will do.
                with suppress(UnsplitLossError):
                    step = compile_state(self).get("evaluation", partial(WindowedEvaluation, self))
                    return self._run_windowed(step, x, y, sample_weight)
            y_pred = self(x, training=False)
        loss = compute_checked_loss(self, x, y, y_pred, sample_weight, training=False)
        self._record_loss(loss, x, y, y_pred)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def predict_step(self, data: Data) -> Data:
        with use_policy(policy_for(self)):
            return super().predict_step(data if self.jit_compile else self._check_batch(data))

    def make_predict_function(self, force: bool = False) -> None:
        if self.predict_function is not None and not force:
            return
        super().make_predict_function(force)
        if self.jit_compile:  # The checks must run outside the step that XLA compiles.
            predict = self.predict_function
            check = _compat.function(self._check_batch, reduce_retracing=True)
            self.predict_function = lambda batches: predict([check(batch) for batch in batches])

    def compute_loss(
        self,
        x: Data = None,
        y: Data = None,
        y_pred: Data = None,
        sample_weight: Data = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Return the loss as in Keras, but without masked time steps and NaN targets."""
        pairing = pair_targets(self, y, y_pred, sample_weight)
        if pairing is None or not pairing.terms:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        outputs = keras.tree.flatten(y_pred)
        if self.jit_compile and any(
            ctc.is_like_ctc(t.loss, outputs[t.output]) for t in pairing.terms
        ):
            compile_state(self).has_ctc_loss = True

        # They must be read before the replicas meet, when another one would overwrite them.
        layer_losses = self.losses
        fraction = replicas.batch_fraction(keras.ops.shape(outputs[0])[0])
        penalties = [penalty * tf.cast(fraction, penalty.dtype) for penalty in layer_losses]
        return losses.add_losses(compute_compiled_losses(pairing, y_pred) + penalties)

    def compute_metrics(self, x: Data, y: Data, y_pred: Data, sample_weight: Data = None) -> Logs:
        """Update the metrics as in Keras, but without masked time steps and NaN targets."""
        if _compat.has_metrics(self):
            pairing = pair_targets(self, y, y_pred, sample_weight)
            if pairing is None:
                return super().compute_metrics(x, y, y_pred, sample_weight)
            update_metrics(self, pairing, y_pred)
        return self.get_metrics_result()

    def _is_windowed(self) -> bool:
        return self._gradient != BPTT()

    def _backpropagate(self, x: Data, y: Data, sample_weight: Data) -> tuple[tf.Tensor, Data]:
        """Make one update by untruncated BPTT, and return the loss and the predictions."""
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = compute_checked_loss(self, x, y, y_pred, sample_weight, training=True)
            scaled_loss = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled_loss, self.trainable_weights)
        _compat.apply_across_replicas(self.optimizer, gradients, self.trainable_weights)
        return loss, y_pred

    def _run_windowed(
        self, step: WindowedFit | WindowedEvaluation, x: Data, y: Data, sample_weight: Data
    ) -> Logs:
        """Work through a batch window by window, and return the logs."""
        loss, y_pred = step(x, y, sample_weight)
        if y_pred is None:  # The windows have updated the metrics.
            self._record_loss(loss, x, y, step.symbolic_outputs)
            return self.get_metrics_result()
        self._record_loss(loss, x, y, y_pred)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _record_loss(self, loss: tf.Tensor, x: Data, y: Data, y_pred: Data) -> None:
        """Add a batch's loss to the logs, and count the target values that it has discarded."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        first_input = next(tensor for tensor in keras.tree.flatten(x) if tensor is not None)
        losses.track_loss(tracker, loss, tf.shape(first_input)[0])
        pairing = pair_targets(self, y, y_pred, None)
        if pairing is None:
            return
        outputs = keras.tree.flatten(y_pred)
        for term in pairing.terms:
            count = losses.count_discarded(term, pairing.targets[term.output], outputs[term.output])
            compile_state(self).add_discarded(count)

    # `_compat.TrainerHooks` calls the next four around each step, outside XLA.

    def _complete_batch(self, data: Data) -> Data:
        """Return a batch as `call` and the losses take it. A subclass may derive inputs here."""
        return data

    def _add_class_weights(self, data: Data) -> Data:
        """Return a training batch with the class weights of the running `fit` as sample weights."""
        class_weight = compile_state(self).class_weight
        if class_weight is None:
            return data
        x, _, _ = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))
        rank = class_weights.output_rank(self, x)
        return class_weights.add_sample_weights(data, class_weight, rank)

    def _check_batch(self, data: Data) -> Data:
        """Return the batch, tied to the assertions on token ids that XLA would drop."""
        x, _, _ = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))
        check_integer_inputs(self, x)
        assertions = assert_model_ids(self, x)
        if not assertions:
            return data
        with tf.control_dependencies(assertions):
            return keras.tree.map_structure(
                lambda x: tf.identity(x) if isinstance(x, tf.Tensor) else x, data
            )

    def _check_logs(self, logs: Any) -> Logs:
        """Return the logs, tied to an assertion against the NaN that bad CTC labels give in XLA."""
        if not compile_state(self).has_ctc_loss:
            return logs
        message = f"{ctc.LABEL_RULE} Received a loss of NaN."
        assertion = tf.debugging.Assert(~tf.math.is_nan(logs["loss"]), [message])
        with tf.control_dependencies([assertion]):
            return keras.tree.map_structure(tf.identity, logs)

    def _read_inputs(self, x: Any) -> Data:
        """Return the `x` of `fit`, `evaluate` or `predict` in a form that Keras does not mistake.

        Keras takes a list of sequences for a list of inputs, and then fails far from the cause.
        """
        graph = _compat.graph_of(self)
        has_one_input = len(graph.inputs) == 1 if graph else isinstance(self, keras.Sequential)
        is_sequence_list = has_one_input and isinstance(x, list | tuple) and len(x) > 1
        is_object_array = isinstance(x, np.ndarray) and x.dtype == object
        if (is_sequence_list or is_object_array) and len({np.shape(s)[:1] for s in x}) > 1:
            raise ValueError(
                "Expected sequences of one length. Received a list of unequal ones. Pass "
                "`rb.batches(x, y)` or `rb.pad(x)`, and mask with `rb.layers.MaskNaN()` or "
                "`Embedding(mask_zero=True)`."
            )
        if is_sequence_list:
            x = np.asarray(x)
        if has_one_input and isinstance(x, np.ndarray) and x.ndim == 2:
            check_integer_inputs(self, x)
            if graph:
                return with_feature_axis(x, graph.inputs[0].shape)
        return x


def _may_exceed(x: Data, length: int) -> bool:
    """Return whether an input may have more time steps than `length`."""
    sequences = [a for a in keras.tree.flatten(x) if a is not None and len(a.shape) > 1]
    return any(a.shape[1] is None or a.shape[1] > length for a in sequences)
