"""The files in a source that hold no data."""

#: A file of this name anywhere in a source makes the store synthetic.
SYNTHETIC_MARK = "SYNTHETIC.txt"

_CLUTTER = {"__macosx", "@eadir", "lost+found", "thumbs.db", "desktop.ini"}
_CLUTTER |= {"$recycle.bin", "recycler", "#recycle", "@recycle", "system volume information"}
_CLUTTER |= {"#snapshot", "~snapshot", "@snapshots", "@recently-snapshot"}


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was made by an operating system or file server."""
    return name.startswith(".") or name.lower() in _CLUTTER
