"""Model files. Each format maps bytes to a graph and back; `save` and `load` choose among them."""

from collections.abc import Mapping, Sequence

from tipe.errors import ArgumentError, FormatError, TruncatedError, instance
from tipe.formats import checkpoint, classic
from tipe.formats.inspection import GraphInspection, Inspection
from tipe.model import Model
from tipe.support.files import PathLike, as_path, impostor, reading

SUFFIXES = (".tipe", ".onnx", ".bin")
InputShape = Sequence[int] | Mapping[str, Sequence[int]]

# Files that are often mistaken for a model, by how they start.
STRANGERS = {
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras write; export the model to ONNX first",
    b"\x80": "a pickle, which tipe never opens; export the model to ONNX first",
    b"\x89HDF": "an HDF5 file; export the model to ONNX first",
}


def format_of(path: PathLike) -> str:
    """One of "tipe", "classic" and "onnx", from a file's first bytes."""
    with reading(path) as file:
        start = file.read(64)
    if not start:
        raise TruncatedError(f"{path} is truncated: it is empty")
    if checkpoint.MAGIC.startswith(start[:8]):
        return "tipe"
    if classic.recognises(start):
        return "classic"
    if start[0] == 0x08:  # protobuf's tag for a model's first field, its IR version
        return "onnx"
    kind = next((kind for magic, kind in STRANGERS.items() if start.startswith(magic)), impostor(start))
    raise FormatError(f"{path} is not a model file: " + (f"it is {kind}" if kind else "expected .tipe, ONNX or 1013"))


def load(path: PathLike, *, input_shape: InputShape | None = None) -> Model:
    """Read a .tipe, ONNX or classic 1013 file, whatever it is called.

    `input_shape` settles sizes that an ONNX file leaves open: one sample's shape, or shapes by input name.
    """
    instance("input_shape", input_shape, tuple | list | Mapping | None, "a shape such as (3, 224, 224)")
    kind = format_of(path)
    if kind == "onnx":
        from tipe.formats.onnx import importer

        return Model._of(importer.read(path, input_shape))
    model = Model._of(checkpoint.read(path).graph if kind == "tipe" else classic.read(path))
    if input_shape is not None and tuple(input_shape) != model.input_shape:
        raise ArgumentError(f"{path} has the fixed input shape {model.input_shape}; input_shape is for ONNX files")
    return model


def inspect(path: PathLike) -> Inspection:
    """Look inside a .tipe, classic or ONNX file, even one that cannot be imported. Checksums are verified."""
    kind = format_of(path)
    if kind == "onnx":
        from tipe.formats.onnx.inspection import OnnxInspection

        return OnnxInspection(path)
    if kind == "classic":
        return GraphInspection(kind, classic.MAGIC, classic.read(path))
    saved = checkpoint.read(path)
    return GraphInspection(kind, saved.version, saved.graph, saved.run)


def save(
    model: Model, path: PathLike, *, batch_size: int | None = None, precision: str = "fp32", external_data: bool = False
) -> None:
    """Write a model, atomically, as its suffix says: .tipe, .onnx, or .bin for the classic format.

    The options are for ONNX: a fixed `batch_size`, a `precision` of "fp16", and weights in a file of their own.
    """
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a tipe.Model and then a file name, found {type(model).__name__}")
    suffix = as_path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ArgumentError(f"cannot tell the format of {path}: its name must end in {', '.join(SUFFIXES)}")
    if suffix != ".onnx" and (batch_size, precision, external_data) != (None, "fp32", False):
        raise ArgumentError(f"a batch size, a precision and external data are options of .onnx files, not of {path}")
    if precision in ("int8", "uint8"):
        raise ArgumentError(f"{precision} needs calibrating: use `tipe export --precision {precision} --data D`")
    with model._engine.lock:
        if suffix == ".onnx":
            from tipe.formats.onnx import exporter

            exporter.write(path, exporter.convert(model._graph, batch_size, precision), external_data)
        else:
            (checkpoint if suffix == ".tipe" else classic).write(path, model._graph)
