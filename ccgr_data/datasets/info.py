"""What a dataset adds to its sequences: its partition, files, protocol, recipes and scores."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ccgr_data.datasets.partition import Partition
from ccgr_data.datasets.protocol import Protocol
from ccgr_data.datasets.published import Published

#: Fields of a `Recipe`.
RecipeValues = Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """A dataset, as data. A user's own has only a name, a partition and perhaps a protocol."""

    name: str  #: as `--dataset` takes it
    title: str  #: as papers print it
    #: The dataset whose people these are, if it is another: CCGR-Mini has CCGR's.
    same_people_as: str | None = None
    #: For a joint training set, the datasets that it was made from.
    joins: tuple[str, ...] = ()
    #: Empty if only the authors' file gives it. `partition_file` is that file's name.
    partition: Partition = field(default_factory=Partition, repr=False)
    partition_file: str | None = None
    #: For each modality, shell patterns for the names of its files. The first that matches wins.
    files: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    #: Patterns for the files whose frames are crops that were stretched to a square.
    stretched: tuple[str, ...] = field(default=(), repr=False)
    #: False if models train on its masks as they are published. None: raw masks are aligned.
    align: bool | None = None
    protocol: Protocol | None = field(default=None, repr=False)
    #: What tables add to the title, if that protocol is not the official one.
    protocol_label: str = field(default="", repr=False)
    published: tuple[Published, ...] = field(default=(), repr=False)
    #: The batch and the schedule for any model, and the further values for particular ones.
    schedule: RecipeValues = field(default_factory=dict, repr=False)
    recipes: Mapping[str, RecipeValues] = field(default_factory=dict, repr=False)

    def qualified(self, subject: str) -> str:
        """A subject's name among the people of all datasets, such as `casia-b:001`."""
        return subject if self.joins else f"{self.same_people_as or self.name}:{subject}"

    @property
    def folder_name(self) -> str:
        """The name, escaped so that it can name a folder."""
        return re.sub(r"[^\w+-]", lambda found: f"%{ord(found[0]):02X}", self.name)
