"""Has a feed move by whole calls, whatever other threads, signals and errors do meanwhile."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SIGNALS = sorted(map(int, signal.valid_signals()))
_STOPS = {signal.SIGINT, signal.SIGTERM}


class Turns:
    """Threads wait for the `lock`, and a signal's handler for the end of a turn.

    A feed is `torn` from the start of a move to its end, so also for good if it never gets there.
    """

    def __init__(self, lock: Any, remedy: str) -> None:
        self.lock, self.torn, self._remedy = lock, False, remedy

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self.lock, _deferring_signals():  # first, as the call that holds it may yet be torn
            if self.torn:
                raise ValueError(
                    "Expected each call to have run to its end. One has failed or was interrupted "
                    f"twice, and has left its steps half learned. {self._remedy}."
                )
            yield

    @contextmanager
    def moving(self) -> Iterator[None]:
        with self.taken():
            self.torn = True
            yield
            self.torn = False


class _Deferral:
    """Stands in for the handlers. A second request to stop does not wait, to end a long turn."""

    active = False

    def __init__(self, handlers: dict[int, Any]) -> None:
        self.handlers, self.pending = handlers, dict[int, object]()

    def __call__(self, number: int, frame: object) -> None:
        if not self.active or (number in _STOPS and _STOPS & self.pending.keys()):
            self.handlers[number](number, frame)
        else:
            self.pending[number] = frame

    def deliver(self) -> None:
        """Runs each handler that waits, even if one before it raises."""
        with ExitStack() as stack:
            for number, frame in reversed(self.pending.items()):
                stack.callback(self.handlers[number], number, frame)


@contextmanager
def _deferring_signals() -> Iterator[None]:
    # Only the main thread runs handlers.
    if threading.current_thread() is not threading.main_thread() or _Deferral.active:
        yield
        return
    deferral = _Deferral({n: own for n in _SIGNALS if callable(own := signal.getsignal(n))})
    try:
        for number in deferral.handlers:
            signal.signal(number, deferral)
        _Deferral.active = True
        yield
    finally:
        _Deferral.active = False
        for number, handler in deferral.handlers.items():
            if signal.getsignal(number) is deferral:  # A handler may have set another.
                signal.signal(number, handler)
        deferral.deliver()
