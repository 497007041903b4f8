"""The result tables: all that the report, and the user, get to see of an audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from medrobust.auditing.config import AuditConfig
from medrobust.auditing.sanity import gradient_masking as escalation
from medrobust.auditing.stages import grey_levels
from medrobust.auditing.state import AuditState, Example
from medrobust.metrics.auc import auc
from medrobust.metrics.classification import harms, has_collapsed, metrics
from medrobust.metrics.confidence_intervals import Estimate

SUMMARY_COLUMNS = ["model", "repeat", "test", "eps", "metric", "value", "ci_low", "ci_high"]
_MINIMISERS = {"minimum-norm", "cw", "jsma"}


@dataclass
class Results:
    summary: pd.DataFrame = field(repr=False)
    """The rows of results.csv."""
    images: pd.DataFrame = field(repr=False)
    """The rows of images.csv."""
    run: dict[str, Any] = field(repr=False)
    """The content of run.json. `run["models"]` has one entry for each model and repeat."""
    examples: dict[str, list[Example]] = field(repr=False)
    training: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    """A row for each model, repeat and epoch. This table and those below are empty where they do not apply."""
    smoothing: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    distances: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    """The size of the smallest perturbation found that breaks each image."""
    subgroups: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    comparisons: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    """Differences between models on the same patients."""
    adversarial: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    """The exported images, with their `pixels`."""

    @property
    def inconclusive(self) -> bool:
        """Whether the audit cannot stand behind some model's figures. Each entry's `doubts` says why."""
        return any(entry["doubts"] for entry in self.run["models"])

    @property
    def passed(self) -> bool:
        """Whether the audit is conclusive, every requirement is met, and no model of a study failed."""
        are_met = all(check["met"] for check in self.run.get("requirements", []))
        return are_met and not self.inconclusive and not self.run.get("failures")


TABLES = [column.name for column in fields(Results) if column.name not in ("run", "examples")]


def survivals(findings: AuditState) -> dict[str, NDArray[Any]]:
    """For each test, (images, ε): which images hold. An attack that never got going is no evidence of robustness."""
    places, correct = np.arange(len(findings.grid)), (findings.margins > 0)[:, None]
    proved = places < np.minimum(findings.proved, findings.first_break)[:, None]
    held = {}
    for test, breaks in [*findings.breaks.items(), ("worst", findings.first_break)]:
        is_believed = (findings.unsure_at == "") & ~findings.stalls.get(test, np.zeros(1, bool))[:, None]
        held[test] = correct & (places < breaks[:, None]) & (is_believed | proved)
    held.pop(escalation.TITLE, None)
    return held | ({"proved": proved} if findings.provers is not None else {})


def clean_negatives(findings: AuditState) -> NDArray[Any]:
    """Which clean images get some class other than the positive one. A tie with the true class does not count."""
    return np.asarray((np.abs(findings.margins) > 0) & (findings.predictions != findings.cases.positive_number))


def tabulate(name: str, repeat: int, findings: AuditState, settings: AuditConfig, facts: dict[str, Any]) -> Results:
    """One model's tables. `facts` goes into its entry in run.json."""
    cases, model = findings.cases, {"model": name, "repeat": repeat}
    assert cases.classes is not None
    classes, held = np.array(cases.classes), survivals(findings)
    identity = {**model, "image": cases.rows.image, "label": classes[cases.labels]}
    everyone = np.ones(len(cases), bool)
    summary = pd.DataFrame(
        [(name, repeat, *row) for row in _figures(findings, held, everyone)], columns=SUMMARY_COLUMNS
    )
    images = [pd.DataFrame({**identity, "eps": eps, **_verdicts(findings, i)}) for i, eps in enumerate(findings.grid)]
    examples = {name: [example for _, (_, example) in sorted(findings.examples.items())]}
    run = {
        "classes": list(cases.classes),
        "positive": cases.positive,
        "models": [model | facts | _entry(findings, settings, facts)],
    }
    results = Results(summary, pd.concat(images, ignore_index=True), run, examples)

    if findings.smoothing:
        results.smoothing = pd.DataFrame({"image": identity["image"], "label": identity["label"], **findings.smoothing})
        results.smoothing = results.smoothing.assign(model=name, repeat=repeat)
    if _MINIMISERS & set(settings.attacks):
        results.distances = pd.DataFrame({**identity, "distance": findings.distance})
    main = {test: holds for test, holds in held.items() if test in ("worst", "proved")}
    subgroups = [
        (name, repeat, *row, column, value, count)
        for column, values in cases.subgroups.items()
        for value, count in values.value_counts().sort_index().items()
        for row in _figures(findings, main, (values == value).to_numpy(), with_levels=False)
    ]
    results.subgroups = pd.DataFrame(subgroups, columns=[*SUMMARY_COLUMNS, "column", "subgroup", "images"])
    exported = pd.DataFrame([found._asdict() for found in findings.exported.values()], index=list(findings.exported))
    if len(exported):
        results.adversarial = pd.DataFrame(identity).join(exported.assign(answer=classes[exported.answer]), how="inner")
    return results


def _figures(
    findings: AuditState, held: dict[str, NDArray[Any]], rows: NDArray[Any], *, with_levels: bool = True
) -> Iterator[tuple[Any, ...]]:
    """(test, ε, metric, value, low, high), over some of the images."""
    cases = findings.cases
    labels, units, correct = cases.labels[rows], cases.rows.unit.to_numpy()[rows], findings.margins[rows] > 0
    diseased, classes = labels == cases.positive_number, cases.classes or ()

    def estimates() -> Iterator[tuple[str, float, dict[str, Estimate]]]:
        yield "clean", 0.0, metrics(correct, labels, units, classes, cases.positive, clean_negatives(findings)[rows])
        if findings.odds is not None:
            yield "clean", 0.0, {"auc": auc(findings.odds[rows], diseased, units)}
        for test, holds in held.items():
            for place, eps in enumerate(findings.grid):
                yield test, eps, metrics(holds[rows, place], labels, units, classes, cases.positive)
                if test == "worst" and cases.positive is not None:
                    yield test, eps, harms(correct, holds[rows, place], diseased, units, len(classes))
                if test == "worst" and findings.attacked_odds is not None:
                    odds = np.where(findings.unsure_at[:, place] == "", findings.attacked_odds[:, place], np.nan)
                    yield test, eps, {"auc": auc(odds[rows], diseased, units)}
        for place, eps in enumerate(findings.grid) if with_levels and findings.levels is not None else ():
            assert findings.levels is not None
            found = metrics(findings.levels[rows, place] == 1, labels, units, classes, cases.positive)
            applies = not np.isnan(findings.levels[0, place])
            yield grey_levels.TITLE, eps, found if applies else dict.fromkeys(found, Estimate(np.nan, np.nan, np.nan))

    return ((test, float(eps), metric, *value) for test, eps, found in estimates() for metric, value in found.items())


def _verdicts(findings: AuditState, place: int) -> dict[str, NDArray[Any]]:
    settled = [~(findings.margins > 0), findings.first_break <= place, findings.proved > place]
    prover = "" if findings.provers is None else findings.provers[:, place]
    return {
        "verdict": np.select(settled, ["wrong", "broken", "proved"], "open"),
        "by": np.select(settled, ["", findings.breaker.astype(str), prover], findings.unsure_at[:, place].astype(str)),
    }


def _entry(findings: AuditState, settings: AuditConfig, facts: dict[str, Any]) -> dict[str, Any]:
    cases, doubts = findings.cases, list(findings.doubts)
    collapsed = bool(facts.get("collapsed")) or has_collapsed(findings.predictions, cases.labels)
    stalled = int((findings.unsure[findings.open_rows] == "no gradient").sum())
    if stalled and not collapsed:
        doubts.append(f"The attacks had no usable gradient on {stalled} images.")
    if (lost := int((findings.unsure[findings.open_rows] != "").sum())) and doubts:
        doubts[-1] += f" So {lost} unbroken images are not counted as surviving."
    return {
        "collapsed": collapsed,
        "test_images": len(cases),
        "test_units": cases.rows.unit.nunique(),
        "class_images": {name: int((cases.labels == number).sum()) for number, name in enumerate(cases.classes or ())},
        "positive": cases.positive,
        "test_digest": cases.digest,
        "left_out_as_trained_on": cases.left_out,
        "left_out_as_marked": cases.marked_as_trained,
        "stalled": stalled,
        "doubts": doubts,
        "notes": findings.notes,
        "proof_budget": settings.budget_for(len(cases)).seconds,
        "proof_notes": findings.proof_notes,
        "audit_seconds": findings.seconds,
    }


def combine(parts: Sequence[Results], run: dict[str, Any]) -> Results:
    """The tables of several models as one. Each model's examples come from its first repeat."""
    tables = {
        name: pd.concat([t for part in parts if len(t := getattr(part, name))] or [pd.DataFrame()], ignore_index=True)
        for name in TABLES
    }
    return Results(
        run=run | parts[0].run | {"models": [entry for part in parts for entry in part.run["models"]]},
        examples={n: next(p.examples[n] for p in parts if n in p.examples) for part in parts for n in part.examples},
        **tables,
    )
