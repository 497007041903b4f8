from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import medrobust as mr
from medrobust.data.batches import AUGMENTATIONS, balanced_order
from medrobust.data.leaks import cluster_ids
from medrobust.data.splits import make_splits


@given(seed=st.integers(0, 10**6), patients=st.integers(60, 300), prevalence=st.floats(0.15, 0.5))
def test_splits_are_stratified_and_keep_patients_and_pictures_together(phantoms, seed, patients, prevalence):
    random, count = np.random.default_rng(seed), len(phantoms)
    patient = random.integers(patients, size=count)
    sick = (patient < prevalence * patients) ^ (random.random(count) < 0.05)
    rows = phantoms.rows.assign(group=patient.astype(str), label=np.where(sick, "nodule", "normal"), split="")
    rows.loc[:4, "picture"] = rows.picture[5:10].to_numpy()
    splits = make_splits(replace(phantoms, rows=rows.assign(cluster_id=cluster_ids(rows))), seed)
    assert sum(map(len, splits)) == count
    for column in ("group", "picture"):
        assert sum(part.rows[column].nunique() for part in splits) == rows[column].nunique()
    for label, size in rows.label.value_counts().items():
        assert splits.test.rows.label.eq(label).sum() / size == pytest.approx(0.2, abs=0.07)


def test_a_declared_split_is_kept_unless_resplit(phantoms):
    def test_images(seed, **options):
        return set(make_splits(phantoms, seed, **options).test.rows.image)

    assert test_images(0) == test_images(1) == set(phantoms.split("test").rows.image)
    assert test_images(0, resplit=True) == test_images(0, resplit=True) != test_images(1, resplit=True)


def test_too_little_data_is_refused(phantoms):
    with pytest.raises(mr.InputError, match="too small"):
        make_splits(phantoms.subset(np.arange(4)), 0)


def test_batches_are_balanced_and_use_every_image():
    labels = torch.tensor([0] * 90 + [2] * 10)
    counts = balanced_order(labels, 180).bincount()
    assert counts.tolist() == [1] * 90 + [9] * 10


def test_turns_give_all_eight_symmetries_and_nothing_else():
    image = torch.rand(3, 5, 5)
    expected = {
        np.rot90(side, k, (1, 2)).tobytes() for side in (image.numpy(), image.numpy()[:, ::-1]) for k in range(4)
    }
    assert {
        out.numpy().tobytes() for out in AUGMENTATIONS["turns"](image.repeat(100, 1, 1, 1), torch.rand(100, 8))
    } == expected


def test_shifts_move_a_spot_by_at_most_a_sixteenth():
    x = torch.zeros(400, 3, 32, 32)
    x[:, 1, 10, 20] = 1
    spots = {tuple(spot[1:]) for spot in AUGMENTATIONS["shifts"](x, torch.rand(len(x), 8)).nonzero().tolist()}
    assert spots == {(1, row, column) for row in range(8, 13) for column in range(18, 23)}


def test_a_zoom_is_the_square_that_its_numbers_name():
    ramp = ((torch.arange(100) + 0.5) / 100).expand(3, 1, 100, 100)
    draws = torch.tensor([[0, 2 / 3, 0.5, 0.5], [0, 0, 0.5, 0.5], [0, 0, 1, 0.5]])
    same, middle, right = AUGMENTATIONS["zooms"](ramp, draws)[:, 0, 7]
    torch.testing.assert_close(same, ramp[0, 0, 0])
    torch.testing.assert_close(middle, 0.1 + 0.8 * same)
    torch.testing.assert_close(right, 0.16 + 0.8 * same)
