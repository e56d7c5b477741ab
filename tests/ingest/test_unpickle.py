import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ccgr_data import DataError
from ccgr_data.modalities import MODALITIES
from ccgr_data.sources.convert import read_sequence
from ccgr_data.sources.unpickle import load_array
from tests.fuzzing import mutations

FRAMES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


@given(
    arrays.arrays(
        arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes()
    ),
    st.integers(2, 5),
    st.sampled_from([np.asarray, np.asfortranarray, lambda a: np.moveaxis(a, 0, -1)]),
)
def test_arrays_come_back_as_numpy_would_give_them(array, protocol, layout):
    array = layout(array)
    np.testing.assert_array_equal(load_array(pickle.dumps(array, protocol)), array)


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_pickles_of_numpy_1_and_2(module):
    data = pickle.dumps(FRAMES, 3).replace(b"numpy._core", b"numpy.core")
    np.testing.assert_array_equal(load_array(data.replace(b"numpy.core", module)), FRAMES)


def test_code_is_refused_by_name_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DataError, match=r"names \w+\.mkdir"):
        load_array(pickle.dumps([FRAMES, Trap()]))
    assert not (tmp_path / "ran").exists()


def test_a_tensor_is_refused_by_name():
    with pytest.raises(DataError, match=r"names torch\._utils"):
        load_array(pickle.dumps(torch.zeros(2, 4, 4)))


def _deep_dict_key():
    return b"\x80\x04})" + b"\x85" * 400_000 + b"Ns."


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b"x", "cut short"),
        (lambda: b"\x80\x04\x95" + struct.pack("<Q", 2**40) + b"N.", "cut short"),
        (lambda: b"\x80\x04Nr" + struct.pack("<I", 2**31) + b".", "memo index"),
        (lambda: pickle.dumps([np.zeros((512, 512), np.uint8)] * 9000), "bytes; the limit"),
        (lambda: pickle.dumps([FRAMES[0]] * 10_001), "frames; the limit"),
        (_deep_dict_key, "dict"),
    ],
)
def test_large_claims_are_refused_before_memory_is_taken(make, cause):
    data = make()
    tracemalloc.start()
    with pytest.raises(DataError, match=cause):
        load_array(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6


@settings(max_examples=1000)
@given(
    st.one_of(
        mutations(pickle.dumps(value, protocol))
        for value in (FRAMES, list(FRAMES))
        for protocol in (2, 4, 5)
    ),
    st.sampled_from(["silhouette", "pose"]),
)
def test_a_damaged_pickle_gives_a_sequence_or_our_own_error(data, modality):
    try:
        assert len(read_sequence(MODALITIES[modality], "sil.pkl", data)) > 0
    except DataError as error:
        assert len(str(error)) < 400
