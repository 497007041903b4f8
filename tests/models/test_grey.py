import copy

import pytest
import torch
from torch import nn

import medrobust as mr
from medrobust.objectives import Objective

EPS = 0.05


def cancelling():
    """On grey images its margin is 10 times the mean's distance from 0.5. In colour, green and blue break anything."""
    layer = nn.Linear(3, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[10.0, 100, -100]]), torch.tensor([-5.0])
    return mr.Preprocessed(nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), layer), "none")


def flat_images():
    levels = torch.tensor([76, 107, 120, 135, 148, 180]) / 255
    return levels.view(-1, 1, 1, 1).repeat(1, 3, 4, 4), (levels > 0.5).long()


def test_grey_tensors_are_attacked_and_proved_in_grey():
    attacks = {"attacks": "standard,transfer", "surrogate": cancelling()}
    result = mr.audit(cancelling(), flat_images(), EPS, iterations=20, export=True, **attacks)
    assert result.images.verdict.tolist() == ["proved", "proved", "broken", "broken", "proved", "proved"]
    assert result.run["models"][0]["grey"] is True
    assert {pixels.shape for pixels in result.adversarial.pixels} == {(1, 4, 4)}


def test_one_pixel_of_colour_makes_it_colour_data():
    x, y = flat_images()
    x, y = x.repeat(12, 1, 1, 1), y.repeat(12)
    x[-1, 2, 3, 3] += 1e-3
    result = mr.audit(cancelling(), (x, y), EPS, quick=True, budget=0)
    assert set(result.images.verdict) == {"broken"}
    assert "grey" not in result.run["models"][0]


def test_our_own_model_and_its_hooks_see_three_channels(phantoms):
    model, x = mr.Classifier("small-cnn", phantoms.classes, size=16, channels=3).eval(), phantoms.images(slice(4))
    model.register_forward_pre_hook(lambda module, inputs: inputs[0][:, [2, 1, 0]])
    assert torch.equal(model(x), model(x.repeat(1, 3, 1, 1)))


@pytest.mark.parametrize("method", ["steady", "arub", "pvt"])
def test_grey_data_is_hardened_in_grey(phantoms, monkeypatch, method):
    seen, labels = set(), Objective.labels
    monkeypatch.setattr(Objective, "labels", lambda self, y, x: seen.add(x.shape[1]) or labels(self, y, x))
    start = mr.Classifier("provable-small", phantoms.classes, size=16, channels=3, positive=phantoms.positive)
    model, result = mr.harden(start, phantoms, method, mr.Threat(0.01), epochs=1, quick=True, iterations=5)
    assert seen == {1}
    assert (type(model), model.channels) == (mr.Classifier, 3)
    assert [entry["grey"] for entry in result.run["models"]] == [True, True]


def test_proofs_in_grey_are_those_of_the_same_network_with_one_channel(trained, phantoms):
    weights, colour = (
        copy.deepcopy(trained.state_dict()),
        mr.Classifier("small-cnn", trained.classes, size=16, channels=3),
    )
    kernel = weights["network.0.weight"]
    weights["network.0.weight"] = torch.cat([kernel, torch.ones_like(kernel), -torch.ones_like(kernel)], 1)
    colour.load_state_dict(weights | {name: weights[name].repeat(3, 1, 1) for name in ("mean", "std")})
    x, y = phantoms.split("test").tensors()
    found, expected = (
        mr.bounds.margin(m.eval(), x[:2], y[:2], mr.Threat(0.004), method="linear") for m in (colour, trained)
    )
    assert torch.allclose(found, expected, atol=0.02)
