"""A run's facts, as results.json has them, and the one page that shows them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.data import Data, Dataset
from tipe.dataset.splitting import members_of
from tipe.evaluation import Evaluation
from tipe.workflows.recipe import Recipe
from tipe.workflows.report.page import page

if TYPE_CHECKING:
    from tipe.workflows.finish import Run

__all__ = ["copies_across", "facts_of", "named", "page"]

LISTED, LISTED_GROUPS, MEMBERS = 48, 8, 6  # mistakes, suspects and leaks; groups of near-copies, and pictures of each


def name_of(data: Dataset, row: int) -> object:
    return data.files[row] if data.files else row


def named(suspects: list[dict[str, Any]], train: Dataset) -> list[dict[str, Any]]:
    return [row | {"picture": name_of(train, row["picture"])} for row in suspects]


def copies_across(data: Data, twins: np.ndarray) -> list[dict[str, Any]]:
    rows = np.flatnonzero(twins >= 0).tolist()
    return [{"test": name_of(data.test, row), "train": name_of(data.train, int(twins[row]))} for row in rows]


def figures_of(result: Evaluation) -> dict[str, Any]:
    return result.figures | {"headline": result.headline._asdict(), "folds": result.folds, "summary": result.summary}


def facts_of(
    run: "Run", recipe: Recipe, data: Data, findings: Mapping[str, Any], twins: np.ndarray, notes: list[str]
) -> dict[str, Any]:
    """A picture is given by its `index` in its part, and any `file`. There are no times, so that a run repeats."""

    def picture(part: Dataset, row: int) -> dict[str, Any]:
        return {"index": row, "file": part.files and part.files[row]}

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
        "mistakes": result.mistakes(LISTED),
        "suspects": [{key: value for key, value in row.items() if key != "picture"} for row in suspects],
        "leak_count": int(np.count_nonzero(twins >= 0)),
        "leaks": leaks,
        "group_count": len(groups),
        "groups": [[picture(train, row) for row in rows[:MEMBERS].tolist()] for rows in groups[:LISTED_GROUPS]],
        "history": run.history,
        "settings": {
            name: {"value": value, "reason": reasons.get(name, "")}
            for name, value in vars(recipe).items()
            if value is not None
        },
    }
