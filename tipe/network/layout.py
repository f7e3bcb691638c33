"""How a model's input relates to NCHW images."""

import math
from dataclasses import replace

import numpy as np

from tipe.data.arrays import as_batch
from tipe.data.dataset import Dataset
from tipe.errors import ShapeError
from tipe.graph import Graph, Shape
from tipe.graph.ends import layout_of
from tipe.graph.preparation import DIGIT_BOX, DIGIT_FIELD, Preparation

SMALLEST_PICTURE = 64  # pixels: flat targets of this many or more match an image's count by no accident
DIGIT, CLASSIC_DIGIT = (1, DIGIT_FIELD, DIGIT_FIELD), (1, 32, 32)


def image_shape(graph: Graph) -> Shape | None:
    """The (channels, height, width) that the first input stands for, if that is clear."""
    shape = next(iter(graph.inputs.values()))
    if len(shape) == 4 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) == 3:
        return (shape[2], *shape[:2]) if layout_of(graph) == "NHWC" else shape
    if len(shape) == 2:
        return (1, *shape)
    for channels in (1, 3):
        side = math.isqrt(math.prod(shape) // channels)
        if shape == (channels * side * side,):
            return (channels, side, side)
    return None


def guessed_preparation(graph: Graph, outputs: int) -> Preparation | None:
    """For a graph that states none, by its input and its classes."""
    if not (shape := image_shape(graph)):
        return None
    is_sized = shape == DIGIT or (graph.card.classic is not None and shape == CLASSIC_DIGIT)
    digit = is_sized and outputs == 10 and graph.classes in (None, tuple("0123456789"))
    return Preparation.of(shape, digit=digit, layout=layout_of(graph))


def preparation_for(graph: Graph, known: Preparation | None, data: Dataset) -> Preparation | None:
    """The preparation of a model that is trained on `data`. `known` is the one that it had before."""
    if len(data.shape) == 3 and len(next(iter(graph.inputs.values()))) == 1:  # only the data has the picture's sides
        known = Preparation.of(data.shape) if known is None or known.shape != data.shape else known
    if known and data.preparation and data.preparation.shape == known.shape:
        known = replace(data.preparation, layout=known.layout)
    elif known:
        known = replace(known, digit=False)
    return known and replace(known, digit=known.digit or (not known.scale and are_digits(data.read(slice(256)))))


def are_digits(images: np.ndarray) -> bool:
    """Whether nearly all are as MNIST's: light ink within its box, with the mass in the middle."""
    if images.shape[1:] not in [DIGIT, DIGIT[1:]]:
        return False
    fits, from_middle = np.ones(len(images), bool), np.arange(DIGIT_FIELD) - DIGIT_FIELD // 2
    for axis in (1, 2):
        ink = images.reshape(-1, *DIGIT[1:]).sum(axis, np.float64)
        fits &= (np.count_nonzero(ink, axis=1) <= DIGIT_BOX) & (abs(ink @ from_middle) < ink.sum(1))
    return bool(fits.mean() > 0.9)


def fitted(
    graph: Graph, name: str, images: np.ndarray, rows: slice = slice(None), picture: Preparation | None = None
) -> np.ndarray:
    """`images[rows]` as the input `name` takes them. Given its `picture`, NCHW images are laid out as that says."""
    wanted, found, batch = graph.inputs[name], images.shape[1:], images[rows]
    if picture and found == picture.shape and math.prod(found) == math.prod(wanted):
        return as_batch(batch.transpose(0, 2, 3, 1) if picture.layout == "NHWC" else batch).reshape(-1, *wanted)
    if found == wanted:
        return as_batch(batch)
    if (1, *found) == wanted and len(found) == 2:
        return as_batch(batch)[:, None]
    if graph.card.classic is not None and (found, wanted) == (DIGIT, CLASSIC_DIGIT):
        return as_batch(np.pad(batch, [(0, 0), (0, 0), (2, 2), (2, 2)]))  # as the original program fed MNIST
    if not graph.batched:
        raise ShapeError(f"the model's input {name!r} has no batch axis, and takes the shape {wanted}, not {found}")
    hint = ""
    if images.shape == wanted:
        hint = "; for one sample, add the batch axis with [None]"
    elif len(found) == 3 and (found[2], *found[:2]) == wanted:
        hint = "; the channels come first, so use .transpose(0, 3, 1, 2)"
    elif picture and len(found) == 3:
        hint = (
            f"; --image-size {picture.height}x{picture.width} (or data.load's image_size and channels) makes them fit"
        )
    sizes = ", ".join(map(str, wanted))
    raise ShapeError(f"the model's input {name!r} takes batches of shape (N, {sizes}), not {images.shape}{hint}")


def as_image_shape(image: Shape, layout: str, target: Shape) -> Shape | None:
    """A target's shape with three axes, in the image's layout, if it has the image's height and width."""
    if len(image) != 3:
        return None
    plane, count = image[:2] if layout == "NHWC" else image[1:], math.prod(target)
    pixels = math.prod(plane)
    picture = (*plane, count // pixels) if layout == "NHWC" else (count // pixels, *plane)
    is_flat = len(target) == 1 and pixels >= SMALLEST_PICTURE and count in (pixels, math.prod(image))
    return picture if pixels > 1 and (target in (picture, plane) or is_flat) else None
