"""How a run's settings are decided. There are no images and no networks here, only facts about them."""

import dataclasses
import inspect

import numpy as np
import pytest

import tipe
from tipe.cli import build_parser
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages
from tipe.errors import ArgumentError
from tipe.run.config import FIELDS, GROUPS
from tipe.run.facts import DataSummary, Evidence, HeadForm, ProbeResult, StartSummary
from tipe.run.framing import shaped_size
from tipe.run.resolve import check_suits_task, precision_for, resolve
from tipe.support.settings import flag
from tipe.tasks import TASKS
from tipe.tasks.choices import Choice
from tipe.tasks.classify.defaults import ClassifyDefaults
from tipe.tasks.detect.defaults import DetectDefaults
from tipe.tasks.regress.training import RegressionDefaults
from tipe.tasks.segment.defaults import SegmentDefaults

FROM_SCRATCH = StartSummary()
BACKBONE = StartSummary((3, 224, 224), 4_000_000, {"resize": Choice("stretch", "it did as well")})
DIGITS = DataSummary("classify", (1, 28, 28), 60_000)
PHOTOS = DataSummary("classify", (3, 224, 224), 480, unsplit_count=600)
EVEN = ClassifyDefaults((80,) * 6)
WEAK_PROBE = ProbeResult(HeadForm(3, False), penalty=1.0, correlation=0.4, feature_count=1200, feature_sum=800.0)


def fine_tuned(given, data=PHOTOS, labels=EVEN, **probe):
    return resolve(given, BACKBONE, data, Evidence(labels, dataclasses.replace(WEAK_PROBE, **probe)))


def values(resolution, *names):
    return tuple(getattr(resolution.recipe, name) for name in names)


def test_a_new_model_suits_its_images_and_their_number():
    digits = resolve({}, FROM_SCRATCH, DIGITS, Evidence(EVEN))
    assert values(digits, "model", "epochs", "batch_size", "lr", "validation") == ("lenet5", 8, 64, 0.004, 0.1)
    photos = resolve({}, FROM_SCRATCH, PHOTOS, Evidence(EVEN))
    assert values(photos, "model", "batch_size", "folds") == ("resnet20", 16, None)
    assert photos.recipe.epochs == 23  # 432 images are 27 steps, and 23 epochs of those reach 600
    assert "600 steps" in photos.reasons["epochs"] and not photos.risky_reasons


def test_what_the_user_gives_holds_and_later_choices_follow_it():
    resolution = resolve({"optimizer": "sgd", "batch_size": 432}, FROM_SCRATCH, PHOTOS, Evidence(EVEN))
    assert values(resolution, "batch_size", "epochs", "lr", "weight_decay") == (432, 30, 0.05, 0.0)
    assert resolution.reasons["batch_size"] == "it was given"


def test_mixed_precision_is_the_default_only_for_a_head_on_a_frozen_backbone():
    assert fine_tuned({"pretrained": "fast"}).recipe.precision == "mixed"
    assert fine_tuned({"pretrained": "best", "freeze": True}).recipe.precision == "mixed"
    assert fine_tuned({"pretrained": "fast", "epochs": 3}).recipe.precision == "fp32"
    assert fine_tuned({"pretrained": "best", "precision": "mixed"}).recipe.precision == "mixed"
    assert precision_for({"pretrained": "fast"}, BACKBONE, is_probed=False) == "fp32"  # as for masks or boxes


def test_a_head_that_does_well_enough_is_trained_alone_and_cross_validated():
    strong = fine_tuned({"pretrained": "best"}, correlation=0.8)
    assert values(strong, "freeze", "folds", "validation", "epochs", "views", "flip") == (True, 5, 0.0, 30, 1, False)
    assert values(strong, "lr", "weight_decay") == (0.005, 8.3)  # 4 / 800, and 1200 / 120 * 500 / 600
    assert strong.head_recipe == strong.recipe and "--epochs N" in strong.risky_reasons[0]

    weak = fine_tuned({"pretrained": "best"})
    assert values(weak, "freeze", "folds", "lr", "flip", "crop") == (None, None, 0.001, True, 0.5)
    assert (weak.head_recipe.lr, weak.head_recipe.epochs) == (0.005, 30)
    assert fine_tuned({"pretrained": "best", "epochs": 3}, correlation=0.8).recipe.freeze is None


def test_the_labels_and_the_probe_can_each_change_a_default():
    assert fine_tuned({"pretrained": "best"}, labels=ClassifyDefaults((9,) * 6)).recipe.freeze is True
    assert fine_tuned({"pretrained": "best"}, labels=ClassifyDefaults((440, 40))).recipe.class_weights == "corrected"
    harmed = fine_tuned({"pretrained": "best"}, flips_harm=True, crops_harm=True)
    assert values(harmed, "flip", "crop") == (False, 1.0) and len(harmed.risky_reasons) == 2
    assert fine_tuned({"pretrained": "best", "flip": True}, flips_harm=True).recipe.flip
    regression = fine_tuned({"pretrained": "best"}, dataclasses.replace(PHOTOS, task="regress"), RegressionDefaults())
    assert values(regression, "flip", "crop", "loss") == (False, 1.0, "mse")


def test_a_framing_that_a_sample_chose_replaces_the_stretch():
    assert fine_tuned({"pretrained": "fast"}).recipe.resize == "stretch"
    cropped = fine_tuned(
        {"pretrained": "fast"}, dataclasses.replace(PHOTOS, framing={"resize": Choice("crop", "why", True)})
    )
    assert cropped.recipe.resize == "crop" and cropped.risky_reasons == ("why",)


def test_fine_tuning_goes_on_while_it_improves_unless_its_length_is_given():
    assert values(fine_tuned({"pretrained": "best"}), "schedule", "validation") == ("adaptive", 0.15)
    assert values(fine_tuned({"pretrained": "best", "epochs": 3}), "schedule", "epochs") == ("linear", 3)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(640, 254)] * 4, (576, 224)),
        ([(100, 4000)] * 4, (224, 672)),
        ([(100, 300)] * 4, (224, 288)),
        ([(240, 320)] * 4, (224, 224)),
        ([(640, 254), (254, 640)] * 2, (224, 224)),
    ],
)
def test_long_images_get_a_long_input(sizes, expected):
    assert shaped_size(np.array(sizes), (224, 224)) == expected


def test_a_fifth_with_too_few_groups_gives_way_to_folds():
    clips = dataclasses.replace(PHOTOS, test_group_count=2)
    assert values(resolve({}, FROM_SCRATCH, clips, Evidence(EVEN)), "folds", "validation") == (5, 0.0)
    assert resolve({"folds": 0}, FROM_SCRATCH, clips, Evidence(EVEN)).recipe.folds == 0
    assert resolve({"teacher": "best.tipe"}, FROM_SCRATCH, clips, Evidence(EVEN)).recipe.folds == 0


def test_a_teachers_views_count_as_samples():
    taught = resolve({"teacher": "best.tipe"}, FROM_SCRATCH, PHOTOS, Evidence(EVEN))
    assert values(taught, "label_smoothing", "flip", "batch_size") == (0.0, True, 64)  # 432 images in 4 views


def test_masks_get_patches_of_a_bounded_size():
    data = DataSummary("segment", (3, 70, 2000), 50)
    resolution = resolve({}, FROM_SCRATCH, data, Evidence(SegmentDefaults(data.shape, 7_000_000, "left lung")))
    assert values(resolution, "model", "image_size", "loss", "flip") == ("unet", (64, 128), "dice", False)


@pytest.mark.parametrize(("box_side", "resize", "size"), [(400, "pad", (192, 256)), (12, "tile", (256, 256))])
def test_small_boxes_in_large_images_get_tiles(box_side, resize, size):
    image = BoxedImage(
        np.zeros((3, 0, 0)), np.array([[100, 100, 100 + box_side, 100 + box_side, 0, 0.0]]), (2000, 1500)
    )
    evidence = Evidence(DetectDefaults(BoxedImages.of([image] * 20, ["cell"])))
    resolution = resolve({}, FROM_SCRATCH, DataSummary("detect", (3, 1500, 2000), 20), evidence)
    assert values(resolution, "resize", "image_size", "model") == (resize, size, None)


def test_a_large_new_backbone_gets_a_low_learning_rate_in_a_detector_too():
    image = BoxedImage(np.zeros((3, 0, 0)), np.array([[10, 10, 90, 90, 0, 0.0]]), (128, 128))
    evidence = Evidence(DetectDefaults(BoxedImages.of([image] * 20, ["cell"])))
    assert (
        resolve({"model": "alexnet"}, FROM_SCRATCH, DataSummary("detect", (3, 128, 128), 20), evidence).recipe.lr < 1e-3
    )


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"momentum": 0.8}, "--momentum needs --optimizer sgd"),
        ({"average_flips": True}, "--average-flips needs --flip"),
        ({"folds": 3, "patience": 2}, "leave out --validation and --patience"),
    ],
)
def test_a_setting_without_effect_is_refused(given, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        resolve(given, FROM_SCRATCH, DIGITS, Evidence(EVEN))


def test_a_setting_for_another_task_is_refused():
    with pytest.raises(ArgumentError, match="--class-weights is not for the task segment"):
        check_suits_task({"class_weights": "balanced"}, TASKS["segment"], is_probed=False)
    with pytest.raises(ArgumentError, match="--stride is not for the task classify"):
        check_suits_task({"stride": 4}, TASKS["classify"], is_probed=False)


def test_one_declaration_gives_the_option_the_argument_and_its_help(cli):
    help_text = " ".join(cli("train", "--help").out.split())
    parameters = inspect.signature(tipe.train).parameters
    parsed = vars(build_parser().parse_args(["train"]))
    for name, field in FIELDS.items():
        assert f"{flag(name)}" in help_text and parsed[name] is None
        assert name == "data" or (parameters[name].annotation, parameters[name].default) == (field.type, field.default)
        assert name == "data" or f"{name}: {field.metadata['setting'].help}" in tipe.train.__doc__
    assert sum(len(dataclasses.fields(group)) for group in GROUPS.values()) == len(FIELDS)
