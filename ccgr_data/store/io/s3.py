"""S3's fast path: sign each shard's URL once, then make plain HTTP requests.

botocore spends several times more CPU on signing and parsing a request than HTTP itself takes.
A signed URL is a secret: nothing that leaves this file holds one.
"""

import asyncio
import atexit
import os
import re
import time
from typing import TYPE_CHECKING
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from ccgr_data._runtime.private import signed_url
from ccgr_data._runtime.processes import PerProcess
from ccgr_data.store.io.location import CONNECTIONS

if TYPE_CHECKING:
    from s3fs import S3FileSystem

_LIFETIME = 3600
_REFUSALS = (301, 307, 400, 401, 403)


class TransferError(Exception):
    """A request that failed and may be tried again."""


class RefusedError(TransferError):
    """The server, or the way to it, will not take this signed URL."""


class SignedReader:
    """Range requests to an s3fs filesystem's objects. Runs on fsspec's event loop."""

    def __init__(self, fs: "S3FileSystem") -> None:
        self._fs = fs
        self._urls: dict[str, tuple[URL, float]] = {}
        self.has_worked = False

    async def read(self, path: str, start: int, stop: int, idle: float, limit: float) -> bytes:
        url, renew_at = self._urls.get(path) or await self._sign(path)
        if time.monotonic() > renew_at:
            url, _ = await self._sign(path)
        try:
            async with _session.get().get(
                url,
                headers={"Range": f"bytes={start}-{stop - 1}"},
                timeout=aiohttp.ClientTimeout(total=limit, sock_connect=idle, sock_read=idle),
                allow_redirects=False,
            ) as response:
                status = response.status
                if status in (200, 206):
                    body = await response.read()
                    self.has_worked = True
                    return body
                if status in _REFUSALS:
                    await self._follow_region(response)
        except aiohttp.ClientSSLError as error:
            failure: Exception = RefusedError(type(error).__name__)
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            failure = TransferError(type(error).__name__)
        else:
            if status == 416:  # the object is shorter than it should be
                return b""
            if status in _REFUSALS:  # perhaps it has expired
                self._urls.pop(path, None)
            kinds = dict.fromkeys(_REFUSALS, RefusedError) | {404: FileNotFoundError}
            failure = kinds.get(status, TransferError)(f"HTTP {status}")
        raise failure  # out here, so that it is not chained to an error that holds the URL

    async def _follow_region(self, refusal: aiohttp.ClientResponse) -> None:
        """botocore finds a bucket's region for its own calls, but signs URLs for the client's."""
        named = re.search(rb"<Region>([\w-]+)</Region>", await refusal.content.read(4096))
        region = named[1].decode() if named else refusal.headers.get("x-amz-bucket-region")
        if region and region != self._fs.client_kwargs.get("region_name"):
            client = {**self._fs.client_kwargs, "region_name": region}
            self._fs = type(self._fs)(**{**self._fs.storage_options, "client_kwargs": client})
            self._urls.clear()

    async def _sign(self, path: str) -> tuple[URL, float]:
        signer = self._fs
        url = URL(await signed_url(signer, path, _LIFETIME), encoded=True)
        if signer is not self._fs:  # another request has learnt the region meanwhile
            return await self._sign(path)
        proxies = self._fs.config_kwargs.get("proxies")
        if proxies or (url.scheme in getproxies() and not proxy_bypass(url.host or "")):
            raise RefusedError("only botocore knows the way through the proxy")
        self._urls[path] = (url, time.monotonic() + _LIFETIME / 2)
        return self._urls[path]


def _open_session() -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=CONNECTIONS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        auto_decompress=False,
    )
    atexit.register(_close, session, os.getpid(), asyncio.get_running_loop())
    return session


def _close(session: aiohttp.ClientSession, owner: int, loop: asyncio.AbstractEventLoop) -> None:
    if owner == os.getpid():  # a forked child inherits its parent's exit handlers
        asyncio.run_coroutine_threadsafe(session.close(), loop).result(timeout=5)


_session = PerProcess(_open_session)
