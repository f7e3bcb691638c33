"""An ONNX export gives the same answers in OpenCV and OpenVINO as in onnxruntime and tipe."""

import functools

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, run_onnx
from tipe import nn
from tipe.network import pooling
from tipe.nn.backbones import BACKBONES, Layers
from tipe.tasks import TASKS
from tipe.zoo.hub import PRESETS


def in_opencv(path, images):
    network = pytest.importorskip("cv2").dnn.readNetFromONNX(path)
    network.setInput(images)
    return network.forward()


def in_openvino(path, images):
    openvino = pytest.importorskip("openvino", reason="needs `pip install openvino`")
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)[0]


def backbone_of(preset):
    """The preset's architecture, with random weights. ConvNeXt's smallest size has the same kinds of layer."""
    name = PRESETS[preset].repository.removeprefix("timm/").partition(".")[0].replace("_tiny", "_atto")
    return tipe.Model(functools.partial(BACKBONES[name], Layers(), 4), (3, 64, 64))


def model_for(task, preset):
    backbone = backbone_of(preset)
    if task in ("segment", "detect"):
        return tipe.Model.of(TASKS[task].head.replaced(backbone.network, 3, 0))
    model = tipe.Model.of(pooling.with_pools(backbone.with_head(3).network.graph, 3, peaks=True))
    images = np.random.default_rng(0).random((4, *model.input_shape), np.float32)
    labels = {"classify": np.arange(4) % 3, "multilabel": np.float32(np.eye(4)[:, :3] + np.eye(4)[:, 1:])}
    data = tipe.data.Dataset(images, labels.get(task, 50 * images[:, :, 0, 0]), task=task)
    tipe.Trainer(model, freeze="backbone").fit(data, progress=False)  # which adds the task's last layers
    return model


def assert_same_everywhere(model, tolerance, runtimes=(in_opencv, in_openvino), **options):
    images = np.random.default_rng(1).random((2, *model.input_shape), np.float32)
    images[1] *= 20  # on random weights, two images of noise give nearly the same output
    tipe.export(model, "model.onnx", **options)
    expected = run_onnx("model.onnx", images)
    assert np.abs(expected[0] - expected[1]).max() > 10 * tolerance * np.abs(expected).max()
    for run in runtimes:
        assert_close(run("model.onnx", images), expected, tolerance, run.__name__)
        assert_close(run("model.onnx", images[:1]), expected[:1], tolerance, run.__name__)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", ["classify", "multilabel", "regress", "segment", "detect"])
def test_each_task_on_each_preset(task, preset):
    assert_same_everywhere(model_for(task, preset), 1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_keypoints_on_each_preset(preset):
    model = tipe.Model.of(TASKS["keypoints"].head.replaced(backbone_of(preset).network, 3, 0))
    model.parameters()["neck.head.weight"][...] *= 100  # so that the heat maps have clear peaks
    assert_same_everywhere(model, 1e-3)


@pytest.mark.parametrize("name", ["lenet5", "resnet20", "unet"])
def test_the_default_models_from_scratch(name):
    assert_same_everywhere(tipe.zoo.build(name, (1, 32, 32)), 1e-4)


def test_averaging_over_flips():
    assert_same_everywhere(tipe.zoo.lenet5().with_flip_averaging(), 1e-4)


@pytest.mark.parametrize("precision", ["fp16", "int8", "uint8"])
def test_narrow_precisions(precision, digits):
    model = tipe.Model([nn.Conv2d(8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(10)], (1, 28, 28))
    runtimes = [in_openvino, in_opencv] if precision == "fp16" else [in_openvino]  # OpenCV runs only some int8 layers
    assert_same_everywhere(model, 1e-2, runtimes, precision=precision, data=digits)
