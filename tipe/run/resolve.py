"""Decides every setting that the user left open, each with its reason. Nothing here touches an image or a network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tipe.engine.machine import FLOAT32, MIXED
from tipe.errors import ArgumentError
from tipe.run import fine_tuning
from tipe.run.config import FIELDS, SETTINGS, Recipe, augment_of, check_combination
from tipe.run.facts import DataSummary, Evidence, StartSummary
from tipe.support.chunks import ceil_div
from tipe.support.settings import flag
from tipe.tasks import TASKS, Task
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Situation, choose_usual_learning_rate
from tipe.zoo.hub import PRESETS

EPOCHS = 8
MOST_EPOCHS = 30
LEAST_STEPS = 600  # that a schedule needs to settle
SMALL_SET = 1000  # images, under which smaller batches give it those steps
FROZEN_VIEWS = 4
FOLDS = 5
SMALL_SET_VALIDATION = 0.15
TINY_SET = 200  # images, under which fine-tuning holds none out
FEWEST_TEST_GROUPS = 5  # under which a test metric is mostly luck
LARGE_MODEL = 10**6  # parameters, from which the usual learning rate wrecks a network that has no BatchNorm
LARGE_ZOO_MODELS = ("alexnet", "vgg16")


@dataclass(frozen=True)
class Resolution:
    """A run's settings, all decided.

    Attributes:
        recipe: The settings.
        reasons: Why each has its value, by name, where there is a reason.
        risky_reasons: The reasons for those choices that could spoil the result, which the user is told at once.
        without_effect: The names of the settings whose values make no difference to this run.
        has_layer_rates: Whether each trained layer gets a learning rate of its own.
        head_recipe: How a pretrained backbone's head is trained on frozen features. None in any other run.
    """

    recipe: Recipe
    reasons: Mapping[str, str]
    risky_reasons: tuple[str, ...]
    without_effect: tuple[str, ...]
    has_layer_rates: bool
    head_recipe: Recipe | None


def resolve(given: Mapping[str, Any], start: StartSummary, data: DataSummary, evidence: Evidence) -> Resolution:
    """Return the settings of a run. The first decision on each holds, so the most specific ones come first.

    Args:
        given: The settings that the user gave, which always hold.
        start: Facts about any model that the run starts from.
        data: Facts about the data, such as its task and size.
        evidence: Facts about the labels; and, for a pretrained backbone, the result of a probe, which is a
            cross-validated ridge regression on its frozen features.
    """
    task = TASKS[data.task]
    probe = evidence.probe
    choices = Choices(given, {name: field.default for name, field in FIELDS.items()})
    # `default` decides a setting only if it is still open, and records the reason for the report.
    choices.default("loss", task.objective.losses[0], "the task's usual loss")
    precision = precision_for(given, start, is_probed=probe is not None)
    choices.default("precision", precision, "it speeds up the frozen backbone" if precision == MIXED else "")
    if choices["teacher"]:
        choices.default("folds", 0, "the teacher may know the images of every fold")
        task.teaching.choose(choices, data.shape)
    if probe:
        fine_tuning.choose_frozen_layers(choices, evidence.task_defaults, probe)
    choose_splits(choices, data, evidence)

    image_count = training_image_count(choices, data)
    # `growth` scales counts that were measured on the training split to the images that the run will train on.
    has_head_folds = probe and probe.form and choices["freeze"] is True and not choices["teacher"]
    situation = Situation(
        start.has_model,
        is_pretrained=probe is not None,
        growth=image_count / data.train_count,
        holds_out=bool(data.has_validation or choices["validation"] or choices["folds"] or has_head_folds),
    )
    evidence.task_defaults.choose(choices, situation)
    # With a teacher, each view (fixed augmented version) of an image is a sample of its own.
    sample_count = image_count
    if choices["teacher"]:
        sample_count *= task.teaching.view_count(augment_of(recipe_of(choices)), choices["views"], image_count)
    if probe:
        fine_tuning.choose_training(choices, probe, sample_count, task.labels.has_classes)
    choose_input(choices, task, start, data)
    choose_general(choices, start, data, sample_count)

    recipe = recipe_of(choices)
    check_combination(recipe, given)
    # A pretrained backbone's head is first trained alone, on frozen features, with these settings.
    head_recipe = fine_tuning.head_recipe(recipe, probe, sample_count, task.labels.has_classes) if probe else None
    return Resolution(
        recipe=recipe,
        reasons={name: choice.reason for name, choice in choices.decided.items() if choice.reason},
        risky_reasons=tuple(choice.reason for choice in choices.decided.values() if choice.is_risky),
        without_effect=settings_without_effect(recipe, task, data),
        has_layer_rates=fine_tuning.has_layer_rates(choices),
        head_recipe=head_recipe,
    )


def is_large(given: Mapping[str, Any], start: StartSummary) -> bool:
    """Return whether the run's network has over about a million parameters."""
    return start.parameter_count > LARGE_MODEL or given.get("model") in LARGE_ZOO_MODELS


def precision_for(given: Mapping[str, Any], start: StartSummary, is_probed: bool) -> str:
    """Return the run's precision, which its frozen layers need before any other setting is decided.

    A head on a large frozen backbone, which `is_probed`, scores the same in mixed precision on every real set. But
    fine-tuning can lose by it: 3 points of mean IoU on the coffee leaves.
    """
    if "precision" in given:
        return given["precision"]
    is_head_only = is_probed and fine_tuning.trains_only_a_head(given)
    return MIXED if is_head_only and is_large(given, start) else FLOAT32


def settings_not_for(task: Task) -> set[str]:
    """Return the names of the settings that mean nothing for a task."""
    of_other_tasks = {name for other in TASKS.values() for name in other.defaults.own} - set(task.defaults.own)
    return {*task.defaults.unused, *of_other_tasks}


def settings_without_effect(recipe: Recipe, task: Task, data: DataSummary) -> tuple[str, ...]:
    """Return the names of the settings whose values make no difference to a run, or only turn something off."""
    names = settings_not_for(task)
    for name, declaration in SETTINGS.items():
        if declaration.needs and getattr(recipe, declaration.needs[0]) not in declaration.needs[1]:
            names.add(name)
    names |= {name for name in ("shift", "rotate", "scale", "erase") if not getattr(recipe, name)}
    if names >= {"shift", "rotate", "scale"}:
        names.add("fill")
    if recipe.crop == 1:
        names.add("crop")
    if recipe.folds or data.has_validation:
        names.add("validation")
    return tuple(sorted(names))


def check_suits_task(given: Mapping[str, Any], task: Task, is_probed: bool) -> None:
    """Refuse those of the user's settings that mean nothing for the task or the model.

    `is_probed` is True if the run has a pretrained backbone whose head a linear probe can stand in for. Only then can
    `stages` and `peaks` (max pooling) choose the features that the head sees.
    """
    for name in sorted(given.keys() & settings_not_for(task)):
        raise ArgumentError(f"{flag(name)} is not for the task {task.name}")
    if ("stages" in given or "peaks" in given) and not is_probed:
        raise ArgumentError("--stages and --peaks are for a head on a pretrained network")
    if "loss" in given and given["loss"] not in task.objective.losses:
        raise ArgumentError(f"the loss {given['loss']} is not for the task {task.name}; leave --loss out")


def recipe_of(choices: Choices) -> Recipe:
    """Return the settings that are decided so far as a `Recipe`, with its fixed defaults for the rest."""
    return Recipe(**{name: choices[name] for name in FIELDS})


def choose_splits(choices: Choices, data: DataSummary, evidence: Evidence) -> None:
    """Decide the number of cross-validation `folds` and the `validation` share, unless the user has.

    Data that came without a test split (it has an `unsplit_count`) usually has a fifth held out for testing. Folds
    replace that fifth if they are cheap, as only a head is trained, or if it has too few groups of related images.
    `evidence.probe` is set only for a pretrained backbone. The reason for an `is_risky` choice is shown as a warning.
    """
    # `validation` and `patience` (early stopping) both ask for a validation split, which a run with folds lacks.
    if data.unsplit_count and not choices.any_given("validation", "patience"):
        if evidence.probe and choices["pretrained"] in PRESETS and choices["freeze"] is True:
            reason = "the data has no test split, and a head costs little; --folds 0 holds a fifth out"
            choices.default("folds", FOLDS, reason)
        groups = data.test_group_count
        if groups and groups < FEWEST_TEST_GROUPS and evidence.task_defaults.folds_replace_few_groups:
            reason = (
                f"a held-out fifth would have only {groups} group(s) of images, too few to measure anything, so the "
                f"run is cross-validated in {FOLDS} folds; --folds 0 holds the fifth out all the same"
            )
            choices.default("folds", FOLDS, reason, is_risky=True)
    if choices["folds"]:
        choices.default("validation", 0.0, "after its folds, the model is trained on everything")
    if evidence.probe and data.train_count < SMALL_SET and not choices.any_given("patience"):
        if choices["freeze"] is True:
            choices.default("validation", 0.0, "cross-validation calibrates the head, so it needs no validation split")
        if data.train_count < TINY_SET and not choices["recall"]:
            choices.default("validation", 0.0, "so few images would choose an epoch by chance")
        choices.default("validation", SMALL_SET_VALIDATION, "it decides the run's length and its calibration")


def training_image_count(choices: Choices, data: DataSummary) -> int:
    """Return about how many images the run will train on, once its splits are decided.

    `data.unsplit_count` is the number of all the images, and is set only if the data came without a test split.
    `data.unlabelled_count` counts the extra images that a teacher model labels for the run.
    """
    # With cross-validation folds, no test split is held out of such data, so the final model trains on all of it.
    if choices["folds"] and data.unsplit_count:
        return data.unsplit_count
    held_out = 0 if data.has_validation else round(data.train_count * choices["validation"])
    return max(1, data.train_count - held_out) + data.unlabelled_count


def choose_input(choices: Choices, task: Task, start: StartSummary, data: DataSummary) -> None:
    """Record the input settings that a pretrained model implies, such as its image size, with their reasons.

    `start.assumed` holds those settings, and the data has been read with them already. `data.framing` replaces
    those that were chosen on some of the images. Settings that mean nothing for the task are skipped.
    """
    for name, choice in {**start.assumed, **data.framing}.items():
        if name not in task.defaults.unused:
            choices.default(name, choice.value, choice.reason, is_risky=choice.is_risky)


def choose_general(choices: Choices, start: StartSummary, data: DataSummary, sample_count: int) -> None:
    """Decide all that is still open, as suits a network that is trained from scratch on `sample_count` samples.

    `choices.default` decides a setting only if it is still open, so of two calls for one setting the first wins. A
    "view" is a fixed augmented version of an image, whose outputs from the frozen layers are cached.
    """
    if not start.has_model:
        channels, *sides = data.shape
        if channels == 1 and 12 <= min(sides) <= max(sides) <= 32:
            choices.default("model", "lenet5", "the images are small and grey")
        choices.default("model", "resnet20", "it takes images of any shape")

    if sample_count < SMALL_SET:
        choices.default("batch_size", 16, f"under {SMALL_SET:,} images need smaller batches, to give enough steps")
    choices.default("batch_size", 64)
    needed_epochs = ceil_div(LEAST_STEPS, ceil_div(sample_count, choices["batch_size"]))
    if needed_epochs > EPOCHS:
        reason = f"a schedule needs about {LEAST_STEPS} steps to settle"
        choices.default("epochs", min(needed_epochs, MOST_EPOCHS), reason)
    choices.default("epochs", EPOCHS)

    if is_large(choices.given, start) and not choices["freeze"]:
        learning_rate = 0.005 if choices["optimizer"] == "sgd" else 0.0003
        choices.default("lr", learning_rate, "the usual learning rate can wreck so large a network")
    choose_usual_learning_rate(choices)
    choices.default("weight_decay", 0.01 if choices["optimizer"] == "adamw" else 0.0)
    if choices["class_weights"] == "balanced" and not start.has_model:
        choices.default("clip_norm", 1.0, "class weights cause gradient spikes on rare classes")

    if choices["freeze"]:
        choices.default("views", min(FROZEN_VIEWS, choices["epochs"]), "frozen layers run once for each view")
    # `shift` is an augmentation: the most pixels by which an image is moved at random.
    if len(start.input_shape or data.shape) != 3:
        choices.default("shift", 0, "the model takes no images")
    choices.default("shift", 1)
