"""A progress bar for a Jupyter kernel, which needs no widgets."""

import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from html import escape
from importlib import import_module

from rich.console import Console

IN_KERNEL = Console().is_jupyter

_REDRAW_EVERY = 0.5  # seconds


class CellBar:
    """One output that is redrawn in place, so no thread can draw it in another cell."""

    def __init__(self, title: str, total: float | None) -> None:
        self._title, self._total, self._done = title, total, 0.0
        self._began = self._drawn = time.monotonic()
        self._lock, self._open = threading.Lock(), True
        display = import_module("IPython.display").display
        self._output = display(self._contents(), raw=True, display_id=True)

    def __enter__(self) -> "CellBar":
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._open = False
            self._output.update(self._contents(), raw=True)

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if self._open and time.monotonic() > self._drawn + _REDRAW_EVERY:
                self._drawn = time.monotonic()
                self._output.update(self._contents(), raw=True)

    def _contents(self) -> dict[str, str]:
        seconds = time.monotonic() - self._began
        share = self._done / self._total if self._total else None
        amount = f"{self._done:,.0f}" if share is None else f"{share:.0%}"
        text = f"{self._title}: {amount} in {timedelta(seconds=int(seconds))}"
        if self._open and share:
            text += f", {timedelta(seconds=int(seconds * max(0, 1 - share) / share))} left"
        elif not self._open and share is not None and amount != "100%":
            text += ", stopped"
        bar = "" if share is None else f'<progress value="{share:.3f}"></progress> '
        return {"text/plain": text, "text/html": bar + escape(text)}


def closed_with_cell(stack: ExitStack) -> None:
    """Close `stack` when the running cell ends, at the latest.

    A kernel keeps the last traceback, and with it any generator that an error left suspended.
    """
    if threading.current_thread() is not threading.main_thread():
        return  # a user's own thread may outlast the cell

    def close(result: object) -> None:
        stack.close()

    events = import_module("IPython").get_ipython().events
    events.register("post_run_cell", close)
    stack.callback(events.unregister, "post_run_cell", close)
