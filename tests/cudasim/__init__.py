"""A simulated CUDA for a CPU build of torch, with real numbers.

    python -m tests.cudasim -m pytest -m cuda
    python -m tests.cudasim -m ccgr_data train demo:// --device cuda ...

That runs Python with two simulated GPUs of 24 GiB, which its child processes get too.

Every tensor stays an ordinary CPU tensor. A note on its storage says which GPU holds it, so views,
parameters and gradients follow by themselves. A function mode tells Python that device, and a
dispatch mode applies CUDA's rules to each operator, in the backward pass too.

It shows: mixed devices and generators; `.numpy()` on a GPU; waits of the host; a stream that reads
without waiting for the writer, or without `record_stream`; pinned memory touched while a copy is in
flight; CUDA's autocast, with float16 storage and overflow; TF32; GradScaler; the strides that fused
optimizers insist on; SyncBatchNorm; DistributedDataParallel; activation checkpointing; collectives
that differ between ranks; the bytes that live tensors hold, and running out of them.

It cannot show: speed; cuDNN's plans and workspaces; any bug, size limit, missing dtype or inner
wait of a CUDA kernel; the allocator's caching; CUDA graphs; NCCL itself. `torch.compile` does
nothing.
"""

import os
import sys
from importlib.metadata import version
from pathlib import Path

#: It uses private names of this version of torch.
TORCH_VERSION = "2.13"
#: A Python with this folder on its path starts the simulator.
STARTUP = Path(__file__).parent / "startup"


def is_supported():
    return version("torch").startswith(f"{TORCH_VERSION}.")


def is_active():
    return "tests.cudasim.install" in sys.modules


def environment():
    """The variables with which a new process is simulated."""
    path = [STARTUP, STARTUP.parents[2], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "CUDA_VISIBLE_DEVICES": "-1",  # hides any real GPU; empty hides the simulated ones too
    }
