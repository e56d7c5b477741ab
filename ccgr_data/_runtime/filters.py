"""The table of filters. It is outside the catalog so that `ccgr --help` can read it at once."""

from collections.abc import Iterable
from typing import Annotated, TypedDict

Names = str | Iterable[str]


class Filters(TypedDict, total=False):
    """Each filter's values and its help, in the order in which they are applied."""

    preset: Annotated[str | None, "One of the paper's subsets: A, B1, B2, B3, C or covariates-N."]
    split: Annotated[str | None, "The subjects' split: train, test or all."]
    subjects: Annotated[
        int | str | Iterable[int | str] | None, "Subjects and ranges of them, such as 1-100,134."
    ]
    age: Annotated[
        int | str | Iterable[int | str] | None,
        "Subjects' age: a range such as 20-40, or a group such as '>60'.",
    ]
    gender: Annotated[Names | None, "Subjects' gender: male or female."]
    covariates: Annotated[Names | None, "Exactly these covariates, such as BG,CL."]
    containing: Annotated[Names | None, "Covariates that have all of these factors, such as BG."]
    excluding: Annotated[Names | None, "Covariates that have none of these factors, such as UB."]
    conditions: Annotated[
        Names | None, "Conditions and patterns, such as 'nm-*,bg-01'. CCGR's are its walks."
    ]
    views: Annotated[
        Names | None, "Camera views, such as L1-090,overhead, or another dataset's 090."
    ]
    layers: Annotated[int | Iterable[int] | None, "Camera layers, from 1 (lowest) to 5 (overhead)."]
    angles: Annotated[
        float | Iterable[float] | None, "Camera angles in degrees, such as 0,22.5,90."
    ]
    keys: Annotated[Names | None, "Single sequences by key, such as 0001/BG/L1-090."]


#: Each filter's help, by its name.
FILTERS: dict[str, str] = {
    name: values.__metadata__[0] for name, values in Filters.__annotations__.items()
}
