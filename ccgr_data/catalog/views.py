"""The 33 cameras, in five layers."""

from pydantic import Field

from ccgr_data._runtime.names import Record, unknown


class View(Record):
    """One camera."""

    name: str
    layer: int = Field(ge=1, le=5)
    pitch: int = Field(description="Degrees below the horizontal.")
    angle: float | None = Field(description="Degrees round the walker; 0 shows the back.")
    folder: str = Field(description="The view's folder in the download.")
    number: int = Field(description="Position in catalog order, from 0.")


# Layer, pitch, angles, and the download's folder suffix, which is not the layer.
_LAYERS = ((1, 5, 9, 3), (2, 30, 9, 2), (3, 55, 9, 1), (4, 75, 5, 4))
_RING = [
    (layer, pitch, 180 * step / (count - 1), suffix)
    for layer, pitch, count, suffix in _LAYERS
    for step in range(count)
]

# This order is part of the store format.
VIEWS = (
    *(
        View(
            name=f"L{layer}-{int(angle):03d}",
            layer=layer,
            pitch=pitch,
            angle=angle,
            folder=f"{angle:g}_{suffix}".replace(".", "_") + ".avi",
            number=number,
        )
        for number, (layer, pitch, angle, suffix) in enumerate(_RING)
    ),
    View(name="overhead", layer=5, pitch=90, angle=None, folder="over.avi", number=len(_RING)),
)


def _spelling(name: object) -> str:
    return str(name).strip().lower().removesuffix(".avi")


_VIEWS = {_spelling(name): view for view in VIEWS for name in (view.name, view.folder)}


def view(name: object) -> View:
    """The view with this name or download folder (`.avi` is optional), in any letter case."""
    if (found := _VIEWS.get(_spelling(name))) is None:
        raise unknown("view", name, [name for v in VIEWS for name in (v.name, v.folder)])
    return found
