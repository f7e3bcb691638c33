"""Parses any ONNX file, importable or not: its nodes in running order, its declared shapes, and its tensors."""

import contextlib
import graphlib
import heapq
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tipe.errors import CorruptError, FileError, LimitError, TruncatedError
from tipe.graph import MAX_NODES, Node
from tipe.graph.preparation import Preparation
from tipe.support import memory
from tipe.support.files import PathLike, as_path, reading
from tipe.tasks import TASKS

STANDARD_DOMAINS = ("", "ai.onnx")
DeclaredShape = tuple[int | str, ...]  # a size that the file leaves open is its name, or "?"


class Document:
    """A parsed ONNX file. Its tensors are decoded only when `array` is called.

    Attributes:
        path: The file's path.
        proto: The file's protobuf message.
        opset: The version of the standard operator set, or 0 if the file uses none.
        metadata: The file's metadata, by key.
        initializers: The stored tensors by name. Sparse ones have been made dense.
        inputs: The graph's inputs, without those that are initialisers too.
        nodes: The nodes in running order, each with a unique name.
        node_protos: The protobuf message of each node, by that name.
    """

    def __init__(self, path: PathLike) -> None:
        """Parse the ONNX file at `path` and sort its nodes. A damaged or oversized file is refused."""
        self.path = path
        with reading(path) as file:
            try:
                self.proto = onnx.ModelProto.FromString(file.read())
            except DecodeError:
                raise TruncatedError(f"{path} is truncated or corrupt: it starts as ONNX, but does not parse") from None
        graph = self.proto.graph
        if not graph.output or not self.proto.opset_import:
            raise TruncatedError(f"{path} is truncated, or is not ONNX: it has no graph outputs or no opset")
        if len(graph.node) > MAX_NODES:
            raise LimitError(f"{path} has {len(graph.node):,} nodes; the limit is {MAX_NODES:,}")
        versions = [opset.version for opset in self.proto.opset_import if opset.domain in STANDARD_DOMAINS]
        self.opset = max(versions, default=0)
        self.metadata = {as_text(entry.key): as_text(entry.value) for entry in self.proto.metadata_props}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.initializers |= {tensor.values.name: self._to_dense(tensor) for tensor in graph.sparse_initializer}
        self.inputs = [value for value in graph.input if value.name not in self.initializers]
        self.node_protos: dict[str, onnx.NodeProto] = {}
        with self.errors_as_corruption():
            nodes = [self._read_node(index, proto) for index, proto in enumerate(graph.node)]
            self.nodes = self._in_running_order(nodes)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """Return the class names in the metadata if they are a JSON list of distinct names, as tipe writes them.

        Otherwise return None: other tools use the key "classes" in other ways.
        """
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            names = json.loads(self.metadata["classes"])
            if isinstance(names, list) and len(set(map(str, names))) == len(names):
                return tuple(map(str, names))
        return None

    @property
    def task(self) -> str | None:
        """Return the name of the task in the metadata, or None if it is missing or is not one of tipe's."""
        return self.metadata["task"] if self.metadata.get("task") in TASKS else None

    @property
    def preparation(self) -> Preparation | None:
        """Return how images are prepared for the model, or None unless the metadata holds that as tipe writes it."""
        with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):
            return Preparation(**json.loads(self.metadata["input"]))
        return None

    @contextlib.contextmanager
    def errors_as_corruption(self) -> Iterator[None]:
        """Turn the built-in errors that bad content causes inside a `with` block into a CorruptError for this file."""
        try:
            yield
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise CorruptError(f"{self.path} is corrupt: {error}") from None

    def _read_node(self, index: int, proto: onnx.NodeProto) -> Node:
        """Return the file's node number `index` as a Node with a unique name, and add it to `node_protos`.

        An operator from outside the standard gets its domain as a prefix, as in "com.microsoft.Gelu".
        """
        op = as_text(proto.op_type)
        name = as_text(proto.name) or f"{op}_{index}"
        while name in self.node_protos:
            name += f"_{index}"
        self.node_protos[name] = proto
        if proto.domain not in STANDARD_DOMAINS:
            op = f"{as_text(proto.domain)}.{op}"
        attributes = {
            as_text(attribute.name): plain_attribute(onnx.helper.get_attribute_value(attribute))
            for attribute in proto.attribute
        }
        if not all(isinstance(tensor, str) for tensor in [*proto.input, *proto.output]):
            raise ValueError(f"node {name!r} names a tensor in bytes that are not UTF-8")
        return Node(name, op, tuple(proto.input), tuple(proto.output), attributes)

    def _in_running_order(self, nodes: list[Node]) -> list[Node]:
        """Return the `nodes` sorted topologically, keeping the file's order wherever that is free.

        Raises:
            ValueError: If the graph has a cycle.
        """
        producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        predecessors = {}
        for index, node in enumerate(nodes):
            inputs = tensors_read_by(self.node_protos[node.name])
            predecessors[index] = [producers[name] for name in inputs if name in producers]
        sorter = graphlib.TopologicalSorter(predecessors)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(nodes[index].name for index in error.args[1])
            raise ValueError(f"its graph has a cycle: {cycle}") from None
        ordered: list[Node] = []
        ready: list[int] = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            earliest = heapq.heappop(ready)
            ordered.append(nodes[earliest])
            sorter.done(earliest)
        return ordered

    def _to_dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        """Return a sparse tensor as a dense one. Its indices may be rows of coordinates, or flat positions."""
        values = self.array(sparse.values)
        indices = self.array(sparse.indices)
        # Refuse a tensor that would not fit in memory, allowing for the copies that converting it makes.
        memory.require(3 * values.itemsize * math.prod(sparse.dims), f"the tensor {sparse.values.name!r}")
        with self.errors_as_corruption():
            dense = np.zeros(sparse.dims, values.dtype)
            coordinates = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)
            dense.flat[np.ravel_multi_index(coordinates, dense.shape)] = values
        return onnx.numpy_helper.from_array(dense, sparse.values.name)

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        """Return a tensor's value in its stored dtype, whether it is inline, sparse or in an external data file."""
        if isinstance(tensor, onnx.SparseTensorProto):
            tensor = self._to_dense(tensor)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw_data = self._read_external(tensor)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw_data)
        with self.errors_as_corruption():
            return onnx.numpy_helper.to_array(tensor)

    def _read_external(self, tensor: onnx.TensorProto) -> bytes:
        """Return the bytes of a tensor that is kept in an external data file.

        Raises:
            FileError: If that file is missing, or lies outside the model's folder once links are resolved.
            TruncatedError: If that file ends before the tensor does.
        """
        fields = {entry.key: entry.value for entry in tensor.external_data}
        with self.errors_as_corruption():
            folder = Path(os.path.realpath(as_path(self.path).parent))
            location = fields["location"]
            source = Path(os.path.realpath(folder / location))
            start = int(fields.get("offset", 0))
            size = int(fields.get("length", byte_size(tensor)))
        if not source.is_relative_to(folder):
            raise FileError(f"{self.path} keeps {tensor.name!r} in {location}, outside the model's folder")
        if not source.is_file():
            raise FileError(f"{self.path} keeps its weights in {location}, which is missing: put it beside it")
        if not 0 <= start <= start + size <= source.stat().st_size:
            raise TruncatedError(f"{source} is truncated, or is a Git LFS pointer: it ends before {tensor.name!r} does")
        memory.require(size, f"the tensor {tensor.name!r}")
        with reading(source) as file:
            file.seek(start)
            return file.read(size)


def tensors_read_by(node: onnx.NodeProto) -> list[str]:
    """Return the names of a node's inputs, and of all that the nodes in its subgraphs read, as in an If or a Loop."""
    names = list(node.input)
    for attribute in node.attribute:
        for subgraph in [attribute.g, *attribute.graphs]:
            for inner_node in subgraph.node:
                names += tensors_read_by(inner_node)
    return names


def as_text(value: str | bytes) -> str:
    """Return a protobuf string as a str. It may come as bytes, in which anything that is not UTF-8 is replaced."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def plain_attribute(value: object) -> object:
    """Return the value of a node's attribute with tuples in place of lists, and text in place of bytes."""
    if isinstance(value, list):
        return tuple(map(plain_attribute, value))
    return as_text(value) if isinstance(value, bytes) else value


def byte_size(tensor: onnx.TensorProto) -> int:
    """Return how many bytes a tensor's values take, going by its shape and dtype."""
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def declared_shape(value: onnx.ValueInfoProto) -> DeclaredShape | None:
    """Return the shape that the file declares for a tensor, such as ("batch", 3, 224, 224), or None if it has none.

    A size that the file leaves open is given by its name, or as "?" if it has no name.
    """
    if not value.type.tensor_type.HasField("shape"):
        return None
    sizes: list[int | str] = []
    for dimension in value.type.tensor_type.shape.dim:
        if dimension.dim_value > 0:
            sizes.append(dimension.dim_value)
        else:
            sizes.append(as_text(dimension.dim_param) or "?")
    return tuple(sizes)


def declared_type(value: onnx.ValueInfoProto) -> str:
    """Return the name of a value's declared type: a dtype such as "float32", a container's name, or "unknown"."""
    if not value.type.HasField("tensor_type"):
        return str(value.type.WhichOneof("value")).removesuffix("_type")
    code = value.type.tensor_type.elem_type
    if code not in onnx.helper.get_all_tensor_dtypes():
        return "unknown"
    return onnx.helper.tensor_dtype_to_np_dtype(code).name.replace("object", "string")
