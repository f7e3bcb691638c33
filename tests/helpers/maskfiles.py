"""Writes images with masks."""

import numpy as np
from PIL import Image

from tests.helpers.datafiles import write_picture


def shapes(number, height=40, width=56):
    """A noisy picture of a bright disc and a dark bar, and its mask of 0, 1 and 2."""
    random, (y, x) = np.random.default_rng(number), np.mgrid[:height, :width]
    mask = np.uint8(np.hypot(y - random.integers(10, height - 10), x - random.integers(20, width - 10)) < 9)
    mask[:, (left := random.integers(6)) : left + 6] = 2
    return np.uint8(np.take([120, 200, 40], mask) + random.integers(-30, 30, mask.shape)), mask


def write_set(mask_of=lambda mask: mask, names=("images/{}.png", "masks/{}.png"), count=6):
    for number in range(count):
        picture, mask = shapes(number, 40 + number)
        write_picture(f"set/{names[0].format(number)}", picture)
        write_picture(f"set/{names[1].format(number)}", mask_of(mask))
    return [shapes(number, 40 + number)[1] for number in range(count)]


def with_palette(numbers, colours):
    image = Image.fromarray(numbers)
    image.putpalette(np.resize(np.uint8(colours), (256, 3)).tobytes())
    return image


COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [255, 0, 0]])
