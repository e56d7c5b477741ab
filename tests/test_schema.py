import csv
import subprocess
import sys
from pathlib import Path

from ccgr_data import catalog

SCHEMA = Path(__file__).parents[1] / "schema"


def texts(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir()}


def test_the_folder_is_current(tmp_path):
    subprocess.run([sys.executable, "-m", "ccgr_data.schema", tmp_path], check=True)
    assert texts(SCHEMA) == texts(tmp_path), "Run: python -m ccgr_data.schema"


def test_the_tables_hold_the_records():
    for name, records in catalog.TABLES.items():
        rows = csv.DictReader(texts(SCHEMA)[f"{name}.csv"].splitlines())
        for row, record in zip(rows, records, strict=True):
            cells = {
                field: row[field].split() if isinstance(value, tuple) else row[field] or None
                for field, value in record
            }
            assert type(record)(**cells) == record
