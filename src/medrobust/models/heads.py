"""Finding the dense layers at the end of a network, and the features that they read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from medrobust.errors import InputError
from medrobust.models.modes import evaluating

_HEAD_LAYERS = (nn.Linear, nn.ReLU, nn.LeakyReLU, nn.BatchNorm1d, nn.Dropout, nn.Identity)


def find_head(model: nn.Module, x: Tensor) -> nn.Sequential:
    """The model's own layers, from the first of its final dense layers on."""
    leaves = [module for module in model.modules() if next(module.children(), None) is None]
    with evaluating(model), torch.no_grad():
        with watching_inputs(leaves) as calls:
            output = model(x)
        first = len(calls)
        while first and isinstance(calls[first - 1][0], _HEAD_LAYERS) and calls[first - 1][1].dim() == 2:
            first -= 1
        # Starting later skips whatever the model does between its layers, outside any module.
        for start in (i for i in range(first, len(calls)) if isinstance(calls[i][0], nn.Linear)):
            features, head = calls[start][1], nn.Sequential(*(module for module, _ in calls[start:]))
            try:
                if torch.equal(head(features), output):
                    return head
            except RuntimeError:
                continue
    raise InputError("The model does not end in dense layers that give its output, so it has no head to train.")


@contextmanager
def watching_inputs(modules: list[nn.Module]) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Each call of these modules, with its input. Feature maps are not kept."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_flat = bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].dim() == 2
        calls.append((module, inputs[0].clone() if is_flat else torch.empty(0)))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield calls
