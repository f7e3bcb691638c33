"""Tells what a source is, and hands it to its reader."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tipe.data import downloads
from tipe.errors import DataError, FileError, ShapeError, instance, suggest, whole
from tipe.model import Model
from tipe.model.layout import image_shape, takes_digits
from tipe.nn.symbol import pair
from tipe.readers import cifar, idx, npz, table
from tipe.readers.listing import entries, has_pictures, is_picture
from tipe.readers.parts import PART_NAMES, Data, Part, assemble, nchw, part_named
from tipe.readers.streams import GZIP, unpacked
from tipe.support.files import PathLike, as_path, named_errors, reading

SAMPLE = "mnist-sample"
NAMES = (*downloads.SOURCES, SAMPLE)
TABLES = (".csv", ".csv.gz", ".tsv", ".npz")


def load(
    source: PathLike | tuple[Any, Any],
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    model: Model | None = None,
    seed: int = 0,
) -> Data:
    """Read a folder of pictures, IDX, CSV, .npz or CIFAR-10 files, (images, labels), or one of `NAMES`.

    Only a name that is not also a path is ever downloaded. Images are brought to `image_size` and
    `channels`; picture files are prepared as `model` takes them, if one is given. `seed` decides the
    fifth that is held out of a source that has no test part.
    """
    instance("model", model, Model | None, "a tipe.Model")
    digit = model is not None and takes_digits(model._graph, model._output_size)
    return load_for(source, image_size, channels, model, digit, seed)


def load_for(
    source: Any, image_size: Any, channels: int | None, model: Model | None, digit: bool, seed: int = 0
) -> Data:
    size = None if image_size is None else pair("image_size", image_size)
    channels = None if channels is None else whole("channels", channels)
    if isinstance(source, tuple | list) and len(source) == 2:
        parts = {"train": Part("the data", nchw(source[0], "the data"), source[1])}
    elif isinstance(found := read(source), Path):
        from tipe.data import folders

        if model is not None:
            depth, height, width = picture_shape(model)
            channels, size = channels or depth, size or (height, width)
        return assemble(folders.read(found, size, channels, digit), seed)
    else:
        parts = found
    if size or channels:
        from tipe.readers.pictures import Preparation

        for name, part in parts.items():
            depth = channels or (picture_shape(model)[0] if model else part.images.shape[1])
            height, width = size or part.images.shape[2:]
            images = Preparation(depth, height, width).apply_to_array(part.images, part.source)
            parts[name] = replace(part, images=images)
    return assemble(parts, seed)


def holds_data(source: str) -> bool:
    """Whether a name stands for a data set rather than a model."""
    path = as_path(source)
    if not os.path.isfile(path):
        return path.suffix.lower() not in (".tipe", ".onnx", ".bin")
    with reading(path) as file:
        start = file.read(4)
    named = path.name.lower().endswith((*table.SUFFIXES, ".npz")) or cifar.NAME.fullmatch(path.name)
    return bool(named) or start.startswith(GZIP) or idx.recognises(start)


def picture_shape(model: Model) -> tuple[int, ...]:
    """The channels, height and width of the pictures that a model takes."""
    shapes = list(model._graph.inputs.values())
    shape = shapes[0] if model._graph.batched or len(shapes[0]) < 4 else shapes[0][1:]
    if len(shapes) > 1 or not (picture := image_shape(shape)):
        raise ShapeError(f"the model does not take pictures: its input has the shape {model.input_shape}")
    return picture


def read(source: Any) -> dict[str, Part] | Path:
    """The parts of a set that is stored as arrays, or else the folder whose sub-folders hold its pictures."""
    path = as_path(source)
    with named_errors("read", path):
        if path.is_dir():
            return read_folder(path)
        if path.exists():
            return read_file(path)
        siblings = entries(path.parent) if path.parent.is_dir() else ([], [])
    if source in NAMES:
        folder = Path(__file__).with_name(SAMPLE) if source == SAMPLE else downloads.fetch(source)
        return read_file(folder / min(downloads.SOURCES[source].files)) if source == "cifar10" else read_folder(folder)
    sets = idx.sets_among([path.with_name(name) for name in siblings[1]]) if path.name else {}
    if path.name in sets:
        return idx.read_set(sets[path.name])
    nearby = [str(folder) for folder in siblings[0]]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, [*NAMES, *nearby])}")


def read_file(path: Path) -> dict[str, Part]:
    if cifar.NAME.fullmatch(path.name):
        return cifar.read_files([path])
    with unpacked(path) as file:
        start = file.read(512)
    if start.startswith(b"PK"):
        return npz.read(path)
    if idx.recognises(start):
        return {"train": idx.read(path, idx.labels_of(path))}
    if start[257:262] == b"ustar":
        return cifar.read_archive(path)
    if path.name.lower().endswith(table.SUFFIXES):
        return {"train": table.read(path)}
    raise DataError(f"{path} is not a data file: expected IDX, .npz, .csv, CIFAR-10, or a folder of pictures")


def read_folder(folder: Path) -> dict[str, Part] | Path:
    children, names = entries(folder)
    files = [folder / name for name in names]
    if sets := idx.sets_among(files):
        if len(sets) > 1 and "" not in sets:
            choices = ", ".join(str(folder / prefix) for prefix in sets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        return idx.read_set(sets[min(sets)])
    if batches := [file for file in files if cifar.NAME.fullmatch(file.name)]:
        return cifar.read_files(batches)
    if any(name.lower().endswith(TABLES) for name in names) and not any(map(has_pictures, children)):
        return read_tables(folder, files)
    # One level down is where torchvision (MNIST/raw) and unpacked archives put things.
    inner = [child for child in children if child.name == "raw"] or children
    if len(inner) == 1 and inner[0].name.lower() not in PART_NAMES and not any(map(is_picture, entries(inner[0])[1])):
        return read_folder(inner[0])
    return folder


def read_tables(folder: Path, files: list[Path]) -> dict[str, Part] | Path:
    """Files such as train.csv and test.csv, or a folder's only CSV or .npz file."""
    tables = [file for file in files if file.name.lower().endswith(TABLES)]
    named: dict[str, Path] = {}
    for file in tables:
        if (part := part_named(file.name)) and named.setdefault(part, file) != file:
            raise DataError(f"{folder} holds both {named[part].name} and {file.name}; name one of them")
    if len(tables) == 1:
        return read_file(tables[0])
    return {name: next(iter(read_file(file).values())) for name, file in named.items()} or folder
