import random
from types import SimpleNamespace

import numpy as np
import pytest

from ccgr_data import catalog
from ccgr_data.catalog import Person
from ccgr_data.catalog.keys import CELLS, format_key, format_keys
from ccgr_data.catalog.selection import GridSelection
from ccgr_data.errors import UsageError

PEOPLE = {
    1: Person(age=18, gender="male"),
    2: Person(age=19, gender="female"),
    600: Person(age=40),
    601: Person(age=61, gender="female"),
    803: Person(gender="male"),
}
CODES = np.concatenate([subject * CELLS + np.arange(CELLS) for subject in (*PEOPLE, 1000)])
CODES = CODES[np.random.default_rng(0).random(len(CODES)) < 0.3].astype(np.int32)


def facts(code):
    subject, walk, view = format_key(code).split("/")
    person = PEOPLE.get(int(subject), Person())
    factors = set(walk.rstrip("12").split("-"))
    return SimpleNamespace(id=int(subject), walk=walk, view=view, factors=factors, **dict(person))


ROWS = [facts(code) for code in CODES]

# Each filter as typed, and its meaning worked out from the key alone.
CASES = [
    ("split", "train", lambda row: row.id <= 600),
    ("split", "TEST", lambda row: row.id > 600),
    ("split", "all", lambda row: True),
    ("subjects", 803, lambda row: row.id == 803),
    ("subjects", ["0001", "600-803"], lambda row: row.id in (1, 600, 601, 803)),
    ("subjects", np.array([2, 1000]), lambda row: row.id in (2, 1000)),
    ("subjects", catalog.SUBJECTS[:2], lambda row: row.id <= 2),
    ("covariates", "nm", lambda row: row.walk in ("NM1", "NM2")),
    ("covariates", ["NM2", "tc-bg", "CR1"], lambda row: row.walk in ("NM2", "BG-TC", "TC")),
    ("covariates", catalog.COVARIATES[1], lambda row: row.walk == "BG"),
    ("containing", "BG", lambda row: "BG" in row.factors),
    ("containing", ["BG", "cl"], lambda row: {"BG", "CL"} <= row.factors),
    ("excluding", ["BX", "NM"], lambda row: not {"BX", "NM"} & row.factors),
    ("excluding", [], lambda row: True),
    ("views", ["90_3.avi", "overhead"], lambda row: row.view in ("L1-090", "overhead")),
    ("layers", [1, "4"], lambda row: row.view[:2] in ("L1", "L4")),
    ("layers", 5, lambda row: row.view == "overhead"),
    ("angles", [0, 22.5, "090"], lambda row: row.view[3:] in ("000", "022", "090")),
    ("age", (19, 40), lambda row: row.age in (19, 40)),
    ("age", range(19, 40), lambda row: row.age == 19),
    ("age", ["<19", ">60"], lambda row: row.age in (18, 61)),
    ("age", {18, 40}, lambda row: row.age in (18, 40)),
    ("age", ["18-18", "40-40"], lambda row: row.age in (18, 40)),
    ("age", [18, 19], lambda row: row.age in (18, 19)),
    ("age", 40, lambda row: row.age == 40),
    ("gender", "F", lambda row: row.gender == "female"),
    ("gender", ["male", "female"], lambda row: row.gender is not None),
    ("preset", "covariates-2", lambda row: row.walk in ("NM1", "NM2", "BK")),
]


def select(people=PEOPLE, **filters):
    return GridSelection(filters, people).mask(CODES)


@pytest.mark.parametrize(("name", "given", "passes"), CASES)
def test_each_filter_against_brute_force(name, given, passes):
    assert select(**{name: given}).tolist() == [passes(row) for row in ROWS]


def test_filters_combine_with_and():
    generator = random.Random(0)
    for _ in range(100):
        cases = {name: (given, passes) for name, given, passes in generator.sample(CASES, 3)}
        filters = {name: given for name, (given, _) in cases.items()}
        expected = [all(passes(row) for _, passes in cases.values()) for row in ROWS]
        if any(expected):
            assert select(**filters).tolist() == expected
        else:
            with pytest.raises(UsageError, match="The selection is empty"):
                select(**filters)


def test_a_draw_comes_before_the_other_filters():
    both = select(preset="B1", layers=1)
    assert np.array_equal(both, select(preset="B1") & select(layers=1))


def test_an_empty_selection_names_the_filter_that_emptied_it():
    with pytest.raises(UsageError, match=r"subjects=1 matches none of .* left by split='test'"):
        select(split="test", subjects=1)


@pytest.mark.parametrize("filters", [{"age": (20, 30)}, {"gender": "male"}])
def test_age_and_gender_need_a_subject_table(filters):
    with pytest.raises(UsageError, match="--demographics"):
        select({}, **filters)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"covariate": "BG"}, "Nearest: covariates"),
        ({"covariates": "BGG"}, "Nearest: BG"),
        ({"containing": "BG-CL"}, "Unknown factor"),
        ({"containing": "BG-TC"}, "is a mix"),
        ({"subjects": ["1", "9-5"]}, "runs upwards"),
        ({"layers": 6}, "Choose from: 1"),
        ({"angles": 30}, "Unknown angle"),
        ({"age": [20, 40]}, "a range or just those two. Write '20-40'"),
        ({"age": ["20", "40"]}, "a range or just those two"),
        ({"age": np.array([20, 40])}, "a range or just those two"),
        ({"age": (40, 20)}, "age is a range"),
        ({"split": ["train", "test"]}, "one value"),
    ],
)
def test_a_wrong_filter_is_explained(filters, message):
    with pytest.raises(UsageError, match=message):
        GridSelection(filters)


def test_every_key_of_the_grid_goes_through_a_filter_as_one_column():
    codes = np.arange(CELLS, 1001 * CELLS, dtype=np.int32)
    keys = format_keys(codes)
    assert keys[::997].to_pylist() == list(map(format_key, codes[::997].tolist()))
    keep = GridSelection({"keys": keys[1:]}).mask(codes)
    assert np.flatnonzero(~keep).tolist() == [0]
