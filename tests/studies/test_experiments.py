import csv

import pytest

from ccgr_data.evaluation import load_report
from ccgr_data.studies import baseline_recipes
from ccgr_data.training import Trainer
from tests import processes
from tests.training.helpers import TINY, make_store

BRIEF = [*TINY, "--steps=1"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    cells = [f"{w}/{v}" for w in ("NM1", "NM2", "BG", "CL", "UB") for v in ("L1-000", "L1-090")]
    keys = [f"{subject:04d}/{cell}" for subject in (1, 2, 601, 602, 603) for cell in cells]
    return make_store(tmp_path_factory.mktemp("store"), keys, also=["pose"])


def figures(path):
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    return {(row["row"], row["column"]): float(row["percent"]) for row in rows}


def test_table4_scores_five_groups_on_two_ranks_and_then_repeats_no_work(
    ccgr, store, tmp_path, monkeypatch
):
    command = ["study", "table4", store, *BRIEF, "--out", tmp_path]
    first, second = processes.ranks(2, "-m", "ccgr_data", *command)
    assert (first.count("Table 4"), second) == (1, "")
    table = figures(tmp_path / "table4.csv")
    assert [row for row, _ in table] == ["A", "A", "B1", "B2", "B3", "C", "C"]
    assert table["B2", "rank-1"] == load_report(tmp_path / "B2").rank1
    assert (tmp_path / "table4.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.delattr(Trainer, "step")
    assert ccgr(*command).code == 0


def test_figure9_grows_the_probes_of_one_run(ccgr, store, tmp_path):
    assert ccgr("study", "figure9", store, *BRIEF, "--out", tmp_path).code == 0
    table, report = figures(tmp_path / "figure9.csv"), load_report(tmp_path / "run")
    assert list(dict.fromkeys(row for row, _ in table)) == ["1", "3", "8", "9"]
    assert table["1", "rank-1 easy"] == pytest.approx(report.by_probe["NM2"])
    assert table["9", "rank-1 hard"] == pytest.approx(report.rank1_hard)
    assert (tmp_path / "figure9.pdf").read_bytes().startswith(b"%PDF")

    first = (tmp_path / "figure9.md").read_text("utf-8")
    assert report.caveat in first and report.provenance.digest in first
    assert ccgr("evaluate", tmp_path / "run", "--views=L1-000", "--out", tmp_path / "run").code == 0
    assert ccgr("study", "figure9", store, *BRIEF, "--out", tmp_path).code == 0
    assert (tmp_path / "figure9.md").read_text("utf-8") == first


MINE = """
from torch import nn

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 4)

    def forward(self, clips):
        return self.head(clips.POOL((1, 3)))
"""


def test_models_of_one_name_each_get_a_row(ccgr, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pool in (("first", "mean"), ("second", "amax")):
        (tmp_path / f"{name}.py").write_text(MINE.replace("POOL", pool))
    words = ["--model=first.py:Mine,second.py:Mine", "--steps=1", "--batch=2x2", "--frames=3"]
    result = ccgr("study", "baselines", store, *words, "--modality=silhouette", "--out=study")
    assert result.code == 0, result.err
    rows = {row for row, _ in figures(tmp_path / "study/baselines.csv")}
    assert rows > {"Mine-silhouette", "Mine-silhouette-2"}


def test_baselines_says_how_long_it_takes_and_compares_its_runs(ccgr, store, tmp_path):
    result = ccgr(
        "study", "baselines", store, *BRIEF, "--model=geinet,gaitgraph", "--out", tmp_path
    )
    assert result.err.index("Training will take about") < result.err.index("Training geinet")
    rows = {row for row, _ in figures(tmp_path / "baselines.csv")}
    assert rows > {"geinet-silhouette, geinet, silhouette", "gaitgraph-pose, gaitgraph, pose"}


def test_all_baselines_are_the_rows_of_tables_2_and_3():
    modalities = [recipe.modality for recipe in baseline_recipes("demo://")]
    assert [modalities.count(name) for name in ("silhouette", "parsing", "pose")] == [7, 6, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["table5"], "Choose from: table4, figure9, baselines"),
        (["table4", "--preset=A"], "Leave --preset out"),
        (["figure9", "--no-score"], "Leave --no-score out"),
        (["figure9", "--model=geinet,cstl"], "takes one model"),
        (["baselines", "--model=geinet", "--modality=pose"], "geinet takes silhouette; got pose"),
    ],
)
def test_wrong_use_is_refused_before_any_training(ccgr, store, tmp_path, words, message):
    result = ccgr("study", *words, store, *BRIEF, "--out", tmp_path / "study")
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (tmp_path / "study").exists()
