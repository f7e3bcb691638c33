"""Describes an ONNX file for `tipe.inspect`, whether or not tipe can import it."""

import contextlib

import numpy as np
import onnx

from tipe.errors import ArgumentError
from tipe.formats.inspection import Inspection, TensorInfo
from tipe.formats.onnx import InputShape
from tipe.formats.onnx.document import (
    DeclaredShape,
    Document,
    as_text,
    byte_size,
    declared_shape,
    declared_type,
    tensors_read_by,
)
from tipe.formats.onnx.importer import translate
from tipe.graph import Node
from tipe.support.files import PathLike


class OnnxInspection(Inspection):
    """The `Inspection` of an ONNX file.

    ONNX does not mark what is trainable. So `parameters` and `weight_bytes` count the initialisers, and the Constant
    nodes that hold more than one float.

    Args:
        path: The ONNX file.
    """

    def __init__(self, path: PathLike) -> None:
        """Read the ONNX file at `path`, and describe it without importing it."""
        document = Document(path)
        self._document = document
        self._tensors = constant_node_tensors(document) | document.initializers
        stored = {}
        with document.errors_as_corruption():
            for name, tensor in self._tensors.items():
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                stored[name] = TensorInfo(as_text(name), tuple(tensor.dims), dtype.name)
        # ONNX does not mark what is trainable. Initialisers count, and so do Constant nodes of more than one float.
        weight_names = [
            name
            for name, info in stored.items()
            if name in document.initializers or ("float" in info.dtype and info.size > 1)
        ]
        super().__init__(
            format="onnx",
            version=document.opset,
            inputs=[declared_info(value) for value in document.inputs],
            outputs=[declared_info(value) for value in document.proto.graph.output],
            nodes=document.nodes,
            stored=stored,
            parameters=sum(stored[name].size for name in weight_names),
            weight_bytes=sum(byte_size(self._tensors[name]) for name in weight_names),
            metadata=document.metadata,
            classes=document.classes,
            shapes=inferred_shapes(document.proto),
            task=document.task,
            preparation=document.preparation,
        )

    def unsupported(self, input_shape: InputShape | None = None) -> list[str]:
        """Try to import the file, and list all that would keep `tipe.load` from doing so.

        Args:
            input_shape: One sample's shape, or one for each input by name, if the file leaves sizes open.

        Returns:
            A line for each problem, with the nodes that have it. The list is empty if there is none.
        """
        return translate(self._document, input_shape).problem_lines()

    def inputs_of(self, node: Node) -> list[str]:
        """List the tensors that a node reads, including those that its subgraphs read.

        Args:
            node: One of `nodes`.

        Returns:
            The tensors' names, each once.
        """
        return list(dict.fromkeys(tensors_read_by(self._document.node_protos[node.name])))

    def _array(self, name: str) -> np.ndarray:
        """Return a stored tensor's value, or raise ArgumentError if it holds strings or complex numbers."""
        if self.stored[name].dtype.startswith(("object", "complex")):
            raise ArgumentError(f"the tensor {name!r} does not hold real numbers")
        return self._document.array(self._tensors[name])


def constant_node_tensors(document: Document) -> dict[str, onnx.TensorProto]:
    """Return the tensors that a file's Constant nodes hold, by the names of the nodes' outputs."""
    values = {
        node.outputs[0]: node.attributes.get("value")
        for node in document.nodes
        if node.op == "Constant" and node.outputs
    }
    return {name: value for name, value in values.items() if isinstance(value, onnx.TensorProto)}


def declared_info(value: onnx.ValueInfoProto) -> TensorInfo:
    """Return the name, shape and type that a file declares for an input or an output."""
    return TensorInfo(as_text(value.name), declared_shape(value), declared_type(value))


def inferred_shapes(model: onnx.ModelProto) -> dict[str, DeclaredShape]:
    """Return the tensors' shapes by name, from ONNX's shape inference. If that fails, return only the declared ones."""
    graph = model.graph
    with contextlib.suppress(Exception):  # shapes are a nicety, and inference raises errors of many types
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {}
    for value in [*graph.input, *graph.value_info, *graph.output]:
        shape = declared_shape(value)
        if shape is not None:
            shapes[value.name] = shape
    return shapes
