"""Each loss against its definition, written out term by term."""

import pytest
import torch

from ccgr_data.training.losses import (
    contrastive_loss,
    cross_entropy_loss,
    distance_contrastive_loss,
    triplet_loss,
)


def same_value_and_gradient(ours, plain, given):
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, given) for loss in (ours, plain)))


@pytest.mark.parametrize("seed", range(6))
def test_triplet_loss_is_the_mean_of_the_non_zero_terms(seed):
    torch.manual_seed(seed)
    count = 8 + 6 * seed  # torch.cdist changes its method above 25
    embeddings = (torch.randn(count, 5, 3, dtype=torch.float64) / 4).requires_grad_()
    labels = torch.randint(4, (count,))
    same = labels[:, None] == labels
    means = []
    for part in embeddings.unbind(2):
        distances = (part[:, None] - part).norm(dim=2)
        terms = (distances[:, :, None] - distances[:, None] + 0.2)[
            same[:, :, None] & ~same[:, None]
        ]
        means.append(terms[terms > 0].mean())
    same_value_and_gradient(triplet_loss(embeddings, labels), sum(means) / 3, embeddings)


@pytest.mark.parametrize(("gap", "expected"), [(0.0, 0.2), (5.0, 0.0)])
def test_triplet_loss_of_identical_sequences_has_a_finite_gradient(gap, expected):
    labels = torch.arange(32) // 16
    embeddings = (gap * labels[:, None, None].expand(-1, 4, 2)).requires_grad_()
    loss = triplet_loss(embeddings, labels)
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    assert embeddings.grad.isfinite().all()


def test_cross_entropy_is_scaled_smoothed_and_averaged_over_parts():
    logits = torch.randn(4, 5, 3, generator=torch.manual_seed(0), requires_grad=True)
    labels = torch.tensor([0, 4, 2, 2])
    targets = 0.9 * torch.eye(5)[labels] + 0.1 / 5
    plain = -((16 * logits).log_softmax(1) * targets[:, :, None]).sum(1).mean()
    same_value_and_gradient(cross_entropy_loss(logits, labels, 16), plain, logits)


def test_the_contrastive_loss_on_distances_leaves_out_anchors_with_no_positive():
    points = torch.randn(5, 4, dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()
    labels, unit = torch.tensor([0, 1, 0, 1, 2]), points / points.norm(dim=1, keepdim=True)
    plain = 0
    for anchor, positive in ((0, 2), (1, 3), (2, 0), (3, 1)):
        logits = {i: -(unit[anchor] - unit[i]).norm() / 0.5 for i in range(5) if i != anchor}
        plain += (torch.stack(list(logits.values())).logsumexp(0) - logits[positive]) / 4
    ours = distance_contrastive_loss(points, labels, temperature=0.5)
    same_value_and_gradient(ours, plain, points)


def test_contrastive_loss_follows_its_paper():
    points = torch.randn(6, 4, dtype=torch.float64, generator=torch.manual_seed(0))
    points = (points / points.norm(dim=1, keepdim=True)).requires_grad_()
    labels = torch.tensor([0, 1, 0, 1, 1, 0])
    plain = 0
    for anchor in range(6):
        weights = {i: (points[anchor] @ points[i] / 0.01).exp() for i in range(6) if i != anchor}
        positives = [weight for i, weight in weights.items() if labels[i] == labels[anchor]]
        plain -= sum((p / sum(weights.values())).log() for p in positives) / len(positives) / 6
    same_value_and_gradient(contrastive_loss(points, labels), plain, points)
