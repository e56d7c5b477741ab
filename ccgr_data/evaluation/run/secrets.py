"""Keeping credentials out of `model_args`, which every file of a run repeats."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ccgr_data.errors import UsageError
from ccgr_data.store.io.location import without_secrets

# A model's `cls_token` or `weights_key` is no credential.
_NAME = re.compile(
    r"token|(.*_)?(secret|password|passwd|credentials?|auth|authorization|cookie|signature"
    r"|(api|access|secret|private|account)_?key(_id)?"
    r"|(hf|hub|huggingface|github|api|auth|access|session|bearer|refresh|sas)_?token)",
    re.IGNORECASE,
)
_TOKEN = re.compile(
    r"\b(hf_[^\W_]{20}|gh[pousr]_\w{20}|github_pat_|sk-[\w-]{20}|A[KS]IA[A-Z\d]{16}|Bearer \S"
    r"|eyJ[\w-]+\.eyJ)"
)
_VARIABLE = re.compile(r".*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD)")
_SHORTEST = 12  # a variable's shorter value, such as "1" or "testing", would match ordinary text


def refuse_secrets(model_args: Mapping[str, Any]) -> None:
    for name in model_args.keys() - public_arguments(model_args).keys():
        raise UsageError(
            f"model_args are saved in the run and its reports, and {name} looks like a credential, "
            "or a URL with a password or a query. Read it in the model's constructor instead, as "
            'with os.environ["HF_TOKEN"].'
        )


def public_arguments(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Those that hold no credential."""
    return {name: value for name, value in model_args.items() if not _is_secret(name, value)}


def _is_secret(name: object, value: object) -> bool:
    if isinstance(value, Mapping):
        return any(_is_secret(key, item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_is_secret(name, item) for item in value)
    if not (value and isinstance(value, str)):
        return False
    variables = (text for variable, text in os.environ.items() if _VARIABLE.fullmatch(variable))
    return bool(
        _NAME.fullmatch(str(name).replace("-", "_"))
        or _TOKEN.search(value)
        or without_secrets(value) != value
        or any(len(text) >= _SHORTEST and text in value for text in variables)
    )
