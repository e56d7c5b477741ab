"""What a model is given, and what it may return. Training and embedding both go through here."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from ccgr_data import transforms
from ccgr_data._runtime.devices import upload, without_tf32
from ccgr_data.errors import UsageError
from ccgr_data.loading import scale_images
from ccgr_data.modalities import Modality
from ccgr_data.modalities.derived import Derived
from ccgr_data.training.augment import POSE, Augmentation, Draws, augment_clips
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


def preprocess(
    clips: ByModality,
    modalities: Modalities,
    declared: Declaration,
    draws: Draws | None = None,
    augmentation: Augmentation = "warp",
) -> dict[str, Tensor]:
    """Images cut and in 0..1, poses normalised, and the rest as stored. `draws` augments them."""
    result = dict(clips)
    for name, values in clips.items():
        cut: Callable[[Any], Any] = modalities[name].crop
        if name == POSE:
            result[name] = values if declared.raw_pose else transforms.normalize_pose(values)
        elif modalities[name].is_image:
            result[name] = scale_images(values if draws else cut(values))  # the warp comes first
        else:
            result[name] = cut(values)
    return augment_clips(result, modalities, draws, augmentation) if draws else result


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
    passed_apart = {*modalities, *(f"{name}_length" for name in modalities)}
    rest = {name: value for name, value in batch.items() if name not in passed_apart}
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


def full_precision_if(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Asking for float32 means float32, and not TF32."""
    return without_tf32() if dtype == torch.float32 else nullcontext()


class Method:
    """One of a model's methods. After its first argument, it gets those that it names.

    Method(model.forward, "lengths", "batch")(clips, lengths=lengths, batch=batch)
    """

    def __init__(
        self, method: Callable[..., Any], *offered: str, via: Callable[..., Any] | None = None
    ) -> None:
        """`via` is called in place of `method`, as a module is in place of its `forward`."""
        self._call = method if via is None else via
        self.names: list[str] = []
        for parameter in list(signature(method).parameters.values())[1:]:
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                continue
            if parameter.name in offered and parameter.kind != Parameter.POSITIONAL_ONLY:
                self.names.append(parameter.name)
            elif parameter.default is Parameter.empty:
                raise UsageError(
                    f"{method.__qualname__} needs {parameter.name!r}, but after the first, its "
                    f"arguments are passed by name: {', '.join(offered)}. Use one of these names, "
                    "or give it a default."
                )

    def __call__(self, first: object, **offered: object) -> Any:
        return self._call(first, **{name: offered[name] for name in self.names})


class Forward:
    """Calls `forward` or `test_embeddings` under autocast, and checks what it returns."""

    def __init__(
        self, model: nn.Module, method: Callable[..., Any], via: Callable[..., Any] | None = None
    ) -> None:
        self._name, self._declared = type(model).__name__, declaration_of(model)
        self._method = Method(method, "lengths", "labels", "batch", via=via)
        self.takes_batch = "batch" in self._method.names
        if self._declared.handles_padding and "lengths" not in self._method.names:
            raise UsageError(
                f"{self._name} declares handles_padding, so {method.__name__} needs an argument "
                "named `lengths`."
            )

    def __call__(
        self,
        clips: ByModality,
        lengths: ByModality,
        batch: Mapping[str, Any],
        dtype: torch.dtype,
        labels: Tensor | None = None,
    ) -> Output:
        """Only training gives `labels`, so that a score can never depend on them."""
        first = next(iter(clips.values()))
        if not self._declared.cpu_lengths:
            lengths = {name: upload(values, first.device) for name, values in lengths.items()}
        autocast = torch.autocast(first.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, full_precision_if(dtype):
            result = self._method(
                as_argument(clips), lengths=as_argument(lengths), labels=labels, batch=batch
            )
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
