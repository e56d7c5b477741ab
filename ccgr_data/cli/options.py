"""Arguments and options that several commands share."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, get_args, get_origin

import typer

from ccgr_data._runtime.filters import FILTERS

RootArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[ROOT]",
        help="The store: a folder, a URL such as s3://lab/ccgr, or demo://. "
        "Default: $CCGR_ROOT, then your data folder.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Write the result to stdout as JSON.")]
DeviceOption = Annotated[
    str | None,
    typer.Option(help="The device: cpu, cuda or cuda:N. Default: a GPU if there is one."),
]
PrecisionOption = Annotated[
    str | None,
    typer.Option(
        help="The precision to compute in: float16, bfloat16 or float32. "
        "Default: float16 on a GPU and float32 on the CPU, but your own model embeds as it trained."
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(min=1, help="Decoding threads on each rank. Default: one for each core, up to 8."),
]
RunArgument = Annotated[
    Path, typer.Argument(help="A run's folder, a checkpoint in it, or an OpenGait checkpoint.")
]
OwnModelOption = Annotated[
    str | None,
    typer.Option(help="The model's class, as mine.py:Mine, if the run trained your own model."),
]

Command = Callable[..., None]


def option(name: str, kind: object, described: object) -> inspect.Parameter:
    """A command's parameter that is None unless it is given. `described` is a `typer.Option`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind, described])


def with_options(
    command: Command, name: str, options: Sequence[inspect.Parameter], read: Callable[..., object]
) -> Command:
    """The command with `options` in place of its parameter `name`, which gets `read(**options)`."""

    @functools.wraps(command)
    def wrapper(**arguments: object) -> None:
        given = {one.name: arguments.pop(one.name, one.default) for one in options}
        command(**arguments, **{name: read(**given)})

    signature = inspect.signature(command)
    parameters = [*(p for p in signature.parameters.values() if p.name != name), *options]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def with_keywords_of(function: Callable[..., object], command: Command, name: str) -> Command:
    """Turn a command's parameter `name` into an option for each annotated keyword of `function`.

    The annotation has the help, and then any flags. The default gives the kind of option.
    """
    options = []
    for keyword in inspect.signature(function).parameters.values():
        if get_origin(keyword.annotation) is not Annotated:
            continue
        kind, text, *flags = get_args(keyword.annotation)
        if keyword.default is False:
            flags = [f"--{keyword.name.replace('_', '-')}"]  # without a --no- form
        elif keyword.default == ():
            kind = list[str]
        elif kind != bool | None:
            kind = str | None
        described = typer.Option(*flags, help=text, show_default=False)
        options.append(option(keyword.name, kind, described).replace(default=keyword.default))
    return with_options(command, name, options, dict)


def with_filters(command: Command) -> Command:
    """Turn a command's `filters` parameter into one option for each filter of a dataset.

    The command receives those that were given, as lists of strings, ready for `**filters`.
    """

    def read(**given: list[str]) -> dict[str, list[str]]:
        return {name: _values(name, texts) for name, texts in given.items() if any(texts or ())}

    described = functools.partial(typer.Option, rich_help_panel="Filters", show_default=False)
    options = [
        option(name, list[str] | None, described(help=text)) for name, text in FILTERS.items()
    ]
    return with_options(command, "filters", options, read)


def _values(name: str, texts: list[str]) -> list[str]:
    """Commas part the values. So do spaces, except in the filters whose names may hold them."""
    between = "," if name in ("subjects", "conditions", "views", "keys") else r"[,\s]"
    return [value.strip() for value in re.split(between, ",".join(texts)) if value.strip()]


def print_json(result: object) -> None:
    typer.echo(json.dumps(result, indent=2))
