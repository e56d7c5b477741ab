"""Counting passes over a dataset, so that each one differs, whichever processes make it.

DataLoader workers get copies of the dataset and never tell the parent that a pass began. So the
count lives in a little shared memory, where each worker notes the passes that it has joined.
"""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ccgr_data.errors import UsageError

_COLUMNS = 256  # the parent, then its workers
_HISTORY = 4  # passes that may be starting at the same moment
_NUMBER = 2**32 - 1  # a note is its DataLoader's token above the pass's number


@dataclass
class Cursor:
    """Where a pass is. Workers take turns counting from `start`."""

    number: int
    epoch: int
    start: int
    position: int
    finished: bool = False


class Passes:
    """Passes are numbered from 1. Epochs follow them from an anchor, unless one is pinned."""

    def __init__(self) -> None:
        self._memory = torch.zeros(1 + _HISTORY, _COLUMNS, dtype=torch.int64)
        self._owner = 0
        #: The latest pass of this process.
        self.begun: Cursor | None = None
        self._settings()[:] = (-1, 1, 0, 0)
        _everywhere.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self._take_ownership()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _everywhere.add(self)

    def begin(self) -> Cursor:
        """Start a pass, or join the one that another worker of this DataLoader has started."""
        worker = get_worker_info()
        column = worker.id + 1 if worker else 0
        if column >= _COLUMNS:
            raise UsageError(f"A DataLoader may have up to {_COLUMNS - 1} workers.")
        token = hash((worker.seed - worker.id, worker.num_workers)) % 2**31 if worker else 0
        notes = self._notes().copy()
        numbers = notes & _NUMBER
        latest = int(numbers.max())
        # Older passes are over, and their notes may be partly overwritten.
        recent = numbers >= max(latest + 1 - _HISTORY, self._settings()[1])
        ours = np.where(recent & (notes >> 32 == token), numbers, 0)
        number = int(ours.max()) if worker and ours.max() > ours[:, column].max() else latest + 1
        self._notes()[number % _HISTORY, column] = token << 32 | number
        self.begun = self._cursor(number)
        return self.begun

    def upcoming(self) -> Cursor:
        return self._cursor(self._latest() + 1)

    def current_epoch(self) -> int:
        """The epoch of the latest pass, or of the first to come."""
        return self._cursor(max(self._latest(), int(self._settings()[1]))).epoch

    def workers_ahead_of(self, cursor: Cursor | None) -> bool:
        """Whether the latest pass is being made by workers, whose progress cannot be seen here."""
        theirs = (self._notes()[:, 1:] & _NUMBER).max()
        mine = cursor.number + 1 if cursor else 0
        return bool(theirs == self._latest() and theirs >= max(mine, self._settings()[1]))

    def pin(self, epoch: int) -> None:
        self._settings()[0] = epoch

    def anchor(self, number: int, epoch: int, position: int) -> None:
        """Make the numbered pass this epoch, from this position. Later ones follow on, whole."""
        self._settings()[1:] = (number, epoch, position)

    def resume(self, epoch: int, position: int) -> None:
        """Make the next pass carry on from here. Part-way through an epoch, this outranks a pin."""
        self.anchor(self._latest() + 1, epoch, position)
        self.begun = None
        if position and self._settings()[0] >= 0:
            self.pin(epoch)

    def _cursor(self, number: int) -> Cursor:
        pinned, anchor, anchor_epoch, position = self._settings().tolist()
        epoch = pinned if pinned >= 0 else max(0, anchor_epoch + number - anchor)
        start = position if (number, epoch) == (anchor, anchor_epoch) else 0
        return Cursor(number, epoch, start, start)

    def _latest(self) -> int:
        return int((self._notes() & _NUMBER).max())

    def _settings(self) -> NDArray[np.int64]:
        self._take_ownership()
        return self._memory.numpy()[0, :4]

    def _notes(self) -> NDArray[np.int64]:
        self._take_ownership()
        return self._memory.numpy()[1:]

    def _take_ownership(self) -> None:
        """Share with this process's workers only: a rank that inherits the dataset counts alone."""
        if (self._owner != os.getpid() or not self._memory.is_shared()) and not get_worker_info():
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()


_everywhere: "weakref.WeakSet[Passes]" = weakref.WeakSet()


def _before_fork() -> None:
    for passes in list(_everywhere):
        passes._take_ownership()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
