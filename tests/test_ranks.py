import pytest

from tests import processes

SCRIPT = """
from pathlib import Path
from ccgr_data._runtime.ranks import gather, process_group
for turn in range(4):
    with process_group() as rank:
        values = gather((turn, rank.rank))
    assert values == [(turn, 0), (turn, 1)]
    # A thread of gloo's that is left at exit can abort the process.
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo_runloop" in name for name in names), names
print(values)
"""


@pytest.mark.parametrize("launcher", ["torchrun", "variables"])
def test_ranks_can_join_again_and_again(tmp_path, launcher):
    (job := tmp_path / "job.py").write_text(SCRIPT)
    out = processes.torchrun(2, job) if launcher == "torchrun" else "".join(processes.ranks(2, job))
    assert out.count("[(3, 0), (3, 1)]") == 2
