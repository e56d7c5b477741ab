"""The `ccgr` command.

Each command's file imports what it needs inside its function, so that `ccgr --help` is instant.
"""

import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from ccgr_data.errors import CCGRError, UsageError

_COMMANDS = (
    "demo", "ingest", "verify", "info", "show", "catalog", "cache", "train", "embed", "evaluate",
)  # fmt: skip

# Typer's own tracebacks can show local variables, and those may hold credentials.
app = typer.Typer(
    help="Convert, check, look at, train on and score the CCGR gait dataset.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name in _COMMANDS:
    app.command(_name)(import_module(f"{__name__}.{_name}").command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Exit with 0 when all is well, 1 on faulty data and 2 on wrong use."""
    try:
        app(arguments, prog_name="ccgr")
    except (CCGRError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
