import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import medrobust as mr
from tests.helpers import Residual, batch, gradient_of, linear, relative_error, scramble_norms

DUAL = {"linf": 1, "l2": 2, "l1": float("inf")}


def textbook_arub(model, x, y, eps, norm):
    x = x.clone().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        logits = model(x)
    count, classes = logits.shape
    everyone, terms = torch.arange(count), [logits.new_zeros(count)]
    for j in range(1, classes):
        lead = logits[everyone, (y + j) % classes] - logits[everyone, y]
        (gradient,) = torch.autograd.grad(lead.sum(), x, create_graph=True)
        terms.append(lead + eps * gradient.flatten(1).norm(p=DUAL[norm], dim=1))
    return torch.stack(terms).logsumexp(0).mean()


def assert_matches_formula(model, x, y, norm="linf", reference=None, **options):
    reference = reference or copy.deepcopy(model)
    expected = textbook_arub(reference, x, y, 0.01, norm)
    found = mr.objectives.ARUB(mr.Threat(0.01, norm), **options)(model, x, y)
    assert found.item() == pytest.approx(expected.item(), rel=1e-10)
    assert relative_error(gradient_of(found, model), gradient_of(expected, reference)) < 1e-9
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert torch.allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("arch", ["resnet18", "densenet121", "efficientnet_b0", "vit_tiny_patch16_224"])
def test_engine_gives_the_formula_in_float64(arch, classes):
    sized = {"img_size": 33} if arch.startswith("vit") else {}
    model = scramble_norms(timm.create_model(arch, num_classes=classes, **sized)).double()
    assert_matches_formula(model, *batch(5, size=33, classes=classes, dtype=torch.float64))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("norm", list(DUAL))
def test_every_ball_in_both_modes(norm, fast, training):
    model = Residual(classes=3).double().train(training)
    assert_matches_formula(model, *batch(classes=3, dtype=torch.float64), norm, fast=fast)


def test_batch_norm_with_zero_gain():
    model = Residual().double()
    nn.init.zeros_(model.block[1].weight)  # as timm starts its residual blocks
    assert_matches_formula(model, *batch(dtype=torch.float64))


@pytest.mark.parametrize("fast", [True, False])
def test_hard_sigmoid_has_a_second_derivative(fast):
    class WrittenOut(nn.Module):
        def forward(self, x):
            return (x / 6 + 0.5).clamp(0, 1)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardsigmoid(inplace=True), nn.Flatten(), nn.Linear(36, 2)).double()
    nn.init.normal_(model[0].weight)
    reference = copy.deepcopy(model)
    reference[1] = WrittenOut()
    assert_matches_formula(model, *batch(size=5, dtype=torch.float64), reference=reference, fast=fast)


def test_it_is_the_exact_worst_loss_of_a_linear_model():
    model, (x, y) = linear().double(), batch(channels=1, size=4, dtype=torch.float64)
    x = 0.25 + x / 2
    direction = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    worst = nn.functional.cross_entropy(model(x + 0.1 * direction), y)
    assert mr.objectives.ARUB(mr.Threat(0.1))(model, x, y).item() == pytest.approx(worst.item())


def test_one_logit_is_two_classes():
    single, (x, y) = linear(classes=1), batch(channels=1, size=4)
    pair = nn.Sequential(single, nn.ZeroPad1d((1, 0)))
    arub = mr.objectives.ARUB(mr.Threat(0.1))
    assert arub(single, x, y).item() == pytest.approx(textbook_arub(pair, x, y, 0.1, "linf").item(), rel=1e-5)


def test_it_can_be_read_without_gradients():
    model, (x, y), arub = Residual().eval(), batch(), mr.objectives.ARUB(mr.Threat(0.01))
    with torch.no_grad():
        quiet = arub(model, x, y)
    assert not quiet.requires_grad
    assert quiet.item() == pytest.approx(arub(model, x, y).item())
