"""A run's facts, as results.json has them, and the one page that shows them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.data import Data, Dataset
from tipe.data.splitting import members_of
from tipe.evaluation import Evaluation
from tipe.run.config import PATH_SETTINGS, Recipe
from tipe.run.report.page import page

if TYPE_CHECKING:
    from tipe.run.finish import Run

__all__ = ["copies_across", "facts_of", "named", "page"]

LISTED, LISTED_GROUPS, MEMBERS = 48, 8, 6  # mistakes, suspects and leaks; groups of near-copies, and pictures of each


def name_of(data: Data, split: Dataset, row: int) -> str | int:
    """Return an image's path inside the data, which names none of the user's own folders; or else its row."""
    if not split.files:
        return row
    file = split.files[row]
    return Path(os.path.relpath(file, data.root)).as_posix() if data.root else "/".join(Path(file).parts[-2:])


def named(suspects: list[dict[str, Any]], data: Data) -> list[dict[str, Any]]:
    return [row | {"picture": name_of(data, data.train, row["picture"])} for row in suspects]


def copies_across(data: Data, twins: np.ndarray) -> list[dict[str, Any]]:
    rows = np.flatnonzero(twins >= 0).tolist()
    return [
        {"test": name_of(data, data.test, row), "train": name_of(data, data.train, int(twins[row]))} for row in rows
    ]


def shareable(name: str, value: object) -> object:
    """Return a setting's value, with only the last step of a path."""
    is_path = name in PATH_SETTINGS and isinstance(value, str) and os.path.isabs(value)
    return os.path.basename(str(value)) if is_path else value


def figures_of(result: Evaluation) -> dict[str, Any]:
    return result.figures | {"headline": result.headline._asdict(), "folds": result.folds, "summary": result.summary}


def facts_of(
    run: "Run", recipe: Recipe, data: Data, findings: Mapping[str, Any], twins: np.ndarray, notes: list[str]
) -> dict[str, Any]:
    """A picture is given by its `index` in its part, and any `file`. There are no times, so that a run repeats."""

    def picture(part: Dataset, row: int) -> dict[str, Any]:
        return {"index": row, "file": name_of(data, part, row) if part.files else None}

    assert run.evaluation
    result, train, reasons = run.evaluation, data.train, findings.get("reasons", {})
    groups = sorted((rows for rows in members_of(train.group_keys) if len(rows) > 1), key=len, reverse=True)
    leaks = [
        [picture(data.test, row), picture(train, int(twins[row]))]
        for row in np.flatnonzero(twins >= 0)[:LISTED].tolist()
    ]
    suspects = [picture(train, row["picture"]) | row for row in findings.get("suspects", [])[:LISTED]]
    return {
        "task": result.task,
        "name": Path(recipe.data).name if recipe.data else "A model",
        "parameters": sum(array.size for array in run.model.parameters().values()),
        "train_images": len(train),
        "best_epoch": run.best_epoch,
        "test": figures_of(result),
        "cross_validation": run.cross_validation and figures_of(run.cross_validation),
        "notes": [*notes, *findings.get("cautions", [])],
        "classes": result.per_class,
        "mistake_count": len(result.wrong_rows()),
        "mistakes": [
            row | picture(data.test, row["index"]) if "file" in row else row for row in result.mistakes(LISTED)
        ],
        "suspects": [{key: value for key, value in row.items() if key != "picture"} for row in suspects],
        "leak_count": int(np.count_nonzero(twins >= 0)),
        "leaks": leaks,
        "group_count": len(groups),
        "groups": [[picture(train, row) for row in rows[:MEMBERS].tolist()] for rows in groups[:LISTED_GROUPS]],
        "history": run.history,
        "settings": {
            name: {"value": shareable(name, value), "reason": reasons.get(name, "")}
            for name, value in vars(recipe).items()
            if value is not None
        },
    }
