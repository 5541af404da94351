"""What a recurrent layer computes, apart from Keras's flags and conventions."""

import tensorflow as tf

from keras_rnnbook._types import State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.ops import NoiseSource


class Recurrence:
    """Wrappers, decoders and gradient methods reach a layer through this, by `core_of`."""

    state_sizes: dict[str, int]
    output_widths: list[int]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        """Runs forward in time from `state`."""
        raise NotImplementedError

    def parts(self, width: int) -> list[tuple["Recurrence", int]]:
        """The cores within, each with the width of its input if this one's is `width`."""
        return []

    def get_cells(self, width: int) -> list[tuple[Cell, int]]:
        return [found for part, n in self.parts(width) for found in part.get_cells(n)]

    def get_noise_sources(self, width: int) -> list[NoiseSource]:
        return [noise for part, n in self.parts(width) for noise in part.get_noise_sources(n)]
