"""The view of an ONNX file."""

import contextlib
from typing import Any

import numpy as np
import onnx

from tipe.errors import ArgumentError
from tipe.formats.inspection import Inspection, TensorInfo
from tipe.formats.onnx.document import Document, byte_size, declared_shape, declared_type, reads, text
from tipe.formats.onnx.importer import translate
from tipe.graph import Node
from tipe.support.files import PathLike


class OnnxInspection(Inspection):
    """Its weights are the initialisers, and Constant nodes that hold more than one float."""

    def __init__(self, path: PathLike) -> None:
        document = self._document = Document(path)
        graph = document.proto.graph
        held = {n.outputs[0]: n.attributes.get("value") for n in document.nodes if n.op == "Constant" and n.outputs}
        self._tensors = {name: t for name, t in held.items() if isinstance(t, onnx.TensorProto)} | document.initializers
        with document.understood():
            stored = {
                name: TensorInfo(text(name), tuple(t.dims), onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name)
                for name, t in self._tensors.items()
            }
        weights = [
            name
            for name, value in stored.items()
            if name in document.initializers or ("float" in value.dtype and value.size > 1)
        ]
        inputs, outputs = (
            [TensorInfo(text(value.name), declared_shape(value), declared_type(value)) for value in values]
            for values in (document.inputs, graph.output)
        )
        counts = sum(stored[name].size for name in weights), sum(byte_size(self._tensors[name]) for name in weights)
        with contextlib.suppress(Exception):  # shapes are a nicety, and inference raises all kinds
            graph = onnx.shape_inference.infer_shapes(document.proto, data_prop=True).graph
        values = [*graph.input, *graph.value_info, *graph.output]
        shapes = {value.name: shape for value in values if (shape := declared_shape(value)) is not None}
        super().__init__("onnx", document.opset, inputs, outputs, document.nodes, stored, *counts, document.metadata)
        self.classes, self.shapes = document.classes, shapes
        self.task, self.preparation = document.task, document.preparation

    def unsupported(self, input_shape: Any = None) -> list[str]:
        return translate(self._document, input_shape).report()

    def inputs_of(self, node: Node) -> list[str]:
        return list(dict.fromkeys(reads(self._document.protos[node.name])))

    def _array(self, name: str) -> np.ndarray:
        if self.stored[name].dtype.startswith(("object", "complex")):
            raise ArgumentError(f"the tensor {name!r} does not hold real numbers")
        return self._document.array(self._tensors[name])
