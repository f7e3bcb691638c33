"""Train or fine-tune a model, and write its checkpoints, ONNX file and plots to a folder."""

import argparse
import contextlib
import math
import time
from pathlib import Path

import tipe
from tipe.cli import recipe, run_folder, train_options
from tipe.cli.console import command, complain, note, percent, print_json
from tipe.cli.options import HELD_OUT, LOSSES
from tipe.cli.run_folder import BEST, HISTORY, LAST, ONNX
from tipe.data import Data, Dataset
from tipe.data.loading import SAMPLE, load_for
from tipe.errors import ArgumentError, DataError, FormatError, TipeError, real
from tipe.support.files import as_path
from tipe.support.text import printable, show_shape, table
from tipe.training.loop import shared_evaluation
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks, launched_together, ranks_for

EXAMPLES = """
  tipe train --data mnist
  tipe train --data photos --image-size 96 --flip --out runs/photos
  tipe train --data photos --model resnet18.onnx --normalize imagenet --freeze
  tipe train --out runs/photos --resume --epochs 40"""
CHANGEABLE = ("data", "epochs", "patience")  # on --resume; the data may have moved, and is known by its fingerprint


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=as_path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="carry on the run in --out, with its own settings")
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
    if launched_together() and not args.distributed:
        raise ArgumentError("several processes were launched together; add --distributed so that they share one run")
    ranks = ranks_for(args.distributed)
    try:
        with contextlib.ExitStack() as stack:
            folder = str(stack.enter_context(run_folder.claimed(args.out, args.resume))) if ranks.rank == 0 else None
            train(args, Path(ranks.gather(folder)[0]), ranks)
    except TipeError as error:
        if ranks.size > 1:
            time.sleep(2 * bool(ranks.rank))  # if rank 0 has the same error, it speaks for all
            complain(f"rank {ranks.rank}: {error}")
            ranks.abort(1)
        raise


def train(args: argparse.Namespace, folder: Path, ranks: Ranks) -> None:
    tell = note if ranks.rank == 0 else lambda text: None
    trainer, s, data, (training, validation) = (resumed if args.resume else started)(args, folder, ranks)
    state, model = trainer._progress, trainer.model
    if s.data == SAMPLE and args.data is None:
        tell("Training on a sample of 5,000 MNIST digits. For all 60,000, add `--data mnist`, which downloads them.")
    if args.validation is not None and data.validation is not None:
        tell("note: the data has a validation part of its own, so --validation is not used")
    if s.loss == "mse" and data.classes:
        tell(f"note: the labels are names or whole numbers, so mse takes them as {len(data.classes):,} classes")
    counts = f"{len(training):,} training, {len(validation or ()):,} validation and {len(data.test):,} test images"
    size = sum(array.size for array in model.parameters().values())
    tell(f"{Path(s.model).name}, {size:,} parameters; {counts} of {show_shape(training.shape)}")
    place = f"{ranks.size} ranks, each with " * (ranks.size > 1) + f"{tipe.get_num_threads()} threads"
    tell(
        f"{place} ({tipe.instruction_set()}); "
        + (f"resuming {folder} at step {state.step:,}" if args.resume else f"writing to {folder}")
    )

    trainer._stepper.profile = Profile() if args.profile else None
    start = time.perf_counter()
    try:
        trainer.fit(
            training,
            None if args.resume and state.epochs == s.epochs else s.epochs,
            s.batch_size,
            validation=validation,
            checkpoint=folder / LAST,
            best=folder / BEST,
            save_every=args.save_every,
            patience=s.patience,
            on_epoch=None if ranks.rank else lambda _: run_folder.write_history(folder, trainer.history),
        )
    except (KeyboardInterrupt, SystemExit):
        if (folder / LAST).exists():
            tell(f"Stopped. To carry on:\n  {run_folder.resume_command(folder, *['--distributed'] * args.distributed)}")
        raise
    seconds = time.perf_counter() - start
    if state.out_of_patience():
        tell(f"Stopped early: there was no better epoch in the last {state.patience}.")
    if args.profile:
        tell(f"\n{trainer._stepper.profile}")
    conclude(args, folder, trainer, training, data.test, seconds)


Setup = tuple[tipe.Trainer, argparse.Namespace, Data, tuple[Dataset, Dataset | None]]


def started(args: argparse.Namespace, folder: Path, ranks: Ranks) -> Setup:
    args.data = args.data if args.data is not None or args.default_data is None else str(args.default_data)
    s = train_options.with_defaults({"data": SAMPLE} | train_options.given(args))
    loaded = recipe.pretrained(s)
    data, parts = load_data(s, loaded, ranks)
    recipe.settle(s, parts[0], loaded)
    model = recipe.make_model(s, data, loaded)
    if s.average_flips:
        model.with_flip_averaging()  # so that a model which cannot is refused before it trains
    model._graph.metadata.pop(HELD_OUT, None)
    if data.unsplit:
        model._graph.metadata[HELD_OUT] = data.test._fingerprint()
    trainer = recipe.make_trainer(s, model, parts[0], args.distributed)
    trainer._progress.notes = vars(s)
    return trainer, s, data, parts


def resumed(args: argparse.Namespace, folder: Path, ranks: Ranks) -> Setup:
    trainer, given = tipe.Trainer.resume(folder / LAST, distributed=args.distributed), train_options.given(args)
    state = trainer._progress
    if "data" not in state.notes:
        raise FormatError(f"{folder / LAST} was not written by `tipe train`; carry it on with tipe.Trainer.resume")
    own = train_options.DEFAULTS | state.notes | {"epochs": state.epochs, "batch_size": state.batch_size}
    for name, value in given.items():
        if name not in CHANGEABLE and value != own[name]:
            flag = train_options.flag(name)
            raise ArgumentError(
                f"the run has {f'no {flag}' if own[name] is None else f'{flag} {own[name]}'}, which --resume "
                f"cannot change. For other settings, start a new run from its model, with --model {folder / LAST}"
            )
    s = argparse.Namespace(**own | given)
    if s.epochs < state.epoch + bool(state.position):
        raise ArgumentError(f"--epochs counts all of a run's epochs, and this run is already past {s.epochs}")
    state.notes = vars(s)
    return trainer, s, *load_data(s, None if s.model in tipe.zoo.NAMES else trainer.model, ranks)


def load_data(
    s: argparse.Namespace, model: tipe.Model | None, ranks: Ranks
) -> tuple[Data, tuple[Dataset, Dataset | None]]:
    """The data, and its parts for training and validation. The first rank goes first, and fills the cache."""
    if ranks.rank:
        ranks.gather(None)
    data = load_for(s.data, s.image_size, s.channels, model, digit=False)
    if not ranks.rank:
        ranks.gather(None)
    if not len(data.test):
        raise DataError(f"{s.data} has only one image of each class, so there is none to test on")
    training, validation = data.train, data.validation
    if validation is None and real("--validation", s.validation, 0, 1):
        training, validation = training.split(s.validation)
    return data, (training, validation or None)


def conclude(
    args: argparse.Namespace, folder: Path, trainer: tipe.Trainer, train: Dataset, test: Dataset, seconds: float
) -> None:
    """Test the best model, write the remaining files, and say what there is."""
    ranks, state = trainer._stepper.ranks, trainer._progress
    ranks.gather(None)  # until the first rank has written it
    model, averages = tipe.load(folder / BEST), state.notes["average_flips"]
    model = model.with_flip_averaging() if averages else model
    result = shared_evaluation(model, test, LOSSES[state.notes["loss"]](), ranks)
    if ranks.rank:
        return
    run_folder.write_history(folder, trainer.history)
    tipe.save(model, folder / ONNX)
    pictures = [] if args.no_plots else run_folder.write_plots(folder, trainer, model, train, test, result)
    epoch = state.best_epoch() or state.epoch
    if args.json:
        figures = {"test_accuracy": result.accuracy, "test_loss": result.loss, "train_seconds": seconds}
        print_json(
            {**figures, "epochs": state.epoch, "best_epoch": epoch, "out": str(folder), "history": trainer.history}
        )
        return
    files = [
        [BEST, f"the model of epoch {epoch}, " + ("the best on validation data" if state.best_epoch() else "the last")],
        [ONNX, "the same, averaged over flips as in this test" if averages else "the same, to deploy"],
        [LAST, "the whole run, for --resume"],
        [HISTORY, "each epoch's figures"],
        *[["*.png", ", ".join(name.removesuffix(".png") for name in pictures)]] * bool(pictures),
    ]
    figure = f"loss {result.loss:.4f}" if math.isnan(result.accuracy) else f"accuracy {percent(result.accuracy)}"
    print(f"\nTest {figure} on {len(test):,} images, after {seconds:.1f} s of training. In {printable(folder)}:")
    print(table([["", *row] for row in files], left=3))
    print(f"Next, try it on a picture of your own:\n  {command('predict', folder / BEST, 'picture.png')}")
