import hashlib
from collections import Counter

import numpy as np
import pydantic
import pytest

from ccgr_data import catalog
from ccgr_data.catalog.keys import format_key, pack, parse_key, unpack
from ccgr_data.catalog.subjects import OLDEST, subject_id
from ccgr_data.errors import UsageError
from ccgr_data.modalities import modality_named


def test_subjects_and_their_gaps():
    ids = {subject.id for subject in catalog.SUBJECTS}
    assert set(range(1, 1001)) - ids == {*range(135, 164), 803}
    assert Counter(subject.split for subject in catalog.SUBJECTS) == {"train": 571, "test": 399}


def test_covariates_and_walks():
    assert (len(catalog.COVARIATES), len(catalog.WALKS), len(catalog.FACTORS)) == (53, 54, 21)
    assert sum(covariate.group == "mixed" for covariate in catalog.COVARIATES) == 32
    assert len({frozenset(covariate.factors) for covariate in catalog.COVARIATES}) == 53
    assert [c.walks for c in catalog.COVARIATES if c.walks != (c.name,)] == [("NM1", "NM2")]


def test_a_mixed_folder_is_its_factors_folders_joined():
    for covariate in catalog.COVARIATES[21:]:
        joined = "".join(catalog.walk(factor).folder[:-1] for factor in covariate.factors)
        folder = catalog.walk(covariate.name).folder
        # The download names the bag of this one walk twice.
        assert folder == joined + ("BG1" if covariate.name == "UTS-UB-BG-CL" else "1")


def test_views_by_layer():
    layers = Counter((view.layer, view.pitch) for view in catalog.VIEWS)
    assert layers == {(1, 5): 9, (2, 30): 9, (3, 55): 9, (4, 75): 5, (5, 90): 1}


def test_the_order_that_stores_depend_on_never_changes():
    text = " ".join(f"{record.name}={record.folder}" for record in (*catalog.WALKS, *catalog.VIEWS))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "23a8df977d48a42c"
    for records in (catalog.WALKS, catalog.VIEWS):
        assert [record.number for record in records] == list(range(len(records)))


def test_age_groups_hold_each_age_once():
    ages = [age for g in catalog.AGE_GROUPS for age in range(g.youngest, g.oldest + 1)]
    assert ages == list(range(1, OLDEST + 1))


def test_records_are_frozen():
    with pytest.raises(pydantic.ValidationError):
        catalog.VIEWS[0].layer = 2


def test_every_spelling_finds_its_record():
    for walk in catalog.WALKS:
        backwards = "-".join(walk.name.split("-")[::-1])
        assert {catalog.walk(n) for n in (walk.name, walk.folder.lower(), backwards)} == {walk}
    for view in catalog.VIEWS:
        spellings = (view.name.lower(), view.folder, view.folder.removesuffix(".avi"))
        assert {catalog.view(name) for name in spellings} == {view}
    assert {subject_id(given) for given in (7, "0007", 7.0, " 7 ", np.int16(7))} == {7}
    assert [modality_named(name) for name in ("sil", "Parsing")] == ["silhouette", "parsing"]


def test_the_downloads_names_are_not_the_papers():
    assert [catalog.walk(folder).name for folder in ("CR1", "SD1", "PK1")] == ["TC", "FA", "CF"]
    views = [catalog.view(folder).name for folder in ("90_3", "22_5_1", "45_4", "over")]
    assert views == ["L1-090", "L3-022", "L4-045", "overhead"]


@pytest.mark.parametrize(
    ("find", "given", "message"),
    [
        (catalog.walk, "HVBGG", "Nearest: HVBG"),
        (catalog.view, "L1-90", "Nearest: L1-090"),
        (modality_named, "depth", "Choose from: silhouette"),
        *((subject_id, given, "from 1 to 1000") for given in (0, 1001, 7.5, True, "")),
        (parse_key, "0001/BG", "subject/walk/view"),
    ],
)
def test_an_unknown_name_gets_help(find, given, message):
    with pytest.raises(UsageError, match=message):
        find(given)


def test_keys_and_codes_round_trip():
    parts = np.random.default_rng(0).integers([1, 0, 0], [1001, 54, 33], (300, 3), np.int32)
    codes = pack(*parts.T)
    assert np.array_equal(np.transpose(unpack(codes)), parts)
    assert [parse_key(format_key(code)) for code in codes] == codes.tolist()
    assert parts[codes.argsort()].tolist() == sorted(parts.tolist())
    for key in ("601-BGCR1-90_3.avi", r"601\tc-bg\l1-090"):
        assert format_key(parse_key(key)) == "0601/BG-TC/L1-090"
