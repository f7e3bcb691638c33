"""Pretrained weights against timm and torchvision, which live in a Python of their own."""

import os
import subprocess
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
from PIL import Image

import tipe
from tests.conftest import assert_close
from tipe.nn.backbones import BACKBONES

PEER = os.environ.get("TIPE_TEST_TIMM")
REAL = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
pytestmark = pytest.mark.skipif(
    not PEER, reason="needs timm and torchvision, a large install; `make test-timm` runs it"
)


def oracle(*arguments):
    subprocess.run([PEER, Path(__file__).with_name("timm_oracle.py"), *arguments], check=True)


def test_every_family_from_both_libraries_and_back_into_timm():
    oracle("random_models", *BACKBONES)
    x, stems = np.load("x.npy"), [f"{library}-{name}" for library in ("timm", "torchvision") for name in BACKBONES]
    for stem in stems:
        model = tipe.zoo.pretrained(f"{stem}.safetensors")
        assert_close(model.predict(x), np.load(f"{stem}.npy"), 1e-4, stem)
        tipe.export(model, f"back-{stem}.safetensors")
    oracle("exported", *(f"back-{stem}.safetensors" for stem in stems))
    for stem in stems:
        assert_close(np.load(f"back-{stem}.npy"), np.load(f"{stem}.npy"), 1e-4, f"{stem}, exported")


def test_real_weights_on_a_jpeg():
    Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).save("photo.jpg")
    oracle("real_models", *REAL)
    for repository in REAL:
        model, theirs = tipe.zoo.pretrained(repository), np.load(f"{repository.removeprefix('timm/')}.npz")
        (record,) = model.predict_files("photo.jpg", top=5)
        assert [entry["label"] for entry in record["top"]] == list(map(str, np.argsort(-theirs["logits"][0])[:5]))
        seen, ours = theirs["pixels"], tipe.data.prepare(model, ["photo.jpg"])
        assert (
            np.abs(ours / 255 - seen).max() < 1.01 / 255
        )  # resizing only the part that is kept rounds a few otherwise
        for batch in (seen, seen.repeat(16, axis=0)):  # the runtime, and the engine
            assert np.abs(model.predict(batch) - theirs["logits"]).max() < 1e-4
        assert np.abs(model.explain(seen) - theirs["cam"]).max() < 1e-4
        assert_close(model.features(seen), theirs["features"], 1e-4)
