"""The result tables: all that the report, and the user, get to see of an audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from medrobust.evaluation.audit import AuditSettings, Example, Findings
from medrobust.evaluation.metrics import has_collapsed, metrics

SUMMARY_COLUMNS = ["model", "repeat", "test", "eps", "metric", "value", "ci_low", "ci_high"]


@dataclass
class Results:
    summary: pd.DataFrame = field(repr=False)
    """The rows of results.csv."""
    images: pd.DataFrame = field(repr=False)
    """The rows of images.csv."""
    run: dict[str, Any] = field(repr=False)
    """The content of run.json. `run["models"]` has one entry for each model and repeat."""
    examples: dict[str, list[Example]] = field(repr=False)
    training: pd.DataFrame = field(repr=False)
    """A row for each model, repeat and epoch. Empty unless the models were trained in this run."""

    @property
    def inconclusive(self) -> bool:
        """Whether some images count as unbroken only because no attack had a gradient to follow."""
        return any(entry["stalled"] and not entry["collapsed"] for entry in self.run["models"])


def tabulate(name: str, repeat: int, findings: Findings, settings: AuditSettings, facts: dict[str, Any]) -> Results:
    """One model's tables. `facts` goes into its entry in run.json."""
    cases = findings.cases
    assert cases.classes is not None
    labels, units = cases.rows.number.to_numpy(), cases.rows.unit.to_numpy()
    by_attack = np.stack(list(findings.breaks.values()))
    first = by_attack.min(0)

    def tests() -> Iterator[tuple[str, float, NDArray[Any]]]:
        yield "clean", 0.0, findings.correct
        for test, breaks in [*findings.breaks.items(), ("worst", first)]:
            for index, eps in enumerate(settings.eps):
                # An attack that never got going is no evidence of robustness.
                yield test, eps, findings.correct & (breaks > index) & ~findings.stalled

    summary = [
        (name, repeat, test, eps, metric, *estimate)
        for test, eps, correct in tests()
        for metric, estimate in metrics(correct, labels, units, cases.classes, cases.positive).items()
    ]
    breaker = np.array(list(findings.breaks))[by_attack.argmin(0)]
    images = [
        pd.DataFrame(
            {
                "model": name,
                "repeat": repeat,
                "image": cases.rows.image,
                "label": np.array(cases.classes)[labels],
                "eps": eps,
                "verdict": np.select([~findings.correct, first <= index], ["wrong", "broken"], "open"),
                "by": np.select(
                    [~findings.correct, first <= index, findings.stalled], ["", breaker, "no gradient"], ""
                ),
            }
        )
        for index, eps in enumerate(settings.eps)
    ]
    entry = {
        "model": name,
        "repeat": repeat,
        **facts,
        "collapsed": bool(facts.get("collapsed")) or has_collapsed(findings.predictions, labels),
        "test_images": len(cases),
        "test_units": len(np.unique(units)),
        "test_digest": cases.digest,
        "left_out_as_trained_on": cases.left_out,
        "stalled": int((findings.stalled & (first > 0)).sum()),
        "audit_seconds": findings.seconds,
    }
    return Results(
        pd.DataFrame(summary, columns=SUMMARY_COLUMNS),
        pd.concat(images, ignore_index=True),
        {"classes": list(cases.classes), "positive": cases.positive, "models": [entry]},
        {name: [example for _, (_, example) in sorted(findings.examples.items())]},
        pd.DataFrame(),
    )


def combine(parts: Sequence[Results], run: dict[str, Any]) -> Results:
    """The tables of several models as one. Each model's examples come from its first repeat."""
    return Results(
        pd.concat([part.summary for part in parts], ignore_index=True),
        pd.concat([part.images for part in parts], ignore_index=True),
        run | parts[0].run | {"models": [entry for part in parts for entry in part.run["models"]]},
        {name: next(p.examples[name] for p in parts if name in p.examples) for part in parts for name in part.examples},
        pd.concat([part.training for part in parts], ignore_index=True),
    )
