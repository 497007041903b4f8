"""The results in plain words and small tables, for the page and the terminal."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from medrobust.evaluation.results import Results
from medrobust.threat import Threat

METRIC_NAMES = {
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
Table = list[list[str]]
"""A header, then rows."""


def grey_levels(eps: float) -> str:
    levels = f"{255 * eps:.3g}"
    return f"{levels} grey level{'s' * (levels != '1')}"


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _of_hundred(share: float) -> str:
    return str(int(100 * share + 1e-9))  # rounded down: 99.7 is not "100 of 100"


def _with_spread(value: float, spread: float, style: str) -> str:
    return f"{value:{style}}" + ("" if pd.isna(spread) else f" ± {spread:{style}}")


class Summary:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.run = results.run
        self.entries: list[dict[str, Any]] = self.run["models"]
        self.models = list(dict.fromkeys(entry["model"] for entry in self.entries))
        self.failures: list[dict[str, Any]] = self.run.get("failures", [])
        self.repeats = max(len(self.of(model)) for model in self.models)
        self.grid: list[float] = list(self.run["audit"]["eps"])
        self.eps = self.grid[-1]
        self.threat = Threat(self.eps, self.run["audit"]["norm"])
        self.metrics = [name for name in METRIC_NAMES if results.summary.metric.eq(name).any()]
        self.has_proofs = bool(results.summary.value[results.summary.test == "proved"].gt(0).any())
        grouped = results.summary.groupby(["model", "test", "metric", "eps"])
        self._pooled = grouped.agg(
            value=("value", "mean"), spread=("value", "std"), low=("ci_low", "mean"), high=("ci_high", "mean")
        ).reset_index()
        self._curves: dict[tuple[str, str, str], pd.DataFrame] = {}
        if self.repeats > 1:
            self._pooled["low"] = self._pooled.value - self._pooled.spread
            self._pooled["high"] = self._pooled.value + self._pooled.spread

    def curve(self, model: str, test: str, metric: str) -> pd.DataFrame:
        """`value`, `low` and `high` by ε, from the clean figure at 0."""
        if (model, test, metric) not in self._curves:
            rows = self._pooled
            rows = rows[(rows.model == model) & (rows.metric == metric) & rows.test.isin(["clean", test])]
            self._curves[model, test, metric] = rows.set_index("eps").sort_index()[["value", "spread", "low", "high"]]
        return self._curves[model, test, metric]

    def value(self, model: str, metric: str, eps: float, test: str = "worst") -> float:
        return float(self.curve(model, test, metric).value[eps])

    def has(self, test: str, metric: str) -> bool:
        return bool(((self._pooled.test == test) & (self._pooled.metric == metric)).any())

    def of(self, model: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry["model"] == model]

    def collapses(self, model: str) -> int:
        return sum(entry["collapsed"] for entry in self.of(model))

    def doubts(self, model: str) -> list[str]:
        return list(dict.fromkeys(doubt for entry in self.of(model) for doubt in entry["doubts"]))

    def label(self, model: str) -> str:
        return f"{model} ({flaw})" if (flaw := self._flaw(model)) else model

    def _flaw(self, model: str) -> str:
        has_failed = any(failure["model"] == model for failure in self.failures)
        flaws = {"inconclusive": self.doubts(model), "collapsed": self.collapses(model), "incomplete": has_failed}
        return next((name for name, applies in flaws.items() if applies), "")

    def ranking(self) -> list[str]:
        """Most robust first. A flawed one is left out: one answer for all, for one thing, is hard to attack."""
        sound = [model for model in self.models if not self._flaw(model)]
        return sorted(sound, key=lambda model: -self.value(model, "balanced_accuracy", self.eps))

    @property
    def spread_meaning(self) -> str:
        if self.repeats > 1:
            return f"mean and one standard deviation over {self.repeats} repeats"
        return "with its 95% interval"

    @property
    def headline_caption(self) -> str:
        return (
            f"Clean, and under the attacks tried at {self.threat.symbol} ε = {self.eps:.4g} ({grey_levels(self.eps)}). "
            f"In percent, {self.spread_meaning}."
        )

    def cell(self, model: str, metric: str, eps: float, test: str = "worst") -> str:
        value, spread, low, high = 100 * self.curve(model, test, metric).loc[eps].to_numpy()
        if pd.isna(value):
            return "no cases"
        return _with_spread(value, spread, ".1f") if self.repeats > 1 else f"{value:.1f} ({low:.0f}–{high:.0f})"

    def area(self, model: str, eps: float) -> str:
        value, spread, low, high = self.curve(model, "worst", "auc").loc[eps].to_numpy()
        if pd.isna(value):
            return "no cases"
        return _with_spread(value, spread, ".3f") if self.repeats > 1 else f"{value:.3f} ({low:.2f}–{high:.2f})"

    def headline_table(self) -> Table:
        others = ["sensitivity", "specificity"] if "sensitivity" in self.metrics else ["accuracy"]
        columns = [("balanced_accuracy", 0.0, "worst"), ("balanced_accuracy", self.eps, "worst")]
        columns += [("balanced_accuracy", self.eps, "proved")] * self.has_proofs
        columns += [(metric, self.eps, "worst") for metric in others]
        header = [
            f"{METRIC_NAMES[metric]}, {'proved' if test == 'proved' else 'attacked' if eps else 'clean'}"
            for metric, eps, test in columns
        ]
        rows = [[self.label(model), *(self.cell(model, *column) for column in columns)] for model in self.models]
        return [["Model", *header], *rows]

    def grid_table(self, metric: str, test: str = "worst") -> Table:
        rows = [
            [f"{eps:.4g}", f"{255 * eps:.3g}", *(self.cell(model, metric, eps, test) for model in self.models)]
            for eps in [0.0, *self.grid]
        ]
        return [["ε", "Grey levels", *map(self.label, self.models)], *rows]

    def training_table(self) -> Table:
        seconds = {model: pd.Series([entry["training_seconds"] for entry in self.of(model)]) for model in self.models}
        base = "nominal" if "nominal" in seconds else self.models[0]
        rows = []
        for model, times in seconds.items():
            settings = self.of(model)[0]["training"]
            threat = Threat(settings["eps"], settings["norm"])
            special = {"smooth": "noise of σ = {eps}", "rub-head": "{ball} ε = {eps} on features"}
            against = special.get(settings["method"], "{ball} ε = {eps}").format(
                ball=threat.symbol, eps=f"{threat.eps:.4g}"
            )
            rows.append(
                [
                    self.label(model),
                    settings["arch"] + ", pretrained" * settings["pretrained"],
                    str(settings["epochs"]),
                    against if threat.eps else "nothing",
                    _with_spread(times.mean(), times.std(), ",.1f"),
                    f"{times.mean() / seconds[base].mean():.1f}×",
                    "the mean"
                    if settings.get("averages")
                    else ", ".join(str(e["chosen_epoch"]) for e in self.of(model)),
                ]
            )
        return [
            ["Model", "Network", "Epochs", "Trained against", "Training time, s", f"Against {base}", "Epoch kept"],
            *rows,
        ]

    def question(self) -> str:
        what = {
            "linf": f"every pixel may change by up to {grey_levels(self.eps)} out of 255",
            "l2": f"the root of the summed squares of all pixels' changes may reach {grey_levels(self.eps)}",
            "l1": f"the changes of all pixels may add up to {grey_levels(self.eps)}",
        }[self.threat.norm]
        return (
            f"Can a small change to an image flip the diagnosis? In the largest test here, {what} (ε = {self.eps:.4g})."
        )

    def answers(self) -> list[str]:
        if all(map(self.doubts, self.models)):
            return ["The audit is inconclusive: it cannot stand behind the figures below, for the reasons that follow."]
        if len(self.models) == 1:
            return [self._describe(self.models[0], "The model")]
        ranking, sentences, kind = self.ranking(), [], "method" if self.run["kind"] == "study" else "model"
        if self.run.get("multi_label"):
            return [self._describe(label, f"For {label}, the model", "it") for label in ranking]
        if "nominal" in self.models and ranking[:1] != ["nominal"] and not self.doubts("nominal"):
            sentences.append(self._describe("nominal", "The ordinary model, nominal,"))
        if not ranking:
            return [*sentences, f"No {kind} is ranked, since each one collapsed, failed or is inconclusive."]
        if self.value(ranking[0], "balanced_accuracy", self.eps) <= 1 / len(self.run["classes"]):
            sentences.append(f"Under attack, no {kind} does better than giving every image the same answer.")
        sentences.append(self._describe(ranking[0], f"The {kind} that held up best, {ranking[0]},"))
        if rivals := [model for model in ranking[1:] if self._overlaps(ranking[0], model)]:
            sentences.append(f"Its lead over {listed(rivals)} is within the uncertainty of a test set of this size.")
        return sentences

    @property
    def limits(self) -> str:
        if self.has_proofs:
            return "The true robust figure lies between the proved one and the attacked one."
        return "Attacked figures are upper limits: a stronger attack may lower them, and nothing here is a proof."

    def band(self) -> list[str]:
        """A sentence on the model with the most proved, at the largest ε that has any proof."""
        if not self.has_proofs or not (models := self.ranking()):
            return []
        for eps in reversed(self.grid):
            proved, model = max((self.value(model, "balanced_accuracy", eps, "proved"), model) for model in models)
            if proved > 0:
                low, high = _of_hundred(proved), _of_hundred(self.value(model, "balanced_accuracy", eps))
                count, which = (low, "That") if low == high else (f"between {low} and {high}", "The first figure")
                return [
                    f"At ε = {eps:.4g} ({grey_levels(eps)}), {model if len(self.models) > 1 else 'the model'} is right "
                    f"under any possible attack on {count} of 100 images, with each class counted equally. "
                    f"{which} is proved."
                ]
        return []

    def proof_notes(self) -> list[str]:
        """Why images stay open. Models with the same reason, but for its figures, share the first one's note."""
        notes: dict[str, tuple[str, list[str]]] = {}
        for entry in self.entries:
            if text := " ".join(entry["proof_notes"]):
                notes.setdefault(re.sub(r"[-+]?\d[\d.e+-]*( s| min| h)?", "", text), (text, []))[1].append(
                    entry["model"]
                )
        sentences = []
        for text, models in notes.values():
            first, *others = dict.fromkeys(models)
            sentences.append(f"{first}: {text}" + (f" Likewise {listed(others)}." if others else ""))
        return sentences

    def audit_notes(self) -> list[str]:
        """What the audit's checks on itself noticed."""
        several = len(self.models) > 1
        return list(dict.fromkeys(f"{e['model']}: " * several + note for e in self.entries for note in e["notes"]))

    def cautions(self) -> list[str]:
        notes = ["These images are synthetic. The figures say nothing about real patients."] * self.run["data"][
            "synthetic"
        ]
        for model in self.models:
            if (count := self.collapses(model)) and not self.doubts(model):
                where = f" in {count} of {self.repeats} repeats" if self.repeats > 1 else ""
                notes.append(
                    f"{model} collapsed{where}: it gives nearly every image the same class. "
                    "That is hard to attack but of no use, so it is not ranked."
                )
        notes += [
            f"{failure['model']}, repeat {failure['repeat']}, failed and is left out, so the method is not ranked. "
            f"{failure['cause']}"
            for failure in self.failures
        ]
        notes += [f"Inconclusive, for {model}: {doubt}" for model in self.models for doubt in self.doubts(model)]
        if not self.run["audit"]["standard"]:
            attacks = list(self.run["audit"]["attacks"])
            what = "This is a quick audit, by PGD alone" if attacks == ["pgd"] else f"Only {listed(attacks)} ran"
            notes.append(f"{what}. The standard attacks may break more images, so these figures may be too good.")
        left_out = [entry["left_out_as_trained_on"] for entry in self.entries]
        if None in left_out:
            notes.append(
                "There is no record of what the model was trained on, so its overlap with these images is unknown. "
                "Any overlap makes the figures too good."
            )
        elif any(left_out):
            notes.append(
                f"{max(left_out)} images were left out because the model has learned from them or their group."
            )
        return notes

    def _describe(self, model: str, subject: str, disease: str | None = None) -> str:
        def hundred(metric: str, eps: float) -> str:
            return _of_hundred(self.value(model, metric, eps))

        has_both = "sensitivity" in self.metrics and not any(pd.isna(self.value(model, m, 0)) for m in self.metrics)
        if not has_both:
            return (
                f"{subject} is right on {hundred('balanced_accuracy', 0)} of 100 images, with each class counted "
                f"equally. Under attack it is right on {hundred('balanced_accuracy', self.eps)}."
            )
        return (
            f"{subject} finds {hundred('sensitivity', 0)} of 100 images with {disease or self.run['positive']}, "
            f"and is right on {hundred('specificity', 0)} of 100 without. Under attack it finds "
            f"{hundred('sensitivity', self.eps)}, and is right on {hundred('specificity', self.eps)}."
        )

    def _overlaps(self, leader: str, other: str) -> bool:
        is_paired = not self.results.comparisons.empty
        rows = self.results.comparisons if is_paired else self.results.summary
        rows = rows[(rows.test == "worst") & (rows.metric == "balanced_accuracy") & (rows.eps == self.eps)]
        if is_paired:
            pair = rows[rows.model.isin([leader, other]) & rows.against.isin([leader, other])].iloc[0]
            return bool(pair.ci_low <= 0 <= pair.ci_high)
        return bool(rows.ci_low[rows.model == leader].mean() <= rows.ci_high[rows.model == other].mean())
