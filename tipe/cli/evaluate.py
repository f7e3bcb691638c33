"""Evaluate a model on labelled data."""

import argparse

import tipe
from tipe.cli import options
from tipe.evaluation import Evaluation, TableRow, metric_rows, show_metrics
from tipe.ops.loss import LOSSES
from tipe.run.config import DATA_HELP
from tipe.run.evaluate import EVALUATE_SETTINGS, SPLITS
from tipe.support.text import as_json, printable, table

EXAMPLES = """
  tipe eval runs/1/best.tipe --data mnist
  tipe eval model.onnx --data images --mistakes --plots plots"""

MAX_TEXT_COLUMNS = 3  # in the table of mistakes: the image, its label and the prediction


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tipe eval` to its parser."""
    options.add_model(parser)
    parser.add_argument("--data", required=True, metavar="D", help=DATA_HELP)
    options.add_settings(parser, EVALUATE_SETTINGS, image_size="resize stored arrays; image files get the model's size")
    parser.add_argument(
        "--split", choices=SPLITS, help="the split to use (default: test, or all of a data set without splits)"
    )
    parser.add_argument("--loss", choices=LOSSES, help="the loss to report (default: the task's)")
    parser.add_argument(
        "--mistakes",
        nargs="?",
        type=int,
        default=0,  # without the flag, none are listed
        const=None,  # with the flag but no number, there is no limit
        metavar="N",
        help="list the files that the model gets wrong, or the worst N",
    )
    parser.add_argument("--plots", metavar="DIR", help="draw the task's chart and the worst mistakes there")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    """Run `tipe eval`: evaluate the model on --data, and print the result as text or as JSON."""
    model = options.model_of(args)
    settings = options.settings_in(args, EVALUATE_SETTINGS)
    evaluation = tipe.evaluate(model, args.data, split=args.split, loss=args.loss, plots=args.plots, **settings)
    if args.json:
        print_json(evaluation, args.mistakes)
    else:
        print_text(evaluation, args.mistakes)


def print_json(evaluation: Evaluation, max_mistakes: int | None) -> None:
    """Print the metrics as one JSON object, with up to `max_mistakes` of the worst mistakes. None means all."""
    output = {"task": evaluation.task, **evaluation.figures, "split": evaluation.split, "classes": evaluation.per_class}
    if max_mistakes != 0:
        output["mistakes"] = evaluation.mistakes(max_mistakes)
    print(as_json(output))


def print_text(evaluation: Evaluation, max_mistakes: int | None) -> None:
    """Print the metrics, a table of the classes, and up to `max_mistakes` of the worst mistakes. None means all."""
    mistakes = evaluation.mistakes(max_mistakes)  # first, so that nothing is printed if the number is refused
    image_count = len(evaluation.labels)
    if evaluation.split == "all":
        images = f"all {image_count:,} images"
    else:
        images = f"{image_count:,} {evaluation.split} images"
    print(f"{show_metrics(evaluation.shown)}, loss {evaluation.loss:.4f}, on {images}")
    print(*map(printable, evaluation.summary), sep="\n")
    if evaluation.per_class:
        print_classes(evaluation, len(evaluation.classes))
    if mistakes:
        print(f"\n{mistakes_table(mistakes)}")


def print_classes(evaluation: Evaluation, most: int) -> None:
    """Print a table of each class's metrics, with the weakest marked. Of over `most` classes, the weakest are shown."""
    rows = evaluation.weakest_rows(most)
    weakest = evaluation.weakest_of(rows)
    headings, *body = metric_rows(rows)
    marked = [[*cells, "weakest" if number == weakest else ""] for number, cells in enumerate(body)]
    print(f"\n{table([[*headings, ''], *marked])}")
    if len(rows) < len(evaluation.classes):
        print(f"These are the {len(rows)} weakest of {len(evaluation.classes):,}.")


def mistakes_table(mistakes: list[TableRow]) -> str:
    """Return mistakes as a text table. An image is named by its file, or by its index if it has no file."""
    rows = [dict(mistake) for mistake in mistakes]
    for row in rows:
        if "file" in row:
            del row["index"]
    # The columns of text come first and are left-aligned. The last column is always right-aligned.
    text_columns = min(MAX_TEXT_COLUMNS, len(rows[0]) - 1)
    return table(metric_rows(rows), left=text_columns)
