"""Keeps NumPy's linear algebra on one thread, where its matrices are small.

OpenBLAS's threads spin while they wait for each other. Beside one busy process that makes a small
solve many times slower.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_LOCK, _LIMIT = threading.Lock(), ExitStack()
_users = 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the process's, so the last thread to leave restores it."""
    global _users
    with _LOCK:
        if not _users:
            _LIMIT.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _LIMIT.close()
