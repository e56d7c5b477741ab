"""Masks as segmenters save them give the clean walk, or an error that names the file."""

import numpy as np
import pytest
import torch
from matplotlib.image import imsave
from PIL import Image, ImageFilter

from ccgr_data import DataError, transforms
from ccgr_data.interop import prepare_walk
from ccgr_data.sources.alignment import resize_mask
from tests.sources.saving import KEY, READERS, put, put_pictures, raw_masks

MASKS = raw_masks(5)
MASKS[2] = 0  # nobody was found
PERSON = MASKS > 0
CLEAN = transforms.align(np.delete(MASKS, 2, axis=0)).numpy()
PHOTOS = np.random.default_rng(0).integers(0, 256, (*MASKS.shape, 3), np.uint8)
VOC = [
    128 * (index >> bit & 1) + 64 * (bit == 0 and index > 7)
    for index in range(16)
    for bit in range(3)
]


def indexed(labels, **info):
    pictures = [Image.fromarray(frame.astype(np.uint8)) for frame in labels]
    for picture in pictures:
        picture.putpalette(VOC)
        picture.info.update(info)
    return pictures


def coloured(person, background):
    return np.where(PERSON[..., None], person, background).astype(np.uint8)


def with_alpha(colours, alpha=MASKS):
    return np.concatenate([colours, alpha[..., None]], axis=-1)


def with_specks(masks):
    masks = masks.copy()
    masks[:, 1:4, 150:153], masks[:, 117, 35] = 3, 20
    return masks


def blurred(radius):
    return np.array([Image.fromarray(m).filter(ImageFilter.GaussianBlur(radius)) for m in MASKS])


def two_people(first, second):
    labels = PERSON * np.uint8(first)
    labels[3, 30:60, 100:112] = second
    return labels


FORMS = {
    "DAVIS, index 2": indexed(PERSON * 2),
    "VOC, index 15": indexed(PERSON * 15),
    "a palette with a clear background": indexed(PERSON * 4, transparency=0),
    "class 15, with no palette": PERSON * np.uint8(15),
    "16 bits": PERSON * np.uint16(1),
    "a cut-out": with_alpha(coloured(PHOTOS, 0)),
    "a cut-out that keeps the scene": with_alpha(PHOTOS),
    "alpha alone": with_alpha(coloured([255] * 3, [255] * 3)),
    "grey and alpha": with_alpha(np.zeros_like(MASKS)[..., None]),
    "an opaque alpha": with_alpha(coloured([255] * 3, 0), np.full_like(MASKS, 255)),
    "red on black": coloured([255, 0, 0], 0),
    "blue on green": coloured([0, 0, 255], [0, 255, 0]),
    "black on white": 255 - MASKS,
    "a background of 1": np.maximum(MASKS, 1),
    "two faint specks": with_specks(MASKS),
    "two faint specks on white": 255 - with_specks(MASKS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_walk(tmp_path, form):
    put_pictures(tmp_path / KEY, FORMS[form])
    for read in READERS:
        np.testing.assert_array_equal(read(tmp_path), CLEAN, strict=True)
    np.testing.assert_array_equal(prepare_walk(FORMS[form]), CLEAN)


def test_masks_from_imsave(tmp_path):
    for number, mask in enumerate(PERSON):
        imsave(tmp_path / f"{number}.png", mask)
    np.testing.assert_array_equal(prepare_walk(tmp_path), CLEAN)


@pytest.mark.parametrize("name", ["{}.webp", "{}.jpg"])
@pytest.mark.parametrize("form", [MASKS, FORMS["black on white"], FORMS["red on black"]])
def test_lossy_pictures(tmp_path, name, form):
    found = prepare_walk(put_pictures(tmp_path, form, name, quality=75)).numpy()
    assert np.abs(found.astype(int) - CLEAN).mean() < 0.5


@pytest.mark.parametrize("radius", [0.5, 1, 2])
def test_soft_masks_keep_their_greys(tmp_path, radius):
    wanted = transforms.align(np.delete(blurred(radius), 2, axis=0))
    for form in (
        blurred(radius),
        with_specks(blurred(radius)),
        with_alpha(PHOTOS, blurred(radius)),
    ):
        assert torch.equal(prepare_walk(put_pictures(tmp_path, form)), wanted)


def test_faint_noise_everywhere_does_not_move_the_person():
    noisy = np.maximum(MASKS, PHOTOS[..., 0] % 3)
    assert np.abs(prepare_walk(noisy).numpy().astype(int) - CLEAN).max() <= 3


_SHADED = np.broadcast_to(np.linspace(40, 250, 120, dtype=np.uint8)[:, None], MASKS.shape)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (indexed(two_people(1, 2)), r"\d\.png has a second index"),
        (indexed(two_people(2, 1), transparency=0), r"4\.png has a second index"),
        (two_people(255, 128), r"4\.png has a second index"),
        (two_people(15, 1), r"4\.png has a second index"),
        (PHOTOS, r"\d\.png .* a photograph"),
        (PHOTOS[:, :64, :64], r"\d\.png .* a photograph"),
        (coloured(PHOTOS, 0), r"\d\.png .* a photograph"),
        (PERSON * _SHADED, r"\d\.png .* a photograph"),
        ([*MASKS[:3], PHOTOS[0], MASKS[4]], r"4\.png .* a photograph"),
        (np.full((3, 64, 64), 255, np.uint8), "090 shows no person"),
    ],
)
def test_what_is_no_mask_of_one_person_is_named(tmp_path, frames, message):
    put_pictures(tmp_path / KEY, frames)
    for read in READERS:
        with pytest.raises(DataError, match=message):
            read(tmp_path)


def test_masks_are_aligned_only_if_the_person_fills_their_height(tmp_path):
    raw = raw_masks(3, (128, 128))[:, ::2, ::2]
    wanted = transforms.align(raw).numpy()
    for masks in (raw, with_alpha(raw[..., None], raw), wanted, 255 - wanted, wanted[..., 10:54]):
        put(tmp_path / KEY / "090.pkl", masks)
        for read in READERS:
            np.testing.assert_array_equal(read(tmp_path), wanted)
    np.testing.assert_array_equal(prepare_walk(raw, align=False), raw)


def test_silhouettes_and_parsing_are_not_taken_for_each_other():
    classes = PERSON * np.where(np.arange(120) < 50, 5, 19)[:, None].astype(np.uint8)
    for maps in (classes, prepare_walk(classes, modality="parsing")):
        with pytest.raises(DataError, match="as the modality parsing"):
            prepare_walk(maps)
    for masks in (MASKS, MASKS // 255, CLEAN, list(blurred(0.5))):
        with pytest.raises(DataError, match="looks like silhouettes"):
            prepare_walk(masks, modality="parsing")


@pytest.mark.parametrize("shape", [(64, 85), (64, 7), (200, 333), (1, 1)])
def test_masks_are_resized_as_torch_resizes_them(shape):
    mask = PHOTOS[0, :97, :131, 0]
    for mode, nearest in (("bicubic", False), ("nearest-exact", True)):
        wanted = torch.nn.functional.interpolate(
            torch.tensor(mask)[None, None].float(), shape, mode=mode
        )
        found = resize_mask(mask, *shape, nearest=nearest)
        np.testing.assert_allclose(found, wanted[0, 0].clamp(0, 255), atol=0.02)
