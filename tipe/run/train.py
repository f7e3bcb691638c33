"""`tipe.train`: from data to a folder of checkpoints, an ONNX file and a report."""

import time
from dataclasses import replace
from typing import Any

from tipe.data.sources.finding import SAMPLE_NAME
from tipe.run import messages, stored_split, timing
from tipe.run.build import build_model, build_setup
from tipe.run.config import FIELDS
from tipe.run.evidence import gather_evidence
from tipe.run.findings import Conditions
from tipe.run.finish import finish
from tipe.run.notes import without_folders
from tipe.run.reading import decode_data, survey_data
from tipe.run.request import Request
from tipe.run.resolve import precision_for, resolve
from tipe.run.result import Run
from tipe.run.resume import as_it_began, resumed
from tipe.run.setup import Setup
from tipe.run.splits import make_splits
from tipe.run.start import load_start
from tipe.run.validate import validate
from tipe.run.workspace import Workspace, opened_workspace
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import BEST, HISTORY, LAST, SPLIT
from tipe.support.settings import lists_settings
from tipe.support.terminal import recording_notes, say
from tipe.tasks import TASKS
from tipe.training.base_session import Execution
from tipe.training.loop import Callback, FitOptions


def run_stages(request: Request, workspace: Workspace) -> Run:
    """Do all that `tipe train` does: read the data, choose the settings, build the model, train and report."""
    if request.resume and workspace.has(LAST):
        setup = resumed(request, workspace)
    else:
        request = as_it_began(request, workspace) if request.resume else with_data(request, workspace)
        setup = begun(request, workspace)
    with recording_notes() as notes:
        seconds = fit(setup, request, workspace)
        return finish(setup, seconds, notes, request.plots, workspace)


def begun(request: Request, workspace: Workspace) -> Setup:
    """Return a new run, ready for its first step."""
    given = request.settings
    with recording_notes() as notes:
        # Read any model and teacher to start from, and then the data.
        start = load_start(request)
        surveyed = survey_data(request, start, workspace)
        is_probed = start.is_probed_for(TASKS[surveyed.data.task])
        workspace = workspace.in_precision(precision_for(given, start.summary, is_probed))
        workspace.begin(request)
        source = decode_data(surveyed, request, start, workspace)
        messages.explain_data(given, start, source, workspace)

        # Measure the training data (the evidence), and from that decide the settings that the user left out.
        evidence = gather_evidence(given, start, source, workspace)
        resolution = resolve(given, start.summary, source.summary, evidence)
        splits = make_splits(resolution.recipe, source, start.teacher, workspace)
        messages.explain_choices(given, resolution, evidence, splits, workspace)
        if evidence.probe and resolution.recipe.freeze is True:
            timing.announce_frozen_time(resolution.recipe, splits, workspace)

        # Build the model, and cross-validate if needed.
        built = build_model(resolution.recipe, start, splits, evidence, workspace)
        messages.explain_augmentation(resolution.recipe, built.model, start)
        findings = validate(resolution, built, request, start, splits, workspace)

    # Keep what the report and a resumed run will need.
    cautions = without_folders(notes, source.data.root)
    findings = replace(
        findings, cautions=cautions, given=request.given_names, conditions=Conditions.now(workspace.ranks)
    )
    setup = build_setup(resolution, built, start, splits, findings, request.execution, workspace)
    workspace.write_arrays(SPLIT, stored_split.as_arrays(source.data, splits.data))
    return setup


@lists_settings(FIELDS)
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
    """Train or fine-tune a model, as `tipe train` does. A setting that is left out is chosen from the data.

    Args:
        data: Anything that `tipe.data.load` takes or gives. The default is a sample of MNIST.
        out: The run's folder. The default is a new one under runs/.
        resume: Whether to carry on the run in `out`, with its own settings.
        save_every: The seconds between two checkpoints within an epoch.
        distributed: Whether the processes that MPI started share each batch.
        profile: Whether to print the time and GFLOP/s of each layer and pass.
        plots: Whether to draw the PNG files.
        progress: Whether to print progress.
        overwrite: Whether to replace a run that is in `out`.
        on_step: A function that is called after each step, as in `Trainer.fit`.
        on_epoch: A function that is called after each epoch, as in `Trainer.fit`.
        settings: Those below, which are the fields of `Recipe`. `model` and `teacher` may also be Models.

    Returns:
        The run, with its `model`, its `evaluation` and its `folder`.

    Example:
        >>> run = tipe.train("mnist-sample", model="mlp", epochs=1, plots=False, progress=False)
        >>> run.evaluation.accuracy > 0.5
        True
    """
    request = Request.of(
        data,
        settings,
        out=None if out is None else as_path(out),
        resume=resume,
        overwrite=overwrite,
        save_every=save_every,
        execution=Execution(distributed, profile),
        plots=plots,
        progress=progress,
        on_step=on_step,
        on_epoch=on_epoch,
    )
    with opened_workspace(request) as workspace:
        return run_stages(request, workspace)


def with_data(request: Request, workspace: Workspace) -> Request:
    """Return the request, with the built-in sample of MNIST if it has no data."""
    if "data" in request.settings or request.data_object is not None:
        return request
    workspace.say(
        "Training on a sample of 5,000 MNIST digits. For all 60,000, add `--data mnist`, which downloads them."
    )
    return request.with_defaults({"data": SAMPLE_NAME})


def fit(setup: Setup, request: Request, workspace: Workspace) -> float:
    """Train the run's remaining epochs, with checkpoints and a history on disk. Return the seconds that it took."""
    session = setup.session

    def after_epoch(row: dict[str, float]) -> None:
        workspace.write_table(HISTORY, session.progress.rows())
        if request.on_epoch:
            request.on_epoch(row)

    # LAST is the checkpoint to resume from, and BEST the model of the best epoch.
    options = FitOptions(
        checkpoint=workspace.folder / LAST,
        best=workspace.folder / BEST,
        save_every=request.save_every,
        on_step=request.on_step,
        on_epoch=after_epoch,
        verbose=workspace.verbose,
        on_pace=None if setup.store else timing.time_announcer(setup, 1, workspace),
    )
    messages.announce_training(setup, workspace)
    started_at = time.perf_counter()
    setup.fit(options)
    workspace.say(messages.ending_sentence(setup))
    if session.profile and workspace.is_writer:
        say(f"\n{session.profile}")
    return time.perf_counter() - started_at
