"""BiggerGait (NeurIPS 2025): GaitBase heads on the layers of a frozen DINOv2."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data._runtime.extras import require
from ccgr_data._runtime.files import user_path
from ccgr_data.errors import UsageError
from ccgr_data.training.augment import Draws
from ccgr_data.training.losses import triplet_and_cross_entropy
from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import Output
from ccgr_data.training.models.layers import (
    BNNeck,
    ConvNorm,
    PartLinear,
    apply_norm,
    conv,
    strip_pool,
)
from ccgr_data.training.models.mask_branch import MASK_LAYERS, MaskBranch, MaskLearning
from ccgr_data.training.models.renaming import renamed
from ccgr_data.training.models.resnet import (
    OPENGAIT_BLOCK,
    OPENGAIT_HEAD,
    Block,
    block_rules,
    conv_norm,
)
from ccgr_data.training.models.timeline import Timeline

if TYPE_CHECKING:
    from ccgr_data.training.recipe import Recipe

_FORMS = {"grouped": (6, 2), "plain": (12, 12)}  # groups of backbone layers, and heads
_BACKBONES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))  # mean and standard deviation
# The frozen part gives this many values at once: 113 frames of DINOv2-small. That bounds its
# memory, and CUDA's layer_norm is wrong from 2^32 values.
_CHUNK_VALUES = 2**28


class BiggerGaitOutput(NamedTuple):
    embeddings: Tensor
    logits: Tensor
    mask: MaskLearning | None  #: only while the mask branch is learning


def _load_backbone(name: str) -> Any:
    transformers = require("transformers", "transformers")
    place = str(folder) if (folder := user_path(name)).is_dir() else name
    bars = transformers.utils.logging  # a run builds its model several times
    were_shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        if config.model_type not in _BACKBONES:
            raise ValueError(f"its type is {config.model_type}, not {' or '.join(_BACKBONES)}.")
        # On a GPU, transformers would download native kernels, or raise if it is offline.
        backbone = transformers.AutoModel.from_pretrained(
            place, dtype=torch.float32, use_kernels=False
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load the backbone {name!r}. Give a name on Hugging Face or a folder, as "
            f"--model-arg backbone=FOLDER. The cause: {error}"
        ) from None
    finally:
        if were_shown:
            bars.enable_progress_bar()
    return backbone.requires_grad_(False).eval()


def _normalise(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)


class _Projection(nn.Module):
    """From one group of backbone layers to a few channels in 0..1, at twice the resolution."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm2d(inputs, affine=False)
        self.hidden = ConvNorm(
            conv(inputs, hidden, 1, 1, bias=True), nn.BatchNorm2d(hidden, affine=False)
        )
        self.output = conv(hidden, outputs, 1, 1, bias=True)
        self.output_norm = nn.BatchNorm2d(outputs, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.output(functional.gelu(self.hidden(apply_norm(self.input_norm, maps))))
        enlarged = functional.interpolate(maps, scale_factor=2, mode="bilinear")
        # Autocast enlarges in float32, which would double the memory that the result holds.
        return apply_norm(self.output_norm, enlarged).sigmoid().to(maps.dtype)


class _Head(nn.Module):
    """GaitBase, with a stride in its second block only."""

    def __init__(self, channels: list[int], embedding: int, parts: int, classes: int) -> None:
        super().__init__()
        inputs, *stages = channels
        self.parts = parts
        self.stem = conv_norm(inputs, stages[0], 3)
        self.blocks = nn.ModuleList(
            Block(*pair, stride)
            for pair, stride in zip(pairwise([stages[0], *stages]), (1, 2, 1, 1), strict=True)
        )
        self.head = PartLinear(parts, stages[-1], embedding)
        self.neck = BNNeck(parts, embedding, classes)

    def forward(self, frames: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        frames = self.stem.relu(frames)
        for block in self.blocks:
            frames = block(frames, timeline)
        embeddings = self.head(strip_pool(timeline.max(frames), self.parts))
        return embeddings, self.neck(embeddings)


def _take_saved_projection_width(
    model: "BiggerGait", weights: Mapping[str, Any], prefix: str, *_: object
) -> None:
    """Runs of release 0.3.0 have DINOv2-small's projection width, whatever their backbone."""
    [old_width] = model.scaled(192)
    if len(weights.get(f"{prefix}projections.0.hidden.0.bias", ())) == old_width:
        for key, tensor in model.projections.state_dict(keep_vars=True).items():
            saved = weights.get(f"{prefix}projections.{key}", tensor)
            if saved.shape != tensor.shape and re.search(r"\.(hidden|output\.weight)", key):
                tensor.data = torch.empty_like(saved, device=tensor.device)


class BiggerGait(GaitModel):
    """Takes RGB clips `(N, T, 3, H, W)` in 0..1, and resizes them to the backbone's patches.

    `form` is "grouped" or "plain". `backbone` is a name on Hugging Face, or a folder. The mask
    branch is read from the file `mask`, or else learns from the first `mask_steps` batches.
    """

    declaration = replace(
        BASELINE,
        modalities=("rgb",),
        unsaved=("backbone",),
        gathered=("mask",),
        recipe={
            "batch": (8, 4),
            "ordered": False,
            "rgb_size": (256, 128),
            "rgb_fit": "frame",
            "augment": True,
            "logit_scale": 16.0,
            "steps": 30_000,
            "drops": (15_000, 25_000),
        },
        longest=250,
    )
    opengait_prefix = "Gait_Net."
    imagenet: Tensor

    def __init__(
        self,
        classes: int,
        width: float = 1.0,
        form: str = "grouped",
        backbone: str = "facebook/dinov2-small",
        mask: str | None = None,
        mask_steps: int = 500,
        patch_rows: int = 32,
    ) -> None:
        super().__init__(width)
        if form not in _FORMS:
            raise UsageError(f"form is {' or '.join(_FORMS)}; got {form!r}.")
        if not (isinstance(patch_rows, int) and 2 <= patch_rows <= 128 and patch_rows % 2 == 0):
            raise UsageError(f"patch_rows is an even number from 2 to 128; got {patch_rows!r}.")
        if not (isinstance(mask_steps, int) and mask_steps >= 0):
            raise UsageError(f"mask_steps is a whole number, 0 or more; got {mask_steps!r}.")
        groups, heads = _FORMS[form]
        self.backbone, self.grid = _load_backbone(str(backbone)), (patch_rows, patch_rows // 2)
        layers, size = self.backbone.config.num_hidden_layers, self.backbone.config.hidden_size
        if layers % groups:
            raise UsageError(
                f"The {form} form needs a multiple of {groups} layers; {backbone} has {layers}."
            )
        hidden, embedding, *channels = self.scaled(size // 2, 256, 16, 64, 128, 256, 512)
        self.register_buffer("imagenet", torch.tensor(_IMAGENET)[..., None, None], persistent=False)
        self.mask = MaskBranch(size, mask, mask_steps)
        self.projections = nn.ModuleList(
            _Projection(layers // groups * size, hidden, channels[0]) for _ in range(groups)
        )
        self.heads = nn.ModuleList(
            _Head(channels, embedding, patch_rows, classes) for _ in range(heads)
        )
        self.register_load_state_dict_pre_hook(_take_saved_projection_width)

    def recomputed_layers(self) -> list[nn.Module]:
        return [*self.projections, *self.heads]

    def pictures(self) -> dict[str, Tensor]:
        return {} if (picture := self.mask.picture()) is None else {"masks": picture}

    def train(self, mode: bool = True) -> "BiggerGait":
        super().train(mode)
        self.backbone.eval()
        return self

    def allows_filler(self) -> bool:
        return False  # a frame costs the backbone more than a new shape costs cuDNN

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if clips.ndim != 5 or clips.shape[2] != 3 or not clips.is_floating_point():
            raise UsageError(
                "BiggerGait takes float RGB clips (N, T, 3, H, W) in 0..1; got "
                f"{clips.dtype} {tuple(clips.shape)}."
            )
        return clips.transpose(1, 2), lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> BiggerGaitOutput:  # type: ignore[override]
        if self.training:  # BatchNorm and the mask branch need the whole batch at once
            groups, learning = self._project(frames)
        else:
            projected = [self._project(chunk)[0] for chunk in self._chunks(frames)]
            groups, learning = [torch.cat(maps) for maps in zip(*projected, strict=True)], None
        groups_per_head = len(self.projections) // len(self.heads)
        outputs = [
            self.heads[group // groups_per_head](maps, timeline)
            for group, maps in enumerate(groups)
        ]
        embeddings, logits = (torch.cat(parts, 2) for parts in zip(*outputs, strict=True))
        return BiggerGaitOutput(embeddings, logits, learning)

    @torch.no_grad()
    def masks(self, frames: Tensor) -> Tensor:
        """Where the person is in frames `(F, 3, H, W)`: booleans `(F, rows, columns)`."""
        if self.training:
            raise UsageError("Call model.eval() first, or these frames would train the mask.")
        return torch.cat([self.mask(self._tokens(c)[0], c)[0][:, 0] for c in self._chunks(frames)])

    @torch.no_grad()
    def layer_outputs(self, frames: Tensor) -> list[Tensor]:
        """Each backbone layer's patch tokens, `(F, rows, columns, C)`."""
        (rows, columns), patch = self.grid, self.backbone.config.patch_size
        mean, deviation = self.imagenet
        pixels = functional.interpolate(
            (frames - mean) / deviation, (rows * patch, columns * patch), mode="bilinear"
        )
        layers = self.backbone(pixels, output_hidden_states=True).hidden_states[1:]
        # The class token, and any registers, come before the patches.
        return [tokens[:, -rows * columns :].unflatten(1, self.grid) for tokens in layers]

    def _chunks(self, frames: Tensor) -> tuple[Tensor, ...]:
        config = self.backbone.config
        values = math.prod(self.grid) * config.num_hidden_layers * config.hidden_size
        return frames.split(max(1, _CHUNK_VALUES // values))

    def _tokens(self, frames: Tensor) -> list[Tensor]:
        """Normalised tokens `(F, rows, columns, C)`: the last layer's, and then each group's."""
        layers = self.layer_outputs(frames)
        groups = _normalise(torch.cat(layers, 3)).chunk(len(self.projections), 3)
        return [_normalise(layers[-1]), *(group.contiguous() for group in groups)]

    def _project(self, frames: Tensor) -> tuple[list[Tensor], MaskLearning | None]:
        """Each group's masked maps."""
        pieces = list(zip(*map(self._tokens, self._chunks(frames)), strict=True))
        # Popping frees each group's pieces as soon as they are joined.
        mask, learning = self.mask(torch.cat(pieces.pop(0)), frames)
        mask = mask.repeat_interleave(2, 2).repeat_interleave(2, 3)
        maps = [layer(torch.cat(pieces.pop(0)).movedim(3, 1)) * mask for layer in self.projections]
        return maps, learning

    def augment(self, clips: Tensor, lengths: Tensor, draws: Draws) -> Tensor:
        return clips.flip(-1).where(draws.uniform(1, 1, 1, 1) < 0.5, clips)

    def training_losses(
        self, output: BiggerGaitOutput, labels: Tensor, recipe: "Recipe"
    ) -> dict[str, Tensor]:
        terms = triplet_and_cross_entropy(Output(output.embeddings, output.logits), labels, recipe)
        if output.mask is None:
            return terms
        self.mask.finish_step(output.mask)
        return {**terms, "mask": output.mask.loss}

    def opengait_weights(self) -> dict[str, Tensor]:
        self.mask.choose_channel()
        rules = {f"mask.{name}": f"Mask_Branch.{name}" for name in MASK_LAYERS}
        places = {"input_norm": 0, "hidden.0": 1, "hidden.1": 2, "output": 4, "output_norm": 6}
        for group in range(len(self.projections)):
            for ours, place in places.items():
                rules[f"projections.{group}.{ours}"] = f"HumanSpace_Conv.{group}.{place}"
        first, later = "pre_rgb.forward_block", "post_backbone.forward_block"
        head = {"stem.0": f"{first}.conv1.conv", "stem.1": f"{first}.bn1"}
        for block, stage in enumerate((first, later, later, later)):
            head |= block_rules(block, f"{stage}.layer{block + 1}.0", OPENGAIT_BLOCK)
        for number in range(len(self.heads)):
            for ours, theirs in (head | OPENGAIT_HEAD).items():
                rules[f"heads.{number}.{ours}"] = f"Gait_Net.real_gait.{number}.{theirs}"
        return renamed(self, rules)

    @staticmethod
    def opengait_arguments(weights: Mapping[str, Tensor]) -> dict[str, object]:
        """The constructor's arguments that a checkpoint of OpenGait's implies."""
        groups, heads = (
            1 + max(map(int, re.findall(rf"{name}\.(\d+)\.", " ".join(weights))), default=0)
            for name in ("HumanSpace_Conv", "real_gait")
        )
        form = "grouped" if groups <= _FORMS["grouped"][0] else "plain"
        if groups > _FORMS[form][0] or heads > _FORMS[form][1]:
            raise UsageError(
                f"This BiggerGait has {groups} groups and {heads} heads. The known forms have "
                "6 groups and 2 heads, or 12 of each."
            )
        return {"form": form, "mask": None, "mask_steps": 0}

    def used_opengait_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """OpenGait's files repeat each head for its groups, and hold the frozen backbone too."""
        for key, ours in self.backbone.state_dict().items():
            theirs = weights.get(f"Backbone.{key}", ours)
            if theirs.shape != ours.shape or not torch.allclose(theirs.to(ours), ours, 1e-2, 1e-3):
                raise UsageError(
                    f"The checkpoint's backbone differs from {self.backbone.name_or_path} in "
                    f"{key}. Name the one that it was trained on: --model-arg backbone=NAME."
                )
        return {key: weights[key] for key in self.opengait_weights() if key in weights}
