"""The usual size of a feed's changes or errors, by which the forecaster standardises them."""

from typing import ClassVar

import numpy as np

from keras_rnnbook.data.scaling import running_rate, running_variance
from keras_rnnbook.online.component import Component

_SCALE_MEMORY = 1000  # time steps
_CLIPPED_SHARE_MEMORY = 200  # time steps
_CLIP = 5  # times the scale


class RobustScale(Component):
    """A running root mean square, which one large value hardly moves, and which many soon do.

    Attributes:
        scale: The root mean square, in the shape of the values. It is zero until one was not.
    """

    keys: ClassVar = {"count": "_count", "size": "scale", "clipping": "_clipped_share"}

    def __init__(self, *shape: int) -> None:
        self.scale = np.zeros(shape)
        self._count = np.zeros(shape)
        self._clipped_share = np.zeros(shape)

    def update(self, x: np.ndarray, counts: np.ndarray | bool = True) -> np.ndarray:
        """Take in the values of `x` for which `counts` is True, and return all of `x` clipped."""
        clipped = self.clip(x)
        is_clipped = abs(clipped) < abs(x)
        share_change = counts * (is_clipped - self._clipped_share) / _CLIPPED_SHARE_MEMORY
        self._clipped_share = self._clipped_share + share_change

        # No true scale has more than this share clipped (Chebyshev), so it must then catch up.
        is_too_small = is_clipped & (self._clipped_share > 1 / _CLIP**2)
        rate = np.maximum(running_rate(self._count, _SCALE_MEMORY), is_too_small / _CLIP**2)
        variance = running_variance(self.scale**2, rate, 0, clipped**2)

        is_used = counts & (abs(clipped) > 0)  # A stuck sensor says nothing about its changes.
        self._count = self._count + is_used
        self.scale = np.where(is_used, np.sqrt(variance), self.scale)
        return clipped

    def clip(self, x: np.ndarray) -> np.ndarray:
        """Return `x` without its excess over a few times the scale."""
        limit = np.where(self.scale > 0, _CLIP * self.scale, np.inf)
        return np.minimum(np.maximum(x, -limit), limit)

    def standardize(self, x: np.ndarray) -> np.ndarray:
        """Return `x` in units of the scale, or zero while there is none."""
        return x / np.where(self.scale > 0, self.scale, np.inf)
