"""Train or fine-tune a model, and write its checkpoints, ONNX file and report to a folder."""

import argparse

import tipe
from tipe.cli import train_options
from tipe.evaluation import show_metrics
from tipe.support.terminal import command
from tipe.support.text import as_json, printable, table

EXAMPLES = """
  tipe train --data mnist
  tipe train --data photos --pretrained fast --out runs/photos
  tipe train --data photos --model resnet18.onnx --freeze
  tipe train --out runs/photos --resume --epochs 40"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="carry on the run in --out, with its own settings")
    add("--overwrite", action="store_true", help="replace the run in --out")
    add(
        "--save-every",
        type=float,
        default=60,
        metavar="S",
        help="seconds between saves in an epoch (default: %(default)s)",
    )
    add("--distributed", action="store_true", help="share each batch among the processes that MPI started")
    add("--profile", action="store_true", help="show time and GFLOP/s for each layer and pass")
    add("--no-plots", action="store_true", help="draw no pictures")
    add("--json", action="store_true", help="print one JSON object")
    train_options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    settings = train_options.given(args)
    if not args.resume:
        settings.setdefault("data", args.default_data)
    how = {name: getattr(args, name) for name in ("out", "resume", "overwrite", "save_every", "distributed", "profile")}
    done = tipe.train(**settings, **how, plots=not args.no_plots)
    result, folds = done.evaluation, done.cross_validation
    if not done.files:  # another rank has written them, and speaks for all
        return
    if args.json:
        facts = {"task": done.model.task, "train_seconds": done.seconds, "epochs": len(done.history)}
        facts |= {"folds": result and result.folds}
        facts |= {"best_epoch": done.best_epoch, "out": str(done.folder), "history": done.history}
        facts |= {"cross_validation": folds.figures} if folds else {}
        figures = result.figures if result else {}
        print(as_json({f"test_{name}": value for name, value in figures.items()} | facts))
        return
    if result:
        on = f"on {len(result.labels):,} images, after {done.seconds:.1f} s of training"
        kind = f"Cross-validated in {result.folds} folds," if result.folds else "Test"
        print(f"\n{kind} {show_metrics(result.shown)} {on}.")
        print(*map(printable, result.summary), sep="\n")
    if folds and folds is not result:
        print(f"Cross-validation on the training part gave {show_metrics(folds.shown)}.")
    print(f"In {printable(done.folder)}:")
    print(table([["", *row] for row in done.files.items()], left=3))
    print(f"Next, try it on a picture of your own:\n  {command('predict', done.folder / 'best.tipe', 'picture.png')}")
