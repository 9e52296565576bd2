"""A file as users save it gives the same catalog as a clean one, or a message that names the cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from catalogs import counts, photo, surveyed, write_csv

from pmtl_lightning import InputError, check
from pmtl_lightning.catalog import text_files

HEADER = ["id", "title", "description", "category"]
ROWS = [
    ["007", 'Crème brûlée, 12" dish', "One; two\nthree", "Épicerie > Café"],
    ["7", "NA", "", "Épicerie > Thé & infusions, vrac"],
    ["1.10", "Œuf à 2 €", "None", "NA > None"],
    ["1.1", "Plain", "x", "1.10 > 007"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def workbook(sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


FILES = {
    "semicolons.csv": delimited(delimiter=";").encode(),
    "tabs.tsv": delimited(delimiter="\t").encode(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "crlf.csv": delimited(lineterminator="\r\n").encode(),
    "cr.csv": delimited(quoting=csv.QUOTE_ALL, lineterminator="\r").encode(),
    "windows.csv": delimited(delimiter=";").encode("cp1252"),
    "utf16.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf16-big-endian.txt": ("\ufeff" + delimited()).encode("utf-16-be"),
    "blank-rows.csv": delimited([[], HEADER, ROWS[0], [], ["  "], *ROWS[1:], ["", "", "", ""]]).encode(),
    "title.csv": delimited([["Export, spring"], ["Name", "Shop"], [], HEADER, *ROWS], delimiter=";").encode(),
    "header-case.CSV": delimited([[" ID", "Title ", "DESCRIPTION", " Category "], *ROWS]).encode(),
    "trailing-delimiter.csv": delimited([HEADER, *([*row, ""] for row in ROWS)]).encode(),
    "packed.csv.gz": gzip.compress(delimited().encode("cp1252")),
    "lines.jsonl": "".join(json.dumps(record) + "\n\n" for record in RECORDS).replace('"1.10",', "1.10,").encode(),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "book.xlsx": workbook([[["Notes"]], [["Spring"], [], [None, *HEADER], *([None, *row] for row in ROWS)]]),
}


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def test_the_clean_file_keeps_ids_and_labels_as_text():
    rows = surveyed(saved("clean.csv", delimited())).rows
    assert [row.id for row in rows] == ["007", "7", "1.10", "1.1"]
    assert [" > ".join(row.label) for row in rows] == [row[3] for row in ROWS]
    assert (rows[0].title, rows[0].details, rows[1].title) == ('Crème brûlée, 12" dish', "One; two three", "NA")


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_clean_catalog(name):
    assert surveyed(saved(name, FILES[name])).rows == surveyed(saved("clean.csv", delimited())).rows


def test_a_parquet_folder_is_one_table_and_its_partitions_are_text():
    pd.DataFrame(RECORDS).to_parquet("parts", partition_cols=["category"])
    assert {(row.id, " > ".join(row.label)) for row in surveyed(Path("parts")).rows} == {(r[0], r[3]) for r in ROWS}


def test_a_category_merged_down_a_sheet_labels_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in [["title", "category"], ["a", "A"], ["b"], ["c", "B"]]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save("t.xlsx")
    assert [row.label for row in surveyed(Path("t.xlsx")).rows] == [("A",), ("A",), ("B",)]


def test_windows_1252_is_found_when_the_first_accent_comes_late():
    rows = [[str(number), "plain " * 20, "", "A"] for number in range(5000)]
    table = saved("late.csv", delimited([HEADER, *rows, ["x", "Café", "", "B"]]).encode("cp1252"))
    assert surveyed(table).rows[-1].title == "Café"


def test_a_row_with_too_many_fields_is_reported_by_line_and_never_shifted():
    table = saved("t.csv", 'id,title,category\n1,"two\nlines",A\n2,Tie, Cufflink,B\n3,Hat,B\n4,Cap, red,\n')
    found = surveyed(table)
    assert [(f.line, f.id) for f in found.findings if f.kind == "too_many_fields"] == [(4, "2"), (6, "4")]
    assert found.taxonomy.leaves == [("A",), ("B",)]


def test_a_title_above_the_header_and_a_short_row_are_counted():
    found = counts(saved("t.csv", "Spring\nid,category,title,description\n1,A,a\n2,B,b,c\n"))
    assert (found["above_header"], found["too_few_fields"]) == (1, 1)


def test_a_folder_tree_of_photos_is_a_table():
    for shade, name in enumerate(["Men/Shoes/a,1.png", "Women/Shoes/b.PNG", "Women/.thumbs/c.png"]):
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_bytes(photo(shade))
    found = surveyed(Path("tree").absolute())
    assert found.taxonomy.leaves == [("Men", "Shoes"), ("Women", "Shoes")]
    assert all(row.photo for row in found.rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", 'id,title,category\n1,a,A\n2,"open,B\n3,c,C\n', "line 3.*quote"),
        ("t.csv", "id,title,category\n1,é,A\n".encode() + "2,é,B\n".encode("cp1252"), "one encoding"),
        ("t.csv", "id,foo,bar\n1,2,3\n", "Its columns are: id, foo, bar"),
        ("t.csv", "id,title,Title,category\n1,a,b,A\n", "2 columns named"),
        ("t.csv", "title,category\n" + "x" * 1_000_001 + ",A\n", "1,000,000 characters"),
        ("t.csv", "title,category\na," + ">".join("x" * 13), "limit of 12"),
        ("t.jsonl", '[{"title": "a"}]', "one object a line"),
        ("t.jsonl", '{"title": "a"}\n{"title": }', "line 2"),
        ("t.jsonl", json.dumps({"title": "x" * 1_000_001, "category": "A"}), "1,000,000 characters"),
        ("t.parquet", "not parquet", "cannot be read"),
        ("t.xlsx", "not a workbook", "cannot be read"),
        ("t.csv.gz", gzip.compress(delimited().encode())[:-20], "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        check(saved(name, content))


def test_an_endless_line_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(InputError, match="limit of 100 characters"):
        check(write_csv("t.csv", [{"title": "x" * 200, "category": "A"}]))


def test_sheets_with_the_same_columns_are_one_table_and_another_is_reported():
    reversed_sheet = [row[::-1] for row in (HEADER, *ROWS[2:])]
    book = saved("t.xlsx", workbook([[HEADER, *ROWS[:2]], reversed_sheet, [["id", "title"], ["9", "Old"]]]))
    assert surveyed(book).rows == surveyed(saved("clean.csv", delimited())).rows
    assert counts(book)["other_sheet"] == 1


def test_a_row_that_spills_into_a_padded_header_has_too_many_fields():
    found = surveyed(saved("t.csv", "id,title,category,\n1,a,A,\n2,b,B,\n3,Boots, brown,A\n"))
    assert (found.taxonomy.leaves, found.summary()["findings"][0]["kind"]) == ([("A",), ("B",)], "too_many_fields")


@pytest.mark.parametrize("delimiter", ",\t")
def test_two_stray_quotes_that_swallow_rows_are_reported(delimiter):
    lines = ["id,title,category", '1,"Big hat,A', "2,b,B", "3,c,B", '4,Pizza 12",B', "5,e,A"]
    assert counts(saved("t.txt", "\n".join(lines).replace(",", delimiter)))["stray_quote"] == 1


def test_a_photo_tree_follows_links_without_looping_and_counts_other_files():
    for shade, name in enumerate(["tree/A/a.png", "tree/A/b.heic", "store/c.png"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(photo(shade))
    Path("tree/B").symlink_to("../store")
    Path("tree/A/loop").symlink_to("..")
    assert [row.id for row in surveyed(Path("tree")).rows] == ["A/a.png", "B/c.png"]
    assert counts("tree")["not_a_photo"] == 1


def test_half_a_character_in_json_is_kept_as_an_escape():
    assert surveyed(saved("t.jsonl", '{"id": "a\\ud83d", "title": "b", "category": "A"}')).rows[0].id == "a\\ud83d"


def test_a_sheet_that_was_copied_repeats_its_ids():
    Path("book.xlsx").write_bytes(workbook([[HEADER, *ROWS]] * 2))
    assert counts("book.xlsx")["repeated_id"] == len(ROWS)


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_a_record_of_nulls_is_a_row(name):
    frame = pd.DataFrame({"title": ["a", None, "b"], "category": ["A", None, "B"]})
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    assert check(name)["rows"] == 3
