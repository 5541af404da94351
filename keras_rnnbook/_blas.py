"""Keeps NumPy's linear algebra on one thread, where its matrices are small.

OpenBLAS's threads spin while they wait for each other. Beside one busy process that makes a small
solve many times slower.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_ACTIVE_LIMIT = ExitStack()
_users = 0  # how many calls of `one_thread` are running


@cache
def _blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is the process's, so the last user to leave lifts it."""
    global _users
    with _LOCK:
        if _users == 0:
            _ACTIVE_LIMIT.enter_context(_blas_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if _users == 0:
                _ACTIVE_LIMIT.close()
