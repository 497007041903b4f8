from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import medrobust as mr
from medrobust.bounds.crown.intermediate import crown_boxes
from medrobust.bounds.crown.tighten import SLOPES
from medrobust.bounds.graph.trace import read_graph
from medrobust.bounds.ibp import interval_boxes
from medrobust.bounds.lagrangian import lagrangian
from medrobust.bounds.region import Region
from medrobust.models.margin import class_scores, margin
from tests.bounds.zoo import SHAPE, ZOO, make, perceptron
from tests.test_threat import norms, seeds

METHODS = [
    {"method": "interval"},
    {"method": "dual", "steps": 15},
    *({"method": "linear", "slopes": slopes} for slopes in SLOPES),
    {"method": "complete", "timeout": 0.1},
]
SCALE = {"linf": 1, "l2": 8, "l1": 30}
radii = st.sampled_from([0.001, 0.02, 0.1])


def points_in_ball(model, x, y, threat):
    return [x, mr.attacks.pgd(model, x, y, threat, steps=20, outputs="logits"), *(threat.sample(x) for _ in range(20))]


@pytest.mark.filterwarnings("ignore:The gradient is zero", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", ZOO)
@settings(max_examples=5)
@given(seeds, norms, radii)
def test_no_sampled_or_attacked_point_violates_a_bound(name, seed, norm, eps):
    model, x, threat = make(name, seed), torch.rand(2, *SHAPE).double(), mr.Threat(eps * SCALE[norm], norm)
    y = class_scores(model(x)).argmax(1)
    least = torch.stack([margin(model(points), y) for points in points_in_ball(model, x, y, threat)]).amin(0)
    for options in METHODS:
        bound = mr.bounds.margin(model, x, y, threat, outputs="logits", **options)
        assert bound.isfinite().all()
        assert (bound <= least).all(), options


@pytest.mark.parametrize("name", ZOO)
def test_every_method_gives_the_margin_itself_at_zero_radius(name):
    model, x = make(name, 0), torch.rand(3, *SHAPE).double()
    y = torch.tensor([0, 1, 1])
    for options in METHODS:
        bound = mr.bounds.margin(model, x, y, mr.Threat(0), outputs="logits", **options)
        assert torch.allclose(bound, margin(model(x), y), 0, 1e-5)


@pytest.mark.parametrize("name", ZOO)
@settings(max_examples=4)
@given(seeds, norms, radii)
def test_every_box_holds_its_node_and_any_multipliers_give_a_bound(name, seed, norm, eps):
    model, x, threat = make(name, seed), torch.rand(2, *SHAPE).double(), mr.Threat(eps * SCALE[norm], norm)
    graph = read_graph(model, x)
    region = Region.around(graph.flatten(x), threat, clip=True)
    corners = [threat.confine(threat.step(x, torch.randn_like(x), 1), x) for _ in range(20)]
    values = [
        torch.stack(node) for node in zip(*(graph.values(graph.flatten(point)) for point in corners), strict=True)
    ]
    for boxes in (interval_boxes(graph, region), *(crown_boxes(graph, region, config) for config in SLOPES.values())):
        for lower, value, upper in zip(boxes.lower, values, boxes.upper, strict=True):
            assert ((lower <= value) & (value <= upper)).all()
    spec = torch.randn(2, 3, graph.nodes[-1].size).double()
    multipliers = {i: 0.01 * torch.randn(2, 3, node.size).double() for i, node in enumerate(graph.nodes)}
    assert (lagrangian(graph, boxes, spec, multipliers) <= torch.einsum("bsk,pbk->pbs", spec, values[-1])).all()


def exact_lead(model, x):
    """Class 0 less class 1 of a perceptron, in rational arithmetic."""
    values = list(x)
    for layer in model:
        if isinstance(layer, nn.ReLU):
            values = [max(value, 0) for value in values]
        else:
            rows = zip(layer.weight.tolist(), layer.bias.tolist(), strict=True)
            values = [sum(Fraction(w) * v for w, v in zip(row, values, strict=True)) + Fraction(b) for row, b in rows]
    return values[0] - values[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_none_of_200_networks_a_rounding_error_below_zero_is_proved(dtype):
    eps, tight = 2.0**-12, 0
    for seed in range(200):
        torch.manual_seed(seed)
        model, x = (
            perceptron(6, 10, 10, 2, scale=3).to(dtype),
            (0.1 + 0.8 * torch.rand(1, 6, dtype=dtype)).requires_grad_(),
        )
        y = torch.zeros(1, dtype=torch.long)
        (slope,) = torch.autograd.grad(margin(model(x), y), x)
        # The ball is so small that the network is almost always linear on it, and this corner is the worst point.
        corner = [Fraction(v) - Fraction(eps) * int(s) for v, s in zip(x[0].tolist(), slope[0].sign(), strict=True)]
        bias = model[-1].bias.data
        bias[1] = 0
        bias[0] -= float(exact_lead(model, corner))
        bias[1] = float(exact_lead(model, corner))
        while exact_lead(model, corner) >= 0:
            bias[1] = bias[1].nextafter(bias.new_tensor(1))
        assert exact_lead(model, corner) > -1e-12

        methods = METHODS[:-1] + [{"method": "complete", "timeout": 0.02}] * (seed % 5 == 0)
        bounds = [float(mr.bounds.margin(model, x, y, mr.Threat(eps), **options)) for options in methods]
        assert max(bounds) <= 0, seed
        tight += max(bounds) > -1e-9
    assert tight > 150


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("power", [25, 54])
def test_cancellation_does_not_prove_a_false_claim(options, power):
    """relu(2^25 − x) − relu(2^25) + 0.25 is 0.25 − x, though float32 computes 0.25 everywhere."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    for tensor, values in zip(model.parameters(), ([[-1.0], [0]], [2.0**power] * 2, [[1.0, -1]], [0.25]), strict=True):
        tensor.data = torch.tensor(values)
    x, y = torch.full((1, 1), 0.5), torch.ones(1)
    assert mr.bounds.margin(model, x, y, mr.Threat(0.5), outputs="logits", **options) <= -0.75


@pytest.mark.parametrize("options", METHODS)
def test_overflow_proves_nothing(options):
    model = perceptron(3, 4, 4, 4, 2, scale=1e12)
    x = torch.rand(2, 3).double()
    bound = mr.bounds.margin(model, x, model(x).argmin(1), mr.Threat(0.5), **options)
    assert (bound < 0).all()
