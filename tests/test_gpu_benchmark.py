"""GPU time is scarce, so the command that uses it is rehearsed here."""

from itertools import takewhile
from pathlib import Path

import psutil

from benchmarks import gpu
from tests import processes


def test_the_parts_that_have_targets_end_within_ten_minutes():
    targeted = takewhile(lambda named: named[0] != "other-steps", gpu.parts(Path()).items())
    assert sum(part.seconds for _, part in targeted) <= 570


def test_a_part_that_hangs_or_fails_loses_neither_its_results_nor_the_later_parts(
    tmp_path, monkeypatch
):
    scripts = {
        "hangs": "import subprocess; p = subprocess.Popen(['sleep', '60']); print(p.pid); p.wait()",
        "fails": "print('half'); raise SystemExit(3)",
        "works": "print('whole')",
    }
    for name, script in scripts.items():
        (tmp_path / f"{name}.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    parts = {name: gpu.Part(3 if name == "hangs" else 60, [name]) for name in scripts}
    assert not gpu.run_parts(parts, tmp_path / "results.txt")
    lines = (tmp_path / "results.txt").read_text().splitlines()
    assert lines[-1] == "hangs: OUT OF TIME, fails: FAILED, works: done"
    assert {"half", "whole"} < set(lines)
    worker = int(next(line for line in lines if line.isdigit()))
    alive = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    assert worker not in alive


def test_every_part_runs_on_the_cpu(tmp_path):
    printed = processes.python(
        "-m", "benchmarks.gpu", "--rehearse", "--patience=5", "--out", tmp_path
    )
    assert printed == (tmp_path / "results.txt").read_text()
    assert printed.splitlines()[-1] == ", ".join(f"{name}: done" for name in gpu.parts(tmp_path))
    for target in (92, 190, 110):
        assert f"(at most {target})" in printed
    assert "(at least 130000)" in printed
