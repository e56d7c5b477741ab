"""What Python sees of a tensor's device, and the calls that change it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.cudasim.memory import moved, note_of, place, storage_of, tensors_in, use
from tests.cudasim.state import device_of, gpu_index, gpu_named, thread_state
from tests.cudasim.streams import current_stream, wait

_PROPERTIES = {
    "device": lambda note: device_of(note.gpu),
    "is_cuda": lambda note: note.gpu is not None,
    "is_cpu": lambda note: note.gpu is None,
    "is_pinned": lambda note: note.pinned,
    "get_device": lambda note: -1 if note.gpu is None else note.gpu,
}
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _PROPERTIES:
                return function(*args)
        given = tensors_in((args, kwargs))
        if any(storage_of(tensor).device.type == "meta" for tensor in given[:1]):
            return function(*args, **kwargs)
        if name in _PROPERTIES and given:
            return _PROPERTIES[name](note_of(args[0]))
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._to(name, *args, **kwargs)
        gpu = next((g for tensor in given if (g := note_of(tensor).gpu) is not None), None)
        if name == "pin_memory":
            return _pinned(args[0])
        if name in ("numpy", "__array__", "tolist", "__repr__", "__format__"):
            if gpu is not None and name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy.")
            use(on_host := moved(args[0], None))
            return function(on_host, *args[1:], **kwargs)
        if name in ("__deepcopy__", "__reduce_ex__"):
            with thread_state(moving=True):
                result = function(*args, **kwargs)
            if isinstance(result, Tensor):
                vars(storage_of(result)).pop("note", None)
                place(result, gpu)
            return result

        pinned, asked = kwargs.pop("pin_memory", False), kwargs.get("device")
        if asked is not None and name != "device" and not name.startswith("_parse"):
            gpu = gpu_named(asked)
            kwargs["device"] = asked if gpu is None else "cpu"
            if name in _FROM_DATA or name.endswith("_like") or name.startswith("new_"):
                with thread_state(ambient=None, moving=name not in _FROM_DATA):
                    result = function(*args, **kwargs)
                return moved(result, gpu) if name in _FROM_DATA else place(result, gpu, pinned)
        if name in ("__getitem__", "__setitem__") and gpu is not None and _has_list(args[1]):
            wait("a list as an index", current_stream(gpu))
        with thread_state(ambient=gpu):
            result = function(*args, **kwargs)
        return place(result, None, pinned=True) if pinned else result

    def _to(self, name, tensor, *args, **kwargs):
        if name in ("to", "type_as"):
            copy = kwargs.pop("copy", False)
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor):
                device = device_of(note_of(args[0]).gpu)
        else:
            device = (
                "cpu" if name == "cpu" else gpu_index(args[0] if args else kwargs.get("device"))
            )
            copy, dtype, layout, non_blocking = False, None, None, kwargs.get("non_blocking", False)
        if str(device) == "meta":
            return tensor.to("meta", dtype)
        layout = layout or torch.preserve_format
        with torch._C.DisableTorchFunctionSubclass():
            tensor = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        return tensor if device is None else moved(tensor, gpu_named(device), non_blocking)


def _pinned(tensor):
    if note_of(tensor).gpu is not None:
        raise RuntimeError("cannot pin a CUDA tensor, only dense CPU tensors can be pinned")
    if note_of(tensor).pinned:
        return tensor
    same = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)  # as torch does
    return place(same, None, pinned=True).copy_(tensor)


def _has_list(index):
    return any(isinstance(one, list) for one in (index if isinstance(index, tuple) else [index]))
