"""Compares finished runs, on test images that they all share and that none of them was trained on.

Each run keeps its prediction for every image that tested it, under a *key*: a checksum of the image and of its label.
A cross-validated run keeps those of its folds, since its final model was trained on every image.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.checkpoint import reporting_corruption
from tipe.data import Dataset
from tipe.errors import FileError
from tipe.evaluation import Evaluation, Headline, TableRow
from tipe.run.config import SETTINGS
from tipe.run.folder import read_arrays, read_json
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import PREDICTIONS, RESULTS
from tipe.tasks.guess import task_named

KEPT_ARRAYS = ("labels", "predictions", "confidence", "losses")
MOST_KEPT_BYTES = 50 * 10**6  # which only predictions that are whole images reach
FEWEST_SHARED_IMAGES = 10
ADVICE = "To compare the models, run `tipe eval` with each on the same new images."


def keys_of(evaluation: Evaluation, images: Dataset) -> np.ndarray:
    """Return a number for each of an evaluation's images, which changes with its content or its label."""
    keys = np.empty(len(images), np.uint64)
    for row in range(len(images)):
        content = zlib_ng.crc32(images.read(row).tobytes()) if images.hashes is None else int(images.hashes[row])
        label = zlib_ng.crc32(ascii(evaluation.truth(row)).encode())
        keys[row] = (content % 2**32) << 32 | label  # 32 bits of each
    return keys


def fingerprint_of(keys: np.ndarray, twins: np.ndarray) -> str:
    """Return a checksum of the test images, and of which ones have a near-duplicate in training."""
    return hashlib.sha256(np.sort(keys).tobytes() + np.sort(keys[twins >= 0]).tobytes()).hexdigest()[:16]


def kept_predictions(evaluation: Evaluation, keys: np.ndarray, twins: np.ndarray) -> dict[str, np.ndarray] | None:
    """Return the arrays that a later comparison needs, or None if they are too large to keep.

    An image with a near-duplicate in training, which has its row in `twins`, is left out.
    """
    arrays = {name: getattr(evaluation, name) for name in KEPT_ARRAYS} | {"keys": keys}
    arrays["groups"] = evaluation.group_numbers
    if sum(array.nbytes for array in arrays.values()) > MOST_KEPT_BYTES:
        return None
    return {name: array[twins < 0] for name, array in arrays.items()} | {"classes": np.array(evaluation.classes)}


@dataclass(frozen=True)
class FinishedRun:
    """What a comparison needs of the results.json in a `folder`. An earlier release's has no `fingerprint`."""

    folder: Path
    task: str
    headline: Headline
    images: int
    fingerprint: str | None
    parameters: int
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: PathLike) -> "FinishedRun":
        """Read a run's results, or refuse a folder that has none."""
        path = as_path(folder) / RESULTS
        if not path.is_file():
            raise FileError(f"{folder} has no {RESULTS}; only the folders of finished runs can be compared")
        with reporting_corruption(path):  # reports a missing key or a wrong type as a corrupt file
            results = read_json(path)
            test = results["test"]
            return cls(
                folder=as_path(folder),
                task=results["task"],
                headline=Headline(**test["headline"]),
                images=test["images"],
                fingerprint=test.get("fingerprint"),
                parameters=results["parameters"],
                settings={name: setting["value"] for name, setting in results["settings"].items()},
            )

    def headline_on(self, keys: np.ndarray) -> Headline:
        """Return the run's headline metric on those of its test images that have these keys."""
        path = self.folder / PREDICTIONS
        arrays = read_arrays(path)
        with reporting_corruption(path):
            _, rows, _ = np.intersect1d(arrays["keys"], keys, return_indices=True)
            samples = {name: arrays[name][rows] for name in (*KEPT_ARRAYS, "groups")}
            classes = tuple(arrays["classes"].tolist())
            evaluation = task_named(self.task).metrics(math.nan, math.nan, classes, **samples)  # type: ignore[arg-type]
            if evaluation.main_metric == "accuracy":
                evaluation = replace(evaluation, accuracy=evaluation.score())
            return evaluation.headline


class Comparison(NamedTuple):
    """A table with a row for each run, and a `remark` on which images its metrics are from, or on why it has none."""

    rows: list[TableRow]
    remark: str


def compare_runs(folders: Sequence[PathLike]) -> Comparison:
    """Compare finished runs by their headline metric, and by the settings in which they differ."""
    runs = [FinishedRun.read(folder) for folder in folders]
    headlines, image_count, remark = comparable_headlines(runs)
    rows = []
    for number, run in enumerate(runs):
        name, value, interval, baseline = headlines[number] if headlines else (None, None, None, None)
        metrics = {"figure": name, "value": value, "interval": interval, "baseline": baseline, "images": image_count}
        rows.append({"run": str(run.folder), **metrics, "parameters": run.parameters})
    for setting in SETTINGS:
        values = [show_setting(run.settings.get(setting, "-")) for run in runs]
        if len(set(values)) > 1:
            for row, text in zip(rows, values, strict=True):
                row[f"--{setting}" if setting in metrics else setting] = text  # `images` is also a column
    return Comparison(rows, remark)


def show_setting(value: object) -> str:
    """Return a setting's value from results.json as text."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def comparable_headlines(runs: list[FinishedRun]) -> tuple[list[Headline] | None, int, str]:
    """Return each run's metric on the images that tested them all, the number of those, and a sentence on them.

    There are no metrics if the runs cannot be compared, and the sentence then says why.
    """
    first = runs[0]
    if len({run.task for run in runs}) > 1:
        return None, 0, "These runs cannot be compared, because they have different tasks."
    if len(runs) == 1 or (first.fingerprint and all(run.fingerprint == first.fingerprint for run in runs)):
        return [run.headline for run in runs], first.images, ""
    for run in runs:
        if not (run.folder / PREDICTIONS).is_file():
            reason = f"their test images may differ, and {run.folder} has no {PREDICTIONS}"
            return None, 0, f"These runs cannot be compared: {reason}. {ADVICE}"
    shared = reduce(np.intersect1d, (read_arrays(run.folder / PREDICTIONS)["keys"] for run in runs))
    if len(shared) < FEWEST_SHARED_IMAGES:
        reason = f"they share {len(shared) or 'none'} of their labelled test images"
        return None, 0, f"These runs cannot be compared: {reason}. {ADVICE}"
    remark = (
        f"The runs were tested on different images. These metrics are on the {len(shared):,} that tested them all, "
        "so they differ from those in the reports."
    )
    return [run.headline_on(shared) for run in runs], len(shared), remark
