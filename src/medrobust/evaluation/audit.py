"""Auditing one model: check it, attack it, check the attacks, and prove what is left."""

import time
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from medrobust.attacks.judging import Victim
from medrobust.devices import keep_freed_memory, seeded
from medrobust.engine import Exact, Freezer
from medrobust.evaluation import behaviour
from medrobust.evaluation.attacking import Attacker
from medrobust.evaluation.escalation import Escalation
from medrobust.evaluation.findings import Findings
from medrobust.evaluation.grey_levels import survival_on_levels
from medrobust.evaluation.plausibility import at_chance, better_normalisation
from medrobust.evaluation.proving import Cascade
from medrobust.evaluation.pushing import attacked_odds
from medrobust.evaluation.settings import FIRST, AuditSettings
from medrobust.evaluation.smoothing import smooth_cases
from medrobust.evaluation.subject import Subject
from medrobust.models.margin import class_scores, log_odds, margin
from medrobust.models.modes import preserved
from medrobust.progress import Progress
from medrobust.threat import Threat

_SAMPLE = 8
_IMAGES_FOR_NORMALISATION = 256


def audit_model(
    subject: Subject, settings: AuditSettings, progress: Progress, title: str, surrogate: Subject | None = None
) -> Findings:
    started, cases, scored, like = time.perf_counter(), subject.cases, subject.scored, subject.like
    batch_size = settings.batch_size or subject.batch_size
    keep_freed_memory()
    with seeded(settings.seed, like.device), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(preserved(scored.model))
        sample = cases.batch(torch.randperm(len(cases)).numpy()[: min(_SAMPLE, batch_size)], like)[0]
        irregularity, exact = behaviour.irregularity(scored.judge, sample), Exact(scored.judge)
        first_scores, findings = exact(sample), _clean_findings(subject, settings, batch_size)
        threat = Threat(settings.eps[-1], settings.norm)
        view = behaviour.choose_view(scored.logits, sample, threat, is_random=irregularity == behaviour.RANDOM)
        findings.notes += [view.reason] * bool(view.reason)

        passes, first_batch = sum(map(settings.passes, settings.attacks)), cases.batch(slice(batch_size), like)[0]
        freezer = Freezer(fast=settings.fast and not irregularity, planned_passes=passes * len(cases) / batch_size)
        fast = view.net or stack.enter_context(freezer.freeze(scored.logits, first_batch))
        victim = Victim(exact, fast, view.net or Exact(scored.logits))
        other = Exact(surrogate.scored.logits) if surrogate else None
        budget = 0 if irregularity or (findings.unsure != "").any() else settings.seconds_for_proofs(len(cases))
        cascade = Cascade(scored.logits, findings, settings.norm, like, budget, progress)
        with progress.task(title, passes) as task:
            attacker = Attacker(victim, other, settings, findings, like, batch_size, task)
            for name in settings.attacks:
                attacker.run(name)
                if settings.is_standard and name == FIRST[-1]:
                    cascade.run(cheap_only=True)  # what is proved needs no dearer attack
            if not irregularity:
                Escalation(attacker, scored.logits).run(is_masked=bool(view.reason))
            irregularity = irregularity or behaviour.STATEFUL * behaviour.differ(first_scores, exact(sample))
            if irregularity:
                findings.doubts.append(irregularity)
                findings.proofs = None
                findings.unsure[:] = "inconclusive"
            else:
                cascade.run(cheap_only=False)
            if settings.is_standard and cases.positive_number is not None:
                findings.attacked_odds = attacked_odds(attacker, cases.positive_number)
            if settings.is_standard or settings.export:
                findings.levels = survival_on_levels(attacker)
        if sigma := settings.smooth:
            findings.smoothing = smooth_cases(
                scored.judge, cases, like, sigma, settings.smooth_samples, settings.seed, progress
            )
    findings.seconds = time.perf_counter() - started
    return findings


def _clean_findings(subject: Subject, settings: AuditSettings, batch_size: int) -> Findings:
    cases, positive = subject.cases, subject.cases.positive_number
    scores = subject.scores(cases, batch_size)
    odds = None if positive is None else _array(log_odds(scores, torch.full((len(cases),), positive)))
    margins = _array(margin(scores, torch.tensor(cases.labels)))
    findings = Findings(cases, np.array(settings.eps), class_scores(scores).argmax(1).numpy(), margins, odds)
    if not subject.is_ours:
        doubt = ""
        if not subject.states_preprocessing:
            count = min(_IMAGES_FOR_NORMALISATION, 4 * batch_size)
            x, y = cases.batch(torch.randperm(len(cases)).numpy()[:count], subject.like)
            doubt, is_sure = better_normalisation(subject.scored.logits, x, y, batch_size)
            findings.unsure[:] = "inconclusive" * is_sure  # these would be the figures of another model
        doubt = doubt or at_chance(findings.predictions, odds, cases.labels, positive)
        findings.doubts += [doubt] * bool(doubt)
    return findings


def _array(values: Tensor) -> np.ndarray:
    return values.double().numpy()
