"""Options that several commands have."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

import tipe
from tipe.run.config import CHOICES, flag

DATA_HELP = (
    "a folder of pictures, with any labels, boxes or masks; a table of labels, IDX, CSV, .npz or CIFAR-10 files, "
    "a zip or tar archive, "
    f"or one of {', '.join(tipe.data.NAMES)}"
)


def listing(kind: Callable[[str], Any], name: str) -> Callable[[str], list[Any]]:
    """A parser of values such as 3,224,224 or 48x192."""

    def parse(text: str) -> list[Any]:
        return [kind(word) for word in text.lower().replace("x", ",").split(",")]

    parse.__name__ = name  # which argparse puts in its complaint
    return parse


sizes = listing(int, "list of sizes")
numbers = listing(float, "list of numbers")


def image_size(text: str) -> list[int]:
    return sizes(text) * 2 if text.isdecimal() else sizes(text)


# How data is read: each option's help, and how it is parsed.
READING: dict[str, tuple[str, dict[str, Any]]] = {
    "task": ("what to predict (default: as the labels suggest)", {"choices": CHOICES["task"]}),
    "image_size": (
        "resize the images (default: their own size if they share one up to 128, else 64); "
        "to segment, the size of a patch (default: 128)",
        {"type": image_size, "metavar": "N|HxW"},
    ),
    "channels": ("grey or colour (default: grey if all pictures are)", {"type": int, "choices": [1, 3]}),
    "resize": (
        "how a picture is made to fit (default: as a model file says, or stretch; chosen if pretrained)",
        {"choices": CHOICES["resize"]},
    ),
    "layout": ("where stored arrays have their channels (default: as fits)", {"choices": CHOICES["layout"]}),
    "target": ("a table's columns of labels (default: as its header suggests)", {"nargs": "+", "metavar": "COLUMN"}),
    "group": (
        "keep rows that agree in this column, such as a patient's, in one part; `none` splits even near-duplicates",
        {"metavar": "COLUMN|none"},
    ),
    "skip_unreadable": ("list the pictures that cannot be read, and go on", {"action": "store_const", "const": True}),
    "ignore": ("the masks' value to leave out, or `none` (default: 255 among class numbers)", {"metavar": "VALUE"}),
    "mask_values": ("what a mask's values stand for (default: as they suggest)", {"choices": CHOICES["mask_values"]}),
    "orientation": (
        "how masks and boxes lie on a photo that EXIF turns (default: upright)",
        {"choices": CHOICES["orientation"]},
    ),
}


def add_input_shape(parser: Any) -> None:
    parser.add_argument(
        "--input-shape", type=sizes, metavar="C,H,W", help="one sample's shape, if an ONNX file leaves it open"
    )


def add_reading(parser: Any, function: Callable[..., Any], **helps: str) -> None:
    """The options for reading that a function takes, some of them perhaps with another help."""
    for name in [name for name in READING if name in inspect.signature(function).parameters]:
        parser.add_argument(flag(name), help=helps.get(name, READING[name][0]), **READING[name][1])


def reading(args: argparse.Namespace, function: Callable[..., Any] = tipe.data.load) -> dict[str, Any]:
    return {name: getattr(args, name) for name in READING if name in inspect.signature(function).parameters}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .tipe, ONNX, .safetensors or classic 1013 file")
    add_input_shape(parser)
    parser.add_argument("--task", choices=CHOICES["task"], help="what the model predicts (default: what its file says)")


def model_of(args: argparse.Namespace) -> tipe.Model:
    model = tipe.load(args.model, input_shape=args.input_shape)
    if args.task:
        model.task = args.task
    return model
