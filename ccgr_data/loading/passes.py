"""Counting passes over a dataset, so that each pass is a new epoch, with or without workers.

DataLoader workers get copies of the dataset and never tell the main process that a pass began. So
the count lives in shared memory, with no lock:

1. A process that starts a pass writes an entry: its DataLoader's token and the pass's number. Each
   process has its own column, and an entry is one 64-bit word, so it is never half written.
2. If another worker of this DataLoader has started a newer pass, a worker joins that pass.
   Otherwise it starts the pass after the latest.
3. A pass's epoch is the one from `set_epoch`, if that was called. Otherwise epochs are counted from
   the anchor, which gives the epoch and the starting position of one numbered pass.
"""

import os
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ccgr_data.errors import UsageError

_COLUMNS = 256  # the main process, then its workers
_HISTORY = 4  # passes that may be starting at the same moment
_NUMBER = 2**32 - 1  # the low half of an entry
_UNPINNED = -1

_LAYOUT = np.dtype(
    [
        ("pinned_epoch", np.int64),
        ("anchor_pass", np.int64),
        ("anchor_epoch", np.int64),
        ("anchor_position", np.int64),
        ("entries", np.int64, (_HISTORY, _COLUMNS)),
    ]
)


@dataclass
class Cursor:
    """The position in a pass. Workers take turns at its items, beginning at `start`."""

    number: int
    epoch: int
    start: int
    position: int
    finished: bool = False


class EpochCounter:
    """Passes are numbered from 1. If no epoch is pinned here, the one pinned in `parent` holds."""

    def __init__(self, parent: "EpochCounter | None" = None) -> None:
        self._parent = parent
        self._memory = torch.zeros(_LAYOUT.itemsize, dtype=torch.uint8)
        self._owner = 0
        #: The latest pass of this process.
        self.begun: Cursor | None = None
        self.pin(_UNPINNED)
        self.anchor(1, 0, 0)
        self._register()

    def __getstate__(self) -> dict[str, object]:
        self._take_ownership()
        return self.__dict__

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._register()

    def begin(self) -> Cursor:
        """Start a pass, or join the one that another worker of this DataLoader has started."""
        worker = get_worker_info()
        column = worker.id + 1 if worker else 0
        if column >= _COLUMNS:
            raise UsageError(f"A DataLoader may have up to {_COLUMNS - 1} workers.")
        token = hash((worker.seed - worker.id, worker.num_workers)) % 2**31 if worker else 0
        entries = self._entries().copy()
        numbers = entries & _NUMBER
        latest = int(numbers.max())
        # Older passes are over, and their entries may be partly overwritten.
        recent = numbers >= max(latest + 1 - _HISTORY, self._get("anchor_pass"))
        same_loader = np.where(recent & (entries >> 32 == token), numbers, 0)
        number = (
            int(same_loader.max())
            if worker and same_loader.max() > same_loader[:, column].max()
            else latest + 1
        )
        self._entries()[number % _HISTORY, column] = token << 32 | number
        self.begun = self._cursor(number)
        return self.begun

    def upcoming(self) -> Cursor:
        return self._cursor(self._latest() + 1)

    def current_epoch(self) -> int:
        """The epoch of the latest pass, or of the first to come."""
        return self._cursor(max(self._latest(), self._get("anchor_pass"))).epoch

    def workers_ahead_of(self, cursor: Cursor | None) -> bool:
        """Whether the latest pass is being made by workers, whose progress cannot be seen here."""
        by_workers = (self._entries()[:, 1:] & _NUMBER).max()
        after_cursor = cursor.number + 1 if cursor else 0
        return bool(
            by_workers == self._latest()
            and by_workers >= max(after_cursor, self._get("anchor_pass"))
        )

    def pin(self, epoch: int) -> None:
        self._shared()["pinned_epoch"] = epoch

    def anchor(self, number: int, epoch: int, position: int) -> None:
        """Give pass `number` this epoch and starting position. Later passes are the next epochs."""
        shared = self._shared()
        shared["anchor_pass"] = number
        shared["anchor_epoch"] = epoch
        shared["anchor_position"] = position

    def resume(self, epoch: int, position: int) -> None:
        """Resume the next pass at this epoch and position. In mid-epoch, this overrides a pin."""
        self.anchor(self._latest() + 1, epoch, position)
        self.begun = None
        if position and self._pinned() not in (_UNPINNED, epoch):
            self.pin(epoch)

    def _pinned(self) -> int:
        own = self._get("pinned_epoch")
        return self._parent._pinned() if self._parent and own == _UNPINNED else own

    def _cursor(self, number: int) -> Cursor:
        anchor_pass, anchor_epoch = self._get("anchor_pass"), self._get("anchor_epoch")
        if (epoch := self._pinned()) == _UNPINNED:
            epoch = max(0, anchor_epoch + number - anchor_pass)
        anchored = (number, epoch) == (anchor_pass, anchor_epoch)
        start = self._get("anchor_position") if anchored else 0
        return Cursor(number, epoch, start, start)

    def _latest(self) -> int:
        return int((self._entries() & _NUMBER).max())

    def _get(self, field: str) -> int:
        return int(self._shared()[field])

    def _entries(self) -> NDArray[np.int64]:
        return self._shared()["entries"]

    def _shared(self) -> np.void:
        self._take_ownership()
        return self._memory.numpy().view(_LAYOUT)[0]

    def _take_ownership(self) -> None:
        """Share the count with this process's workers only. A forked rank gets its own copy."""
        if (self._owner != os.getpid() or not self._memory.is_shared()) and not get_worker_info():
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()

    def _register(self) -> None:
        _instances.add(weakref.ref(self, _instances.discard))


# Not a WeakSet: its callback is Python code, and Python ignores a Ctrl-C inside such a callback.
_instances: "set[weakref.ref[EpochCounter]]" = set()


def _before_fork() -> None:
    for reference in _instances.copy():
        if passes := reference():
            passes._take_ownership()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
