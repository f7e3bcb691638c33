"""Writes images and labels in each format that users bring."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

import tipe
from tipe import nn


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


def texture(random, side=64):
    """A grey picture that is like no other."""
    return np.asarray(Image.fromarray(random.integers(40, 200, (16, 16), np.uint8)).resize((side, side), Image.BICUBIC))


def write_backbone(path="backbone.tipe", side=32):
    """A random network of four stages, which stands for a pretrained one. Its padding lets it tell left from right."""
    stages = [[nn.Conv2d(width, 3, 2, 1), nn.ReLU()] for width in (12, 24, 32, 48)]
    tipe.save(tipe.Model([stages, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(7)], (3, side, side)), path)
    return path


def write_colours(root, each, classes=("red", "green", "blue"), noise=20, seed=0, side=32):
    """Class folders. With more `noise` in their colours, the classes overlap."""
    random = np.random.default_rng(seed)
    for channel, name in enumerate(classes):
        for number in range(each):
            colour = 110 + 50 * np.eye(3)[channel % 3] + random.normal(0, noise, 3)
            pixels = (colour + random.normal(0, 15, (side, side, 3))).clip(0, 255).astype(np.uint8)
            write_picture(f"{root}/{name}/{seed}-{number}.png", pixels)
    return root
