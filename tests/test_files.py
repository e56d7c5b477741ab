from pathlib import Path

from ccgr_data._runtime.files import atomic_write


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
