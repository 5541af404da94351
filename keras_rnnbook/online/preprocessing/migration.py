"""Reads a preprocessor's state from format 2, which kept the guard and the scaler as one."""

from collections.abc import Callable

import numpy as np

_KEYS_IN_FORMAT_2 = {
    "guard/low": "low",
    "guard/high": "high",
    "guard/last_good": "last",
    "guard/last_outlier": "previous",
    "guard/evidence": "evidence",
    "guard/is_silent": "silent",
    "guard/reading_count": "count",
    "scaler/count": "count",
    "scaler/mean": "mean",
    "scaler/variance": "variance",
    "scaler/level_change": "jump",
}


def upgrade_tensor(
    key: str, read_old: Callable[[str], np.ndarray], fresh: np.ndarray
) -> np.ndarray:
    """Return one tensor of a `PreprocessorState`.

    Args:
        key: Its name within that state, such as `guard/low`.
        read_old: Returns the preprocessor's array under a key of format 2.
        fresh: Its value in a new preprocessor, which stands in for what format 2 lacked.
    """
    if key == "guard/after_outlier":
        return read_old("evidence") > 0
    return read_old(_KEYS_IN_FORMAT_2[key]) if key in _KEYS_IN_FORMAT_2 else fresh
