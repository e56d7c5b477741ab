"""Putting off Ctrl-C and SIGTERM until the work in hand is safe."""

import signal
import threading
import time
from types import FrameType
from typing import NoReturn

# torchrun passes on a Ctrl-C that its workers may already have had from the terminal.
_ECHO_SECONDS = 3.0


class StopRequest:
    """Within its block, SIGINT and SIGTERM only set `received`. A second one stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._when = 0.0

    def __enter__(self) -> "StopRequest":
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = {
            number: signal.signal(number, self._note)
            for number in (signal.SIGINT, signal.SIGTERM)
            if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def stop(self) -> NoReturn:
        """End as the signal would have, but through `finally` blocks."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._when = number, time.monotonic()
        elif time.monotonic() > self._when + _ECHO_SECONDS:
            self.stop()
