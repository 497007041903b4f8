"""Telling whether two models are the same."""

from torch import nn
from torch.nn.parameter import is_lazy

from medrobust.data.digests import digest
from medrobust.models.classifier import Classifier
from medrobust.models.file import weights_digest
from medrobust.models.preprocessing import Preprocessed


def model_digest(model: nn.Module) -> str:
    """Of its tensors, and of the settings that medrobust's own modules keep beside them."""
    tensors = {name: t for name, t in (model.state_dict() | dict(model.named_buffers())).items() if not is_lazy(t)}
    settings: list[object] = []
    for module in model.modules():
        if isinstance(module, Classifier):
            settings += [module.arch, module.classes, module.threshold, weights_digest(module.attachments)]
        elif isinstance(module, Preprocessed):
            settings.append(module.bgr)
    return digest(ascii([weights_digest(tensors), settings]).encode())
