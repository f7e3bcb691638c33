"""Convert a model to ONNX, .tipe or the classic format."""

import argparse
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tipe
from tipe.cli import options
from tipe.cli.console import note, percent
from tipe.data import Dataset
from tipe.dataset import shuffled
from tipe.errors import ArgumentError, FormatError
from tipe.formats import checkpoint
from tipe.support.files import as_path
from tipe.support.memory import show_bytes
from tipe.support.text import printable

EXAMPLES = """
  tipe export runs/1/best.tipe model.onnx
  tipe export runs/1/best.tipe small.onnx --precision int8 --data mnist
  tipe export classic.bin model.tipe"""
CALIBRATION = 512  # training images
BATCH = 32


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("out", type=as_path, metavar="OUT", help="the file to write; its suffix is .onnx, .tipe or .bin")
    add(
        "--precision", choices=["fp32", "fp16", "int8", "uint8"], default="fp32", help="for ONNX (default: %(default)s)"
    )
    add("--data", metavar="D", help="images to calibrate int8 and uint8 on, and to measure an ONNX file on")
    options.add_image_size(parser, "picture files get the model's size")
    add("--batch-size", type=int, metavar="N", help="fix an ONNX file's batch size (default: any)")
    add("--external-data", action="store_true", help="put an ONNX file's weights in OUT.data (default: only past 2 GB)")


def run(args: argparse.Namespace) -> None:
    model = tipe.load(args.model, input_shape=args.input_shape)
    if args.out.exists() and args.out.samefile(os.path.expanduser(args.model)):
        raise ArgumentError(
            f"{args.out} is the model itself, and would lose what an export leaves out; choose another name"
        )
    if args.out.suffix == ".tipe" and args.out.is_file() and holds_run(args.out):
        raise ArgumentError(f"{args.out} holds a run, which could no longer be resumed; choose another name")
    data = None if args.data is None else tipe.data.load(args.data, image_size=args.image_size, model=model)
    test = options.test_part(data, model)[1] if data else None
    if test:
        model._images(test, slice(1))  # refuses a wrong shape before anything is written
    labels = model._numbered(test) if test and test.classes else None
    is_onnx, size = args.out.suffix.lower() == ".onnx", (args.batch_size or BATCH) if model._graph.batched else 1
    if is_onnx and "int" in args.precision:
        from tipe.formats.onnx import exporter, runtime

        if data is None:
            raise ArgumentError(f"--precision {args.precision} needs --data, to calibrate on")
        proto = exporter.convert(model._graph, args.batch_size)
        sample = data.train.subset(shuffled(len(data.train), 0, 0)[:CALIBRATION])
        exporter.write(
            args.out, runtime.quantize(proto, batches(model, sample, size), args.precision), args.external_data
        )
    else:
        tipe.save(
            model, args.out, batch_size=args.batch_size, precision=args.precision, external_data=args.external_data
        )
    print(f"wrote {printable(args.out)} ({show_bytes(args.out.stat().st_size)})")
    if is_onnx and importlib.util.find_spec("onnxruntime"):
        try_out(model, args.out, test, labels, size)
    elif is_onnx:
        note("note: with onnxruntime installed, the file would be run and compared with the model")
    elif args.out.suffix.lower() == ".bin" and model.classes:
        note("note: the classic format keeps neither class names nor how pictures are prepared")


def holds_run(path: Path) -> bool:
    try:
        return checkpoint.read(path).run is not None
    except FormatError:
        return False


def batches(model: tipe.Model, data: Dataset, size: int) -> Iterator[np.ndarray]:
    """The images as an ONNX file takes them. The last batch is filled up from the start."""
    for start in range(0, len(data), size):
        images = model._images(data, np.arange(start, start + size) % len(data))
        images = images / np.float32(255) if images.dtype == np.uint8 else images
        yield images if model._graph.batched else images[0]


def try_out(model: tipe.Model, path: Path, data: Dataset | None, labels: np.ndarray | None, size: int) -> None:
    from tipe.formats.onnx import runtime

    graph, run_file, random = model._graph, runtime.runner(path), np.random.default_rng(0)
    noise = [random.random((size,) * graph.batched + shape, np.float32) for shape in graph.inputs.values()]
    difference = largest = 0.0
    choices: list[np.ndarray] = []
    for inputs in ([x] for x in batches(model, data, size)) if data else [noise]:
        ours, theirs = model.predict(*inputs), run_file(inputs)
        ours = ours if isinstance(ours, tuple) else (ours,)
        for a, b in zip(ours, theirs, strict=True):
            difference, largest = np.maximum(difference, np.abs(a - b).max()), max(largest, np.abs(a).max())
        choices.append(np.array([outputs[0].reshape(size, -1).argmax(axis=1) for outputs in (ours, theirs)]))
    on = f"{len(data):,} images" if data else "random input"
    print(f"onnxruntime, on {on}: largest difference {difference:.2g}, in outputs of up to {largest:.3g}")
    if labels is not None:
        before, after = (np.hstack(choices)[:, : len(labels)] == labels).mean(axis=1)
        print(f"accuracy {percent(after)}; {percent(before)} before the export")
