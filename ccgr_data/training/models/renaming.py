"""A model's weights under OpenGait's names."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn


def renamed(model: nn.Module, rules: Mapping[str, str | Sequence[str]]) -> dict[str, Tensor]:
    """Views of the model's weights under other names, so that one table serves both directions.

    A rule gives the other name of a layer, or of one weight. With several names, each gets an
    equal share of the first axis. Rules for layers that the model lacks are ignored.
    """
    views: dict[str, Tensor] = {}
    state = model.state_dict()
    for ours, theirs in rules.items():
        names = [theirs] if isinstance(theirs, str) else theirs
        for key, weight in state.items():
            if ours in (key, key.rpartition(".")[0]):
                shares = weight.chunk(len(names)) if len(names) > 1 else [weight]
                ending = key.removeprefix(ours)
                views |= {name + ending: view for name, view in zip(names, shares, strict=True)}
    return views
