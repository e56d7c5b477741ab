import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from ccgr_data import DataError, UsageError, catalog, evaluate
from ccgr_data.evaluation import Provenance, load_embeddings, save_embeddings, write_embeddings
from tests.evaluation.reference import make

EMBEDDINGS, KEYS = make()


def download_names():
    subjects, walks, views = zip(*(key.split("/") for key in KEYS), strict=True)
    return {
        "subject": [int(subject) for subject in subjects],
        "walk": [catalog.walk(walk).folder for walk in walks],
        "view": [catalog.view(view).folder for view in views],
    }


def test_what_is_saved_comes_back_and_numpy_reads_it(tmp_path):
    path = tmp_path / "a.npz"
    blocks = torch.from_numpy(EMBEDDINGS).requires_grad_().split(10)
    save_embeddings(path, blocks, KEYS, flatten=True, gallery=KEYS[:20], synthetic=True)
    stored = load_embeddings(path)
    assert isinstance(stored.embeddings, np.memmap) and stored.keys == KEYS
    with np.load(path) as arrays:
        assert np.array_equal(arrays["embeddings"], EMBEDDINGS) and arrays["format_version"] == 4
    options = {"flatten": True, "gallery": KEYS[:20], "synthetic": True}
    assert stored.evaluate() == evaluate(EMBEDDINGS, KEYS, **options)
    assert stored.evaluate(one_probe=True).probes == 9
    assert not stored.evaluate("hard", flatten=False).flatten


def test_keys_come_from_the_batches_and_the_file_says_where_it_is_from(tmp_path):
    provenance = Provenance(model="m", modality="pose", trained_on=(601,), recipe={"seed": 1})
    people = {601: catalog.Person(age=30), 602: catalog.Person(gender="male")}
    batches = [(KEYS[10:], EMBEDDINGS[10:]), (KEYS[:10], EMBEDDINGS[:10])]
    options = {"metric": "cosine", "provenance": provenance}
    write_embeddings(tmp_path / "a.npz", batches, len(KEYS), people=people, **options)
    stored = load_embeddings(tmp_path / "a.npz")
    assert (stored.provenance, stored.people) == (provenance, people)
    assert stored.evaluate().headline == evaluate(EMBEDDINGS, KEYS, **options).headline
    assert (stored.evaluate().metric, stored.evaluate().seen_subjects) == ("cosine", 1)

    for wrong, message in ((batches[:1], "should hold"), ([(KEYS[:3], EMBEDDINGS)], "one key")):
        with pytest.raises(DataError, match=message):
            write_embeddings(tmp_path / "b.npz", wrong, len(KEYS))
    with pytest.raises(DataError, match="repeated"):
        write_embeddings(tmp_path / "b.npz", batches[1:] * 2, 20)
    assert not (tmp_path / "b.npz").exists()


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, "f4"), (-np.inf, "f8"), (1e39, "f4"), (-7e4, "f2"), (128, "i1")]
)
def test_what_is_not_finite_or_overflows_never_reaches_a_file(tmp_path, value, dtype):
    embeddings = EMBEDDINGS.astype(float)
    embeddings[12, 1, 0] = value
    with pytest.raises(DataError, match=f"finite and fit in .* {KEYS[12]}"):
        save_embeddings(tmp_path / "a.npz", np.split(embeddings, [10]), KEYS, dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_a_format_1_file_still_opens():
    stored = load_embeddings(Path(__file__).parent / "data" / "format-1.npz")
    assert stored.embeddings.tolist() == [[[0.0]], [[1.0]], [[5.0]], [[2.0]]]
    report = stored.evaluate()
    assert (report.rank1, report.map, report.flatten, report.synthetic) == (50, 75, True, True)


def test_a_format_2_file_still_opens():
    stored = load_embeddings(Path(__file__).parent / "data" / "format-2.npz")
    assert stored.embeddings.tolist() == [[1, 0], [9, 1], [0, 1], [2, 1]]
    assert stored.provenance == Provenance(
        model="mine",
        modality="silhouette,pose",
        step=7,
        trained_on=(1, 601),
        training_data="made up",
        recipe={"seed": 3, "filters": {"layers": [1]}},
        root="demo://",
    )
    report = stored.evaluate()
    assert (report.rank1, report.metric, report.flatten, report.synthetic) == (50, "cosine", 1, 1)
    assert (list(report.by_age), list(report.by_gender)) == (
        ["19-30", ">60"],
        ["female", "unknown"],
    )


def test_a_format_3_file_still_opens():
    stored = load_embeddings(Path(__file__).parent / "data" / "format-3.npz")
    assert stored.provenance.stamp() == {"digest": "0123abcd", "step": "7"}
    assert (stored.provenance.run, stored.provenance.dataset) == ("/runs/mine", "CASIA-B")
    assert stored.evaluate("casia-b").rank1 == {"CL": 50}


@pytest.mark.parametrize("compressed", [False, True])
def test_a_flipped_byte_gives_a_clear_error_or_changes_nothing(compressed, tmp_path):
    def contents():
        stored = load_embeddings(path)
        return vars(stored) | {"embeddings": stored.embeddings.tolist()}

    path, rng = tmp_path / "a.npz", np.random.default_rng(0)
    options = {"gallery": KEYS[:1], "provenance": Provenance(model="m", modality="pose")}
    save_embeddings(path, [EMBEDDINGS[:2]], KEYS[:2], metric="cosine", flatten=True, **options)
    if compressed:
        with np.load(path) as arrays:
            members = dict(arrays)
        np.savez_compressed(path, **members)
    sound, expected, refused = path.read_bytes(), contents(), 0
    directory = sound.index(b"PK\x01\x02")  # it has no checksum, so each of its bytes is tried
    flips = [(at, 64) for at in range(directory, len(sound))]
    flips += zip(rng.integers(len(sound), size=600), rng.integers(1, 256, 600), strict=True)
    for at, bits in flips:
        path.write_bytes(sound[:at] + bytes([sound[at] ^ bits]) + sound[at + 1 :])
        try:
            assert contents() == expected, (at, bits)
        except DataError:
            refused += 1
    assert refused > len(flips) / 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("names", [{"keys": np.array(KEYS, "S")}, download_names()])
def test_files_as_users_save_them(tmp_path, save, names):
    save(tmp_path / "a.npz", **names, embeddings=np.asfortranarray(EMBEDDINGS))
    assert load_embeddings(tmp_path / "a.npz").evaluate() == evaluate(EMBEDDINGS, KEYS)


def test_the_authors_folder(tmp_path):
    with pytest.raises(UsageError, match=r"lacks 1\.npy"):
        load_embeddings(tmp_path)
    for number, array in enumerate([EMBEDDINGS, *download_names().values()], 1):
        np.save(tmp_path / f"{number}.npy", array)
    stored = load_embeddings(tmp_path)
    assert isinstance(stored.embeddings, np.memmap)
    assert stored.evaluate() == evaluate(EMBEDDINGS, KEYS)


def test_large_files_are_never_held_in_memory(tmp_path):
    row = np.zeros((1, 1 << 17), np.float32)
    packed = np.broadcast_to(row, (len(KEYS), 1 << 17))
    np.savez_compressed(tmp_path / "packed.npz", embeddings=packed, keys=KEYS)
    tracemalloc.start()
    save_embeddings(tmp_path / "plain.npz", (row + 1 for _ in KEYS), KEYS)
    stored = [load_embeddings(tmp_path / name) for name in ("packed.npz", "plain.npz")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [each.embeddings[-1, -1] for each in stored] == [0, 1]
    assert peak < packed.nbytes / 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": EMBEDDINGS, "keys": KEYS}, r"holds \['features', 'keys'\]"),
        ({"embeddings": EMBEDDINGS, "keys": np.array(KEYS, object)}, "pickled"),
        ({"embeddings": EMBEDDINGS.astype(object), "keys": KEYS}, "pickled"),
        ({"embeddings": EMBEDDINGS, **download_names(), "view": ["0_3"]}, "lengths differ"),
        ({"format_version": 5}, "version 5.*Upgrade"),
    ],
)
def test_faulty_contents_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load_embeddings(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-30], lambda b: b[:999] + b"flip" + b[1003:]]
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "a.npz"
    save_embeddings(path, [np.tile(EMBEDDINGS, 50)], KEYS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match="not a whole"):
        load_embeddings(path)


@pytest.mark.parametrize(
    "blocks", [[], [EMBEDDINGS[1:]], [EMBEDDINGS] * 2, [EMBEDDINGS[:5], EMBEDDINGS[5:, 1:]]]
)
def test_a_failed_save_leaves_the_old_file(tmp_path, blocks):
    path = tmp_path / "a.npz"
    path.write_bytes(b"old")
    with pytest.raises(DataError):
        save_embeddings(path, blocks, KEYS)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_the_command(ccgr, tmp_path):
    path = tmp_path / "a.npz"
    save_embeddings(path, [EMBEDDINGS], KEYS, flatten=True, synthetic=True)
    result = ccgr("evaluate", str(path), "--json", "--metric", "cosine")
    expected = evaluate(EMBEDDINGS, KEYS, metric="cosine", flatten=True, synthetic=True)
    assert json.loads(result.out) == expected.to_dict()
    assert "Chose the hard protocol" in result.err

    result = ccgr("evaluate", str(path), "--one-probe", "--by-parts", "--out", str(tmp_path / "o"))
    assert all(word in result.out for word in ("Retrieval", "synthetic", "by parts", "mAP"))
    assert json.loads((tmp_path / "o" / "scores.json").read_text())["probes"] == 9

    assert ccgr("evaluate", str(path), "--protocol", "retrieval").code == 2
    assert ccgr("evaluate", str(tmp_path / "absent.npz")).code == 2
    path.write_text("not a zip")
    assert ccgr("evaluate", str(path)).code == 1


def test_a_provenance_holds_no_credentials():
    provenance = Provenance(
        model="m", modality="pose", root="https://me:secret@lab/ccgr?sig=secret"
    )
    assert "secret" not in provenance.model_dump_json() and "lab/ccgr" in provenance.root
