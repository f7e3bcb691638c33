"""timm's config.json, read as timm reads it. What it says is honoured or refused."""

import json
from pathlib import Path
from typing import Any

from tipe.errors import CorruptError, UnsupportedError
from tipe.formats.safetensors.architectures import ARCHITECTURES, IMAGENET
from tipe.graph.preparation import Preparation
from tipe.support.text import listed

RESIZES = {"center": "crop", "squash": "stretch", "border": "pad"}  # by timm's crop_mode
USUAL: dict[str, Any] = {"input_size": (3, 224, 224), "mean": IMAGENET[0], "std": IMAGENET[1], "crop_pct": 0.875}
USUAL |= {"crop_mode": "center", "interpolation": "bicubic"}
# Of `model_args`: those that act only while timm trains or that the tensors show, and those that change the network.
WITHOUT_EFFECT = ["drop_rate", "drop_path_rate", "drop_block_rate", "drop_connect_rate", "bn_momentum", "num_classes"]
WITHOUT_EFFECT += ["zero_init_last", "head_init_scale", "scriptable", "exportable", "no_jit"]
HONOURED = {"in_chans": (1, 3, 4), "pad_type": ("", "same"), "global_pool": ("avg",), "output_stride": (32,)}


def parsed(text: str | bytes, source: Path) -> dict[str, Any]:
    """With `pretrained_cfg` and `model_args` as objects, if tipe can build the network that it describes."""
    try:
        config = dict(json.loads(text))
        config |= {"pretrained_cfg": dict(config.get("pretrained_cfg", config))}
        arguments = config["model_args"] = dict(config.get("model_args") or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"the config in {source} is not a JSON object as timm writes it: {error}") from None
    advice = "Export it to ONNX, and give that as --model"
    if "architectures" in config and "architecture" not in config:
        raise UnsupportedError(f"{source} is for the transformers library; use one of timm's, or export it to ONNX")
    if (architecture := config.get("architecture")) and architecture not in ARCHITECTURES:
        known = listed(ARCHITECTURES, len(ARCHITECTURES))
        raise UnsupportedError(
            f"{source} is of the architecture {architecture!r}, but tipe reads only {known}. {advice}"
        )
    for name, value in arguments.items():
        if value is not None and name not in (*WITHOUT_EFFECT, "bn_eps") and value not in HONOURED.get(name, ()):
            raise UnsupportedError(
                f"{source} has {name}={value!r:.80} in model_args, which tipe cannot build. {advice}"
            )
    return config


def preparation_in(config: dict[str, Any], usual: dict[str, Any]) -> tuple[Preparation, Any, Any]:
    """And the mean and the deviation. `usual` has what the config may leave out."""
    given = USUAL | usual | {name: value for name, value in config["pretrained_cfg"].items() if value is not None}
    channels, height, width = given["input_size"]
    channels, resize = config["model_args"].get("in_chans") or channels, RESIZES[given["crop_mode"]]
    mean, std = (
        given[name] if len(given[name]) == channels else sum(given[name]) / len(given[name]) for name in ("mean", "std")
    )
    background = tuple(round(255 * level) for level in (list(given["mean"]) * 3)[:3]) if resize == "pad" else None
    settings: dict[str, Any] = {"scale": config.get("scale"), "background": config.get("background", background)}
    return (
        Preparation(channels, height, width, resize, given["crop_pct"], given["interpolation"], **settings),
        mean,
        std,
    )


def labels_in(config: dict[str, Any], count: int) -> list[str] | None:
    """They may be a list, or an object with the classes' numbers as its keys."""
    labels = config.get("label_names") or config["pretrained_cfg"].get("label_names") or config.get("labels")
    if isinstance(labels, dict):
        labels = [labels.get(str(number), number) for number in range(count)]
    return (
        list(map(str, labels))
        if isinstance(labels, list) and len(set(map(str, labels))) == len(labels) == count
        else None
    )
