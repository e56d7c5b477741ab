"""Loading from an S3 server on loopback, beside s3fs and Lance."""

import multiprocessing
import os
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import s3fs

from benchmarks.harness import best, drain, judge, per_item, race, seconds, show
from benchmarks.local import CLIPS
from ccgr_data import CCGR, catalog
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import CELLS
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import servers

URL = f"s3://{servers.BUCKET}/store"


@contextmanager
def served(scratch: Path) -> Iterator[str]:
    """Start the server, and point this process and its children at it and at nothing else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(servers.ENVIRONMENT)
    (scratch / "s3").mkdir()
    with servers.s3_server(scratch / "s3") as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield endpoint


def filtered(tree: Path, endpoint: str) -> None:
    """Ingest straight into S3, verify, and compare a filtered pass with the pickles."""
    ingest([tree], Location(URL))
    judge("faults found by verify", len(verify(URL).faults), at_most=0)
    store = Store(Location(URL))
    for modality in sorted(store.shards.keys() & {"silhouette", "parsing"}):
        with servers.Proxy(endpoint) as proxy:
            ds = CCGR(
                URL,
                modality=modality,
                split="all",
                covariates=["BG", "CL"],
                cache=False,
                storage_options=proxy.options,
            )
            tag, different = modality[:3], 0
            paths = {path.parts[-4:-1]: path for path in tree.glob(f"*/[BC][GL]1/*/*{tag}*.pkl")}
            for sample in ds:
                walk, view = catalog.walk(sample["walk"]), catalog.view(sample["view"])
                path = paths.pop((str(sample["subject"]), walk.folder, view.folder))
                different += not np.array_equal(pickle.loads(path.read_bytes()), sample[modality])
        rows = store.rows(modality)
        walks = rows["code"] % CELLS // len(catalog.VIEWS)
        wanted = rows["size"][np.isin(walks, [catalog.walk(w).number for w in ("BG", "CL")])].sum()
        requests = proxy.shard_requests
        runs = ds.table.group_by(["subject", "covariate"]).aggregate([]).num_rows
        judge(
            f"{modality}: of {len(ds):,} sequences, wrong or missing",
            different + len(paths),
            at_most=0,
        )
        judge(
            f"{modality}: bytes fetched / selected",
            sum(r.size for r in requests) / wanted,
            at_most=1.1,
        )
        judge(f"{modality}: requests a subject and covariate", len(requests) / runs, at_most=1)


def first_touch(root: Path, endpoint: str) -> None:
    """The targets are for ours with its checks and decoding, against peers that only fetch."""
    import lance

    store, ds = Store(Location(root)), CCGR(URL, cache=False, **CLIPS)
    rows = store.rows("silhouette")
    places = {key: number for number, key in enumerate(ds.table["key"].to_pylist())}
    batches = [
        sorted(places[key] for key in b["key"]) for b in islice(ds.identity_batches(8, 16), 50)
    ]
    options = {"endpoint": endpoint, "allow_http": "true"}
    table = pa.table({"member": list(map(bytes, store.read("silhouette", rows)))})
    dataset = lance.write_dataset(table, f"s3://{servers.BUCKET}/lance", storage_options=options)
    fs = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 128})

    def cat_ranges(numbers: list[int]) -> None:
        own = rows[numbers]
        paths = [f"{URL}/silhouette/{code // CELLS:04d}.tar" for code in own["code"]]
        ends = (own["offset"] + own["size"]).tolist()
        bodies = fs.cat_ranges(paths, own["offset"].tolist(), ends, batch_size=128)
        if list(map(len, bodies)) != own["size"].tolist():
            raise RuntimeError("s3fs returned the wrong bytes")

    trials = {"ours": per_item(lambda: ds.identity_batches(8, 16), 100)}
    on_s3 = Store(Location(URL))
    fetchers = {
        "our fetch alone": lambda numbers: on_s3.read("silhouette", rows[numbers], bridge=True),
        "s3fs cat_ranges": cat_ranges,
        "Lance take": dataset.take,
    }
    for name, fetch in fetchers.items():
        for at_once in (1, 4):
            stream = partial(read_ahead, fetch, cycle(batches), at_once, at_once)
            trials[f"{name}, {at_once} batches at once"] = per_item(stream, 30, warm=5)
    times = race(trials, 3)
    show(times)
    [server] = (child for child in psutil.Process().children() if "minio" in child.name())
    before = sum(server.cpu_times()[:2])
    drain(ds.identity_batches(8, 16), 100)
    show({"MinIO's own CPU time": (sum(server.cpu_times()[:2]) - before) / 100})
    judge("first touch / s3fs", best(times, "s3fs") / times["ours"], at_least=3)
    judge("first touch / Lance", best(times, "Lance") / times["ours"], at_least=1)


def _slow_proxy(endpoint: str, pipe: Any) -> None:
    with servers.Proxy(endpoint, delay=0.03) as proxy:
        pipe.send(proxy.options)
        pipe.recv()


def with_latency(endpoint: str) -> None:
    here, there = multiprocessing.Pipe()
    proxy = multiprocessing.get_context("fork").Process(target=_slow_proxy, args=(endpoint, there))
    proxy.start()
    try:
        ds = CCGR(URL, cache=False, storage_options=here.recv(), **CLIPS)
        times = race({"ours": per_item(lambda: ds.identity_batches(8, 16), 100)}, 3)
    finally:
        here.send(None)
        proxy.join()
    judge("batches a second with 30 ms added to each request", 1 / times["ours"], at_least=10)


def warm_cache(root: Path, endpoint: str, scratch: Path) -> None:
    with servers.Proxy(endpoint) as proxy:
        cached = CCGR(URL, cache=scratch / "cache", storage_options=proxy.options, **CLIPS)
        taken = seconds(cached.download)
        size = sum(request.size for request in proxy.shard_requests)
        print(
            f"    download(): {size / 1e6:.0f} MB, {len(proxy.shard_requests)} reads, {taken:.1f} s"
        )
        proxy.shard_requests.clear()
        sets = {"local": CCGR(root, **CLIPS), "warm cache": cached}
        times = race(
            {n: per_item(partial(ds.identity_batches, 8, 16), 200) for n, ds in sets.items()}
        )
    show(times)
    judge("warm cache / local speed", times["local"] / times["warm cache"], at_least=0.9)
    judge("shard requests with a warm cache", len(proxy.shard_requests), at_most=0)


def with_faults(root: Path, endpoint: str) -> None:
    chance, struck = random.Random(0), Counter[str]()

    def one_percent_each(_: servers.Request) -> str | None:
        if (roll := chance.randrange(100)) >= len(kinds):
            return None
        struck[kinds[roll]] += 1
        return kinds[roll]

    def checksums(ds: CCGR) -> list[tuple[list[str], int]]:
        batches = islice(ds.identity_batches(8, 16), 1000)
        return [(batch["key"], zlib.crc32(batch["silhouette"].numpy())) for batch in batches]

    kinds = [kind for kind in servers.FAULTS if kind != "corrupt"]
    with servers.Proxy(endpoint, fault=one_percent_each) as proxy:
        faulty = checksums(CCGR(URL, cache=False, storage_options=proxy.options, **CLIPS))
    print(f"    {len(proxy.shard_requests):,} requests; faults: {dict(struck)}")
    pairs = zip(faulty, checksums(CCGR(root, **CLIPS)), strict=True)
    judge("of 1,000 batches, differing from a clean run", sum(a != b for a, b in pairs), at_most=0)
