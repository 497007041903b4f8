import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import medrobust as mr
from medrobust.objectives import ARUB, MART, TRADES, ARUBMultiLabel, ARUBSquaredError, Distill, Fast, MPAdvT
from tests.helpers import Residual, batch, gradient_of, linear, relative_error

THREAT = mr.Threat(0.03)


def case(classes=4):
    return Residual(classes).double().eval(), *batch(classes=classes, dtype=torch.float64)


def assert_same(found, expected, model):
    assert found.item() == pytest.approx(expected.item(), rel=1e-9)
    assert relative_error(gradient_of(found, model), gradient_of(expected, model)) < 1e-8


def with_its_images(objective, model, x, y):
    """The loss, and the images that it was taken on."""
    seen, perturb = [], objective.perturb
    objective.perturb = lambda *arguments: seen.append(perturb(*arguments)) or seen[-1]
    loss = objective(model, x, y)
    assert (seen[0] - x).abs().max() <= THREAT.eps + 1e-12
    return loss, seen[0]


def kl(p, q):
    return (p * (p / q).log()).sum(1)


def test_trades_is_its_formula_and_climbs_the_divergence():
    model, x, y = case()
    loss, attacked = with_its_images(TRADES(THREAT, beta=3), model, x, y)
    p, q = model(x).softmax(1), model(attacked).softmax(1)
    assert_same(loss, (-p[range(6), y].log() + 3 * kl(p, q)).mean(), model)
    assert (kl(p, q) > 10 * kl(p, model(THREAT.sample(x)).softmax(1))).all()


@pytest.mark.parametrize("method", [TRADES, MART])
def test_an_attack_of_no_steps_is_refused(method):
    with pytest.raises(mr.InputError, match="number of steps"):
        method(THREAT, steps=0)


def test_mart_is_its_formula():
    model, x, y = case()
    loss, attacked = with_its_images(MART(THREAT), model, x, y)
    p, q = model(x).softmax(1), model(attacked).softmax(1)
    rival = (q * (1 - F.one_hot(y, 4))).amax(1)
    assert_same(loss, (-q[range(6), y].log() - (1 - rival).log() + 6 * (1 - p[range(6), y]) * kl(p, q)).mean(), model)


@pytest.mark.parametrize("method", [Fast, MPAdvT])
def test_fast_and_mpadvt_train_on_cross_entropy(method):
    model, x, y = case()
    for _ in range(3):
        loss, attacked = with_its_images(method(THREAT), model, x, y)
        assert_same(loss, -model(attacked).log_softmax(1)[range(6), y].mean(), model)


def test_mpadvt_leaves_half_of_the_batches_clean_and_draws_the_others_radius():
    model, (x, y), objective = linear(), batch(4, 1, 4), MPAdvT(THREAT)
    sizes = torch.stack([(objective.perturb(model, x, y) - x).abs().max() for _ in range(400)]) / THREAT.eps
    assert (sizes == 0).float().mean() == pytest.approx(0.5, abs=0.07)
    assert sizes[sizes > 0].quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([0.25, 0.625, 1], abs=0.07)


def test_fast_takes_more_steps_only_during_catastrophic_overfitting():
    class Valley(nn.Module):
        """Wrong only in the middle of the ball, which one long step jumps over."""

        def forward(self, x):
            return (x - 0.5).abs().flatten(1).mean(1) - 0.3 * THREAT.eps

    x, y, objective = torch.full((64, 1, 4, 4), 0.5), torch.ones(64).long(), Fast(THREAT)
    for _ in range(20):
        objective.perturb(Valley(), x, y)
    resumed = Fast(THREAT)
    resumed.load_state_dict(objective.state_dict())
    assert resumed.is_overfitting
    assert (Valley()(resumed.perturb(Valley(), x, y)) < 0).all()
    for _ in range(19):
        resumed.perturb(linear(), x, y)
    assert not resumed.is_overfitting


def test_distillation_is_cross_entropy_at_the_temperature():
    (student, x, y), teacher = case(), case()[0]
    expected = -((teacher(x) / 5).softmax(1).detach() * (student(x) / 5).log_softmax(1)).sum(1).mean()
    assert_same(Distill(teacher=teacher, temperature=5)(student, x, y), expected, student)


def test_the_audit_finds_a_distilled_model_no_more_robust_than_it_is(more_phantoms):
    teacher = mr.train(more_phantoms, "nominal", epochs=4, batch_size=32)
    model = mr.train(more_phantoms, "distill", start=teacher, epochs=1, batch_size=32)
    (x, y), eps = more_phantoms.split("test").tensors(), 5 / 255
    point = x.clone().requires_grad_()
    naive = (
        x + eps * torch.autograd.grad(model(point).softmax(1)[range(len(y)), y].sum(), point)[0].sign().neg()
    ).clamp(0, 1)
    cooled = copy.deepcopy(model)
    for parameter in cooled.network[-1].parameters():
        parameter.data /= 100
    found, truth = (mr.audit(m, (x, y), eps, budget=0).images.verdict.eq("open").mean() for m in (model, cooled))
    assert found == truth < (model(naive).argmax(1) == y).float().mean() - 0.1


def reaches(model, x, values):
    """ε times each value's L1 slope, image by image."""
    rows = [
        torch.autograd.functional.jacobian(lambda i, n=n: values(model(i[None]), n), image, create_graph=True)
        for n, image in enumerate(x)
    ]
    return THREAT.eps * torch.stack(rows).flatten(2).abs().sum(2)


def test_arub_for_squared_error_and_for_many_labels():
    model, x, _ = case(3)
    reach, h = reaches(model, x, lambda output, _: output[0]), model(x)
    targets, labels = torch.randn(6, 3).double(), torch.randint(2, (6, 3))
    assert_same(ARUBSquaredError(THREAT)(model, x, targets), (((h - targets).abs() + reach) ** 2).mean(), model)
    reach, h = reaches(model, x, lambda output, _: output[0]), model(x)
    expected = (1 + (reach - (2 * labels - 1) * h).exp()).log().mean()
    assert_same(ARUBMultiLabel(THREAT)(model, x, labels), expected, model)
    with pytest.raises(mr.InputError, match="3 outputs"):
        ARUBMultiLabel(THREAT)(model, x, labels[:, 0])


def test_arub_with_the_nearest_rivals_takes_only_their_gradients(monkeypatch):
    model, x, y = case(7)
    gaps, reach = model(x) - model(x)[range(6), y][:, None], reaches(model, x, lambda h, n: h[0] - h[0, y[n]])
    nearest = gaps.masked_fill(F.one_hot(y, 7) == 1, -torch.inf).argsort(1, descending=True)[:, :2]
    expected = (gaps + reach * torch.zeros_like(gaps).scatter(1, nearest, 1)).logsumexp(1).mean()
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(1) or grad(*a, **k))
    found = ARUB(THREAT, rivals=2)(model, x, y)
    assert len(calls) == 2
    assert_same(found, expected, model)


@pytest.mark.parametrize("temper", [0.5, 1])
def test_steady_is_the_generalised_cross_entropy_after_one_signed_step(temper):
    model, x, y = case(classes=2)
    loss, attacked = with_its_images(mr.objectives.Steady(THREAT, temper=temper), model, x, y)
    (slope,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
    torch.testing.assert_close(attacked, (x + THREAT.eps * slope.sign()).clamp(0, 1), rtol=0, atol=1e-12)
    assert_same(loss, ((1 - model(attacked).softmax(1)[range(6), y] ** temper) / temper).mean(), model)
