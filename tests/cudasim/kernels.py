"""The kernels that only CUDA has, and the precision in which its matrix products run."""

import re

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.cudasim.memory import tensors_in

_CONVOLUTIONS = re.compile("(cudnn_)?convolution.*")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def run_kernel(name, operator, *args, **kwargs):
    kernel = _CUDA_ONLY.get(name, operator)
    if not (_CONVOLUTIONS.fullmatch(name) or name in _PRODUCTS):
        return kernel(*args, **kwargs)
    dtypes = [tensor.dtype for tensor in tensors_in(args)]
    if len(set(dtypes)) > 1:
        raise RuntimeError(f"{name} got the dtypes {dtypes}")
    if dtypes[0] in (torch.float16, torch.bfloat16):  # they accumulate in float32
        return cast(kernel(*cast(args, torch.float32), **kwargs), dtypes[0])
    backend = torch.backends.cuda.matmul if name in _PRODUCTS else torch.backends.cudnn.conv
    if dtypes[0] == torch.float32 and backend.fp32_precision == "tf32":
        args = tree_map_only(Tensor, _as_tf32, args)
    return kernel(*args, **kwargs)


def _as_tf32(tensor):
    """Rounded to 10 bits of mantissa."""
    return (tensor.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)


def allocate_results(operator, *args, **kwargs):
    """Tensors of the results' shapes. They are never written, so they take no real memory."""

    def empty(tensor, device):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    args, kwargs = tree_map_only(Tensor, lambda tensor: empty(tensor, "meta"), (args, kwargs))
    results = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return tree_map_only(Tensor, lambda tensor: empty(tensor, "cpu"), results)


def cast(value, dtype):
    if isinstance(value, list | tuple):
        return type(value)(cast(item, dtype) for item in value)
    is_cast = (
        isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    )
    return value.to(dtype) if is_cast else value


# SyncBatchNorm's kernels.


def _by_channel(values, like, default=0.0):
    return default if values is None else values.view(1, -1, *[1] * (like.ndim - 2))


def _others(x):
    return [0, *range(2, x.ndim)]


def _stats(x, eps):
    variance, mean = torch.var_mean(x.double(), _others(x), correction=0)
    return mean.float(), (variance + eps).rsqrt().float()


def _gather_stats(x, means, inverses, running_mean, running_variance, momentum, eps, sizes):
    if sizes.dtype != (wanted := (x if running_mean is None else running_mean).dtype):
        raise RuntimeError(f"Expected counts to have type {wanted}")  # as Normalization.cu does
    shares, total = (sizes / sizes.sum())[:, None], sizes.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x, weight, bias, mean, inverse, eps):
    scale = _by_channel(inverse, x) * _by_channel(weight, x, 1.0)
    return ((x - _by_channel(mean, x)) * scale + _by_channel(bias, x)).to(x.dtype)


def _backward_reduce(dy, x, mean, inverse, *_):
    plain, centred = dy.float().sum(_others(x)), (dy * (x - _by_channel(mean, x))).sum(_others(x))
    return plain, centred, centred * inverse, plain.clone()


def _backward_each(dy, x, mean, inverse, weight, plain, centred, sizes):
    mean, inverse, plain, centred = (_by_channel(v, x) for v in (mean, inverse, plain, centred))
    dx = dy - (plain + (x - mean) * inverse**2 * centred) / sizes.sum()
    return (dx * inverse * _by_channel(weight, x, 1.0)).to(x.dtype)


_CUDA_ONLY = {
    "cudnn_convolution_relu": lambda *args: torch.conv2d(*args).relu_(),
    "cudnn_convolution_add_relu": lambda x, w, z, a, *rest: (
        torch.conv2d(x, w, *rest) + a * z
    ).relu_(),
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_each,
}
