import copy
import gc
import random
import weakref

import pytest
import timm
import torch
from torch import nn

import medrobust as mr
from medrobust.engine import Exact, InferenceOptimiser
from medrobust.engine.cost import Cost
from medrobust.engine.folded import FoldedGraph
from medrobust.engine.tracing import UntraceableError
from medrobust.models.margin import margin
from tests.helpers import Residual, batch, relative_error, scramble_norms

ENOUGH_TO_FOLD = 20_000


def assert_same_as_exact(freezer, model, x, y, tolerance=1e-9):
    with freezer.freeze(model, x) as fast:
        for count in (len(x), 1):
            found, expected = (net.gradient(margin, x[:count], y[:count]) for net in (fast, Exact(model)))
            assert relative_error(found[0], expected[0]) < tolerance
            assert relative_error(found[1], expected[1]) < tolerance


@pytest.mark.parametrize("arch", ["resnet18", "mobilenetv3_small_050", "convnext_atto", "test_vit"])
def test_folded_graph_is_the_same_function(arch):
    sized = {"img_size": 32} if "vit" in arch else {}
    model = scramble_norms(timm.create_model(arch, num_classes=2, **sized)).double().eval()
    x, _ = batch(3, size=32, dtype=torch.float64)
    graph = FoldedGraph(model, x)
    assert "batch_norm" not in graph._module.code
    assert relative_error(graph(graph.weights(model, None), x), model(x).detach()) < 1e-10


def test_it_follows_changes_to_weights_layers_and_attributes():
    class GeneralizedCrossEntropy(Residual):
        def forward(self, x):
            return super().forward(x) / self.temperature

    model, freezer = GeneralizedCrossEntropy().double(), InferenceOptimiser(planned_passes=ENOUGH_TO_FOLD)
    model.temperature, model.notes = 1.0, ["kept"]
    notes, data = model.notes, batch(dtype=torch.float64)
    assert_same_as_exact(freezer, model, *data)
    graph = freezer._plan.graph
    model.block[1].running_mean.data += 1
    assert_same_as_exact(freezer, model, *data)
    assert graph is not None
    assert freezer._plan.graph is graph
    assert model.notes is notes
    model.temperature = 3.0
    assert_same_as_exact(freezer, model, *data)
    model.stem[2] = nn.Tanh()
    assert_same_as_exact(freezer, model, *data)


def test_a_convolution_that_is_read_twice_or_shared_is_not_folded():
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv2d(3, 3, 3, padding="same"), nn.Conv2d(3, 3, 1)
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

        def forward(self, x):
            h = self.a(x)
            h = self.norms[2](self.b(self.norms[1](self.b(self.norms[0](h) + h))))
            r = h.relu()
            return nn.functional.max_pool2d(r, 2).mean((2, 3)) + r.mean((2, 3))

    freezer = InferenceOptimiser(planned_passes=10 * ENOUGH_TO_FOLD)
    assert_same_as_exact(freezer, scramble_norms(Tangled()).double(), *batch(dtype=torch.float64))
    assert freezer._plan.graph is not None


def test_a_model_that_branches_on_its_input_still_runs():
    class Branching(Residual):
        def forward(self, x):
            return super().forward(x if x.max() > 2 else 1 - x)

    freezer = InferenceOptimiser(planned_passes=ENOUGH_TO_FOLD)
    assert_same_as_exact(freezer, Branching().double(), *batch(dtype=torch.float64))
    assert freezer._plan.graph is None


def test_python_side_effects_are_not_baked_into_a_graph():
    class Random(Residual):
        def forward(self, x):
            return super().forward(x) + 1e-9 * random.random()

    hooked = Residual()
    hooked.block.register_forward_hook(lambda *_: None)
    for model in (Random(), hooked):
        with pytest.raises(UntraceableError):
            FoldedGraph(model.eval(), batch()[0])


def test_float16_gradients_do_not_underflow(monkeypatch):
    monkeypatch.setattr(Cost, "half", lambda *_, **__: torch.float16)
    model = Residual()
    with torch.no_grad():
        model.head.weight.mul_(1e-5)
    assert_same_as_exact(InferenceOptimiser(planned_passes=ENOUGH_TO_FOLD), model, *batch(), tolerance=0.15)


def test_the_model_is_left_as_it_was_and_is_not_kept_alive(monkeypatch):
    monkeypatch.setattr(Cost, "repays_folding", lambda *_: True)
    model = Residual()
    model.block.eval()
    before = copy.deepcopy(model)
    mr.attacks.pgd(model, *batch(), mr.Threat(0.01))
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(torch.equal(model.state_dict()[name], value) for name, value in before.state_dict().items())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_the_engine_waits_until_the_work_repays_its_set_up(monkeypatch):
    monkeypatch.undo()
    freezer, model, x = InferenceOptimiser(), Residual(), batch(2)[0]
    kinds = []
    for _ in range(3):
        with freezer.freeze(model, x, 15) as net:
            kinds.append(isinstance(net, Exact))
    assert kinds == [True, True, False]
    assert not Cost(1e10, 200, False, x.device, x.dtype).repays_folding(1000)
