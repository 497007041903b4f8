import pytest
import torch

import medrobust as mr
from medrobust.bounds.bab.relu_split import ReluSplit
from medrobust.bounds.bounded_model import BoundedModel
from medrobust.models.margin import margin
from medrobust.oom import scaled_batch_size
from tests.helpers import Cramped, batch, linear

THREAT = mr.Threat(0.02)


def test_an_attack_goes_on_in_smaller_batches():
    model, (x, y) = linear(48), batch(21, size=4)
    threat = mr.Threat(torch.linspace(0.01, 0.1, 21))
    found = mr.attacks.bim(cramped := Cramped(model, 3), x, y, threat)
    assert list(cramped.refusals) == [21, 10, 5]
    assert torch.equal(found, mr.attacks.bim(model, x, y, threat))


def test_no_room_at_all_is_an_error_and_not_survival():
    with pytest.raises(mr.InputError, match="even one image"):
        mr.audit(Cramped(linear(48), 0), batch(size=4), 0.1, budget=0)


@pytest.mark.parametrize("method", ["interval", "dual", "linear"])
def test_a_bound_goes_on_in_smaller_batches(trained, phantoms, monkeypatch, method):
    x, y = (tensor[:12] for tensor in phantoms.tensors())
    expected = mr.bounds.margin(trained, x, y, THREAT, method, slopes="crown", steps=3)
    region, sizes = BoundedModel.region, []

    def cramped(self, x, threat):
        sizes.append(len(x))
        if len(x) > 5:
            raise torch.OutOfMemoryError
        return region(self, x, threat)

    monkeypatch.setattr(BoundedModel, "region", cramped)
    found = mr.bounds.margin(trained, x, y, THREAT, method, slopes="crown", steps=3)
    assert sizes[0] == 12
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_branching_that_runs_out_of_memory_starts_again_with_less(monkeypatch):
    net = torch.nn.Sequential(torch.nn.Linear(10, 12), torch.nn.ReLU(), torch.nn.Linear(12, 12), torch.nn.ReLU())
    net.append(torch.nn.Linear(12, 2)).requires_grad_(False)
    x, y, threat = torch.rand(1, 10), torch.zeros(1, dtype=torch.long), mr.Threat(0.4)
    least = margin(net(mr.attacks.pgd(net, x.repeat(500, 1), y.repeat(500), threat, 50)), y.repeat(500)).min()
    net[-1].bias[0] -= least - 0.2 * (least - mr.bounds.margin(net, x, y, threat)[0])  # true, but only just
    step, refusals = ReluSplit.step, []

    def cramped(self):
        result = step(self)
        if scaled_batch_size(4) > 1:
            refusals.append(len(self))
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(ReluSplit, "step", cramped)
    bound = mr.bounds.margin(net, x, y, threat, "complete")
    assert 0 < bound <= margin(net(mr.attacks.pgd(net, x, y, threat, 50)), y)
    assert len(refusals) == 2


@pytest.mark.gpu
def test_an_attack_fits_itself_into_a_small_part_of_the_gpu(has_real_gpu):
    if not has_real_gpu:
        pytest.skip("needs a GPU with memory of its own")
    model = mr.Classifier("resnet18", "ab", size=224, channels=3).cuda().eval()
    x, y = (tensor.cuda() for tensor in batch(256, size=224))
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.get_device_properties(0).total_memory)
    try:
        found = mr.attacks.fgsm(model, x, y, THREAT, fast=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (found != x).flatten(1).any(1).all()
