"""Arguments and options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ccgr_data._runtime.filters import FILTERS

RootArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[ROOT]",
        help="A folder, a URL such as s3://lab/ccgr, or demo://. "
        "Default: $CCGR_ROOT, then your data folder.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Write the result to stdout as JSON.")]


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `filters` parameter into one option for each filter of `CCGR`.

    The command receives those that were given, as lists of strings, ready for `CCGR(**filters)`.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: ",".join(arguments.pop(name, None) or ()) for name in FILTERS}
        filters = {name: text.replace(",", " ").split() for name, text in given.items() if text}
        command(filters=filters, **arguments)

    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.name != "filters"]
    for name, text in FILTERS.items():
        option = typer.Option(help=text, rich_help_panel="Filters", show_default=False)
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[list[str] | None, option],
            )
        )
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def print_json(result: object) -> None:
    typer.echo(json.dumps(result, indent=2))
