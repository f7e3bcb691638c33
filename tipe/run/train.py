"""`tipe.train`: from data to a folder of checkpoints, an ONNX file and a report."""

import contextlib
import copy
import functools
import hashlib
import inspect
import json
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe import zoo
from tipe.data import Data, Dataset
from tipe.data.loading import options_for, read
from tipe.data.options import CLASS, ReadOptions
from tipe.data.sources.finding import SAMPLE
from tipe.data.splits import near
from tipe.engine import machine
from tipe.errors import ArgumentError, DataError, FileError, FormatError, TipeError, instance
from tipe.formats.checkpoint import understood
from tipe.graph.preparation import TILE
from tipe.model import Model
from tipe.ops.loss import LOSSES
from tipe.run import audit, pretrained, report, starts, stored_split, teaching
from tipe.run import folder as run_folder
from tipe.run.config import SETTINGS, Recipe, flag, normal_form
from tipe.run.evaluate import ONLY_PREDICTIONS, as_model
from tipe.run.finish import Run, Setup, finish
from tipe.run.folds import Arrays, out_of_fold
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import BEST, GIVEN_SETTINGS, HISTORY, LAST, OUT_OF_FOLD, SPLIT, SUSPECTS, WORK
from tipe.support.terminal import complain, note, say
from tipe.support.text import counted, listed, show_shape
from tipe.support.threads import get_num_threads
from tipe.tasks import TASKS
from tipe.tasks.guess import task_for, task_named
from tipe.training.feature_cache import FeatureStore
from tipe.training.loop import Callback, shared_measures
from tipe.training.ranks import Ranks, launched_together, ranks_for
from tipe.training.trainer import Trainer, take_over_split

# On resuming. The data may have moved, and is known by its fingerprint.
CHANGEABLE = ("data", "skip_unreadable", "epochs", "patience")
IN_PYTHON = "(a model in Python)"  # in the place of a teacher's file
FEW_PHOTOS = 5000
KEPT_SUSPECTS = 100  # in a checkpoint, for the report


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
    overwrite: bool = False,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train or fine-tune a model as `tipe train` does. `settings` are its options: the fields of `Recipe`.

    `data` is anything that `tipe.data.load` takes or gives, and `model=` and `teacher=` may also be Models.
    `on_step` and `on_epoch` get a dict of figures, as in `Trainer.fit`.
    """
    switches = {
        "resume": resume,
        "distributed": distributed,
        "plots": plots,
        "progress": progress,
        "overwrite": overwrite,
    }
    for name, value in switches.items():
        instance(name, value, bool, "True or False")
    for name, callback in [("on_step", on_step), ("on_epoch", on_epoch)]:
        instance(name, callback, Callable | None, "a function")
    if resume and overwrite:
        raise ArgumentError("--resume carries a run on, and --overwrite replaces it; give one of them")
    if launched_together() and not distributed:
        raise ArgumentError("several processes were launched together; add --distributed so that they share one run")
    ranks, out = ranks_for(distributed), None if out is None else as_path(out)
    try:
        with contextlib.ExitStack() as stack:
            own_model = copy.deepcopy(settings.pop("model")) if isinstance(settings.get("model"), Model) else None
            if own_teacher := settings["teacher"] if isinstance(settings.get("teacher"), Model) else None:
                settings["teacher"] = IN_PYTHON
            own_data = (
                data
                if (hasattr(data, "__getitem__") and not isinstance(data, str | bytes)) or isinstance(data, Data)
                else None
            )
            given = normal_form(settings | {"data": data if own_data is None else None})
            if ranks.rank:
                stack.enter_context(warnings.catch_warnings(action="ignore"))  # the first rank speaks for all
            claimed = None
            if not ranks.rank:
                if out and not resume:
                    run_folder.check_apart_from_data(out, given.get("data"))
                claimed = list(map(str, stack.enter_context(run_folder.claimed(out, resume, overwrite))))
            final_folder, folder = map(Path, ranks.gather(claimed)[0])
            tell = say if progress and not ranks.rank else None
            options = {"distributed": distributed, "profile": profile}
            job = Training(final_folder, folder, ranks, tell, given, own_data, own_teacher, options, save_every)
            stack.enter_context(job.stoppable())
            if resume and not (folder / LAST).exists():  # it starts again, with the features and folds that it has
                job = job.as_it_began(own_model)
            setup = job.resume() if resume and (folder / LAST).exists() else job.start(own_model, resume)
            run = finish(setup, folder, job.fit(setup, on_step, on_epoch), plots)
            ranks.gather(None)
            if not ranks.rank:
                run_folder.put_in_place(final_folder, folder)
            ranks.gather(None)
            return replace(run, folder=final_folder)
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


@dataclass(frozen=True)
class Training:
    """One call of `train`, in a folder that it has claimed."""

    final_folder: Path
    folder: Path  # that it writes to, which under --overwrite is a sub-folder of the final one
    ranks: Ranks
    tell: starts.Tell | None
    given: dict[str, Any]  # the settings that the caller named
    own_data: Any  # if it was given as arrays rather than by name
    own_teacher: Model | None
    options: dict[str, bool]  # for the trainer
    save_every: float

    def say(self, text: str) -> None:
        if self.tell:
            self.tell(text)

    @functools.cached_property
    def store(self) -> FeatureStore:
        return FeatureStore(self.folder / WORK / f"features-{self.ranks.rank}.sqlite", self.ranks, bool(self.tell))

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """A run that is stopped says how to go on. One that is refused leaves nothing, unless it has work to lose."""
        was_begun = run_folder.can_resume(self.folder)
        more = ["--distributed"] if self.options["distributed"] else []
        resume_command = run_folder.resume_command(self.final_folder, *more)
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if run_folder.can_resume(self.folder):
                self.say(f"Stopped. To carry on:\n  {resume_command}")
            raise
        except TipeError as error:
            if was_begun or self.ranks.rank or (self.folder / LAST).exists():
                raise
            if isinstance(error, ArgumentError) or not run_folder.has_costly_work(self.folder):
                run_folder.clear(self.folder)
            else:
                self.say(f"The finished folds and features are kept. To carry on:\n  {resume_command}")
            raise

    def start(self, own_model: Model | None, resume: bool) -> Setup:
        given = self.given
        Recipe(**given).check_needs(given)
        starts.training_parts(vars(Recipe(**given)))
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

        teacher = self.teacher(given.get("teacher"))

        def begin(data: Data, given: dict[str, Any] = given, trained: Model | None = trained) -> starts.Start:
            kind = pretrained.Pretrained if is_pretrained else starts.Start
            kind = starts.Encoder if trained and not TASKS[data.task].has_linear_head else kind
            return kind(given, data, trained, assumed, self.store, teacher)

        start = begin(self.read({name: choice.value for name, choice in assumed.items()} | given, trained))
        self.explain(start)
        if not self.ranks.rank:
            if not resume:
                run_folder.clear(self.folder)  # of an earlier attempt to overwrite, which never finished
            settings = {"given": given, "is_built": bool(own_model)}
            run_folder.write_text(self.folder / GIVEN_SETTINGS, json.dumps(settings))
        if start.is_pretrained:
            self.say(f"The frozen backbone looks at {counted(len(start.data.train), 'training image')}.")
        if revised := start.revised_choices():
            assumed, data = {**assumed, **revised}, start.source
            if "resize" in revised:
                with warnings.catch_warnings(action="ignore"):  # they have been given
                    data = self.read({name: choice.value for name, choice in assumed.items()} | given, trained)
            start = begin(data)
        start.recipe.check_needs(given)
        if start.recipe.average_flips:
            start.model.with_flip_averaging()  # so that a model which cannot is refused before it trains
        if start.recipe.folds:
            self.cross_validate(start, lambda data, more: begin(data, given | more, copy.deepcopy(trained)))
        setup = self.set_up(start, self.tell)
        findings = setup.trainer.state.findings
        for caution in findings["cautions"]:
            note(caution)
        if not self.ranks.rank:
            stored_split.write(self.folder / SPLIT, start.source, start.data)
            run_folder.write_table(self.folder / SUSPECTS, report.named(findings.get("suspects", []), start.data))
        findings["suspects"] = findings.get("suspects", [])[:KEPT_SUSPECTS]
        return setup

    def teacher(self, name: str | None) -> Model | None:
        if name == IN_PYTHON and not self.own_teacher:
            raise ArgumentError("this run was given its teacher as a Model, so give it again to resume it")
        if name:
            self.say("The teacher answers for the pictures.")
        return self.own_teacher or (as_model(name) if name else None)

    def set_up(self, start: starts.Start, tell: starts.Tell | None) -> Setup:
        trainer = start.trainer(**self.options)
        trainer.state.notes, trainer.state.findings = vars(start.recipe), start.findings()
        start.warm_up(self.options["distributed"], tell)
        return self.with_store(Setup(start.recipe, start.data, trainer))

    def with_store(self, setup: Setup) -> Setup:
        setup.trainer.store = self.store if setup.trainer.state.findings.get(pretrained.HEAD_ALONE) else None
        return setup

    def cross_validate(self, whole: starts.Start, begin: Callable[[Data, dict[str, Any]], starts.Start]) -> None:
        """Each fold is a run of its own, which makes its own choices. It freezes what the `whole` run freezes."""
        recipe, data, count = whole.recipe, whole.data.train, whole.recipe.folds or 0
        is_seen = audit.is_trained_on(data, whole.trained.network) if whole.trained else np.zeros(len(data), bool)
        fixed = {"folds": 0, "validation": 0.0, "freeze": recipe.freeze, "views": recipe.views}
        fixed = {name: value for name, value in fixed.items() if name not in whole.task.unused}

        def measure(number: int, rest: Dataset, fold: Dataset) -> Arrays:
            # A fold's files are named for all that they depend on, so none is reused after the labels have changed.
            weights = hashlib.sha256(whole.model.network.graph.values.data).hexdigest()
            inputs = (rest.fingerprint(), fold.fingerprint(), rest.classes, replace(recipe, data=None), weights)
            name = f"fold-{number}-{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]}"
            last, done = self.folder / WORK / f"{name}.tipe", self.folder / WORK / f"{name}.npz"
            if self.ranks.gather(done.exists())[0]:
                return run_folder.read_arrays(done)
            self.say(f"Fold {number} of {count}: {len(rest):,} images to learn from, and {len(fold):,} to test on.")
            with warnings.catch_warnings(action="ignore"):  # the run itself gives the same notes
                if last.exists():
                    trainer = Trainer.resume(last, distributed=self.options["distributed"])
                    setup = Setup(Recipe(**trainer.state.notes), Data(rest, fold), trainer)
                else:
                    setup = self.set_up(begin(Data(rest, fold), fixed), None)
                trainer, is_brief = setup.trainer, bool(setup.trainer.store)
                trainer.fit(
                    rest,
                    None if trainer.state.epochs else setup.recipe.epochs,
                    setup.recipe.batch_size,
                    checkpoint=None if is_brief else last,
                    save_every=self.save_every,
                    progress=bool(self.tell) and not is_brief,
                )
                setup.calibrate(trainer.model)
                arrays = shared_measures(setup.feed(setup.tested(trainer.model), fold), self.ranks)
            if not self.ranks.rank:
                run_folder.write_arrays(done, arrays)
                last.unlink(missing_ok=True)
            return arrays

        arrays = out_of_fold(data, count, measure)
        if not self.ranks.rank:
            run_folder.write_arrays(self.folder / OUT_OF_FOLD, arrays | {"is_leaked": near(data, is_seen)})

    def as_it_began(self, own_model: Model | None) -> "Training":
        """The call that started a run which has no checkpoint yet."""
        with understood(self.folder / GIVEN_SETTINGS):
            saved = run_folder.read_json(self.folder / GIVEN_SETTINGS)
            given = normal_form(saved["given"])
            if saved["is_built"] and not own_model:
                raise FileError("this run was given a model that was built in Python, so give it again to resume it")
        self.refuse_changes(vars(Recipe(**given)), {}, "with --overwrite")
        return replace(self, given=given | self.given)

    def refuse_changes(self, own: dict[str, Any], implied: dict[str, Any], way: str) -> None:
        for name, value in self.given.items():
            if name not in CHANGEABLE and value not in (own[name], implied.get(name)):
                has = f"no {flag(name)}" if own[name] is None else f"{flag(name)} {own[name]}"
                raise ArgumentError(
                    f"the run has {has}, which --resume cannot change. For other settings, start a new run {way}"
                )
        if not self.given.get("data", own["data"]) and self.own_data is None:
            raise ArgumentError("this run was given its data as arrays, so give them again to resume it")

    def resume(self) -> Setup:
        last = self.folder / LAST
        trainer = Trainer.resume(last, distributed=self.options["distributed"], profile=self.options["profile"])
        state = trainer.state
        if "data" not in state.notes:
            raise FormatError(f"{last} was not written by `tipe train`; carry it on with tipe.Trainer.resume")
        with understood(last):
            own = vars(replace(Recipe(**state.notes), epochs=state.epochs, batch_size=state.batch_size))
        self.refuse_changes(own, {"task": trainer.model.task}, f"from its model, with --model {last}")
        recipe = Recipe(**own | self.given)
        if (recipe.epochs or 0) < state.epoch + bool(state.position):
            raise ArgumentError(f"--epochs counts all of a run's epochs, and this run is already past {recipe.epochs}")
        if recipe.epochs == state.epoch:
            note(f"the run has finished its {counted(state.epoch, 'epoch')}; a higher --epochs adds more")
        if recipe.folds and recipe.epochs != state.epochs:
            note(f"the folds are not trained again, so their figure stays that of {counted(state.epochs, 'epoch')}")
        state.notes, source = vars(recipe), self.read(vars(recipe), trainer.model)
        teacher = self.teacher(recipe.teacher)

        def taught(data: Data) -> Data:
            return teaching.taught(data, teacher, vars(recipe), self.store) if teacher else data

        is_stored = self.ranks.gather((self.folder / SPLIT).exists())[0]
        if is_stored:
            data = taught(stored_split.read(self.folder / SPLIT, source, bool(recipe.folds)))
        else:
            data = taught(starts.parts_for(source, recipe.validation, recipe.folds))
            if state.split_may_differ and data.train.fingerprint() != state.data:
                data = taught(stored_split.from_model(source, trainer.model.network))
            take_over_split(state, trainer.model.network, data.train, data.validation)
            if not self.ranks.rank and data.train.fingerprint() == state.data:
                stored_split.write(self.folder / SPLIT, source, data)
        return self.with_store(Setup(recipe, data, trainer))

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
        if not len(data.test) and data.train.is_predicted is not None and data.train.is_predicted.any():
            raise DataError(ONLY_PREDICTIONS)
        if not len(data.test):
            raise DataError(f"{settings.get('data') or 'the data'} has too few images to hold any out for testing")
        if "validation" in self.given and data.validation:
            note("the data has a validation part of its own, so --validation is not used")
        task = task_named(stated) if stated else task_for(data.train, None, loss)
        train, test, validation, unsplit = map(copy.copy, (data.train, data.test, data.validation, data.unsplit))
        for part in filter(None, (train, test, validation, unsplit)):
            part.task = task.name
        assert train and test
        if not unsplit:
            train.source_rows = np.arange(len(train))  # which the stored split goes by
        if validation:
            validation = audit.scorable(validation, np.zeros(len(validation), bool))
        return Data(train, test, validation or None, unsplit, data.layout, data.root)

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
        if are_few_photos and (task.has_linear_head or task.backbone) and not start.trained:
            note("so few photos do far better with pretrained weights: add --pretrained fast, which downloads them")
        whole = start.source.unsplit
        is_apart = not np.isin(start.source.test.group_keys, start.source.train.group_keys).any()
        if whole and whole.has_stretches:
            note(
                "the images are frames of one clip or scene, or of one for each class, so they are split into "
                "stretches of time. The metric holds for other moments of the same scene, and not for another"
            )
        elif whole and is_apart and (groups := len(set(whole.group_keys.tolist()))) < len(whole):
            kind = f"of near-copies or of one {start.draft['group']}" if whole.has_named_groups else "of near-copies"
            self.say(
                f"The {len(whole):,} images are {groups:,} groups {kind}, and no group is both learned and tested."
            )
        classes = zip(data.classes or (), task.counts(data.train), task.counts(data.test), strict=False)
        if untested := [name for name, trained, tested in classes if trained and not tested]:
            note(f"the test part has no image of {listed(untested)}, so the test figure says nothing of them")

    def fit(self, setup: Setup, on_step: Callback | None, on_epoch: Callback | None) -> float:
        """Train, and return the seconds that it took."""
        (recipe, data, trainer), folder, ranks = setup, self.folder, self.ranks
        state, model = trainer.state, trainer.model
        size = sum(model.network.graph.tensors[name].size for name in model.network.graph.names("parameter"))
        tested = 0 if data.test is data.train else len(data.test)
        counts = f"{len(data.train):,} training, {len(data.validation or ()):,} validation and {tested:,} test"
        is_tiled = model.preparation and model.preparation.resize == TILE
        taken = data.train.shape if data.train.is_uniform else model.input_shape
        shape = f"{', in patches' if is_tiled else ''} of {show_shape(taken)}"
        self.say(
            f"{Path(recipe.model or recipe.pretrained or 'model').name}, {size:,} parameters; {counts} images{shape}"
        )
        place = f"{counted(get_num_threads(), 'thread')} ({machine.instruction_set()})"
        place = f"{ranks.size} ranks, each with {place}" if ranks.size > 1 else place
        self.say(
            f"{place}; resuming {self.final_folder} at step {state.step:,}"
            if state.data
            else f"{place}; writing to {folder}"
        )

        def after_epoch(row: dict[str, float]) -> None:
            if not ranks.rank:
                run_folder.write_table(folder / HISTORY, trainer.history)
            if on_epoch:
                on_epoch(row)

        start = time.perf_counter()
        trainer.fit(
            data.train,
            None if state.epochs == recipe.epochs else recipe.epochs,
            recipe.batch_size,
            validation=data.validation,
            checkpoint=folder / LAST,
            best=folder / BEST,
            save_every=self.save_every,
            patience=recipe.patience,
            on_step=on_step,
            on_epoch=after_epoch,
            progress=bool(self.tell),
        )
        if state.out_of_patience():
            self.say(f"Stopped early: there was no better epoch in the last {state.patience}.")
        if trainer.profile and not ranks.rank:
            say(f"\n{trainer.profile}")
        return time.perf_counter() - start
