import hashlib

import numpy as np
import pytest

import medrobust as mr
from medrobust.data.sources import medmnist, thesis_sets
from tests.helpers import noise, write_image


def test_isic_2019_gives_the_thesis_counts_and_without_the_preset_no_shortcut(shared):
    for as_in_thesis in (True, False):
        cells = thesis_sets.isic2019(shared / "data", as_in_thesis).cells
        assert cells.label.value_counts().to_dict() == {"melanoma": 4522, "nevus": 4522}
        barcelona = cells.label[cells.group.str.startswith("BCN")].value_counts()
        assert barcelona["melanoma"] == 2857
        assert barcelona.get("nevus", 0) == 0 if as_in_thesis else barcelona["nevus"] > 1300


def test_chexpert_without_its_leading_folder(tmp_path):
    rows = [
        (1, "view1_frontal", "1.0", ""),
        (1, "view2_lateral", "1.0", ""),
        (2, "view1_frontal", "-1.0", ""),
        (3, "view1_frontal", "0.0", "1.0"),
    ]
    lines = ["Path,Sex,No Finding,Pneumothorax"]
    for number, (patient, view, ill, well) in enumerate(rows):
        name = f"train/patient{patient:05}/study1/{view}.jpg"
        write_image(tmp_path / name, number)
        lines.append(f"CheXpert-v1.0-small/{name},Female,{well},{ill}")
    (tmp_path / "train.csv").write_text("\n".join(lines))
    data = mr.load_dataset(tmp_path, dataset="chexpert", size=8)
    assert data.rows[["label", "group"]].to_numpy().tolist() == [
        ["pneumothorax", "patient00001"],
        ["no finding", "patient00003"],
    ]
    assert (data.positive, data.column("sex").tolist()) == ("pneumothorax", ["Female"] * 2)


def test_retinopathy_joins_both_tables_and_keeps_a_patients_eyes_together(tmp_path):
    for number, name in enumerate(["train/10_left", "train/10_right", "test/1_left", "test/1_right", "sample/10_left"]):
        write_image(tmp_path / f"{name}.jpeg", number)
    (tmp_path / "trainLabels.csv").write_text("image,level\n10_left,1\n10_right,2\n")
    (tmp_path / "retinopathy_solution.csv").write_text("image,level,Usage\n1_left,0,Public\n1_right,4,Private\n")
    data = mr.load_dataset(tmp_path, dataset="retinopathy", size=8)
    assert data.rows.label.tolist() == ["normal", "retinopathy"] * 2
    assert data.rows.group.tolist() == ["10", "10", "1", "1"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that stands for the download site, with a made-up dermamnist_64 in it."""
    np.savez(path := tmp_path / "dermamnist_64.npz", train_images=noise(0, (7, 64, 64, 3)), train_labels=np.arange(7))
    monkeypatch.setenv("MEDROBUST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(medmnist, "ADDRESS", tmp_path.as_uri() + "/{}")
    monkeypatch.setitem(medmnist.known_sets()["dermamnist"]["md5"], "64", hashlib.md5(path.read_bytes()).hexdigest())
    return path


def test_medmnist_is_downloaded_once_with_its_class_names(mirror):
    assert mr.load_dataset("dermamnist", size=48).rows.label[4] == "melanoma"
    mirror.unlink()
    assert mr.load_dataset("DermaMNIST_64", positive=4).positive == "melanoma"


def test_a_wrong_or_unreachable_download_says_where_to_put_the_file(mirror, tmp_path):
    content, place = mirror.read_bytes(), tmp_path / "cache" / "medmnist" / mirror.name
    mirror.write_bytes(content[:-1])
    with pytest.raises(mr.InputError, match="wrong checksum"):
        mr.load_dataset("dermamnist_64")
    mirror.unlink()
    with pytest.raises(mr.InputError, match=f"Cannot download.*put it at {place}"):
        mr.load_dataset("dermamnist_64")
    place.write_bytes(b"something else")
    with pytest.raises(mr.InputError, match="is not MedMNIST's file"):
        mr.load_dataset("dermamnist_64")
    place.write_bytes(content)
    assert len(mr.load_dataset("dermamnist_64")) == 7


def test_the_checksums_are_those_of_the_real_files(shared):
    for name in ("pneumoniamnist", "breastmnist", "retinamnist"):
        assert (
            hashlib.md5((shared / "data" / f"{name}.npz").read_bytes()).hexdigest()
            == medmnist.known_sets()[name]["md5"]["28"]
        )


def test_one_finding_of_a_multi_label_set(tmp_path):
    labels = np.eye(14, dtype=np.uint8)[[2, 0, 2]]
    np.savez(path := tmp_path / "chestmnist.npz", train_images=noise(0, (3, 8, 8)), train_labels=labels)
    with pytest.raises(mr.InputError, match="--label-column"):
        mr.load_dataset(path)
    data = mr.load_dataset(path, label_column="effusion")
    assert (data.labels.tolist(), data.positive) == ([1, 0, 1], "effusion")


def test_a_model_that_knows_the_classes_by_number_still_fits_the_named_file(mirror):
    model = mr.Classifier("small-cnn", "0123456", size=64, channels=3)
    assert mr.audit(model, mr.load_dataset(mirror), 0.001, quick=True, budget=0).images.label.tolist() == list(
        "0123456"
    )
