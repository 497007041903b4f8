"""Auditing one model: check it, attack it, check the attacks, and prove what is left."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust import parallel
from medrobust.attacks.base import ModelViews
from medrobust.auditing.config import FIRST, AuditConfig
from medrobust.auditing.executor import BlockExecutor, blocks_of
from medrobust.auditing.inputs.audited_model import AuditedModel
from medrobust.auditing.journal import Journal, journal_folder
from medrobust.auditing.sanity import determinism as behaviour
from medrobust.auditing.sanity.gradient_masking import Escalation
from medrobust.auditing.sanity.preprocessing import at_chance, better_normalisation
from medrobust.auditing.stages.attack import Attacker
from medrobust.auditing.stages.auc_attack import count_breaks_in_odds, push_odds
from medrobust.auditing.stages.certify import Cascade
from medrobust.auditing.stages.grey_levels import attack_on_levels
from medrobust.auditing.stages.smoothing import smooth_cases
from medrobust.auditing.state import AuditState
from medrobust.devices import keep_freed_memory, seeded
from medrobust.engine import Exact, InferenceOptimiser
from medrobust.models.grey import three_channels
from medrobust.models.margin import log_odds, margin
from medrobust.models.modes import preserved
from medrobust.oom import Backoff, scaled_batch_size
from medrobust.progress import Progress

_SAMPLE = 8
_IMAGES_FOR_NORMALISATION = 256


def audit_model(
    subject: AuditedModel,
    settings: AuditConfig,
    progress: Progress,
    name: str,
    surrogate: AuditedModel | None = None,
    out: Path | None = None,
) -> AuditState:
    """With `out`, the same audit goes on from where it was stopped there, or is just read back."""
    started, device = time.perf_counter(), subject.like.device
    keep_freed_memory()
    with seeded(settings.seed, device), torch.inference_mode(False), torch.no_grad(), preserved(subject.scored.model):
        journal = Journal(journal_folder(out, subject, surrogate, settings), settings.seed, device)
        if state := journal.outcome():
            progress.say(f"{name}: already audited")
            return AuditState.restored(subject.cases, np.array(settings.eps), state)
        pieces = _score_clean(subject, settings, journal)
        _attack_and_prove(subject, surrogate, settings, pieces, progress, f"Attacking {name}")
        if settings.smooth:
            smooth_cases(subject, settings, pieces, progress)
    findings = pieces.findings
    findings.seconds = time.perf_counter() - started + journal.replayed_seconds
    journal.close(findings.state())
    return findings


def _score_clean(subject: AuditedModel, settings: AuditConfig, journal: Journal) -> BlockExecutor:
    cases, positive, backoff = subject.cases, subject.cases.positive_number, Backoff()
    batch_size = settings.batch_size or subject.batch_size

    def score(rows: NDArray[Any]) -> NDArray[Any]:
        return backoff(lambda: subject.scores(cases.subset(rows), batch_size)).numpy()

    scores = torch.from_numpy(np.concatenate(list(journal.each(score, blocks_of(np.arange(len(cases)), batch_size)))))
    odds = None if positive is None else _array(log_odds(scores, torch.full((len(cases),), positive)))
    margins = _array(margin(scores, torch.tensor(cases.labels)))
    findings = AuditState(cases, np.array(settings.eps), scores.argmax(1).numpy(), margins, odds)
    pieces = BlockExecutor(findings, journal, backoff, batch_size)

    def try_other_normalisations() -> tuple[str, bool]:
        count = min(_IMAGES_FOR_NORMALISATION, 4 * batch_size)
        x, y = cases.batch(torch.randperm(len(cases)).numpy()[:count], subject.like)
        x = three_channels(x) if subject.is_grey else x
        return better_normalisation(subject.scored.logits, x, y, scaled_batch_size(batch_size))

    if not subject.is_ours:
        doubt, is_sure = ("", False) if subject.states_preprocessing else pieces.once(try_other_normalisations)
        if is_sure:  # these would be the figures of another model
            findings.distrust("inconclusive", findings.all_rows)
        doubt = doubt or at_chance(findings.predictions, odds, cases.labels, positive)
        if doubt:
            findings.doubts.append(doubt)
    return pieces


def _attack_and_prove(
    subject: AuditedModel,
    surrogate: AuditedModel | None,
    settings: AuditConfig,
    pieces: BlockExecutor,
    progress: Progress,
    title: str,
) -> None:
    cases, scored, like, findings = subject.cases, subject.scored, subject.like, pieces.findings
    sample = cases.batch(torch.randperm(len(cases)).numpy()[: min(_SAMPLE, pieces.batch_size)], like)[0]
    irregularity, exact = pieces.once(lambda: behaviour.irregularity(scored.judge, sample)), Exact(scored.judge)
    is_random = irregularity == behaviour.RANDOM
    view = pieces.backoff(
        lambda: behaviour.choose_view(scored.logits, sample[: scaled_batch_size(len(sample))], is_random=is_random)
    )
    masking, first_scores = pieces.once(lambda: view.reason), exact(sample)
    if masking:
        findings.notes.append(masking)

    def drift() -> str:
        return behaviour.STATEFUL if pieces.once(lambda: behaviour.differ(first_scores, exact(sample))) else ""

    passes = sum(map(settings.passes, settings.attacks))
    planned = passes * max(1, len(cases) / pieces.batch_size / parallel.world_size())
    freezer = InferenceOptimiser(fast=settings.fast and not irregularity, planned_passes=planned)
    can_prove = not irregularity and not (findings.unsure != "").any()
    with ExitStack() as stack:
        first_batch = cases.batch(slice(pieces.batch_size), like)[0]
        fast = view.net or stack.enter_context(freezer.freeze(scored.logits, first_batch))
        victim = ModelViews(exact, fast, view.net or Exact(scored.logits))
        task = stack.enter_context(progress.task(title, passes))
        stand_in = Exact(surrogate.scored.logits) if surrogate else None
        attacker = Attacker(scored.judge, victim, stand_in, settings, pieces, like, task)
        cascade = Cascade(scored.logits, attacker, progress) if can_prove else None
        for name in settings.attacks:
            attacker.run(name)
            irregularity = irregularity or drift()  # after each, since a resumed audit meets a fresh model
            if cascade and settings.is_standard and name == FIRST[-1] and not irregularity:
                cascade.run(cheap_only=True)  # what is proved needs no dearer attack
        if not irregularity:
            Escalation(attacker, scored.logits).run(is_masked=bool(masking))
        if irregularity := irregularity or drift():
            findings.doubts.append(irregularity)
            findings.provers, findings.proof_notes = None, []
            findings.distrust("inconclusive", findings.all_rows)
        elif cascade:
            cascade.run(cheap_only=False)
        if settings.is_standard and cases.positive_number is not None:
            push_odds(attacker, cases.positive_number)
        if settings.is_standard or settings.export:
            attack_on_levels(attacker)
    count_breaks_in_odds(findings)


def _array(values: Tensor) -> NDArray[Any]:
    return values.double().numpy()
