"""Tiny recipes, random batches shaped as the loader's are, and real ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from ccgr_data.training.recipes import Recipe


def tiny(model="gaitbase", **changes):
    return Recipe.paper(model, **{"width": 1 / 16, "batch": (2, 2), "frames": 4, **changes})


def random_clips(model, lengths, seed=0):
    """Model input whose padding is noise, so that any use of it shows."""
    shape = (17, 3) if model == "gaitgraph" else (64, 44)
    generator = torch.Generator().manual_seed(seed)
    clips = torch.rand(len(lengths), max(lengths), *shape, generator=generator)
    return clips, torch.tensor(lengths)


def random_batch(recipe, lengths, device="cpu"):
    shape = (17, 3) if recipe.modality == "pose" else (64, 64)
    clips = torch.rand(len(lengths), max(lengths), *shape, generator=torch.manual_seed(0))
    return {
        recipe.modality: clips.to(device),
        f"{recipe.modality}_length": torch.tensor(lengths),
        "label": (torch.arange(len(lengths)) // recipe.batch[1]).to(device),
    }


def torchrun(*arguments):
    """Run a module as two ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "-m", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    return subprocess.run(
        list(map(str, command)),
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
