"""Has a feed move by whole calls, whatever other threads and signals do meanwhile."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS: tuple[int, ...] = signal.SIGINT, signal.SIGTERM


class Turns:
    """Threads wait for the `lock`, and a signal's handler for the end of a move."""

    def __init__(self, lock: Any, remedy: str) -> None:
        self.lock, self.torn, self._remedy = lock, False, remedy

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self.lock:  # first, as the call that holds it may yet be torn
            if self.torn:
                raise ValueError(
                    "Expected each call to have run to its end. One was interrupted twice, and has "
                    f"left its steps half learned. {self._remedy}."
                )
            yield

    @contextmanager
    def moving(self) -> Iterator[None]:
        with self.taken(), self._deferring_signals():
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                self.torn = True
                raise

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """A second signal does not wait, so that a long move can still be stopped."""
        pending: list[int] = []

        def deliver() -> None:
            while pending:
                handlers[number := pending.pop()](number, None)

        def defer(number: int, frame: object) -> None:
            pending.append(number)
            if len(pending) > 1:
                self.torn = True  # A handler may try to save, and may never return.
                deliver()
                self.torn = False

        # Only the main thread runs handlers.
        watched = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        handlers = {n: handler for n in watched if callable(handler := signal.getsignal(n))}
        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            deliver()
