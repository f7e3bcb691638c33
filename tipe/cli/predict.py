"""Run a model on pictures, folders of them, or the images in a CSV, IDX or .npz file."""

import argparse
from collections.abc import Iterator
from typing import Any

import tipe
from tipe.cli import options
from tipe.errors import whole
from tipe.support.chunks import chunks
from tipe.support.terminal import say
from tipe.support.text import as_json, csv_text, table
from tipe.tasks import TASKS
from tipe.tasks.records import Record

EXAMPLES = """
  tipe predict runs/1/best.tipe my-digit.png --save-inputs seen
  tipe predict model.onnx photos/ test.csv --csv > labels.csv
  tipe predict runs/2/best.tipe slides/ --out masks"""
PAGE = 1000  # records that are printed together, so that memory does not grow with their number


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a picture or a video, a folder of them, or a CSV, IDX or .npz file")
    add("--top", type=int, default=3, metavar="N", help="classes to show for each image (default: %(default)s)")
    add(
        "--digit",
        action=argparse.BooleanOptionalAction,
        help="lay drawings out as MNIST's digits (default: if the model was trained on such)",
    )
    add(
        "--threshold",
        type=float,
        metavar="X",
        help="the probability from which a label or a box applies, or a class is not `unsure`",
    )
    add("--save-inputs", metavar="DIR", help="save what the model saw there, as PNG files")
    add("--explain", metavar="DIR", help="save each image there under its Grad-CAM map: what spoke for the answer")
    add(
        "--out", metavar="DIR", help="where to write masks (default: predicted), or boxes as labels; and their overlays"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> None:
    model = options.model_of(args)
    how = {name: getattr(args, name) for name in ("digit", "save_inputs", "explain", "out", "threshold")}
    records = model.iter_predictions(args.files, top=whole("--top", args.top), **how)
    if args.json:
        print_json(chunks(records, PAGE))
    else:
        print_rows(chunks(records, PAGE), model, args.csv)
    if args.save_inputs:
        say(f"saved what the model saw in {args.save_inputs}")
    if args.explain:
        say(f"saved where the model looked in {args.explain}")


def print_json(pages: Iterator[list[Record]]) -> None:
    """One list, which is closed even if a bad picture ends it."""
    opening = "["
    try:
        for page in pages:
            print(opening, as_json(page).removeprefix("[\n").removesuffix("\n]"), sep="\n", end="")
            opening = ","
    finally:
        if opening == ",":
            print("\n]")


def print_rows(pages: Iterator[list[Record]], model: tipe.Model, as_csv: bool) -> None:
    task, is_judging = TASKS[model.task], model.network.graph.card.familiarity is not None

    def rows_of(record: Record) -> list[list[tuple[str, Any]]]:
        file, index, is_odd = record["file"], record.get("index"), record.get("unfamiliar", False)
        if not as_csv:
            mark = [("", "unfamiliar" if is_odd else "")] if is_judging else []
            return [[("file", file if index is None else f"{file}[{index}]"), *task.words(record), *mark]]
        mark = [("unfamiliar", str(is_odd).lower())] if is_judging else []
        return [[("file", file), ("index", index), *row, *mark] for row in task.rows(record)]

    for number, page in enumerate(pages):
        rows = cells([row for record in page for row in rows_of(record)], with_heading=not number)
        print(csv_text(rows) if as_csv else table(rows, left=len(rows[0])) + "\n", end="")


def cells(rows: list[list[tuple[str, Any]]], with_heading: bool) -> list[list[Any]]:
    heading = [[name for name, _ in rows[0]]] if with_heading else []
    return heading + [[value for _, value in row] for row in rows]
