"""The gradient of a window of steps, from the state and the influence that enter it.

Truncated BPTT, RTRL and SnAp-1 all differentiate one block of steps by the tape. They differ in
the `Influence` that stands for the steps before the block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook._keras import Term
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.buckets import pad_to
from keras_rnnbook.ops.scan import scan
from keras_rnnbook.ops.tensors import Tensors, apply, dense, swap
from keras_rnnbook.streaming.form import Chunk, Feed
from keras_rnnbook.streaming.graph import Signal
from keras_rnnbook.training import objective, replicas
from keras_rnnbook.training.influence import Passage
from keras_rnnbook.training.methods import Method
from keras_rnnbook.training.pure import PureForm


class Window(NamedTuple):
    """Every tensor here is `(batch, time, ...)`: what has no time axis is repeated along one."""

    feed: Feed
    targets: list[Any]  # for each part
    weights: list[Any]
    due: Tensors  # the steps at which each part is scored


class Part(NamedTuple):
    """A part of the loss that comes from the data: a compiled loss, or an activity penalty."""

    signal: Signal
    term: Term | None
    penalty: Callable[[tf.Tensor], tf.Tensor] | None = None

    @property
    def loss(self) -> keras.losses.Loss | None:
        return self.term and self.term.loss

    @property
    def weight(self) -> float:
        return self.term.weight if self.term else 1 / replicas.count()


class Carry(NamedTuple):
    state: Tensors
    influence: Tensors


class Sums(NamedTuple):
    """Kept apart for each part, whose divisor is known only at the end."""

    gradients: list[Tensors]
    scores: list[objective.Score]


class Windows:
    """Runs one model's windows by one method."""

    def __init__(self, pure: PureForm, method: Method, terms: list[Term]) -> None:
        self.pure = pure
        self.form = form = pure.form
        self.influence = method._influence(pure)
        self.parts = [Part(form.graph.outputs[term.output], term) for term in terms]
        self.parts += [Part(signal, None, penalty) for signal, penalty in pure.penalties]
        self.dtype = pure.dtype
        self.compiled = modes.function(self.run, jit_compile=pure.xla, reduce_retracing=True)

    def start(self, batch: Any) -> Carry:
        return Carry(self.form.zeros(batch), self.influence.zeros(batch))

    def nothing(self) -> Sums:
        zero = tf.zeros((), self.dtype)
        gradients = [[tf.zeros(v.shape, v.dtype) for v in self.pure.trainable] for _ in self.parts]
        return Sums(gradients, [objective.Score(zero, zero) for _ in self.parts])

    def run(
        self,
        values: Tensors,
        carry: Carry,
        sums: Sums,
        window: Window,
        length: tf.Tensor,
        scale: tf.Tensor,
        block: int,
        continued: tf.Tensor | bool = True,
    ) -> tuple[Carry, Sums, Any]:
        """Adds the first `length` steps to the sums, with the gradients times `scale`.

        Also returns the outputs and their masks. An output without a time axis gets one, along
        which each step holds the value at the end of its block. Unless the sequence is
        `continued`, nothing reads the influence after the last block, and it may be left stale.
        """
        masked: list[bool] = []

        def body(before: tuple[Carry, Sums], row: tuple[Window, Any]) -> tuple[Any, Tensors]:
            window, end = row
            needed = continued is True or tf.logical_or(continued, end < length)
            carry, sums, chunk = self._block(values, *before, window, scale, needed)
            outputs = self.along_time(chunk.outputs, block)
            valid = [_keras.get_mask(y) for y in chunk.outputs]
            masked[:] = [mask is not None for mask in valid]
            return (carry, sums), outputs + list(map(masks.full, valid, outputs))

        steps, count = window.due[0].shape[1], len(self.form.graph.outputs)
        if steps == block:
            (carry, sums), flat = body((carry, sums), (window, block))
        else:
            rows = apply(lambda x: split(x, block), window), tf.range(block, steps + block, block)
            dtypes = [x.dtype for x in self.form.graph.outputs] + [tf.bool] * count
            turns = (length + block - 1) // block
            (carry, sums), flat = scan(body, (carry, sums), rows, dtypes, length=turns)
            flat = [join(x)[:, :steps] for x in flat]
        valid = [m if own else None for m, own in zip(flat[count:], masked, strict=True)]
        return carry, sums, (flat[:count], valid)

    def along_time(self, outputs: Tensors, steps: int) -> Tensors:
        return [
            y if signal in self.form.clocks else tf.repeat(y[:, None], steps, axis=1)
            for signal, y in zip(self.form.graph.outputs, outputs, strict=True)
        ]

    def losses(self, scores: list[objective.Score]) -> Tensors:
        """This replica's share of each part, unweighted."""
        return [
            total * objective.share(part.loss, replicas.total(count))
            for part, (total, count) in zip(self.parts, scores, strict=True)
        ]

    def gradients(self, sums: Sums, scale: tf.Tensor, loss_scale: tf.Tensor) -> Tensors:
        """This replica's share of the whole loss's gradient, times `loss_scale`."""
        variables = self.pure.trainable
        values = [tf.convert_to_tensor(v.value) for v in variables]
        with tf.GradientTape() as tape:
            tape.watch(values)
            penalty = self.weight_penalty(values) * loss_scale
        gradients = dense(tape.gradient(penalty, values), values)
        for part, own, (_, count) in zip(self.parts, sums.gradients, sums.scores, strict=True):
            factor = objective.share(part.loss, replicas.total(count)) * part.weight
            factor *= loss_scale / scale
            gradients = [
                g + d * tf.cast(factor, d.dtype) for g, d in zip(gradients, own, strict=True)
            ]
        return gradients

    def weight_penalty(self, values: Tensors | None = None) -> tf.Tensor:
        variables = self.pure.trainable
        pairs = zip(variables, values or variables, strict=True)
        penalties = [v.regularizer(x) for v, x in pairs if v.regularizer is not None]
        return objective.add([tf.zeros((), self.dtype), *penalties]) / replicas.count()

    def has_targets(self, sums: Sums) -> tf.Tensor:
        return replicas.total(tf.add_n([tf.abs(count) for _, count in sums.scores])) > 0

    def scales(self, optimizer: Any, steps: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The scale to run `steps` steps at, which keeps float16 in range, and the loss scale."""
        loss_scale = tf.cast(optimizer.scale_loss(tf.ones(())), self.dtype)
        return loss_scale / tf.cast(tf.maximum(steps, 1), self.dtype), loss_scale

    def _block(
        self,
        values: Tensors,
        carry: Carry,
        sums: Sums,
        window: Window,
        scale: tf.Tensor,
        needed: Any,
    ) -> tuple[Carry, Sums, Chunk]:
        weights = self.pure.trainable_of(values)
        transitions: list[Any] = []
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch((weights, carry.state))
            with modes.compiling():
                chunk = self.pure(values, window.feed, carry.state, transitions.append)
            scores = [self._score(i, chunk, window) for i in range(len(self.parts))]
        influence, states, pull = self.influence.advance(
            carry.influence, Passage(values, carry.state, window.feed, transitions, needed)
        )
        gradients = []
        for score, before in zip(scores, sums.gradients, strict=True):
            sources = (weights, states)
            direct, d_states = dense(tape.gradient(score.total, sources, scale), sources)
            earlier = pull(d_states)
            gradients.append(
                [
                    g + d + earlier.get(i, 0)
                    for i, (g, d) in enumerate(zip(before, direct, strict=True))
                ]
            )
        scores = tf.nest.map_structure(tf.add, sums.scores, scores)
        return Carry(chunk.state, influence), Sums(gradients, scores), chunk

    def _score(self, i: int, chunk: Chunk, window: Window) -> objective.Score:
        part, y, weight, due = self.parts[i], window.targets[i], window.weights[i], window.due[i]
        output = chunk.tensors[part.signal]
        if part.signal not in self.form.clocks:
            y, weight = apply(lambda x: masks.first(x, due), (y, weight))
            due = tf.reduce_any(due, axis=1)
        if part.penalty:
            rows = tf.cast(tf.shape(output)[0], self.dtype)
            total = part.penalty(tf.cast(masks.select(due, output), self.dtype))
            return objective.Score(tf.math.divide_no_nan(total, rows), tf.zeros_like(total))
        due = masks.both(due, _keras.get_mask(output))
        score = objective.score(part.loss, y, output, due, weight)
        return objective.Score(*(tf.cast(x, self.dtype) for x in score))


def split(x: tf.Tensor, block: int) -> tf.Tensor:
    """`(batch, time, ...) -> (blocks, batch, block, ...)`, padded with zeros."""
    count = (x.shape[1] + block - 1) // block
    return swap(tf.reshape(pad_to(x, count * block), [tf.shape(x)[0], count, block, *x.shape[2:]]))


def join(x: tf.Tensor) -> tf.Tensor:
    """`(blocks, batch, block, ...) -> (batch, time, ...)`."""
    shape = tf.shape(x)
    return tf.reshape(swap(x), [shape[1], shape[0] * shape[2], *x.shape[3:]])
