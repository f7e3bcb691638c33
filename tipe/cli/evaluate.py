"""Measure a model on labelled data."""

import argparse

import tipe
from tipe.cli import options
from tipe.evaluation import metric_rows, show_metrics
from tipe.run.config import CHOICES
from tipe.run.evaluate import SPLITS
from tipe.support.text import as_json, printable, table

EXAMPLES = """
  tipe eval runs/1/best.tipe --data mnist
  tipe eval model.onnx --data photos --mistakes --plots pictures"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="D", help=options.DATA_HELP)
    options.add_reading(parser, tipe.evaluate, image_size="resize stored arrays; picture files get the model's size")
    add("--split", choices=SPLITS, help="the part to use (default: test, or all of a set without parts)")
    add("--loss", choices=CHOICES["loss"], help="the loss to report (default: the task's)")
    add(
        "--mistakes",
        nargs="?",
        type=int,
        default=0,
        const=None,
        metavar="N",
        help="list the files that the model gets wrong, or the worst N",
    )
    add("--plots", metavar="DIR", help="draw the task's chart and the worst mistakes there")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    settings = {"split": args.split, "loss": args.loss, "plots": args.plots, **options.reading(args, tipe.evaluate)}
    result = tipe.evaluate(options.model_of(args), args.data, **settings)
    count, mistakes = len(result.labels), result.mistakes(args.mistakes)
    if args.json:
        figures = {"task": result.task, **result.figures, "split": result.split, "classes": result.per_class}
        print(as_json(figures | ({} if args.mistakes == 0 else {"mistakes": mistakes})))
        return
    which = f"all {count:,}" if result.split == "all" else f"{count:,} {result.split}"
    print(f"{show_metrics(result.shown)}, loss {result.loss:.4f}, on {which} images")
    print(*map(printable, result.summary), sep="\n")
    if result.per_class:
        print(f"\n{table(metric_rows(result.per_class))}")
    if mistakes:
        named = [{key: cell for key, cell in row.items() if key != "index" or "file" not in row} for row in mistakes]
        print(f"\n{table(metric_rows(named), left=min(3, len(named[0]) - 1))}")
