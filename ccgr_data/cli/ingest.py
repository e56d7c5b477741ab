"""`ccgr ingest`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE...", help="Folders, zip files or plain tar files."),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="ROOT", help="A folder or a URL. Default: $CCGR_ROOT, then your data folder."
        ),
    ] = None,
    partition: Annotated[
        Path | None, typer.Option(help="CCGR-MINI.json, to record Mini's gallery.")
    ] = None,
    demographics: Annotated[
        Path | None, typer.Option(help="Subjects' ages and genders: CSV, TSV or XLSX.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The subject table's text encoding.")] = "utf-8",
    codec: Annotated[
        str | None,
        typer.Option(help="For a new store: zstd (the default, smaller) or lz4 (quicker to load)."),
    ] = None,
    mini: Annotated[
        bool | None,
        typer.Option("--mini/--full", help="Which the data is. Default: judged by its keys."),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Accept faulty files as gaps, and record them.")
    ] = False,
) -> None:
    """Convert the download into a store, or add to one. Run it again to carry on."""
    from rich.filesize import decimal

    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import joined
    from ccgr_data.errors import DataError, UsageError
    from ccgr_data.ingest import ingest, read_demographics
    from ccgr_data.roots import locate
    from ccgr_data.store.partition import read_partition

    if not (sources or demographics or partition or mini is not None):
        raise UsageError("Name a SOURCE, or add --demographics or --partition to a store.")
    root = locate(to, writing=True)
    with joined() as rank:
        report = ingest(
            sources or [],
            root,
            people=read_demographics(demographics, encoding) if demographics else None,
            partition=read_partition(partition) if partition else None,
            codec=codec,
            mini=mini,
            skip_bad=skip_bad,
            rank=rank,
        )
    if rank.rank != 0:
        return
    for fault in report.faults:
        stderr.print(f"{fault.source} {fault.cause}.")
    stderr.print(
        f"{root}: {report.changed:,} shards written and {report.unchanged:,} unchanged, from "
        f"{report.files:,} files ({decimal(report.size)}); {report.ignored:,} other files ignored."
    )
    if report.faults and skip_bad:
        stderr.print(f"Gaps recorded in the manifest: {len(report.faults):,}.")
    elif report.faults:
        raise DataError(
            f"Faulty files or folders left out: {len(report.faults):,}. Mend them and run the same "
            "command again, or accept the gaps with --skip-bad."
        )
