"""What a recurrent layer computes, apart from Keras's flags and conventions."""

import tensorflow as tf

from keras_rnnbook._types import State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.engines import Context, Result
from keras_rnnbook.ops import Noise


class Core:
    """Wrappers, decoders and gradient methods reach a layer through this, by `core_of`."""

    state_sizes: dict[str, int]
    output_widths: list[int]

    def advance(self, x: tf.Tensor, state: State, context: Context, every_step: bool) -> Result:
        """Runs forward in time from `state`."""
        raise NotImplementedError

    def parts(self, width: int) -> list[tuple["Core", int]]:
        """The cores within, each with the width of its input if this one's is `width`."""
        return []

    def cells(self, width: int) -> list[tuple[Cell, int]]:
        return [found for part, n in self.parts(width) for found in part.cells(n)]

    def noises(self, width: int) -> list[Noise]:
        return [noise for part, n in self.parts(width) for noise in part.noises(n)]
