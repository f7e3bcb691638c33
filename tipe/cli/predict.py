"""Run a model on images, folders of them, or the images in a CSV, IDX or .npz file."""

import argparse
from collections.abc import Iterator

import tipe
from tipe.cli import options
from tipe.errors import check_int
from tipe.support.chunks import chunks
from tipe.support.terminal import say
from tipe.support.text import as_json, csv_text, table
from tipe.tasks import TASKS
from tipe.tasks.presenter import Presenter
from tipe.tasks.records import Cells, Record

EXAMPLES = """
  tipe predict runs/1/best.tipe my-digit.png --save-inputs seen
  tipe predict model.onnx images/ test.csv --csv > labels.csv
  tipe predict runs/2/best.tipe slides/ --out masks"""

# A record is a dict with the prediction for one image. Records are printed a chunk at a time, so that memory does not
# grow with their number.
RECORDS_PER_CHUNK = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tipe predict` to its parser."""
    options.add_model(parser)
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="an image or a video, a folder of them, or a CSV, IDX or .npz file"
    )
    parser.add_argument(
        "--top", type=int, default=3, metavar="N", help="classes to show for each image (default: %(default)s)"
    )
    parser.add_argument(
        "--digit",
        action=argparse.BooleanOptionalAction,
        help="prepare drawings to look like MNIST's digits (default: if the model was trained on such digits)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="X",
        help="the lowest probability at which a label, a box or a keypoint is predicted, or a class is not `unsure`",
    )
    parser.add_argument("--save-inputs", metavar="DIR", help="save the model's inputs there, as PNG files")
    parser.add_argument(
        "--explain",
        metavar="DIR",
        help="save each image there with its Grad-CAM map, which shows the regions that support the prediction",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="where to write masks (default: predicted), boxes as labels, or keypoints as tables; and their overlays",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> None:
    """Run `tipe predict`: print the model's prediction for each image, as a table, as CSV or as JSON."""
    model = options.model_of(args)
    records = model.iter_predictions(
        args.files,
        top=check_int("--top", args.top),
        digit=args.digit,
        save_inputs=args.save_inputs,
        explain=args.explain,
        out=args.out,
        threshold=args.threshold,
    )
    record_chunks = chunks(records, RECORDS_PER_CHUNK)
    if args.json:
        print_json(record_chunks)
    else:
        print_rows(record_chunks, model, as_csv=args.csv)
    if args.save_inputs:
        say(f"saved the model's inputs in {args.save_inputs}")
    if args.explain:
        say(f"saved the Grad-CAM maps in {args.explain}")


def print_json(record_chunks: Iterator[list[Record]]) -> None:
    """Print all the records as one JSON list, a chunk at a time. Nothing is printed if there are none.

    The list is closed even if an unreadable image raises an error part-way, so that the output is still valid JSON.
    """
    has_started = False
    try:
        for records in record_chunks:
            items = as_json(records).removeprefix("[\n").removesuffix("\n]")
            print("," if has_started else "[")
            print(items, end="")
            has_started = True
    finally:
        if has_started:
            print("\n]")


def print_rows(record_chunks: Iterator[list[Record]], model: tipe.Model, as_csv: bool) -> None:
    """Print the records as CSV or as a text table, a chunk at a time, under one row of headings."""
    presenter = TASKS[model.task].presenter
    # Whether the model has a detector of images that are unlike its training images.
    marks_unfamiliar = model.network.graph.card.familiarity is not None
    for chunk_number, records in enumerate(record_chunks):
        rows: list[Cells] = []
        for record in records:
            if as_csv:
                rows += csv_rows(record, presenter, marks_unfamiliar)
            else:
                rows.append(table_row(record, presenter, marks_unfamiliar))
        grid = as_grid(rows, with_headings=chunk_number == 0)
        if as_csv:
            print(csv_text(grid), end="")
        else:
            print(table(grid, left=len(grid[0])))


def csv_rows(record: Record, presenter: Presenter, marks_unfamiliar: bool) -> list[Cells]:
    """Return one image's prediction as CSV rows, of which a task may have several, such as one for each box.

    Each row has the image's file, its index within that file, and then the columns from the task's `presenter`. With
    `marks_unfamiliar`, two last columns say whether the image is unlike the training images, and how much.
    """
    rows = []
    for prediction_cells in presenter.csv_rows(record):
        row: Cells = [("file", record["file"]), ("index", record.get("index")), *prediction_cells]
        if marks_unfamiliar:
            row.append(("unfamiliar", "true" if record.get("unfamiliar") else "false"))
            row.append(("unfamiliarity", round(record["unfamiliarity"], 3) if "unfamiliarity" in record else None))
        rows.append(row)
    return rows


def table_row(record: Record, presenter: Presenter, marks_unfamiliar: bool) -> Cells:
    """Return one image's prediction as a row of the text table: its name, then the columns from the task's `presenter`.

    One of many images in a file is named like "test.csv[3]". With `marks_unfamiliar`, a last column without a heading
    reads "unfamiliar" for an image that is unlike the training images.
    """
    name = record["file"]
    if record.get("index") is not None:
        name = f"{name}[{record['index']}]"
    row: Cells = [("file", name), *presenter.table_row(record)]
    if marks_unfamiliar:
        row.append(("", "unfamiliar" if record.get("unfamiliar") else ""))
    return row


def as_grid(rows: list[Cells], with_headings: bool) -> list[list[object]]:
    """Return rows of (heading, value) pairs as rows of plain values, after a row of the headings if `with_headings`."""
    grid: list[list[object]] = []
    if with_headings:
        grid.append([heading for heading, _ in rows[0]])
    for row in rows:
        grid.append([value for _, value in row])
    return grid
