"""`tipe.train`: from data to a folder of checkpoints, an ONNX file and plots."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Data
from tipe.data.sources import SAMPLE
from tipe.engine import machine
from tipe.errors import ArgumentError, FormatError, ResultWarning, TipeError, instance
from tipe.evaluation import Evaluation
from tipe.formats.checkpoint import understood
from tipe.graph.ends import LINEAR, head_of
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.model import Model
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import complain, note, say
from tipe.support.text import counted, listed, printable, show_shape
from tipe.training.loop import shared_evaluation
from tipe.training.ranks import Ranks, launched_together, ranks_for
from tipe.training.state import History
from tipe.training.trainer import Trainer
from tipe.workflows import audit, run_folder, segmenting, setup, transfer
from tipe.workflows.recipe import LOSSES, Recipe, flag, normal_form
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
            tell = say if progress and not ranks.rank else keep_quiet
            session = Session(Path(ranks.gather(claimed)[0]), ranks, tell, given, own_data, distributed, profile)
            session.resume() if resume else session.start(own_model)
            return session.conclude(session.fit(resume, save_every, progress), plots)
    except (TipeError, MemoryError, OSError) as error:  # which a caller may well catch, leaving the others to wait
        if ranks.size > 1:
            time.sleep(2 if ranks.rank else 0)  # if rank 0 has the same error, it speaks for all
            complain(f"rank {ranks.rank}: {str(error) or 'out of memory'}")
            ranks.abort(1)
        raise


def keep_quiet(text: str) -> None:
    pass


@dataclass
class Session:
    """One call of `train`, in a folder that it has claimed."""

    folder: Path
    ranks: Ranks
    tell: Callable[[str], None]
    given: dict[str, Any]  # the settings that the caller named
    own_data: Any  # if it was given as arrays rather than by name
    distributed: bool
    profile: bool

    def start(self, own_model: Model | None) -> None:
        s = self.recipe = Recipe(**self.given)
        s.check_needs(self.given)
        if s.data is None and self.own_data is None:
            s.data = SAMPLE
            self.tell(
                "Training on a sample of 5,000 MNIST digits. For all 60,000, add `--data mnist`, which downloads them."
            )
        if own_model and (s.input_shape or s.dropout is not None):
            raise ArgumentError("input_shape and dropout are for a model that is named, not for one that is built")
        loaded = own_model or setup.model_in_file(s)
        if segmenting.applies(s, s.data if self.own_data is None else self.own_data):
            return self.start_segmenting(loaded)
        if loaded and transfer.applies(s, loaded):
            return self.start_from(loaded)
        loaded = loaded and setup.at_size(loaded, s.image_size)
        self.load_data(loaded)
        if not loaded and self.data.train.files and self.data.train.shape[0] == 3 and len(self.data.train) < FEW_PHOTOS:
            note(
                "so few photos give a far better model from pretrained weights: add --pretrained, which downloads them"
            )
        model = self.make_model(loaded)
        self.trainer = setup.make_trainer(s, model, distributed=self.distributed, profile=self.profile)

    def chooses_rate(self) -> bool:
        """Whether a trained model gets a rate for each layer. Those rates are Adam's."""
        return self.given.get("lr") is None and self.recipe.optimizer != "sgd"

    def start_from(self, pretrained: Model) -> None:
        s, chooses_rate = self.recipe, self.chooses_rate()
        transfer.assume_input(s, pretrained)
        pretrained = setup.at_size(pretrained, s.image_size)
        self.load_data(pretrained, 0 if self.given.keys() & {"validation", "patience"} else setup.SMALL_SET)
        data, pretrained = self.data, setup.at_size(pretrained, self.data.train.shape[1:])
        transfer.settle(s, data)
        is_new, is_known = setup.needs_head(s, data, pretrained), bool(setup.shared_classes(s, data, pretrained))
        model = self.make_model(pretrained)
        for name in head_of(model._graph)[0].inputs[1:] if is_new and not is_known else ():
            model.parameters()[name][...] = 0  # a few pictures would never wash random weights out
        start = transfer.Transfer(
            s, model, data, chooses_rate, self.distributed, None if self.tell is keep_quiet else self.tell
        )
        options = start.options() | {"distributed": self.distributed, "profile": self.profile}
        self.trainer = setup.make_trainer(s, model, **options)  # which refuses bad settings before the work begins
        if s.freeze != ():
            self.check_labels(start.teach_head() if is_new or not is_known else model.features(data.train.images))

    def start_segmenting(self, loaded: Model | None) -> None:
        s, chooses_rate = self.recipe, self.chooses_rate()
        segmenting.refuse_unused(self.given)
        s.task = "segment"
        self.load_data(loaded)
        self.tell(f"The task is segment: the masks have the classes {printable(listed(self.data.classes or ()))}.")
        segmenting.settle(s, self.data, loaded)
        model = segmenting.make_model(s, self.data, loaded)
        options = segmenting.options(s, model, loaded, chooses_rate)
        self.trainer = setup.make_trainer(s, model, distributed=self.distributed, profile=self.profile, **options)

    def make_model(self, loaded: Model | None) -> Model:
        self.explain_task()
        setup.settle(self.recipe, self.data, loaded)
        self.recipe.check_needs(self.given)
        model = setup.make_model(self.recipe, self.data, loaded)
        if self.recipe.average_flips:
            model.with_flip_averaging()  # so that a model which cannot is refused before it trains
        return model

    def check_labels(self, features: np.ndarray) -> None:
        if self.data.task == "classify" and not self.ranks.rank:
            audit.write_suspects(self.folder / SUSPECTS, self.data.train, features)

    def resume(self) -> None:
        last = self.folder / LAST
        self.trainer = Trainer.resume(last, distributed=self.distributed, profile=self.profile)
        state = self.trainer._progress
        if "data" not in state.notes:
            raise FormatError(f"{last} was not written by `tipe train`; carry it on with tipe.Trainer.resume")
        with understood(last):
            own = vars(replace(Recipe(**state.notes), epochs=state.epochs, batch_size=state.batch_size))
        for name, value in self.given.items():
            if name not in CHANGEABLE and value != own[name] and (name, value) != ("task", self.trainer.model.task):
                has = f"no {flag(name)}" if own[name] is None else f"{flag(name)} {own[name]}"
                raise ArgumentError(
                    f"the run has {has}, which --resume cannot change. For other settings, start a new run from its "
                    f"model, with --model {last}"
                )
        s = self.recipe = Recipe(**own | self.given)
        if s.data is None and self.own_data is None:
            raise ArgumentError("this run was given its data as arrays, so give them again to resume it")
        if (s.epochs or 0) < state.epoch + bool(state.position):
            raise ArgumentError(f"--epochs counts all of a run's epochs, and this run is already past {s.epochs}")
        if s.epochs == state.epoch:
            note(f"the run has finished its {counted(state.epoch, 'epoch')}; a higher --epochs adds more")
        self.load_data(self.trainer.model)

    def load_data(self, model: Model | None, least_to_split: int = 0) -> None:
        """The first rank goes first, and fills the cache."""
        if self.ranks.rank:
            self.ranks.gather(None)
        source = self.recipe.data if self.own_data is None else self.own_data
        self.data = setup.load_data(self.recipe, source, model, least_to_split)
        if not self.ranks.rank:
            self.ranks.gather(None)
        validation = self.data.validation
        if "validation" in self.given and validation and validation._depth == self.data.train._depth == 0:
            note("the data has a validation part of its own, so --validation is not used")

    def explain_task(self) -> None:
        s, data = self.recipe, self.data
        if s.task is None and data.task == "classify":
            self.tell(f"The task is classify: the data has {setup.output_count(data.train):,} classes.")
        elif s.task is None:
            note(
                f"the task is {data.task}, chosen from the data{' and the loss' if s.loss else ''}; --task overrides it"
            )
        if s.loss == "mse" and data.task == "classify" and data.classes and s.task is None:
            count = len(data.classes)
            note(f"mse takes names and whole numbers as classes, so it takes them as {count:,} classes; see --task")
        counts = data.counts
        classes = zip(data.classes or (), counts["train"], counts["test"], strict=False)
        if untested := [name for name, trained, tested in classes if trained and not tested]:
            note(f"the test part has no image of {listed(untested)}, so the test figure says nothing of them")

    def fit(self, resume: bool, save_every: float, progress: bool) -> float:
        """Train, and return the seconds that it took."""
        trainer, s, data, folder, ranks = self.trainer, self.recipe, self.data, self.folder, self.ranks
        state = trainer._progress
        state.notes = vars(s)
        size = sum(array.size for array in trainer.model.parameters().values())
        counts = f"{len(data.train):,} training, {len(data.validation or ()):,} validation and {len(data.test):,} test"
        name = Path(s.model or s.pretrained or "model").name
        shape = f", in patches of {show_shape(trainer.model.input_shape)}"
        shape = shape if data.task == "segment" else f" of {show_shape(data.train.shape)}"
        self.tell(f"{name}, {size:,} parameters; {counts} images{shape}")
        place = f"{counted(machine.get_num_threads(), 'thread')} ({machine.instruction_set()})"
        place = f"{ranks.size} ranks, each with {place}" if ranks.size > 1 else place
        self.tell(f"{place}; resuming {folder} at step {state.step:,}" if resume else f"{place}; writing to {folder}")
        start = time.perf_counter()
        try:
            trainer.fit(
                data.train,
                None if resume and state.epochs == s.epochs else s.epochs,
                s.batch_size,
                validation=data.validation,
                checkpoint=folder / LAST,
                best=folder / BEST,
                save_every=save_every,
                patience=s.patience,
                on_epoch=None if ranks.rank else lambda _: run_folder.write_history(folder, trainer.history),
                progress=progress,
            )
        except (KeyboardInterrupt, SystemExit):
            if (folder / LAST).exists():
                more = ["--distributed"] if self.distributed else []
                self.tell(f"Stopped. To carry on:\n  {run_folder.resume_command(folder, *more)}")
            raise
        if state.out_of_patience():
            self.tell(f"Stopped early: there was no better epoch in the last {state.patience}.")
        if self.profile and not ranks.rank:
            say(f"\n{trainer.profile}")
        return time.perf_counter() - start

    def conclude(self, seconds: float, plots: bool) -> Run:
        """Test the best model, and write the remaining files."""
        trainer, s, folder = self.trainer, self.recipe, self.folder
        if s.freeze == () and transfer.applies(s, trainer.model):
            self.check_labels(transfer.features_of(trainer, self.data))
        self.ranks.gather(None)  # until the first rank has written it
        model, loss = formats.load(folder / BEST), LOSSES[str(s.loss)]()
        model = model.with_flip_averaging() if s.average_flips else model
        result = shared_evaluation(model._feed(self.data.test, model._task(), loss), loss, self.ranks)
        epoch, files = trainer.best_epoch or len(trainer.history), {}
        if not self.ranks.rank:
            run_folder.write_history(folder, trainer.history)
            formats.save(model, folder / ONNX)
            choice = "chosen on validation data" if trainer.best_epoch else "the last"
            files = {
                BEST: f"the model of epoch {epoch}, {choice}",
                ONNX: "the same, averaged over flips as in this test" if s.average_flips else "the same, to deploy",
                LAST: "the whole run, for --resume",
                HISTORY: "each epoch's figures",
            }
            audit.write_shared(folder / SHARED, self.data.train, self.data.test)
            files |= {name: what for name, what in FINDINGS.items() if (folder / name).exists()}
            if plots:
                files["*.png"] = ", ".join(name.removesuffix(".png") for name in self.draw(model, result))
        for text in result.notes:
            warnings.warn(text, ResultWarning, stacklevel=2)
        return Run(folder, model, result, epoch, seconds, trainer.history, files)

    def draw(self, model: Model, result: Evaluation) -> list[str]:
        """All the pictures that apply, by name."""
        from tipe import plots

        names = ["curves.png", "preview.png"]
        plots.curves(self.trainer.history, self.folder / names[0])
        plots.preview(self.data.train, self.folder / names[1], self.trainer._stepper.settings.augment)
        if any(node.op in LINEAR for node in model._graph.nodes):
            names.append("filters.png")
            plots.filters(model, self.folder / names[-1])
        # On a small image, a map of a few cells would explain nothing.
        is_photo = result.task == "segment" or min(self.data.test.shape[1:]) >= SMALLEST_PHOTO
        return names + plots.report(result, self.data.test, self.folder, model=model if is_photo else None)
