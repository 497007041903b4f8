"""What a method's name implies: its ball, its options, and the images that it takes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from medrobust.auditing.inputs.selection import prepared_for_model, with_classes
from medrobust.data.dataset import Dataset
from medrobust.data.loading import prepared_as
from medrobust.errors import InputError, require_choice
from medrobust.models.classifier import Classifier
from medrobust.objectives import OBJECTIVES, Objective
from medrobust.progress import Progress
from medrobust.threats import Threat
from medrobust.training.recipe import THESIS_EPS, THESIS_SIZE


def resolve_method(method: str, threat: Threat | None, preset: str) -> tuple[str, Threat]:
    name, _, norm = method.partition(":")
    require_choice("method", name, OBJECTIVES)
    if threat is None and preset == "thesis":
        threat = Threat(THESIS_EPS)
    if not OBJECTIVES[name].is_robust:
        return name, Threat(0.0, norm or "linf")
    if threat is None or not threat.eps > 0:
        raise InputError(f"The method {name} needs an ε above zero to train against, such as --eps 1/255.")
    own = OBJECTIVES[name].norm
    if own and (norm or threat.norm) != own and (norm or threat.norm != "linf"):  # L∞ is what no choice looks like
        raise InputError(f"The method {name} works only in the {own} ball. Write {name}:{own}.")
    threat = Threat(float(threat.eps), own or norm or threat.norm)
    threat.require_plausible()
    return name, threat


def options_lacking(methods: Iterable[str], choices: Mapping[str, object]) -> list[str]:
    """The given options that belong to some method, but to none of these."""
    names = [method.partition(":")[0] for method in methods]
    for name in names:
        require_choice("method", name, OBJECTIVES)
    given = [option for option, value in choices.items() if value is not None]
    return [option for option in given if (owners := _methods_with(option)) and not set(owners) & set(names)]


def require_options(methods: Iterable[str], choices: Mapping[str, object]) -> None:
    """Refuse an option that none of the methods would use."""
    methods = list(methods)
    if methods and (lacking := options_lacking(methods, choices)):
        raise InputError(
            f"--{lacking[0].replace('_', '-')} is not an option of {' or '.join(methods)}. "
            f"Leave it out, or use a method that has it: {', '.join(_methods_with(lacking[0]))}."
        )


def _methods_with(option: str) -> list[str]:
    return [name for name, kind in OBJECTIVES.items() if option in kind.options]


def prepared_for(preset: str, method: str, data: Dataset, start: Classifier | None, progress: Progress) -> Dataset:
    """At the size that the start, the method or the preset calls for. The last two give way to the user's choice."""
    if start is not None:
        if data.size_was_chosen and data.size != start.size:
            raise InputError(f"The model to start from takes {start.size} px, so the size cannot be {data.size}.")
        return replace(
            with_classes(prepared_for_model(data, start, progress), start.classes),
            positive=start.positive,
        )
    size = data.size if data.size_was_chosen else default_size(preset, method, data.size)
    return prepared_as(data, size, 3 if preset == "thesis" else data.channels, data.window, progress)


def default_size(preset: str, method: str, own: int) -> int:
    size = THESIS_SIZE if preset == "thesis" else own
    return min(size, OBJECTIVES.get(method.partition(":")[0], Objective).largest_size or size)
