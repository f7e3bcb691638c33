"""The programs in examples/: each runs briefly, and four of them follow a PyTorch twin."""

import ast
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tipe
from benchmarks.examples import BATCH_SIZES, FOLDER, example, example_batch, example_step
from tests.helpers.common import ROOT, assert_close, unix_only, weights_of
from tipe import nn

SAMPLE = "mnist-sample"
# Each example's arguments for a brief run, a file that it writes, and what it prints.
BRIEFLY = {
    "adversarial": (
        {"source": SAMPLE, "epochs": 2},
        "adversarial.png",
        r"[89]\d\.\d% on the test .* [12]?\d\.\d% once",
    ),
    "dcgan": ({"source": SAMPLE, "steps": 4, "save_every": 2}, "dcgan.png", "step 4"),
    "image_and_table": ({"source": SAMPLE, "epochs": 2}, "image_and_table.onnx", r"accuracy [6-9]\d"),
    "own_layer_and_optimizer": ({"source": SAMPLE, "steps": 100}, None, r"from 3 to (?!3\.00)"),
    "pytorch_weights": ({"source": SAMPLE, "epochs": 1}, "model.safetensors", r"Back in PyTorch.* \de-0[5-9]"),
    "siamese": ({"source": SAMPLE, "epochs": 2}, "encoder.onnx", r"Right on [6-9]\d"),
    "signals_1d": ({"count": 1000, "epochs": 3}, "signals.onnx", r"Accuracy [4-9]\d"),
    "simclr": ({"source": SAMPLE, "epochs": 1}, None, "after SimCLR"),
    "style_transfer": ({"steps": 3}, "style_transfer.png", "step 2"),
    "super_resolution": ({"source": SAMPLE, "epochs": 1}, "enlarged/image_output.png", r"PSNR: 1\d"),
    "vae": ({"source": SAMPLE, "epochs": 2}, "vae.png", r"test images: [12]\d\d\."),
    "volumes_3d": ({"count": 100, "epochs": 1}, "volumes.onnx", "Confusion matrix"),
}


def models_of(module):
    return {name: value for name, value in vars(module).items() if isinstance(value, tipe.Model)}


def test_every_example_is_run_and_listed():
    guide = (ROOT / "docs/training-loop.md").read_text("utf-8")
    assert {path.stem for path in FOLDER.glob("*.py")} == set(BRIEFLY) == set(re.findall(r"examples/(\w+)\.py", guide))


@pytest.mark.filterwarnings("ignore::tipe.errors.ResultWarning")
@pytest.mark.parametrize("name", BRIEFLY)
def test_an_example_runs(name, capsys):
    if name == "pytorch_weights":
        pytest.importorskip("torch")
    arguments, path, printed = BRIEFLY[name]
    example(name).main(**arguments)
    assert re.search(printed, capsys.readouterr().out)
    assert path is None or Path(path).stat().st_size


@pytest.mark.parametrize("name", BRIEFLY)
def test_an_example_uses_only_documented_names(name):
    """Any attribute that a class of tipe's has, and an array or a dict does not, must be in the reference."""
    documented = set(re.findall(r"\w+", "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))))
    ours = {*dir(tipe), *dir(nn), *dir(tipe.data), *dir(tipe.Model), *dir(tipe.Trainer), *dir(nn.Symbol)}
    ours |= {*dir(tipe.data.Dataset), "network", "session", "net", "graph"}
    tree = ast.parse((FOLDER / f"{name}.py").read_text("utf-8"))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert (used & ours) - {*dir(np), *dir(np.ndarray), *dir(dict)} <= documented
    assert not any(node.module.startswith("tipe.") for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))


@pytest.mark.parametrize("name", BATCH_SIZES)
def test_ten_steps_match_a_twin(name, monkeypatch):
    """The twin is in float64. Adam gets a larger epsilon on both sides, since it would blow up the rounding errors
    in the gradient of a bias before a BatchNorm, which is truly zero."""
    torch = pytest.importorskip("torch")
    from benchmarks.torch_examples import TWINS

    adam, torch_adam = tipe.Adam, torch.optim.Adam
    monkeypatch.setattr(tipe, "Adam", lambda *arguments, **options: adam(*arguments, **options, eps=0.01))
    monkeypatch.setattr(torch.optim, "Adam", lambda *arguments, fused: torch_adam(*arguments, eps=0.01))
    module, twin = example(name), TWINS[name]().double()
    tensors = {}
    for part, model in models_of(module).items():
        theirs = [tensor for key, tensor in getattr(twin, part).state_dict().items() if "num_batches" not in key]
        for (key, array), tensor in zip(model.state_dict().items(), theirs, strict=True):
            tensors[part, key] = tensor.copy_(torch.from_numpy(array))
    trainer = getattr(module, "trainer", None)
    if name == "vae":  # both sides get their noise from the batch
        given = []
        monkeypatch.setattr(nn, "noise", lambda shape: given.pop())
        objective = lambda images, noise: given.append(noise) or module.negative_elbo(images)  # noqa: E731
        module.trainer = tipe.Trainer(trainer.model, tipe.Adam(trainer.lr), objective=objective)

    for seed in range(10):
        batch = example_batch(name, 5 if name == "volumes_3d" else 19, seed)
        if name == "vae":
            batch += (np.random.default_rng(seed).standard_normal((19, module.CODE_SIZE), np.float32),)
        expected = twin.step(*(torch.from_numpy(array.astype(float) if array.ndim > 1 else array) for array in batch))
        assert example_step(module)(*batch) == pytest.approx(expected, 1e-4)
    states = {part: model.state_dict() for part, model in models_of(module).items()}
    assert sum("running_var" in key for _, key in tensors) == 3
    for (part, key), tensor in tensors.items():
        assert_close(states[part][key], tensor.numpy(), 2e-3, f"{part}.{key}")


@pytest.mark.parametrize("name", BATCH_SIZES)
def test_any_number_of_threads_gives_the_same_bits(name):
    results = set()
    for threads in (1, 2, 5):
        tipe.set_num_threads(threads)
        module = example(name)
        losses = [example_step(module)(*example_batch(name, 37, seed)) for seed in range(2)]
        results.add((*losses, *map(weights_of, models_of(module).values())))
    assert len(results) == 1


@unix_only("there is no SIGKILL")
def test_a_killed_gan_resumes_exactly():
    arguments = {"source": SAMPLE, "steps": 60, "save_every": 3}
    code = f"import sys; sys.path.insert(0, {str(FOLDER)!r}); import dcgan; dcgan.main(**{arguments})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("step 3:")
        process.send_signal(signal.SIGKILL)
    resumed = example("dcgan")
    tipe.restore({"forger": resumed.forger}, "dcgan.tipe")
    assert 3 <= resumed.forger.steps < 60
    resumed.main(**arguments)
    Path("dcgan.tipe").rename("resumed.tipe")
    example("dcgan").main(**arguments)
    assert Path("dcgan.tipe").read_bytes() == Path("resumed.tipe").read_bytes()
