import json

from PIL import Image


def test_the_demo_goes_all_the_way_and_says_that_it_is_synthetic(ccgr, tmp_path):
    result = ccgr("demo", "--out", tmp_path, "--steps", 3)
    assert result.code == 0, result.err
    for step in result.out.split("\n\n")[:4]:
        assert "synthetic" in step.lower()
    scores = json.loads(ccgr("evaluate", tmp_path / "run/embeddings.npz", "--json").out)
    assert 0 < scores["rank1_hard"] <= scores["rank5_hard"] <= 100
    with Image.open(tmp_path / "walkers.png") as picture:
        assert picture.width > 9 * 64
