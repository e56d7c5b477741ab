import pickle

import numpy as np
import pytest

from ccgr_data import catalog
from ccgr_data.ingest.ccgr.subject_table import read_demographics
from ccgr_data.synthetic import write_tree


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walkers")
    write_tree(folder, subjects=[2, 601])
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.pkl")}


def test_the_layout_is_the_full_downloads(tree):
    files = sorted((tree / "601/BG1/90_3.avi").iterdir())
    assert [path.name for path in files] == [
        "90_3par-601-BG1.pkl",
        "90_3pose-601-BG1.pkl",
        "90_3rgb-601-BG1.pkl",
        "90_3sil-601-BG1.pkl",
    ]
    arrays = [pickle.loads(path.read_bytes()) for path in files]
    assert [array.dtype for array in arrays] == [np.uint8, np.float32, np.uint8, np.uint8]
    assert len({len(array) for array in arrays}) == 1


def test_subjects_share_their_cells_and_lengths_vary(tree):
    for walk in catalog.WALKS:
        first, second = (
            {path.name for path in (tree / subject / walk.folder).iterdir()}
            for subject in ("2", "601")
        )
        assert first == second
        assert len(first) == (33 if walk.covariate in ("NM", "BG", "CL") else 2)
    assert len({path.stat().st_size for path in tree.glob("2/NM1/*/*sil*")}) > 3


def test_it_is_marked_synthetic_and_has_a_subject_table(tree):
    assert "not CCGR data" in (tree / "SYNTHETIC.txt").read_text()
    people = read_demographics(tree / "subjects.csv").people
    assert {subject: person.gender for subject, person in people.items()} == {
        2: "female",
        601: "male",
    }


@pytest.mark.parametrize("seed", [0, 1])
def test_a_subject_depends_on_the_seed_alone(tree, tmp_path, seed):
    write_tree(tmp_path, seed, subjects=[601])
    assert (contents(tmp_path / "601") == contents(tree / "601")) == (seed == 0)
