"""The fields of a sample other than its frames. Each is looked up by subject, condition or view."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ccgr_data.keys import KeySpace
from ccgr_data.modalities.base import Array


class Field(NamedTuple):
    axis: int  #: 0 for the subject, 1 for the condition and 2 for the view
    values: Array  #: for each name on that axis
    unknown: object = None  #: the value that a table shows as null


#: In the order of a sample. "key" and "label" are None, since a selection gives those. A number
#: comes first, because Accelerate measures a batch by its first field.
Fields = Mapping[str, Field | None]


def named_fields(keys: KeySpace) -> Fields:
    return {
        "label": None,
        "key": None,
        "subject": Field(0, np.array(keys.subjects, object)),
        "condition": Field(1, np.array(keys.conditions, object)),
        "view": Field(2, np.array(keys.views, object)),
        "condition_id": Field(1, np.arange(len(keys.conditions), dtype=np.int64)),
        "view_id": Field(2, np.arange(len(keys.views), dtype=np.int64)),
    }
