"""The options of the commands that train. Most come from fields of `Recipe` and `Settings`."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ccgr_data._runtime.user_imports import load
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
from ccgr_data.training.models.registry import BUILT_IN
from ccgr_data.training.recipe_values import ALIASES

_PANEL = "Recipe (the defaults are the model's, on the store's dataset)"
_FIELDS = {name: field for name, field in Recipe.model_fields.items() if field.description}
_SETTINGS = [field for field in dataclasses.fields(Settings) if "description" in field.metadata]


class TrainingOptions(NamedTuple):
    recipe: dict[str, Any]  #: for `Recipe.paper`
    run: dict[str, Any]  #: for `train`


def with_training_options(command: Command) -> Command:
    """Turn a command's `training` parameter into all of these options."""
    others = [p for p in inspect.signature(_read).parameters.values() if p.kind != p.VAR_KEYWORD]
    return with_options(
        command, "training", [*others, *_setting_options(), *_recipe_options()], _read
    )


def _in_recipe(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=_PANEL, show_default=False)


def _read(
    *,
    like: Annotated[
        str | None, _in_recipe(f"Borrow the recipe of one of: {', '.join(BUILT_IN)}.")
    ] = None,
    dataset: Annotated[
        str | None, _in_recipe("Take the recipe for this dataset. Default: the store's.")
    ] = None,
    mini: Annotated[
        bool | None, _in_recipe("Short for --dataset ccgr-mini, or ccgr.", "--mini/--full")
    ] = None,
    model_arg: Annotated[
        list[str] | None, _in_recipe("An argument for the model's constructor, as size=6.")
    ] = None,
    validate: Annotated[
        int,
        typer.Option(help="Hold out this many training subjects, and keep the best checkpoint."),
    ] = 0,
    test_on: Annotated[
        list[str] | None,
        typer.Option(metavar="ROOT", help="Also score the run on this store. Repeat it for more."),
    ] = None,
    init: Annotated[Path | None, typer.Option(help="Start from this run or checkpoint.")] = None,
    sampler: Annotated[
        str | None, typer.Option(help="Your own batch sampler, as mine.py:sampler.")
    ] = None,
    code_changed: Annotated[
        bool, typer.Option("--code-changed", help="Resume although your code has changed.")
    ] = False,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    **fields: Any,
) -> TrainingOptions:
    chosen = {setting.name: fields.pop(setting.name) for setting in _SETTINGS}
    settings = Settings(device=device, precision=precision, threads=threads, **chosen)
    changes = {name: recipe_value(name, given) for name, given in fields.items()}
    changes |= {"like": like, "dataset": dataset, "mini": mini}
    changes["model_args"] = model_arguments(model_arg) or None
    run = {
        "validate": validate,
        "test_on": test_on or (),
        "init": init,
        "sampler": sampler and load(sampler),
        "code_changed": code_changed,
        "settings": settings,
    }
    return TrainingOptions(changes, run)


def _setting_options() -> Iterator[inspect.Parameter]:
    for field in _SETTINGS:
        flags = [f"--{field.name}"] if field.default is False else []  # without a --no- form
        described = typer.Option(*flags, help=field.metadata["description"])
        yield option(field.name, field.type, described).replace(default=field.default)


def _typed(name: str) -> dict[str, str]:
    return _FIELDS[name].json_schema_extra  # type: ignore[return-value]


def _recipe_options() -> Iterator[inspect.Parameter]:
    for name, field in _FIELDS.items():
        typed, text = _typed(name), str(field.description)
        flags = [f"--{name}/--{typed['opposite']}"] if "opposite" in typed else []
        for alias in (alias for alias, field_name in ALIASES.items() if field_name == name):
            flags = [f"--{name}", f"--{alias.replace('_', '-')}"]
        text += f" Such as {typed['example']}." if "example" in typed else ""
        kind = str if isinstance(field.default, tuple) else type(field.default)
        yield option(name, kind | None, _in_recipe(text, *flags))


def recipe_value(name: str, given: object) -> Any:
    """A recipe's field, from an option's text such as 256x128."""
    if not isinstance(given, str):
        return given
    if (typed := _typed(name)).get("form") is None:
        return given.lower()
    if len(given) > 1000 or not re.fullmatch(typed["form"], given.lower().replace(" ", "")):
        flag = name.replace("_", "-")
        raise UsageError(f"--{flag} is written like {typed['example']}; got {given!r}.")
    return [int(number) for number in re.findall(r"\d+", given)]


def model_arguments(texts: list[str] | None) -> dict[str, object]:
    return dict(map(_argument, texts or ()))


def _argument(text: str) -> tuple[str, object]:
    """A Python literal, such as 6, True or (1, 2), is passed as one, and anything else as text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise UsageError(f"--model-arg is written like size=6; got {text!r}.")
    with suppress(ValueError, SyntaxError, TypeError):
        return name, ast.literal_eval(value.title() if value in ("true", "false") else value)
    return name, value
