"""Small networks and data sets for tests."""

import hashlib
from collections import deque
from functools import partial

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import medrobust as mr
from medrobust.auditing.tables.results import TABLES

attack_only = partial(mr.audit, budget=0, attacks="fgsm,pgd")
unproved = partial(mr.audit, budget=0)


class Residual(nn.Module):
    """A stem, pooling, a skip connection and a `view`: everything that the engine rewrites."""

    def __init__(self, classes=2, channels=3, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channels, width, 5, 2, 2, bias=False), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.head = nn.Linear(4 * width, classes)
        scramble_norms(self)

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.25)
        x = self.pool((x + self.block(x)).relu())
        return self.head(x.view(x.size(0), -1))


def scramble_norms(model):
    """Fresh batch norms are the identity or zero, which would hide mistakes."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor, low, high in [
                (module.weight, -1, 1.5),
                (module.bias, -0.3, 0.3),
                (module.running_mean, -0.3, 0.3),
                (module.running_var, 0.5, 1.5),
            ]:
                nn.init.uniform_(tensor, low, high)
    return model


def linear(pixels=16, classes=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(pixels, classes))


def batch(count=6, channels=3, size=17, classes=2, dtype=torch.float32):
    return torch.rand(count, channels, size, size, dtype=dtype), torch.arange(count) % classes


def gradient_of(loss, model):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def noise(number, shape=(12, 12)):
    return np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)


def write_image(path, number, shape=(12, 12)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(number, shape)).save(path)
    return path


class Cramped(nn.Module):
    """As if the device had room for the gradients of only so many images."""

    def __init__(self, model, room):
        super().__init__()
        self.model, self.room, self.refusals = model, room, deque()

    def forward(self, x):
        if x.requires_grad and len(x) > self.room:
            self.refusals.append(len(x))
            raise torch.OutOfMemoryError
        return self.model(x)


def assert_same_results(found, expected):
    for name in TABLES:
        tables = (getattr(result, name).drop(columns="seconds", errors="ignore") for result in (found, expected))
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    np.testing.assert_equal(found.examples, expected.examples)
    for entries in zip(found.run["models"], expected.run["models"], strict=True):
        ours, theirs = ({key: value for key, value in entry.items() if "seconds" not in key} for entry in entries)
        assert ours == theirs


def stored(folder):
    """The results and models of a run, without what holds times."""
    files = [folder / "results.csv", folder / "images.csv", *folder.glob("models/*/*/model.safetensors")]
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def always(attack):
    """A stand-in for the registry of attacks, which gives this one whatever the audit's options."""
    return type("Always", (type(attack),), {"for_audit": staticmethod(lambda options: attack)})
