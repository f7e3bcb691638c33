"""Convert a model to ONNX, C, a web page, an ES module, .safetensors, .tipe or the classic format."""

import argparse
import os

import tipe
from tipe.cli import options
from tipe.data.options import READ_SETTINGS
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

# The settings for reading --data that `tipe.export` takes.
DATA_SETTINGS = {name: READ_SETTINGS[name] for name in ("images", "labels", "image_size", "skip_unreadable")}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tipe export` to its parser."""
    options.add_model(parser)
    parser.add_argument(
        "out",
        type=as_path,
        metavar="OUT",
        help="the file to write; its suffix is .onnx, .c, .html, .mjs, .safetensors, .tipe or .bin",
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="fp32",
        help="uint8 is only for ONNX, and fp16 for ONNX and the web (default: %(default)s)",
    )
    parser.add_argument("--data", metavar="D", help="images to evaluate the export on, and to calibrate int8 on")
    options.add_settings(parser, DATA_SETTINGS, image_size="resize stored arrays; for segmentation, the size of a tile")
    parser.add_argument(
        "--max-drop",
        type=float,
        default=MAX_DROP,
        metavar="X",
        help="the accuracy that the export may lose on --data, unless chance explains the drop; "
        "0.01 is one point (default: %(default)s)",
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="fix an ONNX file's batch size (default: any)")
    parser.add_argument(
        "--external-data", action="store_true", help="put an ONNX file's weights in OUT.data (default: only past 2 GB)"
    )


def run(args: argparse.Namespace) -> None:
    """Run `tipe export`: convert the model, and print what was written and how it compares with the original."""
    model = options.model_of(args)
    if args.out.exists() and args.out.samefile(os.path.expanduser(args.model)):
        raise ArgumentError(
            f"{args.out} is the model itself, and would lose what an export leaves out; choose another name"
        )
    export = tipe.export(
        model,
        args.out,
        precision=args.precision,
        data=args.data,
        batch_size=args.batch_size,
        external_data=args.external_data,
        max_drop=args.max_drop,
        **options.settings_in(args, DATA_SETTINGS),
    )
    print_files(export)
    print_comparison(export, model)


def print_files(export: tipe.Export) -> None:
    """Print the exported file's name and size, any companion file, and the memory that a C export needs."""
    print(f"wrote {printable(export.path)} ({show_bytes(export.bytes)})")
    if export.path.suffix.lower() == ".mjs":  # a JavaScript module comes with TypeScript declarations
        print(f"and {printable(export.path.with_suffix('.d.mts'))}")
    # Only a C export has these: the bytes of its constants, in a device's flash, and of its working memory.
    if export.flash is not None:
        print(f"and {printable(export.path.with_suffix('.h'))}")
        print(f"flash: {export.flash:,} bytes, and the kernels' code; RAM: {export.ram:,} bytes")


def print_comparison(export: tipe.Export, model: tipe.Model) -> None:
    """Print how the exported file's outputs and metrics differ from the model's, as far as those were measured.

    `export.difference` is the largest gap between their outputs, or None if the file was not run. `export.largest` is
    the model's largest absolute output. `before` holds the model's metrics, and `after` the file's.
    """
    if export.difference is not None:
        runtime = "onnxruntime" if export.path.suffix.lower() == ".onnx" else "the exported model"
        # A model that cuts images into tiles was tested on patches of them.
        is_tiled = model.preparation is not None and model.preparation.resize == TILE
        unit = "patches" if is_tiled else "images"
        inputs = f"{export.images:,} {unit}" if export.images else "random input"
        print(
            f"{runtime}, on {inputs}: "
            f"outputs change by at most {export.difference:.2g} (the largest output is {export.largest:.3g})"
        )
    if export.before and export.after:
        print(f"{show_metrics(export.after)}; {show_metrics(export.before)} before the export")
