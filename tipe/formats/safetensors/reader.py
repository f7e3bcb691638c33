"""A .safetensors file, with timm's config.json if there is one, to a graph."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tipe import nn
from tipe.errors import CorruptError, FormatError, TipeError, UnsupportedError
from tipe.formats.safetensors import CONFIG
from tipe.formats.safetensors.architectures import IMAGENET, TIMM_EPS, TORCHVISION_V3_EPS, outline
from tipe.graph import Graph, Shape
from tipe.graph.preparation import Preparation
from tipe.nn.backbones import BACKBONES
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.text import listed
from tipe.tasks import TASKS

FLOATS = ("F16", "BF16", "F32", "F64")
RESIZES = {"center": "crop", "squash": "stretch", "border": "pad"}  # by timm's crop_mode
# What a file without a config was most likely trained with.
USUAL = {"input_size": (3, 224, 224), "mean": IMAGENET[0], "std": IMAGENET[1], "crop_pct": 0.875, "crop_mode": "center"}


def read(path: PathLike) -> Graph:
    path = as_path(path)
    try:
        with named_errors("read", path), safe_open(path, "numpy") as file:
            # A model that was wrapped for several GPUs has "module." before every name.
            keys = {key.removeprefix("module."): key for key in file.keys() if not key.endswith("num_batches_tracked")}  # noqa: SIM118
            slices = {name: file.get_slice(key) for name, key in keys.items()}
            if odd := [name for name, part in slices.items() if part.get_dtype() not in FLOATS]:
                raise FormatError(f"{path} has tensors that are not of 16, 32 or 64-bit floats: {listed(odd, 5)}")
            if any(part.get_dtype() == "BF16" for part in slices.values()):
                import ml_dtypes  # noqa: F401  (it teaches NumPy that type, which takes a second)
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
    source, text = path, metadata.get(CONFIG, "{}")
    if CONFIG not in metadata and path.with_name(CONFIG).exists():
        with reading(source := path.with_name(CONFIG)) as file:
            text = file.read()  # type: ignore[assignment]
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"the config in {source} is not a JSON object: {error}") from None
    if "architectures" in config and "architecture" not in config:
        raise UnsupportedError(f"{source} is for the transformers library; use one of timm's, or export it to ONNX")
    return config


def blank_graph(path: Path, config: dict[str, Any], shapes: dict[str, Shape]) -> tuple[Graph, dict[str, str]]:
    """The graph that takes exactly these tensors, and the file's name for each of its own."""
    is_torchvision = any(name.startswith("features.") for name in shapes)
    architecture = config.get("architecture") or likeliest(path, shapes, is_torchvision)
    if not isinstance(architecture, str) or architecture not in BACKBONES:
        raise UnsupportedError(
            f"{path} is of the architecture {architecture!r}, but tipe reads only {listed(list(BACKBONES))}. "
            "Export it to ONNX, and give that as --model"
        )
    names = names_in(architecture, is_torchvision)
    head = shapes.get(names[list(names)[-1]], ())  # the last bias
    eps = TORCHVISION_V3_EPS if is_torchvision and architecture.startswith("mobilenetv3") else TIMM_EPS
    try:
        given = (
            USUAL
            | {"interpolation": "bilinear" if is_torchvision else "bicubic"}
            | config.get("pretrained_cfg", config)
        )
        record = Preparation.of(
            given["input_size"], resize=RESIZES[given["crop_mode"]], interpolation=given["interpolation"]
        )
        record = replace(record, crop=given["crop_pct"] if record.resize == "crop" else 1, scale=config.get("scale"))
        normalize = nn.Normalize(given["mean"], given["std"], name="normalize")
        net, output, _ = outline(architecture, head[0] if head else 1, record.shape, normalize, eps)
    except (TipeError, KeyError, ValueError, TypeError) as error:
        raise CorruptError(f"the config of {path} cannot be used: {error}") from None
    check_tensors(path, architecture, {theirs: net.shapes[ours] for ours, theirs in names.items()}, shapes)

    labels = config.get("label_names")
    is_named = isinstance(labels, list) and len(set(map(str, labels))) == len(labels) == net.shapes[output][0]
    task = config["task"] if config.get("task") in list(TASKS) else None
    if task and (last := TASKS[task].last_op):  # which timm's networks leave to their callers
        output = net.add(last, output, name=last.kind.lower())
    return net.finish(
        [output], classes=map(str, labels or ()) if is_named else None, task=task, preparation=record
    ), names


def names_in(architecture: str, is_torchvision: bool) -> dict[str, str]:
    return {name: alias if is_torchvision else name for name, alias in outline(architecture, 1).aliases.items()}


def likeliest(path: Path, shapes: dict[str, Shape], is_torchvision: bool) -> str:
    """The architecture whose tensors' names are most like the file's."""

    def likeness(architecture: str) -> float:
        names = set(names_in(architecture, is_torchvision).values())
        return len(names & shapes.keys()) / len(names | shapes.keys())

    if likeness(best := max(BACKBONES, key=likeness)) < 0.5:
        raise UnsupportedError(
            f"the tensors in {path} ({listed(list(shapes), 3)}) are not named as timm or torchvision names those of "
            f"{listed(list(BACKBONES))}. Export the model to ONNX, and give that as --model"
        )
    return best


def check_tensors(path: Path, architecture: str, wanted: dict[str, Shape], found: dict[str, Shape]) -> None:
    """A dense layer's weight may stand for that of a convolution on one pixel."""
    both = [name for name in wanted if name in found]
    problems = {
        "missing": [name for name in wanted if name not in found],
        "spare": [name for name in found if name not in wanted],
        "misshapen": [
            f"{n} is {found[n]}, not {wanted[n]}" for n in both if wanted[n] not in (found[n], (*found[n], 1, 1))
        ],
    }
    if lines := [f"\n  {kind}: {listed(names, 8)}" for kind, names in problems.items() if names]:
        raise FormatError(f"{path} does not hold the tensors of {architecture}:{''.join(lines)}")
