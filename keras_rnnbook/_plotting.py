"""Matplotlib, which is an extra and is imported only on use."""

from typing import Any


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: `pip install matplotlib`.") from error
    return pyplot
