"""The engine beside --no-fast on other networks. Runs are short, since that is where set-up weighs most.

python -m benchmarks.networks [--size PX] [--images N] [--networks A,B] [--only steady,arub,attack,audit]

Each figure is a whole call in a process of its own, so that any tracing and compiling is paid for.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import medrobust as mr
from benchmarks.timing import print_table, seconds
from medrobust.data.sources.phantoms import write_phantoms
from medrobust.devices import choose_device

NETWORKS = "densenet121,efficientnet_b0,resnet50,vit_small_patch16_224"
THREAT = mr.Threat(1e-4)


def work(job, arch, path, fast):
    torch.manual_seed(0)
    data, device = mr.load_dataset(path, channels=3), choose_device("auto")
    if job in mr.objectives.OBJECTIVES:
        size = max(2, len(data.split("train")) // 4)
        return seconds(
            partial(mr.train, data, job, THREAT, arch=arch, pretrained=False, epochs=1, batch_size=size, fast=fast)
        )
    model = mr.Classifier(arch, data.classes, size=data.size, channels=3).to(device).eval()
    x = data.split("test").images(device=device)
    with torch.no_grad():
        y = model(x).argmax(1)  # so that every image is attacked
    if job == "attack":
        return seconds(partial(mr.attacks.pgd, model, x, y, THREAT, fast=fast))
    return seconds(partial(mr.audit, model, (x, y), THREAT.eps, quick=True, budget=0, fast=fast))


def rows(arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["medrobust.api.training", "timm"])  # both paths pay for these
    path, count = Path(f"runs/benchmark/networks-{arguments.size}-{arguments.images}.npz"), arguments.images
    write_phantoms(path, size=arguments.size, train=4 * count, val=count, test=count)
    for arch in arguments.networks.split(","):
        cells = []
        for job in arguments.only.split(","):
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                plain, ours = (pool.submit(work, job, arch, path, fast).result() for fast in (False, True))
            cells.append(f"{plain:.1f} / {ours:.1f} s ({plain / ours:.2f}x)")
        yield [f"`{arch}`", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--images", type=int, default=4, help="in a batch")
    parser.add_argument("--networks", default=NETWORKS)
    parser.add_argument("--only", default="steady,arub,attack,audit")
    arguments = parser.parse_args()
    print_table(f"--no-fast / fast, at {arguments.size} px", ["", *arguments.only.split(",")], rows(arguments))
