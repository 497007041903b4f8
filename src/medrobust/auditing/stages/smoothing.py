"""Randomised smoothing of an audit's images. It speaks of the smoothed classifier, so it gives no verdicts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from medrobust.auditing.config import AuditConfig
from medrobust.auditing.executor import BlockExecutor
from medrobust.auditing.inputs.audited_model import AuditedModel
from medrobust.bounds.smoothing import smooth
from medrobust.parallel import world_size
from medrobust.progress import Progress

CONFIDENCE = 0.999
_IMAGES_PER_BLOCK = 16


def smooth_cases(subject: AuditedModel, settings: AuditConfig, pieces: BlockExecutor, progress: Progress) -> None:
    """`prediction` is empty where the smoothed classifier abstains."""
    cases, sigma, samples = subject.cases, settings.smooth, settings.smooth_samples
    assert cases.classes is not None and sigma
    seeds = np.random.SeedSequence(settings.seed).generate_state(len(cases))

    def answer(row: int) -> tuple[int, float]:
        image = cases.batch(slice(row, row + 1), subject.like)[0]
        judge, seed = subject.scored.judge, int(seeds[row])
        found = smooth(judge, image, sigma, samples=samples, confidence=CONFIDENCE, seed=seed, outputs="logits")
        task.advance(world_size())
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
