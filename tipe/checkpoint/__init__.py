"""Reads and writes the .tipe format, which docs/format-tipe.md specifies.

A file is a preamble of fixed size, a JSON header, and the tensors, all under CRC-32 checksums. A "slot" is one array
of an optimiser's state, such as Adam's first moment. In memory it is one flat buffer, laid out like the parameters.
"""

import contextlib
import io
import json
import math
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from tipe.checkpoint import legacy
from tipe.checkpoint.header import Entry, check_entries, graph_from_json, graph_to_json, joined_from_json
from tipe.errors import (
    ArgumentError,
    CorruptError,
    FormatError,
    LimitError,
    ShapeError,
    TruncatedError,
    VersionError,
)
from tipe.graph import ROLES, Graph, Shape, levels
from tipe.graph.joined import JoinedGraph, name_in, parts_of
from tipe.support import memory
from tipe.support.files import PathLike, atomic_write, reading
from tipe.support.records import convert

MAGIC = b"\x89TIPE\r\n\x1a"
VERSION = 4
MAX_HEADER_BYTES = 16 * 2**20
ALIGNMENT = 64  # every tensor starts at a multiple of this many bytes
PREAMBLE = struct.Struct("<8sIIQI")  # magic, version, header size, file size, header checksum
PREAMBLE_SIZE = PREAMBLE.size + 4  # with the checksum of those fields, which follows them
FLOATS_PER_READ = 2**16  # few enough to be checksummed while they are still in the cache


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a .tipe file.

    Attributes:
        version: The format version that the file was written in.
        graph: The model, with its weights. It is a `JoinedGraph` if the file holds several.
        run: A training run's settings and progress, as JSON. None if the file holds only a model.
        slots: The optimiser's flat buffers by slot name. It is empty unless they were asked for.
    """

    version: int
    graph: Graph
    run: dict[str, Any] | None
    slots: dict[str, np.ndarray]


@dataclass(frozen=True)
class Contents:
    """What is to be written to a .tipe file.

    Attributes:
        graph: The model, or a `JoinedGraph` of several.
        run: A training run's settings and progress, as JSON.
        slots: The optimiser's state: by slot, such as "first_moment", a padded array for each trained parameter.
    """

    graph: Graph
    run: Mapping[str, object] | None = None
    slots: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)


def write(path: PathLike, contents: Contents | Graph) -> None:
    """Write a .tipe file, atomically. A graph alone makes a file of only a model."""
    blocks = encoded(contents if isinstance(contents, Contents) else Contents(contents), path)
    with atomic_write(path) as file:
        file.writelines(blocks)


def to_bytes(graph: Graph) -> bytes:
    """Return the .tipe file of a model, in memory."""
    return b"".join(encoded(Contents(graph), "the model"))


def from_bytes(content: bytes) -> Graph:
    """Return the model in a .tipe file that is in memory."""
    return read_stream(io.BytesIO(content), "the model", with_slots=False).graph


def encoded(contents: Contents, path: PathLike) -> list[bytes | memoryview]:
    """Return the pieces of a .tipe file, in order. The tensors are not copied. `path` is for error messages."""
    entries = []
    blocks: list[bytes | memoryview] = []
    data_size = 0
    for name, role, shape, array in arrays_to_store(contents):
        block = array.data
        is_quantized = array.dtype == np.int8
        entry = asdict(Entry(name, role, shape, data_size, crc32(block), is_quantized))
        if not is_quantized:
            del entry["quantized"]
        entries.append(entry)
        blocks.append(block)
        data_size += block.nbytes

    graph = contents.graph
    fields: dict[str, object]
    if isinstance(graph, JoinedGraph):
        fields = {"parts": {name: graph_to_json(part) if part.inputs else None for name, part in graph.parts.items()}}
    else:
        fields = {"graph": graph_to_json(graph)}
    fields |= {"tensors": entries, "run": contents.run}
    header = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    header += b" " * (-(PREAMBLE_SIZE + len(header)) % ALIGNMENT)
    if len(header) > MAX_HEADER_BYTES:
        raise LimitError(
            f"cannot write {path}: its header would be {len(header):,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    file_size = PREAMBLE_SIZE + len(header) + data_size
    preamble = PREAMBLE.pack(MAGIC, VERSION, len(header), file_size, crc32(header))
    return [preamble + struct.pack("<I", crc32(preamble)) + header, *blocks]


def arrays_to_store(contents: Contents) -> Iterator[tuple[str, str, Shape, np.ndarray]]:
    """Yield (name, role, shape, array) for the stored tensors of each model, and then for the slots.

    A slot is one array of the optimiser's state, such as Adam's first moment. It is stored in a piece for each trained
    parameter, with the slot's name as the role. Every array is flat, and is padded with zeros to a multiple of 64
    bytes. It holds float32, or the bytes of a quantised weight.
    """
    for part, graph in parts_of(contents.graph).items():
        for name, tensor in graph.tensors.items():
            # A quantised graph still holds floats. A weight is stored as int8 only if that loses nothing.
            is_rounded = graph.is_quantized and tensor.role == "parameter" and levels.is_rounded(graph.array(name))
            array = pack_quantized(graph.array(name)) if is_rounded else graph.padded(name)
            yield name_in(part, name), tensor.role, tensor.shape, array
    for slot, arrays in contents.slots.items():
        for name, array in arrays.items():
            yield name, slot, contents.graph.tensors[name].shape, array


def pack_quantized(weight: np.ndarray) -> np.ndarray:
    """Return the bytes that store a weight rounded to 8 bits: its rows' float32 scales, its int8 values, and zeros.

    `weight` holds floats, and each row (output channel) is made of whole multiples of that row's scale. The zeros pad
    the result to a multiple of ALIGNMENT bytes.
    """
    scale_bytes = levels.scales_of(weight).ravel().view(np.int8)
    stored = np.concatenate([scale_bytes, levels.multiples(weight).ravel()])
    return np.pad(stored, (0, -len(stored) % ALIGNMENT))


def read(path: PathLike, with_slots: bool = False) -> Checkpoint:
    """Read a .tipe file of this or any earlier format version.

    Every byte is verified against its checksum. That includes the optimiser's "slots", such as Adam's moments, though
    they are kept only if `with_slots` is true. Each slot is returned as one flat buffer, laid out like the parameters.
    """
    with reading(path) as file:
        return read_stream(file, path, with_slots)


def read_stream(file: BinaryIO, path: PathLike, with_slots: bool) -> Checkpoint:
    """Read an open .tipe file from its start, as `read` does. `path` is for error messages."""
    version, header, data_size = read_header(file, path)
    with reporting_corruption(path):
        fields = json.loads(header)
        legacy.upgrade_header(fields, version)
        entries = [Entry(**entry) for entry in fields["tensors"]]
        check_entries(entries, data_size)
        if "parts" in fields:
            graph: Graph = joined_from_json(fields["parts"], entries)
        else:
            graph = graph_from_json(fields["graph"], entries)
        # The training run's settings and progress, if they were saved. `convert` checks their type.
        run = convert(fields["run"], dict[str, Any] | None)
        views = {
            name_in(key, name): part.padded(name) for key, part in parts_of(graph).items() for name in part.tensors
        }
        # Each is a writable view of a tensor's place in its graph or in a slot, or None to only verify the tensor.
        targets = [views[entry.name] if entry.role in ROLES else None for entry in entries]

    slots: dict[str, np.ndarray] = {}
    for entry, target in zip(entries, targets, strict=True):
        if entry.role not in ROLES and with_slots:
            if entry.role not in slots:
                slots[entry.role] = memory.zeros(graph.ends["parameter"])  # the size of all the parameters
            target = graph.padded(entry.name, slots[entry.role])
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
    actual_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    preamble = file.read(PREAMBLE_SIZE)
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
