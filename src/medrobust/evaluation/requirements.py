"""Conditions that make an audit a gate, such as `sensitivity@1/255>=0.8`."""

import operator
import re
from typing import Any, NamedTuple

import pandas as pd

from medrobust.errors import InputError
from medrobust.threat import parse_eps

_FORM = re.compile(r"\s*(proved:)?\s*(.+?)\s*@\s*([^<>=@]+?)\s*(>=|<=|>|<)\s*([^<>=]+?)\s*")
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_SHARES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity")
_HARMS = ("hidden", "faked")


class Requirement(NamedTuple):
    text: str
    test: str
    metric: str
    eps: float
    comparison: str
    limit: float

    @classmethod
    def read(cls, text: str) -> "Requirement":
        if not (match := _FORM.fullmatch(text)):
            raise InputError(f"Cannot read the requirement {text!r}. Write it, in quotes, as 'sensitivity@1/255>=0.8'.")
        proved, metric, eps_text, comparison, limit_text = match.groups()
        eps, known = parse_eps(eps_text), [*_SHARES, *(() if proved else ("auc", *_HARMS))]
        if metric not in known and not metric.startswith("recall:"):
            raise InputError(f"Unknown metric {metric!r} in {text!r}. Choose from: {', '.join(known)}, recall:CLASS.")
        # The other way round, a weaker attack or a failed audit would help to pass.
        if comparison.startswith("<") != (metric in _HARMS):
            raise InputError(f"{text!r} asks for a worse model. Use {'<=' if metric in _HARMS else '>='} for {metric}.")
        try:
            limit = float(limit_text)
        except ValueError:
            limit = -1
        if not 0 <= limit <= 1:
            raise InputError(f"The limit in {text!r} must be a share from 0 to 1, such as 0.8.")
        return cls(
            text.strip(), "clean" if eps == 0 else "proved" if proved else "worst", metric, eps, comparison, limit
        )

    def require_metric(self, available: set[str]) -> None:
        if self.metric not in available:
            raise InputError(f"{self.text!r} cannot be tested. This audit gives: {', '.join(sorted(available))}.")

    def check(self, summary: pd.DataFrame, entry: dict[str, Any]) -> dict[str, Any]:
        """For one model. No figure of a collapsed model, or of an inconclusive audit, meets a requirement."""
        rows = summary[(summary.test == self.test) & (summary.metric == self.metric) & (summary.eps == self.eps)]
        value = float(rows.value.iloc[0]) if len(rows) and pd.notna(rows.value.iloc[0]) else None
        flaw = "the audit is inconclusive" if entry["doubts"] else "the model has collapsed" * entry["collapsed"]
        flaw = flaw or "there is no such figure" * (value is None)
        met = not flaw and value is not None and _COMPARISONS[self.comparison](value, self.limit)
        return {"requirement": self.text, "model": entry["model"], "value": value, "met": met, "flaw": flaw}
