"""Which method? Every one side by side on small images, and the default beside the thesis's recipe on larger ones.

python -m benchmarks.methods CHEST.npz SKIN/labels.csv RETINA.npz [--only all,default,thesis] [--data chest,skin]

Finished work is kept in runs/methods, so a stopped run goes on, and a finished one only prints its tables.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import pandas as pd
import torch

import medrobust as mr
from benchmarks.timing import print_table

EPS, REPEATS, FOLDER = 0.005, 3, Path("runs/methods")
SMALL, LARGE = (64, 223) if torch.cuda.is_available() else (20, 64)
ORDINARY = ("steady", "nominal", "fgsm", "fast", "pgd", "arub", "trades", "mart", "mpadvt", "distill")
METHODS = {name: {} for name in ORDINARY} | {
    "ibp": {"epochs": 20},
    "mtl-ibp": {"epochs": 20},
    "pvt": {"epochs": 10},
    "pvt-direct": {"epochs": 10},
    "wong-kolter": {"arch": "provable-dense", "epochs": 5},
}
# These defend another ball, so each has a radius of its own. They are audited like the rest.
OTHERS = {"smooth": (0.05, {}), "rub": (1.0, {"arch": "provable-dense", "epochs": 2})}
AUDIT = {"budget": 2, "progress": True}


def load(path, name, size):
    options = {"group_column": "lesion_id", "positive": "mel"} if name == "skin" else {}
    return mr.load_dataset(path, size=min(size, 28) if name == "retina" else size, warn=False, **options)


def training(folder):
    """The seconds that it took, and whether the model collapsed on validation data."""
    outcome = json.loads((folder / "training.json").read_text())["outcome"]
    history = outcome["history"]
    quiet = pd.Series([epoch["seconds"] for epoch in history]).quantile(0.25)  # so that other work does not count
    return quiet * len(history), history[outcome["chosen_epoch"] - 1]["collapsed"]


def row(name, summary, entries, seconds):
    def cell(test, metric="balanced_accuracy"):
        values = 100 * summary.value[(summary.test == test) & (summary.metric == metric)]
        return "" if values.empty else f"{values.mean():.1f}" + f" ± {values.std():.1f}" * (len(values) > 1)

    flaws = {"collapsed": sum(e["collapsed"] for e in entries), "inconclusive": sum(bool(e["doubts"]) for e in entries)}
    name += "".join(f" ({count} {flaw})" for flaw, count in flaws.items() if count)
    cells = cell("clean"), cell("worst"), cell("proved"), cell("clean", "sensitivity"), cell("worst", "sensitivity")
    return [name, *cells, f"{pd.Series(seconds).mean():.1f}"]


def study(data, methods, out, **audit):
    result = mr.study(data, methods, mr.Threat(EPS), repeats=REPEATS, audit_eps=EPS, out=out, **audit)
    for name, summary in result.summary.groupby("model", sort=False):
        entries = [entry for entry in result.run["models"] if entry["model"] == name]
        yield row(f"`{name}`", summary, entries, [training(out / "models" / name / str(n))[0] for n in range(REPEATS)])


def every_method(path, name):
    data = load(path, name, SMALL)
    yield from study(data, METHODS, FOLDER / "all" / name, **AUDIT)
    for method, (eps, choices) in OTHERS.items():
        folders, results = [FOLDER / method / name / str(seed) for seed in range(REPEATS)], []
        for seed, out in enumerate(folders):
            model = mr.train(data, method, mr.Threat(eps), seed=seed, out=out, **choices)
            results.append(mr.audit(model, data, EPS, out=out, **AUDIT))
        summary, entries = pd.concat(result.summary for result in results), [r.run["models"][0] for r in results]
        yield row(f"`{method}`", summary, entries, [training(folder)[0] for folder in folders])


def default(path, name):
    return study(load(path, name, LARGE), "steady", FOLDER / "default" / name, budget=0, progress=True)


def thesis(path, name):
    """One model of each kind, trained for at least as many steps as the default."""
    data = load(path, name, LARGE)
    settings = json.loads((FOLDER / "default" / name / "run.json").read_text())["models"][0]
    steps = settings["training"]["epochs"] * settings["training"]["steps_per_epoch"]
    epochs = -(-steps // round(settings["training_images"] / 128))
    trained, scores = {}, {}
    for eps, method in product((0.001, EPS), ("arub", "pgd")):
        out = FOLDER / "thesis" / f"{name}-{eps}" / "models" / method / "0"
        model = mr.train(data, method, mr.Threat(eps), preset="thesis", epochs=epochs, out=out, progress=True)
        trained[title := f"`{method}` at {eps}"] = model, out
        if not training(out)[1]:
            figures = mr.audit(model, data, EPS, quick=True, budget=0, out=out / "quick").summary
            scores[title] = figures.query("test == 'worst' and metric == 'balanced_accuracy'").value.item()
    for title, (model, out) in trained.items():
        if title not in scores:
            yield [f"{title} (collapsed)", *[""] * 5, f"{training(out)[0]:.1f}"]
            continue
        # PGD alone flatters a model, so only the one that it ranks first needs the full audit.
        quick = scores[title] < max(scores.values())
        result = mr.audit(model, data, EPS, quick=quick, budget=0, out=out / ("quick" if quick else "full"))
        yield row(title + ", PGD alone" * quick, result.summary, result.run["models"], [training(out)[0]])


PARTS = {"all": every_method, "default": default, "thesis": thesis}
HEADER = ("method", "clean", "attacked", "proved", "sensitivity", "attacked", "training, s")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in (names := ("chest", "skin", "retina")):
        parser.add_argument(name)
    parser.add_argument("--only", default=",".join(PARTS))
    parser.add_argument("--data", default=",".join(names))
    arguments = parser.parse_args()
    for part in arguments.only.split(","):
        for name in arguments.data.split(","):
            print_table(f"{name}: {part}", HEADER, list(PARTS[part](getattr(arguments, name), name)))
