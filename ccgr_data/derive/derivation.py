"""One run of a function over a store: which results it makes, which it keeps, and the checks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, cast

import numpy as np

from ccgr_data.derive.checks import fingerprint, same_results, sample_of
from ccgr_data.derive.function import Apply
from ccgr_data.derive.jobs import Results, build_shards
from ccgr_data.errors import DataError, LostError, UsageError
from ccgr_data.ingest import facts
from ccgr_data.ingest.report import DeriveReport
from ccgr_data.ingest.write.builder import Outcome
from ccgr_data.ingest.write.update import Update
from ccgr_data.keys import Codes
from ccgr_data.loading import GaitDataset
from ccgr_data.modalities.base import Array
from ccgr_data.modalities.derived import Derived, Description, describe_frames
from ccgr_data.store import Store
from ccgr_data.store.format.members import decode_array


class Derivation:
    """`dataset(**filters)` opens the function's inputs. Every rank must call `run`."""

    def __init__(
        self,
        update: Update,
        name: str,
        apply: Apply,
        dataset: Callable[..., GaitDataset],
        crop: bool,
    ) -> None:
        self._update, self._store, self._keys = update, cast(Store, update.store), update.keys
        self._name, self._dataset, self._all = name, dataset, dataset()
        _, size, fit, _ = self._all.preparation
        given = tuple(sorted(self._all.modalities))
        # Every fit but a stretch reads the stored ratios.
        reads_ratios = size and fit != "stretch" and "ratios" in self._store.shards
        self._inputs = tuple(sorted({*given, "ratios"})) if reads_ratios else given
        if name in self._store.upstream(self._inputs):
            raise UsageError(f"{name} cannot be derived from itself. Choose another name.")
        self._apply = partial(apply, inputs=given)
        self._options = f"crop={bool(crop)}, rgb_size={size}, rgb_fit={fit}"
        self._codec = facts.codec_for(update.location, self._store, None)
        stored = self._store.modalities.get(name)
        self._old = stored.description if isinstance(stored, Derived) else None

    def run(
        self,
        ds: GaitDataset,
        function: str,
        *,
        replace: bool,
        code_changed: bool,
        picture: bool | None,
    ) -> DeriveReport:
        selected, stored = self._codes(ds), self._stored_codes()
        wanted = selected if replace else selected[~np.isin(selected, stored)]
        kept = stored[~np.isin(stored, wanted)]
        first = self._first_result(int(selected[0]), function)
        old = self._old
        if (
            old
            and picture is None
            and (old.dtype, old.frame_shape) == (first.dtype.name, first.shape[1:])
        ):
            picture = old.picture
        is_same = bool(len(kept)) and self._check_kept(kept, first, function, code_changed)
        inputs = old.inputs if old and len(kept) else self._inputs  # in their recorded order
        made_by = {"inputs": inputs, "function": function, "options": self._options}
        description = describe_frames(self._name, first, picture).model_copy(update=made_by)
        modality, results = Derived(self._name, description), Results(self._result, self._results)
        command = repr((function, self._options, modality.expected, replace))
        outcomes = build_shards(self._update, modality, self._codec, results, wanted, command)
        if lost := [fault for outcome in outcomes for fault in outcome.left_out.faults]:
            raise DataError(
                f"The stored {self._name} of {lost[0].key} is lost. Make it again with --replace, "
                "and filters that select it."
            )
        identity = self._identity(int(selected[0]), outcomes, is_same, bool(len(kept)))
        modality = Derived(self._name, description.model_copy(update=identity))
        self._update.commit({self._name: modality}, self._codec, outcomes)
        return DeriveReport(
            root=str(self._store.location),
            modality=self._name,
            form=modality.expected,
            added=len(wanted),
            skipped=len(selected) - len(wanted),
            kept=int(np.count_nonzero(~np.isin(kept, selected))),
        )

    def _codes(self, ds: GaitDataset) -> Codes:
        return self._keys.parse_all(ds.table["key"])

    def _result(self, code: int) -> Array:
        return self._apply(self._all[self._keys.format(code)])

    def _stored_codes(self) -> Codes:
        """Without those whose shard has been deleted or cut short, so that they are made again."""
        store, name = self._store, self._name
        if not self._old:
            return np.zeros(0, self._keys.dtype)
        sizes, codes = store.location.sizes(name), store.rows(name)["code"]
        whole = [
            n for n, shard in store.shards[name].items() if sizes.get(shard.path) == shard.size
        ]
        return codes[np.isin(store.shard_of(codes), whole)]

    def _first_result(self, code: int, function: str) -> Array:
        """One result shows the type and shape, and whether the ranks have the same function."""
        first, *others = self._update.rank.gather(self._result(code))
        if not all(same_results(first, other) for other in others):
            raise UsageError(f"{function} differs between the ranks. Seed any random weights.")
        return first

    def _check_kept(self, kept: Codes, first: Array, function: str, code_changed: bool) -> bool:
        """Whether the function still gives the results that stay. If not, it may be refused."""
        old = cast(Description, self._old)
        fix = "To make all of it again, give --replace (replace=True) and no filters."
        if not old.function:
            problem = "was ingested from files"
        elif old.form != (first.dtype.name, first.shape[1:], self._inputs):
            was, now = " and ".join(old.inputs), " and ".join(self._inputs)
            problem = (
                f"is {self._store.modalities[self._name].expected} from {was}, but {function} "
                f"gives {first.dtype} {first.shape} from {now}"
            )
        else:
            differing = next(filter(None, self._update.rank.gather(self._differing(kept))), None)
            if not differing or code_changed:
                return not differing
            problem = f"was made by {old.function}, and {function} now gives another {differing}"
            fix += (
                " If the results may differ, as those of a random function do, add --code-changed "
                "(code_changed=True)."
            )
        raise UsageError(
            f"{self._name} in {self._store.location} {problem}. The results of two functions "
            f"cannot be mixed, and {len(kept):,} stored ones would stay. Choose another name. {fix}"
        )

    def _differing(self, kept: Codes) -> str | None:
        """In words, one of a few stored results that the function does not give."""
        store, name, rows = self._store, self._name, self._store.rows(self._name)
        checkable = kept[np.isin(kept, self._codes(self._all))]
        for code in sample_of(self._keys, checkable).tolist():
            try:
                [member] = store.read(name, rows[rows["code"] == code])
            except LostError:
                continue  # for `ccgr verify` to report
            stored = decode_array(store.modalities[name], member, self._codec)
            if not same_results(stored, self._result(code)):
                return f"result for {self._keys.format(code)}"
        return None if len(checkable) else "set of sequences, so the two cannot be compared"

    def _identity(
        self, code: int, outcomes: Sequence[Outcome], is_same: bool, keeps_some: bool
    ) -> dict[str, Any]:
        """The fields of the description that tell this function from others."""
        old = self._old if self._old and self._old.digest else None
        shards = sorted(outcome.shard.sha256 for outcome in outcomes if outcome.shard)
        digest = sha256(repr(shards).encode()).hexdigest()[:16]
        if old and keeps_some and (old.mixed or not is_same):
            is_changed = shards and not is_same
            return {"digest": digest, "mixed": True} if is_changed else old.identity
        if old and (is_same or not shards):
            digest = str(old.digest)
        sample, quietly = self._all[self._keys.format(code)], partial(self._apply, quiet=True)
        return {"digest": digest, "fingerprint": fingerprint(quietly, sample, self._all.modalities)}

    def _results(self, codes: Codes) -> Iterator[Array]:
        """A dataset gives its samples in code order, so `codes` are taken in rising runs."""
        for run in np.split(codes, np.flatnonzero(np.diff(codes) < 0) + 1) if len(codes) else ():
            yield from map(self._apply, self._dataset(keys=self._keys.format_all(run)))
