"""Real ranks, and real memory."""

import json
import sys

import pytest

from ccgr_data import evaluate
from tests import processes
from tests.evaluation.reference import make

ON_EACH_RANK = """
import json, os, sys
import torch.distributed as dist
from ccgr_data import UsageError, evaluate
from ccgr_data.evaluation import Protocol, tiles
from tests.evaluation.reference import make

tiles.TILE_SIDE = {"cpu": 32, "cuda": 32}  # several tiles for each rank
rank, NAMES = int(os.environ["RANK"]), ("hard", "retrieval")
reports = [evaluate(*make(), "easy", distributed=True)]  # joins the ranks itself
dist.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=rank, world_size=2)
reports += [evaluate(*make(), name, one_probe=True, distributed=True) for name in NAMES]
reports[1].show()
if rank == 0:  # by default no other rank is waited for
    assert evaluate(*make()) == reports[1]
    assert evaluate(*make(), one_probe=True) == reports[2]
lab = Protocol(name="lab", gallery="NM*", probes={"BG": "BG*"}, reid=True)
assert evaluate(*make(), lab, distributed=True) == evaluate(*make(), lab)
try:
    evaluate(*make(seed=rank), distributed=True)
except UsageError as error:
    with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
        json.dump([[report.to_dict() for report in reports], str(error)], file)
dist.barrier()
dist.destroy_process_group()
"""

PEAK_MEMORY = """
import resource
import numpy as np
from ccgr_data import catalog, evaluate
from ccgr_data.evaluation import tiles

tiles.CACHE_BYTES, tiles._SIDE_VALUES = 16 << 20, 1 << 19
cells = [(walk.name, view.name) for walk in catalog.WALKS for view in catalog.VIEWS[:2]]
keys = [f"{subject}/{walk}/{view}" for subject in range(601, 617) for walk, view in cells]
embeddings = np.random.default_rng(0).random((len(keys), 1 << 15), np.float32)
evaluate(embeddings[::27, :64], keys[::27], one_probe=True, device="cpu")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
evaluate(embeddings, keys, "easy", device="cpu")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / embeddings.nbytes)
"""


def test_ranks_share_the_work_and_get_the_same_report(tmp_path):
    script = ["--no-python", sys.executable, "-c", ON_EACH_RANK, tmp_path]
    assert processes.torchrun(2, *script).count("Table 5") == 1

    protocols = ("easy", "hard", "retrieval")
    alone = [evaluate(*make(), protocol, one_probe=True).to_dict() for protocol in protocols]
    for rank in (0, 1):
        reports, error = json.loads((tmp_path / f"{rank}.json").read_text())
        assert reports == alone
        assert "Every rank must pass the same" in error


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_memory_follows_the_tiles_and_not_the_embeddings():
    # By default glibc moves this threshold, and then keeps a varying share of freed blocks.
    assert (
        float(processes.python("-c", PEAK_MEMORY, env={"MALLOC_MMAP_THRESHOLD_": "131072"})) < 0.35
    )
