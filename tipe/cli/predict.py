"""Run a model on pictures, folders of them, or the images in a CSV, IDX or .npz file."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

from tipe.cli import options
from tipe.cli.console import as_json
from tipe.errors import whole
from tipe.support.terminal import say
from tipe.support.text import csv_text, table
from tipe.tasks import TASKS

EXAMPLES = """
  tipe predict runs/1/best.tipe my-digit.png --save-inputs seen
  tipe predict model.onnx photos/ test.csv --csv > labels.csv
  tipe predict runs/2/best.tipe slides/ --out masks"""
PAGE = 1000  # records that are printed together, so that memory does not grow with their number


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a picture, a folder of them, or a CSV, IDX or .npz file")
    add("--top", type=int, default=3, metavar="N", help="classes to show for each image (default: %(default)s)")
    add(
        "--digit",
        action=argparse.BooleanOptionalAction,
        help="lay drawings out as MNIST's digits (default: if the model was trained on such)",
    )
    add("--save-inputs", metavar="DIR", help="save what the model saw there, as PNG files")
    add("--explain", metavar="DIR", help="save each image there under its Grad-CAM map: what spoke for the answer")
    add("--out", metavar="DIR", help="where a model that segments writes its masks and overlays (default: predicted)")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> None:
    model = options.model_of(args)
    how = {name: getattr(args, name) for name in ("digit", "save_inputs", "explain", "out")}
    records = model.iter_predictions(args.files, top=whole("--top", args.top), **how)
    task = TASKS[model.task]
    for number, page in enumerate(pages(records)):
        if args.json:
            print("," if number else "[", as_json(page).removeprefix("[\n").removesuffix("\n]"), sep="\n", end="")
        elif args.csv:
            rows = [[("file", r["file"]), ("index", r.get("index")), *task.columns(r)] for r in page]
            print(csv_text(cells(rows, with_heading=not number)), end="")
        else:
            rows = [
                [("file", f"{r['file']}[{r['index']}]" if "index" in r else r["file"]), *task.words(r)] for r in page
            ]
            print(table(cells(rows, with_heading=not number), left=len(rows[0])))
    if args.json:
        print("\n]")
    if args.save_inputs:
        say(f"saved what the model saw in {args.save_inputs}")
    if args.explain:
        say(f"saved where the model looked in {args.explain}")


def pages(records: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    while page := list(itertools.islice(records, PAGE)):
        yield page


def cells(rows: list[list[tuple[str, Any]]], with_heading: bool) -> list[list[Any]]:
    heading = [[name for name, _ in rows[0]]] if with_heading else []
    return heading + [[value for _, value in row] for row in rows]
