import copy

import pytest
import torch
import torch.nn.functional as F

import medrobust as mr
from tests.helpers import Residual, batch, gradient_of, relative_error


def textbook_attack(model, x, y, eps, steps, step_size):
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
        point = (point + step_size * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


@pytest.mark.parametrize("planned_steps", [1, 2000])
@pytest.mark.parametrize(("name", "steps", "step_size"), [("nominal", 0, 0), ("fgsm", 1, 0.02), ("pgd", 10, 0.004)])
def test_loss_is_cross_entropy_on_the_thesis_attack(name, steps, step_size, planned_steps):
    model, (x, y) = Residual().double(), batch(dtype=torch.float64)
    reference = copy.deepcopy(model)
    objective = mr.objectives.OBJECTIVES[name](mr.Threat(0.02))
    objective.prepare(planned_steps)
    for _ in range(2):  # the second step must see the first one's new weights and statistics
        attacked = textbook_attack(reference.eval(), x, y, 0.02, steps, step_size)
        expected, found = F.cross_entropy(reference.train()(attacked), y), objective(model, x, y)
        assert found.item() == pytest.approx(expected.item(), rel=1e-9)
        assert relative_error(gradient_of(found, model), gradient_of(expected, reference)) < 1e-8
        assert model.training
        with torch.no_grad():
            for net in (model, reference):
                net.stem[0].weight.mul_(-1)


def test_eps_follows_a_tensor_changed_in_place():
    model, (x, y), eps = Residual().eval(), batch(), torch.tensor(0.0)
    objective = mr.objectives.PGD(mr.Threat(eps))
    clean = objective(model, x, y).item()
    assert clean == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-5)
    eps.fill_(0.05)
    assert objective(model, x, y).item() > clean + 0.01
