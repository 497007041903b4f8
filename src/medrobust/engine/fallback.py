"""Telling the user, once, that an error has put the engine on a slower path."""

import logging

from medrobust.engine.tracing import UntraceableError

log = logging.getLogger("medrobust")
_told: set[str] = set()


def fall_back(slower_path: str, error: Exception) -> None:
    """A model that the engine leaves alone by design is no error, and is only logged at level INFO."""
    if isinstance(error, UntraceableError) or slower_path in _told:
        log.info("Running %s: %s", slower_path, error)
        return
    _told.add(slower_path)
    cause = " ".join(str(error).split())[:200]
    log.warning("medrobust is running %s, which is slower but gives the same results: %s", slower_path, cause)
