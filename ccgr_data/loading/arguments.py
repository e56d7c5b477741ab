"""Checks shared by the loaders' constructors."""

from numbers import Integral

from ccgr_data._runtime.ranks import Rank
from ccgr_data.errors import UsageError
from ccgr_data.selection import as_list


def whole_number(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        bounds = f"at least {least}" if most == 2**63 - 1 else f"from {least} to {most:,}"
        raise UsageError(f"{name} must be a whole number, {bounds}; got {value!r}.")
    return int(value)


def thread_count(threads: int | None) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, 256)


def height_and_width(name: str, given: int | tuple[int, int] | None) -> tuple[int, int] | None:
    """One number stands for a square."""
    if given is None:
        return None
    sides = as_list(given)
    height, width = (
        whole_number(name, side, 1, 4096) for side in (sides if len(sides) == 2 else [given] * 2)
    )
    return height, width


def given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise UsageError(f"Give rank and world_size together; got {rank} and {world_size}.")
    world_size = whole_number("world_size", world_size, 1)
    return Rank(whole_number("rank", rank or 0, 0, world_size - 1), world_size)
