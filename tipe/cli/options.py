"""Options that several commands have, and the data that they lead to."""

import argparse
from collections.abc import Callable
from typing import Any

import tipe
from tipe.cli.console import note
from tipe.data import Data, Dataset

HELD_OUT = "held_out"  # metadata: the fingerprint of the test part that `tipe train` split off
LOSSES = {"cross-entropy": tipe.CrossEntropy, "mse": tipe.MeanSquaredError, "bce": tipe.BinaryCrossEntropy}
DATA_HELP = f"a folder of pictures, IDX, CSV, .npz or CIFAR-10 files, or one of {', '.join(tipe.data.NAMES)}"


def listing(kind: Callable[[str], Any], name: str) -> Callable[[str], list[Any]]:
    """A parser of values such as 3,224,224 or 48x192."""

    def parse(text: str) -> list[Any]:
        return [kind(word) for word in text.lower().replace("x", ",").split(",")]

    parse.__name__ = name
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


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .tipe, ONNX or classic 1013 file")
    add_input_shape(parser)


def test_part(data: Data, model: tipe.Model) -> tuple[str, Dataset]:
    """A source without parts is all for testing, unless the model was trained on the rest of it."""
    if data.unsplit is None:
        return "test", data.test
    if model._graph.metadata.get(HELD_OUT) == data.test._fingerprint():
        note("note: the model was trained on this set, so only the fifth that was held out is used")
        return "test", data.test
    note("note: the set has no test part, so every image counts, even if the model was trained on it")
    return "all", data.unsplit
