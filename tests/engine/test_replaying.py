"""CUDA graphs must give what the plain model gives, whatever changes between replays."""

import copy

import pytest
import torch
from torch import nn

import medrobust as mr
from medrobust.engine import Exact, InferenceOptimiser, replaying
from medrobust.engine.cost import Cost
from medrobust.models.margin import margin
from tests.helpers import Residual, batch, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    monkeypatch.setattr(Cost, "repays_compiling", lambda *_, **__: False)
    made, original = [], replaying.GraphPool.capture
    monkeypatch.setattr(replaying.GraphPool, "capture", lambda *given: (original(*given), made.append(1))[0])
    return made


def images(count=16):
    return [tensor.cuda() for tensor in batch(count, dtype=torch.float64)]


class Branching(nn.Module):
    def __init__(self, flips):
        super().__init__()
        self.net, self.flips = Residual(), flips

    def forward(self, x):
        scores = self.net(x)
        return -scores if self.flips(x) else scores


@pytest.mark.parametrize("method", ["nominal", "pgd", "arub"])
def test_replayed_training_is_plain_training(method, captures, has_real_gpu):
    models = [model := Residual().double().cuda(), copy.deepcopy(model)]
    objectives = [mr.objectives.OBJECTIVES[method](mr.Threat(0.01), fast=fast) for fast in (True, False)]
    optimisers = [torch.optim.SGD(model.parameters(), 0.05) for model in models]
    objectives[0].prepare(1000)
    for step in range(8):
        first, second = images(), images()
        for model, objective, optimiser in zip(models, objectives, optimisers, strict=True):
            if step == 5:
                model.cpu().cuda()  # every tensor moves
            objective.threat = mr.Threat(0.002 * (step + 1))
            optimiser.zero_grad()
            (objective(model, *first) + 2 * objective(model, *second)).backward()
            optimiser.step()
    for ours, theirs in zip(*(model.state_dict().values() for model in models), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)
    assert bool(captures) == has_real_gpu


@pytest.mark.parametrize("folds", [False, True])
def test_a_replayed_view_serves_any_batch_and_new_weights(folds, captures, has_real_gpu, monkeypatch):
    monkeypatch.setattr(Cost, "repays_folding", lambda *_: folds)
    model, freezer = Residual().double().cuda(), InferenceOptimiser(planned_passes=1000)
    for _ in range(5):
        with torch.no_grad():
            model.block[0].weight.normal_(std=0.2)
        with freezer.freeze(model, images()[0]) as fast:
            batches = [images(count) for count in (16, 11, 1, 20)]
            found = [(*fast.gradient(margin, x, y), fast(x)) for x, y in batches]
        for (x, y), ours in zip(batches, found, strict=True):
            expected = *Exact(model).gradient(margin, x, y), Exact(model)(x)
            assert all(relative_error(a, b) < 1e-9 for a, b in zip(ours, expected, strict=True))
    assert bool(captures) == has_real_gpu


@pytest.mark.parametrize("flips", [lambda x: x.mean() > 0.6, lambda x: torch.rand(()) > 0.5], ids=["wait", "draw"])
def test_work_on_the_host_is_never_captured(flips, captures, monkeypatch):
    monkeypatch.setattr(Cost, "repays_folding", lambda *_: False)
    model, (x, _) = Branching(flips).double().cuda(), images()
    with InferenceOptimiser(planned_passes=1000).freeze(model, x) as fast:
        for step in range(8):
            x = images()[0] ** (0.2 if step % 2 else 1)
            outputs = []
            for net in (fast, Exact(model)):
                torch.manual_seed(step)
                outputs.append(net(x))
            assert relative_error(*outputs) < 1e-9
    assert not captures
