import os
import subprocess
import sys

import pytest
import torch

import medrobust as mr
from medrobust.devices import choose_device, full_precision

CPU = torch.device("cpu")


def precisions():
    backends = torch.backends
    new = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul)
    old = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
    return [switch.fp32_precision for switch in new], old


@pytest.mark.parametrize("chosen", ["highest", "high", "medium"])
def test_full_precision_sets_both_kinds_of_flag_and_puts_them_back(chosen):
    with full_precision(CPU):  # puts back what the test itself changes
        torch.set_float32_matmul_precision(chosen)
        torch.backends.cudnn.allow_tf32 = True
        before = precisions()
        with full_precision(CPU):
            assert precisions() == (["ieee"] * 5, (False, False, "highest"))
            with torch.backends.cudnn.flags(enabled=False):
                pass
            assert not torch.backends.cudnn.allow_tf32
        assert precisions() == before


def test_a_card_without_kernels_is_passed_over_or_refused(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice.")

    for name, answer in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.warns(RuntimeWarning, match="no kernel image.*Running on the CPU"):
        assert choose_device("auto") == CPU
    with pytest.raises(mr.InputError, match="--device cpu"):
        choose_device("cuda")


def run(script, **environment):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_cpu_that_is_held_to_avx2_gets_no_bfloat16():
    script = """
import torch
from medrobust.engine.cost import Cost
assert Cost(1e12, 50, True, torch.device("cpu"), torch.float32).half(gradients_of_weights=False) is None
"""
    run(script, ATEN_CPU_CAPABILITY="avx2")


def test_no_import_silences_a_warning_or_a_logger():
    script = """
import importlib, logging, pkgutil, sys, warnings
import medrobust

def refusing(function):
    def call(*arguments, **keywords):
        assert not sys._getframe(1).f_globals["__name__"].startswith("medrobust"), arguments
        return function(*arguments, **keywords)
    return call

warnings.filterwarnings, warnings.simplefilter = refusing(warnings.filterwarnings), refusing(warnings.simplefilter)
logging.Logger.setLevel = refusing(logging.Logger.setLevel)
for module in pkgutil.walk_packages(medrobust.__path__, "medrobust."):
    if not module.name.endswith(("__main__", "cluster")):
        importlib.import_module(module.name)
"""
    run(script)
