"""Saves and loads model files. `save` chooses the format by the file's suffix, and `load` by its first bytes.

The "classic" format, with the magic number 1013, is that of the C program from which tipe descends. A "program" is a
model lowered to a list of calls to the inference runtime's kernels, which is what the C and web exports hold.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tipe import checkpoint
from tipe.checkpoint import legacy
from tipe.errors import ArgumentError, DivergedError, FormatError, TruncatedError, check_choice, check_int, check_type
from tipe.formats import classic
from tipe.formats.inspection import GraphInspection, Inspection
from tipe.formats.onnx import InputShape
from tipe.formats.privacy import restore_trained_on
from tipe.formats.several import Saved, save_together
from tipe.graph import Graph
from tipe.graph.joined import parts_of
from tipe.model import Model
from tipe.network.familiarity import familiarity_of
from tipe.nn.functions import Parameter
from tipe.runtime.calls import LoweredGraph
from tipe.runtime.int8 import Int8Lowering
from tipe.support.files import PathLike, as_path, describe_failed_download, reading
from tipe.support.text import listed

PRECISIONS = ("fp32", "fp16", "int8", "uint8")
WEB = (".html", ".mjs")  # the suffixes of web exports
PROGRAMS = (".c", *WEB)  # the suffixes of files that hold a program
# Every suffix that can be written, with the precisions that it can hold.
SUFFIXES = {
    ".tipe": ("fp32", "int8"),
    ".safetensors": ("fp32",),
    ".bin": ("fp32",),
    ".html": ("fp32", "fp16", "int8"),
    ".mjs": ("fp32", "fp16", "int8"),
    ".onnx": PRECISIONS,
    ".c": ("fp32", "int8"),
}
ONNX_FIRST_BYTE = 0x08  # protobuf's tag for a model's first field, its IR version

# Advice on converting a pickle. Call `.format` on it with the file's name.
FROM_PICKLE = (
    "If you trust it, this converts PyTorch's weights (a whole model goes through ONNX):\n"
    '  python -c "import sys, torch, safetensors.torch as s; '
    "d = torch.load(sys.argv[1], 'cpu', weights_only=True); d = d.get('state_dict', d.get('model', d)); "
    "s.save_file({{k: v.contiguous().clone() for k, v in d.items()}}, 'model.safetensors')\" {!r}"
)
# Descriptions of files that are often mistaken for a model that tipe can read, by their first bytes.
UNREADABLE_FORMATS = {
    b"PK\x03\x04": f"a zip archive, as Keras writes, or as PyTorch does around a pickle. {FROM_PICKLE}",
    b"\x80": f"a pickle, which tipe never opens. {FROM_PICKLE}",
    b"\x89HDF": "an HDF5 file; export the model to ONNX first",
}


def format_of(path: PathLike) -> str:
    """Return a model file's format, judged by its first bytes: "tipe", "classic", "safetensors" or "onnx".

    "classic" is the format of the C program from which tipe descends. Its magic number is 1013.

    Raises:
        ArgumentError: The path is a training run's folder.
        FormatError: The file is empty, or is in none of those formats.
    """
    best_checkpoint = as_path(path) / "best.tipe"
    if os.path.isfile(best_checkpoint):
        raise ArgumentError(f"{path} is a run's folder; its model is {best_checkpoint}")
    with reading(path) as file:
        start = file.read(64)
    if not start:
        raise TruncatedError(f"{path} is truncated: it is empty")
    # A file that ends within the magic number counts too, so that it is reported as truncated.
    if checkpoint.MAGIC.startswith(start[:8]):
        return "tipe"
    # A .safetensors file opens with its JSON header's length in 8 bytes. The low bytes of that may look like the start
    # of another format, so it is tested before those.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if classic.recognises(start):
        return "classic"
    if start[0] == ONNX_FIRST_BYTE:
        return "onnx"
    description = describe_unreadable(path, start)
    if description:
        raise FormatError(f"{path} is not a model file: it is {description}")
    raise FormatError(f"{path} is not a model file: expected .tipe, ONNX, .safetensors or 1013")


def describe_unreadable(path: PathLike, start: bytes) -> str | None:
    """Return what a file that tipe cannot read seems to be, judged by its first bytes, or None if that is unknown."""
    for magic, description in UNREADABLE_FORMATS.items():
        if start.startswith(magic):
            # Some descriptions include a command, with a place for the file's name.
            return description.format(str(path))
    return describe_failed_download(start)


def part_of(graph: Graph, part: str | None, path: PathLike) -> Graph:
    """Return the model that a .tipe file's graph is or, if the file holds several, the one named `part`."""
    models = {name: inner for name, inner in parts_of(graph).items() if inner.inputs}
    if (part or "") in models:
        return models[part or ""]
    if list(models) == [""]:
        raise ArgumentError(f"{path} holds one model, and so has no part {part!r}")
    if not models:
        raise FormatError(f"{path} holds only parameters; read them with tipe.restore")
    raise FormatError(
        f"{path} holds several models: {listed(list(models))}. Choose one, as in "
        f"tipe.load(path, part={next(iter(models))!r}), and save it alone"
    )


def read_graph(path: PathLike, file_format: str, part: str | None = None) -> Graph:
    """Return the graph in a "tipe", "classic" or "safetensors" file. Unlike ONNX, these fix the input's shape.

    `file_format` comes from `format_of`. "classic" is the format of the C program from which tipe descends.
    `part` names one of the models in a .tipe file that holds several.
    """
    if file_format == "safetensors":
        from tipe.formats.safetensors import reader

        # An earlier release of tipe may have written the file, so its metadata is brought up to date.
        return legacy.upgraded(reader.read(path))
    if file_format == "tipe":
        return part_of(checkpoint.read(path).graph, part, path)
    return classic.read(path)


def load(path: PathLike, *, input_shape: InputShape | None = None, part: str | None = None) -> Model:
    """Load a model from a .tipe, ONNX, .safetensors or classic 1013 file.

    Args:
        path: The file. Its format is recognised from its content, whatever its suffix.
        input_shape: The sizes that an ONNX file leaves open: one sample's shape, such as (3, 224, 224), or a dict of
            such shapes by input name. Other formats fix the shape, and accept only the one that they have.
        part: In a .tipe file of several models, the name of one: its key in the dict that was saved, or "0", "1" and so
            on in a list. That of a trainer's second model is such as "vae.1".

    Returns:
        The model, ready to predict or to be trained further.

    Raises:
        FileError: The file cannot be read.
        FormatError: The file is not a model, is damaged, or uses something that tipe does not support.
        ArgumentError: `input_shape` does not suit the file.

    Example:
        >>> tipe.save(tipe.Model([nn.Flatten(), nn.Dense(3)], (1, 8, 8)), "model.tipe")
        >>> tipe.load("model.tipe").input_shape
        (1, 8, 8)
    """
    check_type("input_shape", input_shape, tuple | list | Mapping | None, "a shape such as (3, 224, 224)")
    file_format = format_of(path)
    if part is not None and (file_format != "tipe" or not isinstance(part, str)):
        raise ArgumentError(
            f"part is the name of a model in a .tipe file of several, which {part!r:.80} and {path} are not"
        )
    if file_format == "onnx":
        from tipe.formats.onnx import importer

        graph = legacy.upgraded(importer.read(path, input_shape))
    else:
        graph = read_graph(path, file_format, part)
    # An export lacks the checksums of its training images, which evaluation needs. This machine may have them.
    restore_trained_on(graph, as_path(path))
    model = Model.of(graph)
    if file_format != "onnx" and input_shape is not None and tuple(input_shape) != model.input_shape:
        raise ArgumentError(f"{path} has the fixed input shape {model.input_shape}; input_shape is for ONNX files")
    return model


def inspect(path: PathLike) -> Inspection:
    """Return a read-only view of a model file's graph, weights and metadata.

    For a checkpoint, the view's `run` holds the training settings and progress as raw JSON, which `tipe.inspect` then
    parses.
    """
    file_format = format_of(path)
    if file_format == "onnx":
        from tipe.formats.onnx.inspection import OnnxInspection

        return OnnxInspection(path)
    if file_format == "tipe":
        saved = checkpoint.read(path)
        return GraphInspection(file_format, saved.version, Model.of(part_of(saved.graph, None, path)), saved.run)
    # The classic format's magic number, 1013, serves as its version. A .safetensors file has none.
    version = classic.MAGIC if file_format == "classic" else 0
    return GraphInspection(file_format, version, Model.of(read_graph(path, file_format)))


def check_finite(model: Model, path: PathLike) -> None:
    """Raise DivergedError if the model that is about to be written to `path` has a NaN or infinite weight."""
    if not model.network.graph.is_finite():
        raise DivergedError(f"the model has weights that are NaN or infinite, so {path} is not written")


def checked_suffix(path: PathLike, precision: str, batch_size: int | None, external_data: bool) -> str:
    """Return the path's suffix in lower case, after checking that it names a format that has the given options.

    The options are those of `save`: the weights' `precision`, a fixed `batch_size`, and whether to put the weights in a
    second file (`external_data`).
    """
    suffix = as_path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ArgumentError(f"cannot tell the format of {path}: its name must end in {', '.join(SUFFIXES)}")
    check_choice("precision", precision, PRECISIONS)
    check_type("external_data", external_data, bool | int, "True or False")
    if batch_size is not None:
        check_int("batch_size", batch_size)
    if suffix != ".onnx" and (batch_size is not None or external_data):
        raise ArgumentError(f"a batch size and external data are options of .onnx files, not of {path}")
    if precision not in SUFFIXES[suffix]:
        suitable = ", ".join(other for other, precisions in SUFFIXES.items() if precision in precisions)
        raise ArgumentError(f"{path} cannot hold {precision}, which is for {suitable} files")
    return suffix


def check_companions(path: Path) -> None:
    """Raise FileError if exporting to `path` would overwrite a user's file beside it, as NAME.c does to NAME.h."""
    if path.suffix.lower() == ".c":
        from tipe.formats.c.exporter import check_header

        check_header(path)


def write_program(model: Model, path: Path, precision: str) -> LoweredGraph:
    """Write a model as C or as a web export, and return the program (kernel calls and weights) that the file holds.

    A `path` that ends in .html or .mjs gives a web export, whose weights are stored at `precision`. C ignores
    `precision`: it is in int8 if the model is quantised, and otherwise in float32.
    """
    from tipe.formats.c import exporter as c
    from tipe.formats.web import exporter as web

    is_web = path.suffix.lower() in WEB
    with model.network.engine.lock:
        check_finite(model, path)
        graph = model.network.graph
        outputs = graph.outputs
        # A model may have a detector of unfamiliar (out-of-distribution) images, which reads the head's input.
        familiarity = familiarity_of(model.network) if is_web else None
        if familiarity:
            # That tensor becomes an extra output, which the JavaScript module uses but does not pass on to its caller.
            features_name, _ = familiarity
            outputs = (*outputs, features_name)
        # This turns any graph into kernel calls, and uses integer kernels only for its quantised layers.
        program = Int8Lowering(graph, model.network.shapes).program(outputs)
    if is_web:
        # A quantised model has few floats left, so storing them in fewer bits would save little.
        web.write(path, model, program, "fp32" if graph.is_quantized else precision)
    else:
        c.write(path, model, program)
    return program


def save(
    model: Model | Saved | Mapping[str, Any] | list[Any],
    path: PathLike,
    *,
    batch_size: int | None = None,
    precision: str = "fp32",
    external_data: bool = False,
) -> None:
    """Write a model to a file, atomically, in the format that the file's suffix names.

    Args:
        model: The model to write. A .tipe file may instead take a `Trainer`, or a dict or a list of trainers, models
            and parameters, which `tipe.restore` reads back.
        path: A name that ends in .tipe, .onnx, .c, .html, .mjs, .safetensors or .bin (the classic 1013 format).
            A .c file gets its header beside it, and an .mjs file its type declarations.
        batch_size: For ONNX only, a fixed batch size. By default the file takes batches of any size.
        precision: "fp32"; "fp16" for ONNX and the web (.html and .mjs); or "int8" for the web, where it applies only to
            the weights. To quantise for another format, use `tipe.export`, which calibrates on data.
        external_data: For ONNX only, whether to put the weights in a second file.

    Raises:
        ArgumentError: The suffix is unknown, or its format lacks one of the options.
        FormatError: The format cannot express this model.
        DivergedError: A weight is NaN or infinite.
        FileError: The file cannot be written.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(3)], (1, 8, 8))
        >>> tipe.save(model, "model.tipe")
        >>> tipe.inspect("model.tipe").parameters
        195
    """
    if not isinstance(model, Model | Saved | Parameter | Mapping | tuple | list):
        raise ArgumentError(f"expected a tipe.Model and then a file name, found {type(model).__name__}")
    suffix = checked_suffix(path, precision, batch_size, external_data)
    if not isinstance(model, Model):
        if suffix != ".tipe" or precision != "fp32":
            raise ArgumentError(
                f"{path} can hold only one Model; a trainer, or several models, need a .tipe file in fp32"
            )
        save_together(model, path)
        return
    if needs_calibrating(suffix, precision) and not model.network.graph.is_quantized:
        raise ArgumentError(f"{precision} needs calibrating: use tipe.export, with data to calibrate on")
    if suffix in PROGRAMS:
        write_program(model, as_path(path), precision)
        return
    with model.network.engine.lock:
        check_finite(model, path)
        if suffix == ".onnx":
            from tipe.formats.onnx import exporter

            exporter.write(path, exporter.convert(model, batch_size, precision), external_data)
        elif suffix == ".safetensors":
            from tipe.formats.safetensors import writer

            writer.write(path, model)
        elif suffix == ".tipe":
            checkpoint.write(path, model.network.graph)
        else:
            classic.write(path, model.network.graph)


def needs_calibrating(suffix: str, precision: str) -> bool:
    """Return whether a format needs calibration data to be written at this precision.

    Every 8-bit export does, except one for the web: without data, that stores only its weights in 8 bits.
    """
    return precision in ("int8", "uint8") and suffix not in WEB
