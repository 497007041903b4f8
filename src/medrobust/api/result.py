"""What audits and studies return."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medrobust.auditing.tables.results import Results, combine
from medrobust.runs.folder import save_results


class Result(Results):
    """The tables of an audit or a study."""

    def save(self, folder: str | Path) -> Path:
        """Write report.html, results.csv, images.csv and run.json. Returns the report's path.

        Other results in `folder` are moved to `earlier/` in it. If a file that medrobust did not write has the name of
        a result, this raises InputError and writes nothing.
        """
        return save_results(self, Path(folder))


def finish(parts: Sequence[Results], run: dict[str, Any], out: Path | None) -> Result:
    result = Result(**vars(combine(parts, run)))
    if out:
        result.save(out)
    return result
