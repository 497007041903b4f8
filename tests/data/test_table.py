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
        CLEAN.replace("\n00", "\nimages\\00"),
        CLEAN.replace(",0,", ",0.0,").replace(",1,", ",1.0,"),
        CLEAN.replace("image,label,patient", "File Name,Diagnosis,Patient ID"),
        CLEAN + "001.png,0,7\n",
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
    assert load(CLEAN.replace(",7\n", ",\n")).rows.unit.nunique() == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "004.png,0,8\n", "line 5: no image '004.png'"),
        (CLEAN.replace(",0,", ",,"), "line 2: the label '' is blank or uncertain"),
        (CLEAN.replace(",0,", ",-1.0,"), "line 2: the label '-1' is blank or uncertain"),
        (CLEAN.replace(",0,", ",Mel,").replace(",1,", ",mel,"), "line 3: the label 'mel' is spelled 'Mel'"),
        (CLEAN.replace("patient", "split"), "line 2: the split '7'"),
        (CLEAN.replace("label", "finding"), "image, finding, patient. Use --label-column"),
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
