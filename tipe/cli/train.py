"""Train or fine-tune a model, and write its checkpoints, ONNX file and report to a folder."""

import argparse

import tipe
from tipe.cli import options
from tipe.cli.evaluate import print_classes
from tipe.evaluation import show_metrics
from tipe.run.config import FIELDS, GROUPS
from tipe.support.settings import setting_fields
from tipe.support.terminal import command
from tipe.support.text import as_json, printable, table

EXAMPLES = """
  tipe train --data mnist
  tipe train --data images --pretrained fast --out runs/images
  tipe train --data images --model resnet18.onnx --freeze
  tipe train --out runs/images --resume --epochs 40"""

MOST_CLASSES = 20  # in the table after the metrics


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tipe train` to its parser: those that control the run, and then each group of settings."""
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, with its saved settings")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument(
        "--save-every",
        type=float,
        default=60,
        metavar="S",
        help="seconds between checkpoints within an epoch (default: %(default)s)",
    )
    parser.add_argument(
        "--distributed", action="store_true", help="share each batch among the processes that MPI started"
    )
    parser.add_argument("--profile", action="store_true", help="show time and GFLOP/s for each layer and pass")
    parser.add_argument("--no-plots", action="store_true", help="draw no plots")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    for heading, group in GROUPS.items():
        options.add_settings(parser.add_argument_group(heading), setting_fields(group))


def run(args: argparse.Namespace) -> None:
    """Run `tipe train`: train a model with the settings in `args`, and print the result as text or as JSON."""
    settings = options.settings_in(args, FIELDS)
    if not args.resume:  # a resumed run keeps the data that it began with
        settings.setdefault("data", args.default_data)
    result = tipe.train(
        **settings,
        out=args.out,
        resume=args.resume,
        overwrite=args.overwrite,
        save_every=args.save_every,
        distributed=args.distributed,
        profile=args.profile,
        plots=not args.no_plots,
    )
    if not result.files:  # under MPI, only the rank that wrote the files prints the result
        return
    if args.json:
        print(as_json(result_json(result)))
    else:
        print_metrics(result)
        print_files(result)


def result_json(result: tipe.Run) -> dict[str, object]:
    """Return the object that `tipe train --json` prints: any test metrics, prefixed "test_", and the run's details."""
    evaluation = result.evaluation
    output: dict[str, object] = {}
    if evaluation:
        for name, value in evaluation.figures.items():
            output[f"test_{name}"] = value
    output |= {
        "task": result.model.task,
        "train_seconds": result.seconds,
        "epochs": len(result.history),
        "folds": evaluation.folds if evaluation else None,
        "best_epoch": result.best_epoch,
        "out": str(result.folder),
        "history": result.history,
    }
    if result.cross_validation:
        output["cross_validation"] = result.cross_validation.figures
    return output


def print_metrics(result: tipe.Run) -> None:
    """Print a finished run's test metrics and its cross-validation metrics, whichever it has."""
    evaluation = result.evaluation
    if evaluation:
        method = f"Cross-validated in {evaluation.folds} folds," if evaluation.folds else "Test"
        print(
            f"\n{method} {show_metrics(evaluation.shown)} on {len(evaluation.labels):,} images, "
            f"after {result.seconds:.1f} s of training."
        )
        print(*map(printable, evaluation.summary), sep="\n")
    # Without a test split, the cross-validation is the evaluation that was printed above.
    if result.cross_validation and result.cross_validation is not evaluation:
        print(f"Cross-validation on the training split gave {show_metrics(result.cross_validation.shown)}.")
    if evaluation and evaluation.per_class:
        print_classes(evaluation, MOST_CLASSES)


def print_files(result: tipe.Run) -> None:
    """Print what each file in a finished run's folder is for, and a command that tries the model on an image."""
    print(f"\nIn {printable(result.folder)}:")
    indented_rows = [["", name, purpose] for name, purpose in result.files.items()]
    print(table(indented_rows, left=3))
    predict_command = command("predict", result.folder / "best.tipe", "image.png")
    print(f"Next, try it on an image of your own:\n  {predict_command}")
