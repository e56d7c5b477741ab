"""The columns of `per_probe` that describe a CCGR probe."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ccgr_data.catalog import VIEWS, WALKS, Person
from ccgr_data.catalog.keys import Codes, pack, unpack
from ccgr_data.catalog.subjects import LAST_SUBJECT

_SUBJECTS = pa.array(f"{subject:04d}" for subject in range(LAST_SUBJECT + 1))
_WALKS, _VIEWS = (pa.array(record.name for record in records) for records in (WALKS, VIEWS))


def key_column(codes: Codes) -> pa.Array:
    subjects, walks, views = unpack(codes)
    names = _SUBJECTS.take(subjects), _WALKS.take(walks), _VIEWS.take(views)
    return pc.binary_join_element_wise(*names, "/")


def probe_table(
    codes: Codes,
    people: Mapping[int, Person],
    results: Mapping[str, NDArray[np.generic] | pa.Array],
) -> pa.Table:
    """A row for each probe: its key and its subject, then its results. NaN becomes null."""
    subjects, walks, views = unpack(codes)
    columns = {
        "key": key_column(codes),
        "subject": subjects,
        "walk": _WALKS.take(walks),
        "view": _VIEWS.take(views),
    }
    if people:
        everyone = [people.get(subject, Person()) for subject in range(LAST_SUBJECT + 1)]
        columns["age"] = pa.array([person.age for person in everyone], pa.int32()).take(subjects)
        columns["gender"] = pa.array([person.gender for person in everyone], pa.string()).take(
            subjects
        )
    return pa.table(columns | {name: pa.array(v, from_pandas=True) for name, v in results.items()})


def codes_of(table: pa.Table) -> Codes:
    walks, views = pc.index_in(table["walk"], _WALKS), pc.index_in(table["view"], _VIEWS)
    return pack(table["subject"].to_numpy(), walks.to_numpy(), views.to_numpy())


def people_of(table: pa.Table) -> dict[int, Person]:
    if "age" not in table.column_names:
        return {}
    rows = table.group_by(["subject", "age", "gender"]).aggregate([]).to_pylist()
    return {row.pop("subject"): Person(**row) for row in rows}
