"""The files in a source that hold no data, or none that can be read as they are."""

import re

#: A file of this name anywhere in a source makes the store synthetic.
SYNTHETIC_MARK = "SYNTHETIC.txt"

PACKED = "is still packed. Unpack it, or name it as a source if it is a zip or a plain tar"
UNFINISHED = "is compressed or not fully downloaded"
#: The name of an archive, or of one of its parts. The group is its stem.
ARCHIVE = re.compile(
    r"(.+?)\.(?:part\d+\.)?"
    r"(?:zipx?|7z|rar|tar|t?(?:gz|bz2?|xz|zst|lz4?)|lzma|lzh|cab|iso|z|[zr]\d\d|\d{3})(?:\..*)?",
    re.IGNORECASE,
)

_CLUTTER = {"__macosx", "@eadir", "lost+found", "thumbs.db", "desktop.ini"}
_CLUTTER |= {"$recycle.bin", "recycler", "#recycle", "@recycle", "system volume information"}
_CLUTTER |= {"#snapshot", "~snapshot", "@snapshots", "@recently-snapshot"}


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was made by an operating system or file server."""
    return name.startswith(".") or name.lower() in _CLUTTER
