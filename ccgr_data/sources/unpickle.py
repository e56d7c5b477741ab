"""Reading arrays from pickles and .npy files without running any code, not even NumPy's.

Each name that NumPy puts in a pickle is replaced with an inert stand-in, and arrays are then built
from the bytes with `np.frombuffer`. Any other name is refused.
"""

import io
import math
import pickle
import pickletools
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ccgr_data.errors import DataError
from ccgr_data.store.format.limits import MAX_BYTES, MAX_FRAMES, check_limits

# A list of frames takes about 25 opcodes a frame.
_MAX_OPCODES = 50 * MAX_FRAMES
_MAX_AXES = 8
# Arrays never need these opcodes. They hash their keys, and a deeply nested key crashes Python.
_HASHING = {"DICT", "SETITEM", "SETITEMS", "ADDITEMS", "FROZENSET"}


class OtherFormError(DataError):
    """The file is not damaged, but does not hold the expected kind of array."""


class _Dtype:
    __slots__ = ("byte_order", "name")

    def __init__(self, name: str, *_flags: object) -> None:
        self.name, self.byte_order = name, "|"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    __slots__ = ("data", "dtype", "fortran", "shape")

    def __init__(self, *_placeholders: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran, self.data = state[-4:]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._text_left = len(data)

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.ndarray": _Array,
            "numpy.dtype": _Dtype,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.numeric._frombuffer": _from_buffer,
            "_codecs.encode": self._encode,  # how protocol 2 spells bytes
            "__builtin__.bytes": lambda: b"",
        }
        found = stand_ins.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if found is None:
            raise OtherFormError(f"names {module[:80]}.{name[:80]}; only NumPy arrays are accepted")
        return found

    def _encode(self, text: str, _codec: str) -> bytes:
        self._text_left -= len(text)  # a pickle could pass one long text again and again
        if self._text_left < 0:
            raise ValueError("it repeats its own data")
        return text.encode("latin-1")


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: str, axes: Any = None) -> Any:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    # Since NumPy 2.3, a transposed array is pickled as it lies in memory.
    return array if axes is None else _build(array).transpose(axes)


def load_array(data: bytes) -> NDArray[Any]:
    """The array in a pickle or an .npy file. It may be read-only.

    A list of equal frames is stacked. A DataError's message reads on from the file's name.
    """
    if not isinstance(frames := load_frames(data), list):
        return frames
    check_limits(size=len(frames) * frames[0].size * max(frame.itemsize for frame in frames))
    for number, frame in enumerate(frames):
        if frame.shape != frames[0].shape:
            raise OtherFormError(
                f"has frames of differing sizes: frame {number} is {frame.shape}, "
                f"expected {frames[0].shape}"
            )
    return np.stack(frames)


def load_frames(data: bytes) -> NDArray[Any] | list[NDArray[Any]]:
    """The array, or the list of frames, in a file. A None among frames is left out."""
    if not data:
        raise DataError("is empty")
    if data[0] == 0 and data.count(0) == len(data):
        raise DataError("is all NUL bytes, as an unfinished copy leaves a file")
    if data.startswith(npy.MAGIC_PREFIX):
        return _load_npy(data)
    try:
        if (end := _screen(data)) is not None:
            with suppress(EOFError, pickle.UnpicklingError):
                _Unpickler(data[:end]).load()  # a foreign name before that point says more
            raise OtherFormError("holds a dict or a set; only NumPy arrays are accepted")
        return _sequence(_Unpickler(data).load())
    except (DataError, MemoryError):
        raise
    except Exception as error:  # damaged opcodes can raise almost anything
        raise DataError(f"is not a valid pickle of an array ({str(error)[:120]})") from None


def _load_npy(data: bytes) -> NDArray[Any]:
    """Unlike `np.load`, this compares the header's shape with the file before taking memory."""
    stream = io.BytesIO(data)
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise DataError(f"is not a valid .npy file ({str(error)[:120]})") from None
    if dtype.kind not in "biufc":
        raise OtherFormError(f"holds an array of {str(dtype)[:20]!r}; only numbers are accepted")
    if len(shape) > _MAX_AXES or not all(0 <= side <= MAX_BYTES for side in shape):
        raise DataError("is not a valid .npy file (its shape is impossible)")
    if 0 in shape:
        raise OtherFormError("holds zero frames" if shape[0] == 0 else "holds empty frames")
    if len(data) != (size := stream.tell() + math.prod(shape) * dtype.itemsize):
        cause = "is cut short" if len(data) < size else "has more than one array"
        raise DataError(f"{cause}: {len(data):,} bytes, where its header says {size:,}")
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran_order else "C")


def _screen(data: bytes) -> int | None:
    """Check the sizes that the unpickler trusts. Returns where a dict or set is first filled."""
    stream = io.BytesIO(data)
    try:
        for count, (opcode, argument, position) in enumerate(pickletools.genops(stream)):
            if count > _MAX_OPCODES:
                raise DataError(f"has over {_MAX_OPCODES:,} parts, the limit for a pickle")
            if opcode.name in _HASHING:
                return position
            if opcode.name.endswith("PUT") and not 0 <= int(argument or 0) <= count:
                raise ValueError("a memo index is out of range")
            if opcode.name == "FRAME" and int(argument or 0) > len(data):
                stream.seek(0, io.SEEK_END)
                raise ValueError("a frame is longer than the file")
    except ValueError:
        if stream.tell() == len(data) and data.startswith(pickle.PROTO):
            raise DataError(f"is cut short at {len(data):,} bytes") from None
        raise
    return None


def _sequence(value: Any) -> NDArray[Any] | list[NDArray[Any]]:
    if isinstance(value, _Array) and isinstance(value.data, list):  # dtype=object
        value = value.data
    if not isinstance(value, list | tuple):
        return _build(value)
    check_limits(frames=len(value))
    if not (frames := [_build(frame) for frame in value if frame is not None]):
        raise OtherFormError("holds zero frames")
    return frames


def _build(array: Any) -> NDArray[Any]:
    if isinstance(array, np.ndarray):
        return array
    if not isinstance(array, _Array):
        raise OtherFormError(f"holds a {type(array).__name__}; only NumPy arrays are accepted")
    kind = array.dtype.byte_order + array.dtype.name
    if not re.fullmatch("[<>|=]([biuf][1248]|c8|c16)", kind):
        raise OtherFormError(f"holds an array of {kind[:20]!r}; only numbers are accepted")
    if len(array.shape) > _MAX_AXES or not all(
        type(n) is int and 0 <= n < 2**63 for n in array.shape
    ):
        raise ValueError("its shape is impossible")
    check_limits(size=math.prod(array.shape) * np.dtype(kind).itemsize)
    return np.frombuffer(array.data, kind).reshape(array.shape, order="F" if array.fortran else "C")
