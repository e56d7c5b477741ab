"""The table of filters. It is outside the catalog so that `ccgr --help` can read it at once."""

from collections.abc import Iterable
from typing import Annotated, TypedDict

Names = str | Iterable[str]


class Filters(TypedDict, total=False):
    """Each filter's values and its help, in the order in which they are applied."""

    preset: Annotated[str | None, "A, B1, B2, B3, C or covariates-N."]
    split: Annotated[str | None, "train, test or all."]
    subjects: Annotated[
        int | str | Iterable[int | str] | None, "IDs and ranges, such as 1-100,134."
    ]
    age: Annotated[
        int | str | Iterable[int | str] | None, "A range such as 20-40, or a group such as '>60'."
    ]
    gender: Annotated[Names | None, "male or female."]
    covariates: Annotated[Names | None, "Exactly these, such as BG,CL."]
    containing: Annotated[Names | None, "Covariates that have all of these factors."]
    excluding: Annotated[Names | None, "Covariates that have none of these factors."]
    views: Annotated[Names | None, "Such as L1-090,overhead."]
    layers: Annotated[int | Iterable[int] | None, "From 1 to 5."]
    angles: Annotated[float | Iterable[float] | None, "Such as 0,22.5,90."]
    keys: Annotated[Names | None, "Single sequences, such as 0001/BG/L1-090."]


#: Each filter's help, by its name.
FILTERS: dict[str, str] = {
    name: values.__metadata__[0] for name, values in Filters.__annotations__.items()
}
