import contextlib
import random
import zipfile

import openpyxl
import pytest

from ccgr_data.catalog import Person
from ccgr_data.errors import DataError, UsageError
from ccgr_data.ingest.ccgr import subject_table
from ccgr_data.ingest.ccgr.subject_table import read_demographics
from ccgr_data.store import Location, Store

CLEAN = "subject,age,gender\n7,34,F\n601,9,M\n1000,,\n"
PEOPLE = {7: Person(age=34, gender="female"), 601: Person(age=9, gender="male"), 1000: Person()}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "subjects.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_demographics(path, **options).people

    return read


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return (tmp_path / "book.xlsx").read_bytes()

    return workbook


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", " , ", "   ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,,\n", ",,\n")),
        "\ufeff" + CLEAN,
        "Subjects, by age and gender\nexported today\n\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + CLEAN,
        'SEX,note,Age (years),Subject_ID\nfemale,"a,\nb",34,007\nMale,,9.0,601.0\n,x,,\'1000',
        '"id";"age";"gender"\n"7,0";"34,0";"f"\n601;9 years;m\n1000;N/A;unknown',
        ",subject,age,gender\n0,7,34.0,F\n1,601,9.0,M\n2,1000,NaN,",
        "# id,age,sex\n7.000e+00,3.400e+01,F\n6.010e+02,9.000e+00,M\n1.000e+03,nan,",
        "编号,性别,年龄\n\uff17,女,34岁\n601,男,9\n1000",
    ],
)
def test_every_usual_form_gives_the_same_people(read, text):
    assert read(text) == PEOPLE


def test_one_of_age_and_gender_is_enough(read):
    assert read("id,sex\n7,F") == {7: Person(gender="female")}
    assert read("id,age group,age\n7,31-45,34") == {7: Person(age=34)}


def test_every_sheet_with_a_header_is_read(read, workbook):
    content = workbook(
        train=[["Title"], [], [None, "ID", "Age", "Gender"], [None, "007", 34.0, "女"]],
        notes=[[None, "not", "a", "subject"]],
        test=[["sex", "subject", "age"], ["M", 601, 9], [], [None, 1000]],
    )
    assert read(content) == PEOPLE
    with pytest.raises(DataError, match=r"sheet 'ages', row 3: An age .* got '0'"):
        read(workbook(ages=[["id", "age"], [], [7, 0]]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("8,20,1", "A number does not say which"),
        ("8,20,x", "A gender is .* got 'x'"),
        ("7,35,F", "Subject 7 has age=35 .* but age=34 .* in row 2"),
        *((f"8,{age},M", f"1 to 120.* got '{age}'") for age in (0, 121, -3, 20.5, 1990, "inf")),
        *((f"{subject},20,M", f"1 to 1000; got '?{subject}") for subject in (0, 1001, 7.5, "")),
        ("1.000,20,M", "could be 1 or 1000"),
        ("8,20,5,M", "4 cells, but the header has 3"),
    ],
)
def test_a_fault_is_named_with_its_row(read, row, message):
    with pytest.raises(DataError, match=f"row 5: .*{message}"):
        read(CLEAN + row)


def test_many_faults_are_counted(read):
    with pytest.raises(DataError, match=r"(?s)row 2: .*row 11: .*and 20 more"):
        read("id,sex\n" + "7,0\n" * 30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no subjects"),
        ("7,34,F", "needs a header"),
        ("id,subject,age\n1,7,34", "Both 'id' and 'subject'"),
        ('id,age,note\n7,34,"tall\n8,20,\n', "Check its quotes"),
        (b"\xd0\xcf\x11\xe0 and more", "old or encrypted Excel"),
        (b"PK\x03\x04 and more", "cannot be read as XLSX"),
    ],
)
def test_what_is_no_table_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("header", ["被试编号,年龄,性别", "subject,age,gender"])
@pytest.mark.parametrize("count", [2, 5, 40, 970])
def test_tables_as_chinese_excel_saves_them(read, encoding, header, count):
    rows = [f"{n},{6 + n % 60},{'男女'[n % 2]}" for n in range(1, count + 1)]
    content = "\r\n".join([header, *rows]).encode(encoding)
    people = {
        n: Person(age=6 + n % 60, gender=("male", "female")[n % 2]) for n in range(1, count + 1)
    }
    assert read(content) == read(content, encoding=encoding) == people


def test_a_western_table_with_accents(read):
    assert read("subject;age;name\n7;34;José Müller\n".encode("cp1252")) == {7: Person(age=34)}


@pytest.mark.parametrize("heading", ["被试编号", "walker", "学号"])
def test_an_id_that_counts_rows_is_not_taken_for_the_subject(read, heading):
    with pytest.raises(DataError, match=f"'ID' .*'{heading}'"):
        read(f"ID,{heading},年龄,性别\n1,7,34,女\n2,601,9,男")


def test_the_columns_are_named(ccgr, tree, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text("ID,age at recording,age group,Sex,height\n1,34,31-45,F,170")
    result = ccgr("ingest", tree / "1", "--to", tmp_path / "store", "--demographics=~/a.csv")
    assert "the subject from 'ID', the age from 'age at recording', the gender from" in result.err
    assert "Left out: 'age group', 'height'" in result.err
    assert Store(Location(tmp_path / "store")).manifest.people == {1: PEOPLE[7]}


def test_wrong_arguments_are_wrong_use(read, tmp_path):
    with pytest.raises(UsageError, match="Unknown text encoding"):
        read(CLEAN, encoding="utf-9")
    with pytest.raises(UsageError, match="there is none"):
        read_demographics(tmp_path / "absent.csv")


def test_limits(read, tmp_path):
    with pytest.raises(DataError, match="bytes"):
        read(CLEAN + "\n" * subject_table.MAX_BYTES)
    with pytest.raises(DataError, match="100,000 rows"):
        read(CLEAN + "7\n" * subject_table.MAX_ROWS)
    with pytest.raises(DataError, match="cells"):
        read(CLEAN + "," * subject_table.MAX_CELLS)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(subject_table.MAX_BYTES + 1))
    with pytest.raises(DataError, match="once unzipped"):
        read_demographics(tmp_path / "bomb.xlsx")


def test_damage_raises_only_our_error(read, workbook):
    generator = random.Random(0)
    for clean in (CLEAN.encode(), workbook(ages=[["id", "age"], [7, 34]])):
        for _ in range(100):
            damaged = bytearray(clean)
            damaged[generator.randrange(len(clean))] = generator.randrange(256)
            with contextlib.suppress(DataError):
                assert all(1 <= subject <= 1000 for subject in read(damaged))
