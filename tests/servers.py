"""A real S3 server on loopback, and proxies that count, delay, break or refuse its traffic."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit
from urllib.request import urlopen

BUCKET = "ccgr"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-access-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # a forgotten endpoint fails on loopback
}
FAULTS = ("drop", "503", "short", "stall", "expired", "corrupt")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder, region=""):
    """MinIO if it is on PATH, and moto's server otherwise. Yields the endpoint."""
    import s3fs

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
        health = "/minio/health/cluster"
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        health = "/moto-api/"
    settings = {
        "MINIO_ROOT_USER": ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        "MINIO_SITE_REGION": region,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, **quiet) as server:
        try:
            for _ in range(600):
                with suppress(OSError), urlopen(endpoint + health, timeout=5):
                    break
                time.sleep(0.1)
            client = {"region_name": region} if region else {}
            s3fs.S3FileSystem(endpoint_url=endpoint, client_kwargs=client).mkdir(BUCKET)
            yield endpoint
        finally:
            server.kill()


@contextmanager
def plain_http(folder):
    """Python's own file server, which knows nothing of Range. Yields its URL."""
    handler = partial(SimpleHTTPRequestHandler, directory=str(folder))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Request(NamedTuple):
    path: str
    start: int
    size: int
    signed_url: bool


class Proxy:
    """Forwards to one server. `fault(request)` may name one of FAULTS for a shard request."""

    def __init__(self, upstream, delay=0.0, fault=lambda request: None):
        self.delay, self.fault = delay, fault
        self.shard_requests = []
        self._tasks = set()
        self._port = urlsplit(upstream).port
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy")

    def __enter__(self):
        start = asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=1024)
        self._server = self._loop.run_until_complete(start)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.options = {"endpoint_url": self.url}
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _stop(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _accept(self, client, reply):
        """asyncio would log each task of its own that is cancelled before it starts."""
        task = asyncio.create_task(self._serve(client, reply))
        self._tasks.add(task)  # the loop holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, client, reply):
        upstream = None
        try:
            while True:
                head = await client.readuntil(b"\r\n\r\n")
                fault = self._note(head)
                await asyncio.sleep(self.delay)
                if fault in ("503", "expired"):
                    reply.write(_refusal(fault))
                    continue
                if fault == "stall":
                    await client.read()
                if fault in ("stall", "drop"):
                    return
                upstream = upstream or await asyncio.open_connection("127.0.0.1", self._port)
                upstream[1].write(head)
                answer = await upstream[0].readuntil(b"\r\n\r\n")
                length = 0 if head.startswith(b"HEAD") else _content_length(answer)
                body = await upstream[0].readexactly(length)
                if fault == "corrupt":
                    body = bytes(len(body))
                reply.write(answer + (body[: length // 2] if fault == "short" else body))
                if fault == "short" or b"connection: close" in answer.lower():
                    return
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            return
        finally:
            reply.close()
            if upstream:
                upstream[1].close()

    def _note(self, head):
        path = re.match(rb"GET ([^ ?]+\.tar)[ ?]", head)
        if path is None:
            return None
        first, last = map(int, re.search(rb"(?i)range: bytes=(\d+)-(\d+)", head).groups())
        request = Request(path[1].decode(), first, last + 1 - first, b"X-Amz-Signature" in head)
        self.shard_requests.append(request)
        return self.fault(request)


def _content_length(head):
    match = re.search(rb"(?i)content-length: (\d+)", head)
    return int(match[1]) if match else 0


def _refusal(fault):
    status, code = ("503 Slow Down", "SlowDown") if fault == "503" else ("403 No", "AccessDenied")
    body = f"<Error><Code>{code}</Code><Message>{fault}</Message></Error>"
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Write(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict  # with lower-case names
    size: int


@contextmanager
def gateway(upstream, on_write):
    """Forwards to an S3 server, and yields storage options that lead through it.

    `on_write(request)` sees each request that changes something. It may block, to make the request
    late, or return a status and an error code, to refuse it.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url, headers = urlsplit(self.path), {k.lower(): v for k, v in self.headers.items()}
            write = Write(self.command, url.path, parse_qs(url.query, True), headers, len(body))
            if self.command not in ("GET", "HEAD") and (refusal := on_write(write)):
                text = f"<Error><Code>{refusal[1]}</Code><Message>No</Message></Error>"
                return self.answer(refusal[0], [], text.encode())
            headers.pop("expect", None)
            with closing(HTTPConnection(urlsplit(upstream).netloc)) as server:
                server.request(self.command, self.path, body, headers)
                reply = server.getresponse()
                return self.answer(reply.status, reply.getheaders(), reply.read())

        def answer(self, status, headers, body):
            self.send_response_only(status)
            fields = {"content-length": len(body)} | {k.lower(): v for k, v in headers}
            for name in fields.keys() - {"transfer-encoding", "connection"}:
                self.send_header(name, fields[name])
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
