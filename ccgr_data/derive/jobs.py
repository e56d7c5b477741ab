"""A function's results as jobs for the writer. Other threads load and compress around it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.threads import read_ahead
from ccgr_data.derive.checks import same_results, sample_of
from ccgr_data.errors import LostError, UsageError
from ccgr_data.ingest.write.builder import Offered, Outcome, ShardJob, encode
from ccgr_data.ingest.write.receipts import Receipt
from ccgr_data.ingest.write.update import Update
from ccgr_data.keys import Codes
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Derived
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.format.index import codes_of
from ccgr_data.store.format.members import decode_array
from ccgr_data.store.io.ranges import Span

# More would only hold more results in memory: the function sets the pace.
_MOST_THREADS = 8


class Results(NamedTuple):
    """The function's result for one code, and those for many, in the order given."""

    one: Callable[[int], Array]
    many: Callable[[Codes], Iterator[Array]]


def build_shards(
    update: Update, modality: Derived, codec: Codec, results: Results, wanted: Codes, command: str
) -> list[Outcome]:
    """Store the results for `wanted`. Unfinished shards are reused only by the same `command`."""
    store, keys = cast(Store, update.store), update.keys
    builder = update.builder(codec, replace=True)
    checksums = store.input_checksums(modality.description.inputs, wanted)
    shares = _shares(update, modality.name, wanted)

    def job(number: int, places: NDArray[np.intp]) -> ShardJob:
        inputs = keys.ids(wanted[places]).tobytes() + checksums[places].tobytes()
        stamp = sha256(command.encode() + inputs).hexdigest()
        return ShardJob(modality, number, stamp, 0, partial(read, len(places)))

    def read(count: int, left: object) -> Iterator[Offered]:
        for offered in islice(encoded, count):
            advance(1)
            yield offered

    def compressed(result: tuple[int, Array]) -> Offered:
        place, array = result
        key = keys.format(code := int(wanted[place]))
        if not modality.accepts(array.shape[1:], array.dtype):
            raise UsageError(
                f"The function gave {array.dtype} {array.shape} for {key}, but {modality.name} is "
                f"{modality.expected}. All frames need one type and shape."
            )
        inputs = tuple(checksums[place].tolist())
        return Offered(encode(code, array, codec)._replace(inputs=inputs), key)

    jobs = [job(number, places) for number, places in shares.items()]
    receipts = filter(None, read_ahead(builder.unpublished, jobs, 8, 8))
    resumed = {receipt.shard.number: receipt for receipt in receipts}
    # The function may have been edited since, perhaps for only one condition.
    finished = wanted[np.isin(store.shard_of(wanted), list(resumed))]
    checked = sample_of(keys, finished)
    for code, number in zip(checked.tolist(), store.shard_of(checked).tolist(), strict=True):
        stored = _read(store, modality, codec, resumed[number], code)
        if not same_results(stored, results.one(code)):
            resumed = {}
            break
    jobs = [one._replace(may_resume=one.number in resumed) for one in jobs]
    todo = [place for n, places in shares.items() if n not in resumed for place in places.tolist()]
    computed = zip(todo, results.many(wanted[todo]), strict=True)
    threads, show = min(cores(), _MOST_THREADS), update.rank.rank == 0
    with (
        progress(f"Deriving {modality.name}", len(todo), show=show) as advance,
        closing(read_ahead(compressed, computed, threads, threads)) as encoded,
    ):
        return update.build(builder, jobs, 0, advance)


def _shares(update: Update, name: str, wanted: Codes) -> dict[int, NDArray[np.intp]]:
    """This rank's shards, each with its positions in `wanted`.

    A shard with outdated results is built again without them. They could otherwise become current
    again, beside another function's.
    """
    store, shares = cast(Store, update.store), update.shares(wanted)
    if name in store.shards:
        indexed = store.indexed_rows(name)["code"]
        outdated = indexed[~np.isin(indexed, store.rows(name)["code"])]
        shares = dict.fromkeys(update.shares(outdated), np.zeros(0, np.intp)) | shares
    return dict(sorted(shares.items()))


def _read(store: Store, modality: Derived, codec: Codec, receipt: Receipt, code: int) -> Array:
    """A result in an unfinished run's shard. It has no frames if its bytes are lost."""
    table = receipt.table()
    [row] = table.filter(codes_of(table, store.keys) == code).to_pylist()
    try:
        [member] = store.reader.read(
            [Span(receipt.shard, row["offset"], row["size"], row["checksum"])]
        )
    except LostError:
        return np.zeros(0)
    return decode_array(modality, member, codec)
