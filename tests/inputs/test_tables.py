"""Label tables as people save them."""

import io

import openpyxl
import pandas as pd
import pytest

from fastflow.common.labels import find_classes, match_labels
from fastflow.inputs.cells import open_layouts
from fastflow.inputs.tables import read_table

CLEAN = "file,label\nimg/é 1.jpg,NA\nimg/2.jpg,None\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title and blanks": ("Labels, second round\n,\n\n" + CLEAN + ",\n\n").encode(),
    "quoted": '"file";"label"\n"img/é 1.jpg";"NA"\n"img/2.jpg";"None"\n'.encode(),
    "a title like a column": ("Label,\n" + CLEAN).encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "retyped header": CLEAN.replace("file,label", " File , LABEL").encode(),
    "joined files": CLEAN.replace("img/2", "file,label\nimg/2").encode(),
    "a title in prose": ("The file and label of each image\n" + CLEAN).encode(),
    "pasted from a chat": f"```csv\n{CLEAN}```\n".encode(),
    "unseen spaces": CLEAN.replace("NA", "\u200bNA\xa0").encode(),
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
        ("file age label\na.jpg 1 x\nb.jpg y \n", "row 3: 2 cells"),
        ("file,label\na.jpg,\0", "is not text"),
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


def test_underscores_make_no_number_and_wide_letters_no_class():
    assert find_classes(["3_9", "39"]) == ["39", "3_9"]
    assert match_labels(["Ｍale", "Male."], ["Female", "Male"]) == [1, 1]


def test_parquet(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, dtype={"label": "category"})
    frame.set_index("file").to_parquet(path := tmp_path / "t.parquet")
    check(read_table(path, ["label"]), tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="parquet is not a readable table"):
        read_table(path, ["label"])


def test_merged_cells_hold_for_each_row_and_two_sheets_are_not_guessed_between(tmp_path):
    book = openpyxl.Workbook()
    for row in [("file", "label"), ("a", "x"), ("b", None), ("c", None)]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ["label"]).column("label") == ["x", "x", ""]
    book.copy_worksheet(book.active)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="sheet 'Sheet' and sheet 'Sheet Copy'"):
        read_table(tmp_path / "t.xlsx", ["label"])


def test_rows_keep_their_numbers_across_batches(tmp_path):
    lines = ["file;p", *(f"{i};0,{i}" for i in range(1000))]
    lines[300], lines[600], lines[900] = "", "\ufefffile;p", "x;oops"
    (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    table = read_table(tmp_path / "t.csv", ["p"])
    assert len(table.files(None)) == 998
    assert table.select([997, 5, 0]).select([1, 0]).numbers("p").tolist() == [0.5, 0.999]
    with pytest.raises(ValueError, match="row 901: 'oops' is not a number"):
        table.numbers("p")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(ValueError, match="the limit is 4,294,967,296"):
        read_table(tmp_path / "t.csv", ["label"])


def test_a_long_cell_in_another_column(tmp_path):
    (tmp_path / "t.csv").write_text(f"label,mask\na,{'x' * 200_000}\n")
    assert read_table(tmp_path / "t.csv", ["label"]).column("label") == ["a"]


def test_a_workbook_gives_no_cell_beyond_its_data(tmp_path):
    book = openpyxl.Workbook()
    for row in [("file", "label"), (), ("a", "x"), ("b",)]:
        book.active.append(row)
    for place in ("XFD3", "Z1048576"):
        book.active[place].font = openpyxl.styles.Font(bold=True)
    book.active.merged_cells.add("B3:B1048576")
    book.save(tmp_path / "t.xlsx")
    with open_layouts(tmp_path / "t.xlsx") as layouts:
        (rows,) = (list(start()) for start in layouts.values())
    assert rows == [["file", "label"], [], ["a", "x"], ["b", "x"]]
