"""Training and auditing each model of a study."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch

from medrobust import parallel
from medrobust.auditing.config import AuditConfig
from medrobust.auditing.inputs.audited_model import AuditedModel
from medrobust.auditing.inputs.selection import Selection, select_cases
from medrobust.auditing.pipeline import audit_model
from medrobust.auditing.stages.certify import SoundnessError
from medrobust.auditing.tables.comparisons import Scorecard, compare_repeats, scorecard
from medrobust.auditing.tables.results import Results, combine, tabulate
from medrobust.errors import InputError
from medrobust.files import locked
from medrobust.models.storage.file import weights_digest
from medrobust.progress import Progress, Task
from medrobust.studies.plan import Entry

_SECONDS_FOR_LOCK = 300  # a lost worker's lock on a network drive takes a while to lapse
log = logging.getLogger(__name__)


class Failure(NamedTuple):
    model: str
    repeat: int
    cause: str


class Audited(NamedTuple):
    model: str
    repeat: int
    results: Results
    scorecard: Scorecard


Outcome = Audited | Failure
Portion = Callable[[int], AbstractContextManager[None]]
"""Counts the block as a model's training (0) or its audit (1), for the time estimate."""


def run_study(
    entries: Sequence[Entry], settings: AuditConfig, device: torch.device, progress: Progress
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with progress.task("Study", sum(sum(costs(entry, settings)) for entry in entries)) as whole:
        for entry in entries:

            def portion(part: int, entry: Entry = entry) -> AbstractContextManager[None]:
                return progress.portion(whole, costs(entry, settings)[part])

            outcomes.append(run_entry(entry, settings, device, progress, portion))
            announce(outcomes[-1], len(outcomes), len(entries), whole, progress)
    return outcomes


def run_entry(
    entry: Entry,
    settings: AuditConfig,
    device: torch.device,
    progress: Progress,
    portion: Portion = lambda _: nullcontext(),
) -> Outcome:
    try:
        with locked(entry.folder, _SECONDS_FOR_LOCK):
            return _train_and_audit(entry, settings, device, progress, portion)
    except (OSError, SoundnessError):
        raise  # a full disk would fail every other model too, and a false proof puts them all in doubt
    except InputError as error:
        return Failure(entry.name, entry.repeat, str(error).removeprefix(f"{entry.title}: "))
    except Exception as error:
        if parallel.world_size() > 1:
            raise  # the other processes do not know of it, and would wait for ever
        log.info("%s failed", entry.title, exc_info=True)
        return Failure(entry.name, entry.repeat, f"{type(error).__name__}: {error}")


def announce(outcome: Outcome, done: int, total: int, whole: Task, progress: Progress) -> None:
    if isinstance(outcome, Failure):
        progress.warn(f"{outcome.model}, repeat {outcome.repeat}, failed: {outcome.cause}")
    if done < total:
        progress.say(f"Finished {done} of {total} models, {whole.remaining}".rstrip(", "), "bold")


def collect(outcomes: Sequence[Outcome]) -> tuple[Results, list[dict[str, Any]]]:
    """The tables of the finished models, with the methods compared; and the failures."""
    audited = [outcome for outcome in outcomes if isinstance(outcome, Audited)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if not audited:
        raise InputError(f"Every model of the study failed. For {failures[0].model}: {failures[0].cause}")
    cards: dict[str, dict[int, Scorecard]] = {}
    for outcome in audited:
        cards.setdefault(outcome.model, {})[outcome.repeat] = outcome.scorecard
    results = combine([outcome.results for outcome in audited], {})
    results.comparisons = compare_repeats(cards)
    return results, [failure._asdict() for failure in failures]


def costs(entry: Entry, settings: AuditConfig) -> tuple[float, float]:
    """Of training and of the audit, in forward passes over one image. They weigh the time estimate."""
    job = entry.job
    attacks = sum(map(settings.passes, settings.attacks))
    # A pass that learns costs about half as much again as a frozen one.
    step = job.objective().passes + job.objective().traits.passes / 2
    return job.recipe.steps * job.recipe.batch_size * step, len(job.splits.test) * attacks


def _train_and_audit(
    entry: Entry, settings: AuditConfig, device: torch.device, progress: Progress, portion: Portion
) -> Audited:
    name, repeat, title, job, folder = entry
    with portion(0):
        trained = job.run(folder, device, progress, title)
    cases = select_cases(trained.model, job.splits.for_audit, Selection(), progress)
    settings = replace(settings, seed=job.seed, smooth=job.objective().noise)
    with portion(1):
        findings = audit_model(AuditedModel.of(trained.model, cases, device), settings, progress, title, out=folder)
    facts = {
        "weights_digest": weights_digest(trained.model.state_dict()),
        "training": job.settings,
        "training_images": len(job.splits.train),
        "validation_images": len(job.splits.val),
        "training_seconds": sum(epoch["seconds"] for epoch in trained.history),
        "chosen_epoch": trained.chosen_epoch,
        "collapsed": trained.collapsed,
    }
    if job.is_grey:
        facts["grey"] = True
    history = pd.DataFrame([{"model": name, "repeat": repeat, **epoch} for epoch in trained.history])
    results = replace(tabulate(name, repeat, findings, settings, facts), training=history)
    return Audited(name, repeat, results, scorecard(findings))
