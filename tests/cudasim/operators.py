"""CUDA's rules for each operator."""

import re
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cudasim.generators import CpuGenerator, check_generator, with_random_state
from tests.cudasim.kernels import allocate_results, run_kernel
from tests.cudasim.memory import ON_HOST, note_of, place, tensors_in, transfer, use
from tests.cudasim.state import device_of, settings, thread
from tests.cudasim.streams import current_stream, wait

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS_BACK = re.compile(
    "_local_scalar_dense|nonzero|masked_select|equal|allclose|is_nonzero|bincount|_?unique.*"
    "|repeat_interleave|_linalg_check_errors"
)
_TAKES_CPU_SCALARS = re.compile("_foreach.*|fill_|masked_fill_?|index_fill_?|where|.*_backward")


@cache
def _about(operator):
    schema = operator._schema
    written = [
        (n, a.name)
        for n, a in enumerate(schema.arguments)
        if a.alias_info and a.alias_info.is_write
    ]
    return schema.name.split("::")[1], written, operator.is_view, set(operator.tags)


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        name, written, is_view, tags = _about(operator)
        if name == "lift_fresh":  # a number or a list that the call has made into a tensor
            return place(args[0], thread.ambient if args[0].ndim else None)
        shares_storage = is_view and not args[0].is_sparse
        if thread.moving or shares_storage or name == "set_":
            return operator(*args, **kwargs)
        given = tensors_in((args, kwargs))
        changed = tensors_in([args[n] if n < len(args) else kwargs.get(key) for n, key in written])
        gpus = [note_of(tensor).gpu for tensor in given]
        gpu = next((g for g in gpus if g is not None), None) if given else thread.ambient
        if name == "copy_" and gpus[0] != gpus[-1]:
            transfer(*args[:2], args[2] if len(args) > 2 else False)
            return operator(*args, **kwargs)
        if gpu is not None:
            self._check(name, tags, gpu, args, given, changed)
        for tensor in given:
            use(tensor, writing=any(tensor is one for one in changed))
        generator = next(
            (a for a in (*args, *kwargs.values()) if isinstance(a, CpuGenerator)), None
        )
        if generator is not None:
            check_generator(generator, gpu)
        if gpu is None:
            return operator(*args, **kwargs)

        run = partial(run_kernel, name, operator, **kwargs)
        if settings.shapes_only and name != "_unsafe_view" and not _READS_BACK.fullmatch(name):
            if changed:
                return changed[0] if operator._schema.returns else None
            run = partial(allocate_results, operator, **kwargs)
        elif torch.Tag.nondeterministic_seeded in tags and generator is None:
            run = partial(with_random_state, gpu, run)
        result = run(*args)
        for tensor in changed:
            if tensor.is_sparse:  # a change in place gives it new storage
                place(tensor, gpu)
        for tensor in tensors_in(result):
            if note_of(tensor) is ON_HOST and not any(tensor is one for one in given):
                use(place(tensor, gpu), writing=True)
        return result

    def _check(self, name, tags, gpu, args, given, changed):
        stream, exempt = current_stream(gpu), []
        if name in _INDEXING and note_of(args[0]).gpu is not None:
            exempt = tensors_in(args[1]) + [
                value for value in tensors_in(args[2:]) if not value.ndim
            ]
            is_fill = len(exempt) == 2 and note_of(exempt[1]).gpu is None  # runs as masked_fill_
            for index in tensors_in(args[1]):
                if note_of(index).gpu is None or (index.dtype == torch.bool and not is_fill):
                    wait("a mask or a CPU tensor as an index", stream)
        takes_scalars = torch.Tag.pointwise in tags or _TAKES_CPU_SCALARS.fullmatch(name)
        for tensor in given:
            home = note_of(tensor).gpu
            is_scalar = takes_scalars and not tensor.ndim and not any(tensor is c for c in changed)
            if home != gpu and not (
                home is None and (is_scalar or any(tensor is e for e in exempt))
            ):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device_of(gpu)} and {device_of(home)}! (in {name})"
                )
        if _READS_BACK.fullmatch(name):
            wait(name, stream)
        if name.startswith("_fused_"):  # ATen/native/ForeachUtils.h, check_fast_path_restrictions
            lists = [arg for arg in args[:5] if isinstance(arg, list) and arg and arg[0].ndim]
            for together in zip(*lists, strict=True):
                strides = {
                    tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1)
                    for t in together
                }
                if len(strides) > 1 or len({t.dtype for t in together}) > 1:
                    raise RuntimeError(f"{name}: params, grads and state must have the same layout")
