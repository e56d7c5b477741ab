"""JSON Schemas and the catalog's tables, for programs in other languages.

`python -m ccgr_data.schema` writes them to ./schema.
"""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

from ccgr_data.catalog import TABLES, Person
from ccgr_data.store.format.manifest import Manifest

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def generate() -> dict[str, str]:
    """Each file's text, by name."""
    files = {f"{name}.csv": _table(records) for name, records in TABLES.items()}
    models: list[type[BaseModel]] = [type(records[0]) for records in TABLES.values()]
    models += [Person, Manifest]
    for model in models:
        name = re.sub(r"\B([A-Z])", r"_\1", model.__name__).lower()
        schema = {"$schema": _DIALECT, **model.model_json_schema()}
        files[f"{name}.schema.json"] = json.dumps(schema, indent=2) + "\n"
    return files


def _table(records: Sequence[BaseModel]) -> str:
    """A list goes in one cell, with spaces between its items. None is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(type(records[0]).model_fields)
    for record in records:
        writer.writerow(" ".join(cell) if isinstance(cell, tuple) else cell for _, cell in record)
    return text.getvalue()


def main(folder: Annotated[Path, typer.Argument()] = Path("schema")) -> None:
    """Write the JSON Schemas and the catalog's tables."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in generate().items():
        (folder / name).write_text(text, "utf-8", newline="\n")


if __name__ == "__main__":
    typer.run(main)
