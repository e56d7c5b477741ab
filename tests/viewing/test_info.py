import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from ccgr_data import catalog
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.roots import open_store
from ccgr_data.viewing.people import draw_people
from ccgr_data.viewing.summary import summarize
from tests.store.test_format import FORMAT_1


@pytest.fixture
def info(ccgr, uneven):
    return lambda *arguments: json.loads(ccgr("info", uneven, "--json", *arguments).out)


def present(counts):
    return {name: count for name, count in counts.items() if count}


def test_a_sequence_counts_once_whatever_its_modalities(info):
    summary = info()
    assert (summary["subjects"], summary["sequences"], summary["synthetic"]) == (4, 37, False)
    assert summary["splits"] == {
        "train": {"subjects": 2, "sequences": 35},
        "test": {"subjects": 2, "sequences": 2},
    }
    assert present(summary["covariates"]) == {"NM": 35, "BG-TC": 1, "CL": 1}
    assert [summary["views"][name] for name in ("L1-000", "L2-000", "overhead")] == [3, 1, 2]
    assert summary["coverage"]["NM1"] == [2] + [1] * 32
    assert present(summary["ages"]) == {"<19": 1, "19-30": 1, "unknown": 2}
    assert present(summary["genders"]) == {"male": 1, "unknown": 3}


def test_lengths_and_sizes(info):
    modalities = info()["modalities"]
    assert [held["sequences"] for held in modalities.values()] == [36, 2, 1, 1]
    frames = {"shortest": 1, "median": 3, "mean": 3.1, "longest": 8, "total": 110}
    assert modalities["silhouette"]["frames"] == frames
    parts = [info("--split", split)["modalities"]["silhouette"] for split in ("train", "test")]
    assert sum(part["stored_bytes"] for part in parts) == modalities["silhouette"]["stored_bytes"]


def test_filters_and_modalities_narrow_it(info):
    assert list(info("--subjects", "803")["modalities"]) == ["parsing"]
    assert info("--modality", "par,pose")["sequences"] == 3
    assert info("--age", "19-30")["sequences"] == 2
    assert info("--preset", "B1", "--subjects", "1")["sequences"] == 8


def test_the_text_has_the_root_as_it_is_and_the_coverage(ccgr, uneven):
    lines = [" ".join(line.split()) for line in ccgr("info", uneven).out.splitlines()]
    assert lines[0] == uneven
    assert "37 sequences of 4 subjects" in lines
    assert "NM1 34 █▒▒▒▒▒▒▒▒ ▒▒▒▒▒▒▒▒▒ ▒▒▒▒▒▒▒▒▒ ▒▒▒▒▒ ▒" in lines
    assert "CL 1 ········· ········· ········· ····· ▒" in lines


def test_the_coverage_picture_has_a_cell_for_each_walk_and_view(ccgr, uneven, tmp_path):
    assert ccgr("info", uneven, "--out", str(tmp_path / "coverage.png")).code == 0
    with Image.open(tmp_path / "coverage.png") as picture:
        cells = {colour: area / 15**2 for area, colour in picture.getcolors(2**16)}
    assert (cells[130, 220, 255], cells[0, 0, 0]) == (1, 54 * 33 - 36)


def test_it_reads_no_shard(ccgr, info, uneven, tmp_path):
    bare = shutil.copytree(uneven, tmp_path / "bare", ignore=shutil.ignore_patterns("*.tar"))
    assert json.loads(ccgr("info", str(bare), "--json").out) == info() | {"root": str(bare)}


def test_the_demo_is_marked(ccgr):
    assert "synthetic" in ccgr("info", "demo://").out.splitlines()[0]


def test_wrong_use_and_a_missing_store(ccgr, uneven, tmp_path):
    for arguments in (["--subjects", "5"], ["--modality", "depth"], ["--out", "coverage.txt"]):
        result = ccgr("info", uneven, *arguments)
        assert (result.code, result.out) == (2, "") and arguments[1] in result.err
    assert ccgr("info", str(tmp_path)).code == 1


def test_catalog_puts_names_beside_folders(ccgr):
    pairs = {tuple(line.split()[:2]) for line in ccgr("catalog").out.splitlines()}
    assert pairs >= {(record.name, record.folder) for record in (*catalog.WALKS, *catalog.VIEWS)}
    tables = json.loads(ccgr("catalog", "--json").out)
    assert tuple(catalog.View(**row) for row in tables["views"]) == catalog.VIEWS


def test_looking_needs_neither_torch_nor_a_unicode_terminal(uneven, tmp_path):
    commands = [["info", uneven], ["catalog"], ["show", uneven, "--out", str(tmp_path / "a.png")]]
    script = f"""
import sys
from ccgr_data.cli import main
for command in {commands!r}:
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code
sys.exit("torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "#++++++++" in output


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_subjects_by_age_and_gender_are_saved(ccgr, root, tmp_path, name, start):
    assert ccgr("info", root, "--people", tmp_path / name).code == 0
    assert (tmp_path / name).read_bytes().startswith(start)
    result = ccgr("info", root, "--subjects", "3", "--people", tmp_path / name)
    assert (result.code, "--demographics" in result.err) == (2, True)


def test_the_bars_count_subjects(root):
    [axes] = draw_people(summarize(open_store(root), GridSelection({}))).axes
    ages = [label.get_text() for label in axes.get_xticklabels()]
    assert ages == ["<19", "19-30", "31-45", "46-60", ">60", "unknown"]
    assert {bars.get_label(): list(bars.datavalues) for bars in axes.containers} == {
        "female (1)": [1, 0, 0, 0, 0, 0],
        "male (2)": [0, 1, 0, 0, 0, 1],
        "unknown (4)": [0, 0, 0, 0, 1, 3],
    }


def test_frame_sizes_of_format_1_are_read_from_its_shards(ccgr):
    summary = json.loads(ccgr("info", FORMAT_1, "--json").out)
    assert summary["modalities"]["pose"]["frame_sizes"] == {"56": 3}
