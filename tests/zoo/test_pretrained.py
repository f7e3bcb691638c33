"""Reading weights strictly, and the recipe that starts from them. Nothing here uses the network."""

import csv
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tipe
from tests.helpers.common import assert_close, batch, python, small_cnn, weights_of
from tipe import nn
from tipe.errors import ArgumentError, FormatError, ShapeError, UnsupportedError
from tipe.formats.safetensors.architectures import outline
from tipe.nn.backbones import BACKBONES, Layers
from tipe.run import build
from tipe.training.feature_cache import FrozenLayers

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A folder as timm writes it, of a random ResNet-18 for 64 pixels."""
    folder, random = tmp_path_factory.mktemp("weights"), np.random.default_rng(0)
    net, _, names = outline("resnet18", 1000)
    tensors = {}
    for name in names:
        shape = net.shapes[name]
        flat = np.full(shape, name.endswith(("weight", "running_var")))
        tensors[name] = np.float32(random.normal(0, 1 / np.sqrt(np.prod(shape[1:])), shape) if shape[1:] else flat)
    save_file(tensors, folder / "model.safetensors")
    own = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9, "interpolation": "bicubic"}
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": own}))
    return folder


def photos(folder="photos", classes=("red", "green"), train=12):
    random = np.random.default_rng(0)
    for part, count in [("train", train), ("test", 4)]:
        for name in classes:
            Path(folder, part, name).mkdir(parents=True)
            for i in range(count):
                blobs = (COLOURS[name] + random.normal(0, 20, (6, 8, 1))).clip(0, 255).astype(np.uint8)
                Image.fromarray(blobs).resize((96, 72)).save(f"{folder}/{part}/{name}/{i}.jpg")
    return folder


def test_the_config_gives_the_preparation_and_survives_an_export(weights):
    model = tipe.zoo.pretrained(weights)
    assert model.preparation == tipe.Preparation(3, 64, 64, "crop", 0.9, "bicubic")
    tipe.export(model, "again.safetensors")
    again, images = tipe.load("again.safetensors"), batch(model, 2)[0]
    assert again.preparation == model.preparation and np.array_equal(again.predict(images), model.predict(images))


def test_every_wrong_tensor_is_named(weights):
    tensors = load_file(weights / "model.safetensors")
    tensors["extra.weight"] = tensors.pop("bn1.bias")
    tensors["conv1.weight"] = tensors["conv1.weight"][:, :1].copy()
    save_file(tensors, "wrong.safetensors")
    with pytest.raises(FormatError, match=r"(?s)missing.*bn1.bias.*spare.*extra.weight.*misshapen.*conv1.weight"):
        tipe.zoo.pretrained("wrong.safetensors")


@pytest.mark.parametrize("first_byte", [0x08, 0x80, 0x50])
def test_a_header_length_that_looks_like_another_format(first_byte, weights):
    data = (weights / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    more = (0x0200 + first_byte - length) % 0x10000
    Path("m").write_bytes(
        (length + more).to_bytes(8, "little") + data[8 : 8 + length] + b" " * more + data[8 + length :]
    )
    assert weights_of(tipe.load("m")) == weights_of(tipe.load(weights / "model.safetensors"))


def test_a_pickle_is_refused_with_the_line_that_converts_it():
    Path("folder").mkdir()
    Path("folder/pytorch_model.bin").write_bytes(b"\x80\x02}q\x00.")
    for source in ("folder", "folder/pytorch_model.bin"):
        with pytest.raises(FormatError, match=r"(?s)pickle.*save_file"):
            tipe.zoo.pretrained(source)


def test_offline_a_cached_model_works_and_an_absent_one_says_what_to_do(weights):
    cached = Path("hub/models--someone--net")
    shutil.copytree(weights, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    code = "import tipe; print(tipe.zoo.pretrained('someone/net').input_shape); tipe.zoo.pretrained('someone/other')"
    done = python("-c", code, env=os.environ | {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"})
    assert done.stdout == "(3, 64, 64)\n" and "--pretrained FOLDER" in done.stderr


def test_the_whole_job(weights, cli):
    photos(train=20)
    shutil.move("photos/train/red/3.jpg", "photos/train/green/mislabelled.jpg")
    Image.open("photos/test/red/0.jpg").resize((192, 144)).save("photos/train/red/copy.jpg", quality=60)
    printed = cli("train", "--data", "photos", "--pretrained", weights, "--epochs", 2, "--out", "run")
    assert "will take about" in printed.out + printed.err and "accuracy 100" in printed.out
    (suspect,) = csv.DictReader(Path("run/suspect_labels.csv").read_text().splitlines())
    assert suspect["picture"].endswith("mislabelled.jpg") and suspect["looks_like"] == "red"
    (pair,) = csv.DictReader(Path("run/duplicates.csv").read_text().splitlines())
    assert Path(pair["test"]).match("red/0.jpg") and pair["train"].endswith("copy.jpg")

    before, after = tipe.zoo.pretrained(weights), tipe.load("run/best.tipe")
    changed = {n for n, x in after.parameters().items() if not np.array_equal(x, before.parameters().get(n))}
    assert "layer4.0.conv1.weight" in changed and "conv1.weight" not in changed
    assert all(np.array_equal(x, before.statistics()[name]) for name, x in after.statistics().items())

    (record,) = json.loads(cli("predict", "run/best.tipe", "photos/test/green/1.jpg", "--explain", "why", "--json").out)
    assert record["label"] == "green" and Image.open(record["explanation"]).mode == "RGB"

    more = tipe.train(photos("more", COLOURS), model="run/best.tipe", freeze=True, epochs=1, lr=1e-9, plots=False).model
    assert more.classes == ("blue", "green", "red")
    assert_close(more.parameters()["head.weight"][1:], after.parameters()["head.weight"], 1e-4)


@pytest.mark.parametrize(("task", "freeze"), [("regress", None), ("multilabel", None), ("regress", True)])
def test_the_other_tasks(task, freeze, weights):
    levels = np.random.default_rng(0).random((64, 3), np.float32)
    targets = 100 + 50 * levels[:, :2] if task == "regress" else np.float32(levels[:, :2] > 0.5)
    data = tipe.data.Dataset(np.tile(levels[:, :, None, None], (1, 1, 32, 32)), targets, task=task)
    data = tipe.data.Data(data.subset(slice(48)), data.subset(slice(48, 64)))
    run = tipe.train(data, pretrained=weights, image_size=32, freeze=freeze, epochs=30 if freeze else 2, plots=False)
    assert run.model.task == task and run.evaluation.metrics["r2" if task == "regress" else "f1"] > 0.7


def test_a_tiny_set_trains_only_the_head(weights):
    with pytest.warns(match="only the head"):
        model = tipe.train(data := photos(train=5), pretrained=weights, plots=False).model
    before = tipe.zoo.pretrained(weights).parameters()
    changed = {name for name, array in model.parameters().items() if not np.array_equal(array, before.get(name))}
    assert changed == {"head.weight", "head.bias"}
    tuned = tipe.train(data, pretrained=weights, freeze=False, epochs=1, plots=False).folder / "last.tipe"
    assert len(tipe.Trainer.resume(tuned).session.stepper.live) > 2


def test_a_frozen_backbone_runs_once_for_each_view_and_resumes_exactly(monkeypatch):
    data, seen = batch(small_cnn(), 48), []
    outputs = FrozenLayers.outputs

    def recording(layers, network, names, count, read):
        return outputs(layers, network, names, count, lambda rows: seen.append(read(rows)) or seen[-1])

    monkeypatch.setattr(FrozenLayers, "outputs", recording)

    def trainer():
        return tipe.Trainer(small_cnn(), freeze="backbone", augment=tipe.Augment(flip=True, crop=0.6), views=3)

    whole, halted = trainer(), trainer()
    whole.fit(data, 7, 16, progress=False)
    assert sum(len(images) for (images,) in seen) == 3 * 48
    halted.fit(data, 7, 16, checkpoint="c.tipe", on_step=lambda f: f["step"] == 8 and halted.stop(), progress=False)
    resumed = tipe.Trainer.resume("c.tipe")
    resumed.fit(data, progress=False)
    assert resumed.steps == 21 and weights_of(resumed.model) == weights_of(whole.model)


def test_kept_activations_train_as_the_layers_themselves_do(monkeypatch):
    data, models = batch(small_cnn(), 48), [small_cnn(), small_cnn()]
    for model, room in zip(models, (2**30, 0), strict=True):
        monkeypatch.setattr(tipe.training.feature_cache, "MOST_BYTES", room)
        tipe.Trainer(model, tipe.SGD(0.1), freeze="backbone").fit(data, 3, 16, progress=False)
    assert_close(*(model.parameters()["dense1.weight"] for model in models), 1e-4)


def test_an_onnx_file_without_batch_norm_gets_the_recipe_at_any_size():
    convs = [[nn.Conv2d(width, 3, stride=2, padding=1), nn.ReLU()] for width in (8, 16, 32, 64, 1024)]
    model = tipe.Model([convs, nn.AvgPool2d(4), nn.Flatten(), nn.Dense(1000)], (3, 128, 128))
    tipe.save(model, "net.onnx")
    proto = pytest.importorskip("onnx").load("net.onnx")
    del proto.metadata_props[:]
    Path("net.onnx").write_bytes(proto.SerializeToString())
    with pytest.warns(match="ImageNet's normalisation"):
        run = tipe.train(photos(), model="net.onnx", image_size=64, epochs=2, plots=False)
    assert run.evaluation.accuracy == 1
    assert run.model.preparation == tipe.Preparation(3, 64, 64, "stretch")

    rates = build.relative_sizes(model.network.graph)
    model.parameters()["conv3.weight"][...] *= 10  # as folding a BatchNorm into it may
    assert build.relative_sizes(model.network.graph) == pytest.approx(
        rates | {"conv3.weight": 10 * rates["conv3.weight"]}
    )
    with pytest.raises(ShapeError, match="made for 28x28, and cannot take"):
        tipe.zoo.lenet5().with_image_size(40)


def test_a_small_photo_set_is_told_of_the_flag_and_the_flags_do_not_mix(weights):
    with pytest.warns(match="add --pretrained"):
        tipe.train(photos(), image_size=16, epochs=1, plots=False)
    with pytest.raises(ArgumentError, match="give one of them"):
        tipe.train("photos", pretrained=weights, model="resnet20")


def tiny_backbone(classes):
    return tipe.Model(
        [nn.Conv2d(16, 3, 2), nn.ReLU(), nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(classes)], (3, 8, 8)
    )


@pytest.mark.parametrize("names", [None, ["tench", "goldfish", "shark"]])
def test_a_pretrained_head_is_replaced_even_if_it_has_as_many_classes(names):
    model, labels = tiny_backbone(3), np.arange(90) % 3
    model.classes, model.parameters()["dense1.weight"][...] = names, 1000 * np.eye(3, 16)
    tipe.save(model, "backbone.tipe")
    data = np.eye(3, dtype=np.float32)[labels, :, None, None] + 0.1 * batch(model, 90)[0], labels
    runs = [
        tipe.train(data, pretrained="backbone.tipe", freeze=True, new_head=new, plots=False) for new in (None, True)
    ]
    assert weights_of(runs[0].model) == weights_of(runs[1].model) and runs[0].evaluation.accuracy == 1


def test_fine_tuning_with_known_classes_never_copies_the_set(monkeypatch):
    model = tiny_backbone(2)
    model.classes = ["green", "red"]
    tipe.save(model, "known.tipe")
    monkeypatch.setattr(tipe.data.Dataset, "images", property(lambda _: pytest.fail("all the images were copied")))
    run = tipe.train(photos(train=30), pretrained="known.tipe", epochs=1, validation=0.2)
    assert "dense1.weight" in run.model.parameters() and len(run.history) == 1


def changed(weights, change=None, **config):
    """A folder with other tensors, or another config."""
    Path("other").mkdir(exist_ok=True)
    tensors = load_file(weights / "model.safetensors")
    save_file(change(tensors) if change else tensors, "other/model.safetensors")
    Path("other/config.json").write_text(json.dumps(json.loads((weights / "config.json").read_text()) | config))
    return "other"


@pytest.mark.parametrize("argument", [{"global_pool": "max"}, {"act_layer": "gelu"}, {"output_stride": 8}, {"new": 1}])
def test_model_arguments_that_change_the_network_are_refused_by_name(argument, weights):
    with pytest.raises(UnsupportedError, match=f"{min(argument)}="):
        tipe.zoo.pretrained(changed(weights, model_args=argument | {"drop_rate": 0.2}))


def test_files_as_people_save_them(weights):
    plain = tipe.zoo.pretrained(weights)
    compiled = changed(weights, lambda tensors: {f"_orig_mod.module.{name}": x for name, x in tensors.items()})
    assert weights_of(tipe.zoo.pretrained(compiled)) == weights_of(plain)
    headless = changed(weights, lambda tensors: {name: x for name, x in tensors.items() if not name.startswith("fc.")})
    images = batch(plain, 2)[0]
    assert_close(tipe.zoo.pretrained(headless).predict(images), plain.features(images), 1e-6)
    assert tipe.zoo.pretrained(changed(weights, label_names={str(i): f"n{i}" for i in range(1000)})).classes[7] == "n7"


@pytest.mark.parametrize("name", ["resnet18.x", "hf-hub:timm/resnet18.x", "timm/resnet18.x@v1"])
def test_a_repository_is_named_as_timm_names_it_and_its_config_comes_first(name, weights, monkeypatch):
    folder, asked = Path(changed(weights, model_args={"global_pool": "max"})), []
    fetch = lambda repository, file, revision: asked.append((repository, file, revision)) or folder / file  # noqa: E731
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    with pytest.raises(UnsupportedError, match="global_pool"):
        tipe.zoo.pretrained(name)
    assert asked == [("timm/resnet18.x", "config.json", "v1" if "@" in name else None)]


@pytest.mark.parametrize("name", ["convnext_atto", "convnextv2_atto"])
def test_a_trained_convnext_goes_out_as_safetensors_and_comes_back(name):
    tipe.save(tipe.Model(functools.partial(BACKBONES[name], Layers(), 10), (3, 64, 64)), "net.safetensors")
    run = tipe.train(photos(), pretrained="net.safetensors", freeze=True, views=1, plots=False)
    tipe.export(run.model, "mine.safetensors")
    again, images = tipe.load("mine.safetensors"), batch(run.model, 2)[0]
    assert run.evaluation.accuracy == 1 and again.classes == run.model.classes
    assert_close(again.predict(images), run.model.predict(images), 1e-3)
