"""`ccgr ingest`."""

from typing import Annotated, Any

import typer


def command(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="Folders, zip files or plain tar files; a store to copy; or stores to join.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="ROOT",
            help="The store's folder or URL. Default: $CCGR_ROOT, then your data folder.",
        ),
    ] = None,
    *,
    ingesting: dict[str, Any],
    list_faults: Annotated[
        bool, typer.Option("--list-faults", help="Write every fault to stdout.")
    ] = False,
) -> None:
    """Convert a dataset's files into a store, or copy or join stores. Repeat it to resume."""
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import process_group
    from ccgr_data.errors import UsageError
    from ccgr_data.ingest import IncompleteIngestError, ingest
    from ccgr_data.roots import DEMO, locate
    from ccgr_data.sources.faults import describe_faults

    facts = ("people", "partition", "protocol", "mini")
    if not sources and all(ingesting[name] is None for name in facts):
        raise UsageError(
            "Name a SOURCE. For a store, give --demographics, --partition, --protocol or --mini."
        )
    with process_group() as rank:
        try:
            report = ingest(
                [locate(DEMO) if source == DEMO else source for source in sources or ()],
                to,
                **ingesting,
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
    if report.faults and ingesting["skip_bad"]:
        stderr.print(f"Gaps recorded in the manifest: {len(report.faults):,}.")
    elif report.faults:
        raise IncompleteIngestError(report)
