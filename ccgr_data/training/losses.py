"""Losses, for the baselines and for any model's `training_losses`.

Their shapes never depend on the labels, so none waits for the GPU.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from ccgr_data.errors import UsageError

if TYPE_CHECKING:
    from ccgr_data.training.models.declaration import Output
    from ccgr_data.training.recipe import Recipe


def triplet_and_cross_entropy(
    output: "Output", labels: Tensor, recipe: "Recipe", smoothing: float = 0.1
) -> dict[str, Tensor]:
    """The default: the triplet loss on the embeddings, and cross-entropy if there are logits."""
    terms = {"triplet": triplet_loss(output.embeddings, labels, recipe.margin)}
    if (logits := getattr(output, "logits", None)) is not None:
        terms["cross_entropy"] = cross_entropy_loss(logits, labels, recipe.logit_scale, smoothing)
    return terms


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float = 0.2) -> Tensor:
    """The mean of the non-zero terms over all triplets, for each part, averaged over parts.

    `embeddings` are `(N, channels, parts)` or `(N, channels)`. As in the authors' code, an anchor
    counts as one of its own positives. The N^3 terms are never built: with an anchor's negatives
    sorted, those that a positive violates are a prefix.
    """
    parts = torch.atleast_3d(embeddings).permute(2, 0, 1)
    distances = torch.cdist(parts, parts).contiguous()
    same = labels[:, None] == labels
    negatives = distances.masked_fill(same, math.inf).sort().values
    limits = distances + margin
    violated = torch.searchsorted(negatives, limits) * same
    prefix_sums = functional.pad(negatives.cumsum(2), (1, 0))
    terms = violated * limits - prefix_sums.gather(2, violated)
    return (terms.sum((1, 2)) / violated.sum((1, 2)).clamp(min=1)).mean()


def cross_entropy_loss(
    logits: Tensor | None, labels: Tensor, scale: float = 1.0, smoothing: float = 0.1
) -> Tensor:
    """Of scaled logits `(N, classes)` or `(N, classes, parts)`, with smoothed labels."""
    if logits is None:
        raise UsageError("Cross-entropy needs logits. Return Output(embeddings, logits).")
    logits = torch.atleast_3d(logits)
    targets = labels[:, None].expand(-1, logits.shape[2])
    return functional.cross_entropy(logits * scale, targets, label_smoothing=smoothing)


def contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float = 0.01) -> Tensor:
    """Supervised contrastive loss (Khosla et al., 2020) of unit vectors `(N, channels)`."""
    return _anchor_losses(embeddings @ embeddings.T / temperature, labels).mean()


def distance_contrastive_loss(
    embeddings: Tensor, labels: Tensor, temperature: float = 0.01
) -> Tensor:
    """The same on distances between directions, averaged over the anchors that have a loss."""
    directions = functional.normalize(embeddings)
    losses = _anchor_losses(-torch.cdist(directions, directions) / temperature, labels)
    return losses.sum() / (losses > 0).sum().clamp(min=1)


def _anchor_losses(similarities: Tensor, labels: Tensor) -> Tensor:
    """How unlikely each sample finds the others of its subject, among all the others."""
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positives = (labels[:, None] == labels) & ~itself
    likelihoods = similarities.masked_fill(itself, -math.inf).log_softmax(1)
    return -likelihoods.where(positives, 0).sum(1) / positives.sum(1).clamp(min=1)
