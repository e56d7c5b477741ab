import re
import time

import pytest

from ccgr_data._runtime import progress as module
from ccgr_data._runtime.progress import progress, stderr


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(type(stderr), "is_terminal", True)


def test_a_bar_inside_another_shows_nothing(terminal, capsys):
    with progress("Outer", 1), progress("Inner", 1) as advance:
        advance(1)
    with progress("Later", 1):
        pass
    shown = capsys.readouterr().err
    assert [title in shown for title in ("Outer", "Inner", "Later")] == [True, False, True]


def test_a_message_gets_its_own_line_and_a_bar_stops_at_its_total(terminal, capsys):
    with progress("Work", 2) as advance:
        stderr.print("hello")
        advance(3)
    lines = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")]
    assert lines[0] == "hello"
    assert lines[1].startswith("Work: 100%")


def test_a_log_file_gets_whole_lines_and_only_of_slow_work(monkeypatch, capsys):
    with progress("Quick", 1) as advance:
        advance(1)
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LOG_LINES", 0.001)
    with progress("Slow", 4) as advance:
        time.sleep(0.02)
        advance(1)
    assert re.fullmatch(r"(Slow:  25%[^\r\n]* left\n)+", capsys.readouterr().err)
