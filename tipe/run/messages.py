"""What a run tells its user before it trains: what it made of the data, what it chose, and what it is about to do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tipe.data import Data
from tipe.data.options import CLASS
from tipe.engine import machine
from tipe.graph.preparation import TILE
from tipe.model import Model
from tipe.run import audit
from tipe.run.build import augmentation_of
from tipe.run.config import Recipe
from tipe.run.facts import Evidence
from tipe.run.reading import LoadedData
from tipe.run.resolve import Resolution
from tipe.run.setup import Setup
from tipe.run.splits import RunSplits
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.support.terminal import note
from tipe.support.text import counted, listed, show_shape
from tipe.support.threads import get_num_threads
from tipe.tasks import task_of
from tipe.training.length import ended_too_soon

FEW_PHOTOS = 5000


def explain_data(given: Mapping[str, Any], start: Start, source: LoadedData, workspace: Workspace) -> None:
    """Say which task was chosen and how the images were grouped, and give any advice on the data.

    `given` has the settings that the user gave, `start` any model that the run starts from, and `source` the data as it
    was read. A task that the user named is not mentioned.
    """
    task = source.task
    data = source.data
    if "task" not in given and task.labels.has_classes and data.classes:
        classes = f"{counted(len(data.classes), task.metrics.row_noun)}: {listed(data.classes, 10)}"
        workspace.say(f"The task is {task.name}: the data has {classes}.")
        # `cells == CLASS` means that the task reads each value in a label table as a class. Someone who chose the loss
        # mse probably meant the values as numbers.
        if given.get("loss") == "mse" and task.labels.cells == CLASS:
            count = len(data.classes)
            note(f"the labels are read as {count:,} classes, despite --loss mse. For regression, add --task regress")
    elif "task" not in given:
        hints = "the data and the loss" if "loss" in given else "the data"
        note(f"the task is {task.name}, chosen from {hints}; --task overrides it")

    # Photos are colour image files; `shape` is (channels, height, width).
    are_few_photos = data.train.files and data.train.shape[0] == 3 and len(data.train) < FEW_PHOTOS
    if are_few_photos and task.defaults.gains_from_pretraining and not start.model:
        note("so few photos do far better with pretrained weights: add --pretrained fast, which downloads them")
    explain_groups(data, given.get("group"), workspace)


def explain_groups(data: Data, group_column: str | None, workspace: Workspace) -> None:
    """Say how related images were kept on one side of the split, if tipe had to hold out a test split itself.

    A group is a set of near-duplicates, or of images with the same value in the label table's `group_column`. Where the
    images are frames of a clip that cannot be held out whole, a group is a "stretch of time": a run of consecutive
    frames.
    """
    # All the images, or None if the source came with its own splits.
    unsplit = data.unsplit
    if not unsplit:
        return
    group_count = len(np.unique(unsplit.group_keys))
    # Whether some group has images in both splits, which would make the last message untrue.
    is_any_divided = np.isin(data.test.group_keys, data.train.group_keys).any()
    if unsplit.origin.has_stretches:
        note(
            "the images are frames of one clip or scene, or of one for each class, so they are split into "
            "stretches of time. The metric holds for other moments of the same scene, and not for another"
        )
    elif group_count < len(unsplit) and not is_any_divided:
        members = f"near-duplicates or of one {group_column}" if unsplit.origin.has_named_groups else "near-duplicates"
        workspace.say(
            f"The {len(unsplit):,} images are {group_count:,} groups of {members}, and no group is both trained on "
            "and tested."
        )


def explain_choices(
    given: Mapping[str, Any], resolution: Resolution, evidence: Evidence, splits: RunSplits, workspace: Workspace
) -> None:
    """Note the choices that could spoil the result. After a probe, say what it chose.

    A probe is a ridge regression on a frozen pretrained backbone's features, by which some settings were chosen.
    `given` has the settings that the user gave, and `resolution` all the settings as decided.
    """
    data = splits.data
    # For each split, the number of images of each class.
    counts = data.counts
    classes = zip(data.classes or (), counts["train"], counts["test"], strict=False)
    untested = [name for name, trained, tested in classes if trained and not tested]
    if untested:
        note(f"the test split has no image of {listed(untested)}, so the test metric says nothing of them")
    # A group of related images stays in one fold, so a class that is a single group is never trained on when it is
    # tested. This is checked only for images of one shape (`is_uniform`) with one class each (`strata`).
    if resolution.recipe.folds and data.classes and data.train.is_uniform and data.train.labels.ndim == 1:
        alone = [
            data.classes[number] for number in np.unique(data.train.strata[audit.is_alone_in_its_class(data.train)])
        ]
        if alone:
            note(
                f"all the images of {listed(alone)} are one group, so their fold cannot learn them and gets them wrong"
            )
    for reason in resolution.risky_reasons:
        note(reason)
    if not evidence.probe:
        return
    chosen = probed_choices(resolution, evidence)
    # The settings that the probe did not choose: the user's and, when distilling from a teacher model, the resizing and
    # the augmentation.
    fixed = [*given, "resize", "flip", "crop"] if resolution.recipe.teacher else list(given)
    phrases = [phrase for name, phrase in chosen.items() if name not in fixed]
    if phrases:
        workspace.say(f"Cross-validation on the training split chose: {'; '.join(phrases)}.")


def probed_choices(resolution: Resolution, evidence: Evidence) -> dict[str, str]:
    """Return a phrase for each setting that a probe has a say in, by the setting's name.

    A probe is a ridge regression on a frozen backbone's features. The phrases tell the user what it chose.
    """
    recipe = resolution.recipe
    phrases = {}
    if recipe.resize:
        phrases["resize"] = "the whole image" if recipe.resize == "stretch" else "a crop of the image's middle"
    form = evidence.probe.form if evidence.probe else None
    if form and resolution.head_recipe:
        stages = "last stage" if form.stages == 1 else f"last {form.stages} stages"
        pooling = "average and max pooling" if form.max_pooling else "average pooling"
        phrases["stages"] = f"a head on the backbone's {stages}, by {pooling}"
        phrases["weight_decay"] = f"weight decay {resolution.head_recipe.weight_decay:g} for the head"
    # There is no augmentation to report if the whole backbone is frozen and runs on one version (`views`) of each
    # image. `crop` is the least share of the area that a random crop keeps, so 1 means no cropping.
    if recipe.freeze is not True or recipe.views != 1:
        phrases["flip"] = "flips" if recipe.flip else "no flips"
        phrases["crop"] = "no random crops" if recipe.crop == 1 else "random crops"
    return phrases


def announce_training(setup: Setup, workspace: Workspace) -> None:
    """Say which model is trained on what, and where."""
    recipe = setup.recipe
    model = Model.of(setup.session.network)
    graph = model.network.graph
    name = Path(recipe.model or recipe.pretrained or "model").name
    parameters = sum(graph.tensors[tensor].size for tensor in graph.names("parameter"))
    if layout := setup.splits.data.layout:
        workspace.say(f"The data is read as {layout.name}: {layout.evidence}.")
    workspace.say(
        f"The model `{name}` has {parameters:,} parameters, and takes {input_phrase(model, setup.splits.data)}."
    )
    workspace.say(splits_sentence(setup.splits, recipe.folds))

    processor = f"{counted(get_num_threads(), 'thread')} ({machine.instruction_set()})"
    if workspace.ranks.size > 1:
        processor = f"{workspace.ranks.size} ranks, each with {processor}"
    progress = setup.session.progress
    # The training data's fingerprint, which only a run that has begun training has.
    if progress.data:
        workspace.say(f"{processor}; resuming {workspace.final_folder} at step {progress.step:,}")
    else:
        workspace.say(f"{processor}; writing to {workspace.folder}")


def explain_augmentation(recipe: Recipe, model: Model, start: Start) -> None:
    """Note any way in which the augmentation could spoil the labels."""
    task = task_of(model.network)
    augment = augmentation_of(recipe, task, start)
    if augment:
        for warning in task.objective.augmentation_warnings(task.bind(model.network), augment):
            note(warning)


def ending_sentence(setup: Setup) -> str:
    """Return a sentence on whether the run was still improving when its training ended."""
    progress = setup.session.progress
    if progress.out_of_patience():
        return f"Stopped early: there was no better epoch in the last {progress.patience}."
    if setup.store:
        return "Only the head was trained, on the frozen backbone's features."
    if ended_too_soon(progress):
        return (
            f"The run was still improving when it ended. To train longer, add --resume --epochs {2 * progress.epoch}."
        )
    return f"The run had stopped improving, after {counted(progress.epoch, 'epoch')}."


def explain_threshold(model: Model) -> str | None:
    """Return a sentence on the threshold that a classifier was given for a recall, if it has one."""
    calibration = model.network.graph.card.calibration
    point = calibration.operating_point
    if not (point and calibration.thresholds):
        return None
    name = model.classes[point.positive] if model.classes else point.positive
    sentence = (
        f'To catch {100 * point.recall:g}% of "{name}", it is predicted when its probability is at least '
        f"{calibration.thresholds[point.positive]:.3g}. That gave false alarms on {point.false_alarms:.1%} of the "
        "other held-out images."
    )
    if point.count + 1 < round(1 / (1 - point.recall), 6):
        sentence += f" So high a recall is extrapolated, as there were only {point.count:,} to catch."
    return sentence


def input_phrase(model: Model, data: Data) -> str:
    """Return what the model is given, in words that can follow "takes"."""
    # A model that works in tiles is trained on patches cut from the images.
    if model.preparation and model.preparation.resize == TILE:
        return f"patches of {show_shape(model.input_shape)}"
    # Images with masks or boxes keep their own sizes, which may differ.
    if not data.train.is_uniform:
        return f"images resized to {show_shape(model.input_shape)}"
    return data.image_description


def splits_sentence(splits: RunSplits, folds: int | None) -> str:
    """Return a sentence with the number of images in each split that is not empty.

    A run without a test split is measured by cross-validation, in that many `folds`.
    """
    data = splits.data
    if not splits.has_test_split:
        return f"Training on all {len(data.train):,} images; the metric comes from the {folds} folds."
    clauses = [f"Training on {counted(len(data.train), 'image')}"]
    # In distillation, `samples` is what the teacher model has labelled, which may include further images.
    if splits.samples is not data.train:
        clauses[0] += f" ({len(splits.samples):,} samples with the teacher's)"
    if data.validation:
        clauses.append(f"validating on {len(data.validation):,}")
    if len(data.test):
        clauses.append(f"testing on {len(data.test):,}")
    return ", ".join(clauses) + "."
