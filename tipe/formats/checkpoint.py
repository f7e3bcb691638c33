"""Reads and writes the .tipe format, which docs/format-tipe.md specifies.

A file is a preamble of fixed size, a JSON header, and the tensors, all under CRC-32 checksums. A "slot" is one array
of an optimiser's state, such as Adam's first moment. In memory it is one flat buffer, laid out like the parameters.
"""

import contextlib
import json
import math
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from tipe.errors import (
    ArgumentError,
    CorruptError,
    FormatError,
    LimitError,
    ShapeError,
    TruncatedError,
    VersionError,
    check_choice,
)
from tipe.formats import legacy
from tipe.graph import MAX_RANK, ROLES, Graph, Node, Shape, Tensor, class_counts, levels
from tipe.graph.card import ModelCard
from tipe.graph.preparation import Preparation
from tipe.ops import Builder
from tipe.support import memory
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike, atomic_write, reading
from tipe.support.records import conform, convert
from tipe.tasks import TASKS

MAGIC = b"\x89TIPE\r\n\x1a"
VERSION = 4
MAX_HEADER_BYTES = 16 * 2**20
ALIGNMENT = 64  # every tensor starts at a multiple of this many bytes
SLOTS = ("first_moment", "second_moment", "velocity")
PREAMBLE = struct.Struct("<8sIIQI")  # magic, version, header size, file size, header checksum
PREAMBLE_SIZE = PREAMBLE.size + 4  # with the checksum of those fields, which follows them
FLOATS_PER_READ = 2**16  # few enough to be checksummed while they are still in the cache


@dataclass(frozen=True)
class Entry:
    """The header's description of one stored tensor.

    Attributes:
        name: The tensor's name in the graph. A slot's entry has the name of the parameter that it belongs to.
        role: One of the graph's `ROLES`, or one of the optimiser's `SLOTS`.
        shape: The tensor's shape.
        offset: Where it starts, in bytes from the end of the header.
        crc32: The checksum of its bytes and of the zeros that pad them.
        quantized: Whether it is stored as a float32 scale for each row and then int8 values, rather than as float32.
    """

    name: str
    role: str
    shape: tuple[int, ...]
    offset: int
    crc32: int
    quantized: bool = False

    def __post_init__(self) -> None:
        """Convert the fields to their annotated types, or raise ArgumentError, since they may come from a file."""
        conform(self)

    @property
    def floats(self) -> int:
        """Return the tensor's size in the file, in units of 4 bytes, without its padding."""
        size = math.prod(self.shape)
        # A quantised tensor has a float32 scale for each row, and then one byte for each element.
        return self.shape[0] + ceil_div(size, 4) if self.quantized else size


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a .tipe file.

    Attributes:
        version: The format version that the file was written in.
        graph: The model, with its weights.
        run: A training run's settings and progress, as JSON. None if the file holds only a model.
        slots: The optimiser's flat buffers by slot name. It is empty unless they were asked for.
    """

    version: int
    graph: Graph
    run: dict[str, Any] | None
    slots: dict[str, np.ndarray]


def write(
    path: PathLike,
    graph: Graph,
    run: Mapping[str, object] | None = None,
    slots: Mapping[str, np.ndarray] | None = None,
    live: Collection[str] = (),
) -> None:
    """Write a model to a .tipe file, atomically, with what is needed to resume its training if that is given.

    Args:
        path: The file to write.
        graph: The model.
        run: The training run's settings and progress, as JSON.
        slots: The optimiser's state, such as Adam's "first_moment", as flat buffers laid out like the parameters.
        live: The names of the tensors that are being trained. Only their parts of the slots are stored.
    """
    entries = []
    blocks = []
    data_size = 0
    for name, role, array, is_quantized in arrays_to_store(graph, slots or {}, live):
        block = array.data
        entry = asdict(Entry(name, role, graph.tensors[name].shape, data_size, crc32(block), is_quantized))
        if not is_quantized:
            del entry["quantized"]
        entries.append(entry)
        blocks.append(block)
        data_size += block.nbytes

    fields = {"graph": graph_to_json(graph), "tensors": entries, "run": run}
    header = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    header += b" " * (-(PREAMBLE_SIZE + len(header)) % ALIGNMENT)
    if len(header) > MAX_HEADER_BYTES:
        raise LimitError(
            f"cannot write {path}: its header would be {len(header):,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    file_size = PREAMBLE_SIZE + len(header) + data_size
    preamble = PREAMBLE.pack(MAGIC, VERSION, len(header), file_size, crc32(header))
    with atomic_write(path) as file:
        file.write(preamble + struct.pack("<I", crc32(preamble)) + header)
        file.writelines(blocks)


def arrays_to_store(
    graph: Graph, slots: Mapping[str, np.ndarray], trained_names: Collection[str]
) -> Iterator[tuple[str, str, np.ndarray, bool]]:
    """Yield (name, role, padded array, whether it is quantised) for the graph's tensors, and then for the slots.

    A slot is one array of the optimiser's state, such as Adam's first moment, laid out like all the parameters. It is
    stored in a part for each parameter in `trained_names`, with the slot's name as the role. Every array is flat, and
    is padded with zeros to a multiple of 64 bytes.
    """
    for name, tensor in graph.tensors.items():
        # A quantised graph still holds floats. A weight is stored as int8 only if that loses nothing.
        if graph.is_quantized and tensor.role == "parameter" and levels.is_rounded(graph.array(name)):
            yield name, tensor.role, pack_quantized(graph.array(name)), True
        else:
            yield name, tensor.role, graph.padded(name), False
    for slot, buffer in slots.items():
        for name in graph.names("parameter"):
            if name in trained_names:
                yield name, slot, graph.padded(name, buffer), False


def pack_quantized(weight: np.ndarray) -> np.ndarray:
    """Return the bytes that store a weight rounded to 8 bits: its rows' float32 scales, its int8 values, and zeros.

    `weight` holds floats, and each row (output channel) is made of whole multiples of that row's scale. The zeros pad
    the result to a multiple of ALIGNMENT bytes.
    """
    scale_bytes = levels.scales_of(weight).ravel().view(np.int8)
    stored = np.concatenate([scale_bytes, levels.multiples(weight).ravel()])
    return np.pad(stored, (0, -len(stored) % ALIGNMENT))


def graph_to_json(graph: Graph) -> dict[str, object]:
    """Return the header's "graph" object, which describes all of a model but its stored tensors.

    Shapes leave out the batch axis, and "batched" is False if the graph has none. "preparation" says how an image
    becomes the input. The card is what else the model knows about itself, such as its calibration.
    """
    return {
        "inputs": [{"name": name, "shape": shape} for name, shape in graph.inputs.items()],
        "nodes": [vars(node) for node in graph.nodes],
        "outputs": graph.outputs,
        "batched": graph.batched,
        "classes": graph.classes,
        "task": graph.task,
        "preparation": asdict(graph.preparation) if graph.preparation else None,
        "metadata": graph.card.to_metadata(),
    }


def read(path: PathLike, with_slots: bool = False) -> Checkpoint:
    """Read a .tipe file of this or any earlier format version.

    Every byte is verified against its checksum. That includes the optimiser's "slots", such as Adam's moments, though
    they are kept only if `with_slots` is true. Each slot is returned as one flat buffer, laid out like the parameters.
    """
    with reading(path) as file:
        version, header, data_size = read_header(file, path)
        with reporting_corruption(path):
            fields = json.loads(header)
            legacy.upgrade_header(fields, version)
            entries = [Entry(**entry) for entry in fields["tensors"]]
            check_entries(entries, data_size)
            graph = graph_from_json(fields["graph"], entries)
            # The training run's settings and progress, if they were saved. `convert` checks their type.
            run = convert(fields["run"], dict[str, Any] | None)

        slots: dict[str, np.ndarray] = {}
        for entry in entries:
            # `target` is a writable view of the tensor's place in the graph or in a slot, or None to only verify it.
            if entry.role in ROLES:  # a parameter, a running statistic or a constant
                target = graph.padded(entry.name)
            elif with_slots:
                if entry.role not in slots:
                    slots[entry.role] = memory.zeros(graph.ends["parameter"])  # the size of all the parameters
                target = graph.padded(entry.name, slots[entry.role])
            else:
                target = None
            read_tensor(file, path, entry, target)
    if version != VERSION:
        graph = legacy.upgraded(graph)
    return Checkpoint(version, graph, run, slots)


@contextlib.contextmanager
def reporting_corruption(path: PathLike) -> Iterator[None]:
    """Turn the errors that arise in the block, while a file's JSON is interpreted, into errors that name the file.

    A header whose checksum is right may still describe nonsense. A LimitError keeps its type, and the others become
    CorruptError.
    """
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{path}: {error}") from None
    except (ShapeError, ArgumentError) as error:
        raise CorruptError(f"{path} is corrupt: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{path} is corrupt: its header is malformed ({error!r:.200})") from None


def read_header(file: BinaryIO, path: PathLike) -> tuple[int, bytes, int]:
    """Read and verify a file's preamble and header, leaving the file at its first tensor.

    The preamble is the first 32 bytes, and its last 4 are the checksum of the rest. The JSON header follows it, padded
    so that the tensors start at a multiple of ALIGNMENT bytes.

    Returns:
        The format version, the header's JSON text, and the number of bytes that follow the header.
    """
    preamble = file.read(PREAMBLE_SIZE)
    actual_size = os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise FormatError(f"{path} is not a .tipe model file: it does not start with the magic number")
    if len(preamble) < PREAMBLE_SIZE:
        raise TruncatedError(f"{path} is truncated: it has only {actual_size} bytes")
    _, version, header_size, declared_size, header_checksum = PREAMBLE.unpack_from(preamble)
    if preamble[-4:] != struct.pack("<I", crc32(preamble[:-4])):
        doubt = f", so its claim to be of the newer format version {version} is doubtful" if version > VERSION else ""
        raise CorruptError(f"{path} is corrupt: its first {PREAMBLE_SIZE} bytes fail their checksum{doubt}")
    if version > VERSION:
        raise VersionError(
            f"{path} was written by a newer version of tipe, in format {version}; "
            f"this one reads up to format {VERSION}, so upgrade it"
        )
    if header_size > MAX_HEADER_BYTES:
        raise LimitError(f"{path} declares a header of {header_size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if actual_size < declared_size:
        raise TruncatedError(f"{path} is truncated: it has {actual_size:,} of its {declared_size:,} bytes")
    if actual_size > declared_size:
        raise CorruptError(f"{path} is corrupt: {actual_size - declared_size:,} bytes follow its declared end")

    header = file.read(header_size)
    if crc32(header) != header_checksum:
        raise CorruptError(f"{path} is corrupt: its header fails its checksum")
    if version < 1 or (PREAMBLE_SIZE + header_size) % ALIGNMENT:
        raise CorruptError(f"{path} is corrupt: it declares format {version} and a header of {header_size} bytes")
    return version, header, declared_size - PREAMBLE_SIZE - header_size


def check_entries(entries: list[Entry], data_size: int) -> None:
    """Raise ShapeError unless the tensors are valid, and follow one another to fill exactly `data_size` bytes.

    `entries` are the header's descriptions of the tensors. A role is one of the graph's ROLES, such as "parameter", or
    one of the optimiser's SLOTS, such as "velocity".
    """
    end = 0
    for entry in entries:
        if entry.offset != end or entry.role not in ROLES + SLOTS or len(entry.shape) > MAX_RANK:
            raise ShapeError(f"the tensor {entry.name!r} has a wrong offset, role or rank")
        if entry.quantized and (entry.role != "parameter" or len(entry.shape) < 2):
            raise ShapeError(f"the tensor {entry.name!r} cannot be quantised")
        # `floats` is the stored size in units of 4 bytes. Each tensor is padded to whole cache lines of 64 bytes.
        end += 4 * memory.whole_lines(entry.floats)
    if end != data_size:
        raise ShapeError(f"its tensors need {end:,} bytes, but it holds {data_size:,}")
    check_slots(entries)


def check_slots(entries: list[Entry]) -> None:
    """Raise ShapeError unless every stored slot covers the same parameters, with their shapes and in their order.

    A slot is one array of the optimiser's state, such as Adam's first moment. `entries` describe the file's tensors. A
    slot has an entry for each trained parameter, whose name is the parameter's and whose role is the slot's name.
    """

    def names_and_shapes(role: str) -> list[tuple[str, Shape]]:
        """Return the name and shape of each entry that has this role."""
        return [(entry.name, entry.shape) for entry in entries if entry.role == role]

    in_any_slot = {(entry.name, entry.shape) for entry in entries if entry.role in SLOTS}
    expected = [parameter for parameter in names_and_shapes("parameter") if parameter in in_any_slot]
    for slot in SLOTS:
        stored = names_and_shapes(slot)
        if stored and stored != expected:
            raise ShapeError("the optimiser's state does not match the parameters")


def graph_from_json(fields: dict[str, Any], entries: list[Entry]) -> Graph:
    """Return the graph that the header's "graph" object describes, checking it. Its tensors are not yet filled in.

    `entries` describe the file's tensors. Those whose role is not in ROLES are the optimiser's state, and are skipped.
    `convert` raises TypeError for a value of the wrong type, and the builder checks each node's inputs and shapes.
    """
    strings = tuple[str, ...]
    builder = Builder()
    for item in fields["inputs"]:
        builder.input(convert(item["name"], str), convert(item["shape"], Shape))
    for entry in entries:
        if entry.role in ROLES:
            builder.tensor(entry.name, Tensor(entry.shape, entry.role))
    for item in fields["nodes"]:
        name, op = convert([item["name"], item["op"]], strings)
        node = Node(name, op, convert(item["inputs"], strings), convert(item["outputs"], strings), item["attributes"])
        builder.node(node)

    outputs = convert(fields["outputs"], strings)
    classes = convert(fields["classes"], strings | None)
    builder.check_outputs(outputs)
    if classes is not None and len(classes) not in class_counts(builder.nodes, builder.shapes, outputs[0]):
        raise ShapeError(f"it names {len(classes)} classes for an output of shape {builder.shapes[outputs[0]]}")
    task = fields["task"]
    preparation = fields["preparation"]
    input_shape = next(iter(builder.inputs.values()))
    return Graph(
        builder.inputs,
        builder.nodes,
        outputs,
        builder.tensors,
        batched=convert(fields["batched"], bool),
        classes=classes,
        task=None if task is None else check_choice("task", task, TASKS),
        preparation=None if preparation is None else Preparation(**preparation).checked(input_shape),
        card=ModelCard.from_metadata(convert(fields["metadata"], dict[str, str])),
    )


def read_tensor(file: BinaryIO, path: PathLike, entry: Entry, target: np.ndarray | None) -> None:
    """Read the file's next tensor into `target`, a flat float32 array with room for its padding, and verify it.

    If `target` is None, the tensor is only verified. CorruptError is raised if its checksum is wrong or its padding
    is not zeros.

    `entry` is the header's description of the tensor, and `entry.floats` is its stored size in units of 4 bytes,
    without the padding. `path` is for error messages.
    """
    if entry.quantized and target is not None:
        read_quantized_tensor(file, path, entry, target)
        return
    padded_size = memory.whole_lines(entry.floats)
    checksum = 0
    for start in range(0, padded_size, FLOATS_PER_READ):
        if target is None:
            chunk = np.empty(min(FLOATS_PER_READ, padded_size - start), np.float32)
        else:
            chunk = target[start : start + FLOATS_PER_READ]
        file.readinto(chunk)  # type: ignore[attr-defined]
        checksum = crc32(chunk.data, checksum)
    # The padding is shorter than a cache line, so all of it is in the last chunk.
    if checksum != entry.crc32 or chunk[entry.floats - start :].view(np.uint32).any():
        what = f"the tensor {entry.name!r}" if entry.role in ROLES else f"the {entry.role} of the tensor {entry.name!r}"
        raise CorruptError(f"{path} is corrupt: {what} fails its checksum")


def read_quantized_tensor(file: BinaryIO, path: PathLike, entry: Entry, target: np.ndarray) -> None:
    """Read and verify a tensor that is stored as row scales and int8 values, and put their products in `target`.

    `entry` is the header's description of the tensor, and `entry.floats` its stored size in units of 4 bytes. `target`
    is a flat float32 array. `path` is for error messages.
    """
    stored = memory.zeros(memory.whole_lines(entry.floats))  # with the file's padding to whole cache lines
    # The raw bytes are read as if they were floats: a float32 scale for each row, and then the int8 values.
    read_tensor(file, path, replace(entry, shape=(entry.floats,), quantized=False), stored)
    rows = entry.shape[0]
    size = math.prod(entry.shape)
    scales = stored[:rows, None]
    integers = stored[rows:].view(np.int8)[:size]
    with np.errstate(all="ignore"):
        target[:size] = (integers.reshape(rows, -1) * scales).ravel()
