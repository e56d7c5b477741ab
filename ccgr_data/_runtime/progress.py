"""Progress and messages, always on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

# Markup is off so that paths and other users' text are shown as they are.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_showing = Lock()


@contextmanager
def progress(
    title: str, total: float | None, *, show: bool = True
) -> Iterator[Callable[[float], None]]:
    """A bar with the time left. Yields a function that advances it, from any thread.

    In a log file, where no bar can be drawn, it writes a line now and then instead. While another
    bar is open, it shows nothing.
    """
    show = show and _showing.acquire(blocking=False)
    try:
        with _bar(title, total, show) as advance:
            yield advance
    finally:
        if show:
            _showing.release()


@contextmanager
def _bar(title: str, total: float | None, show: bool) -> Iterator[Callable[[float], None]]:
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, disable=not (show and stderr.is_terminal)) as bar:
        bar.add_task(title, total=total)
        task = bar.tasks[0]
        next_line = 10.0

        def advance(amount: float) -> None:
            nonlocal next_line
            bar.advance(task.id, amount)
            if show and bar.disable and (elapsed := task.elapsed or 0) > next_line:
                next_line = elapsed + max(10, elapsed / 10)
                left = f"{task.percentage:.0f}%, {task.time_remaining or 0} s left"
                stderr.print(f"{title}: {left if total else f'{task.completed:,.0f} so far'}")

        yield advance
