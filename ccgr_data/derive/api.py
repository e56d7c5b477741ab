"""Running a user's function over a store, and storing its results as a new modality."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ccgr_data._runtime.devices import Device
from ccgr_data._runtime.filters import FILTERS, Filters, Names
from ccgr_data._runtime.names import unknown
from ccgr_data._runtime.ranks import ALONE
from ccgr_data.derive.derivation import Derivation
from ccgr_data.derive.function import applied, sharing_ranks
from ccgr_data.errors import UsageError
from ccgr_data.ingest import facts
from ccgr_data.ingest.api import writable
from ccgr_data.ingest.report import DeriveReport
from ccgr_data.ingest.write import names
from ccgr_data.ingest.write.builder import Outcome
from ccgr_data.ingest.write.commit import remove_all
from ccgr_data.ingest.write.update import updating
from ccgr_data.loading import open_dataset
from ccgr_data.modalities import check_derived_name
from ccgr_data.sources.faults import LeftOut
from ccgr_data.store import Store
from ccgr_data.store.urls import Root, root_url

if TYPE_CHECKING:
    from typing_extensions import Unpack


def derive(
    root: Root,
    name: str,
    function: Callable[[dict[str, Any]], Any],
    *,
    inputs: Names,
    replace: bool = False,
    code_changed: bool = False,
    picture: bool | None = None,
    device: Device = None,
    crop: bool = False,
    rgb_size: int | tuple[int, int] | None = None,
    rgb_fit: str = "stretch",
    distributed: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **filters: "Unpack[Filters]",
) -> DeriveReport:
    """Store `function(sample)` for each selected sequence, as the modality `name`.

        derive("store", "joints", lambda sample: sample["pose"][..., :2].half(), inputs="pose")

    A sample has whole sequences. The result is an array or tensor (T, ...) with one entry for each
    frame. `split` is "all" by default, and sequences that already have the modality are skipped,
    unless `replace` is true. The function must still give the results that are kept, unless
    `code_changed` is true. Under torchrun the ranks share the work, unless `distributed` is False.
    """
    check_derived_name(name)
    for given in filters.keys() - FILTERS.keys():
        raise unknown("argument", given, [*FILTERS, *signature(derive).parameters])
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"derive needs a function, or an instance of a module; got {function!r}.")
    location = writable(root, storage_options)
    Store(location)  # raises before anything is written to a root that has no store
    dataset = partial(
        open_dataset,
        root_url(root),
        modality=inputs if isinstance(inputs, str) else list(inputs),
        crop=crop,
        rgb_size=rgb_size,
        rgb_fit=rgb_fit,
        split="all",
        rank=0,
        world_size=1,
        cache=False,  # each sequence is read once
        storage_options=storage_options,
    )
    with (
        sharing_ranks(distributed) as rank,
        applied(function, device) as apply,
        updating(location, rank) as update,
    ):
        facts.check_modalities(update.store, {name})
        derivation = Derivation(update, name, apply, dataset, crop)
        selected = dataset(**{key: value for key, value in filters.items() if value is not None})
        function_name = getattr(function, "__name__", None) or type(function).__name__
        return derivation.run(
            selected, function_name, replace=replace, code_changed=code_changed, picture=picture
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
        facts.check_modalities(store, {name})
        files = [path for path in location.sizes(name) if names.DATA_FILE.fullmatch(path)]
        if not files and name not in store.shards:
            raise UsageError(f"{location} has no {name}. It has: {', '.join(store.shards)}.")
        if store.shards.keys() == {name}:
            raise UsageError(f"{name} is all that {location} holds. Delete the store itself.")
        for other in store.shards.keys() - {name}:
            is_dependent = name in store.upstream([other])
            if is_dependent and len(store.rows(other)) < store.contents(other).sequences:
                raise UsageError(
                    f"{other} has outdated results, which would pass for current without {name}. "
                    f"First derive {other} again, or remove it."
                )
        remove_all(location, location.sizes(f"{names.JOURNAL}/{name}"))
        if name in store.shards:
            emptied = [Outcome(name, n, None, LeftOut([], []), True) for n in store.shards[name]]
            update.commit({}, store.codec(name), emptied)
        remove_all(location, location.sizes(name).keys() & files)
        for folder in (name, f"{names.JOURNAL}/{name}") if location.folder else ():
            with suppress(OSError):  # the user has other files there
                (cast(Path, location.folder) / folder).rmdir()
