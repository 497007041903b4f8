import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize

import medrobust as mr
from medrobust import InputError, Threat
from medrobust.threats.base import parse_eps
from medrobust.threats.lp import ORDERS
from tests.helpers import batch, linear

norms = st.sampled_from(list(ORDERS))
seeds = st.integers(0, 2**31)


def images(seed, shape=(3, 2, 5, 5), dtype=torch.float32):
    """A third of the pixels lie on the box."""
    torch.manual_seed(seed)
    return (1.5 * torch.rand(shape, dtype=dtype) - 0.25).clamp(0, 1)


def assert_inside(point, x, eps, norm, slack=0.0):
    delta = (point.double() - x.double()).flatten(1).numpy()
    assert (np.linalg.norm(delta, ORDERS[norm], axis=1) <= np.asarray(eps) + slack).all()
    assert 0 <= point.min() <= point.max() <= 1


@given(seeds, norms, st.floats(0, 3))
def test_confined_points_are_inside_with_no_slack(seed, norm, eps):
    x = images(seed)
    assert_inside(Threat(eps, norm).confine(x + torch.randn_like(x), x), x, eps, norm)


@given(seeds, norms)
def test_each_image_can_have_its_own_radius(seed, norm):
    x, eps = images(seed), torch.tensor([0.001, 0.01, 0.1], dtype=torch.float64)
    threat = Threat(eps, norm)
    point = threat.confine(x + torch.randn_like(x), x)
    assert_inside(point, x, eps.numpy(), norm)
    assert torch.allclose(threat.size(point - x).double(), eps, rtol=1e-2)


@given(seeds, norms, st.floats(0.001, 2))
def test_samples_are_inside_and_projection_leaves_them_alone(seed, norm, eps):
    x, threat = images(seed, dtype=torch.float64), Threat(eps, norm)
    point = threat.sample(x)
    assert_inside(point, x, eps, norm, slack=1e-12)
    assert not torch.equal(point, x)
    assert torch.allclose(threat.project(point, x), point, atol=1e-12)


@given(seeds, norms)
def test_steepest_step_attains_the_dual_norm_away_from_the_box(seed, norm):
    x = 0.3 + 0.4 * images(seed, dtype=torch.float64)
    gradient, threat = torch.randn_like(x), Threat(0.1, norm)
    rise = ((threat.step(x, gradient, 1) - x) * gradient).flatten(1).sum(1)
    expected = np.linalg.norm(gradient.flatten(1), {"linf": 1, "l2": 2, "l1": math.inf}[norm], axis=1)
    assert np.allclose(rise, 0.1 * expected)
    assert np.allclose(threat.dual_norm(gradient), expected)


@given(seeds, st.floats(0.1, 4))
def test_l1_step_solves_the_linear_programme_over_ball_and_box(seed, eps):
    x = images(seed, (1, 12), torch.float64)
    gradient = torch.randn_like(x)
    g, room = gradient[0].numpy(), np.concatenate([1 - x[0], x[0]])
    best = linprog(np.concatenate([-g, g]), np.ones((1, 24)), [eps], bounds=[(0, r) for r in room])
    point = Threat(eps, "l1").step(x, gradient, 1)
    assert_inside(point, x, eps, "l1", slack=1e-12)
    assert float(((point - x) * gradient).sum()) == pytest.approx(-best.fun)


def test_l1_projection_is_the_nearest_point():
    x, target = torch.full((1, 6), 0.5, dtype=torch.float64), torch.rand(1, 6, dtype=torch.float64)
    wanted = (target - x)[0].numpy()
    budget = {"type": "ineq", "fun": lambda v: 0.3 - v.sum()}
    best = minimize(
        lambda v: ((v[:6] - v[6:] - wanted) ** 2).sum(),
        np.zeros(12),
        bounds=[(0, 1)] * 12,
        constraints=budget,
        tol=1e-12,
    )
    assert np.allclose((Threat(0.3, "l1").project(target, x) - x)[0], best.x[:6] - best.x[6:], atol=1e-5)


def test_l2_step_survives_a_gradient_whose_squares_underflow():
    x = torch.full((1, 9), 0.5)
    assert float((Threat(0.1, "l2").step(x, torch.full_like(x, 1e-30), 1) - x).norm()) == pytest.approx(0.1, rel=1e-5)


def test_eps_is_a_decimal_or_a_fraction():
    assert [parse_eps(text) for text in ("0.004", "1/255", " 2 / 255", "1e-3", "0.5/255")] == pytest.approx(
        [0.004, 1 / 255, 2 / 255, 0.001, 0.5 / 255]
    )


@pytest.mark.parametrize("eps", ["", "one", "1/0", "1/2/3", "-0.1", "nan", "inf", -1, None])
def test_bad_eps_is_refused(eps):
    with pytest.raises(InputError, match="ε"):
        Threat(eps)


def test_unknown_norm_is_refused():
    with pytest.raises(InputError, match="linf, l2, l1"):
        Threat(0.1, "l3")


@pytest.mark.parametrize("radius", [-1.0, math.nan, math.inf])
def test_a_tensor_of_radii_is_checked_as_a_number_is(radius):
    radii = torch.tensor([0.1, radius])
    with pytest.raises(mr.InputError, match="finite number"):
        mr.Threat(radii)
    with pytest.raises(mr.InputError, match="finite number"):
        mr.attacks.pgd(linear(48), *batch(2, size=4), mr.Threat(0.1).with_eps(radii))


@pytest.mark.parametrize("shape", [(3,), (2, 2), (4, 3, 4, 4)])
def test_radii_must_be_one_for_each_image(shape):
    with pytest.raises(mr.InputError, match="one for each of 4 images"):
        mr.attacks.pgd(linear(48), *batch(4, size=4), mr.Threat(torch.full(shape, 0.1)))
