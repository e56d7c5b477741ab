"""The examples of docs/frameworks.md and their guarantees, with the real libraries on two ranks."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from ccgr_data import CCGR
from tests import processes
from tests.trees import KEYS, TRAIN_KEYS

PAGE = (processes.REPOSITORY / "docs/frameworks.md").read_text("utf-8")
NETWORK, LIGHTNING, ACCELERATE = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
TEST_KEYS = KEYS[len(TRAIN_KEYS) :]

BEFORE_LIGHTNING = """
import functools, lightning
lightning.Trainer = functools.partial(
    lightning.Trainer, accelerator="cpu", devices=2, logger=False, enable_progress_bar=False
)
"""
AFTER_LIGHTNING = """
class Recorder(L.Callback):
    def __init__(self):
        self.trained, self.validated = [], []

    def on_train_start(self, trainer, module):
        self.planned = trainer.estimated_stepping_batches

    def on_train_batch_start(self, trainer, module, batch, number):
        self.trained.append(batch["key"])

    def on_validation_batch_start(self, trainer, module, batch, number):
        self.validated += batch["key"]

def fit(name, stream, resume=None, **options):
    saver = L.pytorch.callbacks.ModelCheckpoint(
        f"{name}-{resume}", "{step}", save_top_k=-1, every_n_train_steps=1
    )
    recorder = Recorder()
    L.Trainer(callbacks=[recorder, saver], num_sanity_val_steps=0, **options).fit(
        Module(),
        stream(CCGR(frames=8, shuffle=True)),
        test.batches(16),
        ckpt_path=resume and f"{name}-None/step={resume}.ckpt",
    )
    return {name: getattr(recorder, name) for name in ("trained", "validated", "planned")}

found = {"example": trainer.global_step}
for resume in (None, 2, 3):
    identity, passes = lambda ds: ds.identity_batches(4, 4), lambda ds: ds.batches(12)
    found[f"identity {resume}"] = fit("a", identity, resume, max_steps=6, val_check_interval=3)
    found[f"passes {resume}"] = fit("b", passes, resume, max_epochs=3)
"""

AFTER_ACCELERATE = """
from accelerate.data_loader import prepare_data_loader
from ccgr_data import UsageError

found = {"keys": keys, "outputs": len(torch.cat(outputs)), "refusals": []}
found["lengths"] = len(loader), len(list(loader))
found["next"] = next(iter(stream))["key"]
accelerator.load_state("checkpoint")
found["resumed"] = next(iter(stream))["key"]
for dispatch in (True, False):
    for data, size in ((train, 4), (train.batches(4), None), (stream, None)):
        try:
            options = {"dispatch_batches": dispatch, "put_on_device": True}
            next(iter(prepare_data_loader(DataLoader(data, size), accelerator.device, **options)))
        except UsageError as error:
            found["refusals"].append(str(error))
for workers in (0, 1):  # inside another dataset, which hides it from Accelerate's set_epoch
    try:
        hidden = DataLoader(train.webdataset(), 4, num_workers=workers)
        next(iter(prepare_data_loader(hidden, dispatch_batches=False)))
    except UsageError as error:
        found["refusals"].append(str(error))
"""

REPORT = """
import json, os, pathlib
pathlib.Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
torch.distributed.barrier()
os._exit(0)  # freeing a gloo group hangs now and then in some versions of torch
"""


def on_two_ranks(folder, root, *code):
    (folder / "job.py").write_text("".join([*code, REPORT]))
    variables = {"CCGR_ROOT": str(root), "ACCELERATE_USE_CPU": "true"}
    processes.torchrun(2, "job.py", cwd=folder, env=variables)
    return [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(2)]


def identity_keys(root, count):
    return [batch["key"] for batch in islice(CCGR(root, frames=8).identity_batches(4, 4), count)]


def test_lightning(root, tmp_path):
    pytest.importorskip("lightning")
    ranks = on_two_ranks(tmp_path, root, BEFORE_LIGHTNING, NETWORK, LIGHTNING, AFTER_LIGHTNING)

    def trained(run):
        return [a + b for a, b in zip(*(rank[run]["trained"] for rank in ranks), strict=True)]

    assert ranks[0]["example"] == 10
    assert trained("identity None") == identity_keys(root, 6)
    steps = trained("passes None")
    assert len(steps) == 9
    for first in (0, 3, 6):
        epoch = [key for batch in steps[first : first + 3] for key in batch]
        assert (set(epoch), len(epoch)) == (set(TRAIN_KEYS), len(TRAIN_KEYS) + len(TRAIN_KEYS) % 2)
    for kind, validations in (("identity", 2), ("passes", 3)):
        runs = [rank[f"{kind} None"] for rank in ranks]
        assert all(run["planned"] == len(run["trained"]) for run in runs)
        assert sorted(runs[0]["validated"] + runs[1]["validated"]) == sorted(
            TEST_KEYS * validations
        )
        for step in (2, 3):  # within an epoch, and at its end
            assert trained(f"{kind} {step}") == trained(f"{kind} None")[step:]


def test_accelerate(root, tmp_path):
    pytest.importorskip("accelerate")
    ranks = on_two_ranks(tmp_path, root, NETWORK, ACCELERATE, AFTER_ACCELERATE)
    assert ranks[0]["next"] + ranks[1]["next"] == identity_keys(root, 11)[10]
    for rank in ranks:
        assert (rank["keys"], rank["outputs"]) == (TEST_KEYS, len(TEST_KEYS))
        assert rank["lengths"][0] == rank["lengths"][1]
        assert rank["resumed"] == rank["next"]
        assert ["prepare(DataLoader(ds.indexed()" in text for text in rank["refusals"]] == [
            True
        ] * 8


def test_on_one_rank_accelerate_may_prepare_the_dataset_itself(root):
    accelerate = pytest.importorskip("accelerate")
    sharing = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=sharing)
    loader = accelerator.prepare(DataLoader(CCGR(root, frames=2), 4))
    assert [key for batch in loader for key in batch["key"]] == TRAIN_KEYS
