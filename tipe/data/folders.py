"""Folders of pictures, one for each class, decoded once into a memory-mapped cache."""

import contextlib
import functools
import hashlib
import os
import unicodedata
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tipe.data.cache import cache_folder
from tipe.errors import DataError
from tipe.graph.preparation import Preparation
from tipe.readers import pictures
from tipe.readers.listing import entries, is_picture, pictures_under
from tipe.readers.parts import Part, natural, part_named
from tipe.readers.pictures import in_parallel, measure
from tipe.support.files import named_errors, replacing

USUAL_SIDE = 64  # for pictures of mixed sizes, or larger than LARGEST_KEPT
LARGEST_KEPT = 128
REVISION = 2  # changes whenever the same files would be decoded differently

Recorder = Callable[[int, int, int], Preparation]  # makes the record, from the channels, height and width


def read(
    root: Path, size: tuple[int, int] | None, channels: int | None, record: Recorder, former: bool
) -> dict[str, Part]:
    found = {name: classes_in(folder) for name, folder in part_folders(root).items()}
    if not any(found.values()):
        raise DataError(
            f"{root} holds no data set: expected a sub-folder of pictures for each class, or IDX, CSV or CIFAR-10 files"
        )
    classes = sorted(found.get("train") or set().union(*found.values()), key=natural)
    for name, part in found.items():
        if unknown := sorted(part.keys() - classes):
            raise DataError(f"the {name} part of {root} has classes that the train part lacks: {unknown!r:.300}")
    files = [file for part in found.values() for name in classes for file in part.get(name, [])]
    cached, start, parts = decoded(root, files, size, channels, record, former), 0, {}
    for name, part in found.items():
        labels = np.repeat(np.arange(len(classes)), [len(part.get(label, [])) for label in classes])
        rows = slice(start, start := start + len(labels))
        images, keys = cached["pixels"][rows], None if former else np.array(cached["key"][rows])
        source, made = f"the {name} part of {root}", record(*images.shape[1:])
        parts[name] = Part(source, images, labels if part else None, classes, files[rows], keys, made)
    return parts


def part_folders(root: Path) -> dict[str, Path]:
    folders = entries(root)[0]
    parts = {
        part: folder for folder in sorted(folders, key=lambda f: -len(f.name)) if (part := part_named(folder.name))
    }
    if not any(entries(folder)[0] for folder in parts.values()):  # a class may well be called "train"
        return {"train": root}
    for folder in folders:
        if folder not in parts.values():
            warnings.warn(f"{folder} is left out, beside the folders for {' and '.join(parts)}", stacklevel=2)
    # Archives often unpack as train/train.
    return {p: f / f.name if entries(f) == ([f / f.name], []) else f for p, f in sorted(parts.items())}


def classes_in(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    children, names = entries(folder)
    for child in children:
        if files := pictures_under(child):
            classes.setdefault(unicodedata.normalize("NFC", child.name), []).extend(files)  # macOS decomposes names
        else:
            warnings.warn(f"{child} holds no pictures, so it is not a class", stacklevel=2)
    if classes and (loose := sum(map(is_picture, names))):
        warnings.warn(f"{loose:,} pictures in {folder} are in no class's folder, so they are left out", stacklevel=2)
    return classes


def decoded(
    root: Path, files: list[str], size: tuple[int, int] | None, channels: int | None, record: Recorder, former: bool
) -> np.ndarray:
    """Each file's `key` and `pixels`. The cache's name holds a hash of the files' names, lengths and times."""
    settings = (REVISION, str(root.resolve()), size, channels, record(1, 1, 1), former)
    request = hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]
    state = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError):  # it will be named when it is read
            facts = os.stat(file)
            state.update(ascii((file[len(str(root)) :], facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode())
        state.update(b"\n")
    path = cache_folder("folders") / f"{request}-{state.hexdigest()[:16]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):  # a cache that is missing or damaged is made again
        return np.load(path, mmap_mode="r")

    chosen = pictures.check(record(*chosen_shape(files, size, channels)))
    row = np.dtype([("key", "<u4"), ("pixels", "u1", chosen.shape)])
    read = functools.partial(pictures.read_with_key, chosen, former=former)
    with replacing(path) as cache:
        np.lib.format.write_array_header_1_0(
            cache, {"descr": row.descr, "fortran_order": False, "shape": (len(files),)}
        )
        cache.writelines(np.array(found, row).tobytes() for found in in_parallel(read, files, "decoding"))
    with named_errors("read", path):
        for stale in set(path.parent.glob(f"{request}-*.npy")) - {path}:
            stale.unlink(missing_ok=True)
        return np.load(path, mmap_mode="r")


def chosen_shape(files: list[str], size: tuple[int, int] | None, channels: int | None) -> tuple[int, int, int]:
    """Grey if every picture is, and of their own size if they share a small one."""
    if not size or not channels:
        kinds = set(in_parallel(measure, files, "measuring")) - {None}
        sizes = {sides for _, sides in kinds}
        channels = channels or (1 if all(grey for grey, _ in kinds) else 3)
        size = size or (min(sizes) if len(sizes) == 1 and max(min(sizes)) <= LARGEST_KEPT else (USUAL_SIDE,) * 2)
    return channels, size[0], size[1]
