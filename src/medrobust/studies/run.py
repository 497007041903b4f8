"""Training and auditing each model of a study."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

from medrobust.evaluation.audit import audit_model
from medrobust.evaluation.cases import Selection, select_cases
from medrobust.evaluation.results import Results, tabulate
from medrobust.evaluation.settings import AuditSettings
from medrobust.evaluation.subject import Subject
from medrobust.models.file import weights_digest
from medrobust.progress import Progress
from medrobust.studies.plan import Entry


def run_study(
    entries: Sequence[Entry], settings: AuditSettings, device: torch.device, progress: Progress
) -> list[Results]:
    costs = [_costs(entry, settings) for entry in entries]
    several = any(entry.repeat for entry in entries)
    results = []
    with progress.task("Study", sum(map(sum, costs))) as whole:
        for (name, repeat, job, folder), (training_cost, audit_cost) in zip(entries, costs, strict=True):
            title = f"{name}, repeat {repeat}" if several else name
            with progress.portion(whole, training_cost):
                trained = job.run(folder, device, progress, title)
            cases = select_cases(trained.model, job.splits.for_audit, Selection(), progress)
            with progress.portion(whole, audit_cost):
                seeded = replace(settings, seed=job.seed, smooth=job.objective().noise)
                findings = audit_model(Subject.of(trained.model, cases, device), seeded, progress, f"Attacking {title}")
            facts = {
                "weights_digest": weights_digest(trained.model.state_dict()),
                "training": job.settings,
                "training_images": len(job.splits.train),
                "validation_images": len(job.splits.val),
                "training_seconds": sum(epoch["seconds"] for epoch in trained.history),
                "chosen_epoch": trained.chosen_epoch,
                "collapsed": trained.collapsed,
            }
            history = pd.DataFrame([{"model": name, "repeat": repeat, **epoch} for epoch in trained.history])
            results.append(replace(tabulate(name, repeat, findings, seeded, facts), training=history))
            if len(results) < len(entries):
                progress.say(f"Finished {len(results)} of {len(entries)} models, {whole.remaining}", "bold")
    return results


def _costs(entry: Entry, settings: AuditSettings) -> tuple[float, float]:
    """Of training and of the audit, in forward passes over one image. They weigh the time estimate."""
    job = entry.job
    attacks = sum(map(settings.passes, settings.attacks))
    # A pass that learns costs about half as much again as a frozen one.
    step = job.objective().passes + job.objective().traits.passes / 2
    return job.recipe.steps * job.recipe.batch_size * step, len(job.splits.test) * attacks
