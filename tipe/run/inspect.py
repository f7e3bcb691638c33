"""`tipe.inspect`, which looks inside a model file, and the table that compares finished runs."""

from collections.abc import Sequence

from tipe import formats
from tipe.checkpoint import reporting_corruption
from tipe.errors import FileError
from tipe.evaluation import TableRow
from tipe.formats.inspection import Inspection
from tipe.run.config import SETTINGS
from tipe.run.folder import read_json
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import RESULTS
from tipe.training.state import read_run


def inspect(path: PathLike) -> Inspection:
    """Read a model file's graph, weights and metadata, even if it has ops that `tipe.load` cannot import.

    A .tipe file's checksums are verified.

    Args:
        path: A .tipe, ONNX, .safetensors or classic 1013 file.

    Returns:
        A read-only view of the file. For a training checkpoint, its `run` is a dict of the run's progress, which
        includes "step", "epoch", "best_epoch", "history" and "settings".

    Raises:
        FileError: The file cannot be read.
        FormatError: The file is corrupt, or is not a model file.

    Example:
        >>> tipe.save(tipe.Model([nn.Flatten(), nn.Dense(3)], (1, 8, 8)), "model.tipe")
        >>> inspection = tipe.inspect("model.tipe")
        >>> inspection.format, inspection.parameters
        ('tipe', 195)
        >>> inspection.inputs[0].shape
        ('batch', 1, 8, 8)
    """
    inspection = formats.inspect(path)
    if inspection.run is not None:
        # `formats.inspect` gives the stored JSON as it is. Parsing it checks it, and gives the values derived from it.
        settings, progress = read_run(inspection.run, path)
        inspection.run = {
            **vars(progress),
            "epoch": progress.epoch,
            "best_epoch": progress.best_epoch(),
            "history": progress.rows(),
            "settings": settings.to_json(),
        }
    return inspection


def compare_runs(folders: Sequence[PathLike]) -> list[TableRow]:
    """Return a table row for each finished run's folder, with its headline metric and the settings that differ.

    A setting gets a column only if the runs do not all have the same value. A run without that setting shows "-".
    """
    rows = []
    settings_by_run = []
    for folder in folders:
        row, settings = read_results(folder)
        rows.append(row)
        settings_by_run.append(settings)

    for name in SETTINGS:
        values = [settings.get(name) for settings in settings_by_run]
        if any(value != values[0] for value in values):
            for row, settings in zip(rows, settings_by_run, strict=True):
                row[name] = str(settings.get(name, "-"))
    return rows


def read_results(folder: PathLike) -> tuple[TableRow, dict[str, object]]:
    """Read the results.json in a finished run's folder.

    Returns:
        A table row with the run's headline metric (whose name is under "figure") and its numbers of test images and
        parameters; and the value of each of the run's settings, by name.
    """
    path = as_path(folder) / RESULTS
    if not path.is_file():
        raise FileError(f"{folder} has no {RESULTS}; only the folders of finished runs can be compared")
    with reporting_corruption(path):  # reports a missing key or a wrong type as a corrupt file
        results = read_json(path)
        headline = results["test"]["headline"]
        row = {
            "run": str(folder),
            "figure": str(headline["name"]),
            "value": headline["value"],
            "interval": headline["interval"],
            "baseline": headline["baseline"],
            "images": results["test"]["images"],
            "parameters": results["parameters"],
        }
        settings = {name: setting["value"] for name, setting in results["settings"].items()}
    return row, settings
