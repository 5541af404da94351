"""The base class of the TDNN and NARX cells: feed-forward layers that read delay lines."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation
from keras_rnnbook.cells.base import Cell, delay_line_shifts
from keras_rnnbook.cells.standard import StandardCell, refuse_recurrent_dropout
from keras_rnnbook.ops import DelayLine, Weights, affine

KernelAndBias = tuple[keras.Variable, keras.Variable | None]

# The time loop stores the operand of `weights.dot` at each time step. For an operand that is
# wider than this, the memory costs more than the faster gradient saves.
_MAX_STORED_OPERAND_WIDTH = 256


class DelayLineCell(StandardCell):
    """A cell whose output is a feed-forward function of the taps of its delay lines.

    Its state is the output, followed by one tensor for each of `delay_lines`.
    """

    delay_lines: tuple[DelayLine, ...]  # A subclass sets this in `build`.

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        refuse_recurrent_dropout(self, kwargs)
        super().__init__(units, activation, use_bias, **kwargs)
        # The widths of the delay lines depend on that of the input, so `build` fills them in.
        self.state_size = [self.units] + [None] * (len(self.state_names) - 1)

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        """Apply the feed-forward layers to the taps of all delay lines, `(n, taps)`."""
        raise NotImplementedError

    def _add_affine(self, prefix: str, input_size: int, output_size: int) -> KernelAndBias:
        kernel = self._add_weight_as("kernel", f"{prefix}kernel", (input_size, output_size))
        if not self.use_bias:
            return kernel, None
        return kernel, self._add_weight_as("bias", f"{prefix}bias", (output_size,))

    @staticmethod
    def _apply_affine(weights: Weights, x: tf.Tensor, layer: KernelAndBias) -> tf.Tensor:
        kernel, bias = layer
        return apply_kernel(weights, x, kernel, None if bias is None else weights[bias])


def apply_kernel(
    weights: Weights, x: tf.Tensor, kernel: keras.Variable, plus: tf.Tensor | None
) -> tf.Tensor:
    """Return `x @ kernel + plus`, by `weights.dot` unless `x` is too wide to be stored."""
    if x.shape[-1] > _MAX_STORED_OPERAND_WIDTH:
        return affine(x, weights[kernel], plus)
    return weights.dot(x, kernel, plus)


def has_delay_line_step(cell: Cell) -> bool:
    """Return whether the step is just `respond` on delay lines. A user's override may not be."""
    is_overridden = _checks.is_user_defined(cell.step) or _checks.is_user_defined(cell.project)
    return isinstance(cell, DelayLineCell) and not is_overridden


def effective_recurrence_kind(cell: Cell, input_size: int) -> str:
    """Return the `recurrence_kind` that a cell really has on inputs of this width."""
    if has_delay_line_step(cell):
        # A NARX cell in open loop feeds all its delay lines from the input.
        if input_size == sum(line.channels for line in cell.delay_lines):
            return "none"
    elif isinstance(cell, DelayLineCell) and "recurrence_kind" not in vars(type(cell)):
        # The inherited declaration says nothing of a step that the user has overridden.
        return "dense"
    return cell.recurrence_kind


@delay_line_shifts.register
def _delay_line_shifts(cell: DelayLineCell) -> dict[int, int]:
    if not has_delay_line_step(cell):
        return {}
    return {index: line.channels for index, line in enumerate(cell.delay_lines, start=1)}
