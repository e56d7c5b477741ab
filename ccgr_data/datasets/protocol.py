"""How a dataset is scored, as data."""

import json
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.names import Record
from ccgr_data.errors import UsageError

CCGR_PROTOCOLS = ("easy", "hard", "retrieval")

#: Names of conditions, in which `*`, `?` and `[...]` work as in a shell. One may stand alone.
Patterns = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
#: A lone probe set needs no name.
ProbeSets = Annotated[
    dict[str, Patterns],
    BeforeValidator(lambda given: given if isinstance(given, Mapping) else {"": given}),
]


class Protocol(Record):
    """How to score a dataset whose keys are `subject/condition/view`.

    Protocol(name="lab", gallery="nm-01", probes={"NM": "nm-02", "BG": ["bg-*"]})
    """

    name: str = Field(description="Also names the report's folder.")
    gallery: Patterns | dict[str, Patterns] = Field(
        default="*", validate_default=True, description="One for all probe sets, or one for each."
    )
    probes: ProbeSets = Field(
        default={}, description="Each probe set by name. By default, the partition's lists."
    )
    ignore: Patterns = Field(default=(), description="Conditions that are not scored.")
    scoring: Literal["cross-view", "retrieval"] = "cross-view"
    reid: bool = Field(
        default=False, description="Add retrieval without the true matches in the probe's own view."
    )
    view_separator: str | None = Field(
        default=None, min_length=1, description="The view is the part of its name before this."
    )
    subjects: int | tuple[str, ...] | None = Field(
        default=None, repr=False, description="The whole test set: a count, or the names."
    )
    views: int | None = Field(default=None, description="How many the whole test set has.")
    sequences: int | None = Field(default=None, description="How many the whole test set has.")
    unmatched: Literal["refuse", "leave out"] = Field(
        default="refuse", description="What becomes of a condition that fits no pattern."
    )
    caveat: str | None = Field(
        default=None, description="Why its scores cannot be compared with published ones."
    )

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"The protocol's `{first['loc'][0]}`: {first['msg']}.") from None
        if not re.fullmatch(r"\w[\w.+-]{0,99}", self.name):
            raise UsageError(
                "A protocol's `name` also names a folder, so it has up to 100 letters, digits and "
                f"_ . + -, and starts with a letter or a digit; got {self.name!r}. In a JSON file, "
                'add a line such as "name": "my-lab", or else the name is that of the file.'
            )
        if self.name.lower() in CCGR_PROTOCOLS and type(self) is Protocol:
            raise UsageError(f"{self.name} is one of CCGR's protocols. Choose another name.")
        if isinstance(self.gallery, dict) and self.gallery.keys() != (self.probes.keys() or {""}):
            raise UsageError(
                f"A protocol has one gallery, or one for each probe set; got galleries for "
                f"{list(self.gallery)} and the probe sets {list(self.probes)}."
            )
        if self.reid and self.scoring == "retrieval":
            raise UsageError("`reid` adds to cross-view scoring. Leave it out for retrieval.")
        if [*self.probes] != [""] and not all(
            name and name == name.strip() for name in self.probes
        ):
            raise UsageError(f"Probe sets need names, with no outer spaces; got {[*self.probes]}.")

    def gallery_of(self, probe_set: str) -> tuple[str, ...]:
        return self.gallery[probe_set] if isinstance(self.gallery, dict) else self.gallery

    def patterns(self) -> list[str]:
        """Those of every gallery and probe set."""
        groups = [*map(self.gallery_of, self.probes or [""]), *self.probes.values()]
        return list(dict.fromkeys(pattern for group in groups for pattern in group))


def matching(conditions: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The conditions that fit any of the patterns."""
    patterns = list(patterns)
    return [name for name in conditions if any(fnmatchcase(name, one) for one in patterns)]


def read_protocol(given: AnyPath) -> Protocol:
    path = user_path(given)
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the protocol {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The protocol {path} is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"The protocol {path} must hold an object, with `gallery` and `probes`.")
    return Protocol(**{"name": path.stem, **fields})
