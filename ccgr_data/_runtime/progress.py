"""Progress and messages: on stderr or, for a notebook's bars, in the cell that began the work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from ccgr_data._runtime.notebook import IN_KERNEL, CellBar, closed_with_cell

Advance = Callable[[float], None]

stderr = Console(
    stderr=True,
    # Markup is off so that paths and other users' text are shown as they are.
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    # In a kernel, rich would make each message an output of its own. And a kernel asks for colour,
    # which rich takes for a terminal.
    force_jupyter=False,
    force_terminal=False if IN_KERNEL else None,
)
_showing = Lock()


@contextmanager
def progress(title: str, total: float | None, *, show: bool = True) -> Iterator[Advance]:
    """A bar with the time left. Yields a function that advances it, from any thread.

    In a log file, where no bar can be drawn, it writes a line now and then instead. While another
    bar is open, it shows nothing.
    """
    if not (show and _showing.acquire(blocking=False)):
        yield lambda amount: None
        return
    with ExitStack() as stack:
        stack.callback(_showing.release)
        if IN_KERNEL:
            closed_with_cell(stack)
            yield stack.enter_context(CellBar(title, total)).advance
        else:
            yield stack.enter_context(_stderr_bar(title, total))


@contextmanager
def _stderr_bar(title: str, total: float | None) -> Iterator[Advance]:
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, disable=not stderr.is_terminal) as bar:
        bar.add_task(title, total=total)
        task = bar.tasks[0]
        next_line = 10.0

        def advance(amount: float) -> None:
            nonlocal next_line
            bar.advance(task.id, amount)
            if bar.disable and (elapsed := task.elapsed or 0) > next_line:
                next_line = elapsed + max(10, elapsed / 10)
                left = f"{task.percentage:.0f}%, {task.time_remaining or 0} s left"
                stderr.print(f"{title}: {left if total else f'{task.completed:,.0f} so far'}")

        yield advance
