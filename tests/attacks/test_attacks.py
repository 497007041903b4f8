import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import medrobust as mr
from medrobust.attacks.base import ModelViews
from medrobust.attacks.criteria import untargeted
from medrobust.attacks.pgd import PGD
from medrobust.engine import Exact
from medrobust.engine.cost import Cost
from medrobust.models.margin import margin
from tests.helpers import Residual, batch, linear
from tests.test_threat import assert_inside, norms, seeds

ATTACKS = [mr.attacks.fgsm, mr.attacks.bim, mr.attacks.pgd]


@given(seeds, norms, st.sampled_from(ATTACKS), st.floats(0, 0.5))
def test_results_lie_in_the_ball_and_the_box(seed, norm, attack, eps):
    torch.manual_seed(seed)
    x, y = batch(3, size=9, classes=3)
    x = (1.4 * x - 0.2).clamp(0, 1)
    assert_inside(attack(Residual(classes=3), x, y, mr.Threat(eps, norm)), x, eps, norm)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_the_worst_point_of_a_linear_model_is_found(attack, norm):
    model, (x, y) = linear().double(), batch(channels=1, size=4, dtype=torch.float64)
    x, slope = 0.25 + x / 2, model[1].weight[0] - model[1].weight[1]
    best_fall = 0.1 * slope.norm(p={"linf": 1, "l2": 2, "l1": float("inf")}[norm])
    fall = margin(model(x), y) - margin(model(attack(model, x, y, mr.Threat(0.1, norm))), y)
    # In a round ball, the part of a random start that lies across the slope fades only gradually.
    tolerance = 0.1 if attack is mr.attacks.pgd and norm != "linf" else 1e-6
    assert torch.allclose(fall, best_fall.expand_as(fall), rtol=tolerance)


def test_fgsm_and_bim_are_torchattacks_on_two_classes():
    model, (x, _) = Residual().double().eval(), batch(dtype=torch.float64)
    y, threat = model(x).argmax(1), mr.Threat(0.002)
    assert torch.allclose(mr.attacks.fgsm(model, x, y, threat), torchattacks.FGSM(model, 0.002)(x, y), atol=1e-10)
    theirs = torchattacks.PGD(model, 0.002, 0.0004, 10, random_start=False)(x, y)
    standing = margin(model(theirs), y) > 0  # of a broken image we keep the best point, not the last
    assert standing.any()
    assert torch.allclose(mr.attacks.bim(model, x, y, threat)[standing], theirs[standing], atol=1e-10)


@pytest.mark.parametrize("eps", [0.0005, 0.02, 0.05])
def test_the_half_precision_attack_is_no_weaker_than_torchattacks(eps, trained, phantoms, monkeypatch):
    monkeypatch.setattr(Cost, "half", lambda *_, **__: torch.bfloat16)
    x, y = phantoms.split("train").tensors()
    ours = mr.attacks.pgd(nn.Sequential(trained), x, y, mr.Threat(eps))
    theirs = torchattacks.PGD(trained, eps, eps / 5, 10, random_start=False)(x, y)
    accuracy = [(trained(points).argmax(1) == y).float().mean() for points in (ours, theirs)]
    assert accuracy[0] <= accuracy[1] + 0.005


def test_saturated_logits_do_not_stop_the_attack(trained, phantoms):
    class Saturated(nn.Module):
        def forward(self, x):
            return 1e4 * trained(x)

    x, y = phantoms.split("test").tensors()
    plain, saturated = (mr.attacks.bim(model, x, y, mr.Threat(0.05)) for model in (trained, Saturated()))
    assert torch.equal(trained(plain).argmax(1), trained(saturated).argmax(1))


def test_a_misclassified_point_is_not_lost_by_later_steps():
    class Notch(nn.Module):
        """Wrong only near 0.54, which the descent passes on its way."""

        def forward(self, x):
            x = x.flatten()
            return 1 - x - 5 * ((x - 0.54).abs() < 0.005)

    x, y = torch.full((1, 1), 0.5), torch.ones(1, dtype=torch.long)
    for stop_early in (False, True):
        assert mr.attacks.bim(
            Notch(), x, y, mr.Threat(0.1), stop_early=stop_early, outputs="logits"
        ).item() == pytest.approx(0.54)


@pytest.mark.parametrize("fault", [0.0, float("nan")])
def test_a_fast_view_that_fails_is_backed_up_in_full_precision(fault, trained, phantoms):
    class Faulty(Exact):
        is_exact = False

        def gradient(self, score, x, y):
            scores, gradient = super().gradient(score, x, y)
            return scores, gradient * fault

    x, y = phantoms.split("test").tensors()
    found, expected = (
        PGD().run(
            ModelViews(Exact(trained), view(trained), Exact(trained)),
            x,
            untargeted(y),
            mr.Threat(0.05),
            stop_early=True,
        )
        for view in (Faulty, Exact)
    )
    assert torch.equal(found.broken, expected.broken)
    assert not found.stalled.any()


def test_a_missing_gradient_is_reported():
    class Rounding(Residual):
        def forward(self, x):
            return super().forward((255 * x).round() / 255)

    model, (x, _) = Rounding().eval(), batch()
    with pytest.warns(RuntimeWarning, match="6 of 6 images"):
        mr.attacks.fgsm(model, x, model(x).argmax(1), mr.Threat(0.01))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_switched_off(mode):
    model, (x, y) = Residual(), batch()
    expected = mr.attacks.bim(model, x, y, mr.Threat(0.01))
    with mode():
        assert torch.equal(mr.attacks.bim(model, x.clone(), y.clone(), mr.Threat(0.01)), expected)


def test_normalised_images_and_bad_labels_are_refused():
    model, (x, y) = Residual(), batch()
    with pytest.raises(mr.InputError, match="normalisation inside the model"):
        mr.attacks.pgd(model, 4 * x - 2, y, mr.Threat(0.01))
    with pytest.raises(mr.InputError, match="one label for each"):
        mr.attacks.pgd(model, x, y[:2], mr.Threat(0.01))
