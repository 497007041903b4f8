import copy
import functools
import os
import subprocess
import sys
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import medrobust as mr
from medrobust.models.storage.fingerprint import UnknownModelError, fingerprint


class Around(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held


@dataclass
class Settings:
    cut: float


def written(source, **names):
    """A model as a user's script defines it."""
    names |= {"nn": nn, "torch": torch, "np": np, "os": os, "__name__": "script"}
    exec(source, names)
    return names["Net"]()


def net(body, **names):
    return written(f"class Net(nn.Module):\n def forward(self, x):\n  return {body}", **names)


def hooked(gain):
    model = nn.Identity()
    model.register_forward_hook(lambda module, inputs, output: gain * output)
    return model


def config(cut):
    module = types.ModuleType("config")
    module.CUT = cut
    return module


VARIANTS = {
    "attribute": Around,
    "nested": lambda v: Around({"a": [Settings(v)], "b": {"x", "y"}}),
    "tensor": lambda v: Around(torch.full((2,), float(v))),
    "tensor's shape": lambda v: Around(torch.ones(2).view(v, -1)),
    "array": lambda v: Around(np.arange(3) * v),
    "layer's setting": lambda v: nn.LeakyReLU(v),
    "layer's kind": lambda v: (nn.ReLU, nn.Tanh)[v - 1](),
    "library function": lambda v: Around((torch.relu, torch.tanh)[v - 1]),
    "mode of a layer that eval() does not reach": lambda v: Around([nn.Dropout().train(v == 1)]),
    "partial": lambda v: Around(functools.partial(torch.clamp, min=v)),
    "default": lambda v: Around(lambda x, cut=v: x - cut),
    "closure of a hook": hooked,
    "constant": lambda v: net(f"x + {v}"),
    "operator": lambda v: net(f"x {'+-'[v - 1]} 1"),
    "global": lambda v: net("[part + CUT for part in x]", CUT=v),
    "helper's global": lambda v: net("helper(x)", helper=net("x + CUT", CUT=v).forward),
    "user's module": lambda v: net("x + config.CUT", config=config(v)),
    "decorated": lambda v: written(f"class Net(nn.Module):\n @torch.no_grad()\n def forward(self, x): return x + {v}"),
    "attribute named like a hook": lambda v: written(
        f"class Net(nn.Module):\n def __init__(self):\n  super().__init__()\n  self.old_state_dict_gain = {v}"
    ),
    "base class": lambda v: written(f"class Base(nn.Module):\n cut = {v}\nclass Net(Base): pass"),
    "property": lambda v: written(f"class Net(nn.Module):\n cut = property(lambda self: {v})"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_models_that_differ_in_anything_are_told_apart(name):
    first, again, other = (fingerprint(VARIANTS[name](value)) for value in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("owner", "name"), [(nn.ReLU, "forward"), (nn.functional, "relu")])
def test_a_patch_to_a_library_counts(monkeypatch, owner, name):
    before = fingerprint(nn.ReLU())
    monkeypatch.setattr(owner, name, lambda *given: -given[-1])
    assert fingerprint(nn.ReLU()) != before


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Around(threading.Lock()), "lock"),
        (net("x + float(os.environ['CUT'])"), "module os"),
        (net("x + float(open('cut').readline())"), "calls open"),
        (net("x + np.load('cut.npy')"), "read a file"),
    ],
)
def test_what_lies_outside_the_model_is_not_vouched_for(model, cause):
    with pytest.raises(UnknownModelError, match=cause):
        fingerprint(model)


def test_a_library_counts_once_it_is_imported(monkeypatch):
    model = written("class Net(nn.Module):\n def forward(self, x):\n  import iniconfig")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "iniconfig")  # pytest's own
        with pytest.raises(UnknownModelError, match="imports iniconfig"):
            fingerprint(model)
    assert fingerprint(model)


@pytest.mark.filterwarnings("ignore")
def test_onnx_graphs_with_equal_weights_differ(tmp_path):
    layer = nn.Linear(4, 2)
    for name, activation in (("a", nn.ReLU()), ("b", nn.ReLU()), ("c", nn.Tanh())):
        model = nn.Sequential(nn.Flatten(), activation, layer)
        torch.onnx.export(model, (torch.rand(1, 1, 2, 2),), tmp_path / f"{name}.onnx", dynamo=False)
    a, b, c = (mr.load_model(tmp_path / f"{name}.onnx") for name in "abc")
    assert fingerprint(a) == fingerprint(b) != fingerprint(c)
    next(b.parameters()).data += 1
    assert fingerprint(a) != fingerprint(b)

    data = torch.rand(4, 1, 2, 2), torch.arange(4) % 2
    mr.audit(a, data, 0.01, outputs="logits", quick=True, budget=0, out=tmp_path / "run")
    with pytest.raises(mr.InputError, match=r"c\.onnx is not the file"):
        mr.repeat(tmp_path / "run", model_paths=[tmp_path / "c.onnx"], data=data)


def test_a_model_is_the_same_once_saved_and_loaded_in_another_process(trained, tmp_path):
    trained.save(path := tmp_path / "m.safetensors")
    source = "model.register_forward_hook(lambda m, i, o: o * (m.arch in {'a', 'b', 'c', 'd'}))"
    exec(source, {"model": (model := copy.deepcopy(trained))})
    script = (
        "import medrobust as mr; from medrobust.models.storage.fingerprint import fingerprint\n"
        f"model = mr.load_model({str(path)!r}); {source}; print(fingerprint(model))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == fingerprint(model)
