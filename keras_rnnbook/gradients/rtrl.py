"""RTRL's exact influence matrix, `M = ∂state/∂weights`, of shape `(batch, state, weights)`.

Over a block of time steps `M' = J M + D`, where `J` and `D` are the derivatives of the block's last
state by the state that enters it and by the weights (Schmidhuber 1992). With blocks of one time
step this is the algorithm of Williams and Zipser.

In the shapes here, `state` is the width of all state tensors side by side, and `weights` is the
number of entries in all tracked weights.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import State, T, Tensors, Values
from keras_rnnbook.engines import StaticUnrollPolicy, Transition, use_policy
from keras_rnnbook.gradients.influence import (
    Block,
    GradientsByIndex,
    Influence,
    InfluenceUpdate,
    balanced_block_size,
)
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.graph import Batch, ChunkResult
from keras_rnnbook.ops import (
    densify_gradients,
    device,
    flatten,
    scan,
    swap_batch_time,
    unflatten,
    vectorized_map,
)
from keras_rnnbook.ops.patches import VECTORIZABLE_CONVOLUTIONS

# Picks from a forward pass the tensors to differentiate.
Selector = Callable[[ChunkResult], Tensors]

# The bounds of `block="auto"`. Short blocks repeat the product `J M`, and long ones take memory.
_MIN_AUTO_BLOCK_SIZE = 16
_MAX_AUTO_BLOCK_SIZE = 256
# In a block of at least so many hops, a CPU takes the batch elements one after another.
_MIN_LOOPED_HOPS = 8


def _select_state(result: ChunkResult) -> Tensors:
    return result.state


def _vectorizable() -> AbstractContextManager[None]:
    """Return a scope in which convolutions are written so that TensorFlow can vectorise them."""
    return _compat.substitute_operations(VECTORIZABLE_CONVOLUTIONS)


def _backward_pass(tape: tf.GradientTape, target: tf.Tensor, sources: T, cotangent: tf.Tensor) -> T:
    """Return the dense gradients, and refuse a loop in them, which TensorFlow cannot vectorise."""
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    with _vectorizable():
        gradients = tape.gradient(target, sources, cotangent)
    if any(map(_compat.runs_loop, graph.get_operations()[earlier:])):
        raise ValueError(
            "Expected layers without a TensorFlow loop, as RTRL cannot differentiate one. Received "
            "a model that uses `tf.scan`, `tf.map_fn` or `tf.while_loop`. Write a recurrence as an "
            "`rb.cells.Cell`, or train by `rb.BPTT(truncate=k)`."
        )
    return densify_gradients(gradients, sources)


class ExactInfluence(Influence):
    """The full influence matrix, as one tensor `(batch, state, weights)`.

    Args:
        model: The model.
        max_block_size: The most hops in a block, or None to choose that from the state's size.
        memory_limit: The most bytes that the matrix may take.
        all_weights: Whether to track every trainable weight, or just those that affect the state.

    Raises:
        ValueError: If a layer samples noise that differs each time that a step is run.
    """

    def __init__(
        self,
        model: PureModel,
        max_block_size: int | None,
        memory_limit: float,
        all_weights: bool = False,
    ) -> None:
        super().__init__(model.dtype, memory_limit)
        if model.random_rules:
            raise ValueError(
                f"{model.purpose} runs each step more than once, but {model.random_rules[0].call} "
                "draws noise that cannot be replayed. Use a separate Dropout or GaussianNoise, or "
                "BPTT."
            )
        self._model = model
        if all_weights:
            self._weight_indices = list(range(len(model.trainable)))
        else:
            self._weight_indices = model.state_weight_indices()
        self._weight_sizes = [math.prod(model.trainable[i].shape) for i in self._weight_indices]
        self._state_sizes = [spec.shape[1] for spec in model.state_specs.values()]
        if all_weights or (self._state_sizes and self._weight_indices):
            self.shapes = [(sum(self._state_sizes), sum(self._weight_sizes))]

        # `J M` costs about as much as one time step for each entry of the state, so a block should
        # have more time steps than that.
        auto_size = max(2 * sum(self._state_sizes), _MIN_AUTO_BLOCK_SIZE)
        self._max_block_size = max_block_size or min(auto_size, _MAX_AUTO_BLOCK_SIZE)

    def block_size(self, window_length: int) -> int:
        return balanced_block_size(window_length, self._max_block_size)

    def advance(
        self, influence: Tensors, block: Block, transitions: list[Transition]
    ) -> InfluenceUpdate:
        if not self.shapes:
            return super().advance(influence, block, transitions)
        (matrix,) = influence

        def past_gradients(by_states: list[State]) -> GradientsByIndex:
            by_state = self.concat_flat(by_states[0])  # (batch, state)
            return self._split_by_weight(tf.tensordot(by_state, matrix, 2))

        if block.batch.mask.shape[1] == 1:
            next_matrix = self.step_jacobian(matrix, block, _select_state)
        elif block.influence_needed is True:
            next_matrix = self._advance_matrix(matrix, block)
        else:
            next_matrix = tf.cond(
                block.influence_needed, lambda: self._advance_matrix(matrix, block), lambda: matrix
            )
        return InfluenceUpdate([next_matrix], [block.state], past_gradients)

    def step_jacobian(self, matrix: tf.Tensor, block: Block, select: Selector) -> tf.Tensor:
        """Return the total derivative by the weights of some results of one hop.

        Args:
            matrix: The influence before the hop, `(batch, state, weights)`.
            block: A block of one hop.
            select: Picks the results, which side by side have the shape `(batch, n)`.

        Returns:
            A tensor `(batch, n, weights)`. If `select` picks the state, it is the next influence.
        """
        forward = self._model.apply(block.weights, block.batch, block.state)
        width = self.concat_flat(select(forward)).shape[1]
        identity = tf.eye(width, batch_shape=tf.shape(matrix)[:1], dtype=self.dtype)
        states = self.concat_flat(block.state, tf.shape(matrix)[0])[:, None]
        by_state, by_weights = self._jacobians(block, states, identity[:, :, None], select)
        return by_state @ matrix + by_weights

    def concat_flat(self, tensors: Tensors, batch_size: tf.Tensor | None = None) -> tf.Tensor:
        """Return `(batch, ...)` tensors side by side, `(batch, n)`. No tensors need a size."""
        if not tensors:
            return tf.zeros((batch_size, 0), self.dtype)
        flat = [tf.reshape(x, [tf.shape(x)[0], x.shape[1:].num_elements()]) for x in tensors]
        return tf.concat([tf.cast(x, self.dtype) for x in flat], axis=1)

    def _split_by_weight(self, flat: tf.Tensor) -> GradientsByIndex:
        """Cut a vector `(weights,)` into tensors with the tracked weights' shapes and dtypes."""
        gradients = {}
        for i, part in zip(self._weight_indices, tf.split(flat, self._weight_sizes), strict=True):
            variable = self._model.trainable[i]
            gradients[i] = tf.cast(tf.reshape(part, variable.shape), variable.dtype)
        return gradients

    def _advance_matrix(self, matrix: tf.Tensor, block: Block) -> tf.Tensor:
        """Return `J M + D` for a block of several hops."""
        states, cotangents, by_state = self._backpropagate_state(block)
        _, by_weights = self._jacobians(block, states, cotangents, _select_state)
        return by_state @ matrix + by_weights

    def _backpropagate_state(self, block: Block) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Run a block forward, and then backward with a cotangent for each entry of the state.

        Returns:
            The state before each hop, `(batch, time, state)`; the derivative of the last state by
            the state after each hop, `(batch, state, time, state)`; and `J`, its derivative by the
            incoming state, `(batch, state, state)`.
        """

        def forward(state: tf.Tensor, hop: Batch) -> tuple[tf.Tensor, Tensors]:
            return self._run_hop(block.weights, state, hop, _select_state), [state]

        def backward(
            cotangents: tf.Tensor, state_and_hop: tuple[tf.Tensor, Batch]
        ) -> tuple[tf.Tensor, Tensors]:
            state, hop = state_and_hop
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(state)
                next_state = self._run_hop(block.weights, state, hop, _select_state)

            def backpropagate(cotangent: tf.Tensor) -> tf.Tensor:
                return _backward_pass(tape, next_state, state, cotangent)

            return vectorized_map(backpropagate, cotangents), [cotangents]

        start = self.concat_flat(block.state)
        hops = block.batch.map(swap_batch_time)
        _, (states,) = scan(forward, start, hops, [self.dtype])
        identity = tf.eye(start.shape[1], batch_shape=tf.shape(start)[:1], dtype=self.dtype)
        # In the loop the cotangents are `(state, batch, state)`.
        by_start, (cotangents,) = scan(
            backward, swap_batch_time(identity), (states, hops), [self.dtype], reverse=True
        )
        cotangents = tf.transpose(cotangents, [2, 1, 0, 3])
        return swap_batch_time(states), cotangents, swap_batch_time(by_start)

    def _jacobians(
        self, block: Block, states: tf.Tensor, cotangents: tf.Tensor, select: Selector
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Backpropagate cotangents through each hop, separately for each batch element.

        The hops of one batch element run side by side as if they were a batch. That makes each
        weight's sum over time one large product.

        Args:
            block: The weights and the inputs.
            states: The state before each hop, `(batch, time, state)`.
            cotangents: `n` cotangents of what `select` picks, `(batch, n, time, width)`.
            select: Picks the results of a hop.

        Returns:
            The derivatives by the first state, `(batch, n, state)`, and by the weights,
            `(batch, n, weights)`.
        """
        trainable = self._model.select_trainable(block.weights)
        tracked = [trainable[i] for i in self._weight_indices]
        arguments = states, block.batch, cotangents

        def for_batch_element(flat_arguments: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
            states, hops, cotangents = unflatten(arguments, flat_arguments)
            sources = states, tracked
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(sources)
                results = self._run_hop(block.weights, states, hops, select)

            def backpropagate(cotangent: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                by_states, by_weights = _backward_pass(tape, results, sources, cotangent)
                flat = [tf.reshape(tf.cast(g, self.dtype), [-1]) for g in by_weights]
                return by_states[0], tf.concat(flat, axis=0)

            return vectorized_map(backpropagate, cotangents)

        batch_size, hops = block.batch.mask.shape
        if batch_size == 1 or hops < _MIN_LOOPED_HOPS or device.has_gpu():
            return vectorized_map(for_batch_element, flatten(arguments))
        # Vectorising a second time is slow to trace, and these products are large enough already.
        _, (by_state, by_weights) = scan(
            lambda _, item: ((), [*for_batch_element(item)]),
            (),
            flatten(arguments),
            [self.dtype] * 2,
        )
        return by_state, by_weights

    def _run_hop(
        self, weights: Values, flat_state: tf.Tensor, hop: Batch, select: Selector
    ) -> tf.Tensor:
        """Run one hop, given without a time axis, and return the selected results side by side."""
        state = tf.split(flat_state, self._state_sizes, axis=1) if self._state_sizes else []
        state = list(map(tf.cast, state, self._model.state_dtypes))
        batch = hop.map(lambda x: tf.expand_dims(x, 1))
        # A cell before a stride takes several time steps in a hop. A loop would not vectorise.
        with use_policy(StaticUnrollPolicy()), _vectorizable():
            return self.concat_flat(select(self._model.apply(weights, batch, state)))
