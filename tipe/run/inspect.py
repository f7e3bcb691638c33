"""`tipe.inspect`, and the table that compares runs."""

from collections.abc import Sequence
from typing import Any

from tipe import formats
from tipe.errors import FileError
from tipe.formats.checkpoint import understood
from tipe.formats.inspection import Inspection
from tipe.run.config import SETTINGS
from tipe.run.folder import read_json
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import RESULTS
from tipe.training.state import read_run


def inspect(path: PathLike) -> Inspection:
    """Look inside a model file, even one that cannot be imported. Checksums are verified."""
    found = formats.inspect(path)
    if found.run is not None:
        settings, progress = read_run(found.run, path)
        figures = {"epoch": progress.epoch, "best_epoch": progress.best_epoch(), "history": progress.rows()}
        found.run = {**vars(progress), **figures, "settings": settings.to_json()}
    return found


def compared(folders: Sequence[PathLike]) -> list[dict[str, Any]]:
    """A row for each finished run: its headline figure, and the settings in which the runs differ."""
    rows, settings = [], []
    for folder in folders:
        if not (path := as_path(folder) / RESULTS).is_file():
            raise FileError(f"{folder} has no {RESULTS}; only the folders of finished runs can be compared")
        with understood(path):
            facts = read_json(path)
            test, headline = facts["test"], facts["test"]["headline"]
            rows.append(
                {"run": str(folder), "figure": str(headline["name"])}
                | {k: headline[k] for k in ("value", "interval", "baseline")}
            )
            rows[-1] |= {"images": test["images"], "parameters": facts["parameters"]}
            settings.append({name: row["value"] for name, row in facts["settings"].items()})
    differing = [name for name in SETTINGS if any(own.get(name) != settings[0].get(name) for own in settings)]
    return [
        row | {name: str(own.get(name, "-")) for name in differing} for row, own in zip(rows, settings, strict=True)
    ]
