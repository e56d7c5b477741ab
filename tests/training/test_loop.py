import json
import shutil
import signal
import subprocess
import sys
from statistics import mean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ccgr_data import CCGR, DataError, UsageError
from ccgr_data.datasets import Partition
from ccgr_data.evaluation import load_embeddings
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.training import Settings, embed, load_model, read_log, train
from ccgr_data.training.models import MODELS
from ccgr_data.training.run.checkpoint import load_checkpoint
from ccgr_data.training.run.folder import kept_checkpoint
from tests import processes, servers
from tests.training.helpers import TINY, make_store, tiny

UNSCORED = Settings(device="cpu", log_every=1, score=False)

KILLED_AT_STEP_8 = """
import os, signal, sys, torch
from ccgr_data.cli import main
from ccgr_data.training import Trainer

def step(trainer, batch, real=Trainer.step):
    if trainer.steps_done == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(trainer, batch)

Trainer.step = step
torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""

SIGNALLED_IN_STEP_6 = """
import os, signal, sys
from ccgr_data.cli import main
from ccgr_data.training import Trainer

def step(trainer, batch, real=Trainer.step):
    if trainer.steps_done == 5 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        signal.raise_signal(int(sys.argv[1]))
    return real(trainer, batch)

Trainer.step = step
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
main(sys.argv[2:])
"""


def losses(folder):
    return [line["loss"] for line in read_log(folder)]


@pytest.mark.parametrize("model", MODELS)
def test_the_loss_falls_on_the_demo(model, tmp_path):
    # Few sequences and a higher Adam rate than the paper's, to show in 80 steps.
    filters = {
        "subjects": CCGR("demo://").subjects[:3],
        "covariates": ["NM", "BG"],
        "views": "L1-090",
    }
    changes = {"rate": 3e-3} if tiny(model).optimizer != "sgd" else {}
    if tiny(model).modality == "pose":  # any narrower, its loss falls only as far as chance
        changes = {"width": 1 / 4}
    recipe = tiny(model, steps=80, drops=[], batch=(3, 3), frames=6, **changes)
    train(recipe, tmp_path, "demo://", filters=filters, settings=UNSCORED)
    assert mean(losses(tmp_path)[-20:]) < 0.85 * mean(losses(tmp_path)[:20])
    assert all(line["synthetic"] for line in read_log(tmp_path))


def test_a_killed_run_resumes_with_the_losses_of_an_unbroken_one(ccgr, walkers, tmp_path):
    options = ["--steps=12", "--augment", "--log-every=1", "--save-every=5", "--no-score"]
    command = ["train", str(walkers), *TINY, *options, "--out"]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    script = [sys.executable, "-c", KILLED_AT_STEP_8, str(torch.get_num_threads())]
    assert subprocess.run([*script, *command, broken]).returncode == -9
    assert len(losses(broken)) == 8
    with (broken / "log.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')

    assert "Resuming after step 5" in ccgr(*command, broken).err
    assert ccgr(*command, unbroken).code == 0
    assert [line["step"] for line in read_log(broken)] == list(range(1, 13))
    assert losses(broken) == losses(unbroken)
    weights = (load_model(folder).state_dict() for folder in (broken, unbroken))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "number", "code"),
    [(1, signal.SIGINT, 130), (1, signal.SIGUSR1, 128 + signal.SIGUSR1), (2, signal.SIGTERM, 143)],
)
def test_a_signal_to_any_rank_ends_the_step_and_saves_it(
    ccgr, walkers, tmp_path, ranks, number, code
):
    command = ["train", walkers, *TINY, "--model=geinet", "--steps=12", "--no-score", "--out"]
    jobs = processes.start_ranks(ranks, "-c", SIGNALLED_IN_STEP_6, int(number), *command, tmp_path)
    errors = [job.communicate()[1] for job in jobs]
    assert [job.returncode for job in jobs] == [code] * ranks, errors
    assert "Stopped and saved after step 6. Repeat the same command" in errors[0]
    assert "Resuming after step 6" in ccgr(*command, tmp_path).err


@pytest.mark.parametrize("model", ["geinet", "gaitgraph2"])
def test_dropout_and_batches_of_any_subjects_resume_exactly(walkers, tmp_path, model):
    settings = Settings(device="cpu", log_every=1, score=False, keep_every=1)
    train(tiny(model, steps=16), tmp_path / "unbroken", walkers, settings=settings)
    for step in (1, 7):
        (folder := tmp_path / str(step)).mkdir()
        shutil.copy(kept_checkpoint(tmp_path / "unbroken", step), folder / "checkpoint.pt")
        train(tiny(model, steps=16), folder, walkers, settings=UNSCORED)
        assert losses(folder) == losses(tmp_path / "unbroken")[step:]


def test_two_ranks_train_embed_and_score_as_one_process_does(ccgr, walkers, tmp_path):
    command = ["train", walkers, *TINY, "--model=gaitset", "--steps=4", "--log-every=1", "--json"]
    two = processes.torchrun(2, "-m", "ccgr_data", *command, "--out", tmp_path / "two")
    assert json.loads(two)["sequences"] == 30
    assert ccgr(*command, "--out", tmp_path / "one").code == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)

    ccgr("embed", tmp_path / "two", "--out", tmp_path / "alone.npz", "--device=cpu")
    shared, alone = map(load_embeddings, (tmp_path / "two/embeddings.npz", tmp_path / "alone.npz"))
    assert shared.keys == alone.keys
    assert shared.embeddings == pytest.approx(alone.embeddings, rel=1e-4, abs=1e-7)
    assert shared.flatten


def test_filters_choose_the_training_data_and_leave_the_test_set_whole(ccgr, walkers, tmp_path):
    result = ccgr("train", walkers, *TINY, "--steps=1", "--excluding=CL", "--out", tmp_path)
    assert "with 24 silhouette sequences" in result.err
    assert "on 30 sequences of 3 subjects" in result.out
    assert json.loads((tmp_path / "scores.json").read_text())["by_probe"].keys() > {"CL"}


@pytest.mark.parametrize(
    ("preset", "protocol", "sequences"),
    [("A", "hard", 24), ("b1", "retrieval", 24), ("covariates-1", "hard", 30)],
)
def test_only_table_4_presets_carry_over_to_the_test_set(
    walkers, tmp_path, preset, protocol, sequences
):
    report = train(tiny(steps=1), tmp_path, walkers, filters={"preset": preset})
    assert (report.protocol, report.sequences) == (protocol, sequences)


def test_a_run_that_trains_on_test_subjects_gets_no_score(ccgr, walkers, tmp_path):
    result = ccgr("train", walkers, *TINY, "--steps=1", "--split=all", "--out", tmp_path)
    assert result.code == 0
    assert "will not be scored. The run trains on 3 of the test subjects" in result.err
    assert not (tmp_path / "scores.json").exists()
    assert ccgr("embed", tmp_path, "--out", tmp_path / "a.npz").code == 2
    assert ccgr("embed", tmp_path, "--out", tmp_path / "a.npz", "--split=test").code == 0


def test_embeddings_of_subjects_that_were_trained_on_say_so_in_every_report(
    ccgr, walkers, tmp_path
):
    train(tiny(steps=1), tmp_path / "all", walkers, filters={"split": "all"})
    train(tiny(steps=1), tmp_path / "on", walkers, init=tmp_path / "all")
    for run in ("all", "on"):
        assert not (tmp_path / run / "scores.json").exists()
        ccgr("embed", tmp_path / run, "--out", tmp_path / "a.npz", "--split=test")
        report = load_embeddings(tmp_path / "a.npz").evaluate()
        assert (report.seen_subjects, report.comparable) == (3, False)


@pytest.mark.parametrize("model", ["gaitset", "gaitgl"])
def test_python_follows_the_stores_record_as_the_command_does(tmp_path, model):
    keys = [f"{s:04d}/{walk}/L1-000" for s in (1, 2, 601, 602) for walk in ("NM1", "BG")]
    root = make_store(tmp_path, keys, partition=Partition(gallery=keys[4::2]), mini=True)
    report = train(tiny(model, steps=1, mini=None), tmp_path / "run", root)
    assert load_checkpoint(tmp_path / "run").recipe.optimizer == "sgd"
    assert (report.protocol, report.flatten) == ("retrieval", False)


def test_options_for_training_never_reach_the_test_set(walkers, tmp_path):
    splits = set()

    def transform(sample):
        splits.add(sample["subject"] > 600)
        return sample

    loader = {"shuffle": True, "transform": transform, "views": "L1-000"}
    train(tiny(steps=1), tmp_path, walkers, settings=Settings(loader=loader))
    embed(tmp_path, tmp_path / "plain.npz")
    saved, plain = (load_embeddings(tmp_path / f"{name}.npz") for name in ("embeddings", "plain"))
    assert (splits, saved.keys) == ({False}, CCGR(walkers, split="test").table["key"].to_pylist())
    assert (saved.embeddings == plain.embeddings).all()


@pytest.mark.parametrize(
    ("large", "message"),
    [
        (slice(7, 8), "the test set has .* 1 of 128 x 128, such as 0602/BG/L1-000"),
        (slice(4, 8), "trains on silhouette frames of 64 x 44 .* test set's are 128 x 88"),
        (slice(0, 1), "the training data has .* 1 of 128 x 128, such as 0001/NM1/L1-000"),
    ],
)
def test_frames_of_another_size_stop_a_run_before_its_first_step(tmp_path, large, message):
    keys = [f"{s:04d}/{walk}/L1-000" for s in (1, 2, 601, 602) for walk in ("NM1", "BG")]
    make_store(tmp_path, [key for key in keys if key not in keys[large]])
    root = make_store(tmp_path, keys[large], side=128)
    with pytest.raises(DataError, match=message):
        train(tiny(steps=1), tmp_path / "run", root)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("has_gallery", [True, False])
def test_mini_gets_its_own_recipe_and_protocol(ccgr, tmp_path, has_gallery):
    subjects = (1, 2, *range(601, 607))
    views = ("L1-000", "L1-022", "L1-045", "L1-090", "L1-135", "L1-180")
    keys = [f"{s:04d}/{walk}/{views[s % 6]}" for s in subjects for walk in ("NM1", "BG")]
    partition = Partition(gallery=keys[4::2]) if has_gallery else None
    root, run = make_store(tmp_path, keys, partition=partition), tmp_path / "run"
    result = ccgr("train", root, *TINY, "--steps=16", "--out", run)
    recipe = load_checkpoint(run).recipe
    assert (result.code, recipe.augment, recipe.drops) == (0, True, (6, 11, 13))
    assert ("Retrieval protocol" in result.out) == has_gallery
    before_training = result.err.partition("Training gaitbase")[0]
    assert ("--partition CCGR-MINI.json" in before_training) != has_gallery


def test_minis_gallery_is_not_used_on_a_dense_store(tmp_path):
    cells = [f"{walk}/{view}" for walk in ("NM1", "BG") for view in ("L1-000", "L1-090")]
    keys = [f"{subject:04d}/{cell}" for subject in (1, 2, 601, 602) for cell in cells]
    root = make_store(tmp_path, keys, partition=Partition(gallery=keys[8::4]))
    assert train(tiny("gaitbase", steps=1), tmp_path / "run", root).protocol == "hard"


def test_all_that_a_demo_run_writes_says_synthetic(tmp_path):
    settings = Settings(tensorboard=True)
    recipe = tiny("gaitgraph", steps=2)
    report = train(recipe, tmp_path, "demo://", filters={"preset": "B1"}, settings=settings)
    assert report.synthetic
    assert load_embeddings(tmp_path / "embeddings.npz").synthetic
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["run"]["synthetic"]
    for name in ("run.json", "scores.json", "log.jsonl"):
        assert json.loads((tmp_path / name).read_text())["synthetic"]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("synthetic/loss")] == pytest.approx(
        losses(tmp_path)
    )


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(walkers, tmp_path):
    settings = Settings(device="cpu", save_every=1)
    with pytest.raises(UsageError, match="no longer finite"):
        train(tiny(steps=20, rate=1e30), tmp_path, walkers, settings=settings)
    assert all(weight.isfinite().all() for weight in load_model(tmp_path).parameters())


def test_credentials_reach_no_file_of_the_run(walkers, s3_server, tmp_path):
    options = {"endpoint_url": s3_server, "secret": servers.ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    options["key"] = servers.ENVIRONMENT["AWS_ACCESS_KEY_ID"]
    url = f"s3://{servers.BUCKET}/walkers"
    ingest([walkers.parent / "tree"], Location(url, options))
    settings = Settings(loader={"storage_options": options})
    assert train(tiny(steps=1), tmp_path, url, settings=settings).sequences == 30
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert not any(options["secret"].encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--batch=8", "--batch is written like 8x16; got '8'"),
        ("--batch=8x16", "P = 8 different subjects, but the selection has 3"),
        ("--frames=4..8", "--frames is written like"),
        ("--device=tpu", "cpu, cuda or cuda:N"),
        ("--device=cuda:99", "needs GPU 99"),
        ("--precision=half", "float16, bfloat16, float32"),
        ("--log-every=0", "at least 1"),
        ("--covariates=XY", "Unknown"),
    ],
)
def test_wrong_use_is_explained_and_leaves_no_folder(ccgr, walkers, tmp_path, option, message):
    result = ccgr("train", walkers, *TINY, option, "--out", tmp_path / "run")
    assert result.code == 2
    assert message in result.err
    assert not (tmp_path / "run").exists()
