"""Convert a model to ONNX, C, a web page, an ES module, .safetensors, .tipe or the classic format."""

import argparse
import os

import tipe
from tipe.cli import options
from tipe.errors import ArgumentError
from tipe.evaluation import show_metrics
from tipe.formats import PRECISIONS
from tipe.graph.preparation import TILE
from tipe.run.export import MAX_DROP
from tipe.support.files import as_path
from tipe.support.memory import show_bytes
from tipe.support.text import printable

EXAMPLES = """
  tipe export runs/1/best.tipe model.onnx
  tipe export runs/1/best.tipe small.onnx --precision int8 --data mnist
  tipe export runs/1/best.tipe digits.c --precision int8 --data mnist
  tipe export runs/1/best.tipe demo.html
  tipe export classic.bin model.tipe"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add(
        "out",
        type=as_path,
        metavar="OUT",
        help="the file to write; its suffix is .onnx, .c, .html, .mjs, .safetensors, .tipe or .bin",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        default="fp32",
        help="uint8 is for ONNX alone, and fp16 for ONNX and the web (default: %(default)s)",
    )
    add("--data", metavar="D", help="images to measure the result on, and to calibrate int8 on")
    options.add_reading(parser, tipe.export, image_size="resize stored arrays; to segment, the size of a tile")
    add(
        "--max-drop",
        type=float,
        default=MAX_DROP,
        metavar="X",
        help="the share of accuracy that the export may clearly lose on --data (default: %(default)s)",
    )
    add("--batch-size", type=int, metavar="N", help="fix an ONNX file's batch size (default: any)")
    add("--external-data", action="store_true", help="put an ONNX file's weights in OUT.data (default: only past 2 GB)")


def run(args: argparse.Namespace) -> None:
    model = options.model_of(args)
    if args.out.exists() and args.out.samefile(os.path.expanduser(args.model)):
        raise ArgumentError(
            f"{args.out} is the model itself, and would lose what an export leaves out; choose another name"
        )
    settings = {name: getattr(args, name) for name in ("precision", "data", "batch_size", "external_data", "max_drop")}
    done = tipe.export(model, args.out, **settings, **options.reading(args, tipe.export))
    print(f"wrote {printable(done.path)} ({show_bytes(done.bytes)})")
    suffix = done.path.suffix.lower()
    if suffix == ".mjs":
        print(f"and {printable(done.path.with_suffix('.d.mts'))}")
    if done.flash is not None:
        print(f"and {printable(done.path.with_suffix('.h'))}")
        print(f"flash: {done.flash:,} bytes, and the kernels' code; RAM: {done.ram:,} bytes")
    if done.difference is not None:
        samples = "patches" if model.preparation and model.preparation.resize == TILE else "images"
        on = f"{done.images:,} {samples}" if done.images else "random input"
        by = "onnxruntime" if suffix == ".onnx" else "its kernels"
        print(f"{by}, on {on}: largest difference {done.difference:.2g}, in outputs of up to {done.largest:.3g}")
    if done.before and done.after:
        print(f"{show_metrics(done.after)}; {show_metrics(done.before)} before the export")
