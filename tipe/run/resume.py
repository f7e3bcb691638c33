"""`--resume`: from a run's folder back to the run, exactly as it was stopped."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from tipe.checkpoint import reporting_corruption
from tipe.errors import ArgumentError, FileError, FormatError
from tipe.model import Model
from tipe.run import folder as run_folder
from tipe.run import stored_split, teaching
from tipe.run.config import SETTINGS, Recipe, checked_settings
from tipe.run.findings import Conditions, Findings
from tipe.run.reading import LoadedData, survey_with
from tipe.run.request import Request
from tipe.run.setup import Setup
from tipe.run.splits import RunSplits, make_splits, with_teacher
from tipe.run.start import load_teacher
from tipe.run.workspace import Workspace
from tipe.support.run_files import GIVEN_SETTINGS, LAST, SPLIT
from tipe.support.settings import flag
from tipe.support.terminal import note
from tipe.support.text import counted
from tipe.tasks.choices import GIVEN
from tipe.training.session import TrainingSession, take_over_split


def as_it_began(request: Request, workspace: Workspace) -> Request:
    """Return the request with which to restart a run that was stopped before its first checkpoint.

    The settings come from the file that the run wrote as it began. A new `request` that contradicts them is refused.
    In that file, "is_built" says that the model was a Python object, which could not be stored.
    """
    path = workspace.folder / GIVEN_SETTINGS
    with reporting_corruption(path):
        stored = run_folder.read_json(path)
        settings = checked_settings(stored["given"])
        if stored["is_built"] and not request.model_object:
            raise FileError("this run was given a model that was built in Python, so give it again to resume it")
    refuse_changes(request, Recipe(**settings), {}, "with --overwrite")
    return request.with_defaults(settings)


def resumed(request: Request, workspace: Workspace) -> Setup:
    """Return the run in the workspace's checkpoint, with its data read again and divided as it was."""
    path = workspace.folder / LAST
    session = TrainingSession.resume(path, request.execution)
    progress = session.progress
    model = Model.of(session.network)
    # `tipe.train` keeps its settings in `notes`. A plain `Trainer` leaves that empty.
    if "data" not in progress.notes:
        raise FormatError(f"{path} was not written by `tipe train`; carry it on with tipe.Trainer.resume")
    with reporting_corruption(path):
        stored = replace(Recipe(**progress.notes), epochs=progress.epochs, batch_size=progress.batch_size)
        findings = msgspec.convert(progress.findings, Findings) if progress.findings else None
    refuse_changes(request, stored, {"task": model.task}, f"from its model, with --model {path}")
    recipe = replace(stored, **request.settings)

    # `position` counts the samples that are done in an unfinished epoch.
    epochs_begun = progress.epoch + bool(progress.position)
    if (recipe.epochs or 0) < epochs_begun:
        raise ArgumentError(f"--epochs counts all of a run's epochs, and this run is already past {recipe.epochs}")
    if progress.epoch == (progress.last_epoch if recipe.epochs == progress.epochs else recipe.epochs):
        note(f"the run has finished its {counted(progress.epoch, 'epoch')}; a higher --epochs adds more")
    if recipe.folds and recipe.epochs != progress.epochs:
        note(f"the folds are not trained again, so their metric stays that of {counted(progress.epochs, 'epoch')}")
    if findings:
        findings = with_changes(findings, stored, recipe, Conditions.now(workspace.ranks))
        progress.findings = msgspec.to_builtins(findings)
    progress.notes = vars(recipe)
    workspace = workspace.in_precision(recipe.precision)

    surveyed = survey_with(vars(recipe), request, model, workspace)
    with workspace.writer_first():
        data = surveyed.decoded()
        source = LoadedData(data, teaching.read_unlabelled(vars(recipe), data))
    teacher = load_teacher(recipe.teacher, request)
    if workspace.has(SPLIT):
        data = stored_split.read(workspace.folder / SPLIT, source.data, has_folds=bool(recipe.folds))
        splits = with_teacher(data, source.unlabelled, teacher, recipe, workspace)
    else:
        splits = rebuilt_splits(session, recipe, source, teacher, workspace)
    # `findings` is what the run worked out before training, and `head_alone` says that only the head is trained.
    # Only then do the backbone's features, which are cached in `workspace.store`, stay valid.
    return Setup(recipe, splits, session, findings, workspace.store if findings and findings.head_alone else None)


def with_changes(findings: Findings, stored: Recipe, recipe: Recipe, conditions: Conditions) -> Findings:
    """Return the findings of a run that is resumed with this `recipe`, in place of the `stored` one."""
    # The data may have moved, but is the same.
    changed = {name for name in SETTINGS if getattr(recipe, name) != getattr(stored, name)} - {"data"}
    if not changed and conditions == findings.conditions:
        return findings
    return replace(
        findings,
        reasons=findings.reasons | dict.fromkeys(sorted(changed), GIVEN),
        given=findings.given and tuple(sorted({*findings.given, *changed})),
        was_changed_on_resume=True,
    )


def rebuilt_splits(
    session: TrainingSession, recipe: Recipe, source: LoadedData, teacher: Model | None, workspace: Workspace
) -> RunSplits:
    """Return splits for a resumed run that stored none, as with checkpoints of file format 3 or earlier.

    The data is split anew. `progress.data` is the fingerprint of the run's training data, and `split_may_differ` says
    that an earlier release split it in another way. If the new split then has another fingerprint, it is replaced by
    one that follows the model's record of its training images. The split is stored if the fingerprints match at last.
    """
    progress = session.progress
    splits = make_splits(recipe, source, teacher, workspace)
    if progress.split_may_differ and splits.samples.fingerprint() != progress.data:
        data = stored_split.from_model(source.data, session.network)
        splits = with_teacher(data, source.unlabelled, teacher, recipe, workspace)
    # If these are the run's files, only split differently, this sets `progress.data` to the new split's fingerprint.
    take_over_split(progress, session.network, splits.samples, splits.data.validation)
    if splits.samples.fingerprint() == progress.data:
        workspace.write_arrays(SPLIT, stored_split.as_arrays(source.data, splits.data))
    return splits


def refuse_changes(request: Request, stored: Recipe, implied: Mapping[str, object], how_to_start: str) -> None:
    """Refuse a request to resume that changes a setting which must stay fixed, or that leaves the run without data.

    Args:
        request: The request to resume.
        stored: The settings that the run has.
        implied: Other values that are no change, by name, such as the task that the run chose for itself.
        how_to_start: The words that end the advice "start a new run ...".
    """
    for name, value in request.settings.items():
        stored_value = getattr(stored, name)
        if not SETTINGS[name].may_change and value not in (stored_value, implied.get(name)):
            has = f"no {flag(name)}" if stored_value is None else f"{flag(name)} {stored_value}"
            raise ArgumentError(
                f"the run has {has}, which --resume cannot change. For other settings, start a new run {how_to_start}"
            )
    if not request.settings.get("data", stored.data) and request.data_object is None:
        raise ArgumentError("this run was given its data as arrays, so give them again to resume it")
