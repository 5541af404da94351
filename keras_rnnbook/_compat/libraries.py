"""Shared libraries that are unloaded again. `ctypes` has no public way to do that."""

import _ctypes
import ctypes
import weakref
from pathlib import Path


def load_library(path: Path) -> ctypes.CDLL:
    """Load a library for as long as the result is referred to."""
    library = ctypes.CDLL(str(path))
    unload = getattr(_ctypes, "dlclose", None) or _ctypes.FreeLibrary  # type: ignore[attr-defined]
    # At exit another thread may still be running its code.
    weakref.finalize(library, unload, library._handle).atexit = False
    return library
