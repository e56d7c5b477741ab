"""A run knows subjects by dataset and name, and keeps to its sequences, on any dataset."""

import json
import pickle
import shutil
import zlib
from itertools import product

import numpy as np
import pytest
import torch

from ccgr_data import UsageError
from ccgr_data.evaluation import load_embeddings
from ccgr_data.evaluation.run.record import SequenceIds
from ccgr_data.ingest import ingest
from ccgr_data.training import Settings, embed, load_model, read_log, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import kept_checkpoint
from tests.training.helpers import tiny

UNSCORED = Settings(device="cpu", score=False)
NAMES = ["0001", "0002", "a:b", "Zoë", "0601", "0602"]


def make(folder, dataset, tested, conditions=("fast", "slow", "up")):
    """A synthetic dataset whose names are also those of CCGR's subjects."""
    for key in product(NAMES, conditions, ["door"]):
        random = np.random.default_rng(zlib.crc32("".join(key).encode()))
        (walk := folder.joinpath(f"{dataset}-tree", *key)).mkdir(parents=True)
        (walk / "walk.pkl").write_bytes(pickle.dumps(random.integers(0, 256, (3, 64, 64), "u1")))
    lists = {"TRAIN_SET": [name for name in NAMES if name not in tested], "TEST_SET": tested}
    (partition := folder / f"{dataset}.json").write_text(json.dumps(lists))
    ingest(folder / f"{dataset}-tree", folder / dataset, dataset=dataset, partition=partition)
    return folder / dataset


def test_equal_names_in_other_datasets_are_other_people(walkers, tmp_path):
    lab, street = make(tmp_path, "lab", NAMES[4:]), make(tmp_path, "street", NAMES[:2])
    ingest([lab, walkers], tmp_path / "both", dataset="both")
    train(tiny(steps=1), run := tmp_path / "run", tmp_path / "both", settings=UNSCORED)
    assert {"lab:a:b", "lab:0001", "ccgr:0001"} < set(load_checkpoint(run).seen.real)

    for root, seen in {street: 0, lab: 4, walkers: 3}.items():
        embed(run, tmp_path / "a.npz", root, filters={"split": "all"})
        saved = load_embeddings(tmp_path / "a.npz")
        assert saved.provenance.count_seen({key.split("/")[0] for key in saved.keys}) == seen
        assert saved.provenance.training_dataset == "both"


def test_init_passes_on_whom_it_has_seen_but_not_its_classifier(tmp_path):
    lab, street = make(tmp_path, "lab", NAMES[4:]), make(tmp_path, "street", NAMES[4:])
    first, second = tmp_path / "first", tmp_path / "second"
    train(tiny(steps=1), first, lab, filters={"split": "all"}, settings=UNSCORED)
    still = tiny(steps=1, rate=1e-12, seed=1)
    train(still, second, street, filters={"split": "all"}, init=first, settings=UNSCORED)
    assert not torch.allclose(*(load_model(run).neck.classifier.weight for run in (first, second)))
    with pytest.raises(UsageError, match="trains on 2 of the test subjects"):
        embed(second, tmp_path / "a.npz", lab)


def test_a_validated_run_resumes_on_its_own_sequences(tmp_path):
    lab = make(tmp_path, "lab", NAMES[4:])
    settings = Settings(device="cpu", score=False, keep_every=2, validate_every=2)
    options = {"filters": {"split": "all"}, "validate": 2, "settings": settings}
    train(tiny(steps=4), unbroken := tmp_path / "unbroken", lab, **options)
    held_out = load_checkpoint(unbroken).run.validation_subjects
    assert len(held_out) == 2 and set(held_out) < {f"lab:{name}" for name in NAMES[:4]}

    (run := tmp_path / "run").mkdir()
    shutil.copy(kept_checkpoint(unbroken, 2), run / "checkpoint.pt")
    make(tmp_path, "lab", NAMES[4:], conditions=["down"])
    train(tiny(steps=4), run, lab, **options)
    resumed, expected = read_log(run)[-1], read_log(unbroken)[-1]
    assert all(resumed[name] == expected[name] for name in ("loss", "validation_map", "digest"))

    with pytest.raises(UsageError, match="a run on other data"):
        train(tiny(steps=4), run, make(tmp_path, "street", NAMES[4:]), **options)


def test_the_list_of_the_full_sets_sequences_is_small():
    ids = np.random.default_rng(0).choice(600 * 54 * 33, 930_000, replace=False)
    listed = SequenceIds.of(ids, "")
    assert len(listed.gaps) < 300_000 and (listed.ids() == np.sort(ids)).all()
