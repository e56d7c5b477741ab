"""The four modalities, and what their values mean."""

from collections.abc import Iterable
from typing import Any, Literal, cast, get_args

from numpy.typing import NDArray

from ccgr_data.catalog.names import choose

Modality = Literal["silhouette", "parsing", "pose", "rgb"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)

#: The word for each modality in the download's file names.
FILE_TAGS: dict[str, Modality] = {
    "sil": "silhouette",
    "par": "parsing",
    "pose": "pose",
    "rgb": "rgb",
}

#: A parsing map's grey value is PARSING_STEP x its position in PARSING_CLASSES.
PARSING_STEP = 13
PARSING_CLASSES = (
    "background", "hat", "hair", "glove", "sunglasses", "upper clothes", "dress", "coat", "socks",
    "pants", "torso skin", "scarf", "skirt", "face", "left arm", "right arm", "left leg",
    "right leg", "left shoe", "right shoe",
)  # fmt: skip

#: COCO order.
JOINTS = (
    "nose", "left eye", "right eye", "left ear", "right ear", "left shoulder", "right shoulder",
    "left elbow", "right elbow", "left wrist", "right wrist", "left hip", "right hip", "left knee",
    "right knee", "left ankle", "right ankle",
)  # fmt: skip
BONES = (
    (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10),
    (5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16),
)  # fmt: skip


def joints_of(pose: NDArray[Any]) -> NDArray[Any]:
    """Stored poses as `(T, 17, 3)`, without the download's five box and score columns."""
    return pose.reshape(len(pose), -1)[:, -3 * len(JOINTS) :].reshape(-1, len(JOINTS), 3)


def modality(name: object) -> Modality:
    """The modality with this name, or with this word in the download's file names."""
    return FILE_TAGS.get(str(name)) or cast(Modality, choose("modality", name, MODALITIES))


def modalities_named(texts: Iterable[str] | None) -> list[Modality]:
    """The modalities in an option that may be repeated, or hold several: `["sil,pose"]`."""
    return [modality(name) for text in texts or () for name in text.replace(",", " ").split()]
