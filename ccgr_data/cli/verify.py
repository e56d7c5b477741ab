"""`ccgr verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ccgr_data.cli.options import JsonOption, RootArgument, print_json

if TYPE_CHECKING:
    from ccgr_data.verify import Verification


def command(
    root: RootArgument = None,
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Only check that each file exists and has the right size."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a store: manifest, index and every member of every shard."""
    from ccgr_data.verify import verify

    result = verify(root, quick=quick)
    if as_json:
        print_json({"ok": result.ok} | result.model_dump(mode="json"))
    else:
        typer.echo("\n".join(_lines(result)))
    if not result.ok:
        raise typer.Exit(1)


def _lines(result: "Verification") -> list[str]:
    from ccgr_data.store.format.frame_shapes import describe_sizes

    lines = [result.root + " (synthetic)" * result.synthetic]
    for modality, own in result.coverage.items():
        published = ", ".join(f"{p:.1f}% of {name}" for name, p in own.percent_of_published.items())
        lines.append(
            f"{modality}: {own.sequences:,} sequences of {own.subjects:,} subjects; "
            f"{own.percent_of_grid:.1f}% of the grid, {published}"
        )
        notes = {
            "frame sizes": describe_sizes(own.frame_sizes or {}),
            "subjects that the catalog lacks": own.subjects_not_in_catalog,
            "sequences of one frame": own.one_frame,
            "sequences with NaN": own.with_nan,
        }
        lines += [f"  {what}: {found}" for what, found in notes.items() if found]
    lines += [f"{name}: not checked, as it needs a newer ccgr-data" for name in result.passed_over]
    if result.unequal_lengths:
        lines.append(f"Sequences whose modalities differ in length: {result.unequal_lengths:,}")
    lines += [f"Accepted gap: {gap.source} {gap.cause}" for gap in result.gaps]
    lines += [f"FAULT {' '.join(filter(None, (f.file, f.key, f.cause)))}" for f in result.faults]
    if result.ok:
        return [*lines, "OK" + " (presence and sizes only)" * result.quick]
    return [
        *lines,
        f"Faults: {len(result.faults):,}. Delete a faulty index, or a faulty shard's receipt "
        "(.ingest/<modality>/<subject>.json), and `ccgr ingest` will make it again. "
        "For a derived modality, run `ccgr derive` with --replace.",
    ]
