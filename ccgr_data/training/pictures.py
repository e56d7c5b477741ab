"""The pictures that a model draws of its own training, for a run's folder."""

from io import BytesIO

from PIL import Image
from torch import nn

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import method_of


def pictures_of(model: nn.Module) -> dict[str, bytes]:
    """PNG files by name, from the model's `pictures()`: RGB tensors `(3, H, W)` in 0..1."""
    draw, files = method_of(model, "pictures"), {}
    for name, picture in draw().items() if draw else ():
        if not (name.isidentifier() and picture.ndim == 3 and len(picture) == 3):
            raise UsageError(
                "pictures() returns tensors (3, H, W) by plain names, such as masks; got "
                f"{tuple(picture.shape)} for {name!r}."
            )
        pixels, file = (picture.detach().clamp(0, 1) * 255).round().byte(), BytesIO()
        Image.fromarray(pixels.movedim(0, 2).cpu().numpy()).save(file, "PNG")
        files[f"{name}.png"] = file.getvalue()
    return files
