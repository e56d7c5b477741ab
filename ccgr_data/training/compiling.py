"""`torch.compile` where it works, and plain execution where it does not."""

from collections.abc import Callable

import torch

from ccgr_data.training.distributed import say


class Compiled:
    """A function compiled for each shape that it meets: general shapes would gain nothing."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._plain = function
        self._compiled: Callable[..., object] | None = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: object) -> object:
        if self._compiled is None:
            return self._plain(*arguments)
        try:
            return self._compiled(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no C compiler, an old card, code that cannot be traced, ...
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        self._compiled = None
        result = self._plain(*arguments)  # a fault of the function's own is raised here
        say(f"Compiling failed, so training goes on without it. {cause}")
        return result
