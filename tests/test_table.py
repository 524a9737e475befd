import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kitlib.base.errors import UserError
from kitlib.data.tables import as_text, column, natural, numbers, read_table
from kitlib.loading import limits

CLEAN = "id,site,age\n007,Größe,1.5\n1e5,lower leg,\nNA,arm,30\n"
ROWS = [["007", "Größe", "1.5"], ["1e5", "lower leg", ""], ["NA", "arm", "30"]]
UNTIDY = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "separator hint": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title": ("Labels of 2020\n" + CLEAN).encode(),
    "padded title": ("Labels,,\nExported,today,\n,,\n" + CLEAN).encode(),
    "comment": ("# made by a script, twice\n" + CLEAN).encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "empty columns": CLEAN.replace("\n", ",,,\n").encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "short row": CLEAN.replace("leg,", "leg").encode(),
    "repeated header": CLEAN.replace("NA,", "id,site,age\nNA,").encode(),
    "index": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())).encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def saved(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    return tmp_path / "t.csv"


@pytest.mark.parametrize("form", UNTIDY)
def test_an_untidy_table_reads_as_the_clean_one(tmp_path, form):
    table = read_table(saved(tmp_path, UNTIDY[form]))
    assert list(table.columns) == ["id", "site", "age"]
    assert table.to_numpy().tolist() == ROWS
    assert list(table.index) == [0, 1, 2]


LABELS = ["café", "é", "Größe", "5 €", "€", "a\xa0b", "1\xa0200", "ñ", "°C", "µm", "±2", "œuf", "N°", "charset=utf-16"]
# In Windows-1252 each of these holds bytes that are sound UTF-8.
LABELS += ["„Maß“", "«\xa0café\xa0»", "10\xa0\xd7\xa020", "“CAFÉ”", "„MENÜ“"]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_odd_label_is_read_in_each_encoding(tmp_path, label, encoding):
    table = read_table(saved(tmp_path, f"id,y\na,{label}\nb,x\n".encode(encoding)))
    assert table.to_dict("list") == {"id": ["a", "b"], "y": [label, "x"]}


@given(st.text(st.characters(codec="utf-8", min_codepoint=0xA1), min_size=1))
def test_sound_utf8_is_never_taken_for_another_encoding(tmp_path_factory, label):
    path = saved(tmp_path_factory.getbasetemp(), f"id,y\na,{label}\n".encode())
    assert read_table(path)["y"].tolist() == [label.strip()]


@pytest.mark.parametrize("count", [2, 1500])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("gbk", ["苹果", "香蕉", "橙子"]),
        ("cp1251", ["кошка", "собака"]),
        ("cp1251", ["Роза", "Лилия"]),
        ("koi8_r", ["кошка", "собака"]),
        ("euc_kr", ["고양이", "강아지"]),
    ],
)
def test_another_code_page_is_refused_with_the_fix(tmp_path, encoding, labels, count):
    text = "id,y\n" + "".join(f"img_{at}.jpg,{label}\n" for at, label in enumerate(labels * count))
    with pytest.raises(UserError, match=r'(?s)t\.csv.*Save it as "CSV UTF-8"'):
        read_table(saved(tmp_path, text.encode(encoding)))


def test_ids_stay_text(tmp_path):
    ids = ["007", "1e5", "None", "NA", "nan", "1234567890123456789", "1.10"]
    assert read_table(saved(tmp_path, "\n".join(["id", *ids]).encode()))["id"].tolist() == ids


def test_a_zipped_table_and_a_very_long_cell(tmp_path):
    runs = "1 2 " * 100_000 + "9 9"
    with zipfile.ZipFile(tmp_path / "train.csv.zip", "w") as archive:
        archive.writestr("README.txt", "The labels")
        archive.writestr("train.csv", f"id,rle\na,\nb,{runs}\nc,\n")
    assert read_table(tmp_path / "train.csv.zip")["rle"].tolist() == ["", runs, ""]


def test_row_numbers_are_those_of_a_spreadsheet(tmp_path):
    assert list(read_table(saved(tmp_path, b"Title\nid,x\na,1\n\nb,2\n"), numbered=True).index) == [3, 5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"PK\3\4\0\0\0", "not a text table"),
        (b"id,x,x\na,1,2\n", "several columns named 'x'"),
        (b"id,x\na,red, rose\nb,c\n", "row 2 has more cells"),
        (b"id,x\n" + b"a,b\n" * 60 + b"a,red, rose\n", "line 62"),
        (b'id,x\na,"open\nb,c\n', "not a regular table"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"t\.csv.*{cause}"):
        read_table(saved(tmp_path, content))


def test_a_gzipped_table_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 20)
    with pytest.raises(UserError, match=r"t\.csv.* bytes"):
        read_table(saved(tmp_path, UNTIDY["gzip"]))


@given(st.binary(max_size=60) | st.text(',;\t|"\n\r #a1é\x0c', max_size=60).map(str.encode))
def test_any_bytes_give_a_table_of_text_or_a_message(tmp_path_factory, content):
    try:
        table = read_table(saved(tmp_path_factory.getbasetemp(), content))
    except UserError:
        return
    assert all(isinstance(cell, str) for cell in table.to_numpy().ravel())


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "", "NA", "-inf", "2e3"], [1.5, np.nan, np.nan, -np.inf, 2000]),
        (["1,5", "1,234", "7"], [1.5, 1.234, 7]),
        (["1,200.5", "1,234"], [1200.5, 1234]),
        (["1.200,5", "1\xa0300,5"], [1200.5, 1300.5]),
        (["(4.0)", "4-", "\N{MINUS SIGN}4", "#DIV/0!"], [-4, -4, -4, np.nan]),
        (["1.234"], [1.234]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    np.testing.assert_array_equal(numbers(pd.Series(cells)), values)


@pytest.mark.parametrize("cells", [["1,234", "7"], ["1,5", "2.5"], ["1_000"], ["1 200"], ["3", "about 4"]])
def test_doubtful_numbers_are_not_guessed(cells):
    assert numbers(pd.Series(cells)) is None


def test_a_dataframe_becomes_text():
    frame = pd.DataFrame({"id": [2**62 + 1, 7], "grade": [3.0, None], "tags": [[b"a b", "c"], []]}).set_index("id")
    assert as_text(frame, "").to_numpy().tolist() == [["4611686018427387905", "3", "a b|c"], ["7", "", ""]]


def test_a_column_is_found_in_any_case_or_the_candidates_are_listed():
    table = pd.DataFrame(columns=["Image name", "Risk of edema"])
    assert column(table, "risk_of_edema ", "t.csv") == "Risk of edema"
    with pytest.raises(UserError, match=r"Its columns are: Image name, Risk of edema"):
        column(table, "Imag name", "t.csv")


def test_natural_order():
    names = ["-1", "1.5", "2", "10", "ant", "Bee", "c2", "c10"]
    assert sorted(reversed(names), key=natural) == names


def test_a_parquet_table_has_a_limit(tmp_path, monkeypatch):
    pd.DataFrame({"id": range(99)}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 20)
    with pytest.raises(UserError, match=r"t\.parquet.* bytes"):
        read_table(tmp_path / "t.parquet")
