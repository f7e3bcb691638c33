"""`tipe.inspect`."""

from tipe import formats
from tipe.formats.inspection import Inspection
from tipe.support.files import PathLike
from tipe.training.state import read_run


def inspect(path: PathLike) -> Inspection:
    """Look inside a model file, even one that cannot be imported. Checksums are verified."""
    found = formats.inspect(path)
    if found.run is not None:
        settings, progress = read_run(found.run, path)
        figures = {"epoch": progress.epoch, "best_epoch": progress.best_epoch(), "history": progress.rows()}
        found.run = {**vars(progress), **figures, "settings": settings.to_json()}
    return found
