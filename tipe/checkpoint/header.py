"""The JSON header of a .tipe file: its list of tensors, and the graph that they belong to."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from tipe.errors import ShapeError, check_choice
from tipe.graph import MAX_RANK, ROLES, Graph, Node, Shape, Tensor, class_counts
from tipe.graph.card import ModelCard
from tipe.graph.joined import JoinedGraph, name_in
from tipe.graph.preparation import Preparation
from tipe.ops import Builder
from tipe.support import memory
from tipe.support.chunks import ceil_div
from tipe.support.records import conform, convert
from tipe.tasks import TASKS

# The roles of a trainer's arrays, each of which has a value for each trained parameter.
SLOTS = ("first_moment", "second_moment", "velocity", "squared_updates", "accumulated", "average")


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
    """Raise ShapeError unless each entry of a slot is for a different one of the parameters, and has its shape.

    A slot is one array of a trainer's state, such as Adam's first moment. It has an entry for each trained parameter,
    whose name is the parameter's and whose role is the slot's name.
    """
    parameters = {(entry.name, entry.shape) for entry in entries if entry.role == "parameter"}
    in_slots = [(entry.role, entry.name, entry.shape) for entry in entries if entry.role in SLOTS]
    if len(set(in_slots)) < len(in_slots) or not parameters.issuperset(entry[1:] for entry in in_slots):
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


def joined_from_json(parts: dict[str, Any], entries: list[Entry]) -> JoinedGraph:
    """Return the graphs that the header's "parts" describe, joined. A part that is null has only a parameter."""
    graphs = {}
    for part, fields in parts.items():
        prefix = name_in(part, "")
        own = [replace(entry, name=entry.name[len(prefix) :]) for entry in entries if entry.name.startswith(prefix)]
        if fields is None:
            tensors = {entry.name: Tensor(entry.shape, entry.role) for entry in own if entry.role == "parameter"}
            graphs[part] = Graph({}, (), (), tensors)
        else:
            graphs[part] = graph_from_json(fields, own)
    return JoinedGraph(graphs)
