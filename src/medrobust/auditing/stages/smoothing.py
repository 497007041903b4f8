"""Randomised smoothing of an audit's images. It certifies the smoothed classifier, so it gives no verdicts."""

import numpy as np

from medrobust.auditing.context import AuditContext
from medrobust.auditing.state import Record, Records
from medrobust.bounds.smoothing import smooth
from medrobust.parallel import world_size

CONFIDENCE = 0.999
_IMAGES_PER_BLOCK = 16


def certify_smoothed(audit: AuditContext) -> Records:
    """`prediction` is empty where the smoothed classifier abstains."""
    model, config, executor = audit.model, audit.config, audit.executor
    if not (sigma := config.smooth):
        return
    count, judge, samples = len(model.eval_set), model.adapter.reference, config.smooth_samples
    seeds = np.random.SeedSequence(config.seed).generate_state(count).tolist()

    def certify(row: int) -> tuple[int, float]:
        image = model.batch(slice(row, row + 1))[0]
        found = smooth(judge, image, sigma, samples=samples, confidence=CONFIDENCE, seed=seeds[row], outputs="logits")
        task.advance(world_size())
        return int(found.prediction), float(found.radius)

    with audit.progress.task("Smoothing", count) as task:
        blocks = np.array_split(np.arange(count), -(-count // _IMAGES_PER_BLOCK))
        predictions, radii = np.concatenate(executor.values(lambda rows: [certify(row) for row in rows], blocks)).T
    names = np.array([*(model.eval_set.classes or ()), ""])[predictions.astype(int)]
    yield Record(smoothing={"prediction": names, "radius": radii, "confidence": CONFIDENCE, "sigma": sigma})
