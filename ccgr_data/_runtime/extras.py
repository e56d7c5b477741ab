"""Optional dependencies."""

from importlib import import_module
from typing import Any

from ccgr_data.errors import UsageError


def require(module: str, extra: str) -> Any:
    """Import an optional module, or say how to install it: `av = require("av", "rgb")`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module.partition('.')[0]}. In your copy of ccgr-data, run: "
            f'pip install ".[{extra}]"'
        ) from error
