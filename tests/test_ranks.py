import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests import two_ranks
from tests.helpers import relative_error


def test_two_processes_give_the_gradient_and_the_verdicts_of_one(trained, phantoms_path, tmp_path):
    trained.save(model := tmp_path / "model.safetensors")
    (out := tmp_path / "two").mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "tests.two_ranks"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    ran = subprocess.run(
        [*torchrun, phantoms_path, model, out],
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(torch.get_num_threads())},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("Report: ") == 1
    assert json.loads((out / "run.json").read_text())["device"].startswith("2 processes")

    alone, (first, second) = two_ranks.work(phantoms_path, model, tmp_path), (torch.load(out / f"{n}.pt") for n in "01")
    for method, expected in alone["gradients"].items():
        assert torch.equal(first["gradients"][method], second["gradients"][method]), method
        # Each image meets other noise, so for these methods the two are only samples of the same gradient.
        tolerance = 0.5 if method in two_ranks.DRAW_NOISE else 1e-5
        assert relative_error(first["gradients"][method], expected) < tolerance, method
    for weights in (second["trained"], first["loaded"], second["loaded"]):
        torch.testing.assert_close(weights, first["trained"], rtol=0, atol=0)
    assert "method was arub, now pgd" in first["refusal"] == second["refusal"]
    assert first["verdicts"] == second["verdicts"] == alone["verdicts"]
    assert all(verdict in alone["verdicts"] for verdict in ("broken", "proved", "open"))
