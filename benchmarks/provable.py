"""Training for proofs.

python -m benchmarks.provable step                     IBP beside auto_LiRPA, which must be importable; RUB's memory
python -m benchmarks.provable verifier MODEL DATA EPS  one model's bound with no, learned and optimised multipliers
python -m benchmarks.provable floor labels.csv         what the mean colour alone proves on the skin lesions
"""

import copy
import sys
import warnings
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import medrobust as mr
from benchmarks.timing import peak_megabytes, print_table, race, seconds
from medrobust.devices import choose_device, describe_device
from medrobust.threats import parse_eps

DEVICE = choose_device("auto")
# The architecture, channels, size, classes and batch.
STEPS = [("provable-cnn", 1, 28, 10, 128), ("provable-cnn", 3, 64, 2, 64), ("provable-cnn", 3, 224, 2, 32)]


def training_step(loss, parameters):
    optimiser = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def step():
        loss().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def peer_ibp(network, x, y, classes, eps):
    """The loss as auto_LiRPA's own training examples compute it: a clean pass, then intervals."""
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    bounded, identity = BoundedModule(network, x, device=DEVICE), torch.eye(classes, device=DEVICE)
    bounded.train()

    def loss():
        rows = identity[y][:, None] - identity[(y[:, None] + torch.arange(1, classes, device=DEVICE)) % classes]
        ball = BoundedTensor(x, PerturbationLpNorm(eps=eps, x_L=(x - eps).clamp(min=0), x_U=(x + eps).clamp(max=1)))
        clean = F.cross_entropy(bounded(ball), y)
        lower = bounded.compute_bounds(IBP=True, C=rows, method=None)[0]
        return 0.2 * clean + 0.8 * F.cross_entropy(-F.pad(lower, (1, 0)), torch.zeros_like(y))

    return loss, bounded.parameters()


def compare_steps():
    for arch, channels, size, classes, batch in STEPS:
        torch.manual_seed(0)
        network = mr.Classifier(arch, list(map(str, range(classes))), size=size, channels=channels).network.to(DEVICE)
        x, y = torch.rand(batch, channels, size, size, device=DEVICE), torch.arange(batch, device=DEVICE) % classes
        contestants = [peer_ibp(copy.deepcopy(network), x, y, classes, 0.005)]
        for planned in (1, 10**7):
            objective, ours = mr.objectives.IBP(mr.Threat(0.005), 0.8), copy.deepcopy(network)
            objective.prepare(planned)
            contestants.append(
                (partial(objective, ours.to(memory_format=torch.channels_last), x, y), ours.parameters())
            )
        losses = [loss().item() for loss, _ in contestants]
        theirs, *times = race([training_step(*contestant) for contestant in contestants], rounds=40, warm_up=5)
        cells = [f"{1000 * t:.1f} ({theirs / t:.1f}x)" for t in times]
        yield [
            f"{arch}, {size} px, batch {batch}",
            f"{1000 * theirs:.1f}",
            *cells,
            f"{max(losses) / min(losses) - 1:.1%}",
        ]


def rub_step(arch, channels):
    model = mr.Classifier(arch, "ab", size=28, channels=channels).to(DEVICE)
    x, y = torch.rand(64, channels, 28, 28, device=DEVICE), torch.arange(64, device=DEVICE) % 2
    return training_step(partial(mr.objectives.RUB(mr.Threat(1.0, "l1")), model, x, y), model.parameters())


def step():
    header = ["network", "auto_LiRPA, ms", "ours", "ours, compiled", "losses differ by"]
    print_table("An IBP training step", header, compare_steps())
    rows = (
        [
            arch,
            str(channels),
            f"{seconds(rub_step(arch, channels)):.2f}",
            f"{peak_megabytes(rub_step, arch, channels, calls=1):,.0f}",
        ]
        for arch, channels in (("provable-dense", 1), ("provable-dense", 3), ("provable-small", 1))
    )
    print_table("A RUB training step at 28 px, batch 64", ["network", "channels", "seconds", "peak MB"], rows)


def verifier(path, images, eps, optimised_images=1000):
    model, threat = mr.load_model(path).to(DEVICE), mr.Threat(parse_eps(eps))
    x, y = (tensor.to(DEVICE) for tensor in mr.load_dataset(images).split("test").tensors())
    without, untrained = copy.deepcopy(model), copy.deepcopy(model)
    without.attachments, untrained.attachments = {}, {name: 0 * t for name, t in model.attachments.items()}

    def measure(classifier, method, count):
        found = []
        taken = seconds(lambda: found.append(mr.bounds.margin(classifier, x[:count], y[:count], threat, method)))
        return found[0], taken / len(found[0])

    some = int(optimised_images)
    results = {
        "λ = 0": measure(model, "interval", None),
        "untrained verifier": measure(untrained, "learned", None),
        "learned verifier": measure(model, "learned", None),
        "optimised for each image": measure(without, "dual", some),
    }
    least, most = (results[name][0][:some].mean() for name in ("λ = 0", "optimised for each image"))
    rows = (
        [
            name,
            f"{(bounds > 0).float().mean():.2%}" if len(bounds) == len(x) else "",
            f"{(bounds[:some] > 0).float().mean():.1%}",
            f"{bounds[:some].mean():.3f}",
            f"{(bounds[:some].mean() - least) / (most - least):.1%}",
            f"{1000 * taken:.2f}",
        ]
        for name, (bounds, taken) in results.items()
    )
    header = ["multipliers", "proved", f"proved, first {some}", "their mean bound", "gap closed", "ms an image"]
    print_table(f"{len(x)} test images at ε = {eps}", header, rows)


def floor(table):
    data = mr.load_dataset(table, group_column="lesion_id", size=64, positive="mel")
    (x, y), (test, labels) = (data.split(name).tensors() for name in ("train", "test"))
    model = LogisticRegression(C=1e4, class_weight="balanced").fit(x.mean((2, 3)), y)
    rows = []
    for eps in (0, 0.001, 0.005):
        # The model is linear, so the worst image moves each channel as far as it can towards the other class.
        towards = torch.tensor(np.sign(model.coef_[0])).view(3, 1, 1) * (1 - 2 * labels).view(-1, 1, 1, 1)
        worst = (test + eps * towards).clamp(0, 1).mean((2, 3))
        rows.append([str(eps), f"{balanced_accuracy_score(labels, model.predict(worst)):.1%}"])
    print_table("Logistic regression on the mean colour", ["ε", "exact balanced accuracy"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{describe_device(DEVICE)}, PyTorch {torch.__version__}")
    {"step": step, "verifier": verifier, "floor": floor}[sys.argv[1]](*sys.argv[2:])
