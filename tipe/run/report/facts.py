"""A run's facts, as results.json and its CSV files have them. They hold no times, and none of the user's folders."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tipe.data import Data, Dataset
from tipe.data.splitting import members_of
from tipe.evaluation import Evaluation
from tipe.run.config import SETTINGS, Recipe
from tipe.run.findings import Findings
from tipe.run.messages import explain_threshold
from tipe.run.result import Run
from tipe.tasks.probe import Suspect

MOST_LISTED = 48  # mistakes; and as many suspects, and test images with a near-duplicate in training
MOST_GROUPS = 8  # of near-duplicates
MOST_MEMBERS = 6  # of each of those

Facts = dict[str, Any]


def name_of(data: Data, split: Dataset, row: int) -> str | int:
    """Return an image's path relative to the data's folder; or its row, if it has no file.

    If the data has no root folder, the path is cut to the file's name and that of its parent.
    """
    if not split.files:
        return row
    file = split.files[row]
    return Path(os.path.relpath(file, data.root)).as_posix() if data.root else "/".join(Path(file).parts[-2:])


def image_facts(data: Data, split: Dataset, row: int) -> Facts:
    """Return an image's `index` in its split, and its `file` if it has one."""
    return {"index": row, "file": name_of(data, split, row) if split.files else None}


def suspect_rows(suspects: Sequence[Suspect], data: Data) -> list[Facts]:
    """Return the rows of suspect_labels.csv: one for each training image whose label looks wrong."""
    # A suspect's `row` is serialised under the key "picture". The image's name takes its place there.
    return [msgspec.to_builtins(one) | {"picture": name_of(data, data.train, one.row)} for one in suspects]


def duplicate_rows(data: Data, twins: np.ndarray) -> list[Facts]:
    """Return the rows of duplicates.csv. `twins` has each test image's near-duplicate in training, or -1."""
    return [
        {"test": name_of(data, data.test, row), "train": name_of(data, data.train, int(twins[row]))}
        for row in np.flatnonzero(twins >= 0).tolist()
    ]


def facts_of(run: Run, recipe: Recipe, data: Data, findings: Findings, twins: np.ndarray, notes: list[str]) -> Facts:
    """Return the content of results.json, from which the report is made too.

    Args:
        run: The finished run, which must have an evaluation.
        recipe: Its settings.
        data: Its splits. `data.test` has only the images that were scored.
        findings: What was found before training, such as the suspects: training images whose labels look wrong.
        twins: For each test image, the row of its near-duplicate in training, or -1. Such a pair is a "leak".
        notes: Warnings about the metric.
    """
    result = run.evaluation
    assert result
    train = data.train
    # A mistake's "file" becomes relative to the data, so that the report shows none of the user's folders.
    mistakes = [
        mistake | image_facts(data, data.test, mistake["index"]) if "file" in mistake else mistake
        for mistake in result.mistakes(MOST_LISTED)
    ]
    suspects = [
        image_facts(data, train, one.row) | {"label": one.label, "looks_like": one.looks_like, "margin": one.margin}
        for one in findings.suspects[:MOST_LISTED]
    ]
    leaked_rows = np.flatnonzero(twins >= 0).tolist()
    leaks = [
        [image_facts(data, data.test, row), image_facts(data, train, int(twins[row]))]
        for row in leaked_rows[:MOST_LISTED]
    ]
    # The rows of each group of related training images, such as near-duplicates, largest first.
    groups = sorted((rows.tolist() for rows in members_of(train.group_keys) if len(rows) > 1), key=len, reverse=True)
    return {
        "task": result.task,
        "name": Path(recipe.data).name if recipe.data else "A model",
        "parameters": sum(array.size for array in run.model.parameters().values()),
        "train_images": len(train),
        "best_epoch": run.best_epoch,
        "test": evaluation_facts(result),
        "cross_validation": evaluation_facts(run.cross_validation) if run.cross_validation else None,
        "notes": [*notes, *findings.cautions, *filter(None, [explain_threshold(run.model)])],
        "classes": result.per_class,
        "mistake_count": len(result.wrong_rows()),
        "mistakes": mistakes,
        "suspects": suspects,
        "leak_count": len(leaked_rows),
        "leaks": leaks,
        "group_count": len(groups),
        "groups": [[image_facts(data, train, row) for row in rows[:MOST_MEMBERS]] for rows in groups[:MOST_GROUPS]],
        "history": run.history,
        "settings": settings_facts(recipe, findings),
    }


def evaluation_facts(result: Evaluation) -> Facts:
    """Return an evaluation's metrics, and what the report says about them.

    `figures` holds the metrics by name. The "headline" is the main metric, with its confidence interval and baseline,
    and the "summary" has sentences on how far to trust it.
    """
    return result.figures | {"headline": result.headline._asdict(), "folds": result.folds, "summary": result.summary}


def settings_facts(recipe: Recipe, findings: Findings) -> Facts:
    """Return the `value` of each setting that is not None, and the `reason` that the run chose it for, or "".

    An absolute path is cut to its last name, so that the report shows none of the user's folders.
    """
    facts = {}
    for name, value in vars(recipe).items():
        if value is not None:
            is_path = SETTINGS[name].is_path and os.path.isabs(value)
            facts[name] = {
                "value": os.path.basename(value) if is_path else value,
                "reason": findings.reasons.get(name, ""),
            }
    return facts
