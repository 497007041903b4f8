import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import medrobust as mr
from medrobust.bounds import UnboundableError, rub
from medrobust.models.margin import class_scores, margin
from medrobust.objectives import RUB, RUBHead
from tests.bounds.zoo import SHAPE, make, perceptron
from tests.helpers import Residual, gradient_of, relative_error
from tests.test_threat import seeds

pytestmark = pytest.mark.filterwarnings("ignore:The gradient is zero", "ignore:Using padding='same'")
RELU_NETWORKS = ["relu", "leaky", "one logit", "linear", "convolutions", "max pools", "padding", "resnet", "skips"]


def textbook_rub(model, x, label, radius):
    """g_k for each class, for one image of a perceptron."""
    first, *hidden, last = model[::2]
    clean = first(x)
    upper = lower = clean + radius * torch.cat([first.weight.T, -first.weight.T])
    layers = [(layer.weight, layer.bias) for layer in hidden]
    for weight, bias in [*layers, (last.weight - last.weight[label], last.bias - last.bias[label])]:
        plus, minus, high, low = weight.clamp(min=0).T, (-weight).clamp(min=0).T, upper.relu(), (clean > 0) * lower
        upper, lower, clean = (
            high @ plus - low @ minus + bias,
            low @ plus - high @ minus + bias,
            F.linear(clean.relu(), weight, bias),
        )
    return upper.amax(0)


@given(seeds, st.sampled_from([0.01, 0.5, 3.0]), st.sampled_from([64, 2**19]))
@settings(max_examples=10)
def test_the_bound_and_the_loss_are_the_formula_in_any_chunks(seed, radius, chunk):
    torch.manual_seed(seed)
    model, x, y = perceptron(7, 9, 8, 4, scale=2), torch.rand(4, 7).double(), torch.arange(4)
    worst = torch.stack([textbook_rub(model, row, label, radius) for row, label in zip(x, y, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rub._CHUNK, "cpu", chunk)
        bound = mr.bounds.margin(model, x, y, mr.Threat(radius, "l1"), "rub", outputs="logits")
        loss, expected = RUB(mr.Threat(radius, "l1"))(model, x, y), worst.logsumexp(1).mean()
    assert torch.allclose(bound, margin(worst, y), 0, 1e-9)
    assert (bound <= margin(worst, y)).all()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-10)
    assert relative_error(gradient_of(loss, model), gradient_of(expected, model)) < 1e-9


@pytest.mark.parametrize("name", RELU_NETWORKS)
@settings(max_examples=6)
@given(seeds, st.sampled_from([0.03, 0.6, 3.0]))
def test_no_corner_edge_sample_or_attack_violates_it(name, seed, radius):
    model, x, threat = make(name, seed), torch.rand(1, *SHAPE).double(), mr.Threat(radius, "l1")
    y = class_scores(model(x)).argmax(1)
    corners = radius * torch.cat([torch.eye(162), -torch.eye(162)]).double().view(-1, *SHAPE)
    edges = corners.lerp(corners[torch.randperm(324)], torch.rand(324, 1, 1, 1).double())
    points = [
        x,
        x + corners,
        x + edges,
        threat.sample(x.repeat(50, 1, 1, 1)),
        mr.attacks.pgd(model, x, y, threat, outputs="logits"),
    ]
    scores = model(torch.cat(points))
    assert mr.bounds.margin(model, x, y, threat, "rub", outputs="logits") <= margin(scores, y.expand(len(scores))).min()


@pytest.mark.parametrize("name", RELU_NETWORKS)
def test_it_is_the_clean_margin_at_zero_radius(name):
    model, x, y = make(name, 0), torch.rand(3, *SHAPE).double(), torch.tensor([0, 1, 1])
    assert torch.allclose(
        mr.bounds.margin(model, x, y, mr.Threat(0, "l1"), "rub", outputs="logits"), margin(model(x), y), 0, 1e-6
    )


def test_what_it_cannot_bound_is_refused():
    x, y = torch.rand(1, *SHAPE).double(), torch.tensor([0])
    with pytest.raises(UnboundableError, match="ReLUs"):
        mr.bounds.margin(make("tanh", 0), x, y, mr.Threat(1, "l1"), "rub", outputs="logits")
    with pytest.raises(mr.InputError, match="L1 ball"):
        mr.bounds.margin(make("relu", 0), x, y, mr.Threat(0.1), "rub", outputs="logits")
    with pytest.raises(UnboundableError, match="too slow"):
        mr.bounds.margin(Residual(), torch.rand(1, 3, 128, 128), y, mr.Threat(1, "l1"), "rub", outputs="logits")


def test_rub_head_is_rub_on_the_features_against_soft_labels():
    model, x = Residual(3).double(), torch.rand(4, 3, 17, 17).double()
    model.head = head = perceptron(32, 6, 5, 3)
    objective = RUBHead(mr.Threat(0.3, "l1"))
    objective.bind(model, x)
    soft_labels = model.eval()(x).softmax(1).detach()
    head[0].weight.data *= 1.5  # the labels stay the first model's
    statistics = model.stem[1].running_mean.clone()
    found = objective(model.train(), x, torch.zeros(4))
    assert torch.equal(model.stem[1].running_mean, statistics)
    assert not gradient_of(objective(model, x, torch.zeros(4)), model.stem).any()

    model.head = nn.Identity()
    losses = [[textbook_rub(head, row, k, 0.3).logsumexp(0) for k in range(3)] for row in model.eval()(x).detach()]
    expected = (soft_labels * torch.stack([torch.stack(row) for row in losses])).sum(1).mean()
    assert found.item() == pytest.approx(expected.item(), rel=1e-9)
    assert relative_error(gradient_of(found, head), gradient_of(expected, head)) < 1e-8
