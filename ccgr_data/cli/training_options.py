"""The options of the commands that train. Those of the recipe come from its fields."""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ccgr_data.cli.options import (
    Command,
    DeviceOption,
    PrecisionOption,
    ThreadsOption,
    option,
    with_options,
)
from ccgr_data.errors import UsageError
from ccgr_data.training import Recipe, Settings
from ccgr_data.training.models import MODELS

_PANEL = "Recipe (the defaults are the paper's)"
_FIELDS = {name: field for name, field in Recipe.model_fields.items() if field.description}


class TrainingOptions(NamedTuple):
    recipe: dict[str, Any]  #: for `Recipe.paper`
    run: dict[str, Any]  #: for `train`


def with_training_options(command: Command) -> Command:
    """Turn a command's `training` parameter into all of these options."""
    others = [p for p in inspect.signature(_read).parameters.values() if p.kind != p.VAR_KEYWORD]
    return with_options(command, "training", [*others, *_recipe_options()], _read)


def _in_recipe(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=_PANEL, show_default=False)


def _read(
    *,
    like: Annotated[str | None, _in_recipe(f"Follow that of: {', '.join(MODELS)}.")] = None,
    mini: Annotated[bool | None, _in_recipe("Default: as the store is.", "--mini/--full")] = None,
    model_arg: Annotated[list[str] | None, _in_recipe("For the model's class, as size=6.")] = None,
    validate: Annotated[
        int,
        typer.Option(help="Hold out this many training subjects, and keep the best checkpoint."),
    ] = 0,
    init: Annotated[Path | None, typer.Option(help="Start from this run or checkpoint.")] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Use torch.compile, where it works.")
    ] = False,
    threads: ThreadsOption = None,
    log_every: Annotated[int, typer.Option(help="Steps between log lines.")] = Settings.log_every,
    save_every: Annotated[int, typer.Option(help="Steps between saves.")] = Settings.save_every,
    keep_every: Annotated[int | None, typer.Option(help="Steps between kept checkpoints.")] = None,
    validate_every: Annotated[
        int | None, typer.Option(help="Default: as often as 2% of the time allows.")
    ] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log for it too.")] = False,
    score: Annotated[bool, typer.Option(help="End by embedding and scoring the test set.")] = True,
    **fields: object,
) -> TrainingOptions:
    changes = {name: _value(name, given) for name, given in fields.items()}
    changes |= {"like": like, "mini": mini, "model_args": dict(map(_argument, model_arg or ()))}
    settings = Settings(
        device=device,
        precision=precision,
        compile=compiled,
        threads=threads,
        log_every=log_every,
        save_every=save_every,
        keep_every=keep_every,
        validate_every=validate_every,
        tensorboard=tensorboard,
        score=score,
    )
    return TrainingOptions(changes, {"validate": validate, "init": init, "settings": settings})


def _typed(name: str) -> dict[str, str]:
    return _FIELDS[name].json_schema_extra  # type: ignore[return-value]


def _recipe_options() -> Iterator[inspect.Parameter]:
    for name, field in _FIELDS.items():
        typed, text = _typed(name), str(field.description)
        flags = [f"--{name}/--{typed['opposite']}"] if "opposite" in typed else []
        text += f" Such as {typed['example']}." if "example" in typed else ""
        kind = str if isinstance(field.default, tuple) else type(field.default)
        yield option(name, kind | None, _in_recipe(text, *flags))


def _value(name: str, given: object) -> object:
    if not isinstance(given, str):
        return given
    if (typed := _typed(name)).get("form") is None:
        return given.lower()
    if len(given) > 1000 or not re.fullmatch(typed["form"], given.lower().replace(" ", "")):
        flag = name.replace("_", "-")
        raise UsageError(f"--{flag} is written like {typed['example']}; got {given!r}.")
    return [int(number) for number in re.findall(r"\d+", given)]


def _argument(text: str) -> tuple[str, object]:
    """A Python literal, such as 6, True or (1, 2), is passed as one, and anything else as text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise UsageError(f"--model-arg is written like size=6; got {text!r}.")
    with suppress(ValueError, SyntaxError, TypeError):
        return name, ast.literal_eval(value.title() if value in ("true", "false") else value)
    return name, value
