import pytest
import torch
from scipy import stats
from torch import nn

import medrobust as mr


def halfspace():
    """Its smoothed classifier is itself, and an image's true radius is its distance from the plane."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    model[1].weight.data.fill_(0.5)
    model[1].bias.data.fill_(-1)
    return model


def at_distance(distances):
    return (0.5 + torch.tensor(distances) / 2)[:, None].expand(-1, 4)


def test_the_radius_nears_the_true_one_from_below_and_a_toss_up_abstains():
    result = mr.bounds.smooth(halfspace(), at_distance([0.3, -0.2, 0.0]), 0.25, samples=100_000)
    assert result.prediction.tolist() == [1, 0, -1]
    assert result.radius.tolist() == pytest.approx([0.296, 0.196, 0], abs=0.004)


def test_radii_fail_no_more_often_than_the_confidence_allows():
    result = mr.bounds.smooth(
        halfspace(), at_distance([0.2] * 600), 0.25, samples=200, choosing_samples=20, confidence=0.9, outputs="logits"
    )
    assert 0.03 < (result.radius > 0.2).double().mean() < 0.12


def test_a_unanimous_vote_gives_the_largest_radius_that_the_samples_allow():
    result = mr.bounds.smooth(halfspace(), at_distance([0.9]), 0.01, outputs="logits")
    assert float(result.radius) == pytest.approx(0.01 * stats.norm.ppf(0.001 ** (1 / 1000)))
