"""Model files. Each format maps bytes to a graph and back; `save` and `load` choose among them."""

import os
from collections.abc import Mapping
from pathlib import Path

from tipe.errors import ArgumentError, DivergedError, FormatError, TruncatedError, instance, one_of, whole
from tipe.formats import checkpoint, classic, legacy
from tipe.formats.inspection import GraphInspection, Inspection
from tipe.formats.onnx import InputShape
from tipe.formats.privacy import restore_trained_on
from tipe.graph import Graph
from tipe.model import Model
from tipe.network.familiarity import familiarity_of
from tipe.runtime.calls import LoweredGraph
from tipe.runtime.int8 import Int8Lowering
from tipe.support.files import PathLike, as_path, impostor, reading

PRECISIONS = ("fp32", "fp16", "int8", "uint8")
WEB = (".html", ".mjs")
PROGRAMS = (".c", *WEB)  # which hold the inference runtime's calls
SUFFIXES = {  # with their precisions
    ".tipe": ("fp32", "int8"),
    **dict.fromkeys([".safetensors", ".bin"], ("fp32",)),
    **dict.fromkeys(WEB, ("fp32", "fp16", "int8")),
    ".onnx": PRECISIONS,
    ".c": ("fp32", "int8"),
}

FROM_PICKLE = (
    "If you trust it, this converts PyTorch's weights (a whole model goes through ONNX):\n"
    '  python -c "import sys, torch, safetensors.torch as s; '
    "d = torch.load(sys.argv[1], 'cpu', weights_only=True); d = d.get('state_dict', d.get('model', d)); "
    "s.save_file({{k: v.contiguous().clone() for k, v in d.items()}}, 'model.safetensors')\" {!r}"
)
# Files that are often mistaken for a model, by how they start.
STRANGERS = {
    b"PK\x03\x04": f"a zip archive, as Keras writes, or as PyTorch does around a pickle. {FROM_PICKLE}",
    b"\x80": f"a pickle, which tipe never opens. {FROM_PICKLE}",
    b"\x89HDF": "an HDF5 file; export the model to ONNX first",
}


def format_of(path: PathLike) -> str:
    """One of "tipe", "classic", "safetensors" and "onnx", from a file's first bytes."""
    if os.path.isfile(best := as_path(path) / "best.tipe"):
        raise ArgumentError(f"{path} is a run's folder; its model is {best}")
    with reading(path) as file:
        start = file.read(64)
    if not start:
        raise TruncatedError(f"{path} is truncated: it is empty")
    if checkpoint.MAGIC.startswith(start[:8]):
        return "tipe"
    if start[4:9] == b"\0\0\0\0{":  # a header's length in 8 bytes, of which the first may look like any other format
        return "safetensors"
    if classic.recognises(start):
        return "classic"
    if start[0] == 0x08:  # protobuf's tag for a model's first field, its IR version
        return "onnx"
    kind = next(
        (kind.format(str(path)) for magic, kind in STRANGERS.items() if start.startswith(magic)), impostor(start)
    )
    expected = "expected .tipe, ONNX, .safetensors or 1013"
    raise FormatError(f"{path} is not a model file: {f'it is {kind}' if kind else expected}")


def read_graph(path: PathLike, kind: str) -> Graph:
    """Of a format that fixes its input's shape."""
    if kind == "safetensors":
        from tipe.formats.safetensors import reader

        return legacy.upgraded(reader.read(path))
    return checkpoint.read(path).graph if kind == "tipe" else classic.read(path)


def load(path: PathLike, *, input_shape: InputShape | None = None) -> Model:
    """Read a .tipe, ONNX, .safetensors or classic 1013 file, whatever it is called.

    `input_shape` settles sizes that an ONNX file leaves open: one sample's shape, or shapes by input name.
    """
    instance("input_shape", input_shape, tuple | list | Mapping | None, "a shape such as (3, 224, 224)")
    kind = format_of(path)
    if kind == "onnx":
        from tipe.formats.onnx import importer

        graph = legacy.upgraded(importer.read(path, input_shape))
    else:
        graph = read_graph(path, kind)
    restore_trained_on(graph, as_path(path))
    model = Model.of(graph)
    if kind != "onnx" and input_shape is not None and tuple(input_shape) != model.input_shape:
        raise ArgumentError(f"{path} has the fixed input shape {model.input_shape}; input_shape is for ONNX files")
    return model


def inspect(path: PathLike) -> Inspection:
    """All that `tipe.inspect` finds, but with a run as the file has it."""
    kind = format_of(path)
    if kind == "onnx":
        from tipe.formats.onnx.inspection import OnnxInspection

        return OnnxInspection(path)
    if kind != "tipe":
        return GraphInspection(kind, classic.MAGIC if kind == "classic" else 0, Model.of(read_graph(path, kind)))
    saved = checkpoint.read(path)
    return GraphInspection(kind, saved.version, Model.of(saved.graph), saved.run)


def check_finite(model: Model, path: PathLike) -> None:
    if not model.network.graph.is_finite():
        raise DivergedError(f"the model has weights that are NaN or infinite, so {path} is not written")


def checked_suffix(path: PathLike, precision: str, batch_size: int | None, external_data: bool) -> str:
    """The format that a name asks for, if it has those options."""
    suffix = as_path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ArgumentError(f"cannot tell the format of {path}: its name must end in {', '.join(SUFFIXES)}")
    one_of("precision", precision, PRECISIONS)
    instance("external_data", external_data, bool | int, "True or False")
    if batch_size is not None:
        whole("batch_size", batch_size)
    if suffix != ".onnx" and (batch_size is not None or external_data):
        raise ArgumentError(f"a batch size and external data are options of .onnx files, not of {path}")
    if precision not in SUFFIXES[suffix]:
        takers = ", ".join(other for other, precisions in SUFFIXES.items() if precision in precisions)
        raise ArgumentError(f"{path} cannot hold {precision}, which is for {takers} files")
    return suffix


def check_companions(path: Path) -> None:
    """Refuse an export that would replace someone's own file with one that goes beside it."""
    if path.suffix.lower() == ".c":
        from tipe.formats.c.exporter import check_header

        check_header(path)


def write_program(model: Model, path: Path, precision: str) -> LoweredGraph:
    """Write C or a web export, and return the calls and weights that it holds."""
    from tipe.formats.c import exporter as c
    from tipe.formats.web import exporter as web

    with model.network.engine.lock:
        check_finite(model, path)
        graph, familiar = model.network.graph, path.suffix.lower() in WEB and familiarity_of(model.network)
        outputs = (*graph.outputs, familiar[0]) if familiar else graph.outputs  # the module keeps the last to itself
        program = Int8Lowering(graph, model.network.shapes).program(outputs)
    if path.suffix.lower() in WEB:
        web.write(path, model, program, "fp32" if graph.is_quantized else precision)  # its floats are few
    else:
        c.write(path, model, program)
    return program


def save(
    model: Model, path: PathLike, *, batch_size: int | None = None, precision: str = "fp32", external_data: bool = False
) -> None:
    """Write a model, atomically, as its suffix says: .tipe, .onnx, .c, .html, .mjs, .safetensors or .bin.

    A .c file gets its header beside it, and an .mjs file its type declarations. The `precision` may be "fp16" for
    ONNX and the web, and "int8" for the web. ONNX may have a fixed `batch_size`, and its weights in another file.
    """
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a tipe.Model and then a file name, found {type(model).__name__}")
    suffix = checked_suffix(path, precision, batch_size, external_data)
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
        else:
            (checkpoint if suffix == ".tipe" else classic).write(path, model.network.graph)


def needs_calibrating(suffix: str, precision: str) -> bool:
    """Without data, a web export narrows only its weights."""
    return precision in ("int8", "uint8") and suffix not in WEB
