"""Options that several commands have."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import tipe
from tipe.workflows.recipe import CHOICES, flag

DATA_HELP = (
    "a folder of pictures, a table of their labels, IDX, CSV, .npz or CIFAR-10 files, a zip or tar archive, "
    f"or one of {', '.join(tipe.data.NAMES)}"
)
# How data is read: each option's help, and how it is parsed.
READING: dict[str, tuple[str, dict[str, Any]]] = {
    "target": ("a table's columns of labels (default: as its header suggests)", {"nargs": "+", "metavar": "COLUMN"}),
    "group": ("keep rows that agree in this column, such as a patient's, in one part", {"metavar": "COLUMN"}),
    "skip_unreadable": ("list the pictures that cannot be read, and go on", {"action": "store_const", "const": True}),
    "ignore": ("the masks' value to leave out, or `none` (default: 255 among class numbers)", {"metavar": "VALUE"}),
}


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


def add_input_shape(parser: Any) -> None:
    parser.add_argument(
        "--input-shape", type=sizes, metavar="C,H,W", help="one sample's shape, if an ONNX file leaves it open"
    )


def add_image_size(parser: Any, default: str) -> None:
    parser.add_argument(
        "--image-size", type=image_size, metavar="N|HxW", help=f"resize the images (default: {default})"
    )


def add_reading(parser: Any, names: Iterable[str] = READING) -> None:
    for name in names:
        parser.add_argument(flag(name), help=READING[name][0], **READING[name][1])


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .tipe, ONNX, .safetensors or classic 1013 file")
    add_input_shape(parser)
    parser.add_argument("--task", choices=CHOICES["task"], help="what the model predicts (default: what its file says)")


def model_of(args: argparse.Namespace) -> tipe.Model:
    model = tipe.load(args.model, input_shape=args.input_shape)
    if args.task:
        model.task = args.task
    return model
