"""Measure a model on labelled data."""

import argparse
from typing import Any

import numpy as np

import tipe
from tipe.cli import options
from tipe.cli.console import note, percent, print_json
from tipe.cli.options import LOSSES
from tipe.errors import DataError
from tipe.support.files import as_path, make_folder
from tipe.support.text import table

EXAMPLES = """
  tipe eval runs/1/best.tipe --data mnist
  tipe eval model.onnx --data photos --plots pictures"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="D", help=options.DATA_HELP)
    options.add_image_size(parser, "picture files get the model's size")
    add(
        "--split",
        choices=["train", "validation", "test"],
        help="the part to use (default: test, or all of a set without parts)",
    )
    add("--loss", choices=LOSSES, default="cross-entropy", help="the loss to report (default: %(default)s)")
    add("--plots", type=as_path, metavar="DIR", help="draw the confusion matrix and the most confident mistakes there")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    model = tipe.load(args.model, input_shape=args.input_shape)
    data = tipe.data.load(args.data, image_size=args.image_size, model=model)
    split, part = (args.split, getattr(data, args.split)) if args.split else options.test_part(data, model)
    if part is None:
        raise DataError(f"{args.data} has no {split} part")
    result = model.evaluate(part, loss=LOSSES[args.loss]())
    classes: list[dict[str, Any]] = []
    if result.labels.ndim == 1:
        counts = np.bincount(result.labels, minlength=len(result.classes)).tolist()
        rows = zip(result.classes, counts, result.precision, result.recall, strict=True)
        classes = [dict(zip(["class", "images", "precision", "recall"], row, strict=True)) for row in rows]
    if args.plots:
        make_folder(args.plots)
        tipe.plots.confusion(result, args.plots / "confusion.png")
        tipe.plots.mistakes(result, part, args.plots / "mistakes.png")
        note(f"wrote confusion.png and mistakes.png in {args.plots}")
    if args.json:
        print_json(
            {"accuracy": result.accuracy, "loss": result.loss, "split": split, "images": len(part), "classes": classes}
        )
        return
    which = f"all {len(part):,}" if split == "all" else f"{len(part):,} {split}"
    print(f"accuracy {percent(result.accuracy)}, loss {result.loss:.4f}, on {which} images")
    if classes:
        cells = [[c["class"], f"{c['images']:,}", percent(c["precision"]), percent(c["recall"])] for c in classes]
        print("\n" + table([list(classes[0]), *cells]))
