import pytest
import torch
from torch import nn

import medrobust as mr


def by_brightness(classes):
    """The last class wins above a mean of 0.65, and the others tie."""
    layer = nn.Linear(1, classes)
    layer.weight.data, layer.bias.data = torch.zeros(classes, 1), torch.zeros(classes)
    layer.weight.data[-1], layer.bias.data[-1] = 100, -65
    return mr.Preprocessed(nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), layer), "none")


@pytest.mark.parametrize("outputs", [3, 2])
def test_a_surrogate_attacks_the_decision_at_a_threshold_on_many_classes(outputs):
    x = torch.tensor([0.3, 0.62, 0.4, 0.63, 0.7, 0.9]).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)
    options = {"positive": 2, "threshold": 0.5, "attacks": "transfer", "surrogate": by_brightness(outputs), "budget": 0}
    result = mr.audit(by_brightness(3), (x, torch.arange(6) // 2), 0.06, **options)
    assert result.images.verdict.eq("broken").tolist() == [False, True, False, True, True, False]


def test_a_surrogate_with_its_classes_in_another_order_is_refused(trained, phantoms):
    surrogate = mr.Classifier("small-cnn", trained.classes[::-1], size=16, channels=1)
    with pytest.raises(mr.InputError, match="another order"):
        mr.audit(trained, phantoms, 0.01, attacks="transfer", surrogate=surrogate)
