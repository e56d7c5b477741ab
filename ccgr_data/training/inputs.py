"""What a model is given, and what it may give back. Training and embedding both go through here."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ccgr_data.errors import UsageError
from ccgr_data.loading import transforms
from ccgr_data.modalities import MODALITIES
from ccgr_data.training.augment import Draws, augment_images, jitter_joints
from ccgr_data.training.devices import send
from ccgr_data.training.models import Declaration, GaitModel, Output
from ccgr_data.training.models.timeline import take_frames

#: Clips, or their lengths, by modality.
ByModality = Mapping[str, Tensor]

# The one modality that is neither an image nor fit for a network as it is stored.
_POSE = "pose"


def prepared(name: str, clips: Tensor, declared: Declaration, draws: Draws | None = None) -> Tensor:
    """A modality's clips as models take them. With `draws`, they are augmented too."""
    modality = MODALITIES[name]
    if name == _POSE:
        poses = clips if declared.raw_pose else transforms.normalize_pose(clips)
        return jitter_joints(poses, draws) if draws else poses
    if not modality.is_image:
        return clips
    cut: Callable[[Tensor], Tensor] = modality.crop  # type: ignore[assignment]
    return augment_images(_scaled(clips), draws, cut) if draws else _scaled(cut(clips))


def without_padding(clips: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The clips at one length: a shorter one starts again, as a short sequence does in a clip."""
    longest = int(lengths.max())
    if int(lengths.min()) < longest:
        clips = take_frames(clips, torch.arange(longest) % lengths[:, None])
    return clips[:, :longest], torch.full_like(lengths, longest)


def as_arguments(values: ByModality) -> Tensor | ByModality:
    """A tensor for one modality, and a dict for several."""
    return next(iter(values.values())) if len(values) == 1 else values


def run_model(
    model: nn.Module, forward: Callable[..., object], clips: ByModality, lengths: ByModality
) -> Output:
    """Call one of the model's methods, and check what it returns."""
    first = next(iter(clips.values()))
    if not isinstance(model, GaitModel):  # those read their lengths on the CPU, to avoid a wait
        lengths = {name: send(own, first.device) for name, own in lengths.items()}
    result = forward(as_arguments(clips), as_arguments(lengths))
    if isinstance(result, Tensor):
        result = Output(result)
    elif type(result) in (tuple, list) and len(result) == 2:  # type: ignore[arg-type]
        result = Output(*result)  # type: ignore[misc]
    embeddings = getattr(result, "embeddings", None) if isinstance(result, tuple) else None
    shape = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else ()
    if len(shape) not in (2, 3) or shape[0] != len(first):
        raise UsageError(
            f"{type(model).__name__} must return embeddings (N, C) or (N, C, parts), or "
            f"Output(embeddings, logits); for N = {len(first)} it returned "
            f"{shape or f'a {type(result).__name__}'}."
        )
    return result  # type: ignore[return-value]


def _scaled(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images.float()
