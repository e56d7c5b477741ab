"""Loading from an S3 server on loopback, beside s3fs and Lance."""

import multiprocessing
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import s3fs

from benchmarks.contender import CLIPS, Contender, Job
from benchmarks.harness import (
    judge,
    judge_speed,
    per_item,
    race,
    seconds,
    show,
    take_turns,
    wall_and_cpu,
)
from benchmarks.inputs import Inputs
from benchmarks.races import judge_against_others
from ccgr_data import CCGR, catalog
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.catalog.keys import CELLS
from ccgr_data.ingest import ingest
from ccgr_data.store import Location, Store
from ccgr_data.verify import verify
from tests import servers

URL = f"s3://{servers.BUCKET}/store"


def filtered(inputs: Inputs) -> None:
    """Ingest straight into S3, verify, and compare a filtered pass with the pickles."""
    tree, endpoint = inputs.tree, inputs.endpoint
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


def _peers(inputs: Inputs, shape: str) -> dict[str, Callable[[], Iterable[object]]]:
    """Streams that only fetch the members of our identity batches, with no checks or decoding."""
    if not inputs.with_peers:
        return {}
    import lance

    root, url = inputs.store(shape, "zstd"), inputs.on_s3(shape)
    store, ds = Store(Location(root)), CCGR(root, frames=1)
    rows = store.rows("silhouette")
    places = {key: number for number, key in enumerate(ds.table["key"].to_pylist())}
    drawn = islice(ds.identity_batches(8, 16), 200)
    batches = [sorted(places[key] for key in batch["key"]) for batch in drawn]
    options = {"endpoint": inputs.endpoint, "allow_http": "true"}
    table = pa.table({"member": list(map(bytes, store.read("silhouette", rows)))})
    dataset = lance.write_dataset(table, f"{url}-lance", storage_options=options)
    fs = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 128})

    def cat_ranges(numbers: list[int]) -> None:
        own = rows[numbers]
        paths = [f"{url}/silhouette/{code // CELLS:04d}.tar" for code in own["code"]]
        ends = (own["offset"] + own["size"]).tolist()
        bodies = fs.cat_ranges(paths, own["offset"].tolist(), ends, batch_size=128)
        if list(map(len, bodies)) != own["size"].tolist():
            raise RuntimeError("s3fs returned the wrong bytes")

    return {
        "Lance take, 1 batch at once": partial(map, dataset.take, batches),
        "Lance take, 4 batches at once": partial(read_ahead, dataset.take, batches, 4, 4),
        "s3fs cat_ranges, 4 batches at once": partial(read_ahead, cat_ranges, batches, 4, 4),
    }


def _race(
    inputs: Inputs, trials: Mapping[str, Callable[[], tuple[float, float]]]
) -> dict[str, float]:
    """Show the wall-clock and CPU times a batch, and return the former."""
    results = {name: np.median(runs, axis=0) for name, runs in take_turns(trials, 3).items()}
    show(times := {name: wall for name, (wall, _) in results.items()})
    show({name: cpu for name, (_, cpu) in results.items()}, "ms of the client's own CPU a batch")
    judge_against_others(inputs, times)
    return times


def into_an_empty_cache(inputs: Inputs) -> None:
    """The first 200 batches of a store in Mini's shape."""

    def first_batches(contender: Contender, url: str) -> tuple[float, float]:
        # Reads that were under way may still write to the cache while it is deleted.
        with TemporaryDirectory(dir=inputs.scratch, ignore_cleanup_errors=True) as cache:
            return contender.measure(Job(url, count=count, warm=0, cache=cache))

    count = inputs.count(200)
    inputs.on_s3("mini")  # the server must run before the release starts
    trials = {
        name: partial(first_batches, contender, inputs.on_s3("mini", kind))
        for name, (contender, kind) in inputs.contenders(["zstd"], ["zstd"]).items()
    }
    for name, make in _peers(inputs, "mini").items():
        if name.startswith("Lance"):
            trials[name] = partial(wall_and_cpu, make, count, 0)
    judge_speed(_race(inputs, trials), "ours, zstd", "Lance", 2)


def with_no_cache(inputs: Inputs) -> None:
    """A store in the full set's shape, where each sequence takes a request."""
    url = inputs.on_s3("dense")  # the server must run before the release starts
    trials = {
        name: partial(contender.measure, Job(inputs.on_s3("dense", kind), count=inputs.count(80)))
        for name, (contender, kind) in inputs.contenders(["zstd"], ["zstd"]).items()
    }
    for name, make in _peers(inputs, "dense").items():
        trials[name] = partial(wall_and_cpu, make, inputs.count(30), 5)
    judge_speed(_race(inputs, trials), "ours, zstd", "release", 1)
    [server] = (child for child in psutil.Process().children() if "minio" in child.name())
    before = sum(server.cpu_times()[:2])
    Contender().measure(Job(url, count=inputs.count(80), warm=0))
    show(
        {
            "MinIO's own CPU time, for ours": (sum(server.cpu_times()[:2]) - before)
            / inputs.count(80)
        }
    )


def _slow_proxy(endpoint: str, pipe: Any) -> None:
    with servers.Proxy(endpoint, delay=0.03) as proxy:
        pipe.send(proxy.options)
        pipe.recv()


def with_latency(inputs: Inputs) -> None:
    url, endpoint = inputs.on_s3("dense"), inputs.endpoint
    here, there = multiprocessing.Pipe()
    proxy = multiprocessing.get_context("fork").Process(target=_slow_proxy, args=(endpoint, there))
    proxy.start()
    try:
        ds = CCGR(url, cache=False, storage_options=here.recv(), **CLIPS)
        times = race({"ours": per_item(lambda: ds.identity_batches(8, 16), inputs.count(50))}, 3)
    finally:
        here.send(None)
        proxy.join()
    judge("batches a second with 30 ms added to each request", 1 / times["ours"], at_least=10)


def warm_cache(inputs: Inputs) -> None:
    root, url, endpoint = inputs.store("dense", "zstd"), inputs.on_s3("dense"), inputs.endpoint
    with servers.Proxy(endpoint) as proxy:
        cached = CCGR(url, cache=inputs.scratch / "warm", storage_options=proxy.options, **CLIPS)
        taken = seconds(cached.download)
        size = sum(request.size for request in proxy.shard_requests)
        print(
            f"    download(): {size / 1e6:.0f} MB, {len(proxy.shard_requests)} reads, {taken:.1f} s"
        )
        proxy.shard_requests.clear()
        sets = {"local": CCGR(root, **CLIPS), "warm cache": cached}
        times = race(
            {
                n: per_item(partial(ds.identity_batches, 8, 16), inputs.count(200))
                for n, ds in sets.items()
            }
        )
    show(times)
    judge("warm cache / local speed", times["local"] / times["warm cache"], at_least=0.9)
    judge("shard requests with a warm cache", len(proxy.shard_requests), at_most=0)


def with_faults(inputs: Inputs) -> None:
    root, url, endpoint = inputs.store("dense", "zstd"), inputs.on_s3("dense"), inputs.endpoint
    count = inputs.count(200)
    chance, struck = random.Random(0), Counter[str]()

    def one_percent_each(_: servers.Request) -> str | None:
        if (roll := chance.randrange(100)) >= len(kinds):
            return None
        struck[kinds[roll]] += 1
        return kinds[roll]

    def checksums(ds: CCGR) -> list[tuple[list[str], int]]:
        batches = islice(ds.identity_batches(8, 16), count)
        return [(batch["key"], zlib.crc32(batch["silhouette"].numpy())) for batch in batches]

    kinds = [kind for kind in servers.FAULTS if kind != "corrupt"]
    with servers.Proxy(endpoint, fault=one_percent_each) as proxy:
        faulty = checksums(CCGR(url, cache=False, storage_options=proxy.options, **CLIPS))
    print(f"    {len(proxy.shard_requests):,} requests; faults: {dict(struck)}")
    pairs = zip(faulty, checksums(CCGR(root, **CLIPS)), strict=True)
    judge(
        f"of {count} batches, differing from a clean run", sum(a != b for a, b in pairs), at_most=0
    )
