"""The tree of any dataset other than CCGR. Each rank lists all of it, and reads its own shards."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ccgr_data.datasets import DatasetInfo
from ccgr_data.ingest.from_files import SequenceFiles
from ccgr_data.ingest.source import Survey, coded
from ccgr_data.ingest.write.update import Update
from ccgr_data.modalities import Modality
from ccgr_data.modalities.base import Array
from ccgr_data.sources.archives import Source
from ccgr_data.sources.convert import Video
from ccgr_data.sources.faults import BadFileError, LeftOut, gap
from ccgr_data.sources.reader import read_walk
from ccgr_data.sources.tree import list_tree
from ccgr_data.sources.walks import Walk


class TreeListing:
    """`files` has the user's patterns by modality, and `extra` the user's own modalities."""

    def __init__(
        self,
        sources: Sequence[Source],
        dataset: DatasetInfo,
        *,
        files: Mapping[str, str],
        extra: Sequence[str],
        align: bool | None,
    ) -> None:
        tree = list_tree(sources, dataset, files=files, modalities=extra)
        self._walks, self._dataset, self._align = tree.walks, dataset, align
        every = [(name, walk) for name, walks in tree.walks.items() for walk in walks.values()]
        keys, codes = coded(key for walks in tree.walks.values() for key in walks)
        self.survey = Survey(
            files=sum(walk.files for _, walk in every),
            size=sum(walk.size for _, walk in every),
            keys=keys,
            codes=codes,
            modalities=set(tree.walks),
            synthetic=tree.synthetic,
            stretched={name for name, walk in every if name == "rgb" and walk.stretched},
            faults=tree.faults,
            ignored=len(tree.ignored),
            ignored_files=tree.ignored,
        )

    def size(self, update: Update) -> int:
        if update.rank.world_size == 1:
            return self.survey.size
        return sum(one.size for *_, files in self.shards(update) for one in files.values())

    def shards(self, update: Update) -> Iterator[tuple[str, int, dict[int, SequenceFiles]]]:
        for name, walks in self._walks.items():
            codes = update.keys.parse_all(keys := list(walks))
            order = np.argsort(codes)
            for number, places in update.shares(codes[order]).items():
                rows = order[places].tolist()
                yield name, number, {int(codes[row]): self._files(name, keys[row]) for row in rows}

    def sequences(self, modality: str) -> Iterator[SequenceFiles]:
        return map(partial(self._files, modality), self._walks.get(modality, ()))

    def has(self, modality: str, key: str) -> bool:
        return key in self._walks.get(modality, ())

    def _files(self, modality: str, key: str) -> SequenceFiles:
        walk = self._walks[modality][key]
        read = partial(self._read, key, walk)
        stamp = walk.stamp, self._dataset.name, self._align
        return SequenceFiles(key, walk.name, walk.size, stamp, read)

    def _read(
        self, key: str, walk: Walk, modality: Modality, left: LeftOut
    ) -> Array | Video | None:
        try:
            return read_walk(walk, modality, self._dataset, self._align)
        except BadFileError as error:
            left.faults.append(gap(str(error.path), error.cause, modality.name, key))
            return None
