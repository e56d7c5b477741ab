"""Running a user's function over a store, and storing its results as a new modality."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from inspect import signature
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.filters import FILTERS, Filters, Names
from ccgr_data._runtime.progress import progress
from ccgr_data._runtime.ranks import ALONE, Rank
from ccgr_data._runtime.threads import read_ahead
from ccgr_data._runtime.user_code import describe, digest_of
from ccgr_data.catalog.keys import CELLS, Codes, format_key, parse_key
from ccgr_data.catalog.names import unknown
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest import compatibility
from ccgr_data.ingest.ingest import writable
from ccgr_data.ingest.report import DeriveReport
from ccgr_data.ingest.write import names
from ccgr_data.ingest.write.commit import remove_all
from ccgr_data.ingest.write.shards import Builder, Offered, Outcome, ShardJob, encode
from ccgr_data.ingest.write.update import derived_from, updating
from ccgr_data.modalities import COMPANIONS, check_derived_name
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Derived, Description, can_be_picture, is_picture
from ccgr_data.store import Store
from ccgr_data.store.format.codecs import Codec
from ccgr_data.store.urls import Root, root_url

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

#: The function's results for the sequences with these codes.
ResultsOf = Callable[[Sequence[int]], Iterator[Array]]

# More would only hold more results in memory: the function sets the pace.
_MOST_THREADS = 8


def derive(
    root: Root,
    name: str,
    function: Callable[[dict[str, Any]], Any],
    *,
    inputs: Names,
    replace: bool = False,
    picture: bool | None = None,
    device: "torch.device | str | int | None" = None,
    crop: bool = False,
    rgb_size: int | tuple[int, int] | None = None,
    rgb_fit: str = "stretch",
    distributed: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **filters: "Unpack[Filters]",
) -> DeriveReport:
    """Store `function(sample)` for each selected sequence, as the modality `name`.

        derive("store", "joints", lambda sample: sample["pose"][..., :2].half(), inputs="pose")

    A sample is `CCGR`'s, with whole sequences. The result is an array or tensor (T, ...) with one
    entry for each frame. `split` is "all" by default, and sequences that already have the modality
    are skipped. Under torchrun the ranks share the subjects, unless `distributed` is False.
    """
    # Imported here so that `ccgr ingest` never waits for torch.
    from ccgr_data.derive.function import applied, sharing_ranks
    from ccgr_data.loading.dataset import CCGR

    check_derived_name(name)
    for given in filters.keys() - FILTERS.keys():
        raise unknown("argument", given, [*FILTERS, *signature(derive).parameters])
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"derive needs a function, or an instance of a module; got {function!r}.")
    location = writable(root, storage_options)
    Store(location)  # raises before anything is written to a root that has no store
    loading: dict[str, Any] = {"crop": crop, "rgb_size": rgb_size, "rgb_fit": rgb_fit}
    dataset = partial(
        CCGR,
        root_url(root),
        modality=inputs if isinstance(inputs, str) else list(inputs),
        rank=0,
        world_size=1,
        cache=False,  # each sequence is read once
        storage_options=storage_options,
        **loading,
    )
    code = describe(function)

    with (
        sharing_ranks(distributed) as rank,
        applied(function, device) as apply,
        updating(location, rank) as update,
    ):
        if len(set(rank.gather(code.digest))) > 1:
            raise UsageError(
                f"{code.name} differs between the ranks. Seed any random weights, and pass the "
                "device to derive rather than keeping it in the function."
            )
        store = cast(Store, update.store)
        compatibility.check_modalities(store, {name})
        ds = dataset(**cast(Any, {**filters, "split": filters.get("split") or "all"}))
        sources = tuple(ds.modalities)
        made_by = {
            "inputs": sources,
            "function": code.name,
            "digest": _digest(store, code.digest, sources, loading),
        }
        kept = _kept_description(store, name, made_by, picture, replace)
        selected = np.fromiter(map(parse_key, ds.table["key"].to_pylist()), np.int32)
        missing = np.setdiff1d(selected, _stored_codes(store, name)) if kept else selected

        def results(codes: Sequence[int]) -> Iterator[Array]:
            samples = iter(dataset(split="all", keys=list(map(format_key, codes)))) if codes else ()
            return (apply(sample, sources) for sample in samples)

        known: dict[int, Array] = {}
        if kept is None:  # one result shows the type and shape
            first = int(missing[0])
            if rank.rank == first // CELLS % rank.world_size:
                known[first] = apply(ds[format_key(first)], sources)
            described = [_description(array, picture, made_by) for array in known.values()]
            [kept] = chain.from_iterable(rank.gather(described))
        modality, codec = Derived(name, kept), compatibility.codec_for(location, store, None)

        builder = Builder(update.location, store, codec, replace=True, from_scratch=replace)
        built = _build(store, builder, codec, modality, missing, results, known, rank)
        outcomes = [outcome for own in rank.gather(built) for outcome in own]
        if lost := [fault for outcome in outcomes for fault in outcome.left_out.faults]:
            raise DataError(
                f"The stored {name} of {lost[0].key} is lost. Give --replace to make it again."
            )
        if rank.rank == 0:
            others = store.shards.get(name, {}).keys() - {outcome.subject for outcome in outcomes}
            dropped = {name: others} if replace else {}
            update.commit({name: modality}, codec, outcomes, dropped=dropped)
    return DeriveReport(
        root=str(location),
        modality=name,
        form=modality.expected,
        added=len(missing),
        skipped=len(selected) - len(missing),
    )


def remove_derived(
    root: Root, name: str, *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Delete a derived modality from a store, or what an unfinished `derive` of it left."""
    check_derived_name(name)
    location = writable(root, storage_options)
    Store(location)  # raises before anything is written to a root that has no store
    with updating(location, ALONE) as update:
        store, location = cast(Store, update.store), update.location
        compatibility.check_modalities(store, {name})
        files = [path for path in location.sizes(name) if names.DATA_FILE.fullmatch(path)]
        if not files and name not in store.shards:
            raise UsageError(f"{location} has no {name}. It has: {', '.join(store.shards)}.")
        if store.shards.keys() == {name}:
            raise UsageError(f"{name} is all that {location} holds. Delete the store itself.")
        remove_all(location, location.sizes(f"{names.JOURNAL}/{name}"))
        if name in store.shards:
            update.commit({}, store.codec(name), [], dropped={name: store.shards[name].keys()})
        remove_all(location, location.sizes(name).keys() & files)
        for folder in (name, f"{names.JOURNAL}/{name}") if location.folder else ():
            with suppress(OSError):  # the user has other files there
                (cast(Path, location.folder) / folder).rmdir()


def _digest(store: Store, code: str, inputs: Sequence[str], loading: Mapping[str, Any]) -> str:
    """Of all that decides the results, apart from the sequences themselves."""
    size = loading["rgb_size"]
    size = None if size is None else np.broadcast_to(size, 2).tolist()
    entries = [store.manifest.modalities.get(name) for name in sorted(inputs)]
    earlier = [entry.derived.digest for entry in entries if entry and entry.derived]
    return digest_of(
        (code, sorted(inputs), earlier, bool(loading["crop"]), size, loading["rgb_fit"])
    )


def _kept_description(
    store: Store, name: str, made_by: Mapping[str, Any], picture: bool | None, replace: bool
) -> Description | None:
    """The description of the stored results that this run adds to. None if it starts afresh."""
    if name in made_by["inputs"]:
        raise UsageError(f"{name} cannot be derived from itself. Choose another name.")
    if not isinstance(stored := store.modalities.get(name), Derived):
        return None
    if replace:
        if dependents := derived_from(store, name):
            raise UsageError(
                f"{min(dependents)} was derived from {name}, and would be out of date. Run "
                f"`ccgr derive {min(dependents)} --remove` first, or choose another name."
            )
        return None
    old = stored.description
    if old.digest != made_by["digest"]:
        if old.function is None:
            origin = "was ingested from files"
        elif old.function == made_by["function"]:
            origin = f"was made by {old.function} with other code, weights, inputs or options"
        else:
            origin = f"was made by {old.function}, not {made_by['function']}"
        raise UsageError(
            f"{name} in {store.location} {origin}, and the results cannot be mixed. Give --replace "
            "(replace=True) to make it all again, or choose another name."
        )
    if picture is None:
        return old
    _check_picture(picture, old.frame_shape, np.dtype(old.dtype))
    return old.model_copy(update={"picture": picture})


def _description(array: Array, picture: bool | None, made_by: Mapping[str, Any]) -> Description:
    frame = array.shape[1:]
    picture = is_picture(frame, array.dtype) if picture is None else picture
    _check_picture(picture, frame, array.dtype)
    form = {"dtype": array.dtype.name, "frame_shape": frame, "picture": picture}
    return Description.model_validate({**form, **made_by})


def _check_picture(picture: bool, frame: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if picture and not can_be_picture(frame, dtype):
        raise UsageError(
            f"A picture's frame is (H, W), or (C, H, W) with up to 3 channels; got {dtype} {frame}."
        )


def _stored_codes(store: Store, name: str) -> Codes:
    """Without those whose shard has been deleted or cut short, so that they are made again."""
    sizes, codes = store.location.sizes(name), store.rows(name)["code"]
    whole = [s for s, shard in store.shards[name].items() if sizes.get(shard.path) == shard.size]
    return codes[np.isin(codes // CELLS, whole)]


def _build(
    store: Store,
    builder: Builder,
    codec: Codec,
    modality: Derived,
    missing: Codes,
    results: ResultsOf,
    known: dict[int, Array],
    rank: Rank,
) -> list[Outcome]:
    """Build this rank's shards. Other threads load and compress around the function."""

    def read(count: int, left: object) -> Iterator[Offered]:
        for offered in islice(encoded, count):
            advance(1)
            yield offered

    def computed() -> Iterator[tuple[int, Array]]:
        arrays = results([code for code in codes if code not in known])
        for code in codes:
            array = known[code] if code in known else next(arrays)
            if not modality.accepts(array.shape[1:], array.dtype):
                raise UsageError(
                    f"The function gave {array.dtype} {array.shape} for {format_key(code)}, but "
                    f"{modality.name} is {modality.expected}. All frames need one type and shape."
                )
            yield code, array

    def compressed(item: tuple[int, Array]) -> Offered:
        return Offered(encode(*item, codec), format_key(item[0]))

    mine = missing[missing // CELLS % rank.world_size == rank.rank]
    shares = np.split(mine, np.flatnonzero(np.diff(mine // CELLS)) + 1) if len(mine) else []
    jobs = [
        ShardJob(
            modality,
            s[0].item() // CELLS,
            _stamp(store, modality, s),
            len(s),
            partial(read, len(s)),
        )
        for s in shares
    ]
    finished = list(read_ahead(builder.finished, jobs, 8, 8))
    codes = [c for s, done in zip(shares, finished, strict=True) if not done for c in s.tolist()]
    threads = min(cores(), _MOST_THREADS)
    with (
        progress(f"Deriving {modality.name}", len(codes), show=rank.rank == 0) as advance,
        closing(read_ahead(compressed, computed(), threads, threads)) as encoded,
    ):
        return [done or builder.build(job) for job, done in zip(jobs, finished, strict=True)]


def _stamp(store: Store, modality: Derived, codes: Codes) -> str:
    """Names one subject's work: the function, the sequences, and the shards that they come from."""
    subject, description = int(codes[0]) // CELLS, modality.description
    stored = [n if n in store.shards else COMPANIONS[n].describes for n in description.inputs]
    sources = sorted(store.shards[name][subject].sha256 for name in stored)
    about = repr((description.digest, modality.expected, sources)).encode()
    return hashlib.sha256(about + codes.tobytes()).hexdigest()
