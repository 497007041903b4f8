"""The images that an audit may score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from medrobust.data.classes import find_positive, require_positive_class
from medrobust.data.dataset import Dataset
from medrobust.data.digests import digest, tensor_digests
from medrobust.data.loading import prepared_as
from medrobust.errors import InputError
from medrobust.models.checks import require_images, require_labels
from medrobust.models.classifier import Classifier
from medrobust.progress import Progress

Data = Dataset | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Cases:
    source: str
    rows: pd.DataFrame
    """`image`, `number` (the class, as the model numbers it), `unit`, `picture` and `row`, the argument of `read`."""
    read: Callable[[NDArray[Any], torch.device], Tensor]
    classes: tuple[str, ...] | None
    positive: str | None
    left_out: int | None = None
    """How many were dropped because the model had learned from them. None if that cannot be known."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def digest(self) -> str:
        return digest(ascii(self.rows[["picture", "number"]].to_numpy().tolist()).encode())

    def images(self, rows: slice | NDArray[Any], device: torch.device) -> Tensor:
        return self.read(self.rows.row.to_numpy()[rows], device)

    def named(self, outputs: int) -> "Cases":
        """Check the labels against the model's number of outputs, and name the classes if nothing else has."""
        classes = self.classes or tuple(map(str, range(outputs)))
        if len(classes) != outputs or self.rows.number.max() >= outputs:
            needed = len(self.classes) if self.classes else self.rows.number.max() + 1
            raise InputError(f"The model scores {outputs} classes, but {self.source} has {needed}.")
        positive = find_positive(classes, self.positive)
        require_positive_class(classes, positive)
        return replace(self, classes=classes, positive=positive)


def select_cases(model: nn.Module, data: Data, positive: str | None, progress: Progress) -> Cases:
    """The test split if there is one, less whatever the model's record says it has learned from."""
    ours = model if isinstance(model, Classifier) else None
    cases = _from_dataset(data, ours, progress) if isinstance(data, Dataset) else _from_tensors(data)
    if ours:
        cases = replace(cases, classes=ours.classes, positive=ours.positive)
    if positive is not None:
        cases = replace(cases, positive=positive)
    # Someone may have wrapped a Classifier, and it has still seen what it has seen.
    records = [module.record for module in model.modules() if isinstance(module, Classifier)]
    known = [record for record in records if record is not None]
    seen = np.any([np.zeros(len(cases), bool), *(record.covers(cases.rows) for record in known)], axis=0)
    if seen.all():
        raise InputError(f"The model was trained on all {len(cases)} images of {cases.source} that could be audited.")
    is_known = bool(records) and all(record and record.is_complete for record in records)
    left_out = int(seen.sum()) if is_known else None
    return replace(cases, rows=cases.rows[~seen].reset_index(drop=True), left_out=left_out)


def prepared_for_model(data: Dataset, model: Classifier, progress: Progress) -> Dataset:
    """At the model's size and channels, with its classes numbered as it numbers them."""
    if unknown := sorted(set(data.rows.label) - set(model.classes)):
        raise InputError(
            f"{data.name} has the class {', '.join(map(repr, unknown))}, "
            f"but the model knows only {', '.join(map(repr, model.classes))}."
        )
    return replace(prepared_as(data, model.size, model.channels, progress), classes=model.classes)


def _from_dataset(data: Dataset, model: Classifier | None, progress: Progress) -> Cases:
    if len(test := data.split("test")):
        data = test
    if not len(data):
        raise InputError(f"{data.name} has no images to audit.")
    if model:
        data = prepared_for_model(data, model, progress)
    rows = data.rows.assign(number=data.labels.numpy(), row=range(len(data)))
    return Cases(data.name, rows, data.images, data.classes, data.positive)


def _from_tensors(data: Sequence[Tensor]) -> Cases:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError("The data must come from load_dataset, or be a pair of tensors (images, labels).")
    x, y = data
    require_images(x)
    if not len(x):
        raise InputError("There are no images to audit.")
    pictures = tensor_digests(x)
    rows = pd.DataFrame({"row": range(len(x)), "number": require_labels(y, len(x)).cpu().numpy(), "picture": pictures})
    rows = rows.assign(image=rows.row.astype(str), original="", group="", unit=pd.factorize(rows.picture)[0])
    return Cases("the given tensors", rows, lambda picked, device: x.detach()[picked.tolist()].to(device), None, None)
