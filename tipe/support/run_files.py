"""The names of the files in a run's folder. A run writes no others, and readers of data pass these over."""

from pathlib import Path

LAST = "last.tipe"
BEST = "best.tipe"
ONNX = "model.onnx"
HISTORY = "history.csv"
REPORT = "report.html"
RESULTS = "results.json"
SPLIT = "tipe_split.npz"
OUT_OF_FOLD = "folds.npz"
SUSPECTS = "suspect_labels.csv"
DUPLICATES = "duplicates.csv"
PLOTS = ("curves", "preview", "filters", "mistakes", "overlays", "confusion", "precision_recall", "scatter")
FILES: tuple[str, ...] = (LAST, BEST, ONNX, HISTORY, REPORT, RESULTS, SPLIT, OUT_OF_FOLD, SUSPECTS, DUPLICATES)
FILES += tuple(f"{plot}.png" for plot in PLOTS)

WORK = "unfinished"  # a folder for what a run needs only until it ends: its settings, features and folds
GIVEN_SETTINGS = f"{WORK}/settings.json"
REPLACEMENT = "replacement"  # a folder for a run under --overwrite, until it is complete
COMPLETE_REPLACEMENT = "replacement-complete"  # its name while its files are moved into place


def is_run(folder: Path) -> bool:
    """Return whether a run has been started in a folder."""
    return any((folder / name).exists() for name in (LAST, SPLIT, GIVEN_SETTINGS))
