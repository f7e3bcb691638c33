"""Trains a preset on every real data set, and prints each one's metric, calibration, time and memory.

A change to a default is kept only if it helps here on the whole, under --validation, and clearly hurts no set.
Each run is a whole process, without a cache of decoded data. docs/performance.md names the sets' sources.
"""

import argparse
import csv
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tipe
from benchmarks.race import environment
from benchmarks.report import fresh, heading, row

HELD_OUT = ("--validation", "0.2")
FOLDS = ("--folds", "5")


class RealSet(NamedTuple):
    """A set's `path` under the folder, its `metric`, how to `validate` on its training split, and other `options`.

    For a DeepLabCut project, `is_tested` says by its number whether a frame is held out, as published trials have it.
    """

    path: str
    metric: str
    validate: tuple[str, ...]
    options: tuple[str, ...] = ()
    is_tested: Callable[[int], bool] | None = None


SETS = {
    "photos": RealSet("photos", "accuracy", FOLDS),
    "coffee-symptoms": RealSet("sets/coffee-symptoms", "accuracy", FOLDS),
    "commutators": RealSet("sets/commutators", "mean_recall", FOLDS),
    "tiles": RealSet("tiles/labels.csv", "mean_recall", FOLDS, ("--group", "tile")),
    "solar-cells": RealSet("sets/solar-cells", "r2", FOLDS),
    "membranes": RealSet("masks", "miou", HELD_OUT),
    "coffee-masks": RealSet("sets/coffee-masks", "miou", HELD_OUT),
    "raccoons": RealSet("boxes/raccoons", "map50", HELD_OUT),
    "cells": RealSet("boxes/cells", "map50", HELD_OUT),
    "aquarium": RealSet("sets/aquarium", "map50", HELD_OUT),
    "open-field": RealSet("sets/open-field", "error", HELD_OUT, is_tested=lambda frame: frame >= 93),
    "mirror-mouse": RealSet("sets/mirror-mouse", "median_error", HELD_OUT, is_tested=lambda frame: frame % 4 == 3),
}


class Result(NamedTuple):
    """One run's `metric`, its `calibration_error` if it is a classifier's, and its `seconds` and `megabytes`."""

    metric: float
    calibration_error: float | None
    seconds: float
    megabytes: float


def with_test_frames(project: Path, is_tested: Callable[[int], bool], copy: Path) -> Path:
    """Copy a DeepLabCut project, with its labels divided into train.csv and test.csv. Return the copy."""
    shutil.copytree(project, copy, ignore=shutil.ignore_patterns("*.csv"))
    lines = next(project.rglob("*.csv")).read_text().splitlines(keepends=True)
    for name, is_test in [("train.csv", False), ("test.csv", True)]:
        rows = [line for frame, line in enumerate(lines[3:]) if is_tested(frame) == is_test]
        (copy / name).write_text("".join(lines[:3] + rows))
    return copy


def trained(folder: Path, real_set: RealSet, options: list[str], validates: bool) -> Result:
    """Run `tipe train` on a set. If it `validates`, the result is from the training split alone."""
    with tempfile.TemporaryDirectory() as work:
        run = Path(work, "run")
        data = folder / real_set.path
        if real_set.is_tested:
            data = with_test_frames(data, real_set.is_tested, Path(work, "project"))
        words = ["--data", data, "--out", run, "--json", *real_set.options, *options]
        words += real_set.validate if validates else ()
        _, seconds, megabytes = fresh("-m", "tipe", "train", *words, env=environment("tipe", TIPE_CACHE=work))
        facts = json.loads((run / "results.json").read_text())
        if validates and real_set.validate == HELD_OUT:
            with (run / "history.csv").open() as file:
                kept_epoch = list(csv.DictReader(file))[facts["best_epoch"] - 1]
            return Result(float(kept_epoch[f"val_{real_set.metric}"]), None, seconds, megabytes)
        figures = facts["cross_validation" if validates else "test"]
        return Result(figures[real_set.metric], figures.get("calibration_error"), seconds, megabytes)


def main() -> None:
    """Print a row for each set."""
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to `tipe train`.")
    parser.add_argument("folder", type=Path, help=f"it holds {', '.join(one.path for one in SETS.values())}")
    parser.add_argument("--pretrained", default="fast", help="a preset, or `none`")
    parser.add_argument("--validation", action="store_true", help="judge on the training splits alone")
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    args, options = parser.parse_known_args()
    if args.pretrained != "none":
        tipe.zoo.pretrained(args.pretrained)  # so that nothing is timed while it downloads
        options += ["--pretrained", args.pretrained]
    heading(["set", "metric", "each seed", "mean", "calibration error", "s", "MB"])
    for name in args.only:
        runs = [trained(args.folder, SETS[name], [*options, "--seed", seed], args.validation) for seed in args.seeds]
        errors = [run.calibration_error for run in runs if run.calibration_error is not None]
        row(
            name,
            SETS[name].metric,
            ", ".join(f"{run.metric:.3f}" for run in runs),
            f"{statistics.mean(run.metric for run in runs):.3f}",
            f"{statistics.mean(errors):.3f}" if errors else "",
            statistics.mean(run.seconds for run in runs),
            max(run.megabytes for run in runs),
        )


if __name__ == "__main__":
    main()
