"""`train_step`, which keeps Keras's books and leaves the rest to the gradient method."""

import inspect
from contextlib import suppress
from typing import Any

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
from keras_rnnbook.training.custom_loss import checked_loss
from keras_rnnbook.training.metrics import update_metrics
from keras_rnnbook.training.storing import Storing
from keras_rnnbook.training.targets import UnsplitLossError
from keras_rnnbook.training.windowed_fit import (
    WindowedEvaluation,
    WindowedFit,
    pure_for_fit,
    window_size,
)

Logs = dict[str, tf.Tensor]


class Trainer(_compat.TrainerHooks, Storing):
    """What `rb.Sequential` and `rb.Model` add to a Keras model."""

    _gradient: GradientMethod = BPTT()
    predict_function: Any

    @property
    def gradient(self) -> GradientMethod:
        """The compiled gradient method."""
        return self._gradient

    def compile(
        self,
        *args: Any,
        gradient: str | GradientMethod = "bptt",
        missing: str = "value",
        **kwargs: Any,
    ) -> None:
        """As in Keras. XLA compiles the time loops; `jit_compile=True` compiles the whole step.

        `jit_compile=False` turns XLA off, also in the model's streams and learners.

        Args:
            gradient: "bptt", "rtrl", "snap1", or a method with options.
            missing: A NaN in a target drops just that "value", or its whole "step".
        """
        _checks.choice("missing", missing, ("step", "value"))
        method, graph = methods.resolve(gradient), _compat.graph_of(self)
        if method != BPTT() and (graph or (self.built and not isinstance(self, keras.Sequential))):
            method.influence(pure_for_fit(self, method)).check_memory(1)
        super().compile(*args, **kwargs)
        self._gradient, books = method, set_compile_state(self, CompileState(missing))
        with self.distribute_strategy.scope():
            books.discarded = keras.metrics.Sum("discarded", "float64")

    def compute_mask(self, inputs: Data, previous_mask: Data) -> None:
        """Its outputs leave `call` with their masks."""

    def fit(self, x: Data = None, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().fit).bind_partial(self._dense(x), *args, **kwargs)
        if isinstance(x, tf.data.Dataset):
            given.arguments.setdefault("shuffle", False)  # It orders itself; Keras would warn.
        with compile_state(self).reporting(), class_weights.weighing(self, given.arguments):
            return super().fit(*given.args, **given.kwargs)

    def train_on_batch(
        self,
        x: Data,
        y: Data = None,
        sample_weight: Data = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        if class_weight and (rank := class_weights.output_rank(self, x)) > 2:
            table = class_weights.checked_table(class_weight)
            sample_weight = class_weights.weighted((x, y, sample_weight), table, rank)[2]
            class_weight = None
        with compile_state(self).reporting():
            return super().train_on_batch(x, y, sample_weight, class_weight, return_dict)

    def evaluate(self, x: Data = None, *args: Any, **kwargs: Any) -> Any:
        with compile_state(self).reporting():
            return super().evaluate(self._dense(x), *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with compile_state(self).reporting():
            return super().test_on_batch(*args, **kwargs)

    def reset_metrics(self) -> None:
        compile_state(self).report_discarded()  # after the first epoch, not only after the last
        super().reset_metrics()

    def predict(self, x: Data, *args: Any, **kwargs: Any) -> Any:
        # Keras joins batches of different lengths raggedly, so that padding would pass for steps.
        return keras.tree.map_structure(
            lambda y: y.to_tensor().numpy() if isinstance(y, tf.RaggedTensor) else y,
            super().predict(self._dense(x), *args, **kwargs),
        )

    def export(self, *args: Any, **kwargs: Any) -> Any:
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
            if self._gradient == BPTT():
                loss, y_pred = self._backpropagate(x, y, sample_weight)
            else:
                loss, y_pred = _windowed(self)(x, y, sample_weight)
                return self._report(loss, x, y, y_pred, sample_weight, _windowed(self).outputs)
        return self._report(loss, x, y, y_pred, sample_weight)

    def test_step(self, data: Data) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))
        with use_policy(policy_for(self)):
            if self._gradient != BPTT() and self.built and _is_long(x, window_size(self._gradient)):
                # If its loss does not split, `fit` says so. Here whole sequences will do.
                with suppress(UnsplitLossError):
                    evaluation = compile_state(self).get(
                        "evaluation", lambda: WindowedEvaluation(self)
                    )
                    loss, y_pred = evaluation(x, y, sample_weight)
                    return self._report(loss, x, y, y_pred, sample_weight, evaluation.outputs)
            y_pred = self(x, training=False)
        loss = checked_loss(self, x, y, y_pred, sample_weight, training=False)
        return self._report(loss, x, y, y_pred, sample_weight)

    def predict_step(self, data: Data) -> Data:
        with use_policy(policy_for(self)):
            return super().predict_step(data if self.jit_compile else self._check_batch(data))

    def make_predict_function(self, force: bool = False) -> None:
        if self.predict_function is None or force:
            super().make_predict_function(force)
            if self.jit_compile:
                run = self.predict_function
                checked = _compat.function(self._check_batch, reduce_retracing=True)
                self.predict_function = lambda data: run(list(map(checked, data)))

    def compute_loss(
        self,
        x: Data = None,
        y: Data = None,
        y_pred: Data = None,
        sample_weight: Data = None,
        training: bool = True,
    ) -> tf.Tensor:
        """As in Keras, but a masked step or a NaN target gives no loss, whatever it holds."""
        pairing = losses.pair(self, y, y_pred, sample_weight)
        if pairing is None or not pairing.terms:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        outputs = keras.tree.flatten(y_pred)
        if self.jit_compile:
            aligns = (ctc.reads_labels(term.loss, outputs[term.output]) for term in pairing.terms)
            compile_state(self).aligns |= any(aligns)
        own = self.losses  # before another replica has its turn, and overwrites them
        share = replicas.share(keras.ops.shape(outputs[0])[0])
        penalties = [penalty * tf.cast(share, penalty.dtype) for penalty in own]
        return losses.total(losses.compiled_loss(pairing, y_pred) + penalties)

    def compute_metrics(self, x: Data, y: Data, y_pred: Data, sample_weight: Data = None) -> Logs:
        if _compat.has_metrics(self):
            pairing = losses.pair(self, y, y_pred, sample_weight)
            if pairing is None:
                return super().compute_metrics(x, y, y_pred, sample_weight)
            update_metrics(self, pairing, y_pred)
        return self.get_metrics_result()

    def _backpropagate(self, x: Data, y: Data, weights: Data) -> tuple[tf.Tensor, Data]:
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = checked_loss(self, x, y, y_pred, weights, training=True)
            scaled = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self.trainable_weights)
        _compat.apply_across_replicas(self.optimizer, gradients, self.trainable_weights)
        return loss, y_pred

    def _report(
        self,
        loss: tf.Tensor,
        x: Data,
        y: Data,
        y_pred: Data,
        sample_weight: Data,
        like: Data = None,
    ) -> Logs:
        """Without predictions, windows have seen to the metrics, and `like` has their shapes."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        batch = tf.shape(next(part for part in keras.tree.flatten(x) if part is not None))[0]
        losses.track(tracker, loss, batch)
        outputs = y_pred if keras.tree.flatten(y_pred) else like
        if pairing := losses.pair(self, y, outputs, None):
            for term in pairing.terms:
                output = keras.tree.flatten(outputs)[term.output]
                target = pairing.targets[term.output]
                compile_state(self).count_discarded(losses.discarded(term, target, output))
        if outputs is like and not _checks.is_user_defined(self.compute_metrics):
            return self.get_metrics_result()
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _add_class_weights(self, data: Data) -> Data:
        if (table := compile_state(self).class_weight) is None:
            return data
        x = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))[0]
        return class_weights.weighted(data, table, class_weights.output_rank(self, x))

    def _complete_batch(self, data: Data) -> Data:
        return data

    def _check_batch(self, data: Data) -> Data:
        """XLA would drop the checks of token ids from a compiled step."""
        x = keras.utils.unpack_x_y_sample_weight(self._complete_batch(data))[0]
        check_integer_inputs(self, x)
        if not (checks := assert_model_ids(self, x)):
            return data
        with tf.control_dependencies(checks):
            return keras.tree.map_structure(
                lambda x: tf.identity(x) if isinstance(x, tf.Tensor) else x, data
            )

    def _check_logs(self, logs: Any) -> Any:
        """Inside XLA, wrong CTC labels give no gradient and a loss of NaN."""
        if not compile_state(self).aligns:
            return logs
        message = f"{ctc.LABEL_RULE} Received a loss of NaN."
        check = tf.debugging.Assert(~tf.math.is_nan(logs["loss"]), [message])
        with tf.control_dependencies([check]):
            return keras.tree.map_structure(tf.identity, logs)

    def _dense(self, x: Any) -> Any:
        """Keras takes a list of sequences for a list of inputs, and fails far from the cause."""
        graph = _compat.graph_of(self)
        single = len(graph.inputs) == 1 if graph else isinstance(self, keras.Sequential)
        listed = single and isinstance(x, list | tuple) and len(x) > 1
        objects = isinstance(x, np.ndarray) and x.dtype == object
        if (listed or objects) and len({np.shape(item)[:1] for item in x}) > 1:
            raise ValueError(
                "Expected sequences of one length. Received a list of unequal ones. Pass "
                "`rb.batches(x, y)` or `rb.pad(x)`, and mask with `rb.layers.MaskNaN()` or "
                "`Embedding(mask_zero=True)`."
            )
        x = np.asarray(x) if listed else x
        flat = single and isinstance(x, np.ndarray) and x.ndim == 2
        check_integer_inputs(self, x if flat else None)
        return with_feature_axis(x, graph.inputs[0].shape) if graph and flat else x


def _is_long(x: Data, window: int) -> bool:
    """Whether a sequence may be longer than one window."""
    lengths = [a.shape[1] for a in keras.tree.flatten(x) if a is not None and len(a.shape) > 1]
    return any(n is None or n > window for n in lengths)


def _windowed(model: Trainer) -> WindowedFit:
    key = model.optimizer, *map(id, model.trainable_weights)
    return compile_state(model).get(key, lambda: WindowedFit(model))
