"""Any ONNX file, importable or not: its nodes in order, its declared shapes, and its tensors on demand."""

import contextlib
import graphlib
import heapq
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tipe.errors import CorruptError, FileError, LimitError, TruncatedError
from tipe.graph import MAX_NODES, Node
from tipe.graph.preparation import Preparation
from tipe.support import memory
from tipe.support.files import PathLike, as_path, reading
from tipe.tasks import TASKS

STANDARD = ("", "ai.onnx")
Declared = tuple[int | str, ...]  # a size that the file leaves open is its name, or "?"


class Document:
    def __init__(self, path: PathLike) -> None:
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
        self.opset = max((item.version for item in self.proto.opset_import if item.domain in STANDARD), default=0)
        self.metadata = {text(item.key): text(item.value) for item in self.proto.metadata_props}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.initializers |= {tensor.values.name: self._dense(tensor) for tensor in graph.sparse_initializer}
        self.inputs = [value for value in graph.input if value.name not in self.initializers]
        self.protos: dict[str, onnx.NodeProto] = {}
        with self.understood():
            self.nodes = self._in_order([self._node(i, proto) for i, proto in enumerate(graph.node)])

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names in the metadata, as tipe writes them. Other tools use the key in other ways."""
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            names = json.loads(self.metadata["classes"])
            if isinstance(names, list) and len(set(map(str, names))) == len(names):
                return tuple(map(str, names))
        return None

    @property
    def task(self) -> str | None:
        """The task in the metadata, if it is one of tipe's."""
        return self.metadata["task"] if self.metadata.get("task") in TASKS else None

    @property
    def preparation(self) -> Preparation | None:
        """The record in the metadata, as tipe writes it."""
        with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):
            return Preparation(**json.loads(self.metadata["input"]))
        return None

    @contextlib.contextmanager
    def understood(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise CorruptError(f"{self.path} is corrupt: {error}") from None

    def _node(self, index: int, proto: onnx.NodeProto) -> Node:
        name = text(proto.name) or f"{text(proto.op_type)}_{index}"
        while name in self.protos:
            name += f"_{index}"
        self.protos[name] = proto
        op = text(proto.op_type) if proto.domain in STANDARD else f"{text(proto.domain)}.{text(proto.op_type)}"
        attributes = {text(item.name): plain(onnx.helper.get_attribute_value(item)) for item in proto.attribute}
        if not all(isinstance(tensor, str) for tensor in [*proto.input, *proto.output]):
            raise ValueError(f"node {name!r} names a tensor in bytes that are not UTF-8")
        return Node(name, op, tuple(proto.input), tuple(proto.output), attributes)

    def _in_order(self, nodes: list[Node]) -> list[Node]:
        """Each node after those that it reads from, and otherwise as the file has them."""
        makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        sorter = graphlib.TopologicalSorter(
            {
                i: [makers[name] for name in reads(self.protos[node.name]) if name in makers]
                for i, node in enumerate(nodes)
            }
        )
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"its graph has a cycle: {' -> '.join(nodes[i].name for i in error.args[1])}") from None
        ordered: list[Node] = []
        ready: list[int] = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            ordered.append(nodes[ready[0]])
            sorter.done(heapq.heappop(ready))
        return ordered

    def _dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, places = self.array(sparse.values), self.array(sparse.indices)
        memory.require(3 * values.itemsize * math.prod(sparse.dims), f"the tensor {sparse.values.name!r}")
        with self.understood():
            dense = np.zeros(sparse.dims, values.dtype)
            at = tuple(places.T) if places.ndim == 2 else np.unravel_index(places, dense.shape)
            dense.flat[np.ravel_multi_index(at, dense.shape)] = values
        return onnx.numpy_helper.from_array(dense, sparse.values.name)

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        """A tensor's value, in its own type."""
        if isinstance(tensor, onnx.SparseTensorProto):
            tensor = self._dense(tensor)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._external(tensor))
        with self.understood():
            return onnx.numpy_helper.to_array(tensor)

    def _external(self, tensor: onnx.TensorProto) -> bytes:
        fields = {item.key: item.value for item in tensor.external_data}
        with self.understood():
            folder = Path(os.path.realpath(as_path(self.path).parent))
            source = Path(os.path.realpath(folder / fields["location"]))
            start, size = int(fields.get("offset", 0)), int(fields.get("length", byte_size(tensor)))
        if not source.is_relative_to(folder):
            raise FileError(f"{self.path} keeps {tensor.name!r} in {fields['location']}, outside the model's folder")
        if not source.is_file():
            raise FileError(
                f"{self.path} keeps its weights in {fields['location']}, which is missing: put it beside it"
            )
        if not 0 <= start <= start + size <= source.stat().st_size:
            raise TruncatedError(f"{source} is truncated, or is a Git LFS pointer: it ends before {tensor.name!r} does")
        memory.require(size, f"the tensor {tensor.name!r}")
        with reading(source) as file:
            file.seek(start)
            return file.read(size)


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node reads, from inside its subgraphs too."""
    inner = [n for item in node.attribute for graph in [item.g, *item.graphs] for n in graph.node]
    return [*node.input, *(name for n in inner for name in reads(n))]


def text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(plain, value))
    return text(value) if isinstance(value, bytes) else value


def byte_size(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def declared_shape(value: onnx.ValueInfoProto) -> Declared | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(d.dim_value if d.dim_value > 0 else text(d.dim_param) or "?" for d in value.type.tensor_type.shape.dim)


def declared_type(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        return str(value.type.WhichOneof("value")).removesuffix("_type")
    code = value.type.tensor_type.elem_type
    known = code in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(code).name.replace("object", "string") if known else "unknown"
