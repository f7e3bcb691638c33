"""`tipe.train`: from data to a folder of checkpoints, an ONNX file and plots."""

import contextlib
import copy
import inspect
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tipe import formats, zoo
from tipe.data import Data
from tipe.data.loading import options_for, read
from tipe.data.sources import SAMPLE
from tipe.engine import machine
from tipe.errors import ArgumentError, DataError, FormatError, ResultWarning, TipeError, instance
from tipe.evaluation import Evaluation
from tipe.formats.checkpoint import understood
from tipe.graph.ends import LINEAR
from tipe.graph.preparation import SMALLEST_PHOTO, TILE
from tipe.model import Model
from tipe.ops.loss import LOSSES
from tipe.readers.options import CLASS, ReadOptions
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import complain, note, say
from tipe.support.text import counted, listed, show_shape
from tipe.tasks import TASKS, task_of
from tipe.tasks.guess import task_for, task_named
from tipe.training.loop import shared_evaluation
from tipe.training.ranks import Ranks, launched_together, ranks_for
from tipe.training.state import History
from tipe.training.trainer import Trainer
from tipe.workflows import audit, pretrained, run_folder, starts
from tipe.workflows.recipe import SETTINGS, Recipe, flag, normal_form
from tipe.workflows.run_folder import BEST, HISTORY, LAST, ONNX, SHARED, SUSPECTS

# On resuming. The data may have moved, and is known by its fingerprint.
CHANGEABLE = ("data", "skip_unreadable", "epochs", "patience")
FEW_PHOTOS = 5000
FINDINGS = {SUSPECTS: "training pictures whose labels look wrong", SHARED: "test pictures that were also trained on"}


@dataclass(frozen=True)
class Run:
    """What `tipe.train` made. `model` is the one in model.onnx, and `evaluation` is of it, on the test part."""

    folder: Path
    model: Model
    evaluation: Evaluation
    best_epoch: int
    seconds: float  # of training
    history: History = field(repr=False)
    files: dict[str, str] = field(repr=False)  # what each is for; empty on the MPI ranks that write nothing


def train(
    data: Any = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    save_every: float = 60,
    distributed: bool = False,
    profile: bool = False,
    plots: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train or fine-tune a model as `tipe train` does. `settings` are its options: the fields of `Recipe`.

    `data` is anything that `tipe.data.load` takes or gives, and `model=` may also be a Model, which is copied.
    """
    for name, value in [("resume", resume), ("distributed", distributed), ("plots", plots), ("progress", progress)]:
        instance(name, value, bool, "True or False")
    if launched_together() and not distributed:
        raise ArgumentError("several processes were launched together; add --distributed so that they share one run")
    ranks, out = ranks_for(distributed), None if out is None else as_path(out)
    try:
        with contextlib.ExitStack() as stack:
            own_model = copy.deepcopy(settings.pop("model")) if isinstance(settings.get("model"), Model) else None
            own_data = data if isinstance(data, Data | tuple | list) else None
            given = normal_form(settings | {"data": data if own_data is None else None})
            if ranks.rank:
                stack.enter_context(warnings.catch_warnings(action="ignore"))  # the first rank speaks for all
            claimed = None if ranks.rank else str(stack.enter_context(run_folder.claimed(out, resume)))
            folder, tell = Path(ranks.gather(claimed)[0]), say if progress and not ranks.rank else None
            job = Training(folder, ranks, tell, given, own_data, {"distributed": distributed, "profile": profile})
            setup = job.resume() if resume else job.start(own_model)
            return job.conclude(setup, job.fit(setup, resume, save_every, progress), plots)
    except (TipeError, MemoryError, OSError) as error:  # which a caller may well catch, leaving the others to wait
        if ranks.size > 1:
            time.sleep(2 if ranks.rank else 0)  # if rank 0 has the same error, it speaks for all
            complain(f"rank {ranks.rank}: {str(error) or 'out of memory'}")
            ranks.abort(1)
        raise


def with_settings(signature: inspect.Signature) -> inspect.Signature:
    """So that `help` and editors show each setting. Those that are left out, or None, are chosen."""
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "settings"]
    kind = inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, kind, default=None) for name in SETTINGS if name not in signature.parameters]
    return signature.replace(parameters=own + more)


train.__signature__ = with_settings(inspect.signature(train))  # type: ignore[attr-defined]


class Setup(NamedTuple):
    """A run that is ready for its next step."""

    recipe: Recipe
    data: Data
    trainer: Trainer


@dataclass(frozen=True)
class Training:
    """One call of `train`, in a folder that it has claimed."""

    folder: Path
    ranks: Ranks
    tell: starts.Tell | None
    given: dict[str, Any]  # the settings that the caller named
    own_data: Any  # if it was given as arrays rather than by name
    options: dict[str, bool]  # for the trainer

    def say(self, text: str) -> None:
        if self.tell:
            self.tell(text)

    def start(self, own_model: Model | None) -> Setup:
        given = self.given
        Recipe(**given).check_needs(given)
        if "data" not in given and self.own_data is None:
            given = given | {"data": SAMPLE}
            self.say(
                "Training on a sample of 5,000 MNIST digits. For all 60,000, add `--data mnist`, which downloads them."
            )
        if own_model and given.keys() & {"input_shape", "dropout"}:
            raise ArgumentError("input_shape and dropout are for a model that is named, not for one that is built")
        trained = own_model or starts.model_in_file(Recipe(**given))
        is_pretrained = trained and pretrained.is_pretrained(trained, "pretrained" in given)
        assumed = pretrained.assume_input(trained, "pretrained" in given) if trained and is_pretrained else {}
        trained = trained and starts.at_size(trained, given.get("image_size"))
        data = self.read({name: choice.value for name, choice in assumed.items()} | given, trained)
        kind = starts.Start
        if trained and not TASKS[data.task].has_linear_head:
            kind = starts.Encoder
        elif is_pretrained:
            kind = pretrained.Pretrained
        start = kind(given, data, trained, assumed)
        self.explain(start)
        start.recipe.check_needs(given)
        for choice in start.draft.choices.values():
            if choice.is_risky:
                note(choice.reason)
        if start.recipe.average_flips:
            start.model.with_flip_averaging()  # so that a model which cannot is refused before it trains
        setup = Setup(start.recipe, start.data, start.trainer(**self.options))
        if features := start.warm_up(self.options["distributed"], self.tell):
            self.check_labels(setup.data, features)
        return setup

    def resume(self) -> Setup:
        last = self.folder / LAST
        trainer = Trainer.resume(last, distributed=self.options["distributed"], profile=self.options["profile"])
        state = trainer.state
        if "data" not in state.notes:
            raise FormatError(f"{last} was not written by `tipe train`; carry it on with tipe.Trainer.resume")
        with understood(last):
            own = vars(replace(Recipe(**state.notes), epochs=state.epochs, batch_size=state.batch_size))
        for name, value in self.given.items():
            if name not in CHANGEABLE and value != own[name] and (name, value) != ("task", trainer.model.task):
                has = f"no {flag(name)}" if own[name] is None else f"{flag(name)} {own[name]}"
                raise ArgumentError(
                    f"the run has {has}, which --resume cannot change. For other settings, start a new run from its "
                    f"model, with --model {last}"
                )
        recipe = Recipe(**own | self.given)
        if recipe.data is None and self.own_data is None:
            raise ArgumentError("this run was given its data as arrays, so give them again to resume it")
        if (recipe.epochs or 0) < state.epoch + bool(state.position):
            raise ArgumentError(f"--epochs counts all of a run's epochs, and this run is already past {recipe.epochs}")
        if recipe.epochs == state.epoch:
            note(f"the run has finished its {counted(state.epoch, 'epoch')}; a higher --epochs adds more")
        return Setup(recipe, starts.with_validation(self.read(vars(recipe), trainer.model), recipe.validation), trainer)

    def read(self, settings: dict[str, Any], model: Model | None) -> Data:
        """The data, with its task stated. The first rank goes first, and fills the cache."""
        data = settings["data"] if self.own_data is None else self.own_data
        stated, loss = settings.get("task") or zoo.OWN_TASKS.get(settings.get("model", "")), settings.get("loss")
        network, loss = model.network if model else None, loss and LOSSES[loss]()
        if not isinstance(data, Data):
            options = options_for(network, ReadOptions.among(settings | {"task": stated}))
            # Training pictures are taken as they are, and on a scale of their own.
            picture = options.preparation and replace(options.preparation, digit=False)
            is_open = not (loss or settings.get("model")) and (not model or "pretrained" in settings)
            if self.ranks.rank:
                self.ranks.gather(None)
            data = read(data, replace(options, preparation=picture, finds_scale=True), network, loss, is_open)
            if not self.ranks.rank:
                self.ranks.gather(None)
        if not len(data.test):
            raise DataError(f"{settings.get('data') or 'the data'} has too few images to hold any out for testing")
        if "validation" in self.given and data.validation:
            note("the data has a validation part of its own, so --validation is not used")
        task = task_named(stated) if stated else task_for(data.train, None, loss)
        train, test, validation = copy.copy(data.train), copy.copy(data.test), copy.copy(data.validation)
        for part in filter(None, (train, test, validation)):
            part.task = task.name
        return Data(train, test, validation or None, data.unsplit)

    def explain(self, start: starts.Start) -> None:
        """What was made of the data."""
        task, data, loss = start.task, start.data, self.given.get("loss")
        if "task" not in self.given and task.has_classes and data.classes:
            self.say(
                f"The task is {task.name}: the data has {len(data.classes):,} classes: {listed(data.classes, 10)}."
            )
        elif "task" not in self.given:
            note(f"the task is {task.name}, chosen from the data{' and the loss' if loss else ''}; --task overrides it")
        if loss == "mse" and task.cells == CLASS and data.classes and "task" not in self.given:
            count = len(data.classes)
            note(f"mse takes names and whole numbers as classes, so it takes them as {count:,} classes; see --task")
        are_few_photos = data.train.files and data.train.shape[0] == 3 and len(data.train) < FEW_PHOTOS
        if are_few_photos and task.has_linear_head and not start.trained:
            note(
                "so few photos give a far better model from pretrained weights: add --pretrained, which downloads them"
            )
        classes = zip(data.classes or (), task.counts(data.train), task.counts(data.test), strict=False)
        if untested := [name for name, trained, tested in classes if trained and not tested]:
            note(f"the test part has no image of {listed(untested)}, so the test figure says nothing of them")

    def check_labels(self, data: Data, features: Callable[[], np.ndarray]) -> None:
        if not self.ranks.rank:
            audit.write_suspects(self.folder / SUSPECTS, data.train, TASKS[data.task].suspects(data.train, features))

    def fit(self, setup: Setup, resume: bool, save_every: float, progress: bool) -> float:
        """Train, and return the seconds that it took."""
        (recipe, data, trainer), folder, ranks = setup, self.folder, self.ranks
        state, model = trainer.state, trainer.model
        state.notes = vars(recipe)
        size = sum(model.network.graph.tensors[name].size for name in model.network.graph.names("parameter"))
        counts = f"{len(data.train):,} training, {len(data.validation or ()):,} validation and {len(data.test):,} test"
        is_tiled = model.preparation and model.preparation.resize == TILE
        shape = (
            f", in patches of {show_shape(model.input_shape)}" if is_tiled else f" of {show_shape(data.train.shape)}"
        )
        self.say(
            f"{Path(recipe.model or recipe.pretrained or 'model').name}, {size:,} parameters; {counts} images{shape}"
        )
        place = f"{counted(machine.get_num_threads(), 'thread')} ({machine.instruction_set()})"
        place = f"{ranks.size} ranks, each with {place}" if ranks.size > 1 else place
        self.say(f"{place}; resuming {folder} at step {state.step:,}" if resume else f"{place}; writing to {folder}")
        start = time.perf_counter()
        try:
            trainer.fit(
                data.train,
                None if resume and state.epochs == recipe.epochs else recipe.epochs,
                recipe.batch_size,
                validation=data.validation,
                checkpoint=folder / LAST,
                best=folder / BEST,
                save_every=save_every,
                patience=recipe.patience,
                on_epoch=None if ranks.rank else lambda _: run_folder.write_history(folder, trainer.history),
                progress=progress,
            )
        except (KeyboardInterrupt, SystemExit):
            if (folder / LAST).exists():
                more = ["--distributed"] if self.options["distributed"] else []
                self.say(f"Stopped. To carry on:\n  {run_folder.resume_command(folder, *more)}")
            raise
        if state.out_of_patience():
            self.say(f"Stopped early: there was no better epoch in the last {state.patience}.")
        if trainer.profile and not ranks.rank:
            say(f"\n{trainer.profile}")
        return time.perf_counter() - start

    def conclude(self, setup: Setup, seconds: float, plots: bool) -> Run:
        """Test the best model, and write the remaining files."""
        (recipe, data, trainer), folder = setup, self.folder
        if recipe.freeze is True and pretrained.is_pretrained(trainer.model, recipe.pretrained is not None):
            self.check_labels(data, lambda: pretrained.features_of(trainer, data.train))
        self.ranks.gather(None)  # until the first rank has written it
        model = formats.load(folder / BEST)
        model = model.with_flip_averaging() if recipe.average_flips else model
        result = shared_evaluation(task_of(model.network).feed(data.test, LOSSES[str(recipe.loss)]()), self.ranks)
        epoch, files = trainer.best_epoch or len(trainer.history), {}
        if not self.ranks.rank:
            run_folder.write_history(folder, trainer.history)
            formats.save(model, folder / ONNX)
            choice = "chosen on validation data" if trainer.best_epoch else "the last"
            files = {
                BEST: f"the model of epoch {epoch}, {choice}",
                ONNX: "the same, averaged over flips as in this test"
                if recipe.average_flips
                else "the same, to deploy",
                LAST: "the whole run, for --resume",
                HISTORY: "each epoch's figures",
            }
            audit.write_shared(folder / SHARED, data.train, data.test)
            files |= {name: what for name, what in FINDINGS.items() if (folder / name).exists()}
            if plots:
                files["*.png"] = ", ".join(name.removesuffix(".png") for name in self.draw(setup, model, result))
        for text in result.notes:
            warnings.warn(text, ResultWarning, stacklevel=2)
        return Run(folder, model, result, epoch, seconds, trainer.history, files)

    def draw(self, setup: Setup, model: Model, result: Evaluation) -> list[str]:
        """All the pictures that apply, by name."""
        from tipe import plots

        (_, data, trainer), names = setup, ["curves.png", "preview.png"]
        plots.curves(trainer.history, self.folder / names[0])
        plots.preview(data.train, self.folder / names[1], trainer.stepper.settings.augment)
        if any(node.op in LINEAR for node in model.network.graph.nodes):
            names.append("filters.png")
            plots.filters(model, self.folder / names[-1])
        # On a small image, a map of a few cells would explain nothing.
        is_small = TASKS[data.task].has_linear_head and min(data.test.shape[1:]) < SMALLEST_PHOTO
        return names + plots.report(result, data.test, self.folder, model=None if is_small else model)
