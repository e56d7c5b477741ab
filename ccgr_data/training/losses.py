"""The baselines' losses. Their shapes never depend on the labels, so none waits for the GPU."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float = 0.2) -> Tensor:
    """The mean of the non-zero terms over all triplets, for each part, averaged over parts.

    As in the authors' code, an anchor counts as one of its own positives. The N^3 terms are never
    built: with an anchor's negatives sorted, those that a positive violates are a prefix.
    """
    parts = embeddings.permute(2, 0, 1)
    distances = torch.cdist(parts, parts).contiguous()
    same = labels[:, None] == labels
    negatives = distances.masked_fill(same, math.inf).sort().values
    reach = distances + margin
    violated = torch.searchsorted(negatives, reach) * same
    prefix_sums = functional.pad(negatives.cumsum(2), (1, 0))
    terms = violated * reach - prefix_sums.gather(2, violated)
    return (terms.sum((1, 2)) / violated.sum((1, 2)).clamp(min=1)).mean()


def cross_entropy_loss(logits: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Cross-entropy of each part's scaled logits `(N, classes, parts)`, with smoothed labels."""
    targets = labels[:, None].expand(-1, logits.shape[2])
    return functional.cross_entropy(logits * scale, targets, label_smoothing=0.1)


def contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float = 0.01) -> Tensor:
    """Supervised contrastive loss (Khosla et al., 2020) of unit vectors `(N, channels)`."""
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    similarities = (embeddings @ embeddings.T / temperature).masked_fill(itself, -math.inf)
    positives = (labels[:, None] == labels) & ~itself
    likelihoods = similarities.log_softmax(1).where(positives, 0).sum(1)
    return -(likelihoods / positives.sum(1).clamp(min=1)).mean()
