"""No patient lies on both sides, and no model is scored on what it learned from."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import medrobust as mr
from medrobust.auditing.inputs.selection import Selection, select_cases
from medrobust.data.identifiers import normalised
from medrobust.models.storage.record import TrainingRecord, record_path
from medrobust.progress import Progress
from tests.helpers import linear, noise, write_image

COUNT = 40
SPELLINGS = [
    ("P7", "p7"),
    ("7", "7.0"),
    ("Zoë", "ZOE\u0308"),
    ("Ｐ７", "P7"),
    ("a\u00a0b", "a b\u200b"),
    ("1e+05", "100000"),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for n in range(COUNT):
        write_image(folder / f"{n}.png", n)

    def load(header, cells, **options):
        lines = [",".join(map(str, (n, n // 4 % 2, *cells(n)))) for n in range(COUNT)]
        (folder / "t.csv").write_text("\n".join([f"image,label,{header}", *lines]), encoding="utf-8")
        return mr.load_dataset(folder / "t.csv", size=12, **options)

    return load


def together(rows):
    return sorted(sorted(map(int, images)) for _, images in rows.groupby("cluster_id").image)


def scored(model, data, **selection):
    return sorted(map(int, select_cases(model, data, Selection(**selection), Progress(False)).rows.image))


def having_learned(record):
    model = mr.Classifier("small-cnn", ["0", "1"], size=12, channels=1)
    model.record = record
    return model


FOURS = [list(range(n, n + 4)) for n in range(0, COUNT, 4)]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("patient_id,lesion_id", lambda n: (f"p{n // 4}" if n < 8 else "", f"l{n // 4}")),
        ("patient_id,lesion_id", lambda n: (n // 4 if n % 4 < 2 else "NA", n // 2 if n % 4 == 0 else 100 + n // 4)),
        ("patient,lesion", lambda n: (n // 4, n // 2)),  # lesion 1 is not patient 1
        ("patient,case_id", lambda n: (n // 2, n // 4)),
        ("patient,subject", lambda n: (f"P{n // 4}", "") if n % 2 else ("", f"p{n // 4}")),
        ("Patient No.", lambda n: (n // 4,)),
    ],
)
def test_all_group_columns_count_joined(load, header, cells):
    data = load(header, cells)
    assert (together(data.rows), mr.check(data)["groups"]) == (FOURS, 10)


def test_a_column_that_joins_nothing_new_leaves_the_digest(load):
    assert load("patient,lesion", lambda n: (n // 4, n // 2)).digest == load("patient", lambda n: (n // 4,)).digest


def test_a_study_arm_is_not_taken_for_a_patient(load):
    table = "patient,group", lambda n: (n // 4, "ab"[n // 20])
    with pytest.raises(mr.InputError, match=r"'patient'.*'group'.*join 5 patients.*--group-column"):
        load(*table)
    assert together(load(*table, group_column="patient").rows) == FOURS
    assert [load(*table, group_column=names).rows.cluster_id.nunique() for names in ("patient,group", "none")] == [
        2,
        COUNT,
    ]


@pytest.mark.parametrize(("one", "other"), SPELLINGS)
def test_two_spellings_are_one_patient_in_every_source(load, tmp_path, one, other):
    data = load("patient", lambda n: ([one, other, "x"][min(n, 2)],))
    assert together(data.rows)[0] == [0, 1]
    for number, name in enumerate([f"train/a/{one}", "train/a/x", f"test/a/{other}"]):
        write_image(tmp_path / "folders" / name / "0.png", number)
    arrays = {"train_images": noise(0, (2, 8, 8)), "train_labels": [0, 1], "train_groups": [one, "x"]}
    np.savez(tmp_path / "a.npz", **arrays, test_images=noise(1, (1, 8, 8)), test_labels=[0], test_groups=[other])
    for name in ("folders", "a.npz"):
        assert mr.load_dataset(tmp_path / name, size=8).split("train").rows.group.tolist() == ["x"]
    tensors, groups = (torch.rand(3, 1, 12, 12), torch.zeros(3)), [one, other, "x"]
    assert together(select_cases(linear(), tensors, Selection(groups=groups), Progress(False)).rows) == [[0, 1], [2]]
    model = having_learned(TrainingRecord(frozenset(), frozenset({other})))
    assert scored(model, tensors, groups=groups) == [2]
    assert scored(model, data) == list(range(2, COUNT))


def test_different_identifiers_stay_apart():
    names = ["7", "007", "70", "7.5", "7.05", "0", "p7", "12345678901234567890", "12345678901234567891"]
    assert [normalised(name) for name in names] == [normalised(f"{name}.0") for name in names] == names


@pytest.mark.parametrize("prefix", ["", "L"])
def test_a_record_knows_a_lesion_in_a_table_with_other_columns(load, prefix):
    both = load("patient,lesion_id", lambda n: (100 + n // 4, f"{prefix}{n // 2}"))
    lesions = load("lesion", lambda n: (f"{prefix}{n // 2}",))
    for before, now, left in ((both, lesions, 2), (lesions, both, 4)):
        record = replace(TrainingRecord.of(before.subset(np.arange(1))), digests=frozenset(), thumbnails=b"")
        assert scored(having_learned(record), now) == list(range(left, COUNT))


def leaky(n):
    """Patients 0 to 4 are trained on, and 5 chooses the epoch. Patients 4 and 5 are tested too."""
    return n // 4, "test" if n >= 24 or n in (19, 23) else "val" if n >= 20 else "train"


@pytest.mark.parametrize(
    ("column", "options"), [("split", {}), ("split", {"where": "split=test"}), ("use", {"where": "use=test"})]
)
def test_patients_marked_as_trained_on_are_no_test(load, column, options):
    data, honest = load(f"patient,{column}", leaky, **options), list(range(24, COUNT))
    assert (
        scored(linear(), data)
        == scored(having_learned(TrainingRecord(frozenset(), frozenset(), is_complete=False)), data)
        == honest
    )
    assert scored(linear(), load(f"patient,{column}", leaky, unseen=True, **options)) == [19, 23, *honest]


def test_a_complete_record_knows_better_than_the_data(load):
    data = load("patient,split", leaky)
    assert scored(having_learned(TrainingRecord.of(data.split("train"))), data) == [19, 23, *range(24, COUNT)]
    with pytest.raises(mr.InputError, match=r"training side.*--unseen"):
        scored(linear(), data.split("train"))


def test_a_model_without_its_record_is_scored_only_on_a_declared_test_split(load, tmp_path):
    def shipped(data, **options):
        mr.train(data, "nominal", epochs=1, **options).save(path := tmp_path / "m.safetensors")
        record_path(path).unlink()
        return mr.load_model(path)

    model = shipped(data := load("patient", lambda n: (n // 4,)))
    with pytest.raises(mr.InputError, match=r"trained-on\.json.*--unseen"):
        scored(model, data)
    with pytest.raises(mr.InputError, match=r"trained-on\.json"):
        mr.harden(model, data, "fgsm", mr.Threat(0.01), seed=1)
    assert len(scored(model, load("patient", lambda n: (n // 4,), unseen=True))) == COUNT
    data = load("patient,split", lambda n: (n // 4, "train" if n < 32 else "test"))
    assert scored(shipped(data), data) == list(range(32, COUNT))
    with pytest.raises(mr.InputError, match="--resplit"):
        scored(shipped(data, resplit=True), data)
