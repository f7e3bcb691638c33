"""Relates a model's input, which may be channels-last or flat, to the NCHW images that data sets hold.

A *preparation* says how an image becomes the input: its size, its channels and its layout ("NCHW" or "NHWC"). Its flag
`digit` says that a drawing is cropped and centred as MNIST's digits are.
A *classic* model comes from a file of the original program, which padded MNIST's 28x28 images to 32x32.
"""

import math
from dataclasses import replace

import numpy as np

from tipe.data.arrays import FEWEST_FLAT_PIXELS, as_batch
from tipe.data.dataset import Dataset
from tipe.errors import ShapeError
from tipe.graph import Graph, Shape
from tipe.graph.ends import layout_of
from tipe.graph.preparation import DIGIT_BOX, DIGIT_FIELD, Preparation

MNIST_SHAPE = (1, DIGIT_FIELD, DIGIT_FIELD)
PADDED_MNIST_SHAPE = (1, 32, 32)
DIGIT_SAMPLE_SIZE = 256  # images that are examined to decide whether a data set is like MNIST
DIGIT_SHARE = 0.9  # more than this share of them must look like MNIST's


def image_shape(graph: Graph) -> Shape | None:
    """Return the (channels, height, width) of the image that the graph's first input takes, or None if it is unclear.

    A flat input is taken for a square image of 1 or 3 channels, if its length allows that.
    The graph's shapes leave out the batch axis, but an input may still have an extra first axis of size 1.
    """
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


def guessed_preparation(graph: Graph, output_size: int) -> Preparation | None:
    """Guess the preparation of a graph that stores none. Return None if its input does not look like an image.

    A graph with MNIST's input size and ten outputs, which are unnamed or named 0 to 9, is taken to read digits.
    A preparation says how an image is resized and laid out to become the input. Its flag `digit` makes it also crop and
    centre a drawing as MNIST's digits are. `output_size` is the number of values in the graph's first output.
    """
    shape = image_shape(graph)
    if not shape:
        return None
    # A classic model was read from the file format of tipe's predecessor, a C program that padded MNIST to 32x32.
    is_classic = graph.card.classic is not None
    has_digit_size = shape == MNIST_SHAPE or (is_classic and shape == PADDED_MNIST_SHAPE)
    has_digit_classes = output_size == 10 and graph.classes in (None, tuple("0123456789"))
    return Preparation.of(shape, digit=has_digit_size and has_digit_classes, layout=layout_of(graph))


def preparation_for(graph: Graph, previous: Preparation | None, data: Dataset) -> Preparation | None:
    """Return the preparation that a model should store once it trains on `data`, given its `previous` one.

    A preparation says how an image is resized and laid out to become the input. Its flag `digit` makes it also crop and
    centre a drawing as MNIST's digits are.

    The data set's own preparation replaces the model's if both give images of one shape, but the layout (NCHW or NHWC)
    stays the model's. `digit` is turned on if the first images look like MNIST's. The result is None for a model that
    does not take images.
    """
    preparation = previous
    has_flat_input = len(next(iter(graph.inputs.values()))) == 1
    if len(data.shape) == 3 and has_flat_input and (previous is None or previous.shape != data.shape):
        preparation = Preparation.of(data.shape)  # only the data has the image's height and width
    if preparation is None:
        return None
    if data.preparation and data.preparation.shape == preparation.shape:
        preparation = replace(data.preparation, layout=preparation.layout)
    else:
        preparation = replace(preparation, digit=False)
    # `scale` is the range of pixel values of images with over 8 bits. Such images cannot be MNIST's.
    if preparation.digit or preparation.scale:
        return preparation
    return replace(preparation, digit=are_digits(data.read(slice(DIGIT_SAMPLE_SIZE))))


def are_digits(images: np.ndarray) -> bool:
    """Return True if nearly all of the `images` look like MNIST's.

    Such an image is 28x28 and grey. Its light ink fits MNIST's box of 20x20 pixels, and its centre of mass is within a
    pixel of the middle.
    """
    if images.shape[1:] not in [MNIST_SHAPE, MNIST_SHAPE[1:]]:
        return False
    is_like_mnist = np.ones(len(images), bool)
    offsets_from_middle = np.arange(DIGIT_FIELD) - DIGIT_FIELD // 2
    for axis in (1, 2):
        ink_by_line = images.reshape(-1, *MNIST_SHAPE[1:]).sum(axis, np.float64)
        fits_box = np.count_nonzero(ink_by_line, axis=1) <= DIGIT_BOX
        is_centred = abs(ink_by_line @ offsets_from_middle) < ink_by_line.sum(1)
        is_like_mnist &= fits_box & is_centred
    return bool(is_like_mnist.mean() > DIGIT_SHARE)


def as_input_batch(
    graph: Graph, name: str, images: np.ndarray, rows: slice = slice(None), preparation: Preparation | None = None
) -> np.ndarray:
    """Return `images[rows]` as a batch in the shape that one of the graph's inputs takes. Nothing is resized.

    Args:
        graph: The graph that will take the batch.
        name: The name of its input.
        images: Samples along the first axis. Grey images may lack their channel axis.
        rows: The samples to take.
        preparation: The model's description of its images: their (channels, height, width) and the input's layout.
            If it is given, NCHW images of that shape are transposed or flattened to fit.

    Raises:
        ShapeError: If the images do not fit the input.
    """
    input_shape = graph.inputs[name]
    sample_shape = images.shape[1:]
    batch = images[rows]
    if preparation and sample_shape == preparation.shape and math.prod(sample_shape) == math.prod(input_shape):
        if preparation.layout == "NHWC":
            batch = batch.transpose(0, 2, 3, 1)
        return as_batch(batch).reshape(-1, *input_shape)
    if sample_shape == input_shape:
        return as_batch(batch)
    if (1, *sample_shape) == input_shape and len(sample_shape) == 2:
        return as_batch(batch)[:, None]
    # The graph's metadata, `card`, has `classic` if the model was read from the file format of tipe's predecessor.
    # That C program padded MNIST's 28x28 images to 32x32.
    if graph.card.classic is not None and sample_shape == MNIST_SHAPE and input_shape == PADDED_MNIST_SHAPE:
        return as_batch(np.pad(batch, [(0, 0), (0, 0), (2, 2), (2, 2)]))
    if not graph.batched:
        raise ShapeError(
            f"the model's input {name!r} has no batch axis, and takes the shape {input_shape}, not {sample_shape}"
        )
    sizes = ", ".join(map(str, input_shape))
    hint = mismatch_hint(images.shape, input_shape, preparation)
    raise ShapeError(f"the model's input {name!r} takes batches of shape (N, {sizes}), not {images.shape}{hint}")


def mismatch_hint(batch_shape: Shape, input_shape: Shape, preparation: Preparation | None) -> str:
    """Return advice to append to the error for a batch that does not fit an input, or "" if there is none.

    `input_shape` is that of one sample. `preparation`, if the model takes images, has the size that it needs.
    """
    sample_shape = batch_shape[1:]
    if batch_shape == input_shape:
        return "; for one sample, add the batch axis with [None]"
    if len(sample_shape) == 3 and (sample_shape[2], *sample_shape[:2]) == input_shape:
        return "; the channels come first, so use .transpose(0, 3, 1, 2)"
    if preparation and len(sample_shape) == 3:
        size = f"{preparation.height}x{preparation.width}"
        return f"; --image-size {size} (or data.load's image_size and channels) makes them fit"
    return ""


def as_image_shape(image: Shape, layout: str, target: Shape) -> Shape | None:
    """Return a target's shape as that of an image, if it has the input image's height and width; or else None.

    The target may have three axes already, lack its channel axis, or be flat. For example, an image of (3, 32, 32) in
    "NCHW" and a target of (32, 32) or (1024,) give (1, 32, 32).

    Args:
        image: The shape of one input image.
        layout: "NCHW" or "NHWC", for both `image` and the result.
        target: The shape of one target.
    """
    if len(image) != 3:
        return None
    size = image[:2] if layout == "NHWC" else image[1:]
    pixel_count = math.prod(size)
    value_count = math.prod(target)
    channels = value_count // pixel_count
    as_image = (*size, channels) if layout == "NHWC" else (channels, *size)
    # A flat target is an image if it has a value for each pixel or input value, and too many for that to be chance.
    is_flat_image = (
        len(target) == 1 and pixel_count >= FEWEST_FLAT_PIXELS and value_count in (pixel_count, math.prod(image))
    )
    if pixel_count > 1 and (target in (as_image, size) or is_flat_image):
        return as_image
    return None
