"""The standard audit beside AutoAttack, and the minimal attacks beside Foolbox's and torchattacks'.

python -m benchmarks.ensemble DATA_FOLDER [--only audit,minimal] [--images 256] [--seed 0]

DATA_FOLDER holds mnist.npz, pneumoniamnist.npz and retinamnist.npz. The models are trained once, into runs/ensemble.
It needs pyautoattack, foolbox and torchattacks.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import torch

import medrobust as mr
from benchmarks.timing import print_table, seconds
from medrobust.devices import choose_device, describe_device

DEVICE = choose_device("auto")
# The data, the training method, its ε and epochs, and the audit's ε.
MODELS = [
    ("pneumoniamnist", "nominal", 0, 5, 2 / 255),
    ("pneumoniamnist", "pgd", 8 / 255, 5, 8 / 255),
    ("retinamnist", "fgsm", 2 / 255, 20, 2 / 255),
    ("mnist", "nominal", 0, 1, 0.05),
    ("mnist", "fgsm", 0.15, 2, 0.15),
]


def prepared(arguments, name, method, eps, epochs):
    data = mr.load_dataset(arguments.data / f"{name}.npz")
    out = Path("runs/ensemble") / f"{name}-{method}-{arguments.seed}"
    model = mr.train(data, method, mr.Threat(eps), epochs=epochs, seed=arguments.seed, out=out).to(DEVICE)
    x, y = data.split("test").tensors()
    return model.requires_grad_(False), x[: arguments.images].to(DEVICE), y[: arguments.images].to(DEVICE)


def timed(function):
    results = []
    return seconds(lambda: results.append(function())), results[0]


def compare_audits(arguments):
    from pyautoattack import AutoAttack

    for *training, eps in MODELS:
        model, x, y = prepared(arguments, *training)
        # The standard suite's targeted attacks want ten classes.
        suite = {} if len(model.classes) >= 10 else {"version": "custom", "attacks": ["apgd-ce", "fab", "square"]}
        peer = AutoAttack(model, eps=eps, device=DEVICE, seed=0, **suite)
        peer.apgd.n_restarts = peer.fab.n_restarts = 1  # as in the standard suite
        their_time, (found, _) = timed(partial(peer.run_standard_evaluation, x, y, batch_size=256))
        our_time, result = timed(partial(mr.audit, model, (x, y), eps, budget=0))
        clean, ours = result.summary.query("metric == 'accuracy' and test in ('clean', 'worst')").value
        theirs = (model(found).argmax(1) == y).float().mean()
        figures = [f"{100 * share:.2f}" for share in (clean, theirs, ours)]
        times = [f"{their_time:.1f}", f"{our_time:.1f}", f"{their_time / our_time:.1f}x"]
        yield [
            f"{training[0]}, {training[1]}",
            str(len(model.classes)),
            f"{eps:.3g}",
            *figures,
            *times,
            *result.run["models"][0]["doubts"],
        ]


def compare_minimal(arguments):
    import foolbox
    import torchattacks

    def fooling(attack, model, x, y):
        return attack(foolbox.PyTorchModel(model, (0, 1), DEVICE), x, y, epsilons=None)[0]

    def peer_jsma(model, x, y):
        attack = torchattacks.JSMA(model, gamma=0.2)
        attack.set_mode_targeted_by_label(quiet=True)
        return attack(x, (y + 1) % 10)

    fmn = {"linf": foolbox.attacks.LInfFMNAttack, "l2": foolbox.attacks.L2FMNAttack, "l1": foolbox.attacks.L1FMNAttack}
    contests = [
        (
            f"minimum-norm, {norm}",
            order,
            partial(mr.attacks.minimum_norm, norm=norm),
            {"Foolbox FMN": partial(fooling, fmn[norm](steps=100))},
        )
        for norm, order in (("linf", torch.inf), ("l2", 2), ("l1", 1))
    ]
    carlini_wagner = {
        "Foolbox": partial(fooling, foolbox.attacks.L2CarliniWagnerAttack(5, 100, initial_const=0.1)),
        "torchattacks": lambda model, x, y: torchattacks.CW(model, steps=500)(x, y),
    }
    contests.append(("Carlini-Wagner", 2, mr.attacks.carlini_wagner, carlini_wagner))
    contests.append(
        (
            "JSMA",
            0,
            lambda model, x, y: mr.attacks.jsma(model, x, y, 0.2, target=(y + 1) % 10),
            {"torchattacks": peer_jsma},
        )
    )
    for *training, _ in MODELS[1:]:
        model, x, y = prepared(arguments, *training)
        correct = (model(x).argmax(1) == y).nonzero().squeeze(1)[:64]
        for name, order, ours, peers in contests:
            if name == "JSMA" and len(model.classes) != 10:  # theirs takes ten classes for granted
                continue
            rows, cells = correct[:16] if name == "JSMA" else correct, {}
            for who, attack in {"ours": ours, **peers}.items():
                taken, found = timed(partial(attack, model, x[rows], y[rows]))
                answers = model(found).argmax(1)
                has_won = answers == (y[rows] + 1) % 10 if name == "JSMA" else answers != y[rows]
                sizes = (found - x[rows]).flatten(1).norm(p=order, dim=1).masked_fill(~has_won, torch.inf)
                cells[who] = float(sizes.median()), taken
            best = min(peers, key=lambda who: cells[who][0])
            figures = [f"{cells[who][0]:.4g}" for who in (best, "ours")] + [
                f"{cells[who][1]:.1f}" for who in (best, "ours")
            ]
            yield [f"{training[0]}, {training[1]}", name, best, *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="audit,minimal")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{describe_device(DEVICE)}, PyTorch {torch.__version__}")
    if "audit" in arguments.only:
        header = ["model", "classes", "ε", "clean", "AutoAttack", "ours", "their s", "our s", "ratio"]
        print_table("Accuracy under attack (lower is stronger), and time", header, compare_audits(arguments))
    if "minimal" in arguments.only:
        header = ["model", "attack", "best peer", "their median", "ours", "their s", "our s"]
        print_table(
            "Size of the perturbation, at 100 steps (500 for Carlini-Wagner)", header, compare_minimal(arguments)
        )


if __name__ == "__main__":
    main()
