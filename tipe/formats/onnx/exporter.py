"""A graph to ONNX, in inference form."""

import json
from dataclasses import asdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

from tipe.errors import ArgumentError, whole
from tipe.formats.onnx.document import byte_size
from tipe.formats.onnx.export_ops import EXPORTERS
from tipe.formats.onnx.writer import Writer
from tipe.formats.privacy import exported_card
from tipe.graph.ends import unit_nodes
from tipe.model import Model
from tipe.ops import op_of
from tipe.support.files import PathLike, as_path, replacing
from tipe.tasks import task_of

OPSET = 17
INLINE_LIMIT = 2**31 - 2**24  # protobuf's limit, less room for the graph


def convert(model: Model, batch_size: int | None = None, precision: str = "fp32") -> onnx.ModelProto:
    half = precision == "fp16"
    if half and model.network.graph.is_quantized:
        raise ArgumentError("a quantised model cannot be written as fp16; it is smaller as it is")
    graph, size = model.network.graph, "batch" if batch_size is None else whole("batch_size", batch_size)
    batch = [size] if graph.batched else []
    w = Writer(graph, np.float16 if half else np.float32, precision != "uint8")
    for name in graph.inputs:  # the file takes and gives float32 at any precision
        w.names[name] = w.emit("Cast", name, to=TensorProto.FLOAT16) if half else name
    units = unit_nodes(graph)
    for node in graph.nodes:
        w.node = node
        if half and node.name in units[:1]:
            w.names[node.inputs[0]] = w.emit("Cast", w.names[node.inputs[0]], to=TensorProto.FLOAT)
        w.dtype = np.float16 if half and node.name not in units else np.float32
        w.names[node.outputs[0]] = EXPORTERS[node.op](w, op_of(node), *node.inputs)

    outputs: list[str] = []
    automatic = {node.outputs[0] for node in graph.nodes if node.outputs[0] == node.name} | set(graph.inputs)
    for number, name in enumerate(graph.outputs, 1):
        title = f"output{number if len(graph.outputs) > 1 else ''}"
        title = w.unique(title) if name in automatic or name in outputs else name
        w.publish(w.emit("Cast", w.names[name], to=TensorProto.FLOAT) if half else w.names[name], title, outputs)
        outputs.append(title)

    def declare(title: str, name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(title, TensorProto.FLOAT, [*batch, *w.shapes[name]])

    inputs = [declare(name, name) for name in graph.inputs]
    body = helper.make_graph(w.nodes, "tipe", inputs, list(map(declare, outputs, graph.outputs)))
    opsets = [helper.make_opsetid("", OPSET)]
    proto = helper.make_model(
        body, producer_name="tipe", opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets)
    )
    for name, (array, role) in w.initializers.items():
        tensor = proto.graph.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(array, name))
        tensor.doc_string = role
    metadata = (
        exported_card(graph).to_metadata() | description(model) | ({"boxes": json.dumps(w.boxes)} if w.boxes else {})
    )
    helper.set_model_props(proto, metadata)
    return proto


def description(model: Model) -> dict[str, str]:
    """What the model predicts and how its input is made: as JSON for programs, and in words for people."""
    fields = {"task": model.task, "output_convention": task_of(model.network).convention}
    steps = "bytes are divided by 255, and any further normalisation is in the graph"
    if model.classes:
        fields["classes"] = json.dumps(model.classes)
    if record := model.preparation:
        fields["input"] = json.dumps(asdict(record))
        steps = f"{record}; {steps}"
    return fields | {"input_convention": f"float32; {steps}"}


def write(path: PathLike, model: onnx.ModelProto, external_data: bool = False) -> None:
    """Write one file or, on request or past 2 GB, also NAME.data beside it."""
    tensors = model.graph.initializer
    with replacing(path) as file:
        if external_data or sum(map(byte_size, tensors)) > INLINE_LIMIT:
            target = as_path(path).with_name(as_path(path).name + ".data")
            with replacing(target) as data:
                for tensor in tensors:
                    if byte_size(tensor) >= 1024:
                        data.write(bytes(-data.tell() % 64))
                        start = data.tell()
                        set_external_data(tensor, target.name, start, data.write(tensor.raw_data))
                        tensor.ClearField("raw_data")
                file.write(model.SerializeToString())  # before the data is put in place, in case the disk is full
                file.flush()
        else:
            file.write(model.SerializeToString())
