"""CUDA's autocast, by the lists in the header that torch ships."""

import re
import warnings
from functools import partial
from pathlib import Path

import torch
from torch._C import DispatchKey

from tests.cudasim.kernels import cast
from tests.cudasim.memory import note_of, tensors_in

_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
_AUTOCAST = torch._C.DispatchKeySet(DispatchKey.AutocastCUDA)
_library = torch.library.Library("aten", "IMPL")


def _autocast(operator, policy, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        floats = [
            t for t in tensors_in(args) if t.is_floating_point() and note_of(t).gpu is not None
        ]
        is_wide = policy == "PROMOTE" and any(t.dtype == torch.float32 for t in floats)
        is_wide |= "FP32" in policy or policy == "DIFFERENT_REDISPATCH_SIGNATURE"
        if floats:
            dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
            args, kwargs = cast(args, dtype), {key: cast(v, dtype) for key, v in kwargs.items()}
        return operator(*args, **kwargs)


def register_autocast():
    header = _HEADER.read_text().replace("\\\n", "")
    for policy, entries in re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", header):
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", entries):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is being replaced
                _library.impl(operator, partial(_autocast, operator, policy), "AutocastCUDA")
