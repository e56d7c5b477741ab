"""NCCL, as gloo with a second group on which the ranks first compare what they are about to do."""

from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from tests.cudasim.memory import note_of, tensors_in
from tests.cudasim.state import thread_state

_PATIENCE = timedelta(minutes=2)
_nccl = []


def _init_process_group(real, backend=None, *args, device_id=None, **kwargs):
    real("gloo", *args, **kwargs)
    _nccl[:] = [dist.new_group(timeout=_PATIENCE)] if "nccl" in (backend or "nccl") else []


def _collective(real, *args, **kwargs):
    tensor = tensors_in((args, kwargs))[-1]
    if _nccl and (gpu := note_of(tensor).gpu) is not None:
        call, calls = (gpu, real.__name__, tensor.dtype, tensor.numel()), [None] * _nccl[0].size()
        with torch._C.DisableTorchFunction(), thread_state(ambient=None):
            dist.all_gather_object(calls, call, _nccl[0])
        if len({call[0] for call in calls}) < len(calls):
            raise RuntimeError("NCCL: Duplicate GPU detected")
        if len({call[1:] for call in calls}) > 1:
            raise RuntimeError(f"NCCL would hang or mix data: the ranks called {calls}")
    with thread_state(moving=True):
        return real(*args, **kwargs)


class _Reducer:
    """DistributedDataParallel's C++ makes its own buckets, which belong on this rank's GPU."""

    def __init__(self, real, parameters, *args):
        self._gpu = note_of(parameters[0]).gpu
        with thread_state(ambient=self._gpu):
            self._real = real(parameters, *args)

    def __getattr__(self, name):
        def call(*args, **kwargs):
            with thread_state(ambient=self._gpu):
                return getattr(self._real, name)(*args, **kwargs)

        return call


def install_collectives():
    dist.init_process_group = partial(_init_process_group, dist.init_process_group)
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast"):
        setattr(dist, name, partial(_collective, getattr(dist, name)))
    dist.Reducer = partial(_Reducer, dist.Reducer)
    dist.Logger = lambda reducer, real=dist.Logger: real(reducer._real)
