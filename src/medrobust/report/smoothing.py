"""Randomised smoothing's results. They are about another classifier, so they never mix with the verdicts."""

from medrobust.evaluation.results import Results


def caption(results: Results) -> str:
    settings, rows = results.run["audit"], results.smoothing
    subject = "the model" if results.summary.model.nunique() == 1 else rows.model.iloc[0]
    return (
        f"Not about {subject} itself, but about the smoothed classifier: its most frequent answer under "
        f"Gaussian noise of σ = {rows.sigma.iloc[0]:g}. From {settings['smooth_samples']:,} noisy copies, each image's "
        f"radius holds with {rows.confidence.iloc[0]:.1%} confidence. It abstains on {rows.prediction.eq('').sum()} "
        f"of {len(rows)} images, which count as wrong."
    )


def table(results: Results) -> list[list[str]]:
    rows, cells = results.smoothing, [["L2 radius", "Accuracy certified, %", "Balanced accuracy certified, %"]]
    for radius in (rows.sigma.iloc[0] * step / 2 for step in range(5)):
        certified = rows.prediction.eq(rows.label) & (rows.radius > radius)
        balanced = certified.groupby(rows.label).mean().mean()
        cells.append([f"{radius:.4g}", f"{100 * certified.mean():.1f}", f"{100 * balanced:.1f}"])
    return cells
