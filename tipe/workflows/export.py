"""`tipe.export`: write a model in another format or precision, and try the result."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Dataset
from tipe.dataset.arrays import as_floats
from tipe.dataset.splitting import shuffled
from tipe.errors import ArgumentError, FormatError, ResultWarning
from tipe.evaluation import SHARES, TITLES, show
from tipe.formats import checkpoint
from tipe.graph import maps_under
from tipe.graph.preparation import TILE
from tipe.model import Model, feed_for
from tipe.network import Images, quantizing
from tipe.readers.options import ReadOptions
from tipe.runtime.session import Executable
from tipe.support.files import PathLike, as_path
from tipe.support.memory import show_bytes
from tipe.support.terminal import note
from tipe.tasks.feed import ImageFeed
from tipe.workflows.evaluate import as_data, as_model, unseen_part

CALIBRATION = 512  # training images
CALIBRATION_PIXELS, FEWEST = 2**25, 64  # there are fewer where they are large
BATCH = 16
NEGLIGIBLE = 0.005  # of a figure, however small its error
LARGE = 20 * 10**6  # bytes
TAUGHT = "`tipe train --pretrained small --teacher MODEL` teaches one of 6 MB to answer as it does"

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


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
    """Convert a model as `tipe export` does. `data` calibrates int8, and tests the file."""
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
    size, narrow = (batch_size or BATCH) if model.network.graph.batched else 1, model
    if precision in ("int8", "uint8") and not model.network.graph.is_quantized:
        if data is None and formats.needs_calibrating(suffix, precision):
            raise ArgumentError(f"--precision {precision} needs --data, to calibrate on")
        narrow = model if data is None else quantized(model, data.train, path)
    if suffix in formats.PROGRAMS:
        written, run = export_program(narrow, path, precision)
    else:
        is_plain = precision != "fp16" and not narrow.network.graph.is_quantized  # it has no layer to quantise
        options_of_file: dict[str, Any] = {"batch_size": batch_size, "external_data": external_data}
        formats.save(narrow, path, precision="fp32" if is_plain else precision, **options_of_file)
        written, run = Export(path, path.stat().st_size), None if narrow is model else partial(outputs_of, narrow)
    has_runtime = suffix == ".onnx" and importlib.util.find_spec("onnxruntime")
    if has_runtime:
        from tipe.formats.onnx import runtime

        run = runtime.runner(path)
    elif suffix == ".onnx":
        note("with onnxruntime installed, the file would be run and compared with the model")
    elif test and not run:
        note(f"a {suffix} file is not tried on --data; `tipe eval` measures it")
    elif precision == "int8" and narrow is model and not model.network.graph.is_quantized:
        note("without --data only the weights are narrowed, and what that costs is not measured")
    if suffix == ".bin" and (model.classes or model.network.graph.task):
        note("the classic format keeps neither the task, class names nor how pictures are prepared")
    if (size_of_model := written.flash or written.bytes) > LARGE and suffix in (".onnx", *formats.PROGRAMS):
        quarter = (
            ""
            if "int8" in precision or model.network.graph.is_quantized
            else "--precision int8 --data D quarters it; and "
        )
        note(f"the model has {show_bytes(size_of_model)}. {quarter}{TAUGHT}")
    return tried(written, model, run, test, size, precision) if run and (test or has_runtime) else written


def quantized(model: Model, train: Dataset, path: Path) -> Model:
    formats.check_finite(model, path)
    images = feed_of(model, train.subset(shuffled(len(train), 0, 0)[:CALIBRATION])).images
    most = max(FEWEST, CALIBRATION_PIXELS // math.prod(model.input_shape))
    images.data = images.data.subset(shuffled(len(images), 0, 0)[: min(most, CALIBRATION)])
    return Model.of(quantizing.quantized(model.network, images))


def outputs_of(model: Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = model.predict(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def export_program(model: Model, path: Path, precision: str) -> tuple[Export, Runner | None]:
    """It is tried by running the same calls on the same kernels, which tipe has compiled in."""
    from tipe.formats.c.exporter import footprint

    graph, program = model.network.graph, formats.write_program(model, path, precision)
    sizes, bound = {} if path.suffix.lower() in formats.WEB else footprint(program)._asdict(), Executable(program, 1)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        samples = zip(*(x[:, None] if graph.batched else x[None, None] for x in inputs), strict=True)
        results = [np.concatenate(parts) for parts in zip(*map(bound.run, samples), strict=True)][: len(graph.outputs)]
        return results if graph.batched else [result[0] for result in results]

    return Export(path, path.stat().st_size, **sizes), run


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


def tried(written: Export, model: Model, run_file: Runner, test: ImageFeed | None, size: int, precision: str) -> Export:
    graph, random = model.network.graph, np.random.default_rng(0)
    noise = [random.random((size, *shape) if graph.batched else shape, np.float32) for shape in graph.inputs.values()]
    difference = largest = 0.0
    firsts: list[np.ndarray] = []
    for inputs in ([x] for x in batches(test.images, size)) if test else [noise]:
        ours, theirs = outputs_of(model, inputs), run_file(inputs)
        for name, a, b in zip(graph.outputs, ours, theirs, strict=True):
            if maps_under(graph.nodes, name):  # boxes of like scores may change places, so the scores are compared
                a, b = a[..., 4], b[..., 4]
            difference, largest = np.maximum(difference, np.abs(a - b).max()), max(largest, np.abs(a).max())
        firsts.append(np.array([outputs[0].reshape(size, -1) for outputs in (ours, theirs)]))
    written = replace(written, difference=float(difference), largest=float(largest))
    if not test:
        return written
    before, after = (test.evaluation_of(outputs[: len(test)]) for outputs in np.concatenate(firsts, axis=1))
    name, lost = before.chief, before.score() - after.score()
    if (lost if name in SHARES else -lost) > max(NEGLIGIBLE * before.score(), before.error) or math.isnan(difference):
        suffix, change = written.path.suffix.lower(), " to ".join(show(name, e.score()) for e in (before, after))
        is_half = precision != "fp16" and "fp16" in formats.SUFFIXES[suffix]
        note(
            f"the export has harmed the model: its {TITLES.get(name, name)} goes from {change}, which is more than "
            f"noise. To keep it, give --precision {'fp16' if is_half else 'fp32'}",
            ResultWarning,
        )
    return replace(written, images=len(test), before=before.metrics, after=after.metrics)
