import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from ccgr_data import DataError, UsageError
from ccgr_data.ingest import ingest
from ccgr_data.training import Settings, Trainer, load_model, read_log, train
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests.training.helpers import TINY, make_store, tiny

# Written by releases, after a step or two on noise. Never regenerate them.
FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).with_name(f"format-{n}.pt") for n in (1, 2, 3))
UNSCORED = Settings(device="cpu", score=False)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[a-z]*.*")}


@pytest.fixture(scope="module")
def old_store(walkers, tmp_path_factory):
    """The store that the old checkpoints trained on: it had zstd members."""
    ingest([walkers.parent / "tree"], folder := tmp_path_factory.mktemp("zstd"), codec="zstd")
    return folder


@pytest.fixture
def finished(walkers, tmp_path):
    train(tiny(steps=2), tmp_path / "run", walkers, settings=UNSCORED)
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (FORMAT_1, [0.169754, 0.236669, -0.207205, -1.150898]),
        (FORMAT_2, [0.219221, -0.024701, -0.215090, -0.829186]),
        (FORMAT_3, [-1.799206, -1.340036, -0.892872, 0.020982]),
    ],
)
def test_a_released_checkpoint_gives_the_embeddings_that_it_always_gave(path, expected):
    clip = (torch.arange(2 * 64 * 44) % 7 / 7).view(1, 2, 64, 44)
    assert load_model(path)(clip).embeddings[0, :, 5].tolist() == pytest.approx(expected, rel=1e-3)


def test_a_format_2_checkpoint_keeps_its_history_and_resumes(old_store, tmp_path):
    shutil.copy(FORMAT_2, tmp_path / "checkpoint.pt")
    recipe, start = tiny(width=1 / 128, steps=3), load_checkpoint(tmp_path).run.start
    train(recipe, tmp_path, old_store, init=start.path, settings=Settings(log_every=1))
    run = load_checkpoint(tmp_path).run
    assert [line["step"] for line in read_log(tmp_path)] == [3]
    assert run.start.seen.real == ("ccgr:0001", "ccgr:0002", "ccgr:0003")
    assert run.extensions == ((1, 1), (2, 2))


def test_a_format_3_checkpoint_resumes_under_any_codec(old_store, tmp_path):
    shutil.copy(FORMAT_3, tmp_path / "checkpoint.pt")
    train(tiny(width=1 / 128, steps=3), tmp_path, old_store, settings=Settings(log_every=1))
    assert [line["step"] for line in read_log(tmp_path)] == [3]


def test_a_format_1_checkpoint_resumes(old_store, tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "checkpoint.pt")
    train(tiny(width=1 / 128, steps=3), tmp_path, old_store, settings=Settings(log_every=1))
    assert [line["step"] for line in read_log(tmp_path)] == [2, 3]


@pytest.mark.parametrize(
    ("changes", "filters", "message"),
    [
        ({"seed": 1}, {}, "seed was 0, now 1"),
        ({"model": "gaitset"}, {}, "model was gaitbase, now gaitset"),
        ({}, {"excluding": "CL"}, r"excluding was not given, now \['CL'\]"),
    ],
)
def test_a_different_run_is_never_overwritten(walkers, finished, changes, filters, message):
    before = files(finished)
    with pytest.raises(UsageError, match=message):
        train(tiny(steps=2, **changes), finished, walkers, filters=filters)
    assert files(finished) == before


def test_the_data_may_move_but_not_change(walkers, finished, tmp_path):
    moved, before = shutil.copytree(walkers, tmp_path / "moved"), files(finished)
    train(tiny(steps=2), finished, moved, filters={"split": "train"}, settings=UNSCORED)
    assert files(finished)["log.jsonl"] == before["log.jsonl"]
    other = make_store(tmp_path, ["0001/BG/L1-000", "0002/BG/L1-000"])
    with pytest.raises(
        UsageError, match="of its 30 silhouette sequences of 3 subjects, 28 are missing"
    ):
        train(tiny(steps=2), finished, other)


def test_a_run_that_failed_at_once_may_be_replaced(walkers, tmp_path, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "step", no_memory)
        train(tiny(steps=1, batch=(3, 8)), tmp_path, walkers)
    train(tiny(steps=1), tmp_path, walkers, settings=UNSCORED)
    assert load_checkpoint(tmp_path).recipe.batch == (2, 2)


def test_results_without_a_checkpoint_are_kept(walkers, finished):
    (finished / "checkpoint.pt").unlink()
    with pytest.raises(UsageError, match="no checkpoint to resume"):
        train(tiny(steps=2), finished, walkers)


def test_two_jobs_cannot_share_a_folder(walkers, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another process"):
        train(tiny(steps=1), tmp_path, walkers)


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_left_alone(ccgr, walkers, finished, damage):
    path = finished / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[data.index(load_model(finished).head.weight.numpy(force=True).tobytes())] ^= 1
    damaged = {"empty": b"", "cut": data[:-100], "flipped": data}[damage]
    path.write_bytes(damaged)
    result = ccgr("train", walkers, *TINY, "--out", finished)
    assert (result.code, path.read_bytes()) == (1, damaged)
    assert f"{path} is damaged" in result.err


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format": 5, "run": {}}, "has format 5.*Upgrade"),
        ({"model": {}}, "no checkpoint of `ccgr train`"),
        ({"format": 1, "run": Path("an object")}, "no checkpoint of `ccgr train`"),
    ],
)
def test_other_torch_files_are_refused(tmp_path, contents, message):
    torch.save(contents, tmp_path / "other.pt")
    with pytest.raises(DataError, match=message):
        load_model(tmp_path / "other.pt")


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(ccgr, walkers, tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if read_log(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    options = ["--steps=2", "--save-every=1", "--out", tmp_path]
    result = ccgr("train", walkers, *TINY, *options)
    assert result.code == 1
    assert "checkpoint.pt: No space left on device. What was saved before is whole" in result.err
    assert load_checkpoint(tmp_path).state["step"] == 1


def test_a_flipped_byte_gives_the_same_checkpoint_or_a_clear_error(tmp_path):
    original, path = FORMAT_1.read_bytes(), tmp_path / "flipped.pt"
    expected, random = load_checkpoint(FORMAT_1), np.random.default_rng(0)
    directory = original.index(b"PK\x01\x02")  # the zip's own records have no checksum
    places = [
        *random.integers(len(original), size=150),
        *random.integers(directory, len(original), 450),
    ]
    for place in places:
        data = bytearray(original)
        data[place] ^= 1 << random.integers(8)
        path.write_bytes(data)
        with suppress(DataError):
            found = load_checkpoint(path)
            assert found.run == expected.run
            torch.testing.assert_close(
                found.state["model"], expected.state["model"], rtol=0, atol=0
            )


@pytest.mark.parametrize("is_zip", [True, False])
def test_torchs_older_format_and_numpy_scalars_are_sound(tmp_path, is_zip):
    contents = torch.load(FORMAT_2) | {"scheduler": {"lr": np.float64(0.1), "n": np.int32(2)}}
    torch.save(contents, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert load_checkpoint(tmp_path / "a.pt").state["scheduler"] == {"lr": 0.1, "n": 2}
