"""BiggerGait's mask branch, which tells the person's patches from the background's."""

import math
import pickle
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccgr_data._runtime.files import user_path
from ccgr_data.errors import UsageError
from ccgr_data.training.models.layers import apply_norm
from ccgr_data.training.models.renaming import renamed

#: The layers that make the mask, without the decoder.
MASK_LAYERS = ("bn_s", "down_sampling")

_BLACK = 15 / 255  # a lossy codec leaves the padding a little above 0
_PERSONS_SHARE = 0.75  # of the frame's middle, at least. A good mask covers about 0.9.
_SHOWN = 8  # frames in the picture


class MaskLearning(NamedTuple):
    loss: Tensor
    middle: Tensor  #: the share of the frames' middle that the mask covers


def _mean_over(cells: Tensor, values: Tensor) -> Tensor:
    """The mean over frames of each frame's mean on its chosen cells."""
    return ((values * cells).sum((1, 2)) / cells.sum((1, 2)).clamp(min=1)).mean()


def _middle_of(maps: Tensor) -> Tensor:
    """Where the torso is: rows 8 to 19 of 32, and columns 6 to 9 of 16."""
    rows, columns = maps.shape[-2:]
    bottom, right = math.ceil(rows * 5 / 8), math.ceil(columns * 5 / 8)
    return maps[..., rows // 4 : bottom, columns * 3 // 8 : right]


class MaskBranch(nn.Module):
    """Finds the person's patches, as channel 1 of an autoencoder with two channels.

    The layers have OpenGait's names, which its mask files use.
    """

    def __init__(self, channels: int, file: str | None, steps: int) -> None:
        super().__init__()
        self.bn_s = nn.BatchNorm1d(channels, affine=False)
        self.down_sampling = nn.Linear(channels, 2)
        self.up_sampling = nn.Linear(2, channels)
        # From zero, the loss on the border tends to make channel 1 the person.
        for weight in self.parameters():
            nn.init.zeros_(weight)
        # None: the file is still to be read. That waits for the first use, so that a checkpoint,
        # which has the weights, opens without the file.
        self.file, self.steps_left = file, None if file else steps
        self._middle: float | None = None  # from the last learning step until `choose_channel`
        self._shown: tuple[Tensor, Tensor] | None = None

    def get_extra_state(self) -> int | dict[str, float] | None:
        return self.steps_left if self._middle is None else {"middle": self._middle}

    def set_extra_state(self, state: int | dict[str, float] | None) -> None:
        if isinstance(state, dict):
            self.steps_left, self._middle = 0, state["middle"]
        else:
            self.steps_left, self._middle = state, None

    @torch.compiler.disable  # type: ignore[untyped-decorator,misc]
    def forward(self, tokens: Tensor, frames: Tensor) -> tuple[Tensor, MaskLearning | None]:
        """The mask `(F, 1, rows, columns)` of tokens `(F, rows, columns, C)`."""
        if self.steps_left is None:
            self._read_file()
        self.choose_channel()
        features = apply_norm(self.bn_s, tokens.flatten(0, 2)).view(tokens.shape)
        logits = self.down_sampling(features)
        mask = (logits[..., 1] >= logits[..., 0])[:, None]
        if self.training:
            shown = slice(None, None, math.ceil(len(frames) / _SHOWN))
            self._shown = frames[shown].detach().clone(), mask[shown].clone()
        if not (self.training and self.steps_left):
            return mask, None
        self.steps_left -= 1
        loss = self._loss(logits.float().softmax(-1), tokens, frames)
        return mask, MaskLearning(loss, _middle_of(mask).float().mean())

    def finish_step(self, learning: MaskLearning) -> None:
        """Take the step's figures over all ranks, so that all will choose the same channel."""
        if self.steps_left == 0:
            self._middle = float(learning.middle)

    @torch.no_grad()
    def choose_channel(self) -> None:
        """Once the branch has learned, put the channel that covers the frame's middle second."""
        if self._middle is None:
            return
        if max(self._middle, 1 - self._middle) < _PERSONS_SHARE:
            raise UsageError(
                "BiggerGait's mask has not found the person, who should cover at least "
                f"{_PERSONS_SHARE:.0%} of the frames' middle; its two channels cover "
                f"{self._middle:.0%} and {1 - self._middle:.0%}. Look at masks.png in the run's "
                "folder. Start a run with OpenGait's mask (--model-arg mask=FILE), or with none "
                "(--model-arg mask_steps=0)."
            )
        if self._middle < 0.5:
            for weight in self.down_sampling.parameters():
                weight.copy_(weight.flip(0))
            self.up_sampling.weight.copy_(self.up_sampling.weight.flip(1))
        self._middle = None

    def picture(self) -> Tensor | None:
        """Frames of the latest training batch, above what the mask keeps of them."""
        if self._shown is None:
            return None
        frames, masks = self._shown
        kept = frames * functional.interpolate(masks.float(), frames.shape[2:])
        return torch.cat(torch.cat([frames, kept], 2).unbind(), 2)

    def _loss(self, shares: Tensor, tokens: Tensor, frames: Tensor) -> Tensor:
        """Reconstruct the picture's tokens, and keep the person off its border and its padding."""
        lit = functional.adaptive_avg_pool2d(frames, (tokens.shape[1], tokens.shape[2])) > _BLACK
        picture = lit.any((1, 3))[:, :, None] & lit.any((1, 2))[:, None]
        near_outside = functional.max_pool2d(functional.pad(~picture, [1] * 4, value=1) * 1.0, 3, 1)
        errors, person = (self.up_sampling(shares) - tokens).square().mean(-1), shares[..., 1]
        # With more weight on the padding, the mask grows to cover the whole picture.
        return (
            _mean_over(picture, errors)
            + 0.02 * _mean_over(picture * near_outside, person)
            + 0.002 * _mean_over(~picture, person)
        )

    def _read_file(self) -> None:
        fault = f"Cannot take a mask branch from {self.file}"
        try:
            contents = torch.load(user_path(str(self.file)), "cpu", weights_only=True)
        except OSError as error:
            raise UsageError(f"{fault}: {error.strerror}.") from None
        except (EOFError, KeyError, RuntimeError, pickle.UnpicklingError):
            contents = None
        if not (isinstance(contents, dict) and isinstance(contents.get("model"), dict)):
            raise UsageError(f"{fault}: it is not OpenGait's mask file, or one of its checkpoints.")
        found = {key.removeprefix("Mask_Branch."): w for key, w in contents["model"].items()}
        for key, weight in renamed(self, {name: name for name in MASK_LAYERS}).items():
            if getattr(found.get(key), "shape", None) != weight.shape:
                raise UsageError(f"{fault}: it has no {key} of shape {tuple(weight.shape)}.")
            weight.copy_(found[key])
        self.steps_left = 0
