"""Weights that someone else saved, put into a network that they name."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from medrobust.errors import InputError
from medrobust.models import architectures
from medrobust.models.architectures import TIMM, TORCHVISION, TRANSFORM_INPUT, Shape, build
from medrobust.models.importing.checkpoints import Checkpoint, Weights
from medrobust.models.storage.file import weights_digest

# timm's networks of these families are torchvision's, layer for layer.
_SAME_IN_BOTH = ("resnet", "resnext", "wide_resnet", "densenet", "inception_v3")


class AmbiguousError(InputError):
    """The file can be read in several ways. Each of `answers`, given to `load_model` as `option`, chooses one."""

    def __init__(self, message: str, option: str = "", answers: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.option, self.answers = option, answers


class Loaded(nn.Module):
    """A network with the size and channels of the images that it is meant for."""

    def __init__(self, network: nn.Module, arch: str, size: int, channels: int) -> None:
        super().__init__()
        self.network, self.arch, self.size, self.channels = network, arch, size, channels
        self.auxiliary: Weights = {}
        """The weights of any heads that only served its training."""

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)  # type: ignore[no-any-return]


def load_weights(
    path: Path, arch: str, size: int, weights: str | None = None, transform_input: bool | None = None
) -> Loaded:
    """Every weight must be used, and none may be missing. The network has no preprocessing."""
    checkpoint = Checkpoint(path)
    kernels = [tensor for name, tensor in checkpoint.tensors.items() if tensor.dim() == 4 and name.endswith("weight")]
    channels = 3 if any(kernel.shape[1] == 3 for kernel in kernels) else 1
    loaded: dict[str, list[Loaded]] = {}  # each set of weights, in every network that it fits
    problems: dict[str, list[str]] = {}
    with torch.random.fork_rng([]):
        for network in _networks(path, arch, channels, transform_input):
            for name, outcome in _load_each_set(checkpoint, network, Shape(channels, size, 2)):
                if isinstance(outcome, str):
                    problems.setdefault(name, []).append(outcome)
                else:
                    loaded.setdefault(name, []).append(outcome)
            if loaded and arch.startswith(_SAME_IN_BOTH):
                break
    # A set that fails in one library's network may have loaded in the other's.
    if not loaded or (weights in problems and weights not in loaded):
        causes = problems.get(weights or "") or [cause for each in problems.values() for cause in each]
        raise InputError(f"{path} does not hold the weights of a {arch}. {min(causes, key=len)}")
    if weights is None:
        weights = _only_set(path, checkpoint, loaded)
    elif weights not in loaded:
        raise InputError(f"{path} has no weights named {weights!r}. Give --weights {' or '.join(loaded)}.")
    if len(loaded[weights]) > 1:
        question = f"{path} fits both timm's and torchvision's {arch}, which may compute different things."
        advice = f"Say which it was trained in, with --arch {TIMM}{arch} or --arch {TORCHVISION}{arch}."
        raise AmbiguousError(f"{question} {advice}", option="arch", answers=[TIMM + arch, TORCHVISION + arch])
    return loaded[weights][0]


def _networks(path: Path, arch: str, channels: int, transform_input: bool | None) -> list[str]:
    """The networks that the name may mean. timm and torchvision share many names, but not always their layers'."""
    from timm import is_model
    from torchvision import models

    name = arch.removeprefix(TORCHVISION)
    in_torchvision = name in models.list_models(models) and channels == 3
    if in_torchvision and name in architectures.WITH_TRANSFORM_INPUT:
        if transform_input is None:
            question = (
                f"{path} does not say whether its {name} was made with transform_input, which rescales the input. "
                "Give --transform-input if it started from torchvision's ImageNet weights, which turn that on, and "
                "otherwise --no-transform-input."
            )
            raise AmbiguousError(question, option="transform_input", answers=[False, True])
        return [TORCHVISION + name + (TRANSFORM_INPUT if transform_input else "")]
    if transform_input is not None:
        raise InputError(f"{arch} has no transform_input, so leave that option out for {path}.")
    if not in_torchvision or name != arch:
        return [arch.removeprefix(TIMM)]
    return [arch, TORCHVISION + arch] if is_model(arch) else [TORCHVISION + arch]


def _load_each_set(checkpoint: Checkpoint, arch: str, shape: Shape) -> Iterator[tuple[str, Loaded | str]]:
    """Each set of weights by name, loaded into this network, or else why it does not load."""

    def make(classes: int) -> nn.Module:
        return build(arch, shape._replace(classes=classes), pretrained=False).network

    # The classifier is the layer whose shape follows the number of classes.
    few, more = make(2).state_dict(), make(3).state_dict()
    for name, weights in checkpoint.sets_for(few).items():
        head = next((key for key in few if few[key].shape != more[key].shape and key in weights), None)
        model = Loaded(make(len(weights[head]) if head else 2), arch, shape.size, shape.channels)
        extra = (key for key in weights if key.startswith(architectures.AUXILIARY_HEADS) and key not in few)
        model.auxiliary = {key: weights[key] for key in extra}
        try:
            model.network.load_state_dict({key: t for key, t in weights.items() if key not in model.auxiliary})
            yield name, model.eval()
        except RuntimeError as error:
            yield name, " ".join(str(error).split()[6:])[:300]  # without "Error(s) in loading state_dict for X:"


def _only_set(path: Path, checkpoint: Checkpoint, loaded: dict[str, list[Loaded]]) -> str:
    """The name of the one set of weights, or of the first of several equal ones."""
    names = list(loaded)
    if len(names) > 1 and len({weights_digest(model.state_dict()) for each in loaded.values() for model in each}) > 1:
        question = f"{path} holds several sets of weights that differ, such as raw and averaged (EMA) ones."
        advice = f"Choose those that are deployed, with --weights {' or --weights '.join(names)}."
    elif len(names) == 1 and (averaged := checkpoint.averaged_beside(names[0])):
        question = f"{path} also seems to hold averaged (EMA) weights, under {averaged}, which are no whole network."
        advice = "If those are deployed, copy them into the model and save its state dict. "
        advice += f"If not, give --weights {names[0]}."
    else:
        return names[0]
    raise AmbiguousError(f"{question} {advice}", option="weights", answers=names)
