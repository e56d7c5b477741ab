"""Putting the simulator in the place of torch.cuda."""

import threading
from functools import partial

import torch
import torch._dynamo  # which must see the real torch.cuda
import torch.utils.checkpoint
from torch import Tensor
from torch._C import DispatchKey

from tests.cudasim.autocast import register_autocast
from tests.cudasim.collectives import install_collectives
from tests.cudasim.functions import Functions
from tests.cudasim.generators import Generator, generators
from tests.cudasim.memory import CAPACITY, ON_HOST, held, note_of, place, tensors_in
from tests.cudasim.operators import Operators
from tests.cudasim.state import (
    GPUS,
    device_of,
    gpu_index,
    gpu_named,
    settings,
    thread,
    thread_state,
)
from tests.cudasim.streams import Event, Stream, current_stream


def _grouped(real, lists, with_indices=False):
    """Optimizers take the device from these keys, which C++ makes."""
    groups = real(lists, with_indices).items()
    return {
        (device_of(note_of(tensors_in(group)[0]).gpu), dtype): group for (_, dtype), group in groups
    }


def _saved_location(storage):
    gpu = getattr(storage, "note", ON_HOST).gpu
    return None if gpu is None else f"cuda:{gpu}"


def _loaded(storage, location):
    return place(storage, gpu_named(location)) if location.startswith("cuda") else None


def _backward(real, outputs, *args, **kwargs):
    with Functions():  # hooks and recomputed layers see the devices too
        return real(outputs, *args, **kwargs)


def _enter_thread():
    torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastCUDA, True)
    torch._C._push_on_torch_function_stack(Functions())
    torch._C._push_on_torch_dispatch_stack(Operators())


def _in_thread(started, real=threading.Thread._bootstrap_inner):
    _enter_thread()
    try:
        real(started)
    finally:
        torch._C._pop_torch_function_stack()
        torch._C._pop_torch_dispatch_stack(None)


class _OnDevice:
    def __init__(self, device):
        self.block = thread_state(gpu=gpu_index(device))

    def __enter__(self):
        self.block.__enter__()

    def __exit__(self, *error):
        self.block.__exit__(*error)


def install():
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: GPUS,
        current_device=lambda: thread.gpu,
        set_device=lambda device: setattr(thread, "gpu", gpu_named(device)),
        device=_OnDevice,
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        stream=lambda stream: thread_state(stream=stream, gpu=stream.device.index),
        synchronize=lambda device=None: current_stream(device).synchronize(),
        set_sync_debug_mode=lambda mode: setattr(settings, "sync_debug", mode),
        _sleep=lambda cycles: None,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda *_, **__: True,
        get_device_name=lambda device=None: "simulated GPU",
        get_device_capability=lambda device=None: (9, 0),
        manual_seed=lambda seed: generators[thread.gpu].manual_seed(seed),
        manual_seed_all=lambda seed: [one.manual_seed(seed) for one in generators],
        get_rng_state=lambda device="cuda": generators[gpu_index(device)].get_state(),
        set_rng_state=lambda state, device="cuda": generators[gpu_index(device)].set_state(state),
        mem_get_info=lambda device=None: (CAPACITY - held["live"], CAPACITY),
        get_per_process_memory_fraction=lambda device=None: settings.memory_fraction,
        set_per_process_memory_fraction=lambda share: setattr(settings, "memory_fraction", share),
        memory_allocated=lambda device=None: held["live"],
        memory_reserved=lambda device=None: held["live"],
        max_memory_allocated=lambda device=None: held["peak"],
        reset_peak_memory_stats=lambda device=None: held.__setitem__("peak", held["live"]),
    )
    Tensor.record_stream = lambda tensor, stream: note_of(tensor).streams.add(stream)
    torch.Generator, torch.compile = Generator, lambda model, **_: model
    torch._C._group_tensors_by_device_and_dtype = partial(
        _grouped, torch._C._group_tensors_by_device_and_dtype
    )
    torch.autograd._engine_run_backward = partial(_backward, torch.autograd._engine_run_backward)
    install_collectives()
    # The forward pass saves tensors where no function mode is on, so their device reads as "cpu".
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype, "gpu": note_of(x).gpu}
    torch.serialization.register_package(1, _saved_location, _loaded)
    threading.Thread._bootstrap_inner = _in_thread
    register_autocast()
    _enter_thread()
