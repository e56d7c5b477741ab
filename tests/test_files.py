import os
import sys
from pathlib import Path

import pytest

from ccgr_data._runtime.files import atomic_write
from tests import processes


def test_two_writes_at_once_never_mix(tmp_path):
    path = tmp_path / "a.npz"
    with atomic_write(path) as slow:
        slow.write(b"slow ")
        with atomic_write(path) as quick:
            quick.write(b"quick")
        assert path.read_bytes() == b"quick"
        slow.write(b"writer")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow writer"]


def test_a_tilde_that_the_shell_left_means_the_home_folder(ccgr, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for command in ("show", "info"):
        assert ccgr(command, root, f"--out=~/{command}.png").code == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "info.png", "show.png"]


def test_a_file_that_windows_holds_open_is_waited_for(tmp_path, monkeypatch):
    refusal = PermissionError(13, "Access is denied")
    refusal.winerror = 5
    refusals, replace = [refusal, refusal], Path.replace

    def as_windows_does(new, old):
        if refusals:
            raise refusals.pop()
        return replace(new, old)

    monkeypatch.setattr(Path, "replace", as_windows_does)
    with atomic_write(tmp_path / "a") as file:
        file.write(b"new")
    assert ((tmp_path / "a").read_bytes(), refusals) == (b"new", [])


KILLED_WRITER = """
import pathlib, sys, time
from ccgr_data._runtime.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    print("writing", flush=True)
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
def test_a_scratch_file_is_removed_once_its_job_has_been_killed(tmp_path):
    process = processes.start("-c", KILLED_WRITER, tmp_path / "a.npz")
    try:
        process.stdout.readline()
        with atomic_write(tmp_path / "b.png"):
            pass
        assert len(list(tmp_path.glob(".a.npz.*.partial"))) == 1
    finally:
        process.kill()
        process.communicate()
    with atomic_write(tmp_path / "b.png"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["b.png"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
def test_another_machines_scratch_file_waits_a_day_unless_its_file_is_written_again(tmp_path):
    kept = [".b.npz.0123456789abcdef.partial", ".notes.partial", "c.01234567.partial"]
    old, same_file = ".c.npz.01234567.partial", ".a.npz.0123456789abcdef.partial"
    for name in (*kept, old, same_file):
        (tmp_path / name).touch()
    for name in (*kept[1:], old):
        os.utime(tmp_path / name, (0, 0))
    with atomic_write(tmp_path / "a.npz"):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "a.npz"}
