"""A threat that is no norm ball, written against the protocol alone."""

from dataclasses import dataclass

import pytest
import torch

import medrobust as mr
from medrobust.threats import ThreatModel
from tests.helpers import batch, linear


@dataclass(frozen=True)
class Brightness(ThreatModel):
    """One shift of up to ε for the whole image. A point is that shift, (N, 1)."""

    eps: float = 0.0

    def describe(self):
        return f"the brightness may change by up to {self.eps}"

    def origin(self, x):
        return x.new_zeros(len(x), 1)

    def sample(self, x):
        return self.origin(x).uniform_(-1, 1) * self.eps_like(self.origin(x))

    def apply(self, point, x):
        return x + point.view(-1, 1, 1, 1)

    def step(self, point, gradient, rel_step_size):
        return point + torch.as_tensor(rel_step_size).reshape(-1, 1) * self.eps_like(point) * gradient.sign()

    def project(self, point, x):
        return point.clamp(-self.eps_like(point), self.eps_like(point))

    def distance(self, point, x):
        return point.abs().flatten()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("attack", [mr.attacks.pgd, mr.attacks.apgd])
def test_gradient_attacks_find_the_worst_brightness(attack, classes):
    model, x = linear(48, classes), 0.3 + 0.4 * batch(40, size=4)[0]
    model[1].weight.data += 0.01 * torch.arange(classes)[:, None]
    model[1].bias.data = -model[1](x.flatten(1)).mean(0).detach() + model[1].bias.data
    y, threat = model(x).argmax(1), Brightness(0.1)
    # A linear model's decision regions are convex, so the ends of the range decide.
    breaks = torch.stack([model(x + shift).argmax(1) != y for shift in (-0.1, 0.1)]).any(0)
    found = attack(model, x, y, threat)
    shifts = (found - x).flatten(1)
    assert shifts.std(1).max() < 1e-6 and shifts.abs().max() <= 0.1 + 1e-6
    broken = model(found).argmax(1) != y
    assert broken.any() and not (broken & ~breaks).any()
    if classes == 2 or attack is mr.attacks.apgd:  # untargeted PGD may follow the wrong rival
        assert torch.equal(broken, breaks)


def test_an_attack_that_needs_a_ball_says_so():
    with pytest.raises(mr.InputError, match="needs an Lp ball"):
        mr.attacks.square(linear(48), *batch(size=4), Brightness(0.1))
