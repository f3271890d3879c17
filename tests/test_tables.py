"""Label tables as people save them."""

import openpyxl
import pandas as pd
import pytest

from fastflow.classes import find_classes, match_labels
from fastflow.inputs.tables import read_table

CLEAN = "file,label\nimg/é 1.jpg,NA\nimg/2.jpg,None\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title and blanks": ("Labels, second round\n,\n\n" + CLEAN + ",\n\n").encode(),
    "quoted": '"file";"label"\n"img/é 1.jpg";"NA"\n"img/2.jpg";"None"\n'.encode(),
    "a title like a column": ("Label,\n" + CLEAN).encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "retyped header": CLEAN.replace("file,label", " File , LABEL").encode(),
    "joined files": CLEAN.replace("img/2", "file,label\nimg/2").encode(),
    "more columns": 'n,label,note,file\n1,NA,"a, b",img/é 1.jpg\n2,None,,img/2.jpg\n'.encode(),
}


def check(table, folder):
    assert table.paths(None, None) == [folder / "img/é 1.jpg", folder / "img/2.jpg"]
    assert table.column("label") == ["NA", "None"]


@pytest.mark.parametrize("name", VARIANTS)
def test_text_tables(tmp_path, name):
    (tmp_path / "t.csv").write_bytes(VARIANTS[name])
    check(read_table(tmp_path / "t.csv", ["label"]), tmp_path)


def test_a_workbook_with_a_cover_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About these labels"])
    sheet = book.create_sheet()
    for line in ["Title", "", *CLEAN.splitlines()]:
        sheet.append(line.split(","))
    book.save(tmp_path / "t.xlsx")
    check(read_table(tmp_path / "t.xlsx", ["label"]), tmp_path)


def test_a_dataframe_keeps_its_gaps():
    frame = pd.DataFrame({"path": ["a", "b"], "label": [1.0, None]})
    assert read_table(frame, ["label"]).column("label") == ["1.0", ""]


def test_celeba(tmp_path):
    (tmp_path / "list.txt").write_text("2\nBald Male Young \n1.jpg -1  1 -1\n2.jpg  1 -1 -1\n")
    table = read_table(tmp_path / "list.txt", ["Male"])
    assert (table.files(None), table.column("Male")) == (["1.jpg", "2.jpg"], ["1", "-1"])


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "it is empty"),
        ("file,label\n", "no rows"),
        ("file,gender\na.jpg,x\n", "no column 'label': its header seems to be 'file', 'gender'"),
        ("file,label\na.jpg,x\nb,c.jpg,y\n", "row 3: 3 cells"),
        ("file,label\n,x\n", "row 2: 'file' is empty"),
        ("file,label,label\na.jpg,x,y\n", "several columns 'label'"),
        ("file,path,label\na.jpg,b.jpg,x\n", "which column"),
        ('file,label\na.jpg,"x\nb.jpg,y\n', "not a readable table"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        table = read_table(tmp_path / "t.csv", ["label"])
        table.files(None)
        table.column("label")


def test_spellings_of_one_class_are_merged_with_a_word():
    with pytest.warns(UserWarning, match="count as one class") as caught:
        classes = find_classes(["Male", "male", "Male", "10", "2", "2.0", "2", "nan", ""])
    assert classes == ["2", "10", "Male", "nan"] and len(caught) == 2
    assert match_labels(["MALE", "2.0", "", "nan"], classes) == [2, 0, -1, 3]


def test_classes_that_differ_only_in_case_stay_apart():
    assert match_labels(["a", "A"], ["A", "a"]) == [1, 0]


def test_labels_that_a_spreadsheet_turned_into_dates_are_named():
    with pytest.raises(ValueError, match="no class for the labels '9-Mar'"):
        match_labels(["9-Mar", "20-29"], ["3-9", "20-29"])
