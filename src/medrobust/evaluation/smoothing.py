"""Randomised smoothing of an audit's images. It speaks of the smoothed classifier, so it gives no verdicts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from medrobust.bounds.smoothing import smooth
from medrobust.evaluation.pieces import Pieces
from medrobust.evaluation.settings import AuditSettings
from medrobust.evaluation.subject import Subject
from medrobust.progress import Progress
from medrobust.ranks import count

CONFIDENCE = 0.999
_IMAGES_PER_BLOCK = 16


def smooth_cases(subject: Subject, settings: AuditSettings, pieces: Pieces, progress: Progress) -> None:
    """`prediction` is empty where the smoothed classifier abstains."""
    cases, sigma, samples = subject.cases, settings.smooth, settings.smooth_samples
    assert cases.classes is not None and sigma
    seeds = np.random.SeedSequence(settings.seed).generate_state(len(cases))

    def answer(row: int) -> tuple[int, float]:
        image = cases.batch(slice(row, row + 1), subject.like)[0]
        judge, seed = subject.scored.judge, int(seeds[row])
        found = smooth(judge, image, sigma, samples=samples, confidence=CONFIDENCE, seed=seed, outputs="logits")
        task.advance(count())
        return int(found.prediction), float(found.radius)

    def answers(rows: NDArray[Any]) -> list[tuple[int, float]]:
        return [answer(row) for row in rows]

    with progress.task("Smoothing", len(cases)) as task:
        blocks = np.array_split(pieces.findings.all_rows, -(-len(cases) // _IMAGES_PER_BLOCK))
        predictions, radii = zip(*(pair for block in pieces.each(answers, blocks) for pair in block), strict=True)
    names = np.array([*cases.classes, ""])
    pieces.findings.smoothing = {
        "prediction": names[list(predictions)],
        "radius": np.array(radii),
        "confidence": CONFIDENCE,
        "sigma": sigma,
    }
