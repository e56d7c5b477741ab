"""The examples of docs/notebooks.md, and progress bars, in a real kernel."""

import base64
import io
import os
import sys

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

from ccgr_data import CCGR, UsageError, evaluate
from ccgr_data.evaluation import Provenance
from ccgr_data.studies import compare
from tests import processes
from tests.evaluation.reference import make
from tests.test_docs import examples

PAGE = [code for _, code in examples(processes.REPOSITORY / "docs/notebooks.md")]
CELLS = {
    **dict(zip(("sheet", "slice", "report", "scores", "comparison"), PAGE, strict=True)),
    "threads": """
import threading
from ccgr_data._runtime.progress import progress, stderr

with progress("Work <b>", 4000) as advance:
    def work():
        for _ in range(1000):
            advance(1)
    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    stderr.print("one")
    stderr.print("two [bold]")
    [thread.join() for thread in threads]
""",
    "interrupted": """
def blocks():
    with progress("Halted", 2) as advance:
        advance(1)
        yield

held = blocks()
next(held)
raise KeyboardInterrupt
""",
    "late": "late = threading.Thread(target=work); late.start(); late.join()",
    "next bar": 'with progress("Next", None) as advance:\n    advance(1200)',
}


@pytest.fixture(scope="module")
def outputs(root, tmp_path_factory):
    """Each cell's outputs, as they stand once the whole notebook has run."""
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(folder))
        manager = AsyncKernelManager(ip="127.0.0.1")
        manager.kernel_spec.argv[0] = sys.executable
        environment = os.environ | {"CCGR_ROOT": str(root), "PYTHONPATH": str(processes.REPOSITORY)}
        client = NotebookClient(notebook, manager, timeout=120, allow_errors=True)
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def test_the_sheet_is_inline(outputs, root):
    [output] = outputs["sheet"]
    sheet = Image.open(io.BytesIO(base64.b64decode(output.data["image/png"])))
    ds = CCGR(root, modality=["silhouette", "pose"], covariates="BG")
    assert sheet.tobytes() == ds.show(limit=6).tobytes()
    assert outputs["slice"] == []


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("report", ["Easy protocol", "not comparable with the paper", "Table 5", "Table 7"]),
        ("scores", ["mAP", "Skipped 1 probe"]),
        ("comparison", ["Difference from", "Not comparable with the paper"]),
    ],
)
def test_results_are_tables(outputs, cell, words):
    result = outputs[cell][-1]
    assert all(word in result.data["text/html"] for word in ["<table>", *words])
    assert all("100%" in line for line in shown(outputs[cell]))


def shown(outputs):
    """The lines of text that a notebook shows: a carriage return starts a line again."""
    text = "".join(output.text for output in outputs if output.output_type == "stream")
    assert "\x1b" not in text
    return [line.rpartition("\r")[2] for line in text.split("\n")[:-1]]


def test_a_bar_is_one_line_below_the_messages(outputs):
    *messages, bar = shown(outputs["threads"])
    assert messages == ["one", "two [bold]"]
    assert bar.startswith("Work <b>: 100%")


def test_a_bar_ends_with_its_cell(outputs):
    [bar] = shown(outputs["interrupted"])
    assert bar.startswith("Halted:  50%")
    assert outputs["late"] == []
    [later] = shown(outputs["next bar"])
    assert later.startswith("Next: 1,200 in")


def test_the_sheet_shows_the_datasets_own_selection(root, ccgr, tmp_path):
    options = ["--split=train", "--covariates=CL", "--modality=parsing,pose", "--size=32"]
    assert ccgr("show", root, *options, "--out", tmp_path / "a.png").code == 0
    ds = CCGR(root, modality=["parsing", "pose"], covariates="CL")
    assert ds.show(size=32).tobytes() == Image.open(tmp_path / "a.png").tobytes()
    with pytest.raises(UsageError, match="limit"):
        ds.show(limit=0)


@pytest.mark.parametrize("one_probe", [False, True])
def test_html_has_the_figures_and_caveats_and_names_stay_text(tmp_path, monkeypatch, one_probe):
    monkeypatch.setattr("ccgr_data.evaluation.report.report.can_draw", lambda: False)
    origin = Provenance(model="<script>", modality="pose", trained_on=(601, 602))
    report = evaluate(*make(), one_probe=one_probe, provenance=origin)
    report.save(tmp_path)
    own, compared = report._repr_html_(), compare([tmp_path], names=["<i>&"])._repr_html_()
    assert all(f">{value:.2f} (" in own for value in report.headline.values())
    assert all(f">{value:.1f}</td>" in own for value in report.by_view.values())
    assert all("trained on 2 of the 9 subjects" in page for page in (own, compared))
    assert "&lt;script&gt;" in compared and "&lt;i&gt;&amp;" in compared
    assert "<script>" not in compared and "<i>" not in compared
