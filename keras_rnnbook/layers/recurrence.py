"""The computation of a recurrent layer, apart from Keras's flags and calling conventions."""

import tensorflow as tf

from keras_rnnbook._types import State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.ops import NoiseSource


class Recurrence:
    """A function from sequences and an initial state to outputs and a final state.

    Wrappers, decoders and gradient methods run a layer through the one that `get_recurrence`
    returns. That skips flags such as `stateful`, and so leaves the state to the caller.

    Attributes:
        state_sizes: The width of each state tensor, by name.
        output_widths: The width of each output. Only an unmerged `Bidirectional` has two.
    """

    state_sizes: dict[str, int]
    output_widths: list[int]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        """Run over the sequences `x`, `(batch, time, features)`, starting from `state`."""
        raise NotImplementedError

    def get_children(self, input_size: int) -> list[tuple["Recurrence", int]]:
        """Return the recurrences directly within this one, each with the width of its input."""
        return []

    def get_cells(self, input_size: int) -> list[tuple[Cell, int]]:
        """Return all the cells within, in the order of the state, each with its input's width."""
        cells = []
        for child, child_input_size in self.get_children(input_size):
            cells += child.get_cells(child_input_size)
        return cells

    def get_noise_sources(self, input_size: int) -> list[NoiseSource]:
        """Return all the sources of training noise within."""
        sources = []
        for child, child_input_size in self.get_children(input_size):
            sources += child.get_noise_sources(child_input_size)
        return sources
