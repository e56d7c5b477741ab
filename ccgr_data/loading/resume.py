"""Saving and resuming a position, for the dataset and all of its streams."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ccgr_data._runtime.filters import FILTERS
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import whole_number
from ccgr_data.loading.frameworks import called_by_lightning
from ccgr_data.loading.passes import Cursor, EpochCounter
from ccgr_data.loading.sampling import Sampling, StreamSettings

STATE_VERSION = 1

Item = dict[str, Any]
#: A pass's items, each with the position that follows it.
Steps = Iterator[tuple[int, Item]]


class Resumable(IterableDataset[Item]):
    """An item depends only on the settings, the epoch and its position, so those are the state."""

    def __init__(self, sampling: Sampling, passes: EpochCounter) -> None:
        self._sampling, self._passes = sampling, passes
        self._cursor: Cursor | None = None

    def __getstate__(self) -> dict[str, object]:
        self._sampling.refuse_double_sharding()  # a spawned worker cannot detect Accelerate
        return vars(self)

    def __iter__(self) -> Iterator[Item]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Pin the order and the clips of later passes. Without this call, each pass differs."""
        self._sampling.refuse_double_sharding()  # Accelerate calls this first, and on every rank
        self._passes.pin(whole_number("epoch", epoch, 0, 2**31))

    def state_dict(self) -> dict[str, Any]:
        """A few plain values from which `load_state_dict` resumes after the last item taken."""
        cursor = self._cursor
        if not get_worker_info() and self._passes.workers_ahead_of(cursor):
            raise UsageError(
                "DataLoader workers are reading this stream, and only the workers know its "
                "position. Use torchdata's StatefulDataLoader and save its state_dict() instead."
            )
        if cursor and called_by_lightning():
            cursor = self._as_lightning_consumed(cursor)
        if cursor is None or cursor.finished:
            cursor = self._passes.upcoming()
        place = {"epoch": cursor.epoch, "position": cursor.position}
        return {"version": STATE_VERSION, **place, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a state, without reading the earlier items."""
        if (version := isinstance(state, Mapping) and state.get("version")) != STATE_VERSION:
            raise UsageError(
                f"A state is what state_dict() returns, in version {STATE_VERSION}; "
                f"got {f'version {version!r}' if version else type(state).__name__}."
            )
        here = {"version": STATE_VERSION, **self._settings()}
        ignored = {"epoch", "position"}
        if self._sampling.subset.has_fingerprint(state.get("data")):
            ignored |= {"data", *FILTERS}  # any filters that select the same data will do
        differences = [
            f"\n  {name}: {state.get(name)!r} in the state, {here.get(name)!r} here"
            for name in sorted((state.keys() | here.keys()) - ignored)
            if state.get(name) != here.get(name)
        ]
        if differences:
            raise UsageError(f"The state is from another stream:{''.join(differences)}")
        epoch, position = (whole_number(n, state.get(n), 0) for n in ("epoch", "position"))
        self._cursor = None
        if not get_worker_info():  # in a worker, the iterator's own state follows
            self._passes.resume(epoch, position)

    def _as_lightning_consumed(self, cursor: Cursor) -> Cursor:
        """Lightning stops a sized stream at its length, and reads an endless one a batch ahead."""
        if isinstance(self, Sized):
            return replace(cursor, finished=cursor.position >= self._sampling.length())
        return replace(cursor, position=max(cursor.start, cursor.position - 1))

    @abstractmethod
    def _settings(self) -> StreamSettings:
        """Everything that decides the items, as plain values."""

    @abstractmethod
    def _steps(self, epoch: int, start: int, position: int) -> Steps:
        """This worker's items from `position` on, in a pass that began at `start`.

        Never yield inside `with` or `try` here. Breaking out of a loop would run the block's exit
        as a finalizer, where Python ignores a Ctrl-C.
        """


class _Pass:
    """The iterator. StatefulDataLoader saves its state too, one for each worker.

    Unlike the stream's, that state stays at the end of a finished pass, because StatefulDataLoader
    starts the next pass itself. Dropping the iterator ends its threads.
    """

    def __init__(self, stream: Resumable) -> None:
        self._stream = stream
        self._failed = False
        if get_worker_info():  # count the pass even if this worker is never asked for an item
            self.state_dict()

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Item:
        if self._failed:
            raise UsageError("This pass has failed. Load a saved state, or start a new pass.")
        try:
            self._cursor.position, item = next(self._steps)
        except StopIteration:
            self._cursor.finished = True
            raise
        except BaseException:
            self._failed = True  # otherwise the next call would look like a clean end
            raise
        return item

    def state_dict(self) -> dict[str, int]:
        return {name: getattr(self._cursor, name) for name in ("epoch", "start", "position")}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        vars(self._cursor).update(state)
        self._stream._passes.anchor(self._cursor.number, self._cursor.epoch, 0)

    @cached_property
    def _cursor(self) -> Cursor:
        self._stream._sampling.refuse_double_sharding()
        self._stream._cursor = cursor = self._stream._passes.begin()
        return cursor

    @cached_property
    def _steps(self) -> Steps:
        return self._stream._steps(self._cursor.epoch, self._cursor.start, self._cursor.position)
