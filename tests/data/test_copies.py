import numpy as np
import pytest
import torch
from PIL import Image

import medrobust as mr
from medrobust.models.storage.record import TrainingRecord

CHANGES = [None, *Image.Transpose]


def scene(number, side=96):
    coarse = np.random.default_rng(number).integers(40, 216, (6, 6), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


@pytest.fixture
def folder(tmp_path):
    """Training holds 12 pictures. The test split holds the first 8 again, changed, and 4 of its own."""
    for split in ("train", "test"):
        (tmp_path / split / "normal").mkdir(parents=True)
    for number in range(12):
        scene(number).save(tmp_path / "train" / "normal" / f"{number}.png")
        again = scene(number if number < 8 else 100 + number).resize((80, 80), Image.Resampling.LANCZOS)
        again = again if CHANGES[number % 8] is None else again.transpose(CHANGES[number % 8])
        again.save(tmp_path / "test" / "normal" / f"{number}.jpg", quality=60)
    return tmp_path


@pytest.mark.parametrize("size", [8, 64])
def test_a_picture_saved_again_resized_and_turned_leaves_the_training_side(folder, size):
    data = mr.load_dataset(folder, size=size)
    assert sorted(data.split("train").rows.image) == sorted(f"train/normal/{number}.png" for number in range(8, 12))
    assert len(data.split("test")) == 12
    assert "8 images" in data.warnings[0]


def test_an_audit_of_another_data_set_knows_them_too(folder, tmp_path):
    model = mr.Classifier("small-cnn", ["normal", "ill"], size=32, channels=1, positive="ill")
    model.record = TrainingRecord.of(mr.load_dataset(folder / "train", size=32))
    model.save(tmp_path / "model.safetensors")
    model, test = mr.load_model(tmp_path / "model.safetensors"), mr.load_dataset(folder / "test", size=32)
    mirrored = mr.load_dataset(folder / "train", size=32).images()[:5].flip(3)
    for data, seen in ((test, 8), ((torch.cat([mirrored, torch.rand(3, 1, 32, 32)]), torch.zeros(8)), 5)):
        assert mr.audit(model, data, 0.001, quick=True, budget=0).run["models"][0]["left_out_as_trained_on"] == seen


def test_pictures_that_are_merely_alike_are_not_copies(phantoms):
    assert phantoms.rows["copy"].nunique() == len(phantoms) == 384
