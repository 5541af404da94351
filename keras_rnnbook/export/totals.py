"""Running sums and counts for a runtime without float64, by compensated summation.

Float32 alone counts to 2^24 only, and loses the digits of a small addend long before.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Tensors
from keras_rnnbook.export.signatures import check_input_names
from keras_rnnbook.graph import Chunk, NamedState, StepFunction, StepWrapper


class Float32Totals(StepWrapper):
    """Keeps each of a step function's `running_totals` as two float32 state tensors.

    The second one, `<name>_low`, holds what rounding has taken off the first. These come last in
    the state.
    """

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step)
        self._low_names = {}
        for name in step.running_totals:
            low_name = _checks.unique_name(f"{name}_low", self.state)
            self._low_names[name] = low_name
            spec = tf.TensorSpec(step.state[name].shape, tf.float32)
            self.state[name] = spec
            self.state[low_name] = spec
        self.running_totals = ()
        check_input_names(self)

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        inner_state = {name: state[name] for name in self.wrapped.state}
        next_state, outputs = self.wrapped(weights, inner_state, chunk)
        if not self._low_names:
            return next_state, outputs
        # From zeros, a total is that of the chunk alone. The converter merges the work that the
        # two calls have in common.
        zero_totals = {name: tf.zeros_like(state[name]) for name in self._low_names}
        chunk_totals, _ = self.wrapped(weights, inner_state | zero_totals, chunk)
        for name, low_name in self._low_names.items():
            addend = chunk_totals[name] + state[low_name]
            next_state[name], next_state[low_name] = _two_sum(state[name], addend)
        return next_state, outputs


def _two_sum(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `a + b` and its rounding error, by Knuth's algorithm. An overflow has no error."""
    total = a + b
    b_as_added = total - a
    a_as_added = total - b_as_added
    error = (a - a_as_added) + (b - b_as_added)
    return total, tf.where(abs(total) < np.inf, error, 0.0)
