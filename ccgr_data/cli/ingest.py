"""`ccgr ingest`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="Folders, zip files or plain tar files; or one store, local or remote, to copy.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="ROOT",
            help="The store's folder or URL. Default: $CCGR_ROOT, then your data folder.",
        ),
    ] = None,
    partition: Annotated[
        Path | None, typer.Option(help="CCGR-MINI.json, to record Mini's gallery.")
    ] = None,
    demographics: Annotated[
        Path | None, typer.Option(help="Subjects' ages and genders: CSV, TSV or XLSX.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The subject table's text encoding. Default: detected.")
    ] = None,
    modality: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Also take the pickles and .npy files tagged NAME, as a modality."
        ),
    ] = None,
    codec: Annotated[
        str | None,
        typer.Option(
            help="Compression for a new store: lz4 (faster to load; the default in a folder) "
            "or zstd (smaller; the default for a URL)."
        ),
    ] = None,
    mini: Annotated[
        bool | None,
        typer.Option(
            "--mini/--full",
            help="Whether the data is CCGR-Mini or the full set. Default: from its keys.",
        ),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Accept faulty files as gaps, and record them.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Overwrite stored sequences that differ from the sources'."),
    ] = False,
    trust_folders: Annotated[
        bool,
        typer.Option("--trust-folders", help="Accept file names that contradict their folders."),
    ] = False,
    list_ignored: Annotated[
        bool, typer.Option("--list-ignored", help="Write each ignored file's path to stdout.")
    ] = False,
    list_faults: Annotated[
        bool, typer.Option("--list-faults", help="Write every fault to stdout.")
    ] = False,
) -> None:
    """Convert the download into a store, add to a store, or copy one. Repeat it to resume."""
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import joined
    from ccgr_data.errors import UsageError
    from ccgr_data.ingest import IncompleteIngestError, ingest
    from ccgr_data.roots import DEMO, locate
    from ccgr_data.sources.faults import describe_faults

    if not (sources or demographics or partition or mini is not None):
        raise UsageError(
            "Name a SOURCE, or give --demographics, --partition, --mini or --full for a store."
        )
    with joined() as rank:
        try:
            report = ingest(
                [locate(DEMO) if source == DEMO else source for source in sources or ()],
                to,
                people=demographics,
                encoding=encoding,
                partition=partition,
                modality=modality or (),
                codec=codec,
                mini=mini,
                replace=replace,
                trust_folders=trust_folders,
                skip_bad=skip_bad,
                list_ignored=list_ignored,
                rank=rank,
            )
        except IncompleteIngestError as error:
            report = error.report  # raised again below, once the report has been printed
    if rank.rank != 0:
        return
    faults = describe_faults(report.faults, in_full=True) if list_faults else []
    for line in (*report.ignored_files, *faults):
        typer.echo(line)
    stderr.print(str(report))
    if report.faults and skip_bad:
        stderr.print(f"Gaps recorded in the manifest: {len(report.faults):,}.")
    elif report.faults:
        raise IncompleteIngestError(report)
