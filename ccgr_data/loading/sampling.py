"""A dataset's settings, and how its work is shared among ranks, workers and threads."""

from dataclasses import dataclass
from functools import cached_property

from torch.utils.data import get_worker_info

from ccgr_data._runtime.cores import cores
from ccgr_data._runtime.ranks import Rank, current_rank
from ccgr_data.catalog.hashing import Hashes, mix
from ccgr_data.errors import UsageError
from ccgr_data.loading.arguments import whole_number
from ccgr_data.loading.callers import called_by_accelerate
from ccgr_data.loading.decoder import Decoder
from ccgr_data.loading.order import Numbers, Purpose, pass_length, pass_order
from ccgr_data.loading.rows import Subset

#: What decides the items of a stream, as plain values.
Settings = dict[str, str | int | None]

# About a seventh of the work on a batch of images holds the GIL, so more threads would only queue.
_MOST_THREADS = 8
_MOST_THREADS_WITHOUT_IMAGES = 4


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


def default_threads(subset: Subset) -> int:
    has_images = any(modality.is_image for modality in subset.source_modalities.values())
    most = _MOST_THREADS if has_images else _MOST_THREADS_WITHOUT_IMAGES
    return max(1, min(cores() // this_worker().world_size, most))


@dataclass(frozen=True)
class Sampling:
    """Which sequences and clips a dataset gives to this rank."""

    decoder: Decoder
    shuffle: bool
    seed: int
    given: Rank | None
    #: The rank of the process that pickled this. A spawned worker has no process group to ask.
    inherited: Rank | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"inherited": self.rank}

    @property
    def subset(self) -> Subset:
        return self.decoder.subset

    @cached_property
    def indexing_seed(self) -> Hashes:
        return mix(self.seed, Purpose.INDEXING)

    @property
    def rank(self) -> Rank:
        found = current_rank()
        if found.world_size == 1 and self.inherited and get_worker_info():
            found = self.inherited
        return self.given or found

    def refuse_second_sharing(self) -> None:
        """Accelerate would share out this rank's share again, and most sequences would be lost."""
        if self.rank.world_size > 1 and called_by_accelerate() and current_rank().world_size > 1:
            raise UsageError(
                "This stream gives each rank its own share, and Accelerate's prepare() would share "
                "that out again. Leave the stream out of prepare():\n"
                "    batches = ds.batches(16, device=accelerator.device)  # or identity_batches\n"
                "or let Accelerate do the sharing:\n"
                "    loader = accelerator.prepare(DataLoader(ds.indexed(), 16, collate_fn=collate))"
            )

    def order(self, epoch: int) -> Numbers:
        return pass_order(self.subset.codes, self.rank, self.shuffle, self.seed, epoch)

    def length(self) -> int:
        return pass_length(len(self.subset), self.rank, self.shuffle)

    def clip_seed(self, epoch: int) -> Hashes:
        return mix(self.seed, Purpose.CLIPS, epoch)

    def settings(self, stream: str) -> Settings:
        """What decides the items of any stream."""
        subset, frames = self.subset, self.decoder.frames
        clips = (
            f"{frames.count}, ordered={frames.ordered}, slack={frames.slack}" if frames else None
        )
        return {
            "stream": stream,
            "modality": ",".join(sorted(subset.rows)),
            **{
                name: f"{len(values):,} keys" if name == "keys" else ",".join(map(str, values))
                for name, values in subset.selection.values.items()
            },
            "data": subset.fingerprint,
            "frames": clips,
            "seed": self.seed,
        }

    def pass_settings(self, stream: str) -> Settings:
        return self.settings(stream) | {"shuffle": self.shuffle, "world_size": self.rank.world_size}
