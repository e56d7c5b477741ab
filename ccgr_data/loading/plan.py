"""A dataset's settings, and how its work is shared among ranks, workers and threads."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.ranks import Rank, current_rank
from ccgr_data.catalog.hashing import Hashes, mix
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import whole_number
from ccgr_data.loading.decoder import Decoder
from ccgr_data.loading.order import Numbers, Purpose, pass_length, pass_order

# More would only queue for the interpreter's lock.
_MOST_THREADS = 4


def given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise UsageError(f"Give rank and world_size together; got {rank} and {world_size}.")
    world_size = whole_number("world_size", world_size, 1)
    return Rank(whole_number("rank", rank or 0, 0, world_size - 1), world_size)


def this_worker() -> Rank:
    """This process's place among a DataLoader's workers."""
    worker = get_worker_info()
    return Rank(worker.id, worker.num_workers) if worker else Rank(0, 1)


def default_threads() -> int:
    return max(1, min(cores() // this_worker().world_size, _MOST_THREADS))


@dataclass(frozen=True)
class Plan:
    decoder: Decoder
    shuffle: bool
    seed: int
    given: Rank | None
    #: The rank of the process that pickled this. A spawned worker has no process group to ask.
    inherited: Rank | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"inherited": self.rank}

    @property
    def rank(self) -> Rank:
        found = current_rank()
        if found.world_size == 1 and self.inherited and get_worker_info():
            found = self.inherited
        return self.given or found

    def order(self, epoch: int) -> Numbers:
        return pass_order(self.decoder.subset.codes, self.rank, self.shuffle, self.seed, epoch)

    def length(self) -> int:
        return pass_length(len(self.decoder.subset), self.rank, self.shuffle)

    def clip_seed(self, epoch: int) -> Hashes:
        return mix(self.seed, Purpose.CLIPS, epoch)

    def settings(self, stream: str) -> dict[str, Any]:
        """What decides the items of any stream."""
        subset, frames = self.decoder.subset, self.decoder.frames
        return {
            "stream": stream,
            "modality": ",".join(sorted(subset.rows)),
            **{
                name: ",".join(map(str, values))
                for name, values in subset.selection.filters.items()
            },
            "data": subset.fingerprint,
            "frames": frames and f"{frames.count}, ordered={frames.ordered}, slack={frames.slack}",
            "seed": self.seed,
        }

    def pass_settings(self, stream: str) -> dict[str, Any]:
        return self.settings(stream) | {"shuffle": self.shuffle, "world_size": self.rank.world_size}
