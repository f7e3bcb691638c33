"""Writes images and labels in each format that users bring."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def write_idx(pattern, images, labels, pack=False):
    """`pattern` has places for "images" or "labels", and for the rank."""
    for kind, array in [("images", images[:, 0]), ("labels", labels)]:
        put(pattern.format(kind, array.ndim), gzip.compress(idx(array)) if pack else idx(array))


def csv_rows(images, labels):
    header = ["label", *(f"pixel{i}" for i in range(images[0].size))]
    return [header, *([str(label), *map(str, image.ravel())] for image, label in zip(images, labels, strict=True))]


def write_csv(path, rows, delimiter=",", newline="\n", start=""):
    put(path, (start + "".join(delimiter.join(row) + newline for row in rows)).encode())


def write_picture(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_folder(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_picture(f"{root}/{label}/{number}.png", image[0] if len(image) == 1 else image.transpose(1, 2, 0))
