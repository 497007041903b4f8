"""Listing more ε never makes a model look better at any one of them."""

import numpy as np
import pytest
import torch
from torch import nn

import medrobust as mr
from medrobust.attacks.base import AttackResult
from medrobust.auditing.stages.eps_search import EpsSearch
from tests.helpers import batch, linear, unproved

GRID = [0.01 * k for k in range(1, 11)]


def figures(result, eps):
    return result.summary.query("eps == @eps").set_index(["test", "metric"]).value


class Dip(nn.Module):
    """Class 1, except where the mean brightness is within 0.01 of 0.52. A long step jumps over that."""

    def forward(self, x):
        lead = (x.flatten(1).mean(1) - 0.52).abs() - 0.01
        return torch.stack([-lead, lead], 1)


@pytest.mark.parametrize("attack", ["fgsm", "bim"])
def test_an_attack_that_overshoots_in_a_large_ball_still_tries_the_small_one(attack):
    data = torch.full((4, 1, 4, 4), 0.5), torch.ones(4)
    for grid in ([0.015], [0.015, 0.2], [0.005, 0.015, 0.2, 0.4]):
        result = unproved(mr.Preprocessed(Dip(), "none"), data, grid, attacks=attack, steps=1)
        assert figures(result, 0.015)[attack, "accuracy"] == 0


def probes(distance, slope, breaks):
    """The first break that the search finds for one image on the grid 1 to 10, and the ε that it attacks."""
    tried, never = [], torch.zeros(1, dtype=torch.bool)
    search = EpsSearch(torch.arange(1.0, 11).double(), *(torch.tensor([value]) for value in (distance, slope, -1, 10)))
    for rows, eps_indices in search.probes(4):
        tried.append(eps := int(eps_indices) + 1)
        margin = torch.tensor([breaks.get(eps, distance - eps)])
        search.update(rows, eps_indices, AttackResult(None, margin, never, never))
    return int(search.first_break) + 1, sorted(tried)


def test_a_survival_stands_only_for_radii_that_are_out_of_reach():
    assert probes(5.5, 1.0, {}) == (6, [5, 6])
    assert probes(30.0, 1.0, {}) == (11, [10])
    assert probes(30.0, 0.0, {}) == (11, list(range(1, 11)))
    assert probes(30.0, 3.5, {10: 0.1, 9: -0.1})[0] == 9
    assert probes(30.0, 10.0, {5: -1.0})[0] == 5  # the slope says 3, and the attack at 10 says nothing of it


def test_the_standard_audit_is_no_weaker_among_other_radii(trained, phantoms):
    x, y = phantoms.split("test").tensors()
    alone, among = (
        figures(unproved(trained, (x[:20], y[:20]), grid, fast=False), 0.02)
        for grid in ([0.02], [0.005, 0.01, 0.02, 0.04, 0.08])
    )
    assert 0.05 < alone["worst", "auc"] < 1
    assert among["worst", "auc"] == pytest.approx(alone["worst", "auc"])
    for test in ("fgsm", "pgd", "minimum-norm", "apgd", "square", "worst", "grey-levels"):
        assert among[test, "accuracy"] <= alone[test, "accuracy"]


def test_the_attacked_auc_of_a_linear_model_is_the_exact_one_at_each_radius():
    model, x = linear().double(), 0.25 + batch(120, 1, 4, dtype=torch.float64)[0] / 2
    model[1].bias.data = -model[1].weight.detach().sum(1) / 2
    odds, slope = model(x).diff()[:, 0].detach(), model[1].weight.detach().diff(dim=0).abs().sum()
    result = unproved(mr.Preprocessed(model, "none"), (x, (odds > 0).long()), GRID, positive="1")
    exact = [(odds[odds > 0, None] - odds[odds <= 0] > 2 * eps * slope).numpy().mean() for eps in GRID]
    assert result.summary.query("test == 'worst' and metric == 'auc'").value.tolist() == pytest.approx(exact)


class Rugged(nn.Module):
    def forward(self, x):
        lead = (x.flatten(1) - 0.5).sum(1) + 0.1 * (100 * x.flatten(1)).sin().sum(1)
        return torch.stack([-lead, lead], 1)


@pytest.mark.parametrize("attack", ["pgd", "universal"])
def test_random_starts_do_not_depend_on_the_list(attack):
    """One step on a rugged function leaves much to the start."""
    model, x = mr.Preprocessed(Rugged(), "none"), batch(100, 1, 4)[0]
    data = x, model(x).argmax(1)
    alone, among = (
        figures(unproved(model, data, grid, attacks=attack, steps=1, fast=False), 0.03)[attack]
        for grid in ([0.03], [1e-6, 0.03])
    )
    assert 0.1 < alone["accuracy"] < 0.99
    assert np.array_equal(alone, among)
