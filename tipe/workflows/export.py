"""`tipe.export`: write a model in another format or precision, and try the result."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Dataset
from tipe.dataset.arrays import as_floats
from tipe.dataset.splitting import shuffled
from tipe.errors import ArgumentError, FormatError
from tipe.formats import checkpoint
from tipe.graph.ends import unit_nodes
from tipe.graph.preparation import TILE
from tipe.model import Model, feed_for
from tipe.network import Images
from tipe.readers.options import ReadOptions
from tipe.runtime.int8 import Int8Lowering, calibrated
from tipe.runtime.session import Executable
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import note
from tipe.tasks.feed import ImageFeed
from tipe.workflows.evaluate import as_data, as_model, unseen_part

CALIBRATION = 512  # training images
BATCH = 32


@dataclass(frozen=True)
class Export:
    """What `tipe.export` wrote. The rest is there if the result could be tried, on `images` or on noise."""

    path: Path
    bytes: int
    images: int | None = None
    difference: float | None = None  # the largest between the file's outputs and the model's
    largest: float | None = None  # of the model's outputs
    before: dict[str, float] | None = None  # the task's metrics, of the model
    after: dict[str, float] | None = None  # and of the file
    flash: int | None = None  # bytes of a C file's constants
    ram: int | None = None  # and of its arena


def export(
    model: Model | PathLike,
    path: PathLike,
    *,
    precision: str = "fp32",
    data: Any = None,
    image_size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    external_data: bool = False,
    skip_unreadable: bool = False,
) -> Export:
    """Convert a model as `tipe export` does. `data` calibrates 8-bit ONNX and C, and tests the file."""
    options, model, path = ReadOptions.among(locals()), as_model(model), as_path(path)
    suffix = formats.checked_suffix(path, precision, batch_size, external_data)
    if suffix == ".tipe" and path.is_file() and holds_run(path):
        raise ArgumentError(f"{path} holds a run, which could no longer be resumed; choose another name")
    if image_size is not None and model.preparation and model.preparation.resize == TILE:  # as in training
        model, options = model.with_image_size(image_size), replace(options, image_size=None)
    elif image_size is not None and data is None:
        note("--image-size resizes the images of --data; the model keeps its size")
    data = None if data is None else as_data(data, options, model)
    test = data and feed_of(model, unseen_part(data, model)[1])  # refuses wrong data before anything is written
    size, calibration = (batch_size or BATCH) if model.network.graph.batched else 1, None
    if formats.needs_calibrating(suffix, precision):
        if data is None:
            raise ArgumentError(f"--precision {precision} needs --data, to calibrate on")
        sample = data.train.subset(shuffled(len(data.train), 0, 0)[:CALIBRATION])
        calibration = feed_of(model, sample).images
    if suffix in formats.PROGRAMS:
        return export_program(model, path, precision, calibration, test)
    if calibration:
        from tipe.formats.onnx import exporter, runtime

        spared = unit_nodes(model.network.graph)
        proto = runtime.quantize(exporter.convert(model, batch_size), batches(calibration, size), precision, spared)
        exporter.write(path, proto, external_data)
    else:
        formats.save(model, path, batch_size=batch_size, precision=precision, external_data=external_data)
    written = Export(path, path.stat().st_size)
    if suffix == ".onnx" and importlib.util.find_spec("onnxruntime"):
        from tipe.formats.onnx import runtime

        return tried(written, model, runtime.runner(path), test, size)
    if test and suffix != ".onnx":
        note(f"a {suffix} file is not tried on --data; `tipe eval` measures it")
    if suffix == ".onnx":
        note("with onnxruntime installed, the file would be run and compared with the model")
    elif suffix == ".bin" and (model.classes or model.network.graph.task):
        note("the classic format keeps neither the task, class names nor how pictures are prepared")
    return written


def export_program(
    model: Model, path: Path, precision: str, calibration: Images | None, test: ImageFeed | None
) -> Export:
    """It is tried by running the same calls on the same kernels, which tipe has compiled in."""
    from tipe.formats.c.exporter import footprint

    graph, engine, lowering = model.network.graph, model.network.engine, None
    if calibration:
        formats.check_finite(model, path)
        ranges = calibrated(engine, (calibration[start : start + 16] for start in range(0, len(calibration.data), 16)))
        lowering = Int8Lowering(graph, engine.shapes, ranges, unit_nodes(graph))
    program = formats.write_program(model, path, precision, lowering)
    sizes = {} if path.suffix.lower() in formats.WEB else footprint(program)._asdict()
    written, bound = Export(path, path.stat().st_size, **sizes), Executable(program, 1)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        samples = zip(*(x[:, None] if graph.batched else x[None, None] for x in inputs), strict=True)
        results = [np.concatenate(parts) for parts in zip(*map(bound.run, samples), strict=True)][: len(graph.outputs)]
        return results if graph.batched else [result[0] for result in results]

    return tried(written, model, run, test, BATCH if graph.batched else 1) if test else written


def holds_run(path: Path) -> bool:
    try:
        return checkpoint.read(path).run is not None
    except FormatError:
        return False


def feed_of(model: Model, data: Dataset) -> ImageFeed:
    return feed_for(model.network, data).for_export()


def batches(images: Images, size: int) -> Iterator[np.ndarray]:
    """The images as an ONNX file takes them. The last batch is filled up from the start."""
    count = len(images.data)
    for start in range(0, count, size):
        batch = as_floats(images[np.arange(start, start + size) % count])
        yield batch if images.graph.batched else batch[0]


def tried(
    written: Export, model: Model, run_file: Callable[..., list[np.ndarray]], test: ImageFeed | None, size: int
) -> Export:
    graph, random = model.network.graph, np.random.default_rng(0)
    noise = [random.random((size, *shape) if graph.batched else shape, np.float32) for shape in graph.inputs.values()]
    difference = largest = 0.0
    firsts: list[np.ndarray] = []
    for inputs in ([x] for x in batches(test.images, size)) if test else [noise]:
        ours, theirs = model.predict(*inputs), run_file(inputs)
        ours = ours if isinstance(ours, tuple) else (ours,)
        for a, b in zip(ours, theirs, strict=True):
            difference, largest = np.maximum(difference, np.abs(a - b).max()), max(largest, np.abs(a).max())
        firsts.append(np.array([outputs[0].reshape(size, -1) for outputs in (ours, theirs)]))
    written = replace(written, difference=float(difference), largest=float(largest))
    if not test:
        return written
    before, after = (test.metrics(outputs[: len(test)]) for outputs in np.concatenate(firsts, axis=1))
    return replace(written, images=len(test), before=before, after=after)
