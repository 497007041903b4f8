import openpyxl
import pytest

import medrobust as mr
from tests.helpers import write_image

CLEAN = "image,label,patient\n001.png,0,7\n002.png,1,007\n003.png,1,7\n"


@pytest.fixture
def load(tmp_path):
    for number in (1, 2, 3):
        write_image(tmp_path / "images" / f"00{number}.png", number)

    def load(text, **options):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return mr.load_dataset(tmp_path / "labels.csv", size=12, **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", ",\n\n,,\n"),
        CLEAN.replace(".png", ""),
        CLEAN.replace(",0,", ",０,"),
        CLEAN.replace("\n00", "\nimages\\00"),
        CLEAN.replace(",0,", ",0.0,").replace(",1,", ",1.0,"),
        CLEAN.replace("image,label,patient", "File Name,Diagnosis,Patient ID"),
        CLEAN + "001.png,0,7\n",
        "sep=;\nCohort A, exported 2024\n\n" + CLEAN.replace(",", ";").replace(";0;", ";0,0;"),
        CLEAN.replace("\n00", "\nC:\\study\\images\\00"),
        CLEAN.replace(".png", ".PNG"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n00", "\n").replace(".png", ""),
        "image,0,1,patient\n001.png,1.0,0.0,7\n002.png,0.0,1.0,007\n003.png,0.0,1.0,7\n",
    ],
)
def test_tables_as_people_save_them_read_the_same(load, text):
    data = load(text)
    assert (data.labels.tolist(), data.rows.group.tolist(), data.positive) == ([0, 1, 1], ["7", "007", "7"], "1")
    assert data.digest == load(CLEAN).digest


def test_columns_can_be_named_and_a_folder_stands_for_its_table(load, tmp_path):
    options = {"image_column": "a", "label_column": "b", "group_column": "c", "images": tmp_path / "images"}
    digest = load(CLEAN.replace("image,label,patient", "a,b,c"), **options).digest
    assert digest == load(CLEAN).digest == mr.load_dataset(tmp_path, size=12).digest


def test_blank_groups_are_not_one_patient(load):
    assert load(CLEAN.replace(",7\n", ",\n")).rows.cluster_id.nunique() == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "004.png,0,8\n", "line 5: no image '004.png'"),
        (CLEAN.replace(",0,", ",,"), "line 2: the label '' is blank or uncertain"),
        (CLEAN.replace(",0,", ",-1.0,"), "line 2: the label '-1' is blank or uncertain"),
        (CLEAN.replace("patient", "split"), "line 2: the split '7'"),
        (CLEAN.replace("label", "result"), "image, result, patient. Use --label-column"),
        (CLEAN + "001.png,0,7,8\n", "line 5: 4 cells"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("image,label\n", "at least one row"),
    ],
)
def test_a_bad_table_is_refused_with_line_and_cause(load, text, cause):
    with pytest.raises(mr.InputError, match=rf"(?s)labels\.csv.*{cause}"):
        load(text)


def test_a_name_that_fits_two_files_is_refused(load, tmp_path):
    write_image(tmp_path / "images" / "001.jpg", 9)
    with pytest.raises(mr.InputError, match=r"001\.jpg or images/001\.png"):
        load(CLEAN.replace(".png", ""))


def test_a_missing_file_never_borrows_another_rows(load):
    with pytest.raises(mr.InputError, match="line 5: no image '1'"):
        load(CLEAN + "1,1,9\n")


def test_an_excel_workbook_reads_as_it_shows(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("cohort")
    for row in (["Cohort A"], [], ["Image", "Label", "Patient"], [1, 0, 7], [2, 1.0, 7], [3, 1, "7"]):
        sheet.append(row)
    sheet["C5"].number_format = "000"
    book.save(tmp_path / "labels.xlsx")
    assert mr.load_dataset(tmp_path / "labels.xlsx", size=12).digest == load(CLEAN).digest
    book.copy_worksheet(sheet)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(mr.InputError, match="--sheet"):
        mr.load_dataset(tmp_path / "labels.xlsx", size=12)
    assert len(mr.load_dataset(tmp_path / "labels.xlsx", size=12, sheet="cohort")) == 3


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"uncertain": "drop"}, ["Mel", "nv"]),
        ({"uncertain": "nv"}, ["Mel", "nv", "nv"]),
        ({"map": ["mel,-1=ill", "nv=normal"]}, ["ill", "normal", "ill"]),
        ({"where": "view=pa"}, ["Mel", "nv"]),
        ({"where": ["view!=lateral", "image~2,3"]}, ["nv"]),
        ({"skip_bad": True}, ["Mel", "nv"]),
    ],
)
def test_policies_mappings_and_filters(load, options, labels):
    assert load("image,dx,view\n001,Mel,PA\n002,nv,PA\n003,-1.0,Lateral\n", **options).rows.label.tolist() == labels


def test_a_split_column_is_known_by_its_values(load):
    assert load("image,dx,Usage\n001,a,Train\n002,b,Train\n003,b,Test\n").rows.split.tolist() == [
        "train",
        "train",
        "test",
    ]


def test_a_slip_in_one_hot_columns_is_a_problem_of_its_line(load):
    data = load("image,a,b\n001,1.00E+00,\n002,0,1\n003,1,-1\n", label_column="a,b", skip_bad=True)
    assert data.rows.label.tolist() == ["a", "b"]
    assert "line 4" in data.skipped[0]


def test_labels_that_differ_in_case_are_one_class(load):
    assert load("image,dx\n001,Mel\n002,mel\n003,mel\n").classes == ("mel",)


def test_problems_of_the_table_and_of_the_files_come_at_once(load, tmp_path):
    (tmp_path / "images" / "002.png").write_bytes(b"")
    with pytest.raises(
        mr.InputError, match=r"(?s)3 problems.*line 2.*uncertain.*line 5: no image.*002\.png: the file is empty"
    ):
        load(CLEAN.replace(",0,", ",,") + "004.png,0,8\n")


@pytest.mark.parametrize(
    "text", ["image,label\n" + "a,0\n" * 1_100_000, "image,label" + "," * 11_000_000], ids=["rows", "cells"]
)
def test_a_table_past_the_limits_is_refused(load, text):
    with pytest.raises(mr.InputError, match="limits are 1,000,000 rows"):
        load(text)


def test_a_dataset_prints_its_counts_as_text_and_names_no_patient(tmp_path):
    label, lines = "<b>$ill$</b>", ["image,label,patient,split"]
    for number in range(5):
        write_image(tmp_path / f"Smith{number}.png", number)
        lines.append(f"Smith{number},{label if number % 2 else 'normal'},Jones{number},{'train' if number else 'test'}")
    (tmp_path / "labels.csv").write_text("\n".join([*lines, "Smith9,normal,Jones9,test"]))
    data = mr.load_dataset(tmp_path / "labels.csv", size=8, skip_bad=True)
    assert repr(data).splitlines() == [
        "Dataset labels.csv",
        "  images    5, grey, 8 x 8 px",
        f"  classes   {label} (2), normal (3)",
        f"  positive  {label}",
        "  splits    train (4), test (1)",
        "  groups    5",
        "  warnings  2, in .warnings",
    ]
    page = data._repr_html_()
    assert "&lt;b&gt;$ill$&lt;/b&gt; (2), normal (3)" in page
    assert not [text for text in ("<b>", "Smith", "Jones") if text in page]
    assert "images    0, grey" in repr(data.split("val"))
