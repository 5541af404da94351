"""The layer that runs any cell."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook._holders import Cache
from keras_rnnbook._released import register
from keras_rnnbook.cells.base import Cell, check_pure, names, sizes
from keras_rnnbook.cells.stacked import StackedCell
from keras_rnnbook.layers.recurrent import Advanced, Recurrent, Run, shared_dtype
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.loop import TimeLoop
from keras_rnnbook.ops.noise import Noise
from keras_rnnbook.ops.passes import Primals
from keras_rnnbook.ops.tensors import Tensors, fold, swap
from keras_rnnbook.ops.weights import Product, Weights


class Transition(NamedTuple):
    """One step of one layer, as `Run.observer` sees it."""

    layer: "RNN"
    weights: Weights
    x: tf.Tensor
    valid: tf.Tensor | None
    before: Tensors
    after: Tensors


@register("keras_rnnbook.layers")
class RNN(Recurrent):
    """Runs a cell over sequences `(batch, time, features)`.

    Args:
        cell: An `rb.cells.Cell`, or a list of them to stack.
        return_sequences: Return `(batch, time, units)`, not the last valid `(batch, units)`.
        return_state: Also return each piece of the final state, `(batch, size)`.
        go_backwards: Read from the end. As in Keras the outputs stay in reading order.
        stateful: Start each batch from the state that the previous one left.
        zero_output_for_mask: In a returned sequence, give zeros at masked steps instead of
            repeating the previous output.

    Call arguments: `sequences`, `initial_state`, `mask` of shape `(batch, time)`, and `training`.

    >>> layer = rb.layers.RNN(rb.cells.GRUCell(4), return_sequences=True)
    >>> layer(np.ones((2, 5, 3))).shape
    TensorShape([2, 5, 4])
    """

    def __init__(self, cell: Cell | list[Cell], return_sequences: bool = False, **kwargs: Any):
        if isinstance(cell, list | tuple):
            cell = StackedCell(cell)
        if not isinstance(cell, Cell):
            raise ValueError(
                "Expected `cell` to be an `rb.cells.Cell`; a stock cell runs in "
                f"`keras.layers.RNN`. Received: cell={cell!r}"
            )
        names(cell)
        super().__init__(return_sequences=return_sequences, **shared_dtype(cell, kwargs))
        self.cell = cell
        self._loops = Cache()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "cell": keras.layers.serialize(self.cell)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RNN":
        if "cell" in config:
            config = config | {"cell": keras.layers.deserialize(config["cell"])}
        return cls(**config)

    def _build(self, width: int) -> None:
        if not self.cell.built:
            self.cell.build((None, width))
            self.cell.built = True
        for shape in _keras.built_shapes(self.cell)[:1]:
            if shape[-1] != width:
                raise ValueError(
                    f"Expected {shape[-1]} features, for which {_checks.describe(self.cell)} is "
                    f"already built. Received {width}."
                )
        if not all(layer.built for layer in _keras.sublayers(self.cell)):
            # Sublayers get their weights on their first call, which must precede the loop.
            with tf.init_scope():
                weights, x = self.cell._bind({}), tf.zeros((1, width), self.cell.compute_dtype)
                self.cell.step(
                    weights, self.cell.project(weights, x), self.cell.get_initial_state(1)
                )
        check_pure(self.cell)

    def _state_sizes(self) -> dict[str, int]:
        return dict(zip(names(self.cell), sizes(self.cell), strict=True))

    def _output_widths(self) -> list[int]:
        return [self.cell.output_size]

    def _noises(self, width: int) -> list[Noise]:
        return self.cell._noises(width)

    def _advance(self, x: tf.Tensor, state: Tensors, run: Run) -> Advanced:
        cell = self.cell
        weights = cell._bind(run.draws)
        # A masked step still runs, so it gets an input at which gradients are usually finite.
        x = masks.select(run.mask, tf.cast(x, cell.compute_dtype), tf.ones((), cell.compute_dtype))
        state = [tf.cast(piece, cell.compute_dtype) for piece in state]
        lowering = modes.lowering()
        sweep = lowering(self, x) if lowering else None
        if x.shape[1] == 1:
            outputs, state = self._single_step(weights, x, state, run)
        elif sweep := sweep or cell._sweep(x.shape[-1]):
            outputs, state = self._sweep(sweep, weights, x, state, run)
        else:
            outputs, state = self._loop(weights, x, state, run)
        return Advanced(outputs, state[cell._output_index], state)

    def _single_step(self, weights: Weights, x: tf.Tensor, state: Tensors, run: Run) -> Any:
        x, valid = tf.squeeze(x, 1), None if run.mask is None else tf.squeeze(run.mask, 1)
        after = masks.select_state(valid, self.cell._advance(weights, x, state), state)
        if run.observer:
            run.observer(Transition(self, weights, x, valid, state, after))
        return tf.expand_dims(after[self.cell._output_index], 1), after

    def _sweep(
        self, sweep: modes.Sweep, weights: Weights, x: tf.Tensor, state: Tensors, run: Run
    ) -> Any:
        x, mask, i = weights.drop(x, self.cell._input_noise), run.mask, self.cell._output_index
        lengths = masks.lengths(masks.full(mask, x))
        packed, after = sweep(weights, x if mask is None else masks.pack(x, mask), state, lengths)
        if after[i] is None:
            after[i] = tf.squeeze(masks.recall(packed, state[i], lengths[:, None]), 1)
        outputs = packed if mask is None else masks.recall(packed, state[i], masks.counts(mask))
        outputs.set_shape([*x.shape[:2], self.cell.output_size])
        return outputs, after

    def _loop(self, weights: Weights, x: tf.Tensor, state: Tensors, run: Run) -> Any:
        cell = self.cell
        x = swap(weights.drop(x, cell._input_noise))
        rows = cell.project(weights, fold(x))
        projected = tf.reshape(rows, [tf.shape(x)[0], tf.shape(x)[1], rows.shape[-1]])
        projected.set_shape([*x.shape[:2], None])
        primals = Primals(projected, state, list(weights.values))
        noises = tuple(n for n in cell._noises(x.shape[-1]) if n in run.draws)
        draws = [run.draws[n] for n in noises]
        variables = weights.variables

        def step(
            values: Tensors, draws: Tensors, x: tf.Tensor, state: Tensors, product: Product | None
        ) -> Tensors:
            bound = Weights(variables, values, dict(zip(noises, draws, strict=True)), product)
            return cell._checked_step(bound, x, state)

        loop = self._loops.get(
            (noises, projected.shape[-1], projected.dtype),
            lambda: TimeLoop(step, cell._output_index, primals, draws),
        )
        xla = modes.wants_xla(run.training) and cell.supports_jit
        return loop(
            primals, draws, run.mask, every_step=run.every_step, training=run.training, xla=xla
        )
