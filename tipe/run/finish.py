"""The end of a run: its model is calibrated and tested, and the remaining files are written."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe import formats
from tipe.data import Data, Dataset
from tipe.data.splitting import shuffled
from tipe.errors import ResultWarning
from tipe.evaluation import Evaluation, show_metrics
from tipe.graph.card import Calibration
from tipe.graph.ends import LINEAR
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE
from tipe.model import Model
from tipe.network import familiarity
from tipe.ops.loss import LOSSES
from tipe.run import audit, report
from tipe.run import folder as run_folder
from tipe.run.config import Recipe
from tipe.support.files import discard, reading
from tipe.support.run_files import BEST, DUPLICATES, HISTORY, LAST, ONNX, OUT_OF_FOLD, REPORT, RESULTS, SUSPECTS
from tipe.support.terminal import note
from tipe.support.text import as_json, escaped
from tipe.tasks import TASKS, task_of
from tipe.tasks.feed import Feed
from tipe.training.feature_cache import CachedFeed, frontier
from tipe.training.loop import shared_evaluation, shared_measures
from tipe.training.state import History
from tipe.training.trainer import Trainer

NO_METRIC = (
    "there is no test metric, because the model may have been trained on every image that could test it. "
    "`tipe eval` measures it on new images"
)
FAMILIAR_IMAGES, FAMILIAR_PIXELS = 1000, 2**23  # that are run to learn what is familiar, unless they were run before


@dataclass(frozen=True)
class Run:
    """What `tipe.train` made. `model` is the one in model.onnx, and `evaluation` is of it, on the test part.

    With folds there is a `cross_validation`. It is the `evaluation` too, if the data has no test part of its own.
    `evaluation` is None, and there is no report, if the model may have been trained on every image that could test it.
    """

    folder: Path
    model: Model
    evaluation: Evaluation | None
    best_epoch: int
    seconds: float  # of training
    history: History = field(repr=False)
    files: dict[str, str] = field(repr=False)  # what each is for; empty on the MPI ranks that write nothing
    cross_validation: Evaluation | None = field(repr=False, default=None)

    @property
    def report(self) -> Path:
        """The path of report.html."""
        return self.folder / REPORT

    def _repr_html_(self) -> str | None:
        if not self.evaluation:
            return None
        with reading(self.report) as file:
            page = escaped(file.read().decode().replace("\n", " "))
        return f'<iframe title="The report" sandbox srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'


class Setup(NamedTuple):
    """A run that is ready for its next step."""

    recipe: Recipe
    data: Data
    trainer: Trainer

    def feed(self, model: Model, data: Dataset) -> Feed:
        """To test the model on. Where only the head has learned, the features come from the run's store."""
        feed, store = task_of(model.network).feed(data, LOSSES[str(self.recipe.loss)]()), self.trainer.store
        names = store and frontier(model.network.graph, self.trainer.stepper.live, model.network.graph.outputs[:1])
        return CachedFeed(feed, names, store) if store and names and not self.recipe.average_flips else feed

    def calibrate(self, model: Model, folds: Evaluation | None = None) -> None:
        """On the validation part; or else as the frozen head's folds, or the run's own, have shown to be right."""
        task, found = task_of(model.network), self.trainer.state.findings.get("calibration", {})
        if self.recipe.loss != task.losses[0]:
            return
        if self.data.validation and task.calibrates:
            found = task.calibration(
                shared_evaluation(self.feed(model, self.data.validation), self.trainer.stepper.ranks)
            )
        task.calibrate(found or (task.calibration(folds) if folds else {}))

    def learn_familiar(self, model: Model) -> None:
        train, name = self.data.train, familiarity.features_name(model.network)
        count = (
            FAMILIAR_IMAGES
            if self.trainer.store
            else min(FAMILIAR_IMAGES, FAMILIAR_PIXELS // int(np.prod(train.shape[1:])))
        )
        sample = train.subset(np.sort(shuffled(len(train), 0, 0)[:count]))
        if name and len(set(sample.group_keys)) >= familiarity.FEWEST:
            features = self.feed(model, sample).for_export().activations(name).astype(np.float64)
            model.network.graph.card = replace(
                model.network.graph.card,
                familiarity=familiarity.Familiarity.fitted(features, sample.group_keys).stored(),
            )

    def tested(self, model: Model) -> Model:
        return model.with_flip_averaging() if self.recipe.average_flips else model


def finish(setup: Setup, folder: Path, seconds: float, plots: bool) -> Run:
    (recipe, data, trainer), ranks = setup, setup.trainer.stepper.ranks
    ranks.gather(None)  # until the first rank has written it
    best, folds = formats.load(folder / BEST), None
    ranks.gather(None)  # and until all have read it
    loss, is_only_folds = LOSSES[str(recipe.loss)](), data.test is data.train
    tested = data.test
    if recipe.folds:
        arrays = run_folder.read_arrays(folder / OUT_OF_FOLD)
        scored = audit.scorable(data.train, arrays.pop("is_leaked"))
        rows = np.isin(data.train.source_rows, scored.source_rows)
        if len(scored):
            folds = task_of(best.network).feed(scored, loss).conclude({name: x[rows] for name, x in arrays.items()})
            folds = replace(folds, folds=recipe.folds, split="all")
        tested = scored if is_only_folds else tested
    card = best.network.graph.card
    # A run of an earlier release has no findings, and its model keeps its outputs.
    if trainer.state.findings and card.calibration == Calibration() and not card.familiarity:
        setup.calibrate(best, folds)
        setup.learn_familiar(best)
        if folds and is_only_folds:
            best.network.graph.card = replace(best.network.graph.card, cross_validated=show_metrics(folds.shown))
        if not ranks.rank:
            formats.save(best, folder / BEST)
    data = replace(data, train=data.train.untaught or data.train)  # a teacher's views are not the user's pictures
    model = setup.tested(best)
    duplicates = report.copies_across(data, audit.twins(data.train, data.test))
    if not is_only_folds:
        is_seen = audit.is_trained_on(data.test, model.network, data.train)
        tested = audit.scorable(data.test, is_seen)
    twins = np.full(len(tested), -1) if is_only_folds else audit.twins(data.train, tested)
    setup = setup._replace(data=replace(data, test=tested))
    result = folds if is_only_folds else None
    if len(tested) and not is_only_folds:
        feed = setup.feed(model, tested)
        result = audit.evaluation_of(feed, shared_measures(feed, ranks), twins >= 0)
    epoch = len(trainer.history) if trainer.best_epoch is None else trainer.best_epoch
    run = Run(folder, model, result, epoch, seconds, trainer.history, {}, folds)
    notes = result.notes if result else [NO_METRIC]
    if result and (twins >= 0).all():
        notes.append("every test image has a near-copy in training, so the figure is too high")
    if not ranks.rank:
        run_folder.write_table(folder / DUPLICATES, duplicates)
        run.files.update(write_files(setup, run, twins, notes, plots))
    for text in notes:
        note(text, ResultWarning)
    return run


def write_files(setup: Setup, run: Run, twins: np.ndarray, notes: list[str], plots: bool) -> dict[str, str]:
    """Returns the files' names, each with what it is for."""
    (recipe, data, trainer), folder = setup, run.folder
    formats.save(run.model, folder / ONNX)
    run_folder.write_table(folder / HISTORY, run.history)
    if run.evaluation:
        facts = report.facts_of(run, recipe, data, trainer.state.findings, twins, notes)
        run_folder.write_text(folder / RESULTS, as_json(facts))
        run_folder.write_text(folder / REPORT, report.page(facts, run.evaluation, run.model, data))
    else:  # those of its earlier epochs would pass for this model's
        discard(folder / RESULTS)
        discard(folder / REPORT)
    choice = "the last" if trainer.best_epoch is None else "chosen on validation data"
    files = {
        REPORT: "the result, its mistakes and the settings, to read and to send",
        BEST: f"the model of epoch {run.best_epoch}, {choice}"
        if run.best_epoch
        else "the frozen head, which no epoch beat",
        ONNX: "the same, averaged over flips as in this test" if recipe.average_flips else "the same, to deploy",
        LAST: "the whole run, for --resume",
        RESULTS: "the report's facts",
        HISTORY: "each epoch's figures",
        SUSPECTS: "training pictures whose labels look wrong",
        DUPLICATES: "test pictures with a near-copy in training",
    }
    files = {name: what for name, what in files.items() if (folder / name).exists()}
    return files | ({"*.png": ", ".join(name.removesuffix(".png") for name in draw(setup, run))} if plots else {})


def draw(setup: Setup, run: Run) -> list[str]:
    """All the pictures that apply, by name."""
    from tipe import plots

    (_, data, trainer), names = setup, ["curves.png", "preview.png"]
    plots.curves(run.history, run.folder / names[0])
    plots.preview(data.train, run.folder / names[1], trainer.stepper.settings.augment)
    if any(node.op in LINEAR for node in run.model.network.graph.nodes):
        names.append("filters.png")
        plots.filters(run.model, run.folder / names[-1])
    if not run.evaluation:
        return names
    # On a small image a map of a few cells would explain nothing, and the folds' mistakes are not this model's.
    is_plain = TASKS[data.task].has_linear_head and (
        min(data.test.shape[1:]) < SMALLEST_PHOTO_SIDE or run.evaluation.folds
    )
    return names + plots.report(run.evaluation, data.test, run.folder, model=None if is_plain else run.model)
