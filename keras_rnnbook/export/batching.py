"""The forms of a step function for a server that joins requests into batches.

TensorFlow Serving then refuses a scalar input. If it is told to pad, it fills a short sequence
with its first value, which no mask hides. So in these forms each batch element brings its own
lengths and its own scalars.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.export.signatures import input_specs
from keras_rnnbook.export.steps import BATCH_SIZE_INPUT
from keras_rnnbook.graph import Chunk, Input, NamedState, StepFunction, StepWrapper
from keras_rnnbook.ops import pad_to
from keras_rnnbook.verification.chunks import ArrayState, RunStep

_INTEGER_VECTOR = Input(tf.TensorSpec((None,), tf.int32))
_LENGTHS_MESSAGE = "Expected one `*_length` for each row, from 1 up to the steps that were sent."


class BatchedStep(StepWrapper):
    """A step function whose inputs all have a batch axis."""

    @abstractmethod
    def as_server_sends(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """Return the inputs that a batching server would make of the wrapped function's."""

    def run_as_server(self, run: RunStep) -> RunStep:
        """Return a callable that takes the wrapped function's chunks, and hands them to `run`."""

        def run_batched(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
            return run(state, chunk._replace(inputs=self.as_server_sends(chunk.inputs)))

        return run_batched


def needs_batched_form(step: StepFunction) -> bool:
    """Return whether a step function takes any batch size, and has a free length or a scalar."""
    shapes = [spec.shape for spec in input_specs(step).values()]
    if any(shape.rank and shape[0] is not None for shape in shapes):
        return False
    return any(shape.rank == 0 or _has_free_length(shape) for shape in shapes)


def batched_form(step: StepFunction) -> BatchedStep:
    """Return the form of a step function that a batching server can call."""
    if list(step.inputs) == [BATCH_SIZE_INPUT]:
        return _BatchedInitialState(step)
    return _GroupedByLength(step)


class _BatchedInitialState(BatchedStep):
    """Takes any vector `rows` in the place of the batch size."""

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step)
        self.inputs = {"rows": _INTEGER_VECTOR}

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        return self.wrapped(weights, state, Chunk([tf.size(chunk.inputs[0])]))

    def as_server_sends(self, inputs: Sequence[np.ndarray]) -> Arrays:
        return [np.zeros(int(inputs[0]), np.int32)]


class _GroupedByLength(BatchedStep):
    """Runs those batch elements together whose lengths and scalars are the same.

    Each scalar input becomes a vector, and each sequence `x` gets an input `x_length`.
    """

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step)
        self._sequences: list[int] = []
        self._scalars: list[int] = []
        for index, (name, step_input) in enumerate(step.inputs.items()):
            if step_input.spec.shape.rank == 0:
                self._scalars.append(index)
                self.inputs[name] = _INTEGER_VECTOR
            elif _has_free_length(step_input.spec.shape):
                self._sequences.append(index)
                length_name = _checks.unique_name(f"{name}_length", input_specs(self))
                self.inputs[length_name] = _INTEGER_VECTOR

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        input_count = len(self.wrapped.inputs)
        inputs = chunk.inputs[:input_count]
        lengths = chunk.inputs[input_count:]
        # A batch element's key is its lengths, and then its scalars.
        key_columns = [*lengths, *(inputs[index] for index in self._scalars)]

        def run_group(elements: tf.Tensor, key: tf.Tensor) -> Tensors:
            group_inputs = [tf.gather(x, elements) for x in inputs]
            for column, index in enumerate(self._sequences):
                group_inputs[index] = tf.gather(group_inputs[index], tf.range(key[column]), axis=1)
            for column, index in enumerate(self._scalars, start=len(self._sequences)):
                group_inputs[index] = key[column]
            group_state = {name: tf.gather(x, elements) for name, x in state.items()}
            next_state, outputs = self.wrapped(weights, group_state, Chunk(group_inputs))
            return [*outputs, *(next_state[name] for name in self.state)]

        batch_size = tf.shape(inputs[0])[0]
        conditions = [tf.shape(x)[0] == batch_size for x in [*chunk.inputs, *state.values()]]
        conditions += [tf.reduce_all(column > 0) for column in key_columns]
        for index, length in zip(self._sequences, lengths, strict=True):
            conditions.append(tf.reduce_all(length <= tf.shape(inputs[index])[1]))
        check = tf.raw_ops.Assert(condition=tf.reduce_all(conditions), data=[_LENGTHS_MESSAGE])
        with tf.control_dependencies([check]):
            results = _run_by_key(run_group, tf.stack(key_columns, axis=1))
        output_count = len(self.outputs)
        return dict(zip(self.state, results[output_count:], strict=True)), results[:output_count]

    def as_server_sends(self, inputs: Sequence[np.ndarray]) -> Arrays:
        batch_size = len(inputs[0])
        sent = list(inputs)
        for index in self._scalars:
            sent[index] = np.full(batch_size, inputs[index])
        for index in self._sequences:
            sequence = inputs[index]
            sent[index] = np.concatenate([sequence, sequence[:, :1]], axis=1)
            sent.append(np.full(batch_size, sequence.shape[1], np.int32))
        return sent


def _has_free_length(shape: tf.TensorShape) -> bool:
    return shape.rank > 1 and shape[1] is None


def _run_by_key(run_group: Callable[[tf.Tensor, tf.Tensor], Tensors], keys: tf.Tensor) -> Tensors:
    """Call `run_group(elements, key)` for each distinct key, and join the results in order."""
    distinct_keys, group_of_element = tf.raw_ops.UniqueV2(x=keys, axis=[0])

    def results_of(group: tf.Tensor) -> Tensors:
        return run_group(tf.where(group_of_element == group)[:, 0], distinct_keys[group])

    def has_more_groups(group: tf.Tensor, results: Tensors) -> tf.Tensor:
        return group < tf.shape(distinct_keys)[0]

    def append_group(group: tf.Tensor, results: Tensors) -> tuple[tf.Tensor, Tensors]:
        return group + 1, list(map(_concatenate_padded, results, results_of(group)))

    first_results = results_of(0)
    shapes = [tf.TensorShape([None, *y.shape[1:]]) for y in first_results]
    _, results = tf.while_loop(
        has_more_groups, append_group, (1, first_results), (tf.TensorShape([]), shapes)
    )
    positions = tf.math.invert_permutation(tf.argsort(group_of_element, stable=True))
    return [tf.gather(y, positions) for y in results]


def _concatenate_padded(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Join two batches, after padding each axis of free size with zeros to the longer one."""
    free_axes = [axis for axis in range(1, a.shape.rank) if a.shape[axis] is None]
    for axis in free_axes:
        size = tf.maximum(tf.shape(a)[axis], tf.shape(b)[axis])
        a = pad_to(a, size, axis)
        b = pad_to(b, size, axis)
    return tf.concat([a, b], axis=0)
