"""What an audit is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from medrobust.attacks import ATTACKS
from medrobust.attacks.base import AttackOptions
from medrobust.auditing.budget import Budget
from medrobust.deadline import ITERATIONS_PER_SECOND
from medrobust.errors import InputError, require_choice, require_positive
from medrobust.threats import Threat, parse_eps

FIRST = ("fgsm", "pgd")
"""The standard ensemble's cheap attacks, which every image gets."""
FOLLOWING = ("minimum-norm", "apgd", "square")
"""Its dear ones. Each starts from what those before it have broken."""


@dataclass(frozen=True)
class AuditConfig:
    eps: Sequence[float]
    norm: str = "linf"
    attacks: Sequence[str] = ("standard",)
    """Names, each perhaps with `:CLASS` to aim at."""
    steps: int = 10
    random_start: bool = True
    batch_size: int | None = None
    seed: int = 0
    fast: bool = True
    budget: float | None = None
    """Seconds for proofs. None goes by the number of images."""
    smooth: float | None = None
    smooth_samples: int = 1000
    export: bool = False
    iterations: int | None = None
    """In place of `budget`."""

    def __post_init__(self) -> None:
        # ε = 0 is the clean test, which every audit has.
        object.__setattr__(self, "eps", tuple(sorted({parse_eps(eps) for eps in self.eps} - {0.0})))
        given = [*FIRST, *FOLLOWING] * ("standard" in self.attacks) + [a for a in self.attacks if a != "standard"]
        object.__setattr__(self, "attacks", tuple(dict.fromkeys(given)))
        if not self.eps or not self.attacks:
            raise InputError("An audit needs at least one attack, and one ε above zero.")
        Threat(self.eps[-1], self.norm).require_plausible()
        require_positive(number_of_steps=self.steps, batch_size=self.batch_size)
        require_positive(budget=self.budget or None, noise_size=self.smooth, number_of_samples=self.smooth_samples)
        require_positive(number_of_iterations=self.iterations)
        if self.iterations and self.budget is not None:
            raise InputError("Give the proofs a --budget in seconds, or --iterations, but not both.")
        for name in (attack.partition(":")[0] for attack in self.attacks):
            require_choice("attack", name, ["standard", *ATTACKS])
            if name == "standard":
                raise InputError("The standard ensemble aims for any mistake. Aim one attack, as in apgd:CLASS.")
            ATTACKS[name].require_applies(name, Threat(self.eps[-1], self.norm))

    @property
    def is_standard(self) -> bool:
        return {*FIRST, *FOLLOWING} <= set(self.attacks)

    def budget_for(self, images: int) -> Budget:
        if self.iterations:
            return Budget(self.iterations / ITERATIONS_PER_SECOND, is_counted=True)
        return Budget(max(30.0, 0.1 * images) if self.budget is None else self.budget)

    def passes(self, attack: str) -> int:
        """The usual cost for one image, in forward passes."""
        name = attack.partition(":")[0]
        return ATTACKS[name].for_audit(AttackOptions(self.steps)).passes


def chosen_attacks(names: Sequence[str] | None, *, quick: bool) -> Sequence[str]:
    if quick and names is not None:
        raise InputError("--quick is PGD alone, so it cannot be combined with --attacks.")
    return ["pgd"] if quick else ["standard"] if names is None else names
