"""Records for files, from a task that takes each picture whole; and pictures of what the network saw."""

import colorsys
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from tipe.support.files import make_folder, replacing
from tipe.tasks.records import PredictOptions, Record

if TYPE_CHECKING:
    from tipe.tasks.base import Task

CHUNK = 256  # images that are read before they are run
GOLDEN = 0.618  # of a turn, from one class's hue to the next
OVERLAY_SIDE = 224


def image_records(task: "Task", files: Any, options: PredictOptions) -> Iterator[Record]:
    if options.out is not None:
        raise ArgumentError(f"--out is for masks and boxes, but the model's task is {task.name}; see --task")

    def fits(images: np.ndarray) -> bool:
        try:
            return bool(Images.of(task.network, images[:1]))
        except ShapeError:
            return False

    found, numbers = samples(files, lambda: task.pictures_for(task.network, options.digit), fits), itertools.count(1)
    alike = (group for _, group in itertools.groupby(found, lambda sample: (sample.image.shape, sample.image.dtype)))
    return (
        r for group in alike for chunk in chunks(group, CHUNK) for r in chunk_records(task, chunk, options, numbers)
    )


def chunk_records(
    task: "Task", chunk: list[Sample], options: PredictOptions, numbers: Iterator[int]
) -> Iterator[Record]:
    images = Images.of(task.network, np.stack([sample.image for sample in chunk]))
    familiar = familiarity_of(task.network)
    names = (task.graph.outputs[0], familiar[0]) if familiar else task.graph.outputs[:1]
    outputs, *features = (
        found.reshape(len(chunk), -1) for found in task.network.outputs(names, len(chunk), images.read)
    )
    records = task.records(outputs, options)
    if familiar:
        for record, distance in zip(records, familiar[1].distances(features[0]).tolist(), strict=True):
            if distance > familiar[1].limit:
                record["unfamiliar"] = True
    maps = grad_cam(task.network.engine, task.chosen(outputs), images) if options.explain else outputs
    for sample, heat, record in zip(chunk, maps, records, strict=True):
        if options.save_inputs or options.explain:
            name = f"{next(numbers)}-{Path(sample.file or 'picture').stem[:50]}.png"
        if options.save_inputs:
            write_image(sample.image, options.save_inputs / name)
        if options.explain:
            write_image(heat_map(sample.image, heat), options.explain / name)
            record["explanation"] = str(options.explain / name)
        yield sample.source | record


def write_image(image: np.ndarray, path: Path) -> None:
    """One CHW image, of any type, as a PNG file."""
    make_folder(path.parent)
    with replacing(path) as file:
        as_pil_image(visible_bytes(image)).save(file, "PNG")


def heat_map(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A CHW image as RGB bytes that are large enough to look at, dimmed, and red to yellow where `heat` is high."""
    pixels = visible_bytes(image)
    size = tuple(side * ceil_div(OVERLAY_SIDE, max(image.shape[1:])) for side in image.shape[:0:-1])
    picture = np.asarray(as_pil_image(pixels).convert("RGB").resize(size, Image.Resampling.NEAREST), np.float32)
    heat = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    colour = 255 * np.dstack([np.ones_like(heat), (2 * heat - 1).clip(0), np.zeros_like(heat)])
    return (0.75 * picture * (1 - 0.5 * heat) + 0.5 * heat * colour).astype(np.uint8).transpose(2, 0, 1)


def class_colour(number: int, saturation: float) -> tuple[int, ...]:
    """RGB bytes."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb((0.08 + GOLDEN * number) % 1, saturation, 1))


def unique_stem(sample: Sample, taken: set[str]) -> str:
    """For the files that are written about it. Pictures of the same name are numbered, and `taken` remembers them."""
    stem = Path(sample.file or "picture").stem[:100] + ("" if sample.index is None else f"_{sample.index}")
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name.casefold() not in taken)
    taken.add(name.casefold())
    return name
