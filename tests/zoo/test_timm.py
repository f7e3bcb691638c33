"""Pretrained weights against timm and torchvision, which live in a Python of their own."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.common import FAMILIES, ROOT, assert_close

PEER = os.environ.get("TIPE_TEST_TIMM")
REAL = ["resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_tiny.fb_in22k", "convnext_atto.d2_in1k"]
REAL += ["efficientnet_b0.ra_in1k", "tf_efficientnet_b0.ns_jft_in1k", "mobilenetv2_100.ra_in1k"]
REAL += ["mobilenetv3_small_100.lamb_in1k", "mobilenetv3_large_100.ra_in1k"]
pytestmark = pytest.mark.skipif(
    not PEER, reason="needs timm and torchvision, a large install; `make test-timm` runs it"
)


def oracle(*arguments):
    subprocess.run([PEER, ROOT / "tests/helpers/timm_oracle.py", *arguments], check=True)


def test_every_family_from_both_libraries_and_back_into_timm():
    oracle("random_models", *FAMILIES, "convnext_tiny", "convnextv2_tiny")
    x, stems = np.load("x.npy"), [path.stem for path in Path().glob("*.safetensors")]
    assert len(stems) == 2 * len(FAMILIES) + 1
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
        model, theirs = tipe.zoo.pretrained(repository), np.load(f"{repository}.npz")
        (record,) = model.predict_files("photo.jpg", top=5)
        assert [entry["label"] for entry in record["top"]] == list(map(str, np.argsort(-theirs["logits"][0])[:5]))
        seen, ours = theirs["pixels"], tipe.data.prepare(model, ["photo.jpg"])
        # Resizing only the part that is kept rounds a few otherwise.
        assert np.abs(ours / 255 - seen).max() < 1.01 / 255
        for batch in (seen, seen.repeat(16, axis=0)):  # the runtime, and the engine
            assert np.abs(model.predict(batch) - theirs["logits"]).max() < 1e-4, repository
        assert np.abs(model.explain(seen) - theirs["cam"]).max() < 1e-4
        assert_close(model.features(seen), theirs["features"], 1e-4)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_saved_folder_is_read_as_timm_reads_it(mode):
    Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).save("photo.png")
    oracle("saved_folder", mode, json.dumps({"pad_type": "same", "bn_eps": 0.01}))
    model, theirs = tipe.zoo.pretrained("saved"), np.load("saved.npz")
    assert np.abs(tipe.data.prepare(model, ["photo.png"]) / 255 - theirs["pixels"]).max() < 2.01 / 255
    assert_close(model.predict(theirs["pixels"]), theirs["logits"], 1e-4)


def test_the_line_that_converts_a_pickle_works_on_a_training_checkpoint():
    oracle("pickled")
    with pytest.raises(tipe.errors.FormatError) as refusal:
        tipe.zoo.pretrained("checkpoint.pth")
    subprocess.run([PEER, *shlex.split(str(refusal.value).splitlines()[-1])[1:]], check=True)
    assert_close(tipe.zoo.pretrained("model.safetensors").predict(np.load("x.npy")), np.load("y.npy"), 1e-4)
