"""The sequences that a run is scored on, and what their embeddings say about the run."""

from collections.abc import Mapping
from typing import Any

from ccgr_data import CCGR
from ccgr_data.errors import UsageError
from ccgr_data.evaluation import Provenance
from ccgr_data.roots import Root
from ccgr_data.training.data import check_shapes, frame_shapes
from ccgr_data.training.recipe import Recipe
from ccgr_data.training.run.record import Run
from ccgr_data.training.settings import Settings
from ccgr_data.training.trained import Trained


def whole_sequences(recipe: Recipe, root: Root, settings: Settings, **filters: Any) -> CCGR:
    """A selection as it is tested. Nothing that is meant for training applies to it."""
    return CCGR(
        root,
        modality=recipe.modalities,
        rgb_size=recipe.rgb_size,
        transform=settings.test_transform,
        **settings.access,
        **filters,
    )


def held_out_data(
    recipe: Recipe, run: Run | None, root: Root, filters: Mapping[str, Any], settings: Settings
) -> CCGR:
    """By default, the whole test split.

    The filters of training do not apply, so runs on different data are scored alike. The
    exception is a preset of Table 4, which stands for a whole dataset with its own test split.
    """
    preset = run.filters.get("preset", [None])[0] if run else None
    kept = {} if str(preset).startswith("covariates") else {"preset": preset}
    ds = whole_sequences(recipe, root, settings, **{"split": "test", **kept, **filters})
    seen = set(run.seen.among(synthetic=ds.synthetic) if run else ()) & set(ds.subjects)
    if seen and "split" not in filters:
        raise UsageError(
            f"The run trains on {len(seen)} of the test subjects, such as {min(seen)}, so a "
            "score on them would mislead. To embed them anyway: ccgr embed RUN --split test"
        )
    shapes = frame_shapes(ds, transformed=settings.test_transform is not None, what="test set")
    check_shapes(run.frame_shapes if run else {}, shapes)
    return ds


def provenance_of(trained: Trained, ds: CCGR) -> Provenance:
    run, seen = trained.run, trained.seen.among(synthetic=ds.synthetic)
    known = trained.seen.complete or not set(seen).isdisjoint(ds.subjects)
    return Provenance(
        model=trained.recipe.model,
        modality=",".join(ds._subset.rows),
        step=trained.step,
        trained_on=seen if known else None,
        training_data=run.describe_data() if run else "",
        recipe=_all_that_decided(run) if run else {},
        root=ds.root,
    )


def _all_that_decided(run: Run) -> dict[str, Any]:
    """The recipe, and whatever else made this run differ from another of the same recipe."""
    others = {
        "synthetic": run.synthetic,
        "validate": len(run.validation),
        "init": run.start and run.start.path,
        "extensions": [list(extension) for extension in run.extensions],
    }
    given = {name: value for name, value in others.items() if value}
    return run.recipe.model_dump(mode="json") | {"filters": run.filters} | given
