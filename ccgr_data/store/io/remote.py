"""Many range requests at once to a remote root, with bounded retries."""

import asyncio
import random
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from queue import LifoQueue

from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop

from ccgr_data._runtime.private import read_range
from ccgr_data._runtime.threads import stop_if_abandoned, waiting
from ccgr_data.errors import DataError, LostError
from ccgr_data.store.io.location import CONNECTIONS, Location, without_secrets
from ccgr_data.store.io.s3 import RefusedError, SignedReader, TransferError

#: A file's name under the root, the first byte wanted, and the byte after the last.
Request = tuple[str, int, int]

#: Servers such as FTP's and SSH's allow few connections from one client.
BLOCKING_CONNECTIONS = 8

_WRAPPING = {"fo", "fs", "target_protocol"}  # options of archives and of fsspec's own caches


@dataclass
class RetryPolicy:
    """How hard a request is tried. Both times double with each attempt, up to `longest`."""

    attempts: int = 10
    pause: float = 0.05
    silence: float = 2.0
    longest: float = 20.0
    #: A transfer below this many bytes a second counts as stalled.
    slowest: float = 20_000


retries = RetryPolicy()


class Remote:
    """One process's connection to a remote root. Any thread may call `fetch`."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._fs = location.fs
        self._signed = SignedReader(self._fs) if location.is_s3 else None
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._fetches = 0
        self._blocking = None if self._fs.async_impl else BlockingReader(self._fs)

    def fetch(self, requests: Sequence[Request], *, exact: bool = True) -> list[bytes | DataError]:
        """The bytes of each request, or why they cannot be had. The list may end after a failure.

        Without `exact` a file may be shorter than the request, and a missing one raises
        FileNotFoundError.
        """
        # Only a blocking filesystem uses the pool.
        with waiting(), futures.ThreadPoolExecutor(BLOCKING_CONNECTIONS) as pool:
            pending = asyncio.run_coroutine_threadsafe(
                self._get_all(requests, exact, pool), get_loop()
            )
            try:
                while not futures.wait([pending], timeout=0.1).done:
                    stop_if_abandoned()
                return pending.result()
            finally:
                pending.cancel()
                pool.shutdown(cancel_futures=True)

    async def _get_all(
        self, requests: Sequence[Request], exact: bool, pool: futures.Executor
    ) -> list[bytes | DataError]:
        """On a share of the connections. A waiting task for each request would cost more CPU."""
        bodies: dict[int, bytes | DataError] = {}
        remaining = deque(enumerate(requests))

        async def get_in_turn() -> None:
            while remaining:
                number, request = remaining.popleft()
                bodies[number] = await self._get(*request, exact, pool)
                if isinstance(bodies[number], DataError):
                    remaining.clear()  # or in an outage, each would go through all its attempts

        self._fetches += 1
        try:
            share = min(len(requests), -(-CONNECTIONS // self._fetches))
            await asyncio.gather(*(get_in_turn() for _ in range(share)))
        finally:
            self._fetches -= 1
        return [bodies[number] for number in range(len(bodies))]

    async def _get(
        self, name: str, start: int, stop: int, exact: bool, pool: futures.Executor
    ) -> bytes | DataError:
        path, size = self._location.path(name), stop - start
        attempt = refusals = 0
        while True:
            signed = self._signed if exact and refusals < 2 else None
            silence = min(retries.silence * 2**attempt, retries.longest)
            limit = 4 * silence + (size / retries.slowest if exact else 30)
            try:
                async with self._slots:
                    if signed:
                        body = await signed.read(path, start, stop, silence, limit)
                    else:
                        plainly = self._read_plainly(path, start, stop, pool)
                        body = await asyncio.wait_for(plainly, limit)
                if len(body) == size or not exact:
                    return body
                if len(body) > size:
                    return DataError("the server ignores Range headers")
                raise TransferError(f"got {len(body):,} of {size:,} bytes")
            except FileNotFoundError:
                if exact:
                    return LostError("the file is missing")
                raise FileNotFoundError(name) from None
            except Exception as error:  # each filesystem has its own kinds
                kind = "" if isinstance(error, TransferError) else f"{type(error).__name__} "
                cause = kind + without_secrets(error)
                refusals += isinstance(error, RefusedError)
            if signed and refusals == 2:
                # A new signature did not help. botocore knows requester-pays, private CAs and
                # proxies, and if it fails too it can say why.
                if not signed.has_worked:
                    self._signed = None
                attempt = 0
                continue
            attempt += 1
            # s3fs retries by itself, and the two counts would multiply.
            if attempt >= (3 if self._location.is_s3 and not signed else retries.attempts):
                return DataError(f"{cause.strip()}, after {attempt} attempts")
            pause = min(retries.pause * 2**attempt, retries.longest)
            await asyncio.sleep(pause * _jitter.uniform(0.5, 1))

    async def _read_plainly(
        self, path: str, start: int, stop: int, pool: futures.Executor
    ) -> bytes:
        if self._blocking is None:
            return await read_range(self._fs, path, start, stop)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(pool, self._blocking.read, path, start, stop)


_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


class BlockingReader:
    """Range reads from an fsspec filesystem that has no coroutines.

    Few such filesystems are thread-safe, so each read has an instance of one to itself.
    """

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs
        #: None stands for an instance that has not been needed yet.
        self._idle: LifoQueue[AbstractFileSystem | None] = LifoQueue()
        for _ in range(BLOCKING_CONNECTIONS - 1 if _copies_are_independent(fs) else 0):
            self._idle.put(None)
        self._idle.put(fs)

    def read(self, path: str, start: int, stop: int) -> bytes:
        while (fs := self._idle.get() or self._connect()) is None:
            pass
        try:
            # fsspec's own cat_file opens the file with 5 MB of read-ahead.
            buffered = type(fs).cat_file is AbstractFileSystem.cat_file
            return fs.cat_file(
                path, start=start, end=stop, **{"cache_type": "none"} if buffered else {}
            )
        finally:
            self._idle.put(fs)

    def _connect(self) -> AbstractFileSystem | None:
        with suppress(Exception):  # the server may allow no more, and then those that exist will do
            options = {**self._fs.storage_options, "skip_instance_cache": True}
            return type(self._fs)(*self._fs.storage_args, **options)
        return None


def _copies_are_independent(fs: AbstractFileSystem) -> bool:
    """Not if they would share another filesystem, or an object such as an open connection."""
    values = (*fs.storage_args, *fs.storage_options.values())
    plain = all(isinstance(value, str | int | float | None) for value in values)
    return plain and _WRAPPING.isdisjoint(fs.storage_options)
