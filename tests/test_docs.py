"""The examples in the README and docs run, and their links lead somewhere.

`python` and `bash` blocks run in order, one scratch folder for each page. `console` blocks install
things or need other machines, and are not run here.
"""

import json
import os
import pickle
import re
import shlex
import shutil
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import fsspec
import numpy as np
import pytest

from ccgr_data import CCGR
from ccgr_data.evaluation import save_embeddings
from ccgr_data.ingest import ingest
from ccgr_data.store import Location
from ccgr_data.training import Recipe, Settings
from tests import processes, trees
from tests.downloads import skip_without_dinov2

PAGES = [processes.REPOSITORY / "README.md", *sorted(processes.REPOSITORY.glob("docs/*.md"))]
# The paper's recipes take days. Later options win over earlier ones.
BRIEF = ["--steps", "2", "--batch", "2x2", "--frames", "3", "--device", "cpu"]
KEYS = [
    f"{subject:04d}/{walk}/{view}"
    for subject in (*range(1, 9), 601, 602, 603)
    for walk in ("BG", "CL", "UTR", "NM1", "NM2")
    for view in ("L1-000", "L1-090")
]


def examples(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(scope="module")
def files(tmp_path_factory, s3_server):
    """The files that the examples name, with small synthetic contents."""
    folder = tmp_path_factory.mktemp("examples")
    for key in KEYS:
        pose = trees.array_for(key, "pose")
        images = np.resize(trees.array_for(key, "parsing") % 20 * 13, (len(pose), 64, 64))
        for modality, array in {"silhouette": images, "parsing": images, "pose": pose}.items():
            trees.put(folder / "CCGR-MINI", key, modality, pickle.dumps(array), "mini")
    (folder / "CCGR-MINI/SYNTHETIC.txt").touch()
    shutil.make_archive(folder / "CCGR", "zip", folder / "CCGR-MINI")
    test_keys = [key for key in KEYS if key > "0601"]
    partition = {"TRAIN_SET": ["1"], "TEST_SET": [601, 602, 603], "GALLERY_SET": test_keys[::5]}
    (folder / "CCGR-MINI.json").write_text(json.dumps(partition))
    (folder / "subjects.csv").write_text("subject,age,gender\n1,30,F\n")
    for name in ("test.npz", "mini.npz"):
        values = np.random.default_rng(0).normal(size=(len(test_keys), 4))
        save_embeddings(folder / name, [values], test_keys, synthetic=True)
    options = {"endpoint_url": s3_server}
    fsspec.filesystem("s3", **options).mkdir("lab")
    for location in (Location(folder / "store"), Location("s3://lab/ccgr", options)):
        ingest([folder / "CCGR-MINI"], location)
    return folder


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(page, files, s3_server, ccgr, tmp_path, monkeypatch):
    if page.name == "biggergait.md":
        skip_without_dinov2()
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    monkeypatch.setenv("CCGR_ROOT", "store")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    names = {}
    for language, code in examples(page):
        if language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(shlex.split(line, comments=True), ccgr)
        elif "import datasets" not in code:
            if file := re.match(r"# (\w+\.py)\n", code):  # the text says to save it so
                Path(file[1]).write_text(code)
            exec(code, names)


def run_command(words, ccgr):
    if "train" in words or "study" in words:
        is_own = any(".py:" in word for word in words)
        words = [*words, *BRIEF, *([] if is_own else ["--width", "0.03"])]
        words += ["--validate", "3"] if "--validate" in words else []
    if words[:1] == ["ccgr"]:
        result = ccgr(*words[1:])
        assert result.code == 0, f"{words}: {result.err}"
    elif words[:1] == ["torchrun"]:
        processes.torchrun(2, *words[words.index("-m") :])
    elif words:
        assert words[0] == "python"
        processes.python(*words[1:])


def test_the_hugging_face_example(files, tmp_path):
    python = os.environ.get("DATASETS_PYTHON")
    if not python:
        pytest.skip("set DATASETS_PYTHON to a Python with datasets and zstandard, as .ci/run does")
    [code] = (code for page in PAGES for _, code in examples(page) if "import datasets" in code)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONPATH": ""}
    out = processes.python("-c", code, env=offline, interpreter=python, cwd=files)
    first = CCGR(files / "store", modality="parsing")[0]
    assert out == f"{first['key']} BG {tuple(first['parsing'].shape)} {first['parsing'].sum()}\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "module",
    ["", "catalog", "evaluation", "ingest", "interop", "studies", "training", "training.models"],
)
def test_the_reference_has_every_public_name(module):
    text = (processes.REPOSITORY / "docs/reference.md").read_text("utf-8")
    names = import_module(f"ccgr_data.{module}".rstrip(".")).__all__
    if module == "training":
        names = [*names, *Recipe.model_fields, *(field.name for field in fields(Settings))]
    mentioned = re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text)))
    assert set(names) <= set(mentioned)
