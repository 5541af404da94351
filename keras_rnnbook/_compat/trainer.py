"""Overrides of the private methods by which Keras builds and runs a model's steps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from keras_rnnbook._compat.dispatch import cache_traces
from keras_rnnbook._compat.graphs import graph_of
from keras_rnnbook._compat.jit import JitCompileHooks
from keras_rnnbook._compat.tracing import function
from keras_rnnbook._types import Data

_Step = Callable[[Data], Data]


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn off the tuner of `tf.data`. Waiting for its thread to end can double a short epoch."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class TrainerHooks(JitCompileHooks):
    """A mixin for this library's models, which must define the four functions declared here."""

    _complete_batch: _Step  # returns a batch as the model's `call` and losses take it
    _check_batch: _Step  # adds the run-time checks that XLA would drop from a compiled step
    _check_logs: _Step  # adds those checks that can only follow the step
    _add_class_weights: _Step  # returns a batch with the class weights as sample weights

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Data = None) -> None:
        """Build the model, its losses and its optimiser under a strategy, on one replica's batch.

        Keras averages the replicas' batches here, which fails on several workers. No other hook
        sees the dataset that Keras makes of arrays or of a generator.
        """
        strategy = self._distribute_strategy
        adapter = getattr(iterator, "data_adapter", None)
        if strategy is None and adapter is not None and not isinstance(adapter, TFDatasetAdapter):
            iterator._distributed_dataset = without_autotuning(iterator._distributed_dataset)
        parts = (self, self._compile_loss, self._compile_metrics, self.optimizer)
        if strategy is None or all(getattr(part, "built", True) for part in parts):
            return
        if iterator is not None:
            _, _, batches = next(iter(iterator))
            data_batch = strategy.experimental_local_results(next(batches))[0]
        with strategy.scope():
            self._symbolic_build(data_batch=self._complete_batch(data_batch))

    def _autoconvert_optionals(self: Any, step: _Step) -> _Step:
        """Replace Keras's `tf.function` of a step, which no other hook can reach.

        Keras uses one function for all models, in training and in validation, so TensorFlow would
        warn that it retraces.
        """
        if hasattr(step, "python_function"):
            body = step.python_function
            step = cache_traces(function(body, jit_compile=self.jit_compile, reduce_retracing=True))
        return super()._autoconvert_optionals(step)  # type: ignore[misc]

    def _make_function(self: Any, step: _Step) -> _Step:
        """Return the function that runs a step on an iterator, with the checks outside XLA."""
        is_train_step = step == self.train_step
        uses_xla = self.jit_compile and not self.run_eagerly
        has_workers = isinstance(
            self.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy
        )
        if uses_xla:
            step = function(step, jit_compile=True, reduce_retracing=True)

        @tf.autograph.experimental.do_not_convert
        def checked_step(data: Data) -> Data:
            if is_train_step:
                data = self._add_class_weights(data)
            logs = step(self._check_batch(data))
            if uses_xla:
                logs = self._check_logs(logs)
            if has_workers:  # Keras then averages the logs over a first axis, so they need one.
                logs = keras.tree.map_structure(lambda x: x[None], logs)
            return logs

        # Keras must not compile the checks along with the step.
        jit_compile = self._jit_compile
        self._jit_compile = False
        try:
            run = super()._make_function(checked_step)  # type: ignore[misc]
        finally:
            self._jit_compile = jit_compile

        # A step under XLA or an eager one works anew for each length, so it would gain nothing.
        should_trace_ahead = not (jit_compile or self.run_eagerly)

        def fetch_and_run(batches: Any) -> Data:
            nonlocal should_trace_ahead
            if not (isinstance(batches, tf.data.Iterator) and self.steps_per_execution == 1):
                return run(batches)
            batch = next(batches)  # Keras would take three operations to fetch it.
            if should_trace_ahead and _takes_any_length(self):
                _trace_for_any_length(run, batch, batches.element_spec)
            should_trace_ahead = False
            return run([batch])

        return fetch_and_run


def _takes_any_length(model: keras.Model) -> bool:
    graph = graph_of(model)
    return graph is not None and any(x.shape[1:2] == (None,) for x in graph.inputs)


def _trace_for_any_length(run: _Step, batch: Data, element_spec: Data) -> None:
    """Trace a step for all the lengths that a dataset may give, if it may give several.

    Keras would trace and compile for the first batch's length, and again at the second batch.
    """
    tensors, declared = tf.nest.flatten(batch), tf.nest.flatten(element_spec)
    if not all(type(spec) is tf.TensorSpec and spec.shape.rank is not None for spec in declared):
        return
    shapes = [
        x.shape[:1] + d.shape[1:2] + x.shape[2:] for x, d in zip(tensors, declared, strict=True)
    ]
    if all(shape.is_fully_defined() for shape in shapes):
        return
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, tensors, strict=True)]
    # A user's code may need to know the length. Any other error comes again with the real batch.
    with suppress(Exception):
        function(run).get_concrete_function([tf.nest.pack_sequence_as(batch, specs)])
