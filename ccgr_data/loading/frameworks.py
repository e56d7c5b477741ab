"""Whether Lightning or Accelerate is driving a stream. Neither tells the stream so."""

import inspect
import sys
import traceback


def called_by_accelerate() -> bool:
    """Whether a loader from Accelerate's `prepare` is on the stack, even the one forked from.

    Accelerate 1.x does not tell a dataset that it shares out its items, so we look for its classes.
    """
    sharers = {"DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard"}
    return _called_by("accelerate.data_loader", sharers)


def called_by_lightning() -> bool:
    """Whether Lightning 2.x is asking, through the class that holds its loaders."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    return any(
        _called_by(f"{package}.utilities.combined_loader", {"CombinedLoader"})
        for package in packages
    )


def _called_by(module: str, classes: set[str]) -> bool:
    return module in sys.modules and any(
        frame.f_globals.get("__name__") == module
        and type(frame.f_locals.get("self")).__name__ in classes
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
