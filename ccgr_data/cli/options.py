"""Arguments and options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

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

_FILTERS = {
    "split": "train, test or all.",
    "preset": "A, B1, B2, B3, C or covariates-N.",
    "covariates": "Exactly these, such as BG,CL.",
    "containing": "Covariates that have all of these factors.",
    "excluding": "Covariates that have none of these factors.",
    "subjects": "IDs and ranges, such as 1-100,134.",
    "views": "Such as L1-090,overhead.",
    "layers": "From 1 to 5.",
    "angles": "Such as 0,22.5,90.",
    "age": "A range such as 20-40, or a group such as '>60'.",
    "gender": "male or female.",
}


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `filters` parameter into one option for each filter of `CCGR`.

    The command receives those that were given, as lists of strings, ready for `CCGR(**filters)`.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: ",".join(arguments.pop(name, None) or ()) for name in _FILTERS}
        filters = {name: text.replace(",", " ").split() for name, text in given.items() if text}
        command(filters=filters, **arguments)

    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.name != "filters"]
    for name, text in _FILTERS.items():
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
