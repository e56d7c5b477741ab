"""Looking things up by the names that people type."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import BaseModel, ConfigDict

from ccgr_data.errors import UsageError


class Record(BaseModel):
    """A frozen record with no fields but its own."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def unknown(kind: str, given: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    names = {name.upper(): name for name in valid}
    if len(names) <= 8:
        return UsageError(f"Unknown {kind} {given!r}. Choose from: {', '.join(names.values())}.")
    nearest = get_close_matches(str(given).upper()[:64], names, n=4, cutoff=0)
    return UsageError(f"Unknown {kind} {given!r}. Nearest: {', '.join(names[n] for n in nearest)}.")


def choose(kind: str, given: object, valid: Iterable[str]) -> str:
    """The valid name that `given` spells, in any letter case."""
    names = {name.upper(): name for name in valid}
    if (name := names.get(str(given).strip().upper())) is None:
        raise unknown(kind, given, names.values())
    return name
