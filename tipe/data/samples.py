"""Unlabelled input for a model: picture files, folders of them, and the images in data files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tipe.data.loading import picture_shape, read_file
from tipe.dataset import Dataset
from tipe.errors import DataError, ShapeError, instance
from tipe.model import Model
from tipe.model.layout import takes_digits
from tipe.readers.listing import is_picture, pictures_under
from tipe.support.files import PathLike, as_path, reading

PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM")


def prepare(model: Model, files: PathLike | Iterable[PathLike], *, digit: bool | None = None) -> np.ndarray:
    """Picture files as NCHW bytes, prepared as the model's training images were.

    For a model trained on MNIST, a drawing is inverted, cropped, scaled and centred; `digit` overrides that.
    """
    instance("model", model, Model, "a tipe.Model")
    names = [
        str(as_path(file))
        for file in (files if isinstance(files, Iterable) and not isinstance(files, str) else [files])
    ]
    return np.array(list(pictures(model, names, digit)), np.uint8).reshape(-1, *picture_shape(model))


def pictures(model: Model, files: list[str], digit: bool | None) -> Iterator[np.ndarray]:
    from tipe.readers.pictures import Preparation, in_parallel

    channels, height, width = picture_shape(model)
    digit = takes_digits(model._graph, model._output_size) if digit is None else digit
    return in_parallel(Preparation(channels, height, width, digit).read, files, "reading")


def samples(
    model: Model, paths: Iterable[PathLike], digit: bool | None
) -> Iterator[tuple[str, int | None, np.ndarray]]:
    """For each image: its file, its place there if the file holds many, and its pixels."""
    files = [file for path in map(as_path, paths) for file in files_of(path)]
    single = {file for file in files if holds_picture(file)}
    decoded = pictures(model, [file for file in files if file in single], digit) if single else iter([])
    for file in files:
        if file in single:
            yield file, None, next(decoded)
        else:
            yield from ((file, index, image) for index, image in enumerate(stored_images(model, file)))


def stored_images(model: Model, file: str) -> np.ndarray:
    from tipe.readers.pictures import Preparation

    parts = read_file(Path(file))
    images = (parts.get("test") or next(iter(parts.values()))).images
    try:
        model._images(Dataset(images[:1], [0]), slice(1))
    except ShapeError:
        channels, height, width = picture_shape(model)
        return Preparation(channels, height, width).apply_to_array(images, file)
    return images


def files_of(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    if not (files := pictures_under(path)):
        raise DataError(f"{path} holds no pictures")
    return files


def holds_picture(file: str) -> bool:
    if is_picture(file):
        return True
    with reading(file) as stream:
        return stream.read(4).startswith(PICTURE_STARTS)
