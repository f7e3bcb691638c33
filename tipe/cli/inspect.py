"""Describe a model file or a data set."""

import argparse
from dataclasses import asdict
from typing import Any

import numpy as np

import tipe
from tipe.cli import options
from tipe.cli.console import percent, print_json
from tipe.data.loading import holds_data
from tipe.errors import ArgumentError
from tipe.formats import drawing
from tipe.formats.inspection import GraphInspection, Inspection
from tipe.model.summary import layer_table
from tipe.ops import shapes_of
from tipe.support.memory import show_bytes
from tipe.support.text import printable, show_shape, table
from tipe.training.state import read_run

EXAMPLES = """
  tipe inspect runs/1/last.tipe
  tipe inspect model.onnx --dot | dot -Tsvg > model.svg
  tipe inspect photos"""
FORMATS = {"tipe": "tipe format {}, checksums verified", "classic": "classic format {}", "onnx": "ONNX, opset {}"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a .tipe, ONNX or classic 1013 file, or anything that --data takes"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--dot", action="store_true", help="print the graph for Graphviz")
    add("--ascii", action="store_true", help="draw the graph in the terminal")
    add("--check-ops", action="store_true", help="list what cannot be imported, and exit with 1 if there is any")
    options.add_input_shape(parser)


def run(args: argparse.Namespace) -> int:
    if holds_data(args.file):
        if args.dot or args.ascii or args.check_ops:
            raise ArgumentError(f"{args.file} is a data set, so it has no graph")
        describe_data(tipe.data.load(args.file), args.json)
        return 0
    model = tipe.inspect(args.file)
    if args.check_ops:
        problems = model.unsupported(args.input_shape)
        print("\n".join(f"unsupported: {printable(line)}" for line in problems) or "every op can be imported")
        return 1 if problems else 0
    if args.dot or args.ascii:
        print(drawing.dot(model) if args.dot else drawing.ascii_art(model))
    elif args.json:
        print_json(facts(model, args.file))
    else:
        describe_model(model, facts(model, args.file))
    return 0


def facts(model: Inspection, path: str) -> dict[str, Any]:
    run = None
    if isinstance(model, GraphInspection) and model._run is not None:
        settings, progress = read_run(model._run, path)
        run = {**vars(progress), "epoch": progress.epoch, "history": progress.rows(), "settings": settings.to_json()}
    return {
        "file": path,
        **{key: getattr(model, key) for key in ("format", "version", "parameters", "weight_bytes", "ops")},
        "nodes": len(model.nodes),
        "inputs": list(map(asdict, model.inputs)),
        "outputs": list(map(asdict, model.outputs)),
        "classes": model.classes,
        "metadata": model.metadata,
        "run": run,
    }


def describe_model(model: Inspection, facts: dict[str, Any]) -> None:
    rows = [["format", FORMATS[model.format].format(model.version)]]
    for kind, values in [("input", model.inputs), ("output", model.outputs)]:
        rows += [
            [kind, f"{v.name}: {v.dtype} {'of any shape' if v.shape is None else show_shape(v.shape)}"] for v in values
        ]
    rows.append(["nodes", f"{len(model.nodes):,}: " + ", ".join(f"{count} {op}" for op, count in model.ops.items())])
    rows.append(["parameters", f"{model.parameters:,} ({show_bytes(model.weight_bytes)} of weights)"])
    if model.classes:
        rows.append(
            ["classes", ", ".join(model.classes[:20]) + f", ... ({len(model.classes):,})" * (len(model.classes) > 20)]
        )
    rows += [["metadata", f"{key}: {value:.120}"] for key, value in model.metadata.items() if key != "classes"]
    if run := facts["run"]:
        inside = f", {run['position']:,} images into the next" * bool(run["position"])
        rows.append(["run", f"step {run['step']:,}, {run['epoch']} of {run['epochs']} epochs finished{inside}"])
        rows += [["data", run["data"] or "none"], ["batch size", run["batch_size"]]]
        for name, value in run["settings"].items():
            if isinstance(value, dict):
                rows.append(
                    [name, f"{value['type']}({', '.join(f'{k}={v}' for k, v in value.items() if k != 'type')})"]
                )
            elif value or name == "seed":
                rows.append([name, f"{len(value)} tensors" if name == "frozen" else value])
        for last in run["history"][-1:]:
            validation = f", validation {percent(last['val_accuracy'])}" if "val_accuracy" in last else ""
            rows.append(["last epoch", f"loss {last['loss']:.4f}, accuracy {percent(last['accuracy'])}{validation}"])
    print(table(rows, left=2))
    if isinstance(model, GraphInspection):
        print("\n" + layer_table(model._graph, shapes_of(model._graph)))


def describe_data(data: tipe.data.Data, as_json: bool) -> None:
    parts = {name: part for name in ("train", "validation", "test") if (part := getattr(data, name)) is not None}
    parts = parts if data.unsplit is None else {"all": data.unsplit, **parts}
    classes = data.classes or ()
    counts: dict[str, list[int]] = {
        name: np.bincount(p.labels, minlength=len(classes)).tolist() if classes else [] for name, p in parts.items()
    }
    if as_json:
        sizes = {name: len(part) for name, part in parts.items()}
        print_json({"shape": data.train.shape, "classes": data.classes, "images": sizes, "counts": counts})
        return
    print(f"images of {show_shape(data.train.shape)} {data.train.read(0).dtype}, in {len(classes) or 'no'} classes\n")
    rows = [[name, *(f"{counts[part][i]:,}" for part in parts)] for i, name in enumerate(classes)]
    print(table([["class", *parts], *rows, ["total", *(f"{len(part):,}" for part in parts.values())]]))
