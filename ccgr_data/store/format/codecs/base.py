"""What a codec declares."""

from abc import ABC, abstractmethod

from ccgr_data.modalities.base import Array
from ccgr_data.store.format.packed import Member


class Codec(ABC):
    """One kind of standard frame. Its methods may be called from any thread.

    A frame that is damaged, or that claims more than the limit, raises DataError.
    """

    name: str
    #: What follows `.npy.` in a member's name.
    extension: str
    #: Whether its members may have the table of lz4_blocks.py, to decode frames one by one.
    addressable = False

    @abstractmethod
    def compress(self, data: Member) -> bytes:
        """One frame, which records the size of its content."""

    def compress_array(self, npy_header: bytes, array: Array) -> bytes:
        """The member for a contiguous array. It must decompress to the header and the array."""
        return self.compress(npy_header + array.tobytes())

    @abstractmethod
    def decompress(self, frame: Member) -> bytes:
        """A frame's whole content."""

    @abstractmethod
    def content_size(self, frame: Member) -> int | None:
        """The size that a frame records, if it is a frame and records one. Holds the GIL."""

    @abstractmethod
    def decompress_joined(self, frames: Member, size: int) -> memoryview:
        """The content of frames that follow one another, which must be `size` bytes in all."""

    @abstractmethod
    def head(self, frame: Member, size: int) -> bytes:
        """Up to `size` bytes from the start of a frame's content, for the cost of one block."""
