"""A .safetensors file, with timm's config.json if there is one, to a graph."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from tipe import nn
from tipe.errors import CorruptError, FormatError, TipeError, UnsupportedError
from tipe.formats.safetensors import CONFIG
from tipe.formats.safetensors.architectures import TENSORFLOW_EPS, layers_for, outline
from tipe.formats.safetensors.config import labels_in, parsed, preparation_in
from tipe.graph import Graph, Shape
from tipe.graph.card import ModelCard
from tipe.nn.backbones import BACKBONES, FROM_TENSORFLOW
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.terminal import note
from tipe.support.text import listed
from tipe.tasks import TASKS

FLOATS = ("F16", "BF16", "F32", "F64")
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # which several GPUs, and torch.compile, put before every name


def read(path: PathLike) -> Graph:
    path = as_path(path)
    try:
        with named_errors("read", path), safe_open(path, "numpy") as file:
            keys = {WRAPPERS.sub("", key): key for key in file.keys() if not key.endswith("num_batches_tracked")}  # noqa: SIM118
            slices = {name: file.get_slice(key) for name, key in keys.items()}
            if odd := [name for name, part in slices.items() if part.get_dtype() not in FLOATS]:
                raise FormatError(f"{path} has tensors that are not of 16, 32 or 64-bit floats: {listed(odd, 5)}")
            if any(part.get_dtype() == "BF16" for part in slices.values()):
                import ml_dtypes  # noqa: F401  (it teaches NumPy that type)
            shapes = {name: tuple(part.get_shape()) for name, part in slices.items()}
            graph, names = blank_graph(path, config_for(path, file.metadata() or {}), shapes)
            for ours, theirs in names.items():
                graph.array(ours)[...] = file.get_tensor(keys[theirs]).reshape(graph.tensors[ours].shape)
    except SafetensorError as error:
        raise CorruptError(f"{path} is truncated or corrupt: {error}") from None
    if not graph.is_finite():
        raise CorruptError(f"{path} is corrupt: it has weights that are NaN or infinite")
    return graph


def config_for(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    """The config that tipe put in the file, or else the one beside it."""
    if CONFIG in metadata or not path.with_name(CONFIG).exists():
        return parsed(metadata.get(CONFIG, "{}"), path)
    with reading(path.with_name(CONFIG)) as file:
        return parsed(file.read(), path.with_name(CONFIG))


def blank_graph(path: Path, config: dict[str, Any], shapes: dict[str, Shape]) -> tuple[Graph, dict[str, str]]:
    """The graph that takes exactly these tensors, and the file's name for each of its own.

    A file without a head gets one that passes the features on, as timm's does.
    """
    is_torchvision = any(name.startswith("features.") for name in shapes)
    architecture = config.get("architecture") or guessed(path, shapes, is_torchvision)
    names, wanted = names_in(architecture, is_torchvision)
    weight, bias = list(names)[-2:]
    has_head = names[weight] in shapes or names[bias] in shapes
    count = (shapes.get(names[bias]) or (1,))[0] if has_head else wanted[names[weight]][1]

    layers, arguments = layers_for(architecture), config["model_args"]
    eps = TENSORFLOW_EPS if is_torchvision and architecture.startswith("mobilenetv3") else layers.eps
    layers = replace(
        layers, eps=arguments.get("bn_eps") or eps, pads_same=layers.pads_same or bool(arguments.get("pad_type"))
    )
    # Without a config, a ResNet is most likely torchvision's, which resizes all but its EfficientNets bilinearly.
    is_bilinear = (is_torchvision or architecture.startswith("resnet")) and architecture != "efficientnet_b0"
    try:
        usual = (
            {"interpolation": "bilinear"} if is_bilinear and (is_torchvision or "architecture" not in config) else {}
        )
        record, mean, std = preparation_in(config, usual)
        net, output, _ = outline(architecture, count, record.shape, nn.Normalize(mean, std, name="normalize"), layers)
    except (TipeError, KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        raise CorruptError(f"the config of {path} cannot be used: {error}") from None
    if not has_head:
        net.arrays[weight] = np.eye(count, dtype=np.float32)
        del names[weight], names[bias]
    check_tensors(path, architecture, {theirs: net.shapes[ours] for ours, theirs in names.items()}, shapes)

    task = config["task"] if config.get("task") in list(TASKS) else None
    if task and (last := TASKS[task].last_op):  # which timm's networks leave to their callers
        output = net.add(last, output, name=last.kind.lower())
    stored = config["metadata"] if isinstance(config.get("metadata"), dict) else {}
    metadata = {key: value for key, value in stored.items() if isinstance(value, str)}
    return net.finish(
        [output],
        classes=labels_in(config, count),
        task=task,
        preparation=record,
        card=ModelCard.from_metadata(metadata),
    ), names


def names_in(architecture: str, is_torchvision: bool) -> tuple[dict[str, str], dict[str, Shape]]:
    """The library's name for each tensor, and the shapes by those names."""
    files = outline(architecture, 1).files
    names = {own: file.torchvision if is_torchvision else file.timm for own, file in files.items()}
    return names, {names[own]: file.shape for own, file in files.items()}


def guessed(path: Path, shapes: dict[str, Shape], is_torchvision: bool) -> str:
    """The architecture whose tensors are most like the file's."""

    def likeness(architecture: str) -> tuple[float, int]:
        wanted = names_in(architecture, is_torchvision)[1]
        both = wanted.keys() & shapes.keys()
        return len(both) / len(wanted.keys() | shapes.keys()), sum(are_alike(wanted[n], shapes[n]) for n in both)

    if likeness(best := max(BACKBONES, key=likeness))[0] < 0.5:
        raise UnsupportedError(
            f"the tensors in {path} ({listed(list(shapes), 3)}) are not named as timm or torchvision names those of "
            f"{listed(list(BACKBONES), len(BACKBONES))}. Export the model to ONNX, and give that as --model"
        )
    twin = f"tf_{best}" if f"tf_{best}" in FROM_TENSORFLOW and not is_torchvision else None
    if twin and twin in f"{path.resolve().parent.name}/{path.name}":
        best, twin = twin, best
    doubt = f", though {twin} has the same tensors" if twin else ""
    note(f"{path} has no {CONFIG} beside it, so it is taken as {best} with ImageNet's usual preparation{doubt}")
    return best


def are_alike(a: Shape, b: Shape) -> bool:
    """But for last axes of 1: a dense layer's weight may stand for that of a convolution on one pixel."""
    return all(m == n for m, n in itertools.zip_longest(a, b, fillvalue=1))


def check_tensors(path: Path, architecture: str, wanted: dict[str, Shape], found: dict[str, Shape]) -> None:
    both = [name for name in wanted if name in found]
    problems = {
        "missing": [name for name in wanted if name not in found],
        "spare": [name for name in found if name not in wanted],
        "misshapen": [f"{n} is {found[n]}, not {wanted[n]}" for n in both if not are_alike(wanted[n], found[n])],
    }
    if lines := [f"\n  {kind}: {listed(names, 8)}" for kind, names in problems.items() if names]:
        raise FormatError(f"{path} does not hold the tensors of {architecture}:{''.join(lines)}")
