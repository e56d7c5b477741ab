"""Deferring the signals that stop a job until its work is saved."""

import signal
import threading
import time
from types import FrameType
from typing import NoReturn

# torchrun passes on a Ctrl-C that its workers may already have had from the terminal.
_ECHO_SECONDS = 3.0
# Schedulers send SIGUSR1 or SIGUSR2 shortly before a time limit. Windows has neither.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class StopRequest:
    """Within its block, a signal to stop only sets `received`. A second one stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._when = 0.0

    def __enter__(self) -> "StopRequest":
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = {
            number: signal.signal(number, self._note)
            for number in _SIGNALS
            if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def stop(self) -> NoReturn:
        """End as the signal would have, but through `finally` blocks."""
        number = self.received or signal.SIGTERM  # another rank may have had the signal
        # For SIGINT this raises KeyboardInterrupt. A launcher's own handler may requeue the job.
        if self.received and callable(handler := self._previous[number]):
            handler(number, None)
        raise SystemExit(128 + number)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._when = number, time.monotonic()
        elif time.monotonic() > self._when + _ECHO_SECONDS:
            self.stop()
