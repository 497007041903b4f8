import copy
import os
import shutil
import subprocess
import sys
import uuid

import pytest
import torch
from torch._dynamo.utils import counters

import medrobust as mr
from medrobust.engine import Exact, InferenceOptimiser, compiling
from medrobust.engine.cost import Cost
from medrobust.models.margin import margin
from tests.helpers import Residual, attack_only, batch, gradient_of, relative_error

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def compilations(monkeypatch):
    calls, original = [], compiling._compile
    monkeypatch.setattr(compiling, "_compile", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@needs_compiler
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_arub_is_exact_and_a_ramp_does_not_recompile(device, compilations):
    model = Residual(classes=3).double().to(device)
    model.stem[1].bias.requires_grad_(False)
    reference, fast = copy.deepcopy(model), mr.objectives.ARUB(mr.Threat(0.0))
    fast.prepare(10**12)
    for eps in (0.001, 0.02, 0.03):
        x, y = (t.to(device) for t in batch(classes=3, dtype=torch.float64))
        fast.threat = mr.Threat(eps)
        found, expected = fast(model, x, y), mr.objectives.ARUB(mr.Threat(eps), fast=False)(reference, x, y)
        assert "Precomputed" in found.grad_fn.name()
        assert not fast._engine._compiled.has_failed
        assert found.item() == pytest.approx(expected.item(), rel=1e-9)
        assert relative_error(gradient_of(3 * found, model), gradient_of(3 * expected, reference)) < 1e-8
        for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
            assert torch.allclose(ours, theirs)
    assert len(compilations) == 1


@needs_compiler
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_attack_serves_full_and_partial_batches(device, compilations):
    model, freezer = Residual().double().to(device), InferenceOptimiser(planned_passes=1e12)
    x, y = (t.to(device) for t in batch(16, dtype=torch.float64))
    with freezer.freeze(model, x) as fast:
        for count in (16, 15, 2):
            found, expected = (net.gradient(margin, x[:count], y[:count]) for net in (fast, Exact(model)))
            assert all(relative_error(a, b) < 1e-9 for a, b in zip(found, expected, strict=True))
    assert not freezer._plan.compiled[margin].has_failed
    assert len(compilations) == 1


def test_a_short_run_does_not_compile(compilations):
    objective = mr.objectives.PGD(mr.Threat(0.01))
    objective.prepare(500)
    objective(Residual(), *batch()).backward()
    assert not compilations


def test_a_long_run_on_a_gpu_does():
    thesis_model = Cost(128 * 3.6e9, 100, True, torch.device("cuda"), torch.float32)
    assert thesis_model.repays_compiling(3400 * 6 * 2, 6)
    assert not thesis_model.repays_compiling(100 * 6, 6)


def test_a_missing_compiler_is_no_error_and_is_reported_once(tmp_path):
    script = """
import copy, medrobust as mr
from tests.helpers import *
model, data = Residual().double(), batch(dtype=torch.float64)
reference, fast = copy.deepcopy(model), mr.objectives.Nominal()
fast.prepare(10**12)
loss = fast(model, *data)
assert fast._engine._compiled.has_failed
assert torch.allclose(loss, mr.objectives.Nominal(fast=False)(reference, *data))
assert torch.allclose(model.stem[1].running_mean, reference.stem[1].running_mean)
again = mr.objectives.Nominal()
again.prepare(10**12)
again(model, *data)
"""
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "compiler" in done.stderr
    assert done.stderr.count("medrobust is running uncompiled") == 1
    assert "Traceback" not in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["nominal", "fgsm", "pgd", "arub"])
def test_a_compiled_half_precision_run_learns_on_a_gpu(method, phantoms, monkeypatch):
    monkeypatch.setattr("medrobust.engine.cost._LEAST_FLOPS_FOR_HALF", 0)
    monkeypatch.setattr(Cost, "repays_compiling", lambda *_, **__: True)
    model = mr.train(phantoms, method, mr.Threat(4 / 255), epochs=12, batch_size=32, device="cuda")
    on_gpu, on_cpu = (attack_only(model, phantoms, "2/255,4/255", device=device).summary for device in ("cuda", "cpu"))
    assert on_gpu.value[0] > 0.7
    assert (on_gpu.value - on_cpu.value).abs().max() <= 0.05


@needs_compiler
def test_kernels_for_one_instruction_set_are_not_reused_for_another(monkeypatch):
    def cache_hits(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        torch.compiler.reset()
        before = counters["inductor"]["fxgraph_cache_hit"]
        [found] = compiling.Compiled()(lambda inputs: [inputs[0] + 1], torch.nn.Identity(), [torch.zeros(3)])
        assert found.tolist() == [1, 1, 1]
        return counters["inductor"]["fxgraph_cache_hit"] - before

    one, other = f"{uuid.uuid4()}", f"{uuid.uuid4()}"  # names that no earlier run has left in the cache
    assert [cache_hits(one), cache_hits(one), cache_hits(other)] == [0, 1, 0]
