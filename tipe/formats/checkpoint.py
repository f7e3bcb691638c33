"""The .tipe format. docs/format-tipe.md specifies it."""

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
    one_of,
)
from tipe.formats import legacy
from tipe.graph import MAX_RANK, ROLES, Graph, Node, Shape, Tensor, class_counts, levels
from tipe.graph.card import ModelCard
from tipe.graph.preparation import Preparation
from tipe.ops import Builder
from tipe.support import memory
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike, reading, replacing
from tipe.support.records import conform, convert
from tipe.tasks import TASKS

MAGIC = b"\x89TIPE\r\n\x1a"
VERSION = 4
MAX_HEADER = 16 * 2**20
ALIGNMENT = 64
SLOTS = ("first_moment", "second_moment", "velocity")
PREAMBLE = struct.Struct("<8sIIQI")  # magic, version, header size, file size, header checksum; its own follows
PREAMBLE_SIZE = PREAMBLE.size + 4
PIECE = 2**16  # floats read at a time, few enough to be checksummed while still in the cache


@dataclass(frozen=True)
class Entry:
    """A tensor's place in the file. Its role is a graph's, or an optimiser's slot for the parameter of that name."""

    name: str
    role: str
    shape: tuple[int, ...]
    offset: int
    crc32: int
    quantized: bool = False  # whether it is a scale for each row, and then bytes

    def __post_init__(self) -> None:
        conform(self)

    @property
    def floats(self) -> int:
        """The room that its numbers take, without the zeros after them."""
        size = math.prod(self.shape)
        return self.shape[0] + ceil_div(size, 4) if self.quantized else size


@dataclass(frozen=True)
class Checkpoint:
    version: int
    graph: Graph
    run: dict[str, Any] | None
    slots: dict[str, np.ndarray]


def write(
    path: PathLike,
    graph: Graph,
    run: Mapping[str, Any] | None = None,
    slots: Mapping[str, np.ndarray] | None = None,
    live: Collection[str] = (),
) -> None:
    """Write a model and, for a run, its state and the optimiser's flat buffers for the parameters that are `live`."""
    parts: list[tuple[str, str, np.ndarray | None]] = [(name, t.role, None) for name, t in graph.tensors.items()]
    parts += [
        (name, slot, flat) for slot, flat in (slots or {}).items() for name in graph.names("parameter") if name in live
    ]
    blocks, entries, offset = [], [], 0
    for name, role, flat in parts:
        is_narrow = graph.is_quantized and role == "parameter" and levels.is_rounded(graph.array(name))
        blocks.append(block := (narrowed(graph.array(name)) if is_narrow else graph.padded(name, flat)).data)
        entry = asdict(Entry(name, role, graph.tensors[name].shape, offset, crc32(block), is_narrow))
        entries.append({key: value for key, value in entry.items() if value is not False})
        offset += block.nbytes
    description = {
        "inputs": [{"name": name, "shape": shape} for name, shape in graph.inputs.items()],
        "nodes": [vars(node) for node in graph.nodes],
        "outputs": graph.outputs,
        "batched": graph.batched,
        "classes": graph.classes,
        "task": graph.task,
        "preparation": graph.preparation and asdict(graph.preparation),
        "metadata": graph.card.to_metadata(),
    }
    fields = {"graph": description, "tensors": entries, "run": run}
    header = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    header += b" " * (-(PREAMBLE_SIZE + len(header)) % ALIGNMENT)
    if len(header) > MAX_HEADER:
        raise LimitError(f"cannot write {path}: its header would be {len(header):,} bytes; the limit is {MAX_HEADER:,}")
    preamble = PREAMBLE.pack(MAGIC, VERSION, len(header), PREAMBLE_SIZE + len(header) + offset, crc32(header))
    with replacing(path) as file:
        file.write(preamble + struct.pack("<I", crc32(preamble)) + header)
        file.writelines(blocks)


def narrowed(weight: np.ndarray) -> np.ndarray:
    stored = np.concatenate([levels.scales_of(weight).ravel().view(np.int8), levels.multiples(weight).ravel()])
    return np.pad(stored, (0, -len(stored) % ALIGNMENT))


def read(path: PathLike, with_slots: bool = False) -> Checkpoint:
    """Read a file and verify every byte of it, whether or not the optimiser's slots are wanted."""
    with reading(path) as file:
        version, header, data_size = read_header(file, path)
        with understood(path):
            fields = json.loads(header)
            legacy.upgrade_header(fields, version)
            entries = [Entry(**entry) for entry in fields["tensors"]]
            check_entries(entries, data_size)
            graph = read_graph(fields["graph"], entries)
            run = convert(fields["run"], dict[str, Any] | None)
        names = dict.fromkeys(entry.role for entry in entries if entry.role in SLOTS and with_slots)
        slots = {name: memory.zeros(graph.ends["parameter"]) for name in names}
        for entry in entries:
            is_wanted = entry.role in ROLES or entry.role in slots
            read_tensor(file, path, entry, graph.padded(entry.name, slots.get(entry.role)) if is_wanted else None)
    return Checkpoint(version, graph if version == VERSION else legacy.upgraded(graph), run, slots)


@contextlib.contextmanager
def understood(path: PathLike) -> Iterator[None]:
    """A header whose checksum holds may still describe nonsense."""
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{path}: {error}") from None
    except (ShapeError, ArgumentError) as error:
        raise CorruptError(f"{path} is corrupt: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{path} is corrupt: its header is malformed ({error!r:.200})") from None


def read_header(file: BinaryIO, path: PathLike) -> tuple[int, bytes, int]:
    """The version, the verified header, and the number of bytes after it."""
    start, actual = file.read(PREAMBLE_SIZE), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise FormatError(f"{path} is not a .tipe model file: it does not start with the magic number")
    if len(start) < PREAMBLE_SIZE:
        raise TruncatedError(f"{path} is truncated: it has only {actual} bytes")
    _, version, header_size, size, checksum = PREAMBLE.unpack_from(start)
    if start[-4:] != struct.pack("<I", crc32(start[:-4])):
        doubt = f", so its claim to be of the newer format version {version} is doubtful" if version > VERSION else ""
        raise CorruptError(f"{path} is corrupt: its first {PREAMBLE_SIZE} bytes fail their checksum{doubt}")
    if version > VERSION:
        raise VersionError(
            f"{path} was written by a newer version of tipe, in format {version}; "
            f"this one reads up to format {VERSION}, so upgrade it"
        )
    if header_size > MAX_HEADER:
        raise LimitError(f"{path} declares a header of {header_size:,} bytes; the limit is {MAX_HEADER:,}")
    if actual < size:
        raise TruncatedError(f"{path} is truncated: it has {actual:,} of its {size:,} bytes")
    if actual > size:
        raise CorruptError(f"{path} is corrupt: {actual - size:,} bytes follow its declared end")
    header = file.read(header_size)
    if crc32(header) != checksum:
        raise CorruptError(f"{path} is corrupt: its header fails its checksum")
    if version < 1 or (PREAMBLE_SIZE + header_size) % ALIGNMENT:
        raise CorruptError(f"{path} is corrupt: it declares format {version} and a header of {header_size} bytes")
    return version, header, size - PREAMBLE_SIZE - header_size


def check_entries(entries: list[Entry], data_size: int) -> None:
    """The tensors must fill the rest of the file exactly, and each slot must mirror the same parameters."""
    end = 0
    for entry in entries:
        if entry.offset != end or entry.role not in ROLES + SLOTS or len(entry.shape) > MAX_RANK:
            raise ShapeError(f"the tensor {entry.name!r} has a wrong offset, role or rank")
        if entry.quantized and (entry.role != "parameter" or len(entry.shape) < 2):
            raise ShapeError(f"the tensor {entry.name!r} cannot be quantised")
        end += 4 * memory.whole_lines(entry.floats)
    if end != data_size:
        raise ShapeError(f"its tensors need {end:,} bytes, but it holds {data_size:,}")
    listed = {role: [(e.name, e.shape) for e in entries if e.role == role] for role in ROLES + SLOTS}
    kept = {entry for slot in SLOTS for entry in listed[slot]}
    if any(listed[slot] not in ([], [entry for entry in listed["parameter"] if entry in kept]) for slot in SLOTS):
        raise ShapeError("the optimiser's state does not match the parameters")


def read_graph(fields: dict[str, Any], entries: list[Entry]) -> Graph:
    names = tuple[str, ...]
    builder = Builder()
    for item in fields["inputs"]:
        builder.input(convert(item["name"], str), convert(item["shape"], Shape))
    for entry in entries:
        if entry.role in ROLES:
            builder.tensor(entry.name, Tensor(entry.shape, entry.role))
    for item in fields["nodes"]:
        name, op = convert([item["name"], item["op"]], names)
        node = Node(name, op, convert(item["inputs"], names), convert(item["outputs"], names), item["attributes"])
        builder.node(node)
    outputs, classes = convert(fields["outputs"], names), convert(fields["classes"], names | None)
    builder.check_outputs(outputs)
    if classes is not None and len(classes) not in class_counts(builder.nodes, builder.shapes, outputs[0]):
        raise ShapeError(f"it names {len(classes)} classes for an output of shape {builder.shapes[outputs[0]]}")
    task, record, shape = fields["task"], fields["preparation"], next(iter(builder.inputs.values()))
    return Graph(
        builder.inputs,
        builder.nodes,
        outputs,
        builder.tensors,
        batched=convert(fields["batched"], bool),
        classes=classes,
        task=None if task is None else one_of("task", task, TASKS),
        preparation=None if record is None else Preparation(**record).checked(shape),
        card=ModelCard.from_metadata(convert(fields["metadata"], dict[str, str])),
    )


def read_tensor(file: BinaryIO, path: PathLike, entry: Entry, target: np.ndarray | None) -> None:
    """Read into `target`, or just verify."""
    if entry.quantized and target is not None:
        size, stored = math.prod(entry.shape), memory.zeros(memory.whole_lines(entry.floats))
        read_tensor(file, path, replace(entry, shape=(entry.floats,), quantized=False), stored)
        scales, multiples = stored[: entry.shape[0], None], stored[entry.shape[0] :].view(np.int8)[:size]
        with np.errstate(all="ignore"):
            target[:size] = (multiples.reshape(len(scales), -1) * scales).ravel()
        return
    size = entry.floats
    padded, checksum = memory.whole_lines(size), 0
    for start in range(0, padded, PIECE):
        piece = np.empty(min(PIECE, padded - start), np.float32) if target is None else target[start : start + PIECE]
        file.readinto(piece)  # type: ignore[attr-defined]
        checksum = crc32(piece.data, checksum)
    if checksum != entry.crc32 or piece[size - start :].view(np.uint32).any():
        what = f"the tensor {entry.name!r}" if entry.role in ROLES else f"the {entry.role} of the tensor {entry.name!r}"
        raise CorruptError(f"{path} is corrupt: {what} fails its checksum")
