"""A run's facts, as results.json and its CSV files have them.

They hold no times. Apart from the `command`, they name none of the user's folders.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tipe.data import Data, Dataset
from tipe.data.splitting import members_of
from tipe.evaluation import Evaluation
from tipe.run import audit, messages
from tipe.run.findings import Conditions, Findings
from tipe.run.notes import without_folders
from tipe.run.report.command import command_of, settings_facts
from tipe.run.result import Run
from tipe.run.setup import Setup
from tipe.tasks.probe import Suspect

MOST_LISTED = 48  # mistakes, and as many suspects
MOST_LEAKS = 12  # test images with a near-duplicate in training
MOST_GROUPS = 4  # of near-duplicates
MOST_MEMBERS = 6  # of each of those
MOST_CONFUSED = 20  # classes in the confusion matrix
NO_METRIC = (
    "there is no test metric, because the model may have been trained on every image that could test it. "
    "`tipe eval` measures it on new images"
)

Facts = dict[str, Any]


@dataclass(frozen=True)
class Tested:
    """An `evaluation` on some `images`. `twins` has each one's near-duplicate in the training split, or -1."""

    evaluation: Evaluation | None
    images: Dataset
    twins: np.ndarray

    @property
    def warnings(self) -> list[str]:
        """The warnings to show beside the metric."""
        if not self.evaluation:
            return [NO_METRIC]
        return self.evaluation.notes + ([audit.ONLY_TWINS] if (self.twins >= 0).all() else [])


def name_of(data: Data, split: Dataset, row: int) -> str | int:
    """Return an image's path relative to the data's folder; or its row, if it has no file.

    If the data has no root folder, the path is cut to the file's name and that of its parent.
    """
    if not split.files:
        return row
    file = split.files[row]
    return Path(os.path.relpath(file, data.root)).as_posix() if data.root else "/".join(Path(file).parts[-2:])


def image_facts(data: Data, split: Dataset, row: int, split_name: str) -> Facts:
    """Return an image's `index` in its `split`, and its `file` if it has one."""
    return {"index": row, "file": name_of(data, split, row) if split.files else None, "split": split_name}


def mistake_facts(data: Data, evaluation: Evaluation, most: int | None) -> list[Facts]:
    """Return the worst mistakes on `data.test`, with their files made relative to the data."""
    split_name = "cross-validation" if evaluation.folds else "test"
    return [one | image_facts(data, data.test, one["index"], split_name) for one in evaluation.mistakes(most)]


def mistake_rows(data: Data, evaluation: Evaluation) -> list[Facts]:
    """Return the rows of mistakes.csv, worst first. A regression has a column for each target."""
    rows = []
    for mistake in mistake_facts(data, evaluation, None):
        row = {key: mistake[key] for key in ("file", "split", "index")}
        for key, value in mistake.items():
            if isinstance(value, dict):
                row |= {f"{key} {target}": number for target, number in value.items()}
            else:
                row[key] = "; ".join(value) if isinstance(value, list) else value
        rows.append(row)
    return rows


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


def facts_of(run: Run, setup: Setup, data: Data, tested: Tested, fingerprint: str, notes: Sequence[str]) -> Facts:
    """Return the content of results.json, from which the report is made too.

    Args:
        run: The finished run, which must have an evaluation.
        setup: Its settings, and what it found before it trained.
        data: Its splits. `data.test` has only the images that were scored.
        tested: The result on those.
        fingerprint: A text that stands for them, by which runs are compared.
        notes: Those that the run has printed since it began to train.
    """
    result = run.evaluation
    assert result
    recipe = setup.recipe
    findings = setup.findings or Findings()
    confusion = result.most_confused(MOST_CONFUSED)
    all_notes = [*findings.cautions, *notes, *filter(None, [messages.explain_threshold(run.model)])]
    return {
        "task": result.task,
        "name": Path(recipe.data).name if recipe.data else "A model",
        "command": command_of(recipe, findings, with_folders=True),
        "was_changed_on_resume": findings.was_changed_on_resume,
        **asdict(findings.conditions or Conditions.now(setup.session.ranks)),
        "parameters": sum(array.size for array in run.model.parameters().values()),
        "train_images": len(data.train),
        "best_epoch": run.best_epoch,
        "ending": messages.ending_sentence(setup),
        "test": evaluation_facts(result) | {"fingerprint": fingerprint},
        "cross_validation": evaluation_facts(run.cross_validation) if run.cross_validation else None,
        "warnings": tested.warnings,
        "notes": without_folders(all_notes, data.root),
        "classes": result.per_class,
        "confusion": {"classes": confusion.classes, "counts": confusion.counts.tolist()} if confusion else None,
        "mistake_count": len(result.wrong_rows()),
        "mistakes": mistake_facts(data, result, MOST_LISTED),
        "suspects": [suspect_facts(data, one) for one in findings.suspects[:MOST_LISTED]],
        **duplicate_facts(data, tested.twins),
        "history": run.history,
        "settings": settings_facts(recipe, findings),
    }


def suspect_facts(data: Data, suspect: Suspect) -> Facts:
    """Return a training image whose label looks wrong, with that label and the class that it looks like."""
    verdict = {"label": suspect.label, "looks_like": suspect.looks_like, "margin": suspect.margin}
    return image_facts(data, data.train, suspect.row, "training") | verdict


def duplicate_facts(data: Data, twins: np.ndarray) -> Facts:
    """Return the largest groups of related training images, and the "leaks": test images with `twins` in training."""
    train = data.train
    leaked_rows = np.flatnonzero(twins >= 0).tolist()
    groups = sorted((rows.tolist() for rows in members_of(train.group_keys) if len(rows) > 1), key=len, reverse=True)
    return {
        "leak_count": len(leaked_rows),
        "leaks": [
            [image_facts(data, data.test, row, "test"), image_facts(data, train, int(twins[row]), "training")]
            for row in leaked_rows[:MOST_LEAKS]
        ],
        "group_count": len(groups),
        "groups": [
            [image_facts(data, train, row, "training") for row in rows[:MOST_MEMBERS]] for rows in groups[:MOST_GROUPS]
        ],
    }


def evaluation_facts(result: Evaluation) -> Facts:
    """Return an evaluation's metrics, and what the report says about them.

    `figures` holds the metrics by name. The "headline" is the main metric, with its confidence interval and baseline,
    and the "summary" has sentences on how far to trust it.
    """
    return result.figures | {"headline": result.headline._asdict(), "folds": result.folds, "summary": result.summary}
