"""What CCGR is made of, as frozen typed records. No I/O and no torch.

catalog.walk("BGCR1").name    # 'BG-TC'
catalog.view("90_3.avi").name # 'L1-090'
"""

from ccgr_data._runtime.names import Record
from ccgr_data.catalog.body import BONES, JOINTS, PARSING_CLASSES
from ccgr_data.catalog.covariates import COVARIATES, FACTORS, WALKS, Covariate, Walk, walk
from ccgr_data.catalog.presets import PRESETS
from ccgr_data.catalog.subjects import AGE_GROUPS, SUBJECTS, AgeGroup, Person, Subject
from ccgr_data.catalog.views import VIEWS, View, view

#: Every table of records, by name.
TABLES: dict[str, tuple[Record, ...]] = {
    "subjects": SUBJECTS,
    "covariates": COVARIATES,
    "walks": WALKS,
    "views": VIEWS,
    "age_groups": AGE_GROUPS,
}

__all__ = [
    "AGE_GROUPS",
    "BONES",
    "COVARIATES",
    "FACTORS",
    "JOINTS",
    "PARSING_CLASSES",
    "PRESETS",
    "SUBJECTS",
    "TABLES",
    "VIEWS",
    "WALKS",
    "AgeGroup",
    "Covariate",
    "Person",
    "Subject",
    "View",
    "Walk",
    "view",
    "walk",
]
