"""The defaults for a pretrained backbone under a dense head: the head is trained first, and then the rest, gently.

docs/pretrained.md has the measurements behind these numbers.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tipe.run.config import Recipe
from tipe.run.facts import ProbeResult
from tipe.support.chunks import ceil_div
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, choose_adaptive_length
from tipe.zoo.hub import PRESETS

# Above this correlation of the probe, only the head is trained. Photos give 0.8, and fine-tuning gained nothing on
# them; tiles give 0.4, and it gained.
ENOUGH_CORRELATION = 0.7

# The head, on frozen features.
HEAD_EPOCHS = 30
HEAD_STEPS_AN_EPOCH = 16
MOST_HEAD_BATCH = 32
HEAD_GAIN = 4  # on the learning rate of a classifier's head, if its features are standardised
DECAY_PER_FEATURE = 1 / 120  # the head's weight decay, at a ridge penalty of 1
FULL_DECAY_IMAGES = 500  # past so many images, the decay falls in proportion
WANTED_VIEWS = 600  # a frozen backbone sees a small set in as many views as make about so many images
LEAST_ASKED_VIEWS = 4  # of each image, if the user asks for any augmentation
MOST_VIEWS = 8

# The whole network, once the head is trained.
MOST_STEPS = 900
LEAST_EPOCHS = 4
MOST_EPOCHS = 30
BATCH = 16
GENTLE_LEARNING_RATE = 0.001  # for trained filters of the usual size
CROP = 0.5

BY_PROBE = "cross-validation on the training split chose it"
HOW_TO_TUNE = "--epochs N trains the rest too"


def choose_frozen_layers(choices: Choices, task_defaults: Defaults, probe: ProbeResult) -> None:
    """Freeze the whole backbone if fine-tuning it is unlikely to help, unless the user has asked for fine-tuning.

    Giving `epochs` or `lr` counts as asking for it. `probe.correlation` is that of a ridge regression's held-out
    predictions with the labels, on the frozen backbone's features. A preset is a named choice of weights, such as
    "fast". The reason for a choice that `is_risky` is shown to the user at once.
    """
    if choices.any_given("epochs", "lr"):
        return
    has_teacher = bool(choices["teacher"])  # a head alone is too small to learn all that a teacher model knows
    # Set if the labels argue against fine-tuning, as very few images for each class do.
    label_reason = task_defaults.head_only_reason()
    if label_reason and not has_teacher:
        choices.default("freeze", True, f"{label_reason}; {HOW_TO_TUNE}", is_risky=True)
    preset = PRESETS.get(choices["pretrained"])
    if preset and not preset.may_tune:
        choices.default("freeze", True, f"`{choices['pretrained']}` trains only the head; {HOW_TO_TUNE}")
    if preset and probe.correlation > ENOUGH_CORRELATION and not has_teacher:
        reason = f"the head alone does so well that fine-tuning would add little; {HOW_TO_TUNE}"
        choices.default("freeze", True, reason, is_risky=True)


def trains_only_a_head(given: Mapping[str, Any]) -> bool:
    """Return whether the user's settings alone, before any probe, mean that the whole backbone is frozen."""
    preset = PRESETS.get(given.get("pretrained", ""))
    never_tunes = preset is not None and not preset.may_tune and not given.keys() & {"epochs", "lr", "freeze"}
    return never_tunes or given.get("freeze") is True


def choose_training(choices: Choices, probe: ProbeResult, sample_count: int, has_classes: bool) -> None:
    """Decide the head's form, the optimiser's settings and the augmentation, for so many training samples.

    This is for a pretrained backbone. `probe` is the result of a ridge regression on its frozen features, and its
    `form` says how many of the backbone's last stages a new head reads, and whether it adds max pooling (the setting
    `peaks`) to average pooling. `choices.default` sets a value, with a reason to show the user, unless the setting is
    decided already. A `freeze` of True freezes the whole backbone.
    """
    if probe.form:
        reason = BY_PROBE if choices["pretrained"] in PRESETS else "timm's networks have their heads on the last stage"
        choices.default("stages", probe.form.stages, reason)
        choices.default("peaks", probe.form.max_pooling, reason)
    if choices["freeze"] is True:
        choose_for_head_only(choices, probe, sample_count, has_classes)
    else:
        choices.default("batch_size", BATCH)
        steps_an_epoch = ceil_div(sample_count, choices["batch_size"])
        choose_adaptive_length(choices, steps_an_epoch, min(MOST_STEPS, MOST_EPOCHS * steps_an_epoch), LEAST_EPOCHS)
        if has_layer_rates(choices):
            choices.default("lr", GENTLE_LEARNING_RATE, "it is scaled for each layer by the size of its weights")
    choose_augmentation(choices, probe)


def choose_for_head_only(choices: Choices, probe: ProbeResult, sample_count: int, has_classes: bool) -> None:
    """Decide the settings of a run in which the whole backbone is frozen.

    `probe` is the result of a ridge regression on the backbone's features, and has a `form` only if the head is a new
    dense layer. A "view" is a fixed augmented version of an image, whose features are computed once.
    """
    choices.default("batch_size", head_batch_size(sample_count))
    choices.default("epochs", HEAD_EPOCHS, "on features that are computed once, an epoch costs almost nothing")
    if has_layer_rates(choices):  # the user gave no learning rate, and the optimiser is not SGD
        choices.default("lr", head_learning_rate(probe, has_classes), "it suits the size of the features")
        if probe.form and choices["optimizer"] == "adamw":
            choices.default("weight_decay", head_weight_decay(probe, sample_count), BY_PROBE)
    asks_for_augmentation = any(
        choices.given.get(name) for name in ("flip", "crop", "shift", "rotate", "scale", "erase")
    )
    # A heuristic: a small set gets enough views of each image to make about WANTED_VIEWS in all.
    views = min(max(WANTED_VIEWS // sample_count, LEAST_ASKED_VIEWS if asks_for_augmentation else 1), MOST_VIEWS)
    choices.default("views", views, f"augmented copies bring a small set up to about {WANTED_VIEWS} images")


def choose_augmentation(choices: Choices, probe: ProbeResult) -> None:
    """Turn on flips and random crops for a pretrained backbone, unless the `probe` of its features found them harmful.

    They also stay off if the frozen backbone sees only one version ("view") of each image. The first default for a
    setting wins, and a `crop` of 1 means no cropping.
    """
    choices.default("shift", 0)
    if choices["freeze"] is True and choices["views"] == 1:
        choices.default("flip", False)
        choices.default("crop", 1.0)
    if probe.flips_harm:
        reason = "a mirror image seems to have another label, so there are no flips; see --flip"
        choices.default("flip", False, reason, is_risky=True)
    if probe.crops_harm:
        choices.default("crop", 1.0, "random crops cut off what matters, so there are none; see --crop", is_risky=True)
    choices.default("flip", True, "mirror images keep their labels")
    choices.default("crop", CROP, "random crops keep their labels")


def has_layer_rates(choices: Choices) -> bool:
    """Return whether tipe is to choose a separate learning rate for each trained layer.

    It does not if the user gave `lr`, or if the optimiser is SGD, since its rules for those rates assume Adam.
    """
    return not choices.any_given("lr") and choices["optimizer"] != "sgd"


def head_recipe(recipe: Recipe, probe: ProbeResult, sample_count: int, has_classes: bool) -> Recipe:
    """Return the settings for training the head alone: `recipe` itself, if that already freezes the whole backbone.

    Before a backbone is fine-tuned, its head is trained on the frozen features with these settings. `probe`, the result
    of a ridge regression on those features, sets the learning rate. It also sets the weight decay if it has a `form`,
    which means that the head is a new dense layer.
    """
    if recipe.freeze is True:
        return recipe
    usual = Recipe()
    return replace(
        recipe,
        epochs=HEAD_EPOCHS,
        batch_size=head_batch_size(sample_count),
        optimizer="adamw",
        lr=head_learning_rate(probe, has_classes),
        weight_decay=head_weight_decay(probe, sample_count) if probe.form else 0.01,
        betas=usual.betas,
        eps=usual.eps,
        schedule=usual.schedule,
        warmup=usual.warmup,
    )


def head_batch_size(sample_count: int) -> int:
    """Return a batch size that gives even a tiny set enough steps in each epoch."""
    return min(ceil_div(sample_count, HEAD_STEPS_AN_EPOCH), MOST_HEAD_BATCH)


def head_learning_rate(probe: ProbeResult, has_classes: bool) -> float:
    """Return a learning rate for the head, at which one step of Adam moves an output by about 1.

    Adam moves every weight by about the learning rate, and so an output by that times `probe.feature_sum`, the sum of
    the magnitudes of an image's features, averaged over the images. Two heuristics adjust this: a classifier on
    standardised features gets HEAD_GAIN times the rate, and a sum below 10 counts as 10, which caps the rate.
    """
    # The probe has a `form` only for a new dense head, whose features are standardised.
    gain = HEAD_GAIN if probe.form and has_classes else 1
    return two_digits(gain / max(probe.feature_sum, 10))


def head_weight_decay(probe: ProbeResult, sample_count: int) -> float:
    """Return a weight decay for the head, in proportion to the best L2 penalty that the `probe` found.

    The probe is a cross-validated ridge regression on the head's features. The formula is a heuristic: the decay also
    grows with the number of features, and falls as 1 / `sample_count` past FULL_DECAY_IMAGES samples.
    """
    share = min(1, FULL_DECAY_IMAGES / sample_count)
    return two_digits(probe.penalty * DECAY_PER_FEATURE * probe.feature_count * share)


def two_digits(value: float) -> float:
    """Return a value rounded to two significant digits, so that a user can type it again."""
    return float(f"{value:.2g}")
