"""Exports a model to ONNX, for inference only."""

import json
from dataclasses import asdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

from tipe.errors import ArgumentError, FormatError, check_int
from tipe.formats.onnx.document import byte_size
from tipe.formats.onnx.export_ops import EXPORTERS
from tipe.formats.onnx.writer import Writer
from tipe.formats.privacy import exported_card
from tipe.graph.ends import float32_nodes
from tipe.model import Model
from tipe.ops import op_of
from tipe.support.files import PathLike, as_path, atomic_write
from tipe.tasks import predictor_of

OPSET = 17
INLINE_LIMIT = 2**31 - 2**24  # bytes of tensors in one file: protobuf's limit, less room for the graph
SMALLEST_EXTERNAL_TENSOR = 1024  # bytes
EXTERNAL_ALIGNMENT = 64  # bytes


def convert(model: Model, batch_size: int | None = None, precision: str = "fp32") -> onnx.ModelProto:
    """Return a model as an ONNX message, with its metadata. Inputs and outputs are float32 at any precision.

    Args:
        model: The model.
        batch_size: A fixed size for the batch axis, or None to leave it open.
        precision: "fp16" stores and computes in half precision. "uint8" writes a quantised model's bytes unsigned,
            and any other value writes them signed.

    Raises:
        ArgumentError: If a quantised model is asked for in fp16.
    """
    graph = model.network.graph
    is_fp16 = precision == "fp16"
    if is_fp16 and graph.is_quantized:
        raise ArgumentError("a quantised model cannot be written as fp16; it is smaller as it is")
    declared_batch_size = "batch" if batch_size is None else check_int("batch_size", batch_size)
    batch_axis = [declared_batch_size] if graph.batched else []
    writer = Writer(graph, np.float16 if is_fp16 else np.float32, is_signed=precision != "uint8")
    write_layers(writer, is_fp16)
    output_names = write_outputs(writer, is_fp16)

    def declare(onnx_name: str, tipe_name: str) -> onnx.ValueInfoProto:
        """Return the declaration of a float32 input or output, with the batch axis and a tipe tensor's shape."""
        return helper.make_tensor_value_info(onnx_name, TensorProto.FLOAT, [*batch_axis, *writer.shapes[tipe_name]])

    inputs = [declare(name, name) for name in graph.inputs]
    outputs = list(map(declare, output_names, graph.outputs))
    opsets = [helper.make_opsetid("", OPSET)]
    proto = helper.make_model(
        helper.make_graph(writer.nodes, "tipe", inputs, outputs),
        producer_name="tipe",
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
    )
    for name, (array, role) in writer.initializers.items():
        tensor = proto.graph.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(array, name))
        tensor.doc_string = role  # so that tipe's importer knows what is trainable
    # The card is the model's own metadata. An export leaves out the checksums of its training images.
    metadata = exported_card(graph).to_metadata() | usage_metadata(model)
    # A detector notes the maps and settings that its boxes come from, so that tipe can import the file again.
    if writer.box_decoding:
        metadata["boxes"] = json.dumps(writer.box_decoding)
    helper.set_model_props(proto, metadata)
    return proto


def write_layers(writer: Writer, is_fp16: bool) -> None:
    """Write the ONNX nodes for every layer of the writer's graph.

    In fp16, the inputs are first cast from float32. The last layers stay in float32 if they give the user's units or
    coordinates, which may not fit in fp16.
    """
    graph = writer.graph
    refused = [f"{node.op} (layer {node.name!r})" for node in graph.nodes if node.op not in EXPORTERS]
    if refused:
        raise FormatError(
            f"an ONNX export cannot hold {', '.join(refused)}: its predictions may not be random, or depend on the "
            "rest of the batch. Move that into the objective, or export the layers before it, with with_outputs"
        )
    for name in graph.inputs:
        writer.onnx_names[name] = writer.emit("Cast", name, to=TensorProto.FLOAT16) if is_fp16 else name
    in_float32 = float32_nodes(graph)
    for node in graph.nodes:
        # The writer names the ONNX nodes after this layer, and stores their constants in `writer.dtype`.
        writer.node = node
        # The first of those last layers casts its input back to float32.
        if is_fp16 and node.name in in_float32[:1]:
            x = node.inputs[0]
            writer.onnx_names[x] = writer.emit("Cast", writer.onnx_names[x], to=TensorProto.FLOAT)
        writer.dtype = np.float16 if is_fp16 and node.name not in in_float32 else np.float32
        # The op's exporter writes the ONNX nodes, and returns the name by which later layers read the result.
        writer.onnx_names[node.outputs[0]] = EXPORTERS[node.op](writer, op_of(node), *node.inputs)


def write_outputs(writer: Writer, is_fp16: bool) -> list[str]:
    """Give the graph's outputs their names in the file, cast them to float32 if needed, and return those names.

    An output keeps a name of its own, such as one from an imported file. One that is only named after its layer or an
    input, or that is listed twice, is called "output", or "output1", "output2" and so on if there are several.
    """
    graph = writer.graph
    automatic_names = {node.outputs[0] for node in graph.nodes if node.outputs[0] == node.name} | set(graph.inputs)
    output_names: list[str] = []
    for number, name in enumerate(graph.outputs, 1):
        output_name = name
        if name in automatic_names or name in output_names:
            output_name = writer.unique(f"output{number}" if len(graph.outputs) > 1 else "output")
        tensor = writer.onnx_names[name]
        if is_fp16:
            tensor = writer.emit("Cast", tensor, to=TensorProto.FLOAT)
        writer.rename_as_output(tensor, output_name, output_names)
        output_names.append(output_name)
    return output_names


def usage_metadata(model: Model) -> dict[str, str]:
    """Return the metadata that says what a model predicts and how its input is prepared.

    "classes" and "input" are JSON, for programs. "input_convention" and "output_convention" are in words, for people.
    """
    fields = {}
    if model.network.graph.task or model.classes:  # any other model, such as an encoder, has only a guess for a task
        fields = {"task": model.task, "output_convention": predictor_of(model.network).convention}
    steps = "bytes are divided by 255, and any further normalisation is in the graph"
    if model.classes:
        fields["classes"] = json.dumps(model.classes)
    preparation = model.preparation
    if preparation:
        fields["input"] = json.dumps(asdict(preparation))
        steps = f"{preparation}; {steps}"
    fields["input_convention"] = f"float32; {steps}"
    return fields


def write(path: PathLike, model: onnx.ModelProto, external_data: bool = False) -> None:
    """Write an ONNX message to `path`, replacing any file there only once the new one is complete.

    With `external_data`, or past protobuf's limit of 2 GB, the large tensors are moved out of `model` into a second
    file, whose name is that of `path` with ".data" added.
    """
    tensors = model.graph.initializer
    with atomic_write(path) as file:
        if not external_data and sum(map(byte_size, tensors)) <= INLINE_LIMIT:
            file.write(model.SerializeToString())
            return
        data_path = as_path(path).with_name(as_path(path).name + ".data")
        with atomic_write(data_path) as data_file:
            for tensor in tensors:
                if byte_size(tensor) >= SMALLEST_EXTERNAL_TENSOR:
                    data_file.write(bytes(-data_file.tell() % EXTERNAL_ALIGNMENT))
                    offset = data_file.tell()
                    length = data_file.write(tensor.raw_data)
                    set_external_data(tensor, data_path.name, offset, length)
                    tensor.ClearField("raw_data")
            file.write(model.SerializeToString())  # before the data file is put in place, in case the disk is full
            file.flush()
