"""Writes a finished run's export, tables, report and plots into its folder."""

from dataclasses import replace
from pathlib import Path

from tipe import formats
from tipe.graph.ends import LINEAR
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE
from tipe.model import Model
from tipe.run import audit, comparing, report
from tipe.run import folder as run_folder
from tipe.run.findings import Findings
from tipe.run.report import Tested
from tipe.run.report.command import command_of
from tipe.run.result import Run
from tipe.run.setup import Setup
from tipe.run.workspace import Workspace
from tipe.support import run_files
from tipe.support.files import discard
from tipe.support.text import as_json


def write_files(setup: Setup, run: Run, tested: Tested, notes: list[str], workspace: Workspace) -> dict[str, str]:
    """Write the export, the tables and the report. Return what each file of the run is for, by name.

    `notes` are those that the run has printed since it began to train.
    """
    folder = workspace.folder
    data = setup.splits.data
    formats.save(run.model, folder / run_files.ONNX)
    workspace.write_table(run_files.HISTORY, run.history)
    workspace.write_table(run_files.DUPLICATES, report.duplicate_rows(data, audit.twins(data.train, data.test)))
    # A resumed run may have an older model's results, which would be mistaken for this model's.
    for name in (run_files.RESULTS, run_files.REPORT, run_files.MISTAKES, run_files.PREDICTIONS):
        discard(folder / name)
    if run.evaluation:
        write_results(setup, run, tested, notes, workspace)
    return {name: purpose for name, purpose in purposes(setup, run).items() if (folder / name).exists()}


def write_results(setup: Setup, run: Run, tested: Tested, notes: list[str], workspace: Workspace) -> None:
    """Write the files that tell of the test: the mistakes, the predictions, results.json and the report."""
    evaluation = run.evaluation
    assert evaluation
    data = replace(setup.splits.data, test=tested.images)
    workspace.write_table(run_files.MISTAKES, report.mistake_rows(data, evaluation))
    keys = comparing.keys_of(evaluation, tested.images)
    predictions = comparing.kept_predictions(evaluation, keys, tested.twins)
    if predictions:
        workspace.write_arrays(run_files.PREDICTIONS, predictions)

    facts = report.facts_of(run, setup, data, tested, comparing.fingerprint_of(keys, tested.twins), notes)
    run_folder.write_text(workspace.folder / run_files.RESULTS, as_json(facts))
    facts["command"] = command_of(setup.recipe, setup.findings or Findings(), with_folders=False)
    page = report.render_report(facts, evaluation, setup.task.bind(run.model.network), data)
    run_folder.write_text(workspace.folder / run_files.REPORT, page)


def purposes(setup: Setup, run: Run) -> dict[str, str]:
    """Return what each file that a user may want is for, by name."""
    if run.best_epoch == 0:  # the model before fine-tuning
        best_model = "the head on the frozen backbone, which no epoch of fine-tuning beat"
    elif setup.session.progress.best_epoch() is None:
        best_model = f"the model of epoch {run.best_epoch}, the last"
    else:
        best_model = f"the model of epoch {run.best_epoch}, chosen on validation data"
    export = "the same, averaged over flips as in this test" if setup.recipe.average_flips else "the same, to deploy"
    return {
        run_files.REPORT: "the result, its mistakes and the settings, to read and to send",
        run_files.BEST: best_model,
        run_files.ONNX: export,
        run_files.LAST: "the whole run, for --resume",
        run_files.RESULTS: "the report's facts, and the command that repeats the run",
        run_files.HISTORY: "each epoch's metrics",
        run_files.MISTAKES: "the tested images with mistakes, worst first",
        run_files.SUSPECTS: "training images whose labels look wrong",
        run_files.DUPLICATES: "test images with a near-duplicate in training",
    }


def draw_training_plots(setup: Setup, model: Model, folder: Path) -> list[str]:
    """Write the plots that do not depend on the test, and return their files' names."""
    from tipe import plots  # matplotlib takes time to import

    plots.curves(setup.session.progress.rows(), folder / "curves.png")
    plots.preview(setup.splits.data.train, folder / "preview.png", setup.session.settings.augment)
    names = ["curves.png", "preview.png"]
    if any(node.op in LINEAR for node in model.network.graph.nodes):
        plots.filters(model, folder / "filters.png")
        names.append("filters.png")
    return names


def draw_test_plots(setup: Setup, run: Run, tested: Tested, folder: Path) -> list[str]:
    """Write the task's chart and its worst mistakes, and return their files' names."""
    if not run.evaluation:
        return []
    # `explain` adds Grad-CAM maps to the mistakes. On a small image such a map is too coarse to help. And in a
    # cross-validation the mistakes were made by the folds' models, so this model's maps would not explain them.
    explain = min(tested.images.shape[1:]) >= SMALLEST_PHOTO_SIDE and not run.evaluation.folds
    predictor = setup.task.bind(run.model.network)
    return setup.task.presenter.draw_results(predictor, run.evaluation, tested.images, folder, explain)
