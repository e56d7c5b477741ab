"""The paper's experiments. Each trains what it needs in `out`, and ends in a table and a plot.

They take the keywords of `train`, resume as it does, and run under torchrun.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.figures import save_figure
from ccgr_data._runtime.files import AnyPath, user_path
from ccgr_data._runtime.tables import Table
from ccgr_data.catalog import PRESETS
from ccgr_data.datasets.ccgr import CCGR_MINI
from ccgr_data.errors import UsageError
from ccgr_data.evaluation.protocols import is_ccgr
from ccgr_data.evaluation.report.files import describe_stamp
from ccgr_data.evaluation.report.scores import Group
from ccgr_data.evaluation.report.tables import group_table
from ccgr_data.evaluation.report.views import CCGRReport
from ccgr_data.modalities import modalities_named
from ccgr_data.roots import Root, open_store
from ccgr_data.studies import plots
from ccgr_data.studies.comparison import Comparison, caveat_notes, compare
from ccgr_data.studies.duration import print_duration
from ccgr_data.training import Recipe, Settings, train
from ccgr_data.training.distributed import on_first_rank, print_on_rank0, working_on
from ccgr_data.training.models.declaration import declaration_of
from ccgr_data.training.models.registry import BASELINES, Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TABLE_4 = [preset for preset in PRESETS if not preset.startswith("covariates")]
_RANK_1 = ("rank1_easy", "rank1_hard", "rank1")


def table4(
    recipe: Recipe, out: AnyPath, root: Root = None, **options: Any
) -> dict[str, CCGRReport]:
    """One run on each of the presets A, B1, B2, B3 and C: Table 4 and Figure 8."""
    folder, settings = user_path(out), _checked(root, options)
    filters = options.pop("filters", None) or {}
    if "preset" in filters:
        raise UsageError("This study sets the preset of each run. Leave --preset out.")
    if open_store(root, **settings.access).dataset.name == CCGR_MINI.name:
        raise UsageError("Table 4's groups are parts of the full set, and this store is CCGR-Mini.")
    with working_on(settings.device):
        reports = {
            name: _scored(
                recipe, folder / name, root, options | {"filters": {**filters, "preset": name}}
            )
            for name in _TABLE_4
        }
        groups = {name: report.subset() for name, report in reports.items()}
        notes = [
            "The draws of B1 to B3 are this library's own, and so is their protocol: retrieval.",
            *_caveats(reports),
        ]
        table = _rank1_table(f"Table 4: {_title(recipe)}", "group", groups, notes)
        on_first_rank(lambda: _finish(folder / "table4", [table], plots.bars(table), reports))
    return reports


def figure9(recipe: Recipe, out: AnyPath, root: Root = None, **options: Any) -> dict[int, Group]:
    """One run, and its accuracy as the probes' covariates grow from 1 to 53: Figure 9."""
    folder, settings = user_path(out), _checked(root, options)
    with working_on(settings.device):
        report = _scored(recipe, folder / "run", root, options)
        curve = report.covariate_curve()
        notes = [
            "The gallery is whole throughout. The order of the covariates is this library's own.",
            *_caveats({"run": report}),
        ]
        groups = {str(count): group for count, group in curve.items()}
        table = _rank1_table(f"Figure 9: {_title(recipe)}", "covariates under test", groups, notes)
        on_first_rank(
            lambda: _finish(folder / "figure9", [table], plots.curves(table), {"run": report})
        )
    return curve


def baselines(
    recipes: Iterable[Recipe], out: AnyPath, root: Root = None, **options: Any
) -> dict[str, CCGRReport]:
    """One run of each recipe, side by side: Tables 2 and 3. It first estimates their time."""
    folder, settings = user_path(out), _checked(root, options)
    runs = _run_folders(folder, recipes)
    if not runs:
        raise UsageError("There is nothing to train: no model takes any of these modalities.")
    with working_on(settings.device) as device:
        print_duration(runs, root, options, settings, device)
        reports = {run.name: _scored(recipe, run, root, options) for run, recipe in runs.items()}
        groups = {name: report.subset() for name, report in reports.items()}
        notes = _caveats(reports)
        table = _rank1_table("Tables 2 and 3", "run", groups, notes)
        on_first_rank(
            lambda: _finish(folder / "baselines", _compared(runs), plots.bars(table), reports)
        )
    return reports


def baseline_recipes(
    root: Root = None,
    models: Iterable[Model] = (),
    *,
    modality: str | None = None,
    **changes: Any,
) -> list[Recipe]:
    """A recipe for each of `models` (default: the paper's) and each of its stored modalities."""
    wanted = modalities_named([modality]) if modality else list(open_store(root).shards)
    recipes = []
    for model in (named := list(models)) or BASELINES:
        usual = Recipe.paper(model)
        accepted = declaration_of(usual.network()).modalities or usual.modalities
        found = [
            Recipe.paper(model, modality=name, **changes) for name in accepted if name in wanted
        ]
        if named and not found:
            raise UsageError(
                f"{usual.model} takes {' or '.join(accepted)}; got {', '.join(wanted)}."
            )
        recipes += found
    return recipes


def _checked(root: Root, options: Mapping[str, Any]) -> Settings:
    """Check now what would otherwise fail after days of training."""
    require("matplotlib", "plot")
    settings = options.get("settings") or Settings()
    if not settings.score:
        raise UsageError("A study is made of scores. Leave --no-score out.")
    if not is_ccgr((dataset := open_store(root, **settings.access).dataset).name):
        raise UsageError(
            f"The studies are those of CCGR's paper, and this store is {dataset.title}. "
            "Train each model with ccgr train, and then run ccgr compare."
        )
    return settings


def _scored(recipe: Recipe, run: Path, root: Root, options: Mapping[str, Any]) -> CCGRReport:
    if (report := train(recipe, run, root, **options)) is None:
        raise UsageError(
            f"The study needs the scores of {run}. The reason why it has none is above."
        )
    return cast(CCGRReport, report)


def _compared(runs: Mapping[Path, Recipe]) -> list[Table]:
    try:
        return list(compare(runs).tables)
    except UsageError:  # the modalities do not have the same test sequences
        by_modality = {
            recipe.modality: [run for run in runs if runs[run].modality == recipe.modality]
            for recipe in runs.values()
        }
        return [table for some in by_modality.values() for table in compare(some).tables]


def _rank1_table(
    title: str, label: str, groups: Mapping[str, Group], notes: Sequence[str]
) -> Table:
    notes = [*notes, "Intervals are 95%, over subjects."]
    return group_table(label, groups, _RANK_1)._replace(title=title, notes=notes)


def _title(recipe: Recipe) -> str:
    return f"{recipe.model} on {recipe.modality}"


def _caveats(reports: Mapping[str, CCGRReport]) -> list[str]:
    return caveat_notes({name: report.caveats for name, report in reports.items()})


def _stamps(reports: Mapping[str, CCGRReport]) -> str:
    """The digest and step of each run."""
    origins = {name: report.provenance for name, report in reports.items()}
    return "; ".join(
        f"{name}: {describe_stamp(one.stamp())}" for name, one in origins.items() if one
    )


def _run_folders(folder: Path, recipes: Iterable[Recipe]) -> dict[Path, Recipe]:
    """Recipes whose models have one name, such as v1.py:Mine and v2.py:Mine, are numbered."""
    runs, seen = {}, Counter[str]()
    for recipe in recipes:
        name = f"{recipe.model}-{recipe.modality}"
        seen[name.lower()] += 1
        number = seen[name.lower()]
        runs[folder / (name if number == 1 else f"{name}-{number}")] = recipe
    return runs


def _finish(
    stem: Path, tables: Sequence[Table], figure: "Figure", reports: Mapping[str, CCGRReport]
) -> None:
    stamps = _stamps(reports)
    first, *others = tables
    shown = Comparison([], [first._replace(notes=[*first.notes, f"Made from {stamps}."]), *others])
    shown.show()
    paths = shown.save(stem.parent, stem.name)
    paths += [save_figure(figure, stem.with_suffix(end), stamps) for end in (".png", ".pdf")]
    print_on_rank0(f"Wrote {', '.join(path.name for path in paths)} to {stem.parent}.")
