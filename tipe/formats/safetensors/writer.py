"""Writes a model's weights as a .safetensors file that timm can load.

Such a file holds no graph, so the model must have the layers of one of timm's architectures. The "reference" is that
architecture built afresh. Its nodes give timm's name for each of the model's tensors.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from tipe.errors import FormatError, ShapeError
from tipe.formats.privacy import exported_card
from tipe.formats.safetensors import CONFIG, state
from tipe.formats.safetensors.architectures import ARCHITECTURES, Outline, layers_for, outline
from tipe.formats.safetensors.config import RESIZE_BY_CROP_MODE, TimmConfig
from tipe.graph import Graph, Node, Tensor
from tipe.graph.ends import LINEAR, UNITS, head_of
from tipe.graph.preparation import Preparation
from tipe.model import Model
from tipe.network.pooling import without_standards
from tipe.support.files import PathLike, atomic_write

FINAL_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")  # which timm's networks leave to their callers


class ArchitectureMatch(NamedTuple):
    """The timm architecture that a model turned out to have.

    Attributes:
        architecture: timm's name for it.
        reference: The architecture, built without weights.
        node_pairs: Each of the model's nodes with the reference's node that it matches. The head is last.
        mean: For each channel, what the model subtracts from its input.
        std: For each channel, what it then divides its input by.
    """

    architecture: str
    reference: Outline
    node_pairs: list[tuple[Node, Node]]
    mean: list[float]
    std: list[float]


def write(path: PathLike, model: Model) -> None:
    """Write a model's tensors under timm's names, with a timm config.json for it in the file's metadata.

    A model that is none of the architectures which tipe and timm share is written under its own names instead.
    """
    graph = model.network.graph
    # timm has no layer that standardises the features before the head, so any such step is folded into the head.
    model = Model.of(without_standards(graph))
    # This says how an image becomes the input, and is None if the model takes no images.
    preparation = model.preparation
    match = match_architecture(model) if preparation and preparation.layout == "NCHW" else None
    if not match or not preparation:
        state.write(path, graph)
        return
    tensors = timm_tensors(model.network.graph, match)
    config = timm_config(model, preparation, match)
    with atomic_write(path) as file:
        file.write(save(tensors, {CONFIG: json.dumps(config)}))


def timm_tensors(graph: Graph, match: ArchitectureMatch) -> dict[str, np.ndarray]:
    """Return a graph's tensors as timm's state dict, adjusted so that timm's network computes the same function.

    `match.reference` is timm's architecture, built afresh, and its `files` has timm's name and shape for each tensor.
    `match.node_pairs` pairs each of the graph's nodes with the reference's, and ends with the head.
    """
    tensors: dict[str, np.ndarray] = {}
    for node, reference_node in match.node_pairs:
        for name, reference_name in zip(node.inputs, reference_node.inputs, strict=True):
            if reference_name in match.reference.files:
                stored = match.reference.files[reference_name]
                tensors[stored.timm] = graph.array(name).reshape(stored.shape)
        if node.op == "BatchNorm":
            # timm's epsilon may differ. Only variance + epsilon matters, so the variance takes up the difference.
            variance_name = reference_node.inputs[4]  # the inputs are x, scale, shift, mean and variance
            epsilon_difference = node.attributes["epsilon"] - layers_for(match.architecture).eps
            tensors[variance_name] = tensors[variance_name] + np.float32(epsilon_difference)
            tensors[f"{reference_node.name}.num_batches_tracked"] = np.zeros((), np.int64)

    if UNITS[0] in graph.tensors:  # UNITS names two constants, a scale and an offset
        # A regression model ends by scaling its outputs to the user's units. That is folded into the head.
        scale, offset = map(graph.array, UNITS)
        _, reference_head = match.node_pairs[-1]
        _, weight_name, bias_name = reference_head.inputs
        tensors[weight_name] = tensors[weight_name] * scale.reshape(-1, 1)
        tensors[bias_name] = tensors[bias_name] * scale + offset
    return tensors


def timm_config(model: Model, preparation: Preparation, match: ArchitectureMatch) -> TimmConfig:
    """Return timm's config.json for a model, with its normalisation, its preparation, and tipe's extra fields.

    `preparation` says how an image is resized to become the input. `match` has timm's name for the architecture, and
    the mean and std by which the model's first layers normalise.
    """
    if preparation.resize not in RESIZE_BY_CROP_MODE.values():
        raise FormatError(f"timm has no way to fit an image by {preparation.resize}; export the model as ONNX")
    crop_mode = next(mode for mode, resize in RESIZE_BY_CROP_MODE.items() if resize == preparation.resize)
    return {
        "architecture": match.architecture,
        "num_classes": model.network.output_size,
        "task": model.task,
        "label_names": model.classes,
        "pretrained_cfg": {
            "input_size": preparation.shape,
            "interpolation": preparation.interpolation,
            "mean": match.mean,
            "std": match.std,
            "crop_pct": preparation.crop,
            "crop_mode": crop_mode,
        },
        # timm ignores the rest: the pixel values that become 0 and 1 in images of over 8 bits, the colour to pad with,
        # and the model's metadata without the checksums of its training images.
        "scale": preparation.scale,
        "background": preparation.background,
        "metadata": exported_card(model.network.graph).to_metadata(),
    }


def match_architecture(model: Model) -> ArchitectureMatch | None:
    """Return the timm architecture that has the same layers as a model, whatever their names; or None.

    The model may also normalise its input, have dropout, and end in a softmax, a sigmoid, or the scale and shift that
    turn a regression's outputs into the labels' units.
    """
    graph = model.network.graph
    try:
        # The head is the last dense layer or convolution.
        head, *after_head = head_of(graph)
    except ShapeError:
        return None
    for node in after_head:
        # UNITS names the constants that scale and shift a regression's outputs.
        if node.op not in FINAL_ACTIVATIONS and node.inputs[-1] not in UNITS:
            return None
    # Only the input's normalisation may come before the first convolution or dense layer.
    first_linear = next(index for index, node in enumerate(graph.nodes) if node.op in LINEAR)
    normalisation = input_normalisation(graph, graph.nodes[:first_linear])
    if normalisation is None:
        return None
    mean, std = normalisation

    body = graph.nodes[first_linear : graph.nodes.index(head) + 1]
    for architecture in ARCHITECTURES:
        try:
            # Build the architecture without weights, to compare its ops, shapes and connections with the model's.
            reference = outline(architecture, model.network.output_size, model.network.input_shape)
        except ShapeError:  # the images are too small for this architecture
            continue
        if structure(body, graph.tensors) == structure(reference.net.nodes, reference.net.tensors):
            without_dropout = [node for node in body if node.op != "Dropout"]
            node_pairs = list(zip(without_dropout, reference.net.nodes, strict=True))
            return ArchitectureMatch(architecture, reference, node_pairs, mean, std)
    return None


def input_normalisation(graph: Graph, first_nodes: Sequence[Node]) -> tuple[list[float], list[float]] | None:
    """Return each channel's mean and std, if a graph's `first_nodes` compute (x - mean) / std; or else None.

    If there are no such nodes at all, the mean is 0 and the std is 1.
    """
    channels = next(iter(graph.inputs.values()))[0]
    if not first_nodes:
        return [0.0] * channels, [1.0] * channels
    if [node.op for node in first_nodes] != ["Sub", "Div"]:
        return None
    # The second operand of each, the mean or the std, must be a tensor that the graph stores.
    if any(node.inputs[1] not in graph.tensors for node in first_nodes):
        return None
    mean, std = (graph.array(node.inputs[1]).ravel() for node in first_nodes)
    if mean.size not in (1, channels) or std.size not in (1, channels):
        return None
    return np.broadcast_to(mean, channels).tolist(), np.broadcast_to(std, channels).tolist()


def structure(nodes: Sequence[Node], tensors: Mapping[str, Tensor]) -> list[object]:
    """Return a description of some nodes that is equal for any two networks of the same architecture.

    It has a row of (op, inputs, attributes) for each node. An input is a stored tensor's shape, or the index of the row
    that computes it, or None if it comes from outside. Names, dropout and BatchNorm's attributes are left out.
    """
    row_of_output: dict[str, int | None] = {}
    rows: list[object] = []
    for node in nodes:
        if node.op == "Dropout":
            row_of_output[node.outputs[0]] = row_of_output.get(node.inputs[0])
            continue
        inputs = [tensors[name].shape if name in tensors else row_of_output.get(name) for name in node.inputs]
        attributes = {} if node.op == "BatchNorm" else node.attributes
        row_of_output[node.outputs[0]] = len(rows)
        rows.append((node.op, inputs, attributes))
    return rows
