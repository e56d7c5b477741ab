"""Faults that a CPU forgives and a GPU does not. The simulator must show each."""

import pytest
import torch
from torch.nn import functional

from tests import processes

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]


def on_gpu(*shape):
    return torch.rand(*shape, device="cuda")


def mixes_devices():
    on_gpu(2) + torch.ones(2)


def mixes_devices_in_the_backward_pass():
    weight = on_gpu(2).requires_grad_()
    weight.register_hook(lambda gradient: gradient * torch.ones(2))
    weight.sum().backward()


def reads_a_gpu_with_numpy():
    on_gpu(2).numpy()


def draws_with_the_hosts_generator():
    torch.rand(2, device="cuda", generator=torch.Generator())


def waits_for_the_gpu():
    values = on_gpu(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values[values > 0]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def reads_another_streams_work_too_soon():
    with torch.cuda.stream(torch.cuda.Stream()):
        values = on_gpu(2)
    values.sum()


def forgets_record_stream():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = on_gpu(2)
    torch.cuda.current_stream().wait_stream(side)
    values.sum()


def reuses_pinned_memory_too_soon():
    pinned = torch.ones(2).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()


def asks_for_too_much():
    torch.cuda.set_per_process_memory_fraction(1e-3)
    try:
        torch.empty(2**25, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (mixes_devices, "on the same device"),
        (mixes_devices_in_the_backward_pass, "on the same device"),
        (reads_a_gpu_with_numpy, "can't convert cuda:0"),
        (draws_with_the_hosts_generator, "Expected a 'cuda' device type for generator"),
        (waits_for_the_gpu, "synchronizing CUDA operation"),
        (reads_another_streams_work_too_soon, "without waiting"),
        (forgets_record_stream, "without record_stream"),
        (reuses_pinned_memory_too_soon, "during a non-blocking copy"),
        (asks_for_too_much, "out of memory"),
    ],
)
def test_a_fault_raises(fault, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault()


def test_autocast_overflows():
    large = torch.full((2, 2), 300.0, device="cuda")
    with torch.autocast("cuda"):
        assert (large @ large).isinf().all() and large.exp().dtype == torch.float32


def test_convolutions_use_tf32_by_default():
    fine = torch.full((1, 1, 1), 1 + 2**-16, device="cuda")
    assert functional.conv1d(fine, fine).item() == 1 < (fine @ fine).item()


MISMATCH = """
import torch, torch.distributed as dist
dist.init_process_group("cpu:gloo,cuda:nccl")
rank = dist.get_rank()
dist.all_reduce(torch.ones(1 + rank, device=f"cuda:{rank}"))
"""


def test_child_processes_are_simulated_and_their_collectives_must_match():
    for process in processes.start_ranks(2, "-c", MISMATCH):
        assert "NCCL would hang or mix data" in process.communicate()[1]
