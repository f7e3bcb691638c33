"""One framework on one network, in a process of its own. Each line on standard input asks for a round: its seconds
and its batch size.
"""

import ctypes
import functools
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# name: (input shape, batch size)
NETS = {
    "mlp": ((1, 28, 28), 64),
    "lenet5": ((1, 28, 28), 64),
    "mnist_cnn": ((1, 28, 28), 64),
    "vgg7": ((3, 32, 32), 64),
    "resnet20": ((3, 32, 32), 64),
    "mobilenet": ((3, 32, 32), 64),
    "resnet18": ((3, 128, 128), 32),
    "odd": ((3, 45, 37), 50),  # not in the zoo, with no round size anywhere
}
PHOTO = (3, 224, 224)
# These are named as NET@SIDE, and then perhaps xBATCH. All but the last are pretrained families.
LARGE = ["resnet18@224x32", "resnet50@224x16", "mobilenetv3_large_100@224x32", "efficientnet_b0@224x32"]
LARGE += ["resnet18@224x4", "unet@256x2"]
Step = Callable[[Any, Any], Any]


def sizes_of(net: str) -> tuple[tuple[int, ...], int]:
    """The input's shape, and the batch size."""
    side, _, batch = net.partition("@")[2].partition("x")
    return NETS.get(net) or ((3, int(side), int(side)) if side else PHOTO, int(batch or 1))


def torch_step(net: str, framework: str) -> tuple[Step, Callable[[np.ndarray], Any]]:
    import torch

    from benchmarks import torch_graph, torch_nets

    torch.set_flush_denormal(True)
    model = torch_nets.build(net) if net in NETS else torch_graph.Traced(tipe_model(net).network.graph)
    model = model.to(memory_format=torch.channels_last)
    loss_function = torch_nets.dice_cross_entropy if net.startswith("unet") else torch.nn.functional.cross_entropy
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def loss_of(images: Any, labels: Any) -> Any:
        images = images if net == "mlp" else images.contiguous(memory_format=torch.channels_last)
        return loss_function(model(images), labels)

    if framework == "torch.compile":
        loss_of = torch.compile(loss_of)
    if framework == "torch-bf16":
        loss_of = torch.autocast("cpu", torch.bfloat16)(loss_of)

    def step(images: Any, labels: Any) -> float:
        optimizer.zero_grad()
        loss = loss_of(images, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, torch.from_numpy


def tipe_model(net: str) -> Any:
    import tipe
    from tipe import nn
    from tipe.nn.backbones import BACKBONES, Layers

    if net.startswith("unet"):
        return tipe.zoo.unet(sizes_of(net)[0], 2)
    if net not in NETS:
        return tipe.Model(functools.partial(BACKBONES[net.partition("@")[0]], Layers(), 1000), sizes_of(net)[0])
    if net != "odd":
        return tipe.zoo.build(net, NETS[net][0])
    convs = [nn.Conv2d(after, kernel, padding=kernel // 2, bias=False) for after, kernel in [(20, 5), (44, 3), (70, 3)]]
    stages = [[conv, nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)] for conv in convs]
    return tipe.Model([stages, nn.Flatten(), nn.Dense(90), nn.ReLU(), nn.Dense(10)], NETS[net][0])


def prepare(framework: str, net: str) -> tuple[Step, Callable[[np.ndarray], Any]]:
    """The function to time, and what preloads an array for it."""
    if framework.startswith("torch"):
        return torch_step(net, framework)
    import tipe

    model = tipe_model(net)
    if framework == "jax":
        import jax

        from benchmarks import jax_nets

        return jax_nets.stepper(model.network.graph), jax.device_put
    if framework == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = tipe.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            tipe.save(model, f"{folder}/model.onnx")
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        return lambda images, _: session.run(None, {"input": images}), np.asarray
    if framework == "tipe-c":
        with tempfile.TemporaryDirectory() as folder:
            tipe.save(model, f"{folder}/model.c")
            subprocess.run(
                ["cc", "-O3", "-march=native", "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"],
                cwd=folder,
                check=True,
            )
            predict = ctypes.CDLL(f"{folder}/model.so").model_predict
        output = np.empty(model.output_shape, np.float32).ctypes.data_as(ctypes.c_void_p)
        return lambda images, _: predict(images, output), lambda array: array.ctypes.data_as(ctypes.c_void_p)
    if framework == "tipe-predict":
        return lambda images, _: model.predict(images), np.asarray
    return tipe.Trainer(model).step, np.asarray


def main(framework: str, net: str) -> None:
    step, preload = prepare(framework, net)
    random, shape = np.random.default_rng(0), sizes_of(net)[0]
    classes, plane = (2, shape[1:]) if net.startswith("unet") else (10, ())

    @functools.lru_cache(1)
    def batches_of(size: int) -> Iterator[tuple[Any, ...]]:
        arrays = [
            (random.random((size, *shape), np.float32), random.integers(0, classes, (size, *plane))) for _ in range(4)
        ]
        return itertools.cycle([tuple(map(preload, pair)) for pair in arrays])

    for seconds, size in map(str.split, sys.stdin):
        step(*next(batches := batches_of(int(size))))
        times, end = [], time.perf_counter() + float(seconds)
        while not times or time.perf_counter() < end:
            images, labels = next(batches)
            start = time.perf_counter()
            step(images, labels)
            times.append(time.perf_counter() - start)
        print(json.dumps({"times": times, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
