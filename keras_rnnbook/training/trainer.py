"""`train_step`, which keeps Keras's books and leaves the rest to the gradient method."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files
from keras_rnnbook._types import Config, Data
from keras_rnnbook.engines import COMPILED, using
from keras_rnnbook.gradients import BPTT, Method, PureModel, methods
from keras_rnnbook.graph import Graph, vocabulary, with_feature_axis
from keras_rnnbook.training import losses, replicas
from keras_rnnbook.training.fitting import WindowedFit

Logs = dict[str, tf.Tensor]
_Base: Any = keras.Model if TYPE_CHECKING else object


class Trainer(_compat.TrainerHooks, _Base):
    """What `rb.Sequential` and `rb.Model` add to a Keras model."""

    _gradient: Method = BPTT()
    predict_function: Callable[[list[Data]], Data]

    @property
    def gradient(self) -> Method:
        """The compiled gradient method."""
        return self._gradient

    def compile(self, *args: Any, gradient: str | Method = "bptt", **kwargs: Any) -> None:
        """As in Keras, with `gradient`: "bptt", "rtrl", "snap1", or a method with options.

        By default XLA compiles the time loops; `jit_compile=True` compiles the whole step.
        """
        method, graph = methods.resolve(gradient), _compat.graph_of(self)
        if method != BPTT() and (graph or not isinstance(self, keras.Sequential)):
            method.influence(PureModel(self, method.name)).check_memory(1)
        # Under a compiled step every new length would compile again.
        if graph and any(None in x.shape[1:] for x in graph.inputs) and len(args) < 8:
            kwargs["jit_compile"] = kwargs.get("jit_compile", False) not in ("auto", False, None)
        super().compile(*args, **kwargs)
        self._gradient, self._fits = method, _compat.Cache()

    def get_compile_config(self) -> Config:
        config = super().get_compile_config()
        return config and config | {"gradient": keras.saving.serialize_keras_object(self._gradient)}

    def compile_from_config(self, config: Config) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def fit(self, x: Data = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, tf.data.Dataset) and len(args) < 7:
            kwargs.setdefault("shuffle", False)  # A dataset orders itself; Keras would warn.
        return super().fit(self._dense(x), *args, **kwargs)

    def evaluate(self, x: Data = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._dense(x), *args, **kwargs)

    def predict(self, x: Data, *args: Any, **kwargs: Any) -> Any:
        # Keras joins batches of different lengths raggedly, so that padding would pass for steps.
        return keras.tree.map_structure(
            lambda y: y.to_tensor().numpy() if isinstance(y, tf.RaggedTensor) else y,
            super().predict(self._dense(x), *args, **kwargs),
        )

    def save(
        self, filepath: _files.PathLike, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras, but a local file is replaced only once the new one is whole."""
        if self.built and getattr(self, "optimizer", None) and not self.optimizer.built:
            with self.distribute_strategy.scope():  # Loading expects the optimiser's variables.
                self.optimizer.build(self.trainable_variables)
        if not overwrite or "://" in str(filepath) or not str(filepath).endswith(".keras"):
            return super().save(filepath, overwrite, *args, **kwargs)
        with _files.replacing(filepath) as draft:
            return super().save(draft, overwrite, *args, **kwargs)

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
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._completed(data))
        if not self.built:
            self(x, training=False)
        if not self.trainable_weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=1)
            return self.test_step(data)
        with using(COMPILED):
            if self._gradient == BPTT():
                loss, y_pred = self._backpropagate(x, y, sample_weight)
            else:
                key = self.optimizer, *map(id, self.trainable_weights)
                loss, y_pred = self._fits.get(key, lambda: WindowedFit(self))(x, y, sample_weight)
        return self._report(loss, x, y, y_pred, sample_weight)

    def test_step(self, data: Data) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._completed(data))
        with using(COMPILED):
            y_pred = self(x, training=False)
        loss = _compat.compute_loss(self, x, y, y_pred, sample_weight, training=False)
        return self._report(loss, x, y, y_pred, sample_weight)

    def predict_step(self, data: Data) -> Data:
        with using(COMPILED):
            return super().predict_step(data if self.jit_compile else self._checked_batch(data))

    def make_predict_function(self, force: bool = False) -> None:
        if self.predict_function is None or force:
            super().make_predict_function(force)
            if self.jit_compile:
                run = self.predict_function
                self.predict_function = lambda data: run(list(map(self._checked_batch, data)))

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
        penalties = [penalty / replicas.count() for penalty in self.losses]
        return losses.total(losses.compiled_loss(pairing, y_pred) + penalties)

    def compute_metrics(self, x: Data, y: Data, y_pred: Data, sample_weight: Data = None) -> Logs:
        if _compat.has_metrics(self):
            pairing = losses.pair(self, y, y_pred, sample_weight)
            if pairing is None:
                return super().compute_metrics(x, y, y_pred, sample_weight)
            losses.update_metrics(self, pairing, y_pred)
        return self.get_metrics_result()

    def _backpropagate(self, x: Data, y: Data, weights: Data) -> tuple[tf.Tensor, Data]:
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = _compat.compute_loss(self, x, y, y_pred, weights, training=True)
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        return loss, y_pred

    def _report(self, loss: tf.Tensor, x: Data, y: Data, y_pred: Data, sample_weight: Data) -> Logs:
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        batch = tf.shape(next(part for part in keras.tree.flatten(x) if part is not None))[0]
        losses.track(tracker, loss, batch)
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def _completed(self, data: Data) -> Data:
        return data

    def _checked_batch(self, data: Data) -> Data:
        """XLA clamps a token id that is out of range, and Keras wraps a negative one."""
        if _compat.graph_of(self) is None:
            return data
        graph = Graph(self, "Training")
        sizes = list(map(vocabulary, graph.inputs))
        if not any(sizes):
            return data
        x = keras.utils.unpack_x_y_sample_weight(self._completed(data))[0]
        checks = []
        for name, size, ids in zip(graph.input_names, sizes, graph.flatten_inputs(x), strict=True):
            if size and isinstance(ids, tf.Tensor):
                wrong = (ids < 0) | (ids >= size)
                message = f"Expected the ids in input '{name}' to lie in [0, {size}). Received:"
                checks.append(tf.debugging.Assert(~tf.reduce_any(wrong), [message, ids[wrong]]))
        with tf.control_dependencies(checks):
            return keras.tree.map_structure(
                lambda x: tf.identity(x) if isinstance(x, tf.Tensor) else x, data
            )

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
        return with_feature_axis(x, graph.inputs[0].shape) if graph and flat else x
