"""A model's optimizer, and the recipe's learning rate schedule."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ccgr_data.errors import UsageError
from ccgr_data.training.models.declaration import declaration_of, method_of
from ccgr_data.training.recipe import Recipe


def build_optimizer(model: nn.Module, recipe: Recipe) -> tuple[Optimizer, LRScheduler | None]:
    """The model's own optimizer and scheduler if it configures them, or else the recipe's."""
    if (configure := method_of(model, "configure_optimizer")) is None:
        return _recipe_optimizer(model, recipe), None
    given = configure(recipe)
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    optimizer, scheduler = given if is_pair else (given, None)
    if not (isinstance(optimizer, Optimizer) and isinstance(scheduler, LRScheduler | None)):
        raise UsageError(
            "configure_optimizer returns a torch optimizer, or (optimizer, scheduler) with one of "
            f"torch's schedulers; got {given!r:.80}."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(
            "The scheduler steps after each optimizer step, with no metric, so ReduceLROnPlateau "
            "cannot be used. Use a scheduler that follows the step."
        )
    return optimizer, scheduler


def _recipe_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise UsageError(f"{recipe.model} has no weights to train. Use embed_model to score it.")
    fused = declaration_of(model).fused_optimizer or None
    if recipe.optimizer != "sgd":
        adam = Adam if recipe.optimizer == "adam" else AdamW
        return adam(weights, recipe.rate, weight_decay=recipe.decay, fused=fused)
    sgd = SGD(weights, recipe.rate, momentum=0.9, weight_decay=recipe.decay, fused=fused)
    if fused:  # it leaves its momentum uninitialised if a float16 overflow skips the first step
        for weight in weights:
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def densify_gradients(model: nn.Module) -> None:
    """The recipe's optimizers refuse the sparse gradients of `nn.Embedding(sparse=True)`."""
    for weight in model.parameters():
        if weight.grad is not None and weight.grad.is_sparse and not weight.is_sparse:
            weight.grad = weight.grad.to_dense()


def rate_factor(recipe: Recipe, step: int) -> float:
    """What the schedule multiplies each group's learning rate by, after `step` steps."""
    warmup = min(1.0, (step + 1) / recipe.warmup) if recipe.warmup else 1.0
    if recipe.schedule == "cosine":
        done = max(0, step - recipe.warmup) / max(1, recipe.steps - recipe.warmup)
        return warmup * _half_cosine(min(done, 1))
    if recipe.schedule == "one-cycle":  # up from 1/25 for 30% of the run, then down to 0
        done = min(step / recipe.steps, 1)
        floor, distance = (1 / 25, 1 - done / 0.3) if done < 0.3 else (0, (done - 0.3) / 0.7)
        return warmup * (floor + (1 - floor) * _half_cosine(distance))
    return warmup * 0.1 ** sum(step >= drop for drop in recipe.drops)


def _half_cosine(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2


@contextmanager
def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Scale each group's rate for the block only, so that a rate that a user sets is never lost."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate and rate * factor  # some optimizers have no rate
    try:
        yield
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
