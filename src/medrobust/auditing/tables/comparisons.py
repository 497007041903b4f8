"""Differences between models that were audited on the same patients."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from medrobust.auditing.state import AuditState
from medrobust.auditing.tables.results import clean_negatives, survivals
from medrobust.metrics.confidence_intervals import Paired, paired_difference

COMPARISON_COLUMNS = ["model", "against", "test", "eps", "metric", "difference", "ci_low", "ci_high"]


class Hits(NamedTuple):
    """The images behind one figure: whether each counts for the model, its stratum and its patient."""

    hits: NDArray[Any]
    strata: NDArray[Any]
    units: NDArray[Any]


Scorecard = dict[tuple[str, float, str], Hits]
"""By test, ε and metric."""


def scorecard(findings: AuditState) -> Scorecard:
    """All that a comparison needs of an audit."""
    cases, found = findings.cases, survivals(findings)
    labels, units, one_stratum = cases.labels, cases.rows.unit.to_numpy(), np.zeros(len(cases), int)
    held = {("clean", 0.0): findings.margins > 0} | {
        (test, float(eps)): found[test][:, place]
        for test in ("worst", "proved")
        if test in found
        for place, eps in enumerate(findings.grid)
    }
    card: Scorecard = {}
    for (test, eps), holds in held.items():
        card[test, eps, "accuracy"] = Hits(holds, one_stratum, units)
        card[test, eps, "balanced_accuracy"] = Hits(holds, labels, units)
        if cases.positive is not None:
            diseased = labels == cases.positive_number
            negative = clean_negatives(findings) if test == "clean" else holds
            for metric, hits, rows in (("sensitivity", holds, diseased), ("specificity", negative, ~diseased)):
                card[test, eps, metric] = Hits(hits[rows], one_stratum[rows], units[rows])
    return card


def compare(audits: Mapping[str, AuditState]) -> pd.DataFrame:
    """Each later model less each earlier one, with a paired 95% interval."""
    return compare_repeats({name: {0: scorecard(findings)} for name, findings in audits.items()})


def compare_repeats(cards: Mapping[str, Mapping[int, Scorecard]]) -> pd.DataFrame:
    """The same for methods, over the repeats that both finished. Within a repeat, all have the same test images."""
    rows = []
    for earlier, later in combinations(cards, 2):
        both = [(card, cards[earlier][repeat]) for repeat, card in cards[later].items() if repeat in cards[earlier]]
        for key in both[0][0] if both else ():
            if all(key in first and key in second for first, second in both):
                pairs = [Paired(first[key].hits, *second[key]) for first, second in both]
                rows.append((later, earlier, *key, *paired_difference(pairs)))
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)
