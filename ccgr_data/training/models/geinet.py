"""GEINet (Shiraga et al., ICB 2016). The CCGR authors released no code for it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn import functional

from ccgr_data.training.losses import cross_entropy_loss
from ccgr_data.training.models.base import BASELINE, GaitModel
from ccgr_data.training.models.declaration import ADAM, Output
from ccgr_data.training.models.layers import check_frame
from ccgr_data.training.models.timeline import Timeline

if TYPE_CHECKING:
    from ccgr_data.training.recipe import Recipe


def _normalised(maps: Tensor) -> Tensor:
    """Local response normalisation, in float32 since the squares would overflow float16."""
    return functional.local_response_norm(maps.float(), 5).to(maps.dtype)


class GEINet(GaitModel):
    """Two convolutions on the gait energy image: the mean of a clip's frames."""

    declaration = replace(
        BASELINE,
        modalities=("silhouette",),
        recipe={**ADAM, "ordered": False, "logit_scale": 1.0},
        mini_recipe={"steps": 80_000},
    )

    def __init__(self, classes: int, width: float = 1.0, height: int = 64) -> None:
        super().__init__(width)
        small, large, embedding = self.scaled(18, 45, 1024)
        self.frame = (height, height * 44 // 64)
        rows, columns = (((side - 6) // 2 - 1) // 2 for side in self.frame)
        self.first = nn.Conv2d(1, small, 7)
        self.second = nn.Conv2d(small, large, 5, padding=2)
        self.head = nn.Linear(large * rows * columns, embedding)
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(embedding, classes)
        for layer in (self.first, self.second, self.head, self.classifier):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def arrange(self, clips: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_frame(self, clips, self.frame)
        return clips[:, None], lengths

    def encode(self, frames: Tensor, timeline: Timeline) -> Output:
        maps = _normalised(functional.max_pool2d(self.first(timeline.mean(frames)).relu(), 2))
        maps = _normalised(functional.max_pool2d(self.second(maps).relu(), 3, 2))
        embeddings = self.head(maps.flatten(1))
        return Output(embeddings, self.classifier(self.dropout(embeddings.relu())))

    def training_losses(
        self, output: Output, labels: Tensor, recipe: "Recipe"
    ) -> dict[str, Tensor]:
        loss = cross_entropy_loss(output.logits, labels, recipe.logit_scale, smoothing=0)
        return {"cross_entropy": loss}
