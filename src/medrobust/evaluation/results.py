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
    smoothing: pd.DataFrame = field(repr=False)
    """The rows of smoothing.csv. Empty unless randomised smoothing was asked for."""

    @property
    def inconclusive(self) -> bool:
        """Whether some images count as unbroken only because no attack had a gradient to follow."""
        return any(entry["stalled"] and not entry["collapsed"] for entry in self.run["models"])


def tabulate(name: str, repeat: int, findings: Findings, settings: AuditSettings, facts: dict[str, Any]) -> Results:
    """One model's tables. `facts` goes into its entry in run.json."""
    cases = findings.cases
    assert cases.classes is not None
    labels, units = cases.rows.number.to_numpy(), cases.rows.unit.to_numpy()
    correct, first, attacks = findings.margins > 0, findings.first_break, findings.breaks
    proofs = findings.proofs.by if findings.proofs else np.full((len(cases), len(settings.eps)), "")
    by_attack = np.stack(list(attacks.values()))
    breaker = np.where(first < by_attack.min(0), "branching", np.array(list(attacks))[by_attack.argmin(0)])
    proved = (proofs != "") & (np.arange(len(settings.eps)) < first[:, None])

    def tests() -> Iterator[tuple[str, float, NDArray[Any]]]:
        yield "clean", 0.0, correct
        for test, breaks in [*attacks.items(), ("worst", first)]:
            for index, eps in enumerate(settings.eps):
                # An attack that never got going is no evidence of robustness.
                yield test, eps, correct & (breaks > index) & (~findings.stalled | proved[:, index])
        if findings.proofs:
            yield from (("proved", eps, proved[:, index]) for index, eps in enumerate(settings.eps))

    def verdicts(index: int) -> dict[str, NDArray[Any]]:
        settled = [~correct, first <= index, proved[:, index]]
        return {
            "verdict": np.select(settled, ["wrong", "broken", "proved"], "open"),
            "by": np.select([*settled, findings.stalled], ["", breaker, proofs[:, index], "no gradient"], ""),
        }

    summary = [
        (name, repeat, test, eps, metric, *estimate)
        for test, eps, hits in tests()
        for metric, estimate in metrics(hits, labels, units, cases.classes, cases.positive).items()
    ]
    identity = {"model": name, "repeat": repeat, "image": cases.rows.image, "label": np.array(cases.classes)[labels]}
    images = [pd.DataFrame({**identity, "eps": eps, **verdicts(index)}) for index, eps in enumerate(settings.eps)]
    entry = {
        "model": name,
        "repeat": repeat,
        **facts,
        "collapsed": bool(facts.get("collapsed")) or has_collapsed(findings.predictions, labels),
        "test_images": len(cases),
        "test_units": len(np.unique(units)),
        "test_digest": cases.digest,
        "left_out_as_trained_on": cases.left_out,
        "stalled": int((findings.stalled & (first > proved.sum(1))).sum()),
        "proof_budget": settings.seconds_for_proofs(len(cases)),
        "proof_notes": findings.proofs.notes if findings.proofs else [],
        "audit_seconds": findings.seconds,
    }
    return Results(
        pd.DataFrame(summary, columns=SUMMARY_COLUMNS),
        pd.concat(images, ignore_index=True),
        {"classes": list(cases.classes), "positive": cases.positive, "models": [entry]},
        {name: [example for _, (_, example) in sorted(findings.examples.items())]},
        pd.DataFrame(),
        pd.DataFrame() if findings.smoothing is None else findings.smoothing.assign(model=name, repeat=repeat),
    )


def combine(parts: Sequence[Results], run: dict[str, Any]) -> Results:
    """The tables of several models as one. Each model's examples come from its first repeat."""
    return Results(
        pd.concat([part.summary for part in parts], ignore_index=True),
        pd.concat([part.images for part in parts], ignore_index=True),
        run | parts[0].run | {"models": [entry for part in parts for entry in part.run["models"]]},
        {name: next(p.examples[name] for p in parts if name in p.examples) for part in parts for name in part.examples},
        pd.concat([part.training for part in parts], ignore_index=True),
        pd.concat([part.smoothing for part in parts], ignore_index=True),
    )
