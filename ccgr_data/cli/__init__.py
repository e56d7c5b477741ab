"""The `ccgr` command.

Each command's file imports what it needs inside its function, so that `ccgr --help` is instant.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from inspect import signature

import typer

from ccgr_data.cli.options import with_keywords_of
from ccgr_data.errors import CCGRError, UsageError, is_in_user_code

_COMMANDS = (
    "demo", "ingest", "derive", "verify", "info", "show", "catalog", "cache", "train", "embed",
    "evaluate", "compare", "study", "export",
)  # fmt: skip


def _app(wanted: Sequence[str]) -> typer.Typer:
    """Only the wanted command gets its options, because building the training ones needs torch."""
    app = typer.Typer(
        help="Convert, check, look at, train on and score CCGR and other gait datasets.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they can show local variables, which may be credentials
    )
    for name in _COMMANDS:
        command = import_module(f"{__name__}.{name}").command
        if name not in wanted:
            app.command(name, help=command.__doc__)(lambda: None)
        elif "training" in signature(command).parameters:
            from ccgr_data.cli.training_options import with_training_options

            app.command(name)(with_training_options(command))
        elif "ingesting" in signature(command).parameters:
            from ccgr_data.ingest import ingest

            app.command(name)(with_keywords_of(ingest, command, "ingesting"))
        else:
            app.command(name)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Exit with 0 when all is well, 1 on faulty data and 2 on wrong use."""
    words = sys.argv[1:] if arguments is None else arguments
    try:
        _app([word for word in words if word in _COMMANDS][:1])(arguments, prog_name="ccgr")
    except (CCGRError, OSError) as error:
        if is_in_user_code(error):
            raise
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
