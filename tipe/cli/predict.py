"""Classify pictures, folders of them, or the images in a CSV or IDX file."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tipe
from tipe.cli import options
from tipe.cli.console import csv_text, note, percent, print_json
from tipe.data.samples import samples
from tipe.errors import ShapeError, whole
from tipe.model.head import scores_of
from tipe.support.files import as_path, make_folder, replacing
from tipe.support.text import table

EXAMPLES = """
  tipe predict runs/1/best.tipe my-digit.png --save-inputs seen
  tipe predict model.onnx photos/ test.csv --csv > labels.csv"""
CHUNK = 256


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a picture, a folder of them, or a CSV, IDX or .npz file")
    add("--top", type=int, default=3, metavar="N", help="classes to show for each image (default: %(default)s)")
    add(
        "--digit",
        action=argparse.BooleanOptionalAction,
        help="lay drawings out as MNIST's digits (default: if the model was trained on such)",
    )
    add("--save-inputs", type=as_path, metavar="DIR", help="save what the model saw there, as PNG files")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> None:
    model = tipe.load(args.model, input_shape=args.input_shape)
    results = list(classify(model, args, whole("--top", args.top)))
    if args.save_inputs:
        note(f"saved what the model saw in {args.save_inputs}")
    if args.json:
        print_json(results)
    elif args.csv:
        others = [f"{key}{rank}" for rank in range(2, len(results[0]["top"]) + 1) for key in ("label", "probability")]
        rows = [[r["file"], r.get("index"), *(value for c in r["top"] for value in c.values())] for r in results]
        print(csv_text([["file", "index", "label", "probability", *others], *rows]), end="")
    else:
        rows = [["file", "label", "probability", "then" * (len(results[0]["top"]) > 1)]]
        for r in results:
            rest = ", ".join(f"{c['label']} {percent(c['probability'])}" for c in r["top"][1:])
            name = f"{r['file']}[{r['index']}]" if "index" in r else r["file"]
            rows.append([name, r["label"], percent(r["probability"]).rjust(11), rest])
        print(table(rows, left=4))


def classify(model: tipe.Model, args: argparse.Namespace, top: int) -> Iterator[dict[str, Any]]:
    shape = model._engine.shapes[model._graph.outputs[0]]
    if model._output_size not in shape or model._output_size < 2:
        raise ShapeError(f"{args.model} is not a classifier: it gives {shape}, not a score for each class")
    classes, numbers = model.classes or [str(i) for i in range(model._output_size)], itertools.count(1)
    for _, alike in itertools.groupby(samples(model, args.files, args.digit), lambda s: (s[2].shape, s[2].dtype)):
        while chunk := list(itertools.islice(alike, CHUNK)):
            chances = probabilities(model, np.stack([image for _, _, image in chunk]))
            for (file, index, image), row in zip(chunk, chances, strict=True):
                best = [
                    {"label": classes[i], "probability": float(row[i])} for i in np.argsort(-row, kind="stable")[:top]
                ]
                if args.save_inputs:
                    save_picture(image, args.save_inputs / f"{next(numbers)}-{Path(file).stem[:50]}.png")
                yield {"file": file, **({} if index is None else {"index": index}), **best[0], "top": best}


def probabilities(model: tipe.Model, images: np.ndarray) -> np.ndarray:
    """A softmax of the logits, unless the model ends in a sigmoid, which judges each class by itself."""
    logits = model._logits(images).astype(float)
    if scores_of(model._graph, model._engine.shapes, tipe.BinaryCrossEntropy()) != model._graph.outputs[0]:
        return logits
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def save_picture(image: np.ndarray, path: Path) -> None:
    from PIL import Image

    pixels = (255 * tipe.plots.visible(image[None])[0]).round().astype(np.uint8)
    make_folder(path.parent)
    with replacing(path) as file:
        Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(file, "PNG")
