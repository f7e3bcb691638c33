"""`tipe.inspect`, which looks inside a model file."""

from tipe import formats
from tipe.formats.inspection import Inspection
from tipe.support.files import PathLike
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
