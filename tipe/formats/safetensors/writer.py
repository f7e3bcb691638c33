"""A model's weights as a .safetensors file that timm loads."""

import json
from typing import Any

import numpy as np
from safetensors.numpy import save

from tipe.errors import FormatError, ShapeError
from tipe.formats.privacy import exported_card
from tipe.formats.safetensors import CONFIG
from tipe.formats.safetensors.architectures import ARCHITECTURES, Outline, layers_for, outline
from tipe.formats.safetensors.config import RESIZES
from tipe.graph import Node
from tipe.graph.ends import LINEAR, UNITS, head_of
from tipe.model import Model
from tipe.network.pooling import without_standards
from tipe.support.files import PathLike, replacing
from tipe.support.text import listed


def write(path: PathLike, model: Model) -> None:
    """The normalisation and the preparation go in the metadata, as timm's config.json has them."""
    model = Model.of(without_standards(model.network.graph))
    graph, record = model.network.graph, model.preparation
    found = record and record.layout == "NCHW" and recognised(model)
    if not (found and record):
        raise FormatError(
            f"cannot write {path}: timm has no name for this network. It must be one of {listed(ARCHITECTURES, 30)}, "
            "with its BatchNorm layers, and a head on its last stage alone (`train --stages 1`); "
            "other models move through ONNX"
        )
    architecture, plain, pairs, (mean, std) = found
    tensors: dict[str, np.ndarray] = {}
    for ours, theirs in pairs:
        arrays = {
            plain.files[new].timm: graph.array(old).reshape(plain.files[new].shape)
            for old, new in zip(ours.inputs, theirs.inputs, strict=True)
            if new in plain.files
        }
        if ours.op == "BatchNorm":  # only the sum of the variance and epsilon matters
            arrays[theirs.inputs[4]] = arrays[theirs.inputs[4]] + np.float32(
                ours.attributes["epsilon"] - layers_for(architecture).eps
            )
            arrays[f"{theirs.name}.num_batches_tracked"] = np.zeros((), np.int64)
        tensors |= arrays
    if UNITS[0] in graph.tensors:  # a regression's units go into its last layer
        (scale, offset), (_, weight, bias) = map(graph.array, UNITS), pairs[-1][1].inputs
        tensors[weight], tensors[bias] = tensors[weight] * scale.reshape(-1, 1), tensors[bias] * scale + offset
    mode = next(mode for mode, resize in RESIZES.items() if resize == record.resize)
    config: dict[str, Any] = {
        "architecture": architecture,
        "num_classes": model.network.output_size,
        "task": model.task,
    }
    config["label_names"] = model.classes
    config["pretrained_cfg"] = {
        "input_size": record.shape,
        "interpolation": record.interpolation,
        "mean": mean,
        "std": std,
    }
    config["pretrained_cfg"] |= {"crop_pct": record.crop, "crop_mode": mode}
    config["scale"], config["background"] = record.scale, record.background
    config["metadata"] = exported_card(graph).to_metadata()
    with replacing(path) as file:
        file.write(save(tensors, {CONFIG: json.dumps(config)}))


def recognised(model: Model) -> tuple[str, Outline, list[tuple[Node, Node]], tuple[list[float], list[float]]] | None:
    """The architecture that has the same layers, whatever their names; its outline; their pairs; the normalisation."""
    graph = model.network.graph
    try:
        head, *tail = head_of(graph)
    except ShapeError:
        return None
    first = next(i for i, node in enumerate(graph.nodes) if node.op in LINEAR)
    before, body = graph.nodes[:first], list(graph.nodes[first : graph.nodes.index(head) + 1])
    channels = next(iter(graph.inputs.values()))[0]
    extra = [
        node for node in tail if node.op not in ("Softmax", "LogSoftmax", "Sigmoid") and node.inputs[-1] not in UNITS
    ]
    if extra or [node.op for node in before] not in ([], ["Sub", "Div"]):
        return None
    numbers = [graph.array(node.inputs[1]).ravel() for node in before if node.inputs[1] in graph.tensors]
    if len(numbers) != len(before) or any(array.size not in (1, channels) for array in numbers):
        return None
    mean, std = (np.broadcast_to(array, channels).tolist() for array in numbers or (0.0, 1.0))
    for architecture in ARCHITECTURES:
        try:
            plain = outline(architecture, model.network.output_size, model.network.input_shape)
        except ShapeError:  # the pictures are too small for it
            continue
        if structure(body, graph.tensors) == structure(plain.net.nodes, plain.net.tensors):
            kept = [node for node in body if node.op != "Dropout"]
            return architecture, plain, list(zip(kept, plain.net.nodes, strict=True)), (mean, std)
    return None


def structure(nodes: list[Node], tensors: dict[str, Any]) -> list[Any]:
    """What the nodes compute, without their names, their dropout or BatchNorm's small settings."""
    places: dict[str, int | None] = {}
    rows: list[Any] = []
    for node in nodes:
        if node.op == "Dropout":
            places[node.outputs[0]] = places.get(node.inputs[0])
            continue
        inputs = [tensors[name].shape if name in tensors else places.get(name) for name in node.inputs]
        places[node.outputs[0]] = len(rows)
        rows.append((node.op, inputs, {} if node.op == "BatchNorm" else node.attributes))
    return rows
