"""Predicts on files, for a task that takes each image whole; and writes images of what the network saw."""

import colorsys
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tipe.data.arrays import visible_bytes
from tipe.data.images.preparing import as_pil_image
from tipe.data.images.samples import Sample, samples
from tipe.errors import ArgumentError, ShapeError
from tipe.network import Images
from tipe.network.familiarity import familiarity_of
from tipe.network.insight import grad_cam
from tipe.support.chunks import ceil_div, chunks
from tipe.support.files import atomic_write, make_folder
from tipe.tasks.predictor import Predictor
from tipe.tasks.records import PredictOptions, Record

CHUNK = 256  # images that are read before they are run
SMALLEST_LIMIT = 1e-30  # of unfamiliarity, which is 0 if the training images' features are all alike
HUE_STEP = 0.618  # of a turn, from one class's hue to the next. The golden ratio keeps any number of them apart
HEAT_MAP_SIDE = 224  # pixels that a small image is enlarged to

RecordMaker = Callable[[Predictor, np.ndarray, PredictOptions], list[Record]]


def image_records(
    predictor: Predictor, files: Any, options: PredictOptions, make_records: RecordMaker
) -> Iterator[Record]:
    """Predict the images in `files` a chunk at a time, and return an iterator over a record for each.

    `files` is an image file, a video, a folder, a data file or a PIL image; or a list of these. A record is a dict, as
    `tipe predict --json` prints it. `make_records` is the task's function from a chunk's outputs to its records.
    """
    if options.out is not None:
        raise ArgumentError(f"--out is for masks and boxes, but the model's task is {predictor.task}; see --task")

    def fits_network(images: np.ndarray) -> bool:
        try:
            return bool(Images.of(predictor.network, images[:1]))  # making the view checks the image's shape
        except ShapeError:
            return False

    # Images are resized and converted for the network, but arrays in a data file that fit it are left as they are. The
    # lambda delays `image_preparation`, which raises for a network that does not take images.
    all_samples = samples(files, lambda: predictor.image_preparation(options.digit), fits_network)
    file_numbers = itertools.count(1)  # which keep the names of written images apart

    def records() -> Iterator[Record]:
        # Only images of one shape and type can be stacked into a batch.
        for _, alike in itertools.groupby(all_samples, lambda sample: (sample.image.shape, sample.image.dtype)):
            for chunk in chunks(alike, CHUNK):
                yield from chunk_records(predictor, chunk, options, make_records, file_numbers)

    return records()


def chunk_records(
    predictor: Predictor,
    chunk: list[Sample],
    options: PredictOptions,
    make_records: RecordMaker,
    file_numbers: Iterator[int],
) -> Iterator[Record]:
    """Yield the records of samples of one shape, and write any images of them that the options ask for.

    A record is a dict with a sample's file and prediction. Its "unfamiliarity" is how unlike the training images it
    is, and above 1 it is marked "unfamiliar".

    Args:
        predictor: The network, with the meaning of its output.
        chunk: The prepared images, each with the file that it came from.
        options: Its `save_inputs` and `explain` are folders for the inputs and their Grad-CAM maps, or None.
        make_records: The task's function from the network's outputs to records.
        file_numbers: A counter that all the chunks share, which keeps the names of written files apart.
    """
    images = Images.of(predictor.network, np.stack([sample.image for sample in chunk]))
    outputs, scores = outputs_and_unfamiliarity(predictor, images)
    records = make_records(predictor, outputs, options)
    if options.explain:
        heats = grad_cam(predictor.network.engine, predictor.outputs_to_explain(outputs), images)
    for row, (sample, record) in enumerate(zip(chunk, records, strict=True)):
        if scores:
            record["unfamiliarity"] = scores[row]
        if scores and scores[row] > 1:
            record["unfamiliar"] = True
        if options.save_inputs or options.explain:
            name = f"{next(file_numbers)}-{Path(sample.file or 'image').stem[:50]}.png"
        if options.save_inputs:
            write_image(sample.image, options.save_inputs / name)
        if options.explain:
            write_image(heat_map(sample.image, heats[row]), options.explain / name)
            record["explanation"] = str(options.explain / name)
        yield sample.source | record  # `source` is a dict that says where the image came from


def outputs_and_unfamiliarity(predictor: Predictor, images: Images) -> tuple[np.ndarray, list[float] | None]:
    """Return a flat row of outputs for each image, and how unlike it is to those that the model was trained on.

    Training may store an outlier detector in the model, which gives each embedding a distance from the training images'
    embeddings, and a limit for it. The score is the one over the other. Without a detector there is none.
    """
    network = predictor.network
    count = len(images)
    known = familiarity_of(network)
    if not known:
        return network.first_output(count, images.read), None
    features_name, familiarity = known
    outputs, features = network.outputs((network.graph.outputs[0], features_name), count, images.read)
    distances = familiarity.distances(features.reshape(count, -1))
    return outputs.reshape(count, -1), (distances / max(familiarity.limit, SMALLEST_LIMIT)).tolist()


def write_image(image: np.ndarray, path: Path) -> None:
    """Write one CHW image of any type as a PNG file."""
    make_folder(path.parent)
    with atomic_write(path) as file:
        as_pil_image(visible_bytes(image)).save(file, "PNG")


def heat_map(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Return a CHW image as RGB bytes, enlarged and dimmed, and tinted from red to yellow where `heat` nears 1.

    `heat` is a 2-D map from 0 to 1 of any size, such as Grad-CAM's, which is stretched over the image.
    """
    _, height, width = image.shape
    zoom = ceil_div(HEAT_MAP_SIDE, max(height, width))
    size = (zoom * width, zoom * height)
    enlarged = as_pil_image(visible_bytes(image)).convert("RGB").resize(size, Image.Resampling.NEAREST)
    heat = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    colour = 255 * np.dstack([np.ones_like(heat), (2 * heat - 1).clip(0), np.zeros_like(heat)])
    blended = 0.75 * np.asarray(enlarged, np.float32) * (1 - 0.5 * heat) + 0.5 * heat * colour
    return blended.astype(np.uint8).transpose(2, 0, 1)


def class_colour(number: int, saturation: float) -> tuple[int, ...]:
    """Return the RGB bytes that the class of that number is drawn in."""
    hue = (0.08 + HUE_STEP * number) % 1  # from orange, in golden-ratio steps that keep hues apart
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(hue, saturation, 1))


def unique_stem(sample: Sample, taken: set[str]) -> str:
    """Return the start of the names of a sample's output files, and add it to `taken`. A repeated one is numbered."""
    # `index` is the frame, page or row in a file of many images.
    stem = Path(sample.file or "image").stem[:100] + ("" if sample.index is None else f"_{sample.index}")
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    name = next(name for name in candidates if name.casefold() not in taken)
    taken.add(name.casefold())  # some file systems ignore case
    return name
