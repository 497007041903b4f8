"""The report's tables in clinical terms. Each is a header and rows, or empty where it does not apply."""

from typing import Any

import pandas as pd

from medrobust.evaluation import grey_levels
from medrobust.report.summary import METRIC_NAMES, Summary, Table


def _interval(figures: Any, key: tuple[object, ...], form: str = ".1f", ends: str = ".0f") -> str:
    value, low, high = figures.loc[key]
    return "no cases" if pd.isna(value) else f"{100 * value:{form}} ({100 * low:{ends}} to {100 * high:{ends}})"


def harm_table(summary: Summary) -> Table:
    """Each model at each ε, or a study's at the largest."""
    harms = [
        (m, title) for m, title in (("hidden", "Disease hidden"), ("faked", "Disease faked")) if summary.has("worst", m)
    ]
    if not harms:
        return []
    has_auc = summary.has("worst", "auc")
    header = ["Model", "ε", *(f"{title}, per 100" for _, title in harms), "AUC, clean", *["AUC, attacked"] * has_auc]
    rows = [
        [
            summary.label(model),
            f"{eps:.4g}",
            *(summary.cell(model, metric, eps) for metric, _ in harms),
            *(summary.area(model, at) for at in (0.0, eps)[: 1 + has_auc]),
        ]
        for model in summary.models
        for eps in (summary.grid if summary.run["kind"] == "audit" else [summary.eps])
    ]
    return [header, *rows]


def harm_sentences(summary: Summary) -> list[str]:
    if len(summary.models) > 1 or not summary.has("worst", "faked") or summary.results.inconclusive:
        return []
    hidden, faked = (100 * summary.value(summary.models[0], metric, summary.eps) for metric in ("hidden", "faked"))
    if pd.isna(hidden + faked):
        return []
    # Rounded up: a harm of 0.3 is not "0 of 100".
    return [
        f"So an attacker could hide {summary.run['positive']} in {-(-round(hidden, 6) // 1):.0f} of 100 patients who "
        f"have it, and fake it in {-(-round(faked, 6) // 1):.0f} of 100 who do not."
    ]


def threshold_sentence(summary: Summary) -> str:
    chosen = {entry["model"]: entry["threshold"] for entry in summary.entries if entry.get("threshold") is not None}
    if not chosen:
        return "The class with the highest score is the answer."
    values = ", ".join(f"{value:.4g}" + f" for {name}" * (len(summary.models) > 1) for name, value in chosen.items())
    text, first = f"The answer is {summary.run['positive']} above a probability of {values}.", summary.entries[0]
    if "target_sensitivity" not in first:
        return text
    return (
        f"{text} That was fitted to a sensitivity of {first['target_sensitivity']:.4g} on {first['fitted_on']} "
        "validation images, none of which is audited."
    )


def level_table(summary: Summary) -> Table:
    if not summary.has(grey_levels.TITLE, "balanced_accuracy"):
        return []
    header, _, *rows = summary.grid_table("balanced_accuracy", grey_levels.TITLE)
    return [header, *([cell.replace("no cases", "not applicable") for cell in row] for row in rows)]


def attack_table(summary: Summary) -> Table:
    rows = [
        [attack, *(summary.cell(model, "balanced_accuracy", summary.eps, attack) for model in summary.models)]
        for attack in summary.run["audit"]["attacks"]
    ]
    return [["Attack", *map(summary.label, summary.models)], *rows]


def distance_table(summary: Summary) -> Table:
    distances = summary.results.distances
    if distances.empty:
        return []
    rows = []
    for model in summary.models:
        found = 255 * distances.distance[(distances.model == model) & (distances.distance > 0)]
        quantiles = found.quantile([0.1, 0.5, 0.9], interpolation="lower")
        rows.append([summary.label(model), *(f"{q:.3g}" if q < float("inf") else "none found" for q in quantiles)])
    return [["Model", "A tenth break within", "Half break within", "Nine tenths break within"], *rows]


def subgroup_tables(summary: Summary) -> dict[str, Table]:
    rows = summary.results.subgroups
    if rows.empty:
        return {}
    rows = rows[(rows.test == "clean") | ((rows.test == "worst") & (rows.eps == summary.eps))]
    metrics = ["sensitivity", "specificity"] if "sensitivity" in summary.metrics else ["accuracy"]
    columns = [(metric, test) for metric in metrics for test in ("clean", "worst")]
    titles = [f"{METRIC_NAMES[metric]}, {'attacked' if test == 'worst' else test}" for metric, test in columns]
    tables = {}
    for column, part in rows.groupby("column", sort=False):
        tables[str(column)] = table = [[str(column), "Images", *titles]]
        for (subgroup, model), found in part.sort_values("subgroup", kind="stable").groupby(
            ["subgroup", "model"], sort=False
        ):
            figures = found.set_index(["metric", "test"])[["value", "ci_low", "ci_high"]]
            name = f"{subgroup}" + f", {model}" * (len(summary.models) > 1)
            table.append([name, str(found.images.iloc[0]), *(_interval(figures, key) for key in columns)])
    return tables


def comparison_table(summary: Summary) -> Table:
    rows = summary.results.comparisons
    if rows.empty:
        return []
    others = ["sensitivity", "specificity"] if "sensitivity" in summary.metrics else ["accuracy"]
    columns = [
        ("balanced_accuracy", "clean", 0.0),
        *((m, "worst", summary.eps) for m in ["balanced_accuracy", *others]),
    ]
    table = [["Difference", *(f"{METRIC_NAMES[m]}, {'attacked' if eps else 'clean'}" for m, _, eps in columns)]]
    for (model, against), found in rows.groupby(["model", "against"], sort=False):
        figures = found.set_index(["metric", "test", "eps"])[["difference", "ci_low", "ci_high"]]
        name = f"{summary.label(str(model))} less {summary.label(str(against))}"
        table.append([name, *(_interval(figures, key, form="+.1f", ends="+.1f") for key in columns)])
    return table


def requirement_lines(summary: Summary) -> list[tuple[bool, str]]:
    lines = []
    for check in summary.run.get("requirements", []):
        subject = f" by {check['model']}" * (len(summary.models) > 1)
        reason = check["flaw"] or f"the figure is {check['value']:.4f}"
        lines.append(
            (check["met"], f"{'Met' if check['met'] else 'Not met'}{subject}: {check['requirement']}; {reason}.")
        )
    return lines
