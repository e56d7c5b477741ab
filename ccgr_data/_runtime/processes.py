"""Values that each process needs its own of."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes a value on first use in each process, for what is unusable after a fork or a pickle.

        connection = PerProcess(connect)
        connection.get().send(...)

    A forked child keeps its parent's value, unused: finalising it would close the parent's sockets.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_make": self._make, "_values": {}}

    def get(self) -> T:
        process = os.getpid()
        if process not in self._values:
            self._values.setdefault(process, self._make())  # if threads race, all get the first
        return self._values[process]
