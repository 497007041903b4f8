"""Differences between models that were audited on the same patients."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from medrobust.evaluation.findings import Findings
from medrobust.evaluation.intervals import paired_difference
from medrobust.evaluation.results import survivals


def compare(audits: Mapping[str, Findings]) -> pd.DataFrame:
    """Each later model less each earlier one, with a paired 95% interval."""
    held = {}
    for name, findings in audits.items():
        found = survivals(findings)
        held[name] = {("clean", 0.0): findings.margins > 0} | {
            (test, float(eps)): found[test][:, place]
            for test in ("worst", "proved")
            if test in found
            for place, eps in enumerate(findings.grid)
        }
    cases = next(iter(audits.values())).cases
    labels, units = cases.labels, cases.rows.unit.to_numpy()
    everyone, diseased = np.ones(len(labels), bool), labels == cases.positive_number
    metrics = {"accuracy": (everyone, everyone), "balanced_accuracy": (everyone, labels)}
    if cases.positive is not None:
        metrics |= {"sensitivity": (diseased, everyone), "specificity": (~diseased, everyone)}
    rows = [
        (
            later,
            earlier,
            *key,
            metric,
            *paired_difference(held[later][key][r], held[earlier][key][r], strata[r], units[r]),
        )
        for earlier, later in combinations(audits, 2)
        for key in held[later]
        if key in held[earlier]
        for metric, (r, strata) in metrics.items()
    ]
    return pd.DataFrame(rows, columns=["model", "against", "test", "eps", "metric", "difference", "ci_low", "ci_high"])
