"""Reads a .safetensors file from timm or torchvision into a graph.

Such a file holds only tensors. Its architecture comes from timm's config.json if there is one, and is otherwise
guessed from the tensors' names. A tensor's "stored name" is the library's, which may differ from its name in the graph.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from tipe import nn
from tipe.errors import CorruptError, FormatError, TipeError, UnsupportedError
from tipe.formats.safetensors import CONFIG, state
from tipe.formats.safetensors.architectures import TENSORFLOW_BATCH_NORM_EPS, layers_for, outline
from tipe.formats.safetensors.config import TimmConfig, labels_in, parsed, preparation_in
from tipe.graph import Graph, Shape
from tipe.graph.card import ModelCard
from tipe.nn.backbones import BACKBONES, FROM_TENSORFLOW, Layers
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.terminal import note
from tipe.support.text import listed
from tipe.tasks import TASKS

FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
# What training on several GPUs, and torch.compile, put before every tensor's name.
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
MIN_NAME_OVERLAP = 0.5  # between a file's tensor names and an architecture's, as intersection over union


def read(path: PathLike) -> Graph:
    """Return the graph, with its weights as float32, of a .safetensors file that holds a supported architecture."""
    path = as_path(path)
    try:
        with named_errors("read", path), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if state.GRAPH_KEY in metadata:
                return state.read(path, metadata, file.get_tensor)
            all_keys = file.keys()
            # Drop the prefixes that DataParallel and torch.compile add, and BatchNorm's counters, which tipe lacks.
            keys = {WRAPPER_PREFIXES.sub("", key): key for key in all_keys if not key.endswith("num_batches_tracked")}
            slices = {name: file.get_slice(key) for name, key in keys.items()}
            not_floats = [name for name, tensor in slices.items() if tensor.get_dtype() not in FLOAT_DTYPES]
            if not_floats:
                raise FormatError(
                    f"{path} has tensors that are not of 16, 32 or 64-bit floats: {listed(not_floats, 5)}"
                )
            if any(tensor.get_dtype() == "BF16" for tensor in slices.values()):
                import ml_dtypes  # noqa: F401  (it teaches NumPy that type)

            shapes = {name: tuple(tensor.get_shape()) for name, tensor in slices.items()}
            config = config_for(path, metadata)
            # The file holds no graph, so one is built. `stored_names` maps its tensors' names to those in the file.
            graph, stored_names = blank_graph(path, config, shapes)
            for name, stored_name in stored_names.items():
                graph.array(name)[...] = file.get_tensor(keys[stored_name]).reshape(graph.tensors[name].shape)
    except SafetensorError as error:
        raise CorruptError(f"{path} is truncated or corrupt: {error}") from None
    if not graph.is_finite():
        raise CorruptError(f"{path} is corrupt: it has weights that are NaN or infinite")
    return graph


def config_for(path: Path, metadata: Mapping[str, str]) -> TimmConfig:
    """Return the config that tipe put in a file's metadata, or else the config.json beside it, or else an empty one."""
    if CONFIG in metadata:
        return parsed(metadata[CONFIG], path)
    config_path = path.with_name(CONFIG)
    if not config_path.exists():
        return parsed("{}", path)
    with reading(config_path) as file:
        return parsed(file.read(), config_path)


def blank_graph(path: Path, config: TimmConfig, shapes: dict[str, Shape]) -> tuple[Graph, dict[str, str]]:
    """Build the graph that takes exactly a file's tensors, without filling in their values.

    A file without a head gets an identity layer as one, so that it outputs the features, as it does in timm.

    Args:
        path: The file.
        config: Its config.json in timm's form, which may be empty.
        shapes: The shapes of its tensors, by their "stored names", which are those in the file.

    Returns:
        The graph, and the stored name of each tensor that is to be filled in, by its name in the graph.
    """
    # Only torchvision names its layers so.
    is_torchvision = any(name.startswith("features.") for name in shapes)
    architecture = config.get("architecture") or guess_architecture(path, shapes, is_torchvision)
    stored_names, usual_shapes = expected_tensors(architecture, is_torchvision)
    # The tensors are listed in the order of their layers, so the head's weight and bias come last.
    head_weight, head_bias = list(stored_names)[-2:]
    has_head = stored_names[head_weight] in shapes or stored_names[head_bias] in shapes
    if has_head:
        bias_shape = shapes.get(stored_names[head_bias])
        output_count = bias_shape[0] if bias_shape else 1  # `check_tensors` reports a missing bias
    else:
        output_count = usual_shapes[stored_names[head_weight]][1]  # the number of features

    # `layers` makes layers with the right BatchNorm epsilon and padding. `preparation` is how images are resized.
    layers = configured_layers(architecture, config, is_torchvision)
    try:
        preparation, mean, std = preparation_in(config, preparation_defaults(architecture, config, is_torchvision))
        normalize = nn.Normalize(mean, std, name="normalize")
        # This builds the architecture's layers, without real weights.
        net, output, _ = outline(architecture, output_count, preparation.shape, normalize, layers)
    except (TipeError, KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        raise CorruptError(f"the config of {path} cannot be used: {error}") from None
    if not has_head:
        net.arrays[head_weight] = np.eye(output_count, dtype=np.float32)
        del stored_names[head_weight]
        del stored_names[head_bias]
    expected_shapes = {stored_name: net.shapes[name] for name, stored_name in stored_names.items()}
    check_tensors(path, architecture, expected_shapes, shapes)

    # A file that tipe wrote names its task. If the task's outputs need a last activation, such as a sigmoid, it is
    # added, since timm's networks end in logits.
    task = config["task"] if config.get("task") in list(TASKS) else None
    if task and (last := TASKS[task].head.last_op):
        output = net.add(last, output, name=last.kind.lower())
    graph = net.finish(
        [output],
        classes=labels_in(config, output_count),
        task=task,
        preparation=preparation,
        card=card_in(config),
    )
    return graph, stored_names


def configured_layers(architecture: str, config: TimmConfig, is_torchvision: bool) -> Layers:
    """Return a layer factory with the BatchNorm epsilon and padding rule that the config or the library calls for.

    `config` is timm's config.json, and `is_torchvision` says whether the weights are torchvision's rather than timm's.
    torchvision builds MobileNetV3 with TensorFlow's epsilon. A `pad_type` asks for TensorFlow's "same" padding.
    """
    layers = layers_for(architecture)
    model_args = config["model_args"]
    if model_args.get("bn_eps"):
        eps = model_args["bn_eps"]
    elif is_torchvision and architecture.startswith("mobilenetv3"):
        eps = TENSORFLOW_BATCH_NORM_EPS
    else:
        eps = layers.eps
    return replace(layers, eps=eps, pads_same=layers.pads_same or bool(model_args.get("pad_type")))


def preparation_defaults(architecture: str, config: TimmConfig, is_torchvision: bool) -> dict[str, str]:
    """Return the image preprocessing settings to use in place of timm's defaults, where the config gives none.

    `config` is timm's config.json, which may be empty. timm's default resizing is bicubic, but torchvision's is
    bilinear for all but its EfficientNets. A ResNet has the same tensor names in both libraries, so one without a
    config is guessed to be torchvision's.
    """
    is_resnet_without_config = architecture.startswith("resnet") and "architecture" not in config
    if (is_torchvision or is_resnet_without_config) and architecture != "efficientnet_b0":
        return {"interpolation": "bilinear"}
    return {}


def card_in(config: TimmConfig) -> ModelCard:
    """Return the model card that tipe stored under a config's "metadata", ignoring entries that are not strings.

    The card is what a model knows about itself, such as its calibration. It is empty if tipe did not write the file.
    """
    metadata = config["metadata"] if isinstance(config.get("metadata"), dict) else {}
    return ModelCard.from_metadata({key: value for key, value in metadata.items() if isinstance(value, str)})


def expected_tensors(architecture: str, is_torchvision: bool) -> tuple[dict[str, str], dict[str, Shape]]:
    """Return the names and shapes of an architecture's tensors in a file of torchvision's, or else of timm's.

    The number of classes is not known yet, so the shapes are those for a head with one output.

    Returns:
        The stored name of each tensor by its name in the graph, with the head's weight and bias last; and the shapes
        by stored name.
    """
    stored_names = {}
    shapes = {}
    # `outline` builds the layers without weights. Its `files` says how each library stores each tensor.
    for name, stored in outline(architecture, 1).files.items():
        stored_name = stored.torchvision if is_torchvision else stored.timm
        stored_names[name] = stored_name
        shapes[stored_name] = stored.shape
    return stored_names, shapes


def guess_architecture(path: Path, shapes: dict[str, Shape], is_torchvision: bool) -> str:
    """Return the architecture whose tensors are most like a file's, and warn the user that it is a guess.

    `shapes` has the shape of each tensor in the file at `path`, by name. They are compared with torchvision's names if
    `is_torchvision`, and otherwise with timm's.

    Raises:
        UnsupportedError: No architecture shares enough tensor names with the file.
    """

    def similarity(architecture: str) -> tuple[float, int]:
        """Return the tensor names' intersection over union and, to break ties, the number of matching shapes."""
        _, expected = expected_tensors(architecture, is_torchvision)
        shared = expected.keys() & shapes.keys()
        overlap = len(shared) / len(expected.keys() | shapes.keys())
        return overlap, sum(shapes_match(expected[name], shapes[name]) for name in shared)

    best = max(BACKBONES, key=similarity)
    name_overlap, _ = similarity(best)
    if name_overlap < MIN_NAME_OVERLAP:
        raise UnsupportedError(
            f"the tensors in {path} ({listed(list(shapes), 3)}) are not named as timm or torchvision names those of "
            f"{listed(list(BACKBONES), len(BACKBONES))}. Export the model to ONNX, and give that as --model"
        )

    # timm's port from TensorFlow, "tf_NAME", has the same tensors as NAME. So the port is chosen only if the name of
    # the file or of its folder mentions it, and the warning names the other of the two.
    doubt = ""
    twin = f"tf_{best}"
    if twin in FROM_TENSORFLOW and not is_torchvision:
        if twin in f"{path.resolve().parent.name}/{path.name}":
            best, twin = twin, best
        doubt = f", though {twin} has the same tensors"
    cause = f"{path} has no {CONFIG} that names its architecture"
    note(f"{cause}, so it is taken as {best} with ImageNet's usual preparation{doubt}")
    return best


def shapes_match(first: Shape, second: Shape) -> bool:
    """Return whether two shapes are equal but for trailing axes of size 1.

    This lets a dense layer's weight stand for that of a convolution on one pixel.
    """
    return all(a == b for a, b in itertools.zip_longest(first, second, fillvalue=1))


def check_tensors(path: Path, architecture: str, expected: dict[str, Shape], actual: dict[str, Shape]) -> None:
    """Raise a FormatError that lists a file's missing, spare and misshapen tensors, if it has any."""
    misshapen = [
        f"{name} is {actual[name]}, not {shape}"
        for name, shape in expected.items()
        if name in actual and not shapes_match(shape, actual[name])
    ]
    problems = {
        "missing": [name for name in expected if name not in actual],
        "spare": [name for name in actual if name not in expected],
        "misshapen": misshapen,
    }
    details = "".join(f"\n  {problem}: {listed(names, 8)}" for problem, names in problems.items() if names)
    if details:
        raise FormatError(f"{path} does not hold the tensors of {architecture}:{details}")
