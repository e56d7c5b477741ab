"""`ccgr evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ccgr_data.cli.options import DeviceOption, JsonOption, print_json, with_filters
from ccgr_data.errors import UsageError

if TYPE_CHECKING:
    from ccgr_data.evaluation import Embeddings


@with_filters
def command(
    embeddings: Annotated[
        Path, typer.Argument(help="A run, an .npz file, or the authors' folder of 1.npy to 4.npy.")
    ],
    protocol: Annotated[
        str | None,
        typer.Option(
            help="CCGR's easy, hard or retrieval; casia-b, ccpg, sustech1k, gait3d, ou-mvlp or "
            "grew; or a JSON file of your own. Default: the file's or, for CCGR, retrieval with a "
            "gallery and else hard."
        ),
    ] = None,
    partition: Annotated[
        Path | None,
        typer.Option(
            help="The dataset's partition file, such as CCGR-MINI.json or Gait3D.json. It gives "
            "the test subjects, and the gallery or the probes."
        ),
    ] = None,
    one_probe: Annotated[
        bool | None,
        typer.Option("--one-probe", help="Retrieval with one probe a subject, for B1 to B3."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="The distance: euclidean or cosine. Default: the file's, else euclidean."
        ),
    ] = None,
    flatten: Annotated[
        bool | None,
        typer.Option(
            "--flatten/--by-parts",
            help="Join the parts into one vector. Default: what the file says, else by parts.",
            show_default=False,
        ),
    ] = None,
    device: DeviceOption = None,
    precision: Annotated[
        str | None,
        typer.Option(
            help="The precision of cross-view scoring: float32 or float64. Default: float32 if a "
            "check finds it accurate enough."
        ),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(
            help="A store whose subject table gives ages and genders. Default: the file's."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A folder for JSON, CSV, each probe's result and plots. "
            "Default: RUN/DATASET for a run's embeddings of another dataset, and else none."
        ),
    ] = None,
    pictures: Annotated[str, typer.Option(help="The format of the plots: png or pdf.")] = "png",
    submission: Annotated[
        Path | None,
        typer.Option(help="Do not score: write GREW's CSV file for its organisers' server here."),
    ] = None,
    json: JsonOption = False,
    *,
    filters: dict[str, Any],
) -> None:
    """Score embeddings by CCGR's protocols, or by another dataset's.

    Filters choose the probes, and leave the gallery whole. Under torchrun, ranks share the work.
    """
    from ccgr_data._runtime.figures import PICTURE_FORMATS
    from ccgr_data._runtime.files import user_path
    from ccgr_data._runtime.names import choose
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data.evaluation import DatasetReport, load_embeddings
    from ccgr_data.evaluation.report.files import run_of, stale_reason
    from ccgr_data.roots import open_store

    choose("picture format", pictures, PICTURE_FORMATS)
    if out:
        user_path(out).mkdir(parents=True, exist_ok=True)  # fail now, not after hours of scoring
    stored = load_embeddings(embeddings)
    if submission:
        unused = partition, one_probe, precision, root, out, json
        if filters or protocol not in (None, "grew") or any(unused):
            raise UsageError("--submission takes only --metric, --flatten and --device.")
        given: dict[str, Any] = {"metric": metric, "flatten": flatten}
        _submit(
            replace(stored, **{k: v for k, v in given.items() if v is not None}), submission, device
        )
        return
    report = stored.evaluate(
        protocol,
        partition=partition,
        one_probe=one_probe,
        metric=metric,
        flatten=flatten,
        precision=precision,
        device=device,
        distributed=True,
        people=open_store(root).manifest.people if root else None,
        probes=filters.pop("keys", None),
        **filters,
    )
    if current_rank().rank != 0:
        return
    if protocol is None and not isinstance(report, DatasetReport):
        why = "there is a gallery" if report.protocol == "retrieval" else "the grid is dense"
        stderr.print(f"Chose the {report.protocol} protocol, because {why}.")
    if json:
        print_json(report.to_dict())
    else:
        report.show()
    origin = report.provenance
    home = origin and origin.training_dataset
    if isinstance(report, DatasetReport):
        is_other = home != report.dataset or protocol is not None
    else:  # runs of 0.2.0 and earlier do not say which of CCGR's sets they trained on
        is_other = home not in (None, report.dataset)
    if is_other and not (out or report.filters):
        run = run_of(user_path(embeddings), origin)
        if run and not stale_reason(run, origin):
            out = run / report.folder_name  # where `ccgr compare RUN` looks
    if out:
        names = [path.name for path in report.save(out, pictures)]
        stderr.print(f"Wrote {', '.join(names)} to {out}.")


def _submit(stored: "Embeddings", path: Path, device: str | None) -> None:
    from ccgr_data._runtime.progress import stderr
    from ccgr_data._runtime.ranks import current_rank
    from ccgr_data._runtime.tables import show
    from ccgr_data.datasets.grew import GREW
    from ccgr_data.evaluation import write_submission
    from ccgr_data.evaluation.report.tables import published_table

    if current_rank().rank == 0:
        stderr.print(f"Wrote GREW's submission to {write_submission(stored, path, device)}.")
        show(published_table(GREW.published, {}))
