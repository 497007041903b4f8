"""Classifying image files, prepared exactly as in training."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pandas as pd
import torch

from medrobust.data.images.decode import quiet_decoders, to_unit
from medrobust.data.images.preparing import Preparation, prepare_all
from medrobust.devices import full_precision
from medrobust.errors import InputError, listing
from medrobust.models.classifier import Classifier
from medrobust.models.modes import evaluating

_BATCH = 32


@quiet_decoders()
def predict_files(model: Classifier, paths: Sequence[Path]) -> pd.DataFrame:
    device, preparation = model.mean.device, Preparation(model.size, model.channels == 1, model.window)
    scores, problems = [model.mean.new_empty(0, len(model.classes))], []
    prepared = prepare_all(((path, str(path)) for path in paths), preparation)
    while batch := list(islice(prepared, _BATCH)):
        problems += [result for result in batch if isinstance(result, str)]
        pictures = [torch.tensor(result.picture) for result in batch if not isinstance(result, str)]
        images = [to_unit(picture).expand(model.channels, -1, -1) for picture in pictures]
        if not problems:
            with evaluating(model), full_precision(device), torch.no_grad():
                scores.append(model(torch.stack(images).to(model.mean)))
    if problems:
        raise InputError(listing(f"{len(problems)} of {len(paths)} images cannot be read:", problems))
    every = torch.cat(scores).cpu()
    if not every.isfinite().all():
        raise InputError("The model's output is not finite, so it gives no prediction.")
    table = pd.DataFrame(model.probabilities(every).numpy(), columns=[f"p({name})" for name in model.classes])
    table.insert(0, "image", [str(path) for path in paths])
    table.insert(1, "prediction", [model.classes[number] for number in every.argmax(1)])
    return table
