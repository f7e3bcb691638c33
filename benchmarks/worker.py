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

from benchmarks.examples import BATCH_SIZES, classifier_as_objective, example, example_batch, example_step
from benchmarks.nets import NETS, batch_of, tipe_model, tipe_trainer

Step = Callable[..., Any]
Preload = Callable[..., tuple[Any, ...]]


def each(function: Callable[[np.ndarray], Any]) -> Preload:
    return lambda *arrays: tuple(map(function, arrays))


def torch_step(net: str, framework: str) -> tuple[Step, Preload]:
    import torch

    from benchmarks import torch_boxes, torch_graph, torch_nets

    torch.set_flush_denormal(True)
    name, preload = net.partition("@")[0], each(torch.from_numpy)
    is_written = net in NETS or name == "convnext_tiny"
    model = torch_nets.build(name) if is_written else torch_graph.Traced(tipe_model(net).network.graph)
    model = model.to(memory_format=torch.channels_last)
    loss_function = torch_nets.dice_cross_entropy if name == "unet" else torch.nn.functional.cross_entropy
    if name == "detector":
        loss_function, preload = torch_boxes.loss, torch_boxes.with_targets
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

    return step, preload


def twin_step(name: str, framework: str) -> tuple[Step, Preload]:
    import torch

    from benchmarks.torch_examples import TWINS

    torch.set_flush_denormal(True)
    twin = TWINS[name]()
    if framework == "torch.compile" and hasattr(twin, "loss"):
        twin.loss = torch.compile(twin.loss)
    elif framework == "torch.compile":
        for model in twin.children():
            model.compile()
    return twin.step, each(torch.from_numpy)


def prepare(framework: str, net: str) -> tuple[Step, Preload]:
    """The function to time, and what preloads a batch for it."""
    if net in BATCH_SIZES:
        return (example_step(example(net)), each(np.asarray)) if framework == "tipe" else twin_step(net, framework)
    if framework == "tipe-objective":
        return classifier_as_objective(net).step, each(np.asarray)
    if framework.startswith("torch"):
        return torch_step(net, framework)
    if framework == "tipe":
        return tipe_trainer(net).step, each(np.asarray)
    if framework == "tipe-mixed":
        return tipe_trainer(net, "mixed").step, each(np.asarray)
    import tipe

    model = tipe_model(net)
    if framework == "jax":
        import jax

        from benchmarks import jax_nets

        return jax_nets.stepper(model.network.graph), each(jax.device_put)
    if framework == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = tipe.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            tipe.save(model, f"{folder}/model.onnx")
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        return lambda images, _: session.run(None, {"input": images}), each(np.asarray)
    if framework == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": tipe.get_num_threads()}
        with tempfile.TemporaryDirectory() as folder:
            tipe.save(model, f"{folder}/model.onnx", batch_size=1)
            request = openvino.Core().compile_model(f"{folder}/model.onnx", "CPU", settings).create_infer_request()
        return lambda images, _: request.infer(images, share_inputs=True, share_outputs=True), each(np.asarray)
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
        return lambda images, _: predict(images, output), each(lambda array: array.ctypes.data_as(ctypes.c_void_p))
    return lambda images, _: model.predict(images), each(np.asarray)


def main(framework: str, net: str) -> None:
    step, preload = prepare(framework, net)

    @functools.lru_cache(1)
    def batches_of(size: int) -> Iterator[tuple[Any, ...]]:
        make_batch = example_batch if net in BATCH_SIZES else batch_of
        return itertools.cycle([preload(*make_batch(net, size, seed)) for seed in range(4)])

    for seconds, size in map(str.split, sys.stdin):
        step(*next(batches := batches_of(int(size))))
        times, end = [], time.perf_counter() + float(seconds)
        while not times or time.perf_counter() < end:
            batch = next(batches)
            start = time.perf_counter()
            step(*batch)
            times.append(time.perf_counter() - start)
        print(json.dumps({"times": times, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
