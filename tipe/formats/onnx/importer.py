"""Imports an ONNX file as a graph: converts node after node, folds what is constant, and lists all that it cannot do.

`translation.py` explains the types of values, and what a batched and an unbatched import are.
"""

import contextlib
import dataclasses
import inspect
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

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
    check_int,
    check_type,
)
from tipe.formats.onnx import InputShape, import_layers, import_maths, import_norms, import_shapes  # noqa: F401  (they register)
from tipe.formats.onnx.document import DeclaredShape, Document, declared_shape, declared_type, tensors_read_by
from tipe.formats.onnx.folding import FoldedInput, fold
from tipe.formats.onnx.translation import (
    CONVERTERS,
    BatchDependent,
    Computed,
    Constant,
    MixesSamples,
    Translation,
    Unsupported,
)
from tipe.graph import Graph, Node, class_counts, nodes_needed_for
from tipe.graph.card import ModelCard
from tipe.ops.boxes import Boxes
from tipe.ops.movement import Reshape
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.support.text import listed

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # an operator revised after this is refused until its converter has been checked
INPUT_TYPES = ("float32", "float16", "float64", "bfloat16", "uint8")
QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")  # whose converters evaluate constants themselves
UNKNOWN = object()  # the value of a tensor whose input or node could not be converted


def read(path: PathLike, input_shape: InputShape | None = None) -> Graph:
    """Import an ONNX file, and return its graph. A note is printed if several layers share a parameter.

    Args:
        path: The file.
        input_shape: One sample's shape, or one for each input by name, if the file leaves sizes open.

    Raises:
        UnsupportedError: If anything cannot be imported. The message lists every problem.
        OpenShapeError: If `input_shape` is needed, and is not given.
    """
    attempt = translate(Document(path), input_shape)
    if attempt.problems:
        lines = "\n".join(f"  {line}" for line in attempt.problem_lines())
        raise UnsupportedError(f"{path} cannot be imported:\n{lines}")
    if attempt.open_shape_message:
        raise OpenShapeError(f"{path} {attempt.open_shape_message}")
    tied = list(attempt.translation.tied_parameters)
    if tied:
        note(f"several layers of {path} share the tensor(s) {listed(tied, 5)}, which training will keep tied")
    return attempt.graph()


def translate(document: Document, input_shape: InputShape | None) -> "ImportAttempt":
    """Convert a file's nodes, and return the attempt, which holds the result and any problems.

    The first axis is taken as a batch. If a node turns out to mix samples, the whole input is taken as one sample.
    `input_shape` is the user's shape for inputs whose sizes the file leaves open.
    """
    with contextlib.suppress(MixesSamples):
        return ImportAttempt(document, input_shape, batched=True)
    return ImportAttempt(document, input_shape, batched=False)


class ImportAttempt:
    """One pass over an ONNX file, which converts every node that the outputs need, and collects all the problems.

    Args:
        document: The parsed file.
        input_shape: The user's shape for inputs whose sizes the file leaves open.
        batched: Whether the first axis is taken as a batch of independent samples.

    Attributes:
        problems: For each message about what cannot be imported, the names of the nodes that it concerns, if any.
        open_shape_message: What to say if an input's shape is still open, or else "".
        values: Each ONNX tensor so far, by name: a Computed, a Constant, a BatchDependent or UNKNOWN.
        outputs: The names of the ONNX tensors to import.
        boxes: The op that decodes those outputs, if the file is a detector that tipe exported.
        translation: The graph that is being built.

    Raises:
        MixesSamples: If `batched` is True, but the file does not keep its samples independent.
    """

    def __init__(self, document: Document, input_shape: InputShape | None, batched: bool) -> None:
        """Convert the whole `document`, noting in `problems` whatever cannot be imported.

        `input_shape` fills in sizes that the file leaves open. If `batched`, the first axis is taken as a batch of
        independent samples, and MixesSamples is raised if the file contradicts that.
        """
        self.document = document
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.open_shape_message = ""
        self.values: dict[str, object] = {}
        self.outputs, self.boxes = outputs_to_import(document)
        latest_opset = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= document.opset <= latest_opset:
            self.problems[f"opset {document.opset}: {OLDEST_OPSET} to {latest_opset} are read"] = []

        shapes = {value.name: self.resolved_input_shape(value, input_shape) for value in document.inputs}
        batch_sizes = {fixed_batch_size(shape) for shape in shapes.values()}
        batch_size = max((size for size in batch_sizes if size is not None), default=None)
        self.translation = Translation(document.opset, batched, batch_size)
        # The first axis can be a batch only if every input has one, and they agree on its size. Otherwise a batched
        # attempt raises MixesSamples here.
        has_scalar_input = () in shapes.values()
        self.translation.require_separate_samples(len(batch_sizes) == 1 and not has_scalar_input)
        for value in document.inputs:
            self.values[value.name] = self.add_input(value, shapes[value.name])

        self.convert_needed_nodes()
        for name in self.outputs:
            self.check_output(name)

    def resolved_input_shape(self, value: onnx.ValueInfoProto, given: InputShape | None) -> DeclaredShape | None:
        """Return an input's shape with its batch axis: the declared one, with open sizes filled in from `given`.

        The user's shape may include the batch axis or leave it out. The result is None if neither has a shape.

        Raises:
            ArgumentError: If `given` names an input that does not exist, or does not hold shapes.
            ShapeError: If it contradicts the declared shape.
        """
        declared = declared_shape(value)
        names = [one.name for one in self.document.inputs]
        if isinstance(given, Mapping) and not set(given) <= set(names):
            raise ArgumentError(f"input_shape names {list(given)}, but {self.document.path} has the inputs {names}")
        sizes = given.get(value.name) if isinstance(given, Mapping) else given
        if sizes is None:
            return declared
        check_type("each shape in input_shape", sizes, tuple | list, "a shape such as (3, 224, 224)")
        shape: DeclaredShape = tuple(check_int("each size in input_shape", size) for size in sizes)
        if declared is None:
            return ("?", *shape)
        if len(shape) == len(declared) - 1:
            shape = (declared[0], *shape)
        if not fits_declared_shape(shape, declared):
            raise ShapeError(f"input_shape is {tuple(sizes)}, but the input {value.name!r} is declared as {declared}")
        return shape

    def add_input(self, value: onnx.ValueInfoProto, shape: DeclaredShape | None) -> object:
        """Add one of the file's inputs to the graph, and return it as an activation (`Computed`).

        `shape` includes the batch axis, and has a string for each size that the file leaves open. If a size after the
        first is open, or the input's type is unsupported, note that and return UNKNOWN.
        """
        translation = self.translation
        dtype = declared_type(value)
        if dtype not in INPUT_TYPES:
            self.problems[f"the input {value.name!r} is {dtype}; inputs must be floats or uint8"] = []
            return UNKNOWN
        if shape is None or any(isinstance(size, str) for size in shape[1:]):
            self.open_shape_message = (
                f"leaves the shape of its input {value.name!r} open: {shape}. Give one sample's shape, "
                "as in input_shape=(3, 224, 224) or --input-shape 3,224,224"
            )
            return UNKNOWN
        sizes = tuple(size if isinstance(size, int) else 1 for size in shape)
        if translation.batched:
            sizes = sizes[1:]
        x = Computed(translation.builder.input(value.name, sizes), sizes)
        if dtype == "uint8":  # tipe divides bytes by 255 on their way in, which must be undone
            # New layers are named after the current node, so one is made up for this layer.
            translation.node = Node(f"{value.name}.bytes", "Mul", (), ("",))
            x = dataclasses.replace(import_maths.add_binary_op(translation, "Mul", x, 255), is_integer=True)
        return x

    def convert_needed_nodes(self) -> None:
        """Convert, in running order, each node that the outputs depend on.

        A node such as If or Loop holds subgraphs, and the tensors that those read count as the node's inputs.
        """
        with_subgraph_inputs = [
            dataclasses.replace(node, inputs=tuple(tensors_read_by(self.document.node_protos[node.name])))
            for node in self.document.nodes
        ]
        needed = nodes_needed_for(with_subgraph_inputs, self.outputs)
        used_tensors = {name for node in needed for name in node.inputs} | set(self.outputs)
        needed_names = {node.name for node in needed}
        for node in self.document.nodes:
            if node.name in needed_names:
                self.bind_outputs(node, self.convert(node), used_tensors)

    def check_output(self, name: str) -> None:
        """Note a problem if an output is constant or holds integers. Raise MixesSamples if it has no batch axis.

        Two types of output lack that axis: a BatchDependent, such as a shape, which depends only on the batch size; and
        an activation (`Computed`) that was flattened together with its batch axis. `require_separate_samples` raises if
        its argument is false, which restarts the import with the whole input as one sample.
        """
        value = self.value_of(name)
        is_merged_with_batch = isinstance(value, Computed) and value.is_merged_with_batch
        self.translation.require_separate_samples(not isinstance(value, BatchDependent) and not is_merged_with_batch)
        if isinstance(value, Constant) or (isinstance(value, Computed) and value.is_integer):
            self.problems[f"the output {name!r} is constant, or is not made of floats"] = []

    def value_of(self, name: str) -> object:
        """Return the value of an ONNX tensor, decoding an initialiser on first use.

        The empty name, by which ONNX leaves out an optional input, gives None.
        """
        if name and name not in self.values:
            if name not in self.document.initializers:
                raise CorruptError(f"{self.document.path} is corrupt: nothing gives the tensor {name!r} a value")
            tensor = self.document.initializers[name]
            # tipe's exporter notes in the doc string whether a tensor is a "parameter", a "statistic" or a "constant".
            self.values[name] = Constant(name, self.document.array(tensor), role=tensor.doc_string)
        return self.values.get(name)

    def convert(self, node: Node) -> Sequence[object]:
        """Fold or convert one node, and return the values of its outputs.

        If that fails, the reason is added to `problems` and the outputs are UNKNOWN, so that the import can go on
        and report every problem at once.

        To fold a node is to evaluate it now, which is possible if no input is an activation (`Computed`). Otherwise its
        converter adds layers to the graph. MixesSamples is passed on, to restart the import without a batch axis.
        """
        inputs = [self.value_of(name) for name in node.inputs]
        self.translation.node = node
        has_unknown_input = any(x is UNKNOWN for x in inputs)
        has_computed_input = any(isinstance(x, Computed) for x in inputs)
        try:
            if is_own_repetition(node, inputs):  # which is not folded, so that a parameter stays trainable
                stored = cast(Constant, inputs[0])
                return [self.translation.add(Reshape(stored.array.shape), self.translation.store(stored, "constant"))]
            # The converters of QuantizeLinear and DequantizeLinear evaluate constants themselves.
            if not has_unknown_input and not has_computed_input and node.op not in QUANTIZATION_OPS:
                constants = cast(list[FoldedInput], inputs)
                return fold(self.document, self.translation, constants, is_convertible=not self.refusals(node))
            refusals = self.refusals(node)
            for refusal in refusals:
                self.problems[refusal].append(node.name)
            if not refusals and not has_unknown_input:
                return self.run_converter(node, inputs)
        except (FileError, LimitError, MixesSamples):
            raise
        except (Unsupported, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            # If the file fixes its batch size, a ShapeError may come from taking the first axis as a batch. The call
            # below then raises MixesSamples, unless this attempt is already without a batch axis.
            may_fit_unbatched = isinstance(error, ShapeError) and self.translation.batch_size
            self.translation.require_separate_samples(not may_fit_unbatched)
            self.problems[f"{node.op}: {failure_reason(error)}"].append(node.name)
        return [UNKNOWN] * len(node.outputs)

    def bind_outputs(self, node: Node, results: Sequence[object], used_tensors: set[str]) -> None:
        """Enter a node's `results` in `values` under the names of its outputs.

        An array becomes a Constant, as does a BatchDependent that is the same at every batch size. An output that has
        no result, such as MaxPool's indices, is a problem only if it is among the `used_tensors`.
        """
        for index, name in enumerate(node.outputs):
            if not name:
                continue
            result = results[index] if index < len(results) else UNKNOWN
            if index >= len(results) and name in used_tensors:
                self.problems[f"{node.op}: its output number {index + 1}"].append(node.name)
            # A BatchDependent, such as a tensor's shape, has an array for each of a few trial batch sizes.
            if isinstance(result, BatchDependent) and all(np.array_equal(result.arrays[0], x) for x in result.arrays):
                result = result.arrays[0]
            if isinstance(result, np.ndarray | np.generic):
                result = Constant(name, np.asarray(result))
            self.values[name] = result

    def refusals(self, node: Node) -> list[str]:
        """Return the reasons why a node cannot be converted, whatever its inputs are. The list may be empty.

        Its operator may have no converter or be of too new a revision, or an attribute or its value may be unsupported.
        """
        opset = min(max(self.document.opset, OLDEST_OPSET), onnx.defs.onnx_opset_version())
        if node.op not in CONVERTERS or not onnx.defs.has(node.op, opset):
            return [node.op]
        converter = CONVERTERS[node.op]
        schema = onnx.defs.get_schema(node.op, opset)
        if schema.since_version > NEWEST_OPSET:
            return [f"{node.op}: its revision of opset {schema.since_version}"]
        # A converter supports the attributes that its function has parameters for, some only with certain values.
        supported_attributes = inspect.signature(converter.function).parameters.keys() & schema.attributes.keys()
        reasons = []
        for name, value in node.attributes.items():
            accepted_values = list(converter.accepted_values.get(name, [value]))
            has_too_many_axes = name == "kernel_shape" and np.size(value) > 3
            if name not in supported_attributes or value not in accepted_values or has_too_many_axes:
                reasons.append(f"{node.op}: the attribute {name}={value!r:.40}")
        return reasons

    def run_converter(self, node: Node, inputs: list[object]) -> list[object]:
        """Call a node's converter, and return its outputs as a list.

        tipe computes in floats. So an integer activation may only pass through ops that leave its values as they are,
        and their outputs are marked as integers in turn, until a Cast or a DequantizeLinear.
        """
        converter = CONVERTERS[node.op]
        activations = [x for x in inputs if isinstance(x, Computed)]
        # An input that `is_merged_with_batch` was flattened together with its batch axis of size 1. Only a Gather can
        # restore that axis, as in an export of PyTorch's `as_strided`. With any other op, `require_separate_samples`
        # raises, and the import restarts with the whole input as one sample.
        if node.op != "Gather":
            self.translation.require_separate_samples(not any(x.is_merged_with_batch for x in activations))
        has_integers = any(x.is_integer for x in activations)
        if has_integers and not converter.takes_integers and node.op != "MaxPool":
            raise Unsupported("arithmetic on integers")
        while inputs and inputs[-1] is None:  # optional inputs that are left out take the converter's defaults
            inputs.pop()
        returned = converter.function(self.translation, *inputs, **node.attributes)
        outputs = returned if isinstance(returned, list) else [returned]
        if has_integers and node.op not in ("Cast", "DequantizeLinear", "Where"):  # whose integers are its condition
            return [dataclasses.replace(y, is_integer=True) if isinstance(y, Computed) else y for y in outputs]
        return outputs

    def problem_lines(self) -> list[str]:
        """Return a line of text for each problem, such as "LSTM (nodes 'encoder', 'decoder')"."""
        lines = []
        for problem, node_names in self.problems.items():
            if node_names:
                noun = "nodes" if len(node_names) > 1 else "node"
                lines.append(f"{problem} ({noun} {', '.join(map(repr, node_names))})")
            else:
                lines.append(problem)
        return lines

    def add_output(self, name: str) -> str:
        """Give the file's output `name` the same name in the graph, where that is possible, and return its name."""
        builder = self.translation.builder
        y = cast(Computed, self.values[name])
        if y.name == name:
            return name
        if any(name in node.outputs for node in builder.nodes):  # a layer on the way to the output took the name
            builder.rename(name, builder.unique(name))
        if name in builder.shapes:  # an input or a stored tensor has the name, and must keep it
            return y.name
        # A Reshape to the same shape changes nothing, and serves only to carry the name.
        return builder.add(Reshape(y.shape), y.name, name=f"{name}.output", output=name)

    def graph(self) -> Graph:
        """Return the imported graph, with the file's classes, task, preparation and other metadata.

        Call this only if there are no problems. Class names that do not match the first output's size are not used.
        """
        document = self.document
        builder = self.translation.builder
        outputs = [self.add_output(name) for name in self.outputs]
        if self.boxes:  # a detector that tipe exported: this op decodes its two maps into boxes
            outputs = [builder.add(self.boxes, *outputs, name="boxes")]
        classes = document.classes
        if classes and len(classes) not in class_counts(builder.nodes, builder.shapes, outputs[0]):
            classes = None
        preparation = document.preparation
        if preparation:
            with document.errors_as_corruption():
                preparation.checked(next(iter(builder.inputs.values())))
        # The model's card keeps the file's metadata, except for the keys that have a true value below. The graph holds
        # those entries in fields or ops of its own, or else each export writes them anew.
        replacements = {
            "classes": classes,
            "task": document.task,
            "input": preparation,
            "input_convention": True,
            "output_convention": document.task,
            "boxes": self.boxes,
        }
        metadata = {key: value for key, value in document.metadata.items() if not replacements.get(key)}
        return builder.finish(
            outputs,
            batched=self.translation.batched,
            classes=classes,
            task=document.task,
            preparation=preparation,
            card=ModelCard.from_metadata(metadata),
        )


def outputs_to_import(document: Document) -> tuple[list[str], Boxes | None]:
    """Return the names of the tensors to import as outputs, and the op that decodes them into boxes, if any.

    These are usually the file's outputs and None. But the metadata of a detector that tipe exported names the two maps
    from which its boxes are decoded: a heat map of the objects' centres, and the distances to their sides. The many
    ONNX nodes after those maps are skipped, since one Boxes op does their work.
    """
    if "boxes" not in document.metadata or document.proto.producer_name != "tipe":
        return [value.name for value in document.proto.graph.output], None
    with document.errors_as_corruption():
        decoding = json.loads(document.metadata["boxes"])
        boxes = Boxes(**decoding["settings"])
        heat, distances = map(str, decoding["maps"])
    return [heat, distances], boxes


def fixed_batch_size(shape: DeclaredShape | None) -> int | None:
    """Return the size of a shape's first axis, or None if that is open or missing."""
    return shape[0] if shape and isinstance(shape[0], int) else None


def fits_declared_shape(shape: DeclaredShape, declared: DeclaredShape) -> bool:
    """Return True if `shape` has as many axes as the `declared` one, and agrees with every size that is not open."""
    if len(shape) != len(declared):
        return False
    return all(isinstance(wanted, str) or size == wanted for size, wanted in zip(shape, declared, strict=True))


def failure_reason(error: Exception) -> str:
    """Return the text that explains to a user why a converter raised `error`.

    The builder's prefix "layer 'name' (Op): " is dropped, so that nodes with the same problem share one line.
    An unexpected type of error is shown with its type.
    """
    if not isinstance(error, Unsupported | ShapeError):
        return repr(error)
    _, _, after_prefix = str(error).partition("): ")
    return after_prefix or str(error)


def is_own_repetition(node: Node, inputs: list[object]) -> bool:
    """Return whether a node repeats a tensor for each sample, as tipe's exporter does. Only its tensors have a role."""
    if node.op != "Expand" or len(inputs) != 2:
        return False
    tensor, shape = inputs
    if not (isinstance(tensor, Constant) and tensor.role and isinstance(shape, BatchDependent)):
        return False
    return all(tuple(sizes[1:]) == tensor.array.shape for sizes in shape.arrays)
