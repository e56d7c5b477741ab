"""Models as users write them: plain modules that know nothing of padding or ranks."""

import torch
from torch import nn

from ccgr_data.training import Declaration, Output, losses


class Mine(nn.Module):
    def __init__(self, classes, size=8):
        super().__init__()
        self.images, self.joints = nn.Linear(64, size), nn.Linear(51, size)
        self.classifier, self.idle = nn.Linear(size, classes), nn.Linear(1, 1)

    def forward(self, clips, lengths):
        assert clips["silhouette"].shape[2:] == (64, 44) and clips["silhouette"].max() <= 1
        assert (lengths["pose"] == clips["pose"].shape[1]).all()
        frames = self.images(clips["silhouette"].mean(3)) + self.joints(clips["pose"].flatten(2))
        embeddings = frames.relu().mean(1)
        return Output(embeddings, self.classifier(embeddings))


class Colours(nn.Module):
    """Takes RGB, has no classifier, and brings a loss that has weights."""

    declaration = Declaration(modalities=("rgb",), metric="cosine")

    def __init__(self, classes):
        super().__init__()
        self.embed = nn.Linear(3, 4)
        self.centres = nn.Parameter(torch.randn(classes, 4))

    def forward(self, clips, lengths):
        return self.embed(clips.mean((1, 3, 4)))

    def training_losses(self, output, labels, recipe):
        centre = (output.embeddings - self.centres[labels]).square().mean()
        return {"triplet": losses.triplet_loss(output.embeddings, labels), "centre": centre}


class Frames(nn.Module):
    """Forgets to pool over time."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, clips, lengths):
        return clips.flatten(0, 1) * self.scale
