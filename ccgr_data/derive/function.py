"""Calling the user's function, and checking its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch

from ccgr_data._runtime.devices import Device, compute_device, existing_device
from ccgr_data._runtime.progress import stderr
from ccgr_data._runtime.ranks import ALONE, Rank, current_rank, process_group
from ccgr_data.errors import DataError, UsageError, keep_traceback
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Undescribed
from ccgr_data.store.format.members import check_form

Sample = dict[str, Any]
#: `apply(sample, inputs=..., quiet=False)` gives the function's checked result.
Apply = Callable[..., Array]

_RESULT = Undescribed("a derived sequence")


def sharing_ranks(distributed: bool | None) -> AbstractContextManager[Rank]:
    """The ranks that share the work. A caller with its own process group must say whether to."""
    rank = current_rank()
    if distributed is False or rank.world_size == 1:
        return nullcontext(ALONE)
    if distributed is None and torch.distributed.is_initialized():
        raise UsageError(
            "Inside a process group, pass distributed=True if every rank calls derive, or "
            "distributed=False if only this one does."
        )
    return process_group()


@contextmanager
def applied(function: Callable[[Sample], Any], device: Device) -> Iterator[Apply]:
    """Yields a way to call the function without gradients.

    A module is moved to `device`, and is in eval mode for the block. Without a `device`, samples
    go to where the module's weights are.
    """
    target = None if device is None else existing_device(device)
    if target is not None and target.type == "cuda":
        target = compute_device(target)  # plain "cuda" means this rank's GPU

    def apply(sample: Sample, inputs: Sequence[str], quiet: bool = False) -> Array:
        key, lengths = sample["key"], {len(sample[name]) for name in inputs}
        # The label depends on the selection.
        sample = {name: value for name, value in sample.items() if name != "label"}
        if target is not None:
            sample |= {name: sample[name].to(target) for name in inputs}
        try:
            with torch.no_grad():
                result = function(sample)
        except Exception as error:
            if not quiet:
                stderr.print(f"The function failed on {key}.")
            keep_traceback(error)
            raise
        return _checked(result, key, lengths)

    with ExitStack() as stack:
        if isinstance(function, torch.nn.Module):
            if target is not None:
                function.to(target)
            elif (
                weight := next(chain(function.parameters(), function.buffers()), None)
            ) is not None:
                target = weight.device
            stack.callback(_restore_modes, [(one, one.training) for one in function.modules()])
            function.eval()
        yield apply


def _restore_modes(modes: Sequence[tuple[torch.nn.Module, bool]]) -> None:
    """Parents come before their children, so each module ends in its own mode."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def _checked(result: object, key: str, lengths: set[int]) -> Array:
    """A copy, because it is compressed later and the function may reuse its memory."""
    if isinstance(result, torch.Tensor):
        if result.dtype == torch.bfloat16:
            raise UsageError(
                "The function gave bfloat16, which NumPy files cannot hold. "
                "Return result.half() or result.float()."
            )
        result = result.numpy(force=True)
    if not isinstance(result, np.ndarray):
        raise UsageError(
            f"The function must return an array or a tensor (T, ...); for {key} it returned "
            f"{type(result).__name__}."
        )
    array = np.array(result, result.dtype.newbyteorder("="), order="C")
    try:
        check_form(_RESULT, array.shape, array.dtype)
    except DataError as error:
        raise UsageError(f"The function's result for {key} {error}.") from None
    if len(array) not in lengths:
        raise UsageError(
            f"The function gave {len(array)} frames for {key}, which has "
            f"{' or '.join(map(str, sorted(lengths)))}. Clips take the same frames from every "
            "modality, so return one entry for each frame, and pad if need be."
        )
    return array
