"""The usual size of a feed's changes, by which the forecaster scales its targets."""

from typing import ClassVar

import numpy as np

from keras_rnnbook.data.scaling import running_rate, running_variance
from keras_rnnbook.online.component import Component

_CHANGE_MEMORY, _CLIPPING_MEMORY = 1000, 200  # steps
_LARGEST = 5  # usual sizes


class ChangeSize(Component):
    """A root mean square which one large change hardly moves, and which many soon do."""

    keys: ClassVar = {"count": "count", "size": "size", "clipping": "clipping"}

    def __init__(self, *shape: int) -> None:
        self.count, self.size, self.clipping = np.zeros((3, *shape))  # The last is a share.

    def __call__(self, x: np.ndarray, counted: np.ndarray | bool = True) -> np.ndarray:
        """Counts `x`, and returns it without its excess over a few usual sizes."""
        x, whole = self.clipped(x), x
        large = abs(x) < abs(whole)
        self.clipping = self.clipping + counted * (large - self.clipping) / _CLIPPING_MEMORY
        moved = counted & (abs(x) > 0)  # A stuck sensor says nothing about its changes.
        # No true size lets more than this share be large (Chebyshev), so it must catch up.
        hurry = large & (self.clipping > 1 / _LARGEST**2)
        rate = np.maximum(running_rate(self.count, _CHANGE_MEMORY), hurry / _LARGEST**2)
        variance = running_variance(self.size**2, rate, 0, x**2)
        self.count, self.size = self.count + moved, np.where(moved, np.sqrt(variance), self.size)
        return x

    def clipped(self, x: np.ndarray) -> np.ndarray:
        limit = np.where(self.size > 0, _LARGEST * self.size, np.inf)
        return np.minimum(np.maximum(x, -limit), limit)

    def standard(self, x: np.ndarray) -> np.ndarray:
        return x / np.where(self.size > 0, self.size, np.inf)
