"""The sixth stage of a run: one cross-validation, which gives the run's metric, its calibration, or both.

With `--folds`, each fold is a whole run of its own. Without them, a pretrained run that has no validation split
still needs held-out predictions to be calibrated on. Its folds then train only a head, on rows of features.
"""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tipe import nn
from tipe.data import Data, Dataset
from tipe.data.dataset import Origin
from tipe.errors import ArgumentError, DataError
from tipe.graph.card import Calibration
from tipe.model import Model
from tipe.run import audit, models, timing
from tipe.run import folder as run_folder
from tipe.run.build import BuiltModel, build_model, build_setup, fit_head
from tipe.run.config import Recipe
from tipe.run.evidence import gather_evidence
from tipe.run.findings import Findings
from tipe.run.goal import goal_of
from tipe.run.reading import LoadedData
from tipe.run.report import suspect_rows
from tipe.run.request import Request
from tipe.run.resolve import FOLDS, Resolution, resolve
from tipe.run.setup import Setup
from tipe.run.splits import RunSplits
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.support.run_files import OUT_OF_FOLD, SUSPECTS, WORK
from tipe.tasks import TASKS, Task
from tipe.tasks.calibration import Goal
from tipe.tasks.feed import Measures
from tipe.training.base_session import Execution
from tipe.training.loop import FitOptions, shared_measures
from tipe.training.session import TrainingSession

KEPT_SUSPECTS = 100  # in a checkpoint, for the report

# From a fold's number (from 1), the data to train on and the fold itself, to the fold's measures.
FoldRunner = Callable[[int, Dataset, Dataset], Measures]


@dataclass(frozen=True)
class OutOfFold:
    """The `measures` of every sample, by the model that was not trained on it; and the number of its fold."""

    measures: Measures
    folds: np.ndarray


def cross_validate(data: Dataset, count: int, run_fold: FoldRunner) -> OutOfFold:
    """Hold out each of `count` folds in turn, and gather what `run_fold` measures on it.

    `run_fold(number, rest, fold)` trains on the rest, and returns named arrays with an entry for each sample of the
    fold. Folds are numbered from 1. A group of related images, such as near-duplicates, stays in one fold.
    """
    folds = [rows for rows in data.folds(count) if len(rows)]
    if len(folds) < 2:
        raise DataError("cross-validation needs at least two groups of images, but these are all of one")
    result = OutOfFold({}, np.zeros(len(data), int))
    for number, rows in enumerate(folds, 1):
        result.folds[rows] = number
        rest, fold = data.divided(result.folds == number)
        for name, array in run_fold(number, rest, fold).items():
            result.measures.setdefault(name, np.zeros((len(data), *array.shape[1:]), array.dtype))[rows] = array
    return result


def validate(
    resolution: Resolution, built: BuiltModel, request: Request, start: Start, splits: RunSplits, workspace: Workspace
) -> Findings:
    """Cross-validate if the run needs it, look for wrong labels, and return the findings for the final report.

    The folds give the calibration: a temperature and any thresholds, to apply to the finished model. The "suspects" are
    training images whose labels look wrong. A CSV file gets every suspect, and the findings keep the first few.

    Args:
        resolution: The run's settings, with the reasons for them.
        built: The model before training, with any features of its pretrained backbone.
        request: What the user asked for, from which each fold makes its own choices.
        start: The model that the run starts from and its teacher, if it has them.
        splits: The run's data.
        workspace: The run's folder.
    """
    recipe = resolution.recipe
    task = TASKS[splits.data.task]
    calibration = Calibration()
    if start.teacher:
        calibration = task.teaching.student_calibration  # a model distilled from a teacher gets a fixed calibration
    elif recipe.folds:
        calibration = validate_whole_runs(recipe, built.model, request, start, splits.data.train, workspace)
    elif is_calibrated(task, recipe) and not splits.data.validation:
        calibration = validate_heads(resolution, built, task, splits.data.train)

    if recipe.recall and not (splits.data.validation or calibration.thresholds):
        raise ArgumentError("--recall needs held-out images to choose its threshold on; give --validation 0.2")

    suspects = []
    if built.features and task.head.probe and not start.teacher:  # a teacher's predictions are nobody's labels
        suspects = task.head.probe.suspects(splits.data.train, built.features)
    workspace.write_table(SUSPECTS, suspect_rows(suspects, splits.data))
    return replace(findings_of(resolution), suspects=tuple(suspects[:KEPT_SUSPECTS]), calibration=calibration)


def findings_of(resolution: Resolution) -> Findings:
    """Return what a run's checkpoints must keep of how its settings were chosen."""
    # `head_alone` notes that only the head of a pretrained backbone is trained, so its cached features stay valid.
    # Only a run with such a backbone has a `head_recipe`, and a `freeze` of True fixes every layer but the head.
    head_alone = resolution.head_recipe is not None and resolution.recipe.freeze is True
    return Findings(dict(resolution.reasons), head_alone=head_alone, without_effect=resolution.without_effect)


def is_calibrated(task: Task, recipe: Recipe) -> bool:
    """Return whether a run's model is calibrated. That needs the task's default loss, which is first in its list."""
    return task.calibrator is not None and recipe.loss == task.objective.losses[0]


def validate_whole_runs(
    recipe: Recipe, model: Model, request: Request, start: Start, train: Dataset, workspace: Workspace
) -> Calibration:
    """Train a run for each fold, store every image's measures, and return the calibration that they give.

    Each fold's stored measures are calibrated by the other folds, so that no threshold is fitted to what it scores.

    Measures are named arrays with an entry for each image, such as its loss and confidence. They go to a file, from
    which the run's end computes the cross-validated metric. A calibration is a temperature and any thresholds.
    """
    task = TASKS[str(train.task)]
    weights_digest = model.network.graph.digest()
    runner = WholeRunFolds(recipe, weights_digest, request, start, workspace)
    result = cross_validate(train, recipe.folds or 0, runner.measures_of)
    is_seen = audit.is_trained_on(train, start.model.network) if start.model else np.zeros(len(train), bool)
    # An image is leaked if the starting model was trained on it or on one of its group, such as a near-duplicate.
    is_leaked = train.in_group_with(is_seen)
    # The calibration is fitted to "typical" images only. If a class has just one group, the model that is tested on it
    # never trained on that class, so its confidence there says nothing about the final model's.
    is_typical = ~is_leaked & ~audit.is_alone_in_its_class(train)

    stored = {name: array.copy() for name, array in result.measures.items()}
    calibration = Calibration()
    if task.calibrator and is_calibrated(task, recipe) and is_typical.any():
        feed = task.feed(model.network, train)
        goal = goal_of(recipe, model, train)
        calibration = task.calibrator.fit(audit.evaluation_on(is_typical, feed, result.measures), goal)
        for number in np.unique(result.folds):
            is_in_fold = result.folds == number
            others = ~is_in_fold & is_typical
            if others.any():
                by_others = task.calibrator.fit(audit.evaluation_on(others, feed, result.measures), goal)
                fold = audit.evaluation_on(is_in_fold, feed, result.measures)
                for name, array in task.calibrator.remeasured(fold, by_others).items():
                    stored[name][is_in_fold] = array
    workspace.write_arrays(OUT_OF_FOLD, stored | {"is_leaked": is_leaked})
    return calibration


@dataclass(frozen=True)
class WholeRunFolds:
    """Runs the folds of the run that has this `recipe`. Each fold makes its own choices on its own data.

    `weights_digest` is a hash of the run's weights before training, which is part of the names of the folds' files.
    """

    recipe: Recipe
    weights_digest: str
    request: Request
    start: Start
    workspace: Workspace

    def measures_of(self, number: int, rest: Dataset, fold: Dataset) -> Measures:
        """Train on the `rest`, and return the held-out `fold`'s measures: named arrays with an entry for each image.

        The fold's checkpoint and then its measures are kept on disk, so a run that was killed does not repeat the work.
        `number` counts the folds from 1.
        """
        workspace = self.workspace
        stem = f"{WORK}/fold-{number}-{self.digest(rest, fold)}"
        checkpoint = workspace.folder / f"{stem}.tipe"
        if workspace.has(f"{stem}.npz"):
            return run_folder.read_arrays(workspace.folder / f"{stem}.npz")
        workspace.say(
            f"Fold {number} of {self.recipe.folds}: training on {len(rest):,} images, testing on {len(fold):,}."
        )
        with warnings.catch_warnings(action="ignore"):  # the run itself gives the same notes
            splits = RunSplits(Data(rest, fold), rest)
            setup = self.resumed(checkpoint, splits) if checkpoint.exists() else self.new_setup(splits)
            is_brief = setup.store is not None  # only a head is trained, on cached features: too quick to checkpoint
            options = FitOptions(checkpoint=checkpoint, save_every=self.request.save_every, verbose=workspace.verbose)
            if number == 1:
                folds = self.recipe.folds or 0
                runs = folds + folds / (folds - 1)  # the last run is on all the images
                options = replace(options, on_pace=timing.time_announcer(setup, runs, workspace))
            setup.fit(FitOptions() if is_brief else options)
            trained = setup.as_deployed(Model.of(setup.session.network))  # with any averaging over mirror images
            # Each MPI rank measures its share of the fold, and all of them get the whole result.
            measures = shared_measures(setup.feed(trained, fold, setup.recipe.precision), workspace.ranks)
        workspace.write_arrays(f"{stem}.npz", measures)
        if workspace.is_writer:
            checkpoint.unlink(missing_ok=True)
        return measures

    def digest(self, rest: Dataset, fold: Dataset) -> str:
        """Return a hash of all that a fold depends on, so that none is reused after the labels have changed."""
        # The data's path is left out, since it may change when a run is resumed.
        recipe = replace(self.recipe, data=None)
        inputs = (rest.fingerprint(), fold.fingerprint(), rest.classes, recipe, self.weights_digest)
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]

    def resumed(self, checkpoint: Path, splits: RunSplits) -> Setup:
        """Return the training of an interrupted fold, ready to go on from its checkpoint."""
        session = TrainingSession.resume(checkpoint, self.request.execution)
        # The checkpoint's `notes` hold the fold's settings. The Nones are `findings` and `store`: a fold writes no
        # report, and one that trains on stored features saves no checkpoint.
        return Setup(Recipe(**session.progress.notes), splits, session, None, None)

    def new_setup(self, splits: RunSplits) -> Setup:
        """Return a fold's model and training session, ready for the first step.

        The fold chooses the settings that the user left open on its own training images, so that its held-out ones have
        no say. It freezes what the whole run freezes, and has no folds or validation split of its own.
        """
        source = LoadedData(splits.data)
        fixed: dict[str, object] = {
            "folds": 0,
            "validation": 0.0,
            "freeze": self.recipe.freeze or False,
            "views": self.recipe.views,
        }
        if self.recipe.class_weights == "corrected":
            fixed["class_weights"] = "none"  # the correction is fitted afterwards, on all the folds
        given = {**self.request.settings, **{name: value for name, value in fixed.items() if value is not None}}
        silent = replace(self.workspace, verbose=False)
        evidence = gather_evidence(given, self.start, source, silent)
        resolution = resolve(given, self.start.summary, source.summary, evidence)
        built = build_model(resolution.recipe, self.start, splits, evidence, silent)
        findings = findings_of(resolution)
        return build_setup(resolution, built, self.start, splits, findings, self.request.execution, silent)


def validate_heads(resolution: Resolution, built: BuiltModel, task: Task, train: Dataset) -> Calibration:
    """Return the calibration of a new head on a frozen backbone, from folds that train heads on its features alone.

    The calibration is a temperature and any thresholds, fitted to the held-out predictions. It is empty if the run has
    no pretrained backbone, if the task is not calibrated, or if the head is not a new dense layer (`is_free`).
    """
    head_recipe = resolution.head_recipe
    if not (head_recipe and task.calibrator and built.features and built.head and built.head.is_free):
        return Calibration()
    if len(np.unique(train.group_keys)) < 2:  # so that no group could be held out
        return Calibration()
    features = models.head_inputs(built.features, standardised=True)
    rows = Dataset(features, train.labels, train.classes, task=task.name, origin=Origin(groups=train.group_keys))
    heads = []

    def run_fold(number: int, rest: Dataset, fold: Dataset) -> Measures:
        head = Model([nn.Dense(task.labels.output_count(train))], rows.shape).network
        for name in head.graph.learned:
            head.graph.array(name)[...] = 0
        fit_head(head, head_recipe, task, rest, Execution())
        heads.append(head)
        return task.feed(head, fold).measure(range(len(fold)))

    measures = cross_validate(rows, FOLDS, run_fold).measures
    # Any one head will do: the evaluation is made from the measures of all the folds.
    held_out = task.feed(heads[0], rows).evaluation(measures)
    if resolution.recipe.freeze is True:
        return task.calibrator.fit(held_out, goal_of(resolution.recipe, built.model, train))
    # A heuristic for a run that goes on to fine-tune the backbone: a temperature above 1 lowers the confidence of a
    # frozen head that is often wrong. Fine-tuning gains most there, so it would make the final model underconfident.
    calibration = task.calibrator.fit(held_out, Goal())
    return Calibration() if (calibration.temperature or 1) > 1 else calibration
