"""Checks shared by the loaders' constructors."""

from numbers import Integral

from ccgr_data.errors import UsageError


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
