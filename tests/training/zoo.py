"""Awkward models, as researchers write them, and the plain loop that `train` must agree with."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ccgr_data import CCGR, Frames, transforms
from ccgr_data.training import Declaration, Output, Recipe, losses
from ccgr_data.training.seeding import batch_seed

STEPS, RATE = 4, 0.05


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def plain_loop(network, root, subjects, accumulate=1, clip_norm=0.0):
    ds = CCGR(root, subjects=subjects, frames=Frames(3, ordered=True))
    batches = enumerate(ds.identity_batches(2, 2))
    seed_all(0)
    model = network(len(subjects))
    model.train()
    if hasattr(model, "configure_optimizer"):
        optimizer, scheduler = model.plain_optimizer()
    else:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer, scheduler = torch.optim.SGD(weights, RATE, 0.9, weight_decay=model.decay), None
    scheduler = scheduler or torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.1 ** (n >= 3))
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(accumulate):
            number, batch = next(batches)
            seed_all(batch_seed(0, number, rank=0))
            clips = transforms.crop(batch["silhouette"]) / 255
            (model.plain_loss(clips, batch) / accumulate).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        scheduler.step()
    return model


def recipe_for(network, **changes):
    values = {"batch": (2, 2), "frames": 3, "steps": STEPS, "drops": [3], "lr": RATE}
    return Recipe.paper(network, weight_decay=network.decay, **values | changes)


class Base(nn.Module):
    """Each animal changes one thing. `plain_loss` is how its author's own loop would call it."""

    decay = 5e-4
    #: False if each rank has its own batch statistics or random numbers, as in any plain loop.
    same_on_two_ranks = True

    def __init__(self, classes):
        super().__init__()
        self.stem, self.middle = nn.Linear(64, 6), self.make_middle()
        self.classifier = nn.Linear(6, classes)

    def make_middle(self):
        return nn.Linear(6, 6)

    def features(self, clips):
        return self.stem(8 * (clips.mean(3) - 0.5))

    def mix(self, frames):
        return self.middle(frames)

    def forward(self, clips):
        embeddings = self.mix(self.features(clips)).mean(1)
        return Output(embeddings, self.classifier(embeddings))

    def plain_loss(self, clips, batch):
        return self.usual_loss(self(clips), batch["label"])

    @staticmethod
    def usual_loss(output, labels):
        entropy = losses.cross_entropy_loss(output.logits, labels)
        return losses.triplet_loss(output.embeddings, labels) + entropy


class WithNorm(Base):
    same_on_two_ranks = False

    def make_middle(self):
        return nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6))

    def mix(self, frames):
        return self.middle(frames.mT).mT


class FreezesNormInTrain(WithNorm):
    same_on_two_ranks = True

    def train(self, mode=True):
        super().train(mode)
        self.middle[1].eval()
        return self


class ArrivesInEvalMode(WithNorm):
    def make_middle(self):
        return super().make_middle().eval().requires_grad_(False)


class WeightNorm(WithNorm):
    def make_middle(self):
        return nn.Sequential(nn.utils.weight_norm(nn.Conv1d(6, 6, 1)), nn.BatchNorm1d(6))


class SpectralNorm(WithNorm):
    def make_middle(self):
        layer = nn.utils.parametrizations.spectral_norm(nn.Conv1d(6, 6, 1))
        return nn.Sequential(layer, nn.BatchNorm1d(6))


class NormWithActivation(WithNorm):
    class Layer(nn.BatchNorm1d):
        def forward(self, frames):
            return super().forward(frames).relu()

    def make_middle(self):
        return nn.Sequential(nn.Conv1d(6, 6, 1), self.Layer(6))


class LoRA(Base):
    """Merges its adapter into the frozen weight in eval mode, and takes it out again to train."""

    def __init__(self, classes):
        super().__init__(classes)
        self.middle.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.middle.weight.data += (-1 if mode else 1) * self.up @ self.down
            self.merged = not mode
        return super().train(mode)

    def mix(self, frames):
        return self.middle(frames) + (0 if self.merged else frames @ (self.up @ self.down).T)


class BFloat16(Base):
    same_on_two_ranks = False  # each rank rounds its own gradient

    def make_middle(self):
        return nn.Linear(6, 6, dtype=torch.bfloat16)

    def mix(self, frames):
        return self.middle(frames.bfloat16()).float()


class Complex(Base):
    def make_middle(self):
        return nn.Linear(6, 6, dtype=torch.cfloat)

    def mix(self, frames):
        return self.middle(frames.cfloat()).abs()


class SparseLookup(Base):
    """Also reads the view from `batch`."""

    decay = 0.0

    def make_middle(self):
        return nn.Embedding(33, 6, sparse=True)

    def forward(self, clips, batch):
        embeddings = self.features(clips).mean(1) + self.middle(batch["view_id"])
        return Output(embeddings, self.classifier(embeddings))

    def plain_loss(self, clips, batch):
        return self.usual_loss(self(clips, batch), batch["label"])


class SparseOptimizer(SparseLookup):
    def configure_optimizer(self, recipe):
        return self.plain_optimizer()[0]

    def plain_optimizer(self):
        return torch.optim.SGD(self.parameters(), RATE), None


class SparseWeight(Base):
    def make_middle(self):
        return nn.ParameterList([torch.eye(6).to_sparse()])

    def mix(self, frames):
        return torch.sparse.mm(self.middle[0], frames.flatten(0, 1).T).T.view(frames.shape)


class Lazy(Base):
    def make_middle(self):
        return nn.LazyLinear(6)


class ExtraState(Base):
    def __init__(self, classes):
        super().__init__(classes)
        self.calls = 0

    def mix(self, frames):
        self.calls += self.training
        return self.middle(frames) * (1 + self.calls / 10)

    def get_extra_state(self):
        return {"calls": np.array([self.calls]), "kinds": {"a": (1, None)}}

    def set_extra_state(self, state):
        self.calls = int(state["calls"][0])


class Quantized(Base):
    """Its observer starts empty, and also learns in eval mode."""

    same_on_two_ranks = False

    def make_middle(self):
        options = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "ch_axis": 2}
        return FakeQuantize(MovingAveragePerChannelMinMaxObserver, -128, 127, **options)


class Masks(Base):
    def __init__(self, classes):
        super().__init__(classes)
        self.register_buffer("bias", torch.tensor([0, 0, 0, 0, 0, -math.inf]))

    def mix(self, frames):
        scores = self.middle(frames).masked_fill(torch.arange(6) == 0, -1e9) + self.bias
        return frames * scores.softmax(2)


class Reentrant(Base):
    declaration = Declaration(ddp={"static_graph": True})

    def mix(self, frames):
        for _ in range(2):
            frames = checkpoint(self.middle, frames, use_reentrant=True)
        return frames


class UnusedAndTied(Base):
    def __init__(self, classes):
        super().__init__(classes)
        self.idle, self.twin = nn.Linear(1, 1), nn.Linear(6, 6)
        self.twin.weight = self.middle.weight

    def mix(self, frames):
        return self.twin(self.middle(frames))


class Random(Base):
    same_on_two_ranks = False

    def make_middle(self):
        layer = nn.Linear(6, 6)
        nn.init.constant_(layer.bias, random.random() + np.random.rand())
        return layer

    def mix(self, frames):
        frames = functional.dropout(frames, 0.3, self.training)
        return self.middle(frames) * (random.random() + np.random.rand())


class Teacher(Base):
    """Keeps a moving average of its own weights, as MoCo and BYOL do."""

    def __init__(self, classes):
        super().__init__(classes)
        self.teacher = nn.Linear(6, 6).requires_grad_(False)

    def mix(self, frames):
        if self.training:
            self.teacher.weight.lerp_(self.middle.weight.detach(), 0.5)
        return self.middle(frames) + self.teacher(frames.detach())


class MoreFields(Base):
    declaration = Declaration(gathered=("frames", "stacked", "penalty", "levels"))

    class Result(NamedTuple):
        embeddings: torch.Tensor
        logits: torch.Tensor
        frames: torch.Tensor
        stacked: torch.Tensor
        penalty: torch.Tensor
        centres: torch.Tensor
        scale: float
        levels: list

    def forward(self, clips):
        frames, usual = self.features(clips), super().forward(clips)
        penalty, levels = frames.square().mean(), [frames.amax(1), None]
        return self.Result(
            *usual, frames, frames.flatten(0, 1), penalty, self.middle.weight, 0.5, levels
        )

    def training_losses(self, output, labels):
        return (
            self.usual_loss(output, labels)
            + (output.frames.mean(1) - output.centres[labels]).square().mean()
            + output.stacked.std(0).mean() * output.scale
            + output.penalty.sqrt()
            + losses.triplet_loss(output.levels[0], labels)
        )

    def plain_loss(self, clips, batch):
        return self.training_losses(self(clips), batch["label"])


class OddTerms(Base):
    """Terms with the log's own names, of shape (1,), a plain 0.0, and one that ends."""

    def __init__(self, classes):
        super().__init__(classes)
        self.register_buffer("seen", torch.tensor(0))

    def training_losses(self, output, labels, recipe, batch):
        self.seen += 1
        walks = (output.embeddings[:, 0] * batch["walk_id"]).mean().square() / 1000
        terms = {"step": self.usual_loss(output, labels)[None], "rate": walks, "off": 0.0}
        return terms | ({"warm": output.logits.square().mean()} if self.seen < 3 else {})

    def plain_loss(self, clips, batch):
        return sum(self.training_losses(self(clips), batch["label"], None, batch).values())


class OwnTotal(Base):
    def training_losses(self, output, labels, recipe):
        total = self.usual_loss(output, labels)
        accuracy = (output.logits.argmax(1) == labels).float().mean()
        return {"part": total / 2, "loss": total, "accuracy": accuracy, "undefined": math.nan}


class Groups(Base):
    def configure_optimizer(self, recipe):
        return self.plain_optimizer()[0]

    def plain_optimizer(self):
        rest = [*self.middle.parameters(), *self.classifier.parameters()]
        groups = [{"params": self.stem.parameters(), "lr": 1e-3}, {"params": rest}]
        return torch.optim.AdamW(groups, 1e-2, eps=1e-3), None


class OwnScheduler(Groups):
    def configure_optimizer(self, recipe):
        return self.plain_optimizer()

    def plain_optimizer(self):
        optimizer, _ = super().plain_optimizer()
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 3))


class FrozenBackbone(Base):
    declaration = Declaration(unsaved=("stem",))

    def __init__(self, classes):
        super().__init__(classes)
        self.stem.requires_grad_(False)


def _descendants(kind):
    return [kind, *(low for child in kind.__subclasses__() for low in _descendants(child))]


ZOO = [kind for kind in _descendants(Base) if kind.__module__ == __name__]
