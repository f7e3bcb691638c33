"""The crops that a detector trains on."""

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers import boxfiles
from tests.helpers.boxfiles import scene
from tests.helpers.common import assert_close
from tipe import nn
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages
from tipe.tasks import TASKS
from tipe.tasks.detect.crop_feed import FeatureCropFeed
from tipe.tasks.detect.crops import Crops
from tipe.tasks.feed import Frozen

DETECT = TASKS["detect"]


def square_in(number, kind=0):
    """A white square somewhere in a black image of 320 by 240."""
    left, top = np.random.default_rng(number).integers(0, (290, 210))
    pixels = np.zeros((1, 240, 320), np.uint8)
    pixels[:, top : top + 30, left : left + 30] = 255
    return BoxedImage(pixels, np.array([[left, top, left + 30, top + 30, kind, 0.0]]), (320, 240))


def feed_of(images):
    layers = [nn.AvgPool2d(8), nn.Conv2d(1, 1, name="eighth"), nn.Conv2d(4, 3, 2, 1), nn.Conv2d(4, 3, 2, 1)]
    backbone = tipe.Model([layers, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(2)], (1, 320, 320))
    backbone.parameters()["eighth.weight"][:] = 1
    backbone.parameters()["eighth.bias"][:] = 0
    network = DETECT.head.replaced(backbone.network, 2, 0)
    return DETECT.feed(network, BoxedImages.of(images, ["common", "rare"]))


def seen_boxes(images, least):
    return [Image.fromarray(image[0] > least).getbbox() for image in images]


@pytest.mark.parametrize("augment", [None, tipe.Augment(flip=True, scale=0.3, shift=4, fill="zero")])
def test_a_crop_has_its_boxes_where_its_objects_are(augment):
    feed = feed_of([square_in(number) for number in range(8)]).for_training(0, augment)
    batch = feed.batch(np.arange(64), slice(0, 64), 0)
    images = batch.inputs[0] / (255 if batch.inputs[0].dtype == np.uint8 else 1)
    boxes = batch.targets["boxes"].reshape(64, -1, 5)[:, 0]
    shown = boxes[:, 4] == 0
    assert images.shape[1:] == (1, 192, 192) and 50 < shown.sum() < 64
    assert np.abs(boxes[shown, :4] - seen_boxes(images[shown], 0.6)).max() < 1.5
    assert (np.ptp(boxes[shown, 3] - boxes[shown, 1]) > 12) == bool(augment) and boxes[shown, 0].std() > 25


def test_a_crop_of_stored_features_has_its_boxes_where_its_objects_are():
    images = feed_of([square_in(number) for number in range(8)]).for_training(0, tipe.Augment(flip=True, scale=0.2))
    feed = images.with_stored_features(Frozen(("eighth",), 2, iter))
    assert isinstance(feed, FeatureCropFeed)
    batch = feed.batch(np.arange(64), slice(0, 64), 0)
    boxes = batch.targets["boxes"].reshape(64, -1, 5)[:, 0]
    peaks = batch.inputs[0].max(axis=(1, 2, 3))
    shown = (boxes[:, 4] == 0) & (peaks > 0)  # the one channel may have been dropped
    seen = np.array(seen_boxes(batch.inputs[0][shown] / peaks[shown, None, None, None], 0.6))
    assert shown.sum() > 25 and np.abs(boxes[shown, :4] - 8 * seen).max() < 8


def test_a_rare_class_is_drawn_more_often_than_it_occurs():
    crops = Crops(feed_of([square_in(number, number < 2) for number in range(50)]).training_windows(), 0)
    assert 0.1 < np.mean([crops.crop(0, number).window < 2 for number in range(1000)]) < 0.2


def test_validating_on_stored_features_gives_the_same_boxes():
    feed = feed_of([square_in(number) for number in range(3)])
    stored = feed.with_stored_features(Frozen(("eighth",), 1, iter))
    assert_close(stored.measure(range(3))["losses"], feed.measure(range(3))["losses"], 1e-3)


def test_a_detector_that_trained_on_crops_finds_objects_in_whole_images():
    boxfiles.voc("set", [scene(number, (256, 224), 12) for number in range(16)], ["train"] * 12 + ["val"] * 4)
    run = tipe.train("set", epochs=25, batch_size=16, validation=0, plots=False, progress=False)
    assert run.model.input_shape == (3, 224, 256) and run.evaluation.map50 > 0.9
