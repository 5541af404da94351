"""What the TDNN and NARX cells share: feed-forward layers over delay lines."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.standard import StandardCell
from keras_rnnbook.ops import DelayLine, Weights

Affine = tuple[keras.Variable, keras.Variable | None]


class DelayedCell(StandardCell):
    """A cell whose output is a feed-forward function of the taps of its delay lines."""

    delay_lines: tuple[DelayLine, ...]  # once built; one for each piece of state after the output

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        if kwargs.get("recurrent_dropout"):
            raise ValueError(
                f"{type(self).__name__} has no recurrent product to drop; use `dropout`. "
                f"Received: recurrent_dropout={kwargs['recurrent_dropout']}"
            )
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
        return weights.dot(x, kernel, None if bias is None else weights[bias])


def recurrence(cell: Cell, width: int) -> str:
    """A cell's kind of recurrence on inputs of this width. If they feed all its lines, none."""
    lines = cell.delay_lines if isinstance(cell, DelayedCell) else ()
    return "none" if width == sum(line.channels for line in lines) else cell.recurrence_kind
