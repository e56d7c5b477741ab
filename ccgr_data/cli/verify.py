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
    for modality, held in result.coverage.items():
        line = f"{modality}: {held.sequences:,} sequences of {held.subjects:,} subjects"
        if held.percent_of_grid is not None:
            shares = {"the grid": held.percent_of_grid, **held.percent_of_published}
            line += f"; {', '.join(f'{share:.1f}% of {name}' for name, share in shares.items())}"
        lines.append(line)
        notes = {
            "frame sizes": describe_sizes(held.frame_sizes or {}),
            "subjects that the catalog lacks": held.subjects_not_in_catalog,
            "absent, as their inputs were replaced (`ccgr derive` makes them again)": held.outdated,
            "sequences of one frame": held.one_frame,
            "sequences with NaN": held.with_nan,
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
        "(.ingest/<modality>/<shard>.json), and `ccgr ingest` will make it again. "
        "For a derived modality, run `ccgr derive` with --replace.",
    ]
