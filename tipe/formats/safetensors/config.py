"""Reads timm's config.json as timm does. A setting that changes the network is either honoured or refused."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tipe.errors import CorruptError, UnsupportedError
from tipe.formats.safetensors.architectures import ARCHITECTURES, IMAGENET_MEAN, IMAGENET_STD
from tipe.graph.preparation import Preparation
from tipe.support.text import listed

TimmConfig = dict[str, Any]  # the parsed JSON
PerChannel = float | Sequence[float]  # one number for all channels, or one for each

RESIZE_BY_CROP_MODE = {"center": "crop", "squash": "stretch", "border": "pad"}  # from timm's word to tipe's
# The values of what `pretrained_cfg` leaves out.
DEFAULT_PRETRAINED_CFG: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "mean": IMAGENET_MEAN,
    "std": IMAGENET_STD,
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
}
# The `model_args` that can be ignored, because they act only while timm trains or the tensors show them anyway.
IGNORED_MODEL_ARGS = (
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "drop_connect_rate",
    "bn_momentum",
    "num_classes",
    "zero_init_last",
    "head_init_scale",
    "scriptable",
    "exportable",
    "no_jit",
)
# The `model_args` that change the network, with the values that tipe can build. `bn_eps` may also have any value.
SUPPORTED_MODEL_ARGS = {
    "in_chans": (1, 3, 4),
    "pad_type": ("", "same"),
    "global_pool": ("avg",),
    "output_stride": (32,),
}


def parsed(text: str | bytes, source: Path) -> TimmConfig:
    """Return the contents of timm's config.json, with "pretrained_cfg" and "model_args" always present as dicts.

    The first says how images are prepared, and the second has the network's options. `source` is named in errors.

    Raises:
        CorruptError: The text is not a JSON object as timm writes it.
        UnsupportedError: It describes a network that tipe cannot build.
    """
    try:
        config = dict(json.loads(text))
        config["pretrained_cfg"] = dict(config.get("pretrained_cfg", config))  # its fields may be at the top level
        config["model_args"] = dict(config.get("model_args") or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"the config in {source} is not a JSON object as timm writes it: {error}") from None
    check_supported(config, source)
    return config


def check_supported(config: TimmConfig, source: Path) -> None:
    """Raise UnsupportedError if a config is for another library, or has an architecture or option that tipe lacks.

    `config` is timm's parsed config.json, and `source` is the file to name in errors.
    """
    if "architectures" in config and "architecture" not in config:
        raise UnsupportedError(f"{source} is for the transformers library; use one of timm's, or export it to ONNX")
    advice = "Export it to ONNX, and give that as --model"
    architecture = config.get("architecture")
    if architecture and architecture not in ARCHITECTURES:
        supported = listed(ARCHITECTURES, len(ARCHITECTURES))
        raise UnsupportedError(
            f"{source} is of the architecture {architecture!r}, but tipe reads only {supported}. {advice}"
        )
    for name, value in config["model_args"].items():
        # Some options do not change the network, and BatchNorm's epsilon (`bn_eps`) may have any value.
        if value is None or name in IGNORED_MODEL_ARGS or name == "bn_eps":
            continue
        if value not in SUPPORTED_MODEL_ARGS.get(name, ()):
            raise UnsupportedError(
                f"{source} has {name}={value!r:.80} in model_args, which tipe cannot build. {advice}"
            )


def preparation_in(config: TimmConfig, defaults: dict[str, str]) -> tuple[Preparation, PerChannel, PerChannel]:
    """Return how a config says to resize and crop images, and the mean and standard deviation that normalise them.

    A field that the config leaves out is taken from `defaults`, or else from DEFAULT_PRETRAINED_CFG.
    """
    stated = {name: value for name, value in config["pretrained_cfg"].items() if value is not None}
    settings: Mapping[str, Any] = DEFAULT_PRETRAINED_CFG | defaults | stated
    channels, height, width = settings["input_size"]
    channels = config["model_args"].get("in_chans") or channels
    resize = RESIZE_BY_CROP_MODE[settings["crop_mode"]]
    mean = fit_to_channels(settings["mean"], channels)
    std = fit_to_channels(settings["std"], channels)

    mean_colour = None
    # timm pads an image with the mean colour.
    if resize == "pad":
        rgb_mean = (list(settings["mean"]) * 3)[:3]  # a single grey level is repeated
        mean_colour = tuple(round(255 * level) for level in rgb_mean)
    preparation = Preparation(
        channels,
        height,
        width,
        resize,
        settings["crop_pct"],
        settings["interpolation"],
        # Only tipe writes these two: the range of pixels of over 8 bits, and the colour to pad with.
        scale=config.get("scale"),
        background=config.get("background", mean_colour),
    )
    return preparation, mean, std


def fit_to_channels(values: Sequence[float], channels: int) -> PerChannel:
    """Return `values` if there is one for each channel, or else their average to use for all channels."""
    return values if len(values) == channels else sum(values) / len(values)


def labels_in(config: TimmConfig, count: int) -> list[str] | None:
    """Return a config's class names, or None unless it has exactly `count` different ones.

    They may be a list, or an object with the classes' numbers as its keys.
    """
    labels = config.get("label_names") or config["pretrained_cfg"].get("label_names") or config.get("labels")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), index) for index in range(count)]
    if not isinstance(labels, list):
        return None
    names = [str(label) for label in labels]
    return names if len(set(names)) == len(names) == count else None
