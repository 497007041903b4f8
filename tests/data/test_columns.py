"""What is taken from a table, what is asked, and what is said to be left unread."""

import numpy as np
import pytest

import medrobust as mr
from medrobust.api.data import reopen_dataset
from medrobust.cli import main
from tests.helpers import noise, write_image

SIDES = ["train", "train", "val", "test"]


@pytest.fixture
def load(tmp_path):
    for number in range(4):
        write_image(tmp_path / f"i{number}.png", number)

    def load(columns, **options):
        columns = {"image": ["i0", "i1", "i2", "i3"], "label": "0101"} | columns
        rows = zip(*([name, *values] for name, values in columns.items() if values), strict=True)
        (tmp_path / "t.csv").write_text("\n".join(map(",".join, rows)))
        return mr.load_dataset(tmp_path / "t.csv", size=12, **options)

    return load


@pytest.mark.parametrize("other", ["0011", "1010", "0102", ["ill", "normal"] * 2, ["0", "1", "0", ""]])
def test_label_columns_that_disagree_are_a_question(load, other):
    with pytest.raises(mr.InputError, match=r"t\.csv.*'label'.*'target'.*--label-column"):
        load({"target": other})
    assert load({"target": other}, label_column="label").digest == load({}).digest


@pytest.mark.parametrize("other", ["0101", ["0.0", "1.0"] * 2, ["normal", "ill"] * 2, "xxxx"])
def test_label_columns_that_agree_are_not(load, other):
    assert load({"target": other}).digest == load({}).digest


def test_image_columns_must_lead_to_the_same_files(load):
    digest, files = load({}).digest, [f"i{number}.png" for number in range(4)]
    assert load({"path": files}).digest == load({"image": "wxyz", "path": files}).digest == digest
    with pytest.raises(mr.InputError, match=r"'image'.*'path'.*--image-column"):
        load({"path": files[::-1]})
    assert load({"path": files[::-1]}, image_column="path").rows.image.tolist() == files[::-1]


@pytest.mark.parametrize(
    ("name", "values", "rules"),
    [
        ("use", ["", "train", "val", "test"], {"": "train"}),
        ("use", ["trian", "train", "val", "test"], "trian=train"),
        ("use", ["train", "train", "tune", "holdout"], ["tune=val", "holdout=test"]),
        ("use", ["", "", "val", "test"], "=train"),
        ("use", ["TrainSet", "TrainSet", "PublicTest", "x"], ["trainset=train", "publictest=val", "x=test"]),
        ("fold", ["0", "1.0", "2", "3"], ["0,1=train", "2=val", "3=test"]),
        ("is_test", "0021", {0: "train", 2: "val", 1: "test"}),
    ],
)
def test_nearly_a_split_is_a_question_with_answers(load, name, values, rules):
    with pytest.raises(mr.InputError, match=rf"t\.csv.*'{name}'.*line \d.*--split-column none"):
        load({name: values})
    assert load({name: values}, split_column="none").digest == load({}).digest
    assert load({name: values}, split_column=name, split_map=rules).rows.split.tolist() == SIDES
    with pytest.raises(mr.InputError, match=rf"line \d: the split .* in '{name}'"):
        load({name: values}, split_column=name)


def test_other_columns_are_not_taken_for_splits(load):
    others = {"test": ["pos", "neg"] * 2, "note": ["test", "a", "b", "c"], "dataset": "aabb", "stage": ["test"] * 4}
    assert load(others).digest == load({}).digest


def test_split_columns_must_agree(load):
    assert load({"split": SIDES, "set": ["Training", "", "valid", "test"]}).rows.split.tolist() == SIDES
    assert load({"split": [""] * 4, "set": SIDES}).rows.split.tolist() == SIDES
    with pytest.raises(mr.InputError, match=r"'split'.*'set'.*--split-column"):
        load({"split": SIDES, "set": SIDES[::-1]})


def test_a_run_stored_before_the_questions_gets_the_columns_that_it_took(load):
    data = load({"target": "0011", "fold": "0123"}, label_column="label", split_column="none")
    assert reopen_dataset(data.opened, False).digest == data.digest
    assert reopen_dataset({"path": data.opened["path"], "size": 12, "label_column": None}, False).digest == data.digest
    with pytest.raises(mr.InputError, match="--label-column"):
        reopen_dataset(data.opened | {"label_column": None}, False)


def test_check_names_the_columns_and_what_the_table_leaves_out(load, tmp_path, capsys):
    (tmp_path / "more.zip").write_bytes(b"PK")
    write_image(tmp_path / "extra.png", 9)
    found = mr.check(load({"Patient": "abcd", "lesion": "efgh", "use": SIDES, "age": "1234"}))
    assert found["columns"] == {
        "image": ["image"],
        "label": ["label"],
        "group": ["Patient", "lesion"],
        "split": ["use"],
    }
    with pytest.raises(SystemExit, match="0"):
        main(["check", str(tmp_path / "t.csv"), "--size", "12", "--out", str(tmp_path / "out")])
    said = capsys.readouterr().out
    for text in ("label: 'label'", "group: 'Patient', 'lesion'", "Other columns: age", "more.zip", "1 (extra.png)"):
        assert text in said


def test_every_array_of_a_npz_file_is_read_or_named(tmp_path):
    arrays = {"train_patients": np.arange(4), "external_images": noise(9, (4, 8, 8))}
    for number, split in enumerate(["train", "valid", "Testing"]):
        arrays |= {f"{split}_images": noise(number, (4 + number, 8, 8)), f"{split}_labels": np.arange(4 + number) % 2}
    np.savez(tmp_path / "a.npz", **arrays)
    found = mr.check(mr.load_dataset(tmp_path / "a.npz"))
    assert found["splits"] == {"train": 4, "val": 5, "test": 6}
    assert "not read: external_images, train_patients." in found["warnings"][0]


def test_what_gave_no_image_among_class_folders_is_named(tmp_path):
    for number, name in enumerate(["ill/a.png", "normal/p/a.png", "loose.png"]):
        write_image(tmp_path / name, number)
    for name in ("covid/all/more.zip", "ill/b.npy", "ill/notes.txt", "ill/Thumbs.db"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"other")
    named = [warning.rpartition(": ")[2] for warning in mr.load_dataset(tmp_path, size=8).warnings]
    assert named == ["loose.png.", "covid.", "covid/all/more.zip.", "ill/b.npy."]


def test_split_folders_are_never_taken_for_classes_or_patients(tmp_path):
    for number, (split, label) in enumerate((s, c) for s in ("train", "test") for c in ("ill", "normal")):
        write_image(tmp_path / "inside" / label / split / "a.png", number)
        write_image(tmp_path / "near" / f"seg_{split}" / label / "a.png", number)
    found = mr.check(mr.load_dataset(tmp_path / "inside", size=8))
    assert (found["classes"], found["splits"]) == ({"ill": 2, "normal": 2}, {"train": 2, "test": 2})
    with pytest.raises(mr.InputError, match="seg_test, seg_train"):
        mr.load_dataset(tmp_path / "near", size=8)
