"""The protocols of other datasets, as data."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data.catalog.names import Record, choose
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.test_set import CCGR_PROTOCOLS

#: Names of conditions, in which `*`, `?` and `[...]` work as in a shell. One may stand alone.
Patterns = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


class Protocol(Record):
    """How to score a dataset whose keys are `subject/condition/view`.

    Protocol(name="lab", gallery="nm-01", probes={"NM": "nm-02", "BG": ["bg-*"]})
    """

    name: str = Field(pattern=r"^\w[\w.+-]*$", description="Also names the report's folder.")
    gallery: Patterns | dict[str, Patterns] = Field(
        default="*", validate_default=True, description="One for all probe sets, or one for each."
    )
    probes: dict[str, Patterns] = Field(
        default={}, description="Each probe set by name. By default, the partition's PROBE_SET."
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

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"The protocol's `{first['loc'][0]}`: {first['msg']}.") from None
        if self.name.lower() in CCGR_PROTOCOLS:
            raise UsageError(f"{self.name} is one of CCGR's protocols. Choose another name.")
        if isinstance(self.gallery, dict) and self.gallery.keys() != (self.probes.keys() or {""}):
            raise UsageError(
                f"A protocol has one gallery, or one for each probe set; got galleries for "
                f"{list(self.gallery)} and the probe sets {list(self.probes)}."
            )
        if self.reid and self.scoring == "retrieval":
            raise UsageError("`reid` adds to cross-view scoring. Leave it out for retrieval.")
        if not all(name and name == name.strip() for name in self.probes):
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


_KNOWN = (
    Protocol(
        name="casia-b",
        gallery=("nm-01", "nm-02", "nm-03", "nm-04"),
        probes={"NM": ("nm-05", "nm-06"), "BG": ("bg-01", "bg-02"), "CL": ("cl-01", "cl-02")},
        subjects=[f"{number:03d}" for number in range(75, 125)],
        views=11,
    ),
    Protocol(
        name="sustech1k",
        gallery="*00-nm*",
        probes={
            "Normal": "*01-nm*",
            "Bag": "*bg*",
            "Clothing": "*cl*",
            "Carrying": "*cr*",
            "Umbrella": "*ub*",
            "Uniform": "*uf*",
            "Occlusion": "*oc*",
            "Night": "*nt*",
            "Overall": "*0[1234]*",
        },
        subjects=800,
        views=12,
    ),
    Protocol(
        name="ccpg",
        gallery={"CL": ("U1_D1", "U2_D2", "U3_D3"), "UP": "U0_D3", "DN": "U1_D1", "BG": "U0_D0"},
        probes={"CL": ("U0_D0", "U0_D0_BG"), "UP": "U3_D3", "DN": "U1_D0", "BG": "U0_D0_BG"},
        reid=True,
        view_separator="_",
        subjects=[str(number) for number in range(100, 200)],
        views=10,
    ),
    Protocol(name="gait3d", scoring="retrieval", subjects=1000),
)
PROTOCOLS = {protocol.name: protocol for protocol in _KNOWN}


def find_protocol(given: str | Protocol | AnyPath) -> str | Protocol:
    """From a name or a JSON file to the name of one of CCGR's protocols, or another's data."""
    if isinstance(given, Protocol):
        return given
    if str(given).lower().endswith(".json"):
        return _read_protocol(given)
    name = choose("protocol", given, [*CCGR_PROTOCOLS, *PROTOCOLS])
    return PROTOCOLS.get(name, name)


def _read_protocol(given: AnyPath) -> Protocol:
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
