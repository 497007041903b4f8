"""Making a Classifier of someone else's weights, so that they can be trained on and saved."""

from collections.abc import Sequence

import torch
from torch import nn

from medrobust.data.options import Window
from medrobust.errors import InputError
from medrobust.models.classifier import Classifier
from medrobust.models.importing.state_dicts import Loaded
from medrobust.models.preprocessing import Preprocessed


def adopted(model: nn.Module, classes: Sequence[str], positive: str | None, window: Window | None) -> Classifier:
    """The same function. `classes` are in the order of its outputs, and one logit becomes two."""
    if isinstance(model, Classifier):
        return model
    if not isinstance(model, Preprocessed) or not isinstance(loaded := model.model, Loaded) or model.bgr:
        raise InputError(
            "Training can start from a model that medrobust saved, or from a state dict of an RGB or grey network "
            "with its --arch and --normalise. For any other, use an objective in your own loop."
        )
    with torch.random.fork_rng([]):
        ours = Classifier(
            loaded.arch, classes, size=loaded.size, channels=loaded.channels, positive=positive, window=window
        )
    weights, wanted = loaded.network.state_dict(), ours.network.state_dict()
    for name in (name for name, tensor in weights.items() if tensor.shape != wanted[name].shape):
        if (len(weights[name]), len(classes)) != (1, 2):
            raise InputError(f"The model has {len(weights[name])} outputs, but the data has {len(classes)} classes.")
        weights[name] = torch.cat([torch.zeros_like(weights[name]), weights[name]])
    if max(len(model.mean), len(model.std)) > loaded.channels:
        raise InputError("The normalisation has 3 channels, but the model has 1.")
    ours.network.load_state_dict(weights)
    ours.mean.copy_(model.mean)
    ours.std.copy_(model.std)
    return ours.eval()
