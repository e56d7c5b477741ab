"""Seeding the global random generators, so that a model's randomness repeats and resumes."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from ccgr_data._runtime.hashing import mix


def batch_seed(seed: int, number: int, rank: int | None = None) -> int:
    """The seed of a run's numbered batch: for one rank's model, or for all ranks' augmentation."""
    return (int(mix(seed, number)[0]) + (0 if rank is None else 1 + rank)) % 2**64


@contextmanager
def seeded(
    seed: int, device: torch.device | None = None, gpu_seed: int | None = None
) -> Iterator[None]:
    """Seed torch, NumPy and `random` for the block, and then give the caller's states back."""
    gpus = [device] if device and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus, device_type="cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed if gpu_seed is None else gpu_seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seeded_batch(
    seed: int, number: int, rank: int, device: torch.device
) -> AbstractContextManager[None]:
    """Seed the generators for a model's pass over a run's numbered batch.

    The device's generator differs between ranks, so that their dropout does. Beside a GPU, the
    host's are alike on all ranks: ranks that took different branches would hang in SyncBatchNorm.
    """
    host_seed = batch_seed(seed, number, 0 if device.type == "cuda" else rank)
    return seeded(host_seed, device, gpu_seed=batch_seed(seed, number, rank))
