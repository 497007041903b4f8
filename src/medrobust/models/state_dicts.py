"""Weights that someone else saved, put into a network that they name."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from medrobust.data.formats import read_bytes
from medrobust.errors import InputError
from medrobust.models.architectures import TORCHVISION, Shape, build

_HOLDERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# A Lightning module keeps these beside its network. They play no part in a prediction.
_BYSTANDERS = ("loss", "criterion", "metric")


class Loaded(nn.Module):
    """A network with the size and channels of the images that it is meant for."""

    def __init__(self, network: nn.Module, arch: str, size: int, channels: int) -> None:
        super().__init__()
        self.network, self.arch, self.size, self.channels = network, arch, size, channels

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)  # type: ignore[no-any-return]


def load_weights(path: Path, arch: str, size: int) -> Loaded:
    """Every weight must be used, and none may be missing. The network has no preprocessing."""
    weights, problems = _read(path), []
    kernels = [tensor for name, tensor in weights.items() if tensor.dim() == 4 and name.endswith("weight")]
    channels = next((kernel.shape[1] for kernel in kernels if kernel.shape[1] == 3), 1)

    def make(name: str, classes: int) -> nn.Module:
        return build(name, Shape(channels, size, classes), pretrained=False).network

    with torch.random.fork_rng([]):
        for name in _candidates(arch, channels):
            # The classifier is the layer whose shape follows the number of classes.
            few, more = (make(name, classes).state_dict() for classes in (2, 3))
            own = _without_prefix(weights, few)
            head = next((key for key in few if few[key].shape != more[key].shape and key in own), None)
            network = make(name, len(own[head]) if head else 2)
            try:
                network.load_state_dict(own)
                return Loaded(network, name, size, channels).eval()
            except RuntimeError as error:
                problems.append(" ".join(str(error).split()[6:])[:300])
    raise InputError(f"{path} does not hold the weights of a {arch}. {min(problems, key=len)}")


def _candidates(arch: str, channels: int) -> list[str]:
    """timm and torchvision share many names, but not always their layers' names."""
    from timm import is_model
    from torchvision import models

    in_torchvision = arch in models.list_models(models) and channels == 3
    return [arch] * (is_model(arch) or not in_torchvision) + [TORCHVISION + arch] * in_torchvision


def _read(path: Path) -> dict[str, Tensor]:
    content = read_bytes(path)
    try:
        stored = load(content) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which are never loaded since they can run code. "
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in _HOLDERS if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping) or not stored or not all(isinstance(v, Tensor) for v in stored.values()):
        raise InputError(f"{path} holds no state dict, at the top or under any of: {', '.join(_HOLDERS)}.")
    return {str(name): tensor for name, tensor in stored.items()}


def _without_prefix(weights: dict[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Strips what wrappers add, such as `module.`, `_orig_mod.` or a Lightning module's attribute."""
    first = next(iter(expected))
    prefixes = sorted({name.removesuffix(first) for name in weights if f".{name}".endswith(f".{first}")}, key=len)
    prefix = max(prefixes, key=lambda p: sum(p + name in weights for name in expected), default="")
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in weights.items()
        if name.removeprefix(prefix) in expected or not any(word in name.split(".")[0] for word in _BYSTANDERS)
    }
