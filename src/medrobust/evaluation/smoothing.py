"""Randomised smoothing of an audit's images. It speaks of the smoothed classifier, so it gives no verdicts."""

import numpy as np
import pandas as pd
from torch import Tensor, nn

from medrobust.bounds.smoothing import smooth
from medrobust.evaluation.cases import Cases
from medrobust.progress import Progress

CONFIDENCE = 0.999


def smooth_cases(
    model: nn.Module, cases: Cases, like: Tensor, sigma: float, samples: int, seed: int, progress: Progress
) -> pd.DataFrame:
    """A row for each image. `prediction` is empty where the smoothed classifier abstains."""
    assert cases.classes is not None
    answers = []
    with progress.task("Smoothing", len(cases)) as task:
        for row, own_seed in enumerate(np.random.SeedSequence(seed).generate_state(len(cases))):
            image = cases.images(slice(row, row + 1), like.device).to(like.dtype)
            answers.append(smooth(model, image, sigma, samples=samples, confidence=CONFIDENCE, seed=int(own_seed)))
            task.advance()
    names = np.array([*cases.classes, ""])
    return pd.DataFrame(
        {
            "image": cases.rows.image,
            "label": names[cases.rows.number],
            "prediction": names[[int(answer.prediction) for answer in answers]],
            "radius": [float(answer.radius) for answer in answers],
            "confidence": CONFIDENCE,
            "sigma": sigma,
        }
    )
