"""Six datasets as their users have them, and layouts with an extra level."""

import re
import shutil
import tracemalloc

import numpy as np
import pytest

from ccgr_data import DataError, UsageError, transforms
from ccgr_data.datasets import dataset_named
from ccgr_data.interop import SequenceFolder, prepare_walk
from ccgr_data.modalities import MODALITIES
from ccgr_data.sources.archives import Source, SourceEntry, open_source
from ccgr_data.sources.reader import read_walk
from ccgr_data.sources.tree import is_tree, list_tree
from tests.sources.saving import KEY, aligned, put, put_pictures, raw_masks

KEYS = [f"{s}/{c}/{v}" for s in ("075", "076", "100") for c in ("nm-01",) for v in ("000", "090")]
FOUR = ["{}-aligned-sils.pkl", "{}-ratios.pkl", "{}-rgbs.pkl", "{}-sils.pkl"]
_KINDS = ["LiDAR-PCDs", "LiDAR-PCDs_depths", "LiDAR-PCDs_sils", "Camera-Pose", "Camera-Ratios-HW"]
_KINDS += ["Camera-RGB_raw", "Camera-Sils_aligned", "Camera-Sils_raw"]
SIXTEEN = [f"{n:02d}-{'sync-' * (n > 7)}{{}}-{_KINDS[n % 8]}.pkl" for n in range(16)]
FROM_FOUR = {"silhouette": FOUR[0], "ratios": FOUR[1], "rgb": FOUR[2]}


def put_tree(root, names, keys=KEYS):
    for key in keys:
        for name in names:
            put(root / key / name.format(key.rpartition("/")[2]), aligned(key))
    return root


def listed(dataset, *sources, **options):
    return list_tree(list(map(open_source, sources)), dataset_named(dataset), **options)


def read(tree, key, modality="silhouette", dataset="mine"):
    return read_walk(tree.walks[modality][key], MODALITIES[modality], dataset_named(dataset))


@pytest.mark.parametrize(
    ("dataset", "key", "names", "wanted"),
    [
        ("casia-b", KEY, ["{}.pkl"], {"silhouette": "{}.pkl"}),
        ("casia-b*", KEY, FOUR, FROM_FOUR),
        ("ccpg", "000/U0_D0_BG/03_1", FOUR, FROM_FOUR),
        ("gait3d", "0000/camid33_videoid2/seq0", ["{}.pkl"], {"silhouette": "{}.pkl"}),
        ("ou-mvlp", "00001/00/000", ["{}.pkl"], {"silhouette": "{}.pkl"}),
        ("grew", "00001train/00/4XPn5Z28", ["{}.pkl"], {"silhouette": "{}.pkl"}),
        (
            "sustech1k",
            "0000/01-cr-bg/000-far",
            SIXTEEN,
            dict(zip(["pose", "ratios", "rgb", "silhouette"], SIXTEEN[3:7], strict=True)),
        ),
    ],
)
def test_each_dataset_knows_its_files(tmp_path, dataset, key, names, wanted):
    tree = listed(dataset, put_tree(tmp_path, names, [key]))
    view = key.rpartition("/")[2]
    found = {modality: walks[key].name for modality, walks in tree.walks.items()}
    assert found == {m: f"{tmp_path}/{key}/{name.format(view)}" for m, name in wanted.items()}
    assert (len(tree.ignored), tree.faults) == (len(names) - len(wanted), [])
    assert "rgb" not in wanted or tree.walks["rgb"][key].stretched
    np.testing.assert_array_equal(read(tree, key, dataset=dataset), aligned(key))
    np.testing.assert_array_equal(
        SequenceFolder(tmp_path, dataset=dataset)[0]["silhouette"], aligned(key)
    )


def test_grews_masks_stay_as_they_were_published(tmp_path):
    masks = raw_masks(3, (128, 128))[:, ::2, ::2]
    tree = listed("grew", put_pictures(tmp_path / KEY, masks).parents[2])
    np.testing.assert_array_equal(read(tree, KEY, dataset="grew"), masks)
    np.testing.assert_array_equal(SequenceFolder(tmp_path, dataset="grew")[0]["silhouette"], masks)


def test_a_walk_without_its_silhouettes_takes_no_other_file_for_them(tmp_path):
    put_tree(tmp_path, SIXTEEN, KEYS[:1])
    put_tree(tmp_path, SIXTEEN[:3], KEYS[1:2])
    assert list(listed("sustech1k", tmp_path).walks["silhouette"]) == KEYS[:1]


@pytest.mark.parametrize("order", [1, -1])
def test_ccpgs_second_tree_gives_the_rgb_and_its_ratios(tmp_path, order):
    first = put_tree(tmp_path / "first", FOUR)
    second = put_tree(tmp_path / "second", ["{}-aligned-rgbs.pkl", "{}-ratios.pkl"])
    walks = listed("ccpg", *[first, second][::order]).walks
    roots = {modality: found[KEYS[0]].source.path for modality, found in walks.items()}
    assert roots == {"silhouette": first, "rgb": second, "ratios": second}
    assert not walks["rgb"][KEYS[0]].stretched
    assert SequenceFolder(second, dataset="ccpg").prepared(modality="rgb").keys == KEYS


def test_trees_whose_files_have_the_same_names(tmp_path):
    masks = put_tree(tmp_path / "masks", ["{}.pkl"])
    copy = shutil.copytree(masks, tmp_path / "Parts")
    put(copy / KEYS[1] / "090.pkl", aligned("other"))
    tree = listed("mine", masks, copy)
    np.testing.assert_array_equal(read(tree, KEYS[0]), aligned(KEYS[0]))
    with pytest.raises(DataError, match=r"Parts/.*090\.pkl differs from .*masks/.*MODALITY=FOLDER"):
        read(tree, KEYS[1])
    for sources in ([masks, copy], [tmp_path]):
        walks = listed("mine", *sources, files={"parsing": "parts/*"}).walks
        assert {m: found[KEYS[1]].name for m, found in walks.items()} == {
            "silhouette": f"{masks}/{KEYS[1]}/090.pkl",
            "parsing": f"{copy}/{KEYS[1]}/090.pkl",
        }


def test_a_users_own_modality_has_its_name_in_its_files(tmp_path):
    tree = listed("mine", put_tree(tmp_path, ["{}.pkl", "{}-heat.pkl"]), modalities=["heat"])
    assert {m: list(walks) for m, walks in tree.walks.items()} == {"silhouette": KEYS, "heat": KEYS}


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_archives_give_what_their_folder_gives(tmp_path, form):
    for key in KEYS:
        put_pictures(tmp_path / "data/CASIA-B" / key, raw_masks())
    put(tmp_path / "data/SYNTHETIC.txt", b"")
    archive = shutil.make_archive(tmp_path / "all", form, tmp_path / "data")
    tree = listed("casia-b", archive, subjects={"076"})
    assert (list(tree.walks["silhouette"]), tree.synthetic) == (KEYS[2:4], {True})
    assert tree.subjects == {"075", "076", "100"}
    np.testing.assert_array_equal(read(tree, KEYS[2]), transforms.align(raw_masks()))
    assert SequenceFolder(tmp_path / "data").synthetic
    assert is_tree(open_source(archive))
    assert not is_tree(open_source(tmp_path / "data/CASIA-B/075"))


def test_names_are_printable_text_in_one_normal_form(tmp_path):
    put_tree(tmp_path, ["a.pkl"], ["Zoe\u0308 B./day\n1/0.5"])
    assert list(listed("mine", tmp_path).walks["silhouette"]) == ["Zo\u00eb B./day\\n1/0.5"]


def test_a_stamp_changes_with_any_file_of_its_walk(tmp_path):
    def stamps():
        return [walk.stamp for walk in listed("mine", tmp_path).walks["silhouette"].values()]

    for key in KEYS[:2]:
        put_pictures(tmp_path / key, raw_masks(3))
    before = stamps()
    put(tmp_path / KEYS[1] / "2.png", b"other")
    assert [old == new for old, new in zip(before, stamps(), strict=True)] == [True, False]


def test_an_unfinished_file_is_a_fault_unless_its_walk_is_there(tmp_path):
    put_tree(tmp_path, ["{}.pkl"], KEYS[1:])
    tree = listed("mine", put_tree(tmp_path, ["{}.pkl.part"], KEYS[:2]))
    assert [fault.source for fault in tree.faults] == [f"{tmp_path}/{KEYS[0]}/000.pkl.part"]
    assert tree.ignored == [f"{tmp_path}/{KEYS[1]}/090.pkl.part"]


@pytest.mark.parametrize("unpacked", [KEYS, KEYS[:2]])
def test_subjects_that_were_unpacked_into_their_own_folder(tmp_path, unpacked):
    for key in KEYS:
        put(tmp_path / (key[:3] if key in unpacked else "") / key / "a.pkl", aligned(key))
    assert SequenceFolder(tmp_path).keys == KEYS


def test_sustech1ks_first_form_is_read_or_its_extra_level_is_named(tmp_path):
    for key in KEYS:
        put_pictures(tmp_path / key / "Sils_aligned", aligned(key))
        for other in ("Sils_raw", "PCDs_depths"):
            put_pictures(tmp_path / key / other, raw_masks(2))
    with pytest.raises(UsageError, match=r"more levels .* 075/nm-01/000/.*'Sils_aligned/\*'"):
        SequenceFolder(tmp_path, skip_bad=True)
    for options in ({"files": "Sils_aligned/*"}, {"dataset": "sustech1k"}):
        folder = SequenceFolder(tmp_path, **options)
        assert folder.keys == KEYS
        np.testing.assert_array_equal(folder[5]["silhouette"], aligned(KEYS[5]))
    assert prepare_walk(tmp_path / KEYS[5], files="Sils_aligned/*").equal(folder[5]["silhouette"])


def test_an_extra_level_above_the_subjects_is_named(tmp_path):
    halves = [put_tree(tmp_path / "train", ["{}.pkl"], KEYS[:4])]
    halves += [put_tree(tmp_path / "test", ["{}.pkl"], KEYS[4:])]
    with pytest.raises(UsageError, match=re.escape(f"instead, such as {tmp_path}/test.")):
        listed("mine", tmp_path)
    assert list(listed("mine", *halves).walks["silhouette"]) == KEYS


@pytest.mark.parametrize(
    ("names", "views"),
    [
        (FOUR, ["03_1", "10_0"]),
        (SIXTEEN, ["000", "090-near"]),
        (["{}.pkl", "{}-gei.pkl"], ["000", "018"]),
    ],
)
def test_each_suggested_pattern_picks_its_file_in_every_folder(tmp_path, names, views):
    keys = [f"00{n}/0{n}-nm/{view}" for n in (0, 6) for view in views]
    with pytest.raises(UsageError, match="candidates") as error:
        SequenceFolder(put_tree(tmp_path, names, keys))
    suggested = dict(re.findall(r"^    (.*): '(.*)'$", str(error.value), re.M))
    for name in (name for name in names if "Ratios" not in name.title()):
        pattern = suggested[name.format(views[0])]
        walks = listed("mine", tmp_path, files={"silhouette": pattern}).walks["silhouette"]
        assert [walk.name for walk in walks.values()] == [
            f"{tmp_path}/{key}/{name.format(key.rpartition('/')[2])}" for key in keys
        ]


def test_a_listing_keeps_no_object_for_each_picture(tmp_path):
    class Pictures(Source):
        def entries(self, wanted):
            for walk in range(100):
                for frame in range(70):
                    stamp = f"{1_700_000_000 * 10**9 + 7919 * (70 * walk + frame)} " * 2
                    yield SourceEntry(f"{walk:05d}/00/000/{frame:04d}.png", 900 + frame, stamp)

    tracemalloc.start()
    tree = list_tree([Pictures(tmp_path)], None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(walk.files for walk in tree.walks["silhouette"].values()) == 7000
    assert peak < 7000 * 100
