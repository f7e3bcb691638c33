"""`tipe.export`: write a model in another format or precision, once it has been tried."""

import copy
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tipe import checkpoint, formats
from tipe.data import Data, Dataset
from tipe.data.arrays import as_floats
from tipe.data.options import ReadOptions
from tipe.data.splitting import shuffled
from tipe.errors import ArgumentError, DataError, FormatError, check_float
from tipe.evaluation import HIGHER_IS_BETTER, JACKKNIFE_FOLDS, PERCENT_METRICS, Evaluation, show, title_of
from tipe.formats.privacy import exported_card
from tipe.graph import detection_maps
from tipe.graph.preparation import TILE
from tipe.model import Model, feed_for
from tipe.network import Images, outliers
from tipe.run.evaluate import as_data, as_model, unseen_split
from tipe.runtime.session import Executable
from tipe.support import system
from tipe.support.files import PathLike, as_path, check_replaceable, named_errors
from tipe.support.memory import show_bytes
from tipe.support.terminal import note
from tipe.tasks.feed import ImageFeed

MOST_CALIBRATION_IMAGES = 512
FEWEST_CALIBRATION_IMAGES = 64
CALIBRATION_PIXELS = 2**25  # which bounds the number of large images
BATCH_SIZE = 16
MAX_DROP = 0.01  # one point of a score such as accuracy
ERROR_TOLERANCE = 3  # an error such as MAE may grow by this many times `max_drop` of its baseline
CLEAR = 2  # standard errors, from which a drop is not chance
LARGE_FILE = 20 * 10**6  # bytes
INTEGER_PRECISIONS = ("int8", "uint8")

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # runs a written file on a batch


@dataclass(frozen=True)
class Export:
    """What `tipe.export` wrote. A field is None if it does not apply, or if the file could not be tried.

    Attributes:
        path: The file.
        bytes: Its size.
        images: The number of test images that it was tried on; None if it was tried on noise.
        difference: The largest difference between the file's outputs and the model's.
        largest: The largest of the model's outputs, to compare `difference` with.
        before: The task's metrics, of the model.
        after: The same metrics, of the file.
        flash: The bytes of a C file's constants.
        ram: The bytes of a C file's working memory.
    """

    path: Path
    bytes: int
    images: int | None = None
    difference: float | None = None
    largest: float | None = None
    before: dict[str, float] | None = None
    after: dict[str, float] | None = None
    flash: int | None = None
    ram: int | None = None


@dataclass(frozen=True)
class ExportRequest:
    """An export to make. `data` calibrates it, and `test` has the images to try it on."""

    model: Model
    precision: str
    batch_size: int | None
    external_data: bool
    data: Data | None
    test: ImageFeed | None
    max_drop: float


def export(
    model: Model | PathLike,
    path: PathLike,
    *,
    precision: str = "fp32",
    data: Any = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    image_size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    external_data: bool = False,
    skip_unreadable: bool = False,
    max_drop: float = MAX_DROP,
) -> Export:
    """Convert a model as `tipe export` does. The file holds no checksums of the training images.

    Args:
        model: A model, or its file.
        path: The file to write. Its suffix is .onnx, .c, .html, .mjs, .safetensors, .tipe or .bin.
        precision: "fp32", "fp16", "int8" or "uint8".
        data: Anything that `tipe.data.load` takes or gives. It calibrates int8, and the file is tried on it.
        images: The folders, files or patterns inside `data` that are its images, as in `tipe.data.load`.
        labels: Likewise, its labels.
        image_size: The size to bring stored arrays to; for a model that works in tiles, the size of a tile.
        batch_size: A fixed batch size for an ONNX file. By default it takes any.
        external_data: Whether an ONNX file's weights go into a second file.
        skip_unreadable: Whether to leave out images of `data` that cannot be read.
        max_drop: How far a score such as accuracy may fall on `data`: 0.01 is one percentage point. An error such as
            MAE may grow by 3 * `max_drop` times the larger of the model's error and that of a constant prediction.

    Returns:
        An `Export`, with the file's size and how it compares with the model.

    Raises:
        DataError: The export loses more than `max_drop` allows, and more than chance explains. Nothing is written, and
            any older file stays.
    """
    options = ReadOptions.of(
        {"images": images, "labels": labels, "image_size": image_size, "skip_unreadable": skip_unreadable}
    )
    model = as_model(model)
    path = as_path(path)
    suffix = formats.checked_suffix(path, precision, batch_size, external_data)
    check_float("max_drop", max_drop, ends="[]")
    if suffix == ".tipe" and path.is_file() and holds_run(path):
        raise ArgumentError(f"{path} holds a run, which could no longer be resumed; choose another name")
    if image_size is not None and model.preparation and model.preparation.resize == TILE:
        model = model.with_image_size(image_size)
        # The size was that of a tile, so the data's images keep their own.
        options = replace(options, image_size=None)
    elif image_size is not None and data is None:
        note("--image-size resizes the images of --data; the model keeps its size")
    data = None if data is None else as_data(data, options, model)
    # The images to compare the file with the model on, or None without data.
    test = data and feed_of(model, images_to_try_on(data, model))
    request = ExportRequest(model, precision, batch_size, external_data, data, test, max_drop)
    written = write_if_harmless(request, path) if test else write_and_try(request, path)[0]
    give_advice(request, written)
    return written


def images_to_try_on(data: Data, model: Model) -> Dataset:
    """Return the images to compare an export with its model on: those of `data` that the model was not trained on.

    If it may have been trained on all of them, return the test split, with a note to the user.
    """
    try:
        return unseen_split(data, model)[1]  # of (the split's name, its images)
    except DataError:
        note("the model may have been trained on these images, so the metrics show only what the export changes")
        return data.test


def write_if_harmless(request: ExportRequest, path: Path) -> Export:
    """Write the export to a temporary folder beside `path`, and move it into place only if it keeps the metric.

    The metric is kept unless it clearly drops by more than `request.max_drop` on the test images. Companions are the
    files that some formats write beside the main one, such as a C header.
    """
    check_replaceable(path)
    formats.check_companions(path)
    with named_errors("write", path), tempfile.TemporaryDirectory(prefix=".tipe-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        written, harm = write_and_try(request, draft)
        if harm:
            raise DataError(f"{path} is not written: in {request.precision}, {harm}. {remedy(request, draft)}")
        # The main file goes last, so that it never appears without its companions.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            system.replace(file, path.with_name(file.name).resolve())
    return replace(written, path=path)


def remedy(request: ExportRequest, draft: Path) -> str:
    """Return the advice after an export whose metric dropped too far: a higher precision that keeps the metric.

    After an integer export, fp16 is tried by writing it over the temporary file `draft`. Otherwise fp32 is advised.
    """
    is_narrower_than_fp16 = request.precision in INTEGER_PRECISIONS and "fp16" in formats.SUFFIXES[draft.suffix.lower()]
    if is_narrower_than_fp16 and not request.model.network.graph.is_quantized:
        try:
            # The second result describes the harm to the metric, and is None if there is none.
            if not write_and_try(replace(request, precision="fp16"), draft)[1]:
                return "Give --precision fp16, which keeps it; or accept the loss with --max-drop"
        except FormatError:  # a weight is too large for fp16
            pass
    return "Give --precision fp32, which keeps it; or accept the loss with --max-drop"


def write_and_try(request: ExportRequest, path: Path) -> tuple[Export, str | None]:
    """Write the file, and compare its outputs with the model's where that can be done.

    Returns:
        What was written; and a phrase on how its metric has dropped, or None if it has not or was not measured.
    """
    model = request.model
    suffix = path.suffix.lower()
    converted = in_integers(request, path)
    # Computes the file's outputs for a batch. It stays None if nothing can stand in for the file.
    run_file: Runner | None = None
    # C, a web page or an ES module.
    if suffix in formats.PROGRAMS:
        written, run_file = write_program(converted, path, request.precision)
    else:
        write_model(converted, request, path)
        written = Export(path, path.stat().st_size)
        # It was quantised, and the quantised model stands in for the file.
        if converted is not model:
            run_file = partial(outputs_of, converted)
    has_onnxruntime = suffix == ".onnx" and importlib.util.find_spec("onnxruntime")
    if has_onnxruntime:
        from tipe.formats.onnx import runtime

        run_file = runtime.runner(path)
    elif suffix == ".onnx" and request.test and not run_file:
        run_file = partial(outputs_of, formats.load(path))
    # Without test images, only an ONNX file is tried: by onnxruntime, on noise.
    if not run_file or not (request.test or has_onnxruntime):
        return written, None
    return compared(written, request, run_file)


def in_integers(request: ExportRequest, path: Path) -> Model:
    """Return the model quantised, if the precision asks for that and there is data; and otherwise as it is.

    The activations' ranges are calibrated on a fixed random sample of the training split. Nothing is written: `path`
    gives the format, and is named in errors.
    """
    model = request.model
    if request.precision not in INTEGER_PRECISIONS or model.network.graph.is_quantized:
        return model
    if request.data is None:
        if formats.needs_calibrating(path.suffix.lower(), request.precision):
            raise ArgumentError(f"--precision {request.precision} needs --data, to calibrate on")
        return model
    formats.check_finite(model, path)
    train = request.data.train
    # `shuffled(count, 0, 0)` is a permutation with a fixed seed and epoch, so every export takes the same sample.
    images = feed_of(model, train.subset(shuffled(len(train), 0, 0)[:MOST_CALIBRATION_IMAGES])).images
    affordable = max(FEWEST_CALIBRATION_IMAGES, CALIBRATION_PIXELS // math.prod(model.input_shape))
    # Sample again, since `feed_of` may have cut each image into many patches. The larger the input, the fewer are kept.
    images.data = images.data.subset(shuffled(len(images), 0, 0)[: min(affordable, MOST_CALIBRATION_IMAGES)])
    return Model.of(outliers.quantized(model.network, images))


def write_model(model: Model, request: ExportRequest, path: Path) -> None:
    """Write the model as .onnx, .tipe, .safetensors or .bin, without the checksums of its training images."""
    if path.suffix.lower() == ".tipe":  # the one format in which `save` keeps the training images' checksums
        # So a copy is saved, whose card (its metadata) lacks them.
        model = copy.deepcopy(model)
        model.network.graph.card = exported_card(model.network.graph)
    # `save` refuses int8 and uint8 for a model that was not quantised, so such a model is written in fp32.
    has_nothing_to_narrow = request.precision != "fp16" and not model.network.graph.is_quantized
    precision = "fp32" if has_nothing_to_narrow else request.precision
    formats.save(model, path, precision=precision, batch_size=request.batch_size, external_data=request.external_data)


def write_program(model: Model, path: Path, precision: str) -> tuple[Export, Runner]:
    """Write C or a web export. Return what was written, and a function that gives its outputs for a batch.

    The function needs no compiler or browser: it runs the file's kernel calls on the same kernels, built into tipe.
    """
    from tipe.formats.c.exporter import footprint

    graph = model.network.graph
    program = formats.write_program(model, path, precision)
    executable = Executable(program, 1)  # for one sample at a time
    # A C file's needs of flash and RAM.
    sizes = {} if path.suffix.lower() in formats.WEB else footprint(program)._asdict()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        # The program takes one sample at a time, as a batch of 1. The inputs of a graph that is not `batched` are one
        # sample without a batch axis, so they get two new axes: one to loop over, and one for the batch.
        samples = zip(*(x[:, None] if graph.batched else x[None, None] for x in inputs), strict=True)
        by_output = zip(*map(executable.run, samples), strict=True)
        # A web export may have one more output, the features by which it flags unfamiliar images.
        outputs = [np.concatenate(rows) for rows in by_output][: len(graph.outputs)]
        return outputs if graph.batched else [output[0] for output in outputs]

    return Export(path, path.stat().st_size, **sizes), run


def give_advice(request: ExportRequest, written: Export) -> None:
    """Note what was not measured, what the format loses, and how to make a large file smaller."""
    graph = request.model.network.graph
    suffix = written.path.suffix.lower()
    # `difference` is None if the file was not run and compared with the model.
    if suffix == ".onnx" and written.difference is None:
        note("with onnxruntime installed, the file would be run and compared with the model")
    elif request.test and written.difference is None:
        note(f"a {suffix} file is not tried on --data; `tipe eval` measures it")
    elif request.precision == "int8" and not request.data and not graph.is_quantized:
        note("without --data, only the weights are stored in 8 bits, and any loss of accuracy is not measured")
    if suffix == ".bin" and (graph.classes or graph.task):
        note("the classic format keeps neither the task, class names nor how images are prepared")
    # Only C has `flash`, the bytes of its compiled constants, which count in place of the size of its source text.
    size = written.flash or written.bytes
    if size > LARGE_FILE and suffix in (".onnx", *formats.PROGRAMS):  # the programs are C and the web exports
        is_narrow = request.precision in INTEGER_PRECISIONS or graph.is_quantized
        note(
            f"the model has {show_bytes(size)}. {'' if is_narrow else '--precision int8 --data D quarters it; and '}"
            "`tipe train --pretrained small --teacher MODEL` trains one of 6 MB to predict as it does"
        )


def holds_run(path: Path) -> bool:
    """Return whether a .tipe file is a checkpoint that training can resume from. A corrupt file is not."""
    try:
        return checkpoint.read(path).run is not None
    except FormatError:
        return False


def feed_of(model: Model, data: Dataset) -> ImageFeed:
    """Return the data as samples that the exported model takes in one call: whole images, or patches cut from them."""
    return feed_for(model.network, data).for_export()


def outputs_of(model: Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a model's outputs for a batch as a list, even if it has only one."""
    outputs = model.predict(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def image_batches(images: Images, size: int) -> Iterator[list[np.ndarray]]:
    """Yield float batches of `size` images, each in a list of inputs. The first images fill up the last batch."""
    count = len(images.data)
    for start in range(0, count, size):
        batch = as_floats(images[np.arange(start, start + size) % count])
        yield [batch if images.graph.batched else batch[0]]  # an unbatched graph takes one image, with no batch axis


def compared(written: Export, request: ExportRequest, run_file: Runner) -> tuple[Export, str | None]:
    """Run the file and the model on the test images, or else on noise. Return the result, and any harm in words.

    `run_file` gives the file's outputs for a batch. The result is `written` with the largest difference and the metrics
    filled in. The harm is None unless the file gives NaN or clearly loses more than `request.max_drop`.
    """
    model = request.model
    graph = model.network.graph
    test = request.test
    size = (request.batch_size or BATCH_SIZE) if graph.batched else 1
    random = np.random.default_rng(0)
    noise = [random.random((size, *shape) if graph.batched else shape, np.float32) for shape in graph.inputs.values()]
    differences = []
    magnitudes = []
    model_rows = []
    file_rows = []
    for inputs in image_batches(test.images, size) if test else [noise]:
        expected = outputs_of(model, inputs)
        actual = run_file(inputs)
        # The metrics are computed from the first output.
        model_rows.append(expected[0].reshape(size, -1))
        file_rows.append(actual[0].reshape(size, -1))
        for name, of_model, of_file in zip(graph.outputs, expected, actual, strict=True):
            # Boxes with like scores may change places, so only their scores are compared.
            # A detector's output has rows of (left, top, right, bottom, score, class).
            part = np.s_[..., 4] if detection_maps(graph.nodes, name) else np.s_[...]
            differences.append(np.abs(of_model[part] - of_file[part]).max())
            magnitudes.append(np.abs(of_model[part]).max())
    written = replace(written, difference=float(np.max(differences)), largest=float(np.max(magnitudes)))
    if not test:
        return written, None
    # The slices drop the images that filled up the last batch.
    before = test.evaluation_of(np.concatenate(model_rows)[: len(test)])
    after = test.evaluation_of(np.concatenate(file_rows)[: len(test)])
    written = replace(written, images=len(test), before=before.metrics, after=after.metrics)
    if np.isnan(differences).any() and not np.isnan(magnitudes).any():
        return written, "its outputs are NaN"
    return written, harm_between(before, after, request.max_drop)


def harm_between(before: Evaluation, after: Evaluation, max_drop: float) -> str | None:
    """Describe a drop in the main metric that is larger than allowed and is not chance; or return None.

    `before` is the model's evaluation, and `after` the export's. A score from 0 to 1 (one of PERCENT_METRICS) may fall
    by `max_drop`. An error such as MAE has units, so it may grow by ERROR_TOLERANCE * `max_drop` times the larger of
    the model's error and the `baseline`, the error of a constant prediction. A drop of up to CLEAR standard errors
    counts as chance. `score(mask)` is the main metric on the images that the mask selects.
    """
    name = before.main_metric
    sign = 1 if name in HIGHER_IS_BETTER else -1
    drop = sign * (before.score() - after.score())
    allowed = (
        max_drop
        if name in PERCENT_METRICS
        else ERROR_TOLERANCE * max_drop * np.nanmax([before.baseline, before.score()])
    )
    fold_count = min(JACKKNIFE_FOLDS, len(before.labels))
    folds = np.arange(len(before.labels)) % fold_count
    error = 0.0
    if fold_count > 1:  # a jackknife of the difference, since both ran on the same images
        drops = [before.score(folds != fold) - after.score(folds != fold) for fold in range(fold_count)]
        error = math.sqrt((fold_count - 1) * np.var(drops))
    if not drop > max(allowed, CLEAR * error):
        return None
    return f"its {title_of(name)} goes from {show(name, before.score())} to {show(name, after.score())}"
