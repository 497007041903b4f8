"""The order of the classes, and which of them is the disease."""

import re
from collections.abc import Iterable, Sequence

from medrobust.errors import InputError

_EVIDENTLY_NEGATIVE = {"normal", "healthy", "benign", "negative", "neg", "control", "no", "false", "none"}
_EVIDENTLY_NEGATIVE |= {"nofinding", "nv", "nevus", "naevus", "nevi", "absent", "nodr"}


def ordered(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then names by alphabet."""
    return sorted(set(labels), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))


def find_positive(classes: Sequence[str], stated: str | None) -> str | None:
    """The stated class, or else the one that the names show to be the disease. None if the user has to say."""
    if stated is not None:
        if stated not in classes:
            raise InputError(f"The positive class {stated!r} is not one of the classes: {', '.join(classes)}.")
        return stated
    if sorted(classes) == ["0", "1"]:
        return "1"
    names = {re.sub(r"[\W_]", "", name.casefold()): name for name in classes}
    negations = {prefix + name for name in names for prefix in ("no", "non", "not")}
    others = [name for plain, name in names.items() if plain not in _EVIDENTLY_NEGATIVE | negations]
    return others[0] if len(classes) == 2 and len(others) == 1 else None


def require_positive_class(classes: Sequence[str], positive: str | None) -> None:
    if len(classes) == 2 and positive is None:
        raise InputError(f"Which class is the disease, {classes[0]!r} or {classes[1]!r}? Say so with --positive.")
