"""What a model is given, and what it may return. Training and embedding both go through here."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from ccgr_data import transforms
from ccgr_data._runtime.devices import upload
from ccgr_data.errors import UsageError
from ccgr_data.loading import scale_images
from ccgr_data.modalities import Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.training.augment import POSE, Draws, augment_clips
from ccgr_data.training.models.declaration import Declaration, Output, declaration_of

#: Clips, or their lengths, by modality.
ByModality = Mapping[str, Tensor]
Modalities = Mapping[str, Modality]


def check_accepted(model: nn.Module, modalities: Modalities) -> None:
    """A derived picture may stand in for silhouettes if grey, or for RGB if in colour."""
    accepted = declaration_of(model).modalities
    for name, modality in modalities.items():
        if accepted and name not in accepted and isinstance(modality, Derived):
            channels = modality.description.frame_shape[:-2]
            like = {(): "silhouette", (3,): "rgb"}.get(channels) if modality.is_image else None
            if like not in accepted:
                raise UsageError(
                    f"{type(model).__name__} takes {' or '.join(accepted)}, or a derived picture "
                    f"of that form; {name} is {modality.expected}."
                )


def prepared(
    clips: ByModality, modalities: Modalities, declared: Declaration, draws: Draws | None = None
) -> dict[str, Tensor]:
    """Images cut and in 0..1, poses normalised, and the rest as stored. `draws` augments them."""
    result = dict(clips)
    for name, own in clips.items():
        cut: Callable[[Any], Any] = modalities[name].crop
        if name == POSE:
            result[name] = own if declared.raw_pose else transforms.normalize_pose(own)
        elif modalities[name].is_image:
            own = own if draws else cut(own)  # the warp comes before the cut
            result[name] = scale_images(own)
        else:
            result[name] = cut(own)
    return augment_clips(result, modalities, draws) if draws else result


def looped(clips: Tensor, lengths: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The clips at one length: a shorter one starts again, as a short sequence does in a clip."""
    if int(lengths.min()) < length:
        times = upload(torch.arange(length) % lengths[:, None], clips.device)
        clips = clips[torch.arange(len(clips), device=clips.device)[:, None], times]
    return clips[:, :length], torch.full_like(lengths, length)


def other_tensors(
    batch: Mapping[str, Any], modalities: Modalities, device: torch.device
) -> dict[str, Any]:
    """What a model gets as `batch`: the loader's batch without its clips, lengths and text."""
    own = {*modalities, *(f"{name}_length" for name in modalities)}
    rest = {name: value for name, value in batch.items() if name not in own}
    return {
        name: other_tensors(value, {}, device)
        if isinstance(value, Mapping)
        else upload(value, device)
        for name, value in rest.items()
        if isinstance(value, Tensor | Mapping)
    }


def as_argument(values: ByModality) -> Tensor | ByModality:
    """A tensor for one modality, and a dict for several."""
    return next(iter(values.values())) if len(values) == 1 else values


class Method:
    """One of a model's methods, called with those of the optional arguments that it takes.

        Method(model.forward, "lengths", "batch")(clips, lengths=lengths, batch=batch)

    A parameter gets the argument of its name. One that has another name and no default gets the
    next argument in order. Any other keeps its default.
    """

    def __init__(
        self, method: Callable[..., Any], *optional: str, via: Callable[..., Any] | None = None
    ) -> None:
        """`via` is called in place of `method`, as a module is in place of its `forward`."""
        self._call = method if via is None else via
        parameters = list(signature(method).parameters.values())
        if parameters and parameters[0].kind != Parameter.VAR_POSITIONAL:
            del parameters[0]
        unclaimed = [name for name in optional if name not in (p.name for p in parameters)]
        self._positional: list[str] = []
        self._by_keyword: dict[str, str] = {}
        for parameter in parameters:
            if parameter.kind == Parameter.VAR_POSITIONAL:
                self._positional = [*self._by_keyword.values(), *self._positional]
                self._positional += [name for name in unclaimed if name != "batch"]
                self._by_keyword = {}
            elif parameter.name in optional:
                self._by_keyword[parameter.name] = parameter.name
            elif parameter.default is Parameter.empty and parameter.kind != Parameter.VAR_KEYWORD:
                if not unclaimed:
                    raise UsageError(
                        f"{method.__qualname__} needs {parameter.name!r}, but after its first "
                        f"argument it can be given only {', '.join(optional)}."
                    )
                self._by_keyword[parameter.name] = unclaimed.pop(0)
        # Leading arguments go by position, as in a plain loop, which is what forward hooks see.
        for parameter in parameters:
            if parameter.name not in self._by_keyword or parameter.kind == Parameter.KEYWORD_ONLY:
                break
            self._positional.append(self._by_keyword.pop(parameter.name))

    def takes(self, name: str) -> bool:
        return name in (*self._positional, *self._by_keyword.values())

    def __call__(self, first: object, **optional: object) -> Any:
        keywords = {parameter: optional[name] for parameter, name in self._by_keyword.items()}
        return self._call(first, *(optional[name] for name in self._positional), **keywords)


class Forward:
    """Calls `forward` or `test_embeddings` under autocast, and checks what it returns."""

    def __init__(
        self, model: nn.Module, method: Callable[..., Any], via: Callable[..., Any] | None = None
    ) -> None:
        self._name, self._declared = type(model).__name__, declaration_of(model)
        self._method = Method(method, "lengths", "batch", via=via)
        self.takes_batch = self._method.takes("batch")
        if self._declared.handles_padding and not self._method.takes("lengths"):
            raise UsageError(
                f"{self._name} declares handles_padding, so {method.__name__} needs an argument "
                "named `lengths`."
            )

    def __call__(
        self, clips: ByModality, lengths: ByModality, batch: Mapping[str, Any], dtype: torch.dtype
    ) -> Output:
        first = next(iter(clips.values()))
        if not self._declared.cpu_lengths:
            lengths = {name: upload(own, first.device) for name, own in lengths.items()}
        with torch.autocast(first.device.type, dtype, enabled=dtype != torch.float32):
            result = self._method(as_argument(clips), lengths=as_argument(lengths), batch=batch)
        return self._checked(Output(result) if isinstance(result, Tensor) else result, len(first))

    def _checked(self, result: Any, count: int) -> Output:
        # A plain tuple does not say which of its tensors are the embeddings.
        embeddings = getattr(result, "embeddings", None) if isinstance(result, tuple) else None
        shape = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else ()
        if len(shape) not in (2, 3) or shape[0] != count:
            raise UsageError(
                f"{self._name} must return embeddings (N, C) or (N, C, parts), or "
                f"Output(embeddings, logits) from ccgr_data.training; for N = {count} it returned "
                f"{shape or f'a {type(result).__name__}'}."
            )
        if embeddings is not None and not embeddings.is_floating_point():
            raise UsageError(f"Embeddings are real floats; {self._name} gave {embeddings.dtype}.")
        return result
