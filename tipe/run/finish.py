"""The last stage of a run: calibrate its model, test it, and write the remaining files."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tipe import formats
from tipe.data.splitting import shuffled
from tipe.errors import ResultWarning
from tipe.evaluation import show_metrics
from tipe.graph.card import Calibration
from tipe.model import Model
from tipe.network import familiarity
from tipe.ops.loss import LOSSES
from tipe.run import audit, messages, outputs
from tipe.run import folder as run_folder
from tipe.run.goal import goal_of
from tipe.run.report import Tested
from tipe.run.result import Run
from tipe.run.setup import Setup
from tipe.run.workspace import Workspace
from tipe.support.run_files import BEST, OUT_OF_FOLD
from tipe.support.terminal import note
from tipe.tasks.calibration import calibrate
from tipe.training.loop import shared_evaluation, shared_measures

# The training images from which a model learns what is familiar. Those whose features are not stored must be run, so
# their pixels are limited too.
FAMILIAR_IMAGES = 1000
FAMILIAR_PIXELS = 2**23


def finish(setup: Setup, seconds: float, notes: list[str], draws_plots: bool, workspace: Workspace) -> Run:
    """Calibrate and test a trained run's best model, write the remaining files, and return the finished run.

    `setup` has the run's settings, data and training session, and `seconds` is how long training took. `notes` gains
    those that are printed, for the report. Every MPI rank must call this, though only the first writes.
    """
    workspace.wait_for_all()  # until the first rank has written the best model
    best = formats.load(workspace.folder / BEST)
    workspace.wait_for_all()  # and until all have read it, since it is written again
    folds = folds_result(setup, best, workspace) if setup.recipe.folds else None
    complete_best(setup, best, folds, workspace)
    model = setup.as_deployed(best)
    progress = setup.session.progress
    # The test's kernels release the GIL, so the plots that do not need its result are drawn meanwhile.
    with ThreadPoolExecutor(1) as background:
        early_plots = None
        if draws_plots and workspace.is_writer:
            early_plots = background.submit(outputs.draw_training_plots, setup, model, workspace.folder)
        # Without a test split, the cross-validation gives the run's metric.
        tested = folds if folds and not setup.splits.has_test_split else test_result(setup, model, workspace)

    best_epoch = progress.best_epoch()
    run = Run(
        folder=workspace.final_folder,
        model=model,
        evaluation=tested.evaluation,
        best_epoch=progress.epoch if best_epoch is None else best_epoch,
        seconds=seconds,
        history=progress.rows(),
        files={},
        cross_validation=folds.evaluation if folds else None,
    )
    if workspace.is_writer:
        files = outputs.write_files(setup, run, tested, notes, workspace)
        if early_plots:
            plots = early_plots.result() + outputs.draw_test_plots(setup, run, tested, workspace.folder)
            files["*.png"] = ", ".join(name.removesuffix(".png") for name in plots)
        run = replace(run, files=files)
    if sentence := messages.explain_threshold(model):
        workspace.say(sentence)
    for text in tested.warnings:
        note(text, ResultWarning)
    return run


def folds_result(setup: Setup, best: Model, workspace: Workspace) -> Tested:
    """Return the result of the cross-validation, from the measures that its folds stored.

    The measures are named arrays, such as predictions and losses, with an entry for each training image from the fold
    that held it out. The model `best` is not run. It only serves to build the feed, a model paired with its data, which
    turns measures into an evaluation.
    """
    train = setup.splits.data.train
    measures = run_folder.read_arrays(workspace.folder / OUT_OF_FOLD)
    # An image is leaked if the model that the run started from was trained on it or on one of its group.
    scored = audit.scorable(train, measures.pop("is_leaked"))
    # No image has a near-duplicate in its fold's training data, since such images stay in one fold.
    no_twins = np.full(len(scored), -1)
    if not len(scored):
        return Tested(None, scored, no_twins)
    feed = setup.task.feed(best.network, train, LOSSES[str(setup.recipe.loss)]())
    evaluation = audit.evaluation_on(np.isin(train.source_rows, scored.source_rows), feed, measures)
    return Tested(replace(evaluation, folds=setup.recipe.folds, split="all"), scored, no_twins)


def test_result(setup: Setup, model: Model, workspace: Workspace) -> Tested:
    """Return the model's result on the test split, from images that are fit to test it.

    An image is left out if the model was trained on it, if the training split has it too, or if tipe predicted its
    label. The MPI ranks share the work of measuring, and images with a near-duplicate in training are marked.
    """
    data = setup.splits.data
    scored = audit.scorable(data.test, audit.is_trained_on(data.test, model.network, data.train))
    # For each scored image, the row of its near-duplicate in the training split, or -1.
    twins = audit.twins(data.train, scored)
    if not len(scored):
        return Tested(None, scored, twins)
    feed = setup.feed(model, scored)
    return Tested(audit.evaluation_of(feed, shared_measures(feed, workspace.ranks), twins >= 0), scored, twins)


def complete_best(setup: Setup, best: Model, folds: Tested | None, workspace: Workspace) -> None:
    """Calibrate the best model and fit its detector of unfamiliar images, in place, and write it again.

    The calibration (a temperature and any thresholds) is fitted on the validation split. Without one it comes from
    `setup.findings`, which holds what was worked out before training. `folds` is the result of any cross-validation.
    If there is no test split, its metrics are stored in the model's metadata (`card`) too.

    Nothing is done if the model has a calibration or a detector already, or if the run was resumed from a checkpoint
    so old that it has no findings.
    """
    graph = best.network.graph
    was_completed = graph.card.calibration != Calibration() or graph.card.familiarity
    if not setup.findings or was_completed:
        return
    task = setup.task
    validation = setup.splits.data.validation
    # Only a model that was trained with the task's default loss is calibrated.
    if setup.recipe.loss == task.objective.losses[0]:
        calibration = setup.findings.calibration
        goal = goal_of(setup.recipe, best, setup.splits.data.train)
        if validation and task.calibrator:
            calibration = task.calibrator.fit(shared_evaluation(setup.feed(best, validation), workspace.ranks), goal)
        elif folds and folds.evaluation and task.calibrator and calibration == Calibration():
            # A checkpoint of file format 3 has no calibration in its findings, so fit one to the folds' predictions.
            calibration = task.calibrator.fit(folds.evaluation, goal)
        calibrate(best.network, calibration)
    learn_familiarity(setup, best)
    if folds and folds.evaluation and not setup.splits.has_test_split:
        graph.card = replace(graph.card, cross_validated=show_metrics(folds.evaluation.shown))
    if workspace.is_writer:
        formats.save(best, workspace.folder / BEST)


def learn_familiarity(setup: Setup, model: Model) -> None:
    """Fit the spread of the training images' features, by which a model later flags an unfamiliar image.

    The features are the head's inputs, on a fixed random sample. The result goes into the model's metadata (its card).
    Nothing is fitted if the head takes no feature vector, or if the sample has too few distinct images.
    """
    train = setup.splits.samples
    # Features cached in `setup.store` cost nothing. Otherwise the images must be run, so their pixels are limited too.
    count = FAMILIAR_IMAGES if setup.store else min(FAMILIAR_IMAGES, FAMILIAR_PIXELS // math.prod(train.shape[1:]))
    sample = train.subset(np.sort(shuffled(len(train), 0, 0)[:count]))  # seed 0, epoch 0
    features_name = familiarity.features_name(model.network)
    # Near-duplicates share a group key, so they count once. `for_export` gives images of the network's input size.
    if features_name and len(np.unique(sample.group_keys)) >= familiarity.FEWEST:
        feed = setup.feed(model, sample, setup.recipe.precision).for_export()
        features = feed.activations(features_name).astype(np.float64)
        fitted = familiarity.Familiarity.fitted(features, sample.group_keys)
        model.network.graph.card = replace(model.network.graph.card, familiarity=fitted.stored())
