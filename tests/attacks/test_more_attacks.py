"""Against linear models, whose nearest mistake is known, and against torchattacks."""

import pytest
import torch
import torchattacks
from torch import nn

import medrobust as mr
from medrobust.models.margin import margin

DUALS = {"linf": 1, "l2": 2, "l1": torch.inf}


def linear_case(classes, scale=1.0):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes, bias=False))
    weight = torch.randn(classes, 64)
    model[1].weight.data = scale * (weight - weight.mean(1, keepdim=True))
    x = 0.5 + 0.01 * torch.randn(40, 1, 8, 8)
    return model, x, model(x).argmax(1)


def exact_distances(model, x, y, norm):
    weight, scores = model[1].weight.detach(), model(x).detach()
    gaps = (scores.gather(1, y[:, None]) - scores) / (weight[y][:, None] - weight).norm(p=DUALS[norm], dim=2)
    return gaps.nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("attack", [*DUALS, "cw"])
def test_the_smallest_perturbation_is_found_whatever_the_scale_of_the_logits(attack, scale):
    (model, x, y), norm = linear_case(2, scale), "l2" if attack == "cw" else attack
    found = mr.attacks.carlini_wagner(model, x, y) if attack == "cw" else mr.attacks.minimum_norm(model, x, y, norm)
    assert (margin(model(found), y) <= 0).all()
    assert (mr.Threat(0, norm).size(found - x) / exact_distances(model, x, y, norm)).max() < 1.03


@pytest.mark.parametrize("norm", DUALS)
def test_apgd_finds_a_rival_that_is_near_but_not_the_runner_up(norm):
    model, x, _ = linear_case(6)
    model[1].weight.data *= torch.tensor([0.2, 0.2, 0.2, 1, 1, 3])[:, None]
    y = model(x).argmax(1)
    threat = mr.Threat(1.01 * exact_distances(model, x, y, norm) + 1e-5, norm)
    found = mr.attacks.apgd(model, x, y, threat)
    assert (margin(model(found), y) <= 0).all()
    assert (threat.size(found - x) <= threat.eps).all()


@pytest.mark.parametrize(("norm", "slack"), [("linf", 1.2), ("l2", 1.6), ("l1", 2.5)])
def test_square_needs_no_gradient(norm, slack):
    model, x, y = linear_case(2)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    threat = mr.Threat(slack * exact_distances(model, x, y, norm), norm)
    found = mr.attacks.square(model, x, y, threat, 1500)
    assert (margin(model(found), y) <= 0).float().mean() >= 0.9
    assert (threat.size(found - x) <= threat.eps).all()


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "apgd", "square", "minimum_norm", "carlini_wagner", "jsma"])
def test_a_targeted_attack_reaches_its_class(attack):
    model, x, y = linear_case(4)
    ball = [] if attack in ("minimum_norm", "carlini_wagner", "jsma") else [mr.Threat(0.05)]
    found = getattr(mr.attacks, attack)(model, x, y, *ball, target=(y + 1) % 4)
    assert (model(found).argmax(1) == (y + 1) % 4).float().mean() >= (0.5 if attack == "fgsm" else 1)


def test_jsma_changes_no_more_values_than_torchattacks():
    model, x, y = linear_case(10)  # theirs takes ten classes for granted
    x, target = x + 0.2 * torch.randn_like(x).clamp(-2, 2), (y + 1) % 10
    peer = torchattacks.JSMA(model, gamma=0.5)
    peer.set_mode_targeted_by_label(quiet=True)
    ours, theirs = mr.attacks.jsma(model, x, y, 0.5, target=target), peer(x, target)
    sizes = [torch.where(model(f).argmax(1) == target, (f != x).flatten(1).sum(1), 999) for f in (ours, theirs)]
    assert sizes[0].median() <= sizes[1].median() < 999
    assert set(ours[ours != x].tolist()) <= {0, 1}


def test_a_universal_perturbation_fools_images_that_it_was_not_fitted_on(trained, phantoms):
    delta = mr.attacks.universal(trained, *phantoms.split("val").tensors(), mr.Threat(0.06))
    x, y = phantoms.split("test").tensors()
    noise = 0.06 * torch.randn_like(delta).sign()
    fooled, by_noise = ((trained((x + d).clamp(0, 1)).argmax(1) != y).float().mean() for d in (delta, noise))
    assert delta.shape == (1, 1, 16, 16)
    assert delta.abs().max() <= 0.06
    assert fooled > max(0.4, by_noise + 0.1)
