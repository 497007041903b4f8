"""The speed table: the thesis's model at 223 px, against plain PyTorch and torchattacks, in one run.

python -m benchmarks.speed [DATA] [--only steps,epochs,attack,curve,strength]
"""

import argparse
import copy
import statistics
import time
from functools import cache, partial
from pathlib import Path

import torch
import torchattacks

import medrobust as mr
from benchmarks import plain
from benchmarks.timing import peak_megabytes, print_table, race, seconds, with_gpu_peak
from medrobust.attacks.running import _optimisers
from medrobust.data.sources.phantoms import write_phantoms
from medrobust.data.splits import make_splits
from medrobust.devices import choose_device, describe_device, full_precision
from medrobust.engine import InferenceOptimiser
from medrobust.progress import Progress
from medrobust.studies.plan import eps_grid
from medrobust.training.folder import RunFolder
from medrobust.training.job import Job
from medrobust.training.loop import Trainer
from medrobust.training.recipe import Recipe

SIZE, EPS = 223, 0.005
DEVICE = choose_device("auto")
ON_GPU = DEVICE.type == "cuda"
BATCH, ROUNDS = (128, 15) if ON_GPU else (16, 5)
# The length of one of the thesis's runs, which decides whether the engine compiles.
EPOCHS, STEPS_PER_EPOCH = 10, 340
FOLDER = Path("runs/benchmark")
torch.backends.cudnn.benchmark = True


def new_model(pretrained=False):
    return mr.Classifier("thesis-resnet18", ["0", "1"], size=SIZE, channels=3, pretrained=pretrained).to(DEVICE)


def training_step(method, fast):
    torch.manual_seed(0)
    x, y = torch.rand(BATCH, 3, SIZE, SIZE, device=DEVICE), torch.arange(BATCH, device=DEVICE) % 2
    if not fast:
        return plain.training_step(method, new_model(), x, y, 0.001)
    recipe = Recipe(
        preset="thesis",
        arch="thesis-resnet18",
        pretrained=False,
        epochs=EPOCHS,
        batch_size=BATCH,
        steps_per_epoch=STEPS_PER_EPOCH,
        learning_rate=0.01,
        augment="none",
    )
    trainer = Trainer(new_model(), mr.objectives.OBJECTIVES[method](mr.Threat(0.001)), recipe, DEVICE, fast=True)
    return partial(trainer.step, recipe.steps - 1, x, y)


def step_and_peak(method, fast):
    if ON_GPU:
        return with_gpu_peak(training_step, method, fast)
    return training_step(method, fast), peak_megabytes(training_step, method, fast)


def peer_pgd(model, eps, thesis=True):
    if thesis:
        return torchattacks.PGD(model, eps, alpha=eps / 5, steps=10, random_start=False)
    return torchattacks.PGD(model, eps, alpha=eps / 4, steps=10)  # its defaults, scaled to ε


def compared(name, against, theirs, ours):
    return [name, against, f"{1000 * theirs:,.1f}", f"{1000 * ours:,.1f}", f"{theirs / ours:.1f}x"]


class TimedTrainer(Trainer):
    def step(self, *arguments):
        started, loss = stamp(), Trainer.step(self, *arguments)
        self.stamps.append((started, stamp()))
        return loss


def stamp():
    """On a GPU an event, since waiting for each step would stop the next batch from loading beside it."""
    if not ON_GPU:
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def between(start, end):
    return start.elapsed_time(end) / 1000 if ON_GPU else end - start


class Benchmark:
    HEADER = ("", "against", "their ms", "our ms", "ratio")

    def __init__(self, arguments):
        self.arguments = arguments
        path = arguments.data
        if path is None:
            write_phantoms(path := FOLDER / "synthetic-phantoms.npz", size=SIZE)
        self.data = mr.load_dataset(path, size=SIZE, channels=3, warn=False)
        self.test = make_splits(self.data, 0).test
        self.model = cache(self._model)

    def _path(self, method):
        return FOLDER / self.data.digest[:8] / f"{method}.safetensors"

    def _train(self, method):
        """Returns the median wall time of an epoch, and the median time inside its steps."""
        choices = {"batch_size": BATCH, "epochs": 30 if ON_GPU else 3}
        job = Job.plan(
            self.data, method, mr.Threat(EPS), preset="default", choices=choices, seed=0, resplit=False, fast=True
        )
        torch.manual_seed(0)
        model = job.new_model()
        trainer = TimedTrainer(model, job.objective(), job.recipe, DEVICE, fast=True)
        trainer.stamps = []
        self._path(method).with_suffix("").joinpath("checkpoint.pt").unlink(missing_ok=True)
        folder = RunFolder(self._path(method).with_suffix(""), job.settings)
        history = trainer.fit(job.splits, 0, folder, Progress(False), method)["history"]
        model.save(self._path(method))
        steps = torch.tensor([between(*pair) for pair in trainer.stamps]).view(len(history), -1).sum(1)
        return statistics.median(epoch["seconds"] for epoch in history), statistics.median(steps.tolist())

    def _model(self, method):
        if not self._path(method).exists():
            self._train(method)
        return mr.load_model(self._path(method)).to(DEVICE)

    def batches(self, count=None):
        """Test images in a fixed random order."""
        order = torch.randperm(len(self.test), generator=torch.Generator().manual_seed(0))[:count]
        return [
            (self.test.images(rows.numpy(), DEVICE), self.test.labels[rows].to(DEVICE)) for rows in order.split(BATCH)
        ]

    def steps(self):
        def rows():
            for method in ("arub", "pgd", "nominal"):
                steps, peaks = zip(*(step_and_peak(method, fast) for fast in (False, True)), strict=True)
                times = race(steps, ROUNDS)
                yield [*compared(f"{method} training step", "plain", *times), *(f"{peak:,.0f}" for peak in peaks)]

        print_table("Training steps", [*self.HEADER, "their peak MB", "our peak MB"], rows())

    def epochs(self):
        def rows():
            for method in ("nominal", "fgsm"):  # the cheapest steps, so the largest overhead
                whole, steps = self._train(method)
                yield [method, f"{steps:.3g}", f"{whole:.3g}", f"{whole / steps - 1:.1%}"]

        print_table("An epoch, with loading, validation and checkpoint", ["", "steps, s", "whole, s", "extra"], rows())

    def attack(self):
        model, batches, threat = self.model("fgsm"), self.batches(4 * BATCH), mr.Threat(EPS)

        def over_batches(attack):
            return lambda: [attack(x, y) for x, y in batches]

        ours = over_batches(lambda x, y: mr.attacks.pgd(model, x, y, threat))
        peers = {"torchattacks": over_batches(peer_pgd(model, EPS))}
        if ON_GPU:
            peers["float16 + torch.compile"] = over_batches(
                partial(plain.compiled_half_pgd(copy.deepcopy(model)), eps=EPS)
            )
            # The public function compiles once it has done enough work to repay that. This counts as such work.
            with _optimisers.setdefault(model, InferenceOptimiser()).freeze(model, batches[0][0], 10**6):
                pass
            for _ in range(3):
                ours()
        our_time, *times = (t / len(batches) for t in race([ours, *peers.values()], 3, warm_up=int(ON_GPU)))
        rows = [compared("PGD-10 attack, all steps", *peer, our_time) for peer in zip(peers, times, strict=True)]
        print_table("The attack", self.HEADER, rows)

    def curve(self):
        model, batches, grid = self.model("fgsm"), self.batches(None if ON_GPU else 3 * BATCH), eps_grid(EPS)
        data = tuple(map(torch.cat, zip(*batches, strict=True)))
        curves = {}

        def theirs():
            curves["theirs"] = [accuracy(model, batches, peer_pgd(model, eps)) for eps in grid]

        def ours():
            rows = mr.audit(model, data, grid, attacks="pgd", budget=0, device=DEVICE, progress=False).summary
            curves["ours"] = rows.query("test == 'pgd' and metric == 'accuracy'").value.mul(100).tolist()

        row = compared(
            f"10-point PGD curve, {len(data[0])} images", "torchattacks at each ε", seconds(theirs), seconds(ours)
        )
        print_table("The curve of a robust model, set-up included", self.HEADER, [row])
        rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in curves.items()]
        print_table("Its accuracy, %", ["ε", *map(str, grid)], rows)

    def strength(self):
        batches = self.batches(self.arguments.images)

        def rows():
            for method, eps in [(method, eps) for method in ("nominal", "fgsm") for eps in (0.0005, EPS)]:
                model = self.model(method)
                torch.manual_seed(0)
                ours = accuracy(model, batches, partial(mr.attacks.pgd, model, threat=mr.Threat(eps)))
                with full_precision(DEVICE):
                    # Nothing is stronger than an attack that leaves no image standing.
                    theirs = f"{accuracy(model, batches, peer_pgd(model, eps)):.2f}" if ours else "not run"
                yield [method, str(eps), f"{accuracy(model, batches, lambda x, y: x):.2f}", theirs, f"{ours:.2f}"]

        title = f"Accuracy under PGD-10 on {sum(len(x) for x, _ in batches)} images, % (lower is stronger)"
        print_table(title, ["model", "ε", "clean", "torchattacks, float32", "medrobust"], rows())


def accuracy(model, batches, attack):
    def correct(x, y):
        with torch.no_grad(), full_precision(DEVICE):
            return model(x).argmax(1) == y

    return 100 * torch.cat([correct(attack(x, y), y) for x, y in batches]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", help="a two-class data set; by default, synthetic phantoms")
    parser.add_argument("--only", default="steps,epochs,attack,curve,strength")
    parser.add_argument("--images", type=int, help="test images for the strength table; by default, all")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments)
    print(f"{describe_device(DEVICE)}, PyTorch {torch.__version__}, batch {BATCH}, {benchmark.data.name}")
    for section in arguments.only.split(","):
        getattr(benchmark, section)()


if __name__ == "__main__":
    main()
