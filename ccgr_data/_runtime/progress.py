"""Progress bars and messages, on stderr. Both are plain text, so a notebook needs no widgets."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from tqdm import tqdm

Advance = Callable[[float], None]

_IN_NOTEBOOK = Console().is_jupyter
_SECONDS_BETWEEN_LOG_LINES = 30
_WITH_TOTAL = "{l_bar}{bar}| {elapsed}, {remaining} left"
_WITHOUT_TOTAL = "{desc}: {n:,.0f} in {elapsed}"
_showing = threading.Lock()


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # no background thread
    _lock = threading.RLock()  # tqdm's own is a semaphore, which a killed job would leave behind


class _Console(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        """Print above the bar, if there is one."""
        with _Bar.external_write_mode(sys.stderr):
            super().print(*objects, **options)


class _LogLines:
    """Writes each redrawing of a bar as a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            sys.stderr.write(f"{line}\n")


stderr = _Console(
    stderr=True,
    # Markup is off so that paths and other users' text are shown as they are.
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    # In a notebook, rich would make each message an output of its own, and write colour codes.
    force_jupyter=False,
    force_terminal=False if _IN_NOTEBOOK else None,
)


@contextmanager
def progress(title: str, total: float | None, *, show: bool = True) -> Iterator[Advance]:
    """A bar with the time left. Yields a function that advances it, from any thread.

    A log file gets a line now and then instead. While another bar is open, this one is hidden.
    """
    if not (show and _showing.acquire(blocking=False)):
        yield lambda amount: None
        return
    with ExitStack() as stack:
        stack.callback(_showing.release)
        if _IN_NOTEBOOK:
            _close_when_the_cell_ends(stack)
        where: dict[str, Any] = {}
        if not (_IN_NOTEBOOK or stderr.is_terminal):
            pause = _SECONDS_BETWEEN_LOG_LINES
            where = {"file": _LogLines(), "mininterval": pause, "delay": pause}
        layout = _WITH_TOTAL if total else _WITHOUT_TOTAL
        bar = _Bar(desc=title, total=total, bar_format=layout, miniters=0, **where)
        stack.enter_context(bar)

        def advance(amount: float) -> None:
            with bar.get_lock():
                bar.update(min(amount, total - bar.n) if total else amount)

        yield advance


def _close_when_the_cell_ends(stack: ExitStack) -> None:
    """A notebook keeps the last traceback, and with it any generator that has a bar open."""
    if threading.current_thread() is not threading.main_thread():
        return  # a user's own thread may outlast the cell

    def close(result: object) -> None:
        stack.close()

    events = sys.modules["IPython"].get_ipython().events
    events.register("post_run_cell", close)
    stack.callback(events.unregister, "post_run_cell", close)
