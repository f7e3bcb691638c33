"""How a model's input relates to NCHW images."""

import math

import numpy as np

from tipe.dataset import as_batch
from tipe.errors import ShapeError
from tipe.graph import Graph, Shape

CLASSIC = "classic.initialisation"  # metadata that marks a model as having come from a 1013 file
PREPARATION = "preparation"  # metadata: "digit" if the model was trained on images laid out as MNIST's, or "plain"


def channels_last(shape: Shape) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] not in (1, 3, 4)


def image_shape(shape: Shape) -> Shape | None:
    """The (channels, height, width) that an input of this shape stands for, if that is clear."""
    if len(shape) == 3:
        return (shape[2], *shape[:2]) if channels_last(shape) else shape
    if len(shape) == 2:
        return (1, *shape)
    for channels in (1, 3):
        side = math.isqrt(math.prod(shape) // channels)
        if shape == (channels * side * side,):
            return (channels, side, side)
    return None


def preparation_of(images: np.ndarray) -> str:
    """Gives "digit" if nearly all are 28x28, with light ink in a box of 20 pixels and its mass in the middle."""
    if images.shape[1:] not in [(1, 28, 28), (28, 28)]:
        return "plain"
    fits = np.ones(len(images), bool)
    for axis in (1, 2):
        ink = images.reshape(-1, 28, 28).sum(axis, np.float64)
        fits &= (np.count_nonzero(ink, axis=1) <= 20) & (abs(ink @ (np.arange(28) - 14)) < ink.sum(1))
    return "digit" if fits.mean() > 0.9 else "plain"


def takes_digits(graph: Graph, outputs: int) -> bool:
    """Whether drawings must be laid out as MNIST's. A model that does not say is judged by its input and classes."""
    if PREPARATION in graph.metadata:
        return graph.metadata[PREPARATION] == "digit"
    shape = image_shape(next(iter(graph.inputs.values())))
    sized = shape == (1, 28, 28) or (CLASSIC in graph.metadata and shape == (1, 32, 32))
    return sized and outputs == 10 and graph.classes in (None, tuple("0123456789"))


def fitted(
    graph: Graph, name: str, images: np.ndarray, rows: slice = slice(None), from_nchw: bool = False
) -> np.ndarray:
    """`images[rows]` as the input `name` takes them. With `from_nchw`, they may be flattened or transposed."""
    wanted, found, batch = graph.inputs[name], images.shape[1:], images[rows]
    if found == wanted:
        return as_batch(batch)
    if from_nchw and len(found) == 3:
        if channels_last(wanted) and image_shape(wanted) == found:
            return as_batch(batch.transpose(0, 2, 3, 1))
        if wanted in [(math.prod(found),), (1, *found)] or (1, *wanted) == found:
            return as_batch(batch).reshape(-1, *wanted)
    if (1, *found) == wanted and len(found) == 2:
        return as_batch(batch)[:, None]
    if CLASSIC in graph.metadata and (found, wanted) == ((1, 28, 28), (1, 32, 32)):
        return as_batch(np.pad(batch, [(0, 0), (0, 0), (2, 2), (2, 2)]))  # as the original program fed MNIST
    if not graph.batched:
        raise ShapeError(f"the model's input {name!r} has no batch axis, and takes the shape {wanted}, not {found}")
    hint = ""
    if images.shape == wanted:
        hint = "; for one sample, add the batch axis with [None]"
    elif len(found) == 3 and (found[2], *found[:2]) == wanted:
        hint = "; the channels come first, so use .transpose(0, 3, 1, 2)"
    elif from_nchw and len(found) == 3 and (picture := image_shape(wanted)):
        hint = f"; --image-size {picture[1]}x{picture[2]} (or data.load's image_size and channels) makes them fit"
    sizes = ", ".join(map(str, wanted))
    raise ShapeError(f"the model's input {name!r} takes batches of shape (N, {sizes}), not {images.shape}{hint}")
