"""The options that define a run of `tipe train`."""

import argparse
import os
from typing import Any

import tipe
from tipe.cli import options
from tipe.errors import ArgumentError
from tipe.training.schedule import KINDS

EPOCHS, MOST_EPOCHS = 8, 30
SMALL_SET = 1000


def weights(text: str) -> str | list[float]:
    return text if text == "balanced" else options.numbers(text)


def option(help: str, default: Any = None, **how: Any) -> tuple[Any, dict[str, Any]]:
    shown = ",".join(map(str, default)) if isinstance(default, list) else default
    return default, {"help": help + f" (default: {shown})" * (default is not None), **how}


def switch(help: str) -> tuple[Any, dict[str, Any]]:
    return None, {"help": help, "action": "store_const", "const": True}


COUNT, NUMBER = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}

# What defines a run, by heading. The parser leaves each at None, so that --resume can tell which were given.
SETTINGS: dict[str, dict[str, tuple[Any, dict[str, Any]]]] = {
    "data": {
        "data": option(f"{options.DATA_HELP} (default: mnist-sample; for train.py, datasets/mnist)", metavar="D"),
        "image_size": option(
            "resize the images (default: their own size if they share one up to 128, else 64)",
            type=options.image_size,
            metavar="N|HxW",
        ),
        "channels": option("grey or colour (default: grey if all pictures are)", type=int, choices=[1, 3]),
        "validation": option(
            "the share held out to choose the best epoch, if the data has no such part", 0.1, **NUMBER
        ),
    },
    "model": {
        "model": option(
            f"{', '.join(tipe.zoo.NAMES)}, or a model file to fine-tune "
            "(default: lenet5 for grey images of 12 to 32 pixels, else resnet20)",
            metavar="NAME|FILE",
        ),
        "input_shape": option(
            "one sample's shape, if an ONNX file leaves it open", type=options.sizes, metavar="C,H,W"
        ),
        "normalize": option(
            "put a layer in front with the data's or ImageNet's mean and deviation", choices=["data", "imagenet"]
        ),
        "dropout": option("before a zoo model's last layer (default: 0.5 for alexnet and vgg16, else 0)", **NUMBER),
        "new_head": switch("give a model file a new last layer even if it has as many classes as the data"),
        "freeze": option(
            "keep these layers fixed: names, prefixes or globs; alone, all but the head", nargs="*", metavar="LAYER"
        ),
    },
    "training": {
        "epochs": option(f"in total (default: {EPOCHS}, or up to {MOST_EPOCHS} for a small set)", **COUNT),
        "batch_size": option(f"(default: 64, or 16 for under {SMALL_SET} images)", **COUNT),
        "seed": option("of the first weights, shuffling, dropout and augmentation", 0, **COUNT),
        "patience": option("stop after this many epochs without a better validation result", **COUNT),
        "loss": option("what to minimise", "cross-entropy", choices=options.LOSSES),
        "label_smoothing": option("for cross-entropy", 0.1, **NUMBER),
        "class_weights": option(
            "for cross-entropy: one for each class, or `balanced`", type=weights, metavar="W,W,..."
        ),
    },
    "optimiser": {
        "optimizer": option("the update rule", "adamw", choices=["adamw", "adam", "sgd"]),
        "lr": option(
            "the peak learning rate (default: 0.004, or 0.05 with sgd; 0.0003 or 0.005 for alexnet, vgg16 "
            "and, without --freeze, a model file of over a million parameters)",
            **NUMBER,
        ),
        "weight_decay": option("(default: 0.01 with adamw, else 0)", **NUMBER),
        "betas": option("for adam and adamw", [0.9, 0.999], type=options.numbers, metavar="B1,B2"),
        "eps": option("for adam and adamw", 1e-8, **NUMBER),
        "momentum": option("for sgd", 0.9, **NUMBER),
        "nesterov": switch("for sgd: Nesterov's momentum"),
        "clip_norm": option("the greatest length of the gradient", **NUMBER),
        "schedule": option("how the rate falls after the warm-up", "linear", choices=KINDS),
        "warmup": option("the share of the steps over which the rate rises", 0.2, **NUMBER),
        "milestones": option(
            "for the step schedule: where the rate drops, as shares of the run",
            [0.5, 0.75],
            type=options.numbers,
            metavar="X,X",
        ),
        "gamma": option("for the step schedule: the factor at each milestone", 0.1, **NUMBER),
    },
    "augmentation": {
        "shift": option("by up to this many pixels (default: 1, or 0 if the model does not take images)", **COUNT),
        "flip": switch("mirror half of the images"),
        "average_flips": switch("with --flip: the tested and exported model averages each image and its mirror image"),
        "rotate": option("by up to this many degrees", 0.0, **NUMBER),
        "scale": option("zoom by up to this fraction", 0.0, **NUMBER),
        "erase": option("the chance of a blank rectangle", 0.0, **NUMBER),
    },
}
DEFAULTS = {name: default for group in SETTINGS.values() for name, (default, _) in group.items()}
NEEDS = {
    **dict.fromkeys(["momentum", "nesterov"], ("optimizer", ["sgd"])),
    **dict.fromkeys(["betas", "eps"], ("optimizer", ["adam", "adamw"])),
    **dict.fromkeys(["milestones", "gamma"], ("schedule", ["step"])),
    **dict.fromkeys(["label_smoothing", "class_weights"], ("loss", ["cross-entropy"])),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser) -> None:
    for heading, group in SETTINGS.items():
        section = parser.add_argument_group(heading)
        for name, (_, how) in group.items():
            section.add_argument(flag(name), **how)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings on the command line. Paths are made absolute, so that a run can be resumed from anywhere."""
    found = {name: value for name in DEFAULTS if (value := getattr(args, name)) is not None}
    for name in found.keys() & {"data", "model"}:
        if os.path.exists(path := os.path.expanduser(found[name])) and found[name] not in tipe.zoo.NAMES:
            found[name] = os.path.abspath(path)
    return found


def with_defaults(found: dict[str, Any]) -> argparse.Namespace:
    settings = DEFAULTS | found
    for name in found.keys() & NEEDS.keys():
        other, values = NEEDS[name]
        if settings[other] not in values:
            raise ArgumentError(f"{flag(name)} needs {flag(other)} {' or '.join(values)}")
    if settings["average_flips"] and not settings["flip"]:
        raise ArgumentError("--average-flips needs --flip, so that the model learns mirror images")
    return argparse.Namespace(**settings)
