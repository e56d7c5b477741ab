import numpy as np
import pytest

from ccgr_data._runtime.hashing import mix
from ccgr_data.catalog.keys import CELLS, format_key
from ccgr_data.catalog.presets import preset_mask, preset_name
from ccgr_data.errors import UsageError

ONE_SUBJECT = np.arange(CELLS, 2 * CELLS, dtype=np.int32)

# Published results depend on these draws: they must be the same in every release.
DRAWN = {
    "B1": "HVBG/L3-112 BX/L2-000 SF/L1-112 NM1/L1-045 "
    "BG-TC/L1-045 SF-CL/L1-022 CL-UB-BG-FA/L3-090 UTS-UB-BG-CL/L1-090",
    "B2": "NM1/L1-045 NM2/L1-090 CL-CF/L1-045 BG-TC-CL/L3-112 "
    "BM-CL-BG/L1-045 UB-BG-FA/L3-157 DTS-BX-CL-BG/L2-135 DTS-BX-CL-BG/L4-180",
    "B3": "UTS/L2-090 MP/L3-090 DTR-BK/L2-112 DTR-BK/L2-180 "
    "CL-CF/L3-067 DTR-BK-BG/L4-045 BG-TC-CL-ST/L2-022 BG-TC-CL-CV-UB/L2-022",
}


def taken(name, codes=ONE_SUBJECT, stored=ONE_SUBJECT):
    return codes[preset_mask(name, codes, stored)]


def walks(name):
    return {format_key(code).split("/")[1] for code in taken(name)}


def test_the_hash_is_splitmix64():
    # The reference generator's first outputs from seed 0.
    outputs = mix(np.zeros(1, np.uint64), np.arange(3)).tolist()
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(1, 2, 3).tolist() == mix(mix(1, 2), 3).tolist() == [2869315087210772132]
    assert mix(1, 2) != mix(2, 1)


@pytest.mark.parametrize("name", DRAWN)
def test_draws_never_change(name):
    assert [format_key(code)[5:] for code in taken(name)] == DRAWN[name].split()


def test_a_draw_is_made_from_the_store_subject_by_subject():
    stored = np.arange(CELLS, 3 * CELLS + 5, dtype=np.int32)
    drawn = taken("B1", stored, stored)
    assert np.bincount(drawn // CELLS).tolist() == [0, 8, 8, 5]
    assert drawn[:8].tolist() == taken("B1").tolist()
    assert set(taken("B1", stored[::2], stored)) == set(drawn) & set(stored[::2])


def test_a_and_c():
    assert len(taken("A")) == 4 * 9
    assert walks("A") == {"NM1", "NM2", "BG", "CL"}
    assert all("/L1-" in format_key(code) for code in taken("A"))
    assert len(taken("C")) == CELLS


def test_covariates_n_is_nested():
    assert walks("covariates-3") == {"NM1", "NM2", "BK", "BG"}
    earlier = set()
    for count in range(1, 54):
        codes = set(taken(f"covariates-{count}"))
        assert earlier < codes and len(codes) == (count + 1) * 33
        earlier = codes


def test_names():
    assert [preset_name(name) for name in ("b2", "Covariates-07")] == ["B2", "covariates-7"]
    for name in ("B4", "covariates-0", "covariates-54", "covariates-N"):
        with pytest.raises(UsageError, match=name):
            preset_name(name)
