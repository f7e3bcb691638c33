"""Tells what a file of arrays is, and hands it to its reader."""

from pathlib import Path

from tipe.errors import DataError
from tipe.readers import cifar, idx, npz, table
from tipe.readers.parts import Part
from tipe.readers.streams import unpacked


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
