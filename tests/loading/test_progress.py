from rich.console import Console

from ccgr_data._runtime import progress as module
from ccgr_data._runtime.progress import progress


def test_a_bar_inside_another_shows_nothing(monkeypatch):
    console = Console(force_terminal=True)
    monkeypatch.setattr(module, "stderr", console)
    with console.capture() as shown:
        with progress("Outer", 1), progress("Inner", 1) as advance:
            advance(1)
        with progress("Later", 1):
            pass
    assert [title in shown.get() for title in ("Outer", "Inner", "Later")] == [True, False, True]
