"""Moved."""

from ccgr_data.store.format.frame_shapes import (  # noqa: F401  MOVED
    describe_sizes,
    format_shape,
    frame_shape_of,
)
