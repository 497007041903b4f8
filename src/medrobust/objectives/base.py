"""What every training method has in common."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medrobust.engine import FastLoss, Network, Traits
from medrobust.errors import InputError
from medrobust.models.margin import class_scores
from medrobust.threats import Threat


class TrainingDefaults(NamedTuple):
    """How a method trains, unless the user says."""

    least_steps: int = 300
    least_epochs: int = 10
    most_epochs: int = 50
    rate: float = 1e-3
    pretrained_rate: float = 3e-4
    warm_up: float | None = None
    """The share of the steps over which the rate rises."""
    averages: bool | None = None
    """Whether to keep the mean of the epochs at full ε, and not the best of them."""
    # Skin and fundus photographs have no way up. Grey scans do.
    colour_augment: str = "turns"
    grey_augment: str = "shifts"


@dataclass(frozen=True)
class GeneralizedCrossEntropy:
    """Each image's loss L becomes `(1 − exp(−qL))/q`, so that hopeless images count for less. At q = 0 it stays L."""

    q: float

    def __post_init__(self) -> None:
        if not 0 <= self.q <= 1:
            raise InputError(f"The temper must be from 0 to 1, not {self.q}.")

    def __call__(self, losses: Tensor) -> Tensor:
        return (-self.q * losses).expm1() / -self.q if self.q else losses


class Objective(nn.Module):
    """`(model, x, y) -> loss`, for any nn.Module. Assign to `threat` to ramp ε.

    A method overrides `perturb`, `loss` or both, in plain PyTorch. The engine speeds them up.
    """

    is_robust: ClassVar[bool] = True
    traits: ClassVar[Traits] = Traits()
    """Of `loss`, for the engine."""
    norm: ClassVar[str | None] = None
    """The one ball that the method works in, if it has one."""
    trial: ClassVar[str] = "attacked"
    """What a validation image must survive."""
    architecture: ClassVar[str | None] = None
    """The network that suits the method, if ordinary ones do not."""
    architecture_for_many: ClassVar[str | None] = None
    """A larger one, for 10,000 training images or more."""
    pace: ClassVar[TrainingDefaults] = TrainingDefaults()
    options: ClassVar[tuple[str, ...]] = ()
    """The user's choices that it takes."""
    largest_size: ClassVar[int | None] = None
    """The image size to shrink to, unless the user chose one."""
    keeps: ClassVar[Literal["features", "model"] | None] = None
    """What it leaves as it is, if it builds on a trained model."""
    has_teacher: ClassVar[bool] = False
    """Whether it learns from a trained model's answers. An ordinary one is trained first, unless one is given."""

    def __init__(self, threat: Threat, *, fast: bool = True) -> None:
        super().__init__()
        self.threat = threat
        self._engine = FastLoss(self.traits) if fast else None

    @property
    def passes(self) -> float:
        """The cost of a step, in forward passes."""
        return self.traits.passes

    @property
    def noise(self) -> float | None:
        """The σ to smooth the trained model with, if that is what it is for."""
        return None

    def prepare(self, steps: int) -> None:
        """Say how long the run will be, so that the engine can compile at once or not at all."""
        if self._engine:
            self._engine.planned_steps = steps

    def bind(self, model: nn.Module, x: Tensor) -> None:
        """Meet the model, with a batch of images. This refuses one that the method cannot train.

        It also makes any parameters of the method's own, so call it before you build an optimiser.
        """

    def attachments(self) -> dict[str, Tensor]:
        """What to save with the trained model."""
        return {}

    def survives(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Which images pass the method's `trial`, if that is not an attack. It guides training and proves nothing."""
        raise NotImplementedError

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        batch = self.arguments(model, x, self.labels(y, x))
        return self._engine(self.loss, self, model, *batch) if self._engine else self.loss(model, *batch)

    def labels(self, y: Tensor, x: Tensor) -> Tensor:
        return y.reshape(-1).long()

    def arguments(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """What `loss` takes after the network. All that may change between steps is here, so it never recompiles."""
        return self.perturb(model, x, y), y, as_argument(self.threat.eps, x)

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """The images to learn from."""
        return x

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        return F.cross_entropy(class_scores(network(x)), y)


def as_argument(number: float | Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(number, dtype=x.dtype).to(x.device, non_blocking=True)


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DistributedDataParallel, which would wait for a backward pass after every forward pass."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
