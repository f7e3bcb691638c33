"""Names the files in a training run's folder. A run writes no others, and the data loaders skip these."""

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
MISTAKES = "mistakes.csv"
PREDICTIONS = "test_predictions.npz"
PLOTS = ("curves", "preview", "filters", "mistakes", "overlays", "confusion", "precision_recall", "scatter")
FILES: tuple[str, ...] = (LAST, BEST, ONNX, HISTORY, REPORT, RESULTS, SPLIT, OUT_OF_FOLD, SUSPECTS, DUPLICATES)
FILES += (MISTAKES, PREDICTIONS, *(f"{plot}.png" for plot in PLOTS))

MODEL_SUFFIXES = (".tipe", ".safetensors", ".bin", ".html", ".mjs", ".onnx", ".c")  # of the models that tipe writes

WORK = "unfinished"  # a subfolder for what a run needs only until it ends: its settings, features and folds
GIVEN_SETTINGS = f"{WORK}/settings.json"
REPLACEMENT = "replacement"  # the subfolder that a run under --overwrite writes to, until it is complete
COMPLETE_REPLACEMENT = "replacement-complete"  # that subfolder's name while its files are moved into place


def is_run(folder: Path) -> bool:
    """Return True if a training run has been started in a folder, whether or not it finished.

    Any of three files shows that: the last checkpoint, the saved data split, or the settings of an unfinished run.
    """
    return any((folder / name).exists() for name in (LAST, SPLIT, GIVEN_SETTINGS))
