"""What the TDNN and NARX cells share: feed-forward layers over delay lines."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation
from keras_rnnbook.cells.base import Cell, delay_line_shifts
from keras_rnnbook.cells.standard import StandardCell, refuse_recurrent_dropout
from keras_rnnbook.ops import DelayLine, Weights, affine

Affine = tuple[keras.Variable, keras.Variable | None]
# The time loop keeps each step's operand of `weights.dot`. Past this width that costs too much.
_WIDEST_KEPT = 256


class DelayLineCell(StandardCell):
    """A cell whose output is a feed-forward function of the taps of its delay lines."""

    delay_lines: tuple[DelayLine, ...]  # once built; one for each piece of state after the output

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        refuse_recurrent_dropout(self, kwargs)
        super().__init__(units, activation, use_bias, **kwargs)
        # The lines' widths depend on the input's, and are filled in by `build`.
        self.state_size = [self.units] + [None] * (len(self.state_names) - 1)

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        """The output for `(rows, taps)`."""
        raise NotImplementedError

    def _add_affine(self, prefix: str, inputs: int, outputs: int) -> Affine:
        kernel = self._add(f"{prefix}kernel", "kernel", (inputs, outputs))
        return kernel, self._add(f"{prefix}bias", "bias", (outputs,)) if self.use_bias else None

    @staticmethod
    def _affine(weights: Weights, x: tf.Tensor, layer: Affine) -> tf.Tensor:
        kernel, bias = layer
        return product(weights, x, kernel, None if bias is None else weights[bias])


def product(weights: Weights, x: tf.Tensor, kernel: keras.Variable, plus: tf.Tensor) -> tf.Tensor:
    if x.shape[-1] > _WIDEST_KEPT:
        return affine(x, weights[kernel], plus)
    return weights.dot(x, kernel, plus)


def has_delay_line_step(cell: Cell) -> bool:
    """Whether its step is just `respond` on its delay lines. A subclass's may be anything."""
    own = _checks.is_user_defined(cell.step) or _checks.is_user_defined(cell.project)
    return isinstance(cell, DelayLineCell) and not own


def effective_recurrence_kind(cell: Cell, width: int) -> str:
    """A cell's kind of recurrence on inputs of this width. If they feed all its lines, none."""
    if not has_delay_line_step(cell):
        inherited = isinstance(cell, DelayLineCell) and "recurrence_kind" not in vars(type(cell))
        return "dense" if inherited else cell.recurrence_kind
    fed = width == sum(line.channels for line in cell.delay_lines)
    return "none" if fed else cell.recurrence_kind


@delay_line_shifts.register
def _(cell: DelayLineCell) -> dict[int, int]:
    own = enumerate(cell.delay_lines, 1) if has_delay_line_step(cell) else ()
    return {piece: line.channels for piece, line in own}
