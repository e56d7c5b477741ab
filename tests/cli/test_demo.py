import re
import shlex

from PIL import Image


def test_the_demo_goes_all_the_way_and_its_next_commands_run(ccgr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = ccgr("demo", "--out", "my demo", "--steps", 3)
    assert result.code == 0, result.err
    *steps, suggestions = result.out.split("\n\n")
    assert all("synthetic" in step.lower() for step in steps)
    scores = dict(re.findall(r"^  (\w+) +([\d.]+)%", result.out, re.M))
    assert list(scores) == ["chance", "untrained", "trained"]
    assert scores["chance"] == "12.5"
    with Image.open("my demo/walkers.png") as picture:
        assert picture.width > 9 * 64

    lines = [shlex.split(line, comments=True) for line in suggestions.splitlines()[1:]]
    evaluate, show, compare = (ccgr(*words[1:]) for words in lines if "ingest" not in words)
    assert (evaluate.code, show.code, compare.code) == (0, 0, 0)
    assert f"& {scores['untrained']} " in compare.out
    assert f"& {scores['trained']} " in compare.out
