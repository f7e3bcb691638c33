"""ONNX to a graph: converts node after node, folds what is constant, and lists all that it cannot do."""

import contextlib
import dataclasses
import inspect
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from tipe.errors import (
    ArgumentError,
    CorruptError,
    FileError,
    LimitError,
    OpenShapeError,
    ShapeError,
    UnsupportedError,
    instance,
    whole,
)
from tipe.formats.onnx import InputShape, import_layers, import_maths, import_norms, import_shapes  # noqa: F401  (they register)
from tipe.formats.onnx.document import Document, declared_shape, declared_type, reads
from tipe.formats.onnx.folding import fold
from tipe.formats.onnx.translation import CONVERTERS, Flow, Known, MixesSamples, PerBatch, Translation, Unsupported
from tipe.graph import Graph, Node, class_counts, needed_for
from tipe.graph.card import ModelCard
from tipe.ops.boxes import Boxes
from tipe.ops.movement import Reshape
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.support.text import listed

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # an operator revised after this is refused until its converter has been checked
INPUT_TYPES = ("float32", "float16", "float64", "bfloat16", "uint8")
QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")  # whose converters work out constants themselves
UNKNOWN = object()  # the output of a node that could not be converted


def read(path: PathLike, input_shape: InputShape | None = None) -> Graph:
    attempt = translate(Document(path), input_shape)
    if attempt.problems:
        raise UnsupportedError(f"{path} cannot be imported:\n" + "\n".join(f"  {line}" for line in attempt.report()))
    if attempt.open_sizes:
        raise OpenShapeError(f"{path} {attempt.open_sizes}")
    if tied := attempt.t.tied:
        note(f"several layers of {path} share the tensor(s) {listed(list(tied), 5)}, which training will keep tied")
    return attempt.graph()


def translate(document: Document, input_shape: InputShape | None) -> "Attempt":
    """With the first axis as a batch if the graph keeps samples apart, and otherwise as one sample."""
    with contextlib.suppress(MixesSamples):
        return Attempt(document, input_shape, batched=True)
    return Attempt(document, input_shape, batched=False)


class Attempt:
    def __init__(self, document: Document, input_shape: InputShape | None, batched: bool) -> None:
        self.document = document
        self.problems: dict[str, list[str]] = defaultdict(list)  # what is wrong, and in which nodes
        self.open_sizes = ""
        self.values: dict[str, Any] = {}
        self.outputs = [value.name for value in document.proto.graph.output]
        self.boxes: Boxes | None = None  # tipe's own export says where its decoding starts, which is one op here
        if "boxes" in document.metadata and document.proto.producer_name == "tipe":
            with document.understood():
                stated = json.loads(document.metadata["boxes"])
                self.boxes, (heat, distances) = Boxes(**stated["settings"]), map(str, stated["maps"])
            self.outputs = [heat, distances]
        if not OLDEST_OPSET <= document.opset <= onnx.defs.onnx_opset_version():
            self.problems[f"opset {document.opset}: {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are read"] = []
        shapes = {value.name: self.input_shape(value, input_shape) for value in document.inputs}
        firsts = {shape[0] if shape and isinstance(shape[0], int) else None for shape in shapes.values()}
        self.t = Translation(document.opset, batched, max(firsts - {None}, default=None))  # type: ignore[type-var]
        self.t.keep_apart(len(firsts) == 1 and () not in shapes.values())
        for value in document.inputs:
            self.values[value.name] = self.input(value, shapes[value.name])

        widened = [dataclasses.replace(n, inputs=tuple(reads(document.protos[n.name]))) for n in document.nodes]
        needed = needed_for(widened, self.outputs)
        self.used = {name for node in needed for name in node.inputs} | set(self.outputs)
        names = {node.name for node in needed}
        for node in document.nodes:
            if node.name in names:
                self.convert(node)
        for name in self.outputs:
            self.t.keep_apart(
                not (isinstance(self.value(name), PerBatch) or getattr(self.value(name), "is_flat", False))
            )
            if isinstance(self.value(name), Known) or getattr(self.value(name), "integer", False):
                self.problems[f"the output {name!r} is constant, or is not made of floats"] = []

    def input_shape(self, value: onnx.ValueInfoProto, given: InputShape | None) -> tuple[int | str, ...] | None:
        """The declared shape, with open sizes filled in from `given`."""
        declared, names = declared_shape(value), [value.name for value in self.document.inputs]
        if isinstance(given, Mapping) and not set(given) <= set(names):
            raise ArgumentError(f"input_shape names {list(given)}, but {self.document.path} has the inputs {names}")
        sizes = given.get(value.name) if isinstance(given, Mapping) else given
        if sizes is None:
            return declared
        instance("each shape in input_shape", sizes, tuple | list, "a shape such as (3, 224, 224)")
        shape: tuple[int | str, ...] = tuple(whole("each size in input_shape", size) for size in sizes)
        if declared is None:
            return ("?", *shape)
        if len(shape) == len(declared) - 1:
            shape = (declared[0], *shape)
        if len(shape) != len(declared) or any(
            isinstance(d, int) and d != s for d, s in zip(declared, shape, strict=True)
        ):
            raise ShapeError(f"input_shape is {tuple(sizes)}, but the input {value.name!r} is declared as {declared}")
        return shape

    def input(self, value: onnx.ValueInfoProto, shape: tuple[int | str, ...] | None) -> Any:
        t, kind = self.t, declared_type(value)
        if kind not in INPUT_TYPES:
            self.problems[f"the input {value.name!r} is {kind}; inputs must be floats or uint8"] = []
            return UNKNOWN
        if shape is None or any(isinstance(size, str) for size in shape[1:]):
            self.open_sizes = (
                f"leaves the shape of its input {value.name!r} open: {shape}. Give one sample's shape, "
                "as in input_shape=(3, 224, 224) or --input-shape 3,224,224"
            )
            return UNKNOWN
        sizes = tuple(size if isinstance(size, int) else 1 for size in shape)[t.batched :]
        x = Flow(t.builder.input(value.name, sizes), sizes)
        if kind == "uint8":  # tipe divides bytes by 255 on their way in
            t.node = Node(f"{value.name}.bytes", "Mul", (), ("",))
            x = dataclasses.replace(import_maths.combine(t, "Mul", x, 255), integer=True)
        return x

    def value(self, name: str) -> Any:
        if name and name not in self.values:
            if name not in self.document.initializers:
                raise CorruptError(f"{self.document.path} is corrupt: nothing gives the tensor {name!r} a value")
            tensor = self.document.initializers[name]
            self.values[name] = Known(name, self.document.array(tensor), tensor.doc_string)
        return self.values.get(name)

    def convert(self, node: Node) -> None:
        inputs, self.t.node = [self.value(name) for name in node.inputs], node
        results: Any = [UNKNOWN] * len(node.outputs)
        try:
            if not any(isinstance(x, Flow) or x is UNKNOWN for x in inputs) and node.op not in QUANTIZATION_OPS:
                results = fold(self.document, self.t, inputs, is_convertible=not self.refusals(node))
            elif refusals := self.refusals(node):
                for refusal in refusals:
                    self.problems[refusal].append(node.name)
            elif not any(x is UNKNOWN for x in inputs):
                results = self.apply(node, inputs)
        except (FileError, LimitError, MixesSamples):
            raise
        except (Unsupported, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            self.t.keep_apart(not isinstance(error, ShapeError) or not self.t.batch)
            reason = str(error).partition("): ")[2] or error
            self.problems[
                f"{node.op}: {reason if isinstance(error, Unsupported | ShapeError) else repr(error)}"
            ].append(node.name)
        for index, name in enumerate(node.outputs):
            result = results[index] if index < len(results) else UNKNOWN
            if index >= len(results) and name and name in self.used:
                self.problems[f"{node.op}: its output number {index + 1}"].append(node.name)
            if isinstance(result, PerBatch) and all(np.array_equal(result.arrays[0], x) for x in result.arrays):
                result = result.arrays[0]
            if name:
                self.values[name] = (
                    Known(name, np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result
                )

    def refusals(self, node: Node) -> list[str]:
        """What is wrong with a node, whatever its inputs turn out to be."""
        opset = min(max(self.document.opset, OLDEST_OPSET), onnx.defs.onnx_opset_version())
        if node.op not in CONVERTERS or not onnx.defs.has(node.op, opset):
            return [node.op]
        converter, schema = CONVERTERS[node.op], onnx.defs.get_schema(node.op, opset)
        if schema.since_version > NEWEST_OPSET:
            return [f"{node.op}: its revision of opset {schema.since_version}"]
        honoured = inspect.signature(converter.function).parameters.keys() & schema.attributes.keys()
        return [
            f"{node.op}: the attribute {name}={value!r:.40}"
            for name, value in node.attributes.items()
            if name not in honoured
            or value not in list(converter.only.get(name, [value]))
            or (name == "kernel_shape" and np.size(value) > 2)
        ]

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        converter = CONVERTERS[node.op]
        self.t.keep_apart(node.op == "Gather" or not any(isinstance(x, Flow) and x.is_flat for x in inputs))
        integer = any(isinstance(x, Flow) and x.integer for x in inputs)
        if integer and not converter.moves and node.op != "MaxPool":
            raise Unsupported("arithmetic on integers")
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = converter.function(self.t, *inputs, **node.attributes)
        results = results if isinstance(results, list) else [results]
        if integer and node.op not in ("Cast", "DequantizeLinear"):
            return [dataclasses.replace(y, integer=True) if isinstance(y, Flow) else y for y in results]
        return results

    def report(self) -> list[str]:
        return [
            f"{problem} ({'nodes' if nodes[1:] else 'node'} {', '.join(map(repr, nodes))})" if nodes else problem
            for problem, nodes in self.problems.items()
        ]

    def graph(self) -> Graph:
        builder, outputs = self.t.builder, []
        for name in self.outputs:  # under their own names
            y = self.values[name]
            # A step on its way took the name.
            if y.name != name and any(name in node.outputs for node in builder.nodes):
                builder.rename(name, builder.unique(name))
            same = y.name == name or name in builder.shapes
            outputs.append(
                y.name if same else builder.add(Reshape(y.shape), y.name, name=f"{name}.output", output=name)
            )
        if self.boxes:
            outputs = [builder.add(self.boxes, *outputs, name="boxes")]
        document, classes, record = self.document, self.document.classes, self.document.preparation
        if classes and len(classes) not in class_counts(builder.nodes, builder.shapes, outputs[0]):
            classes = None
        if record:
            with document.understood():
                record.checked(next(iter(builder.inputs.values())))
        taken = {
            "classes": classes,
            "task": document.task,
            "input": record,
            "input_convention": True,
            "boxes": self.boxes,
        }
        taken["output_convention"] = document.task
        metadata = {key: value for key, value in document.metadata.items() if not taken.get(key)}
        details = {
            "classes": classes,
            "task": document.task,
            "preparation": record,
            "card": ModelCard.from_metadata(metadata),
        }
        return builder.finish(outputs, batched=self.t.batched, **details)
