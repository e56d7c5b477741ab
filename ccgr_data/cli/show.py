"""`ccgr show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ccgr_data.cli.options import with_filters
from ccgr_data.errors import UsageError


@with_filters
def command(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[ROOT|RUN]",
            help="A store, or a scored run. Default: $CCGR_ROOT, then your data folder.",
            show_default=False,
        ),
    ] = None,
    *,
    filters: dict[str, Any],
    out: Annotated[
        Path,
        typer.Option(help="The file to write: a .png or .jpg contact sheet, or a .gif animation."),
    ],
    root: Annotated[
        str | None,
        typer.Option(
            help="The store to draw a run's probes from. Default: the store that was embedded "
            "or, if that is gone, $CCGR_ROOT."
        ),
    ] = None,
    modality: Annotated[
        list[str] | None,
        typer.Option(
            help="The modalities to draw, such as parsing,pose. "
            "Default: the run's modalities, or the store's first."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, max=2000, help="How many sequences to draw. Default: 36, or 12 probes of a run."
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Frames to draw of each sequence. "
            "Default: 4, or 1 for the views of one walk, or 50 in a GIF.",
        ),
    ] = None,
    size: Annotated[
        int, typer.Option(min=16, max=1024, help="Side of each drawn frame, in pixels.")
    ] = 64,
) -> None:
    """Draw a selection, from both splits unless you name one, or a run's worst probes.

    One subject's walk, such as --subjects 1 --covariates NM1, is laid out by layer and angle.
    """
    from ccgr_data._runtime.progress import stderr
    from ccgr_data.modalities import modalities_named
    from ccgr_data.roots import open_store
    from ccgr_data.viewing import canvas
    from ccgr_data.viewing.sheet import draw_sheet

    modalities = modalities_named(modality)
    animated = canvas.format_of(out) == "GIF"
    if source and _is_run(source):
        frames = frames or (50 if animated else 4)
        _show_run(source, root, filters, list(modalities), out, limit or 12, frames, size)
        return
    if source and root:
        raise UsageError(f"--root names a run's store, but {source} holds no scores or embeddings.")
    store = open_store(source or root)
    sheet = draw_sheet(
        store,
        store.selection(**filters),
        modalities,
        animated=animated,
        limit=limit or 36,
        frames=frames,
        size=size,
    )
    canvas.save(out, sheet.pages)
    origin = " synthetic" if store.synthetic else ""
    stderr.print(f"Drew {len(sheet.shown):,}{origin} sequences in {out}.")
    if sheet.left_out:
        stderr.print(f"Left out {sheet.left_out:,}: narrow the selection, or raise --limit.")


def _is_run(source: str) -> bool:
    from ccgr_data._runtime.files import user_path
    from ccgr_data.evaluation.report.files import holds_results
    from ccgr_data.store.format.manifest import MANIFEST

    folder = user_path(source)
    return "://" not in source and not (folder / MANIFEST).exists() and holds_results(folder)


def _show_run(
    run: str,
    root: str | None,
    filters: dict[str, Any],
    modalities: list[str],
    out: Path,
    limit: int,
    frames: int,
    size: int,
) -> None:
    from ccgr_data._runtime.files import user_path
    from ccgr_data._runtime.progress import stderr
    from ccgr_data.evaluation import load_report
    from ccgr_data.evaluation.report.failures import worst_probes
    from ccgr_data.roots import open_store, recorded_root
    from ccgr_data.viewing import canvas
    from ccgr_data.viewing.failures import draw_failures
    from ccgr_data.viewing.sheet import drawable

    report = load_report(run)
    origin = report.provenance
    store = open_store(recorded_root(origin.root if origin else None, root))
    if store.synthetic != report.synthetic:
        raise UsageError(
            f"Of {run} and {store.location}, only one is synthetic, so their keys name different "
            "people. Name the store that was embedded with --root."
        )
    failures = worst_probes(report, user_path(run), filters, limit)
    if not failures:
        stderr.print(f"None of these probes fails, so {out} is not written.")
        return
    seen = origin.modality.split(",") if origin else []
    seen = [name for name, kind in store.modalities.items() if name in seen and kind.can_draw]
    if modalities or seen:
        modalities = drawable(store, modalities or seen)
    else:
        modalities = drawable(store, store.modalities)[:1]
    title = "; ".join(filter(None, [f"The worst probes: {report.heading}", report.leak]))
    animated = canvas.format_of(out) == "GIF"
    canvas.save(
        out,
        draw_failures(
            store, failures, modalities, title, animated=animated, frames=frames, size=size
        ),
    )
    stderr.print(f"Drew the {len(failures)} worst probes in {out}.")
