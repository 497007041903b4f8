"""Filling the report's template."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from medrobust.auditing.state import Example
from medrobust.auditing.tables.results import Results
from medrobust.progress import duration
from medrobust.report import clinical, figures, smoothing
from medrobust.report.narrative import Narrative
from medrobust.report.summary import METRIC_NAMES, grey_levels, listed

_EXAMPLES_PER_MODEL = 2
_MOST_CURVES = 3


def render(results: Results) -> str:
    summary = Narrative(results)
    attacks = list(results.run["audit"]["attacks"])
    tests = ["worst", *attacks] if 1 < len(attacks) <= _MOST_CURVES else ["worst"]
    environment = Environment(
        loader=PackageLoader("medrobust.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(grey_levels=grey_levels, duration=duration, listed=listed)
    return environment.get_template("report.html").render(
        summary=summary,
        clinical=clinical,
        run=results.run,
        metric_names=METRIC_NAMES,
        curves={test: figures.robustness_figure(summary, test) for test in tests},
        band_figure=figures.robustness_figure(summary, "proved") if summary.has_proofs else None,
        smoothing=None if results.smoothing.empty else (smoothing.caption(summary), smoothing.table(summary)),
        training_figure=None if results.training.empty else figures.training_figure(summary),
        examples={model: [_show(e) for e in found[:_EXAMPLES_PER_MODEL]] for model, found in results.examples.items()},
    )


def _show(example: Example) -> dict[str, Any]:
    change = example.attacked - example.clean
    gain = 0.5 / max(float(np.abs(change).max()), 1e-12)
    return example._asdict() | {
        "clean": figures.picture(example.clean),
        "change": figures.picture(0.5 + gain * change),
        "attacked": figures.picture(example.attacked),
        "gain": gain,
    }
