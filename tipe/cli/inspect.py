"""Describe a model file or a data set, or compare runs."""

import argparse
from dataclasses import asdict
from typing import Any

import tipe
from tipe.cli import options
from tipe.errors import ArgumentError
from tipe.evaluation import TITLES, metric_rows, show, show_metrics
from tipe.run.inspect import compared
from tipe.support.files import as_path
from tipe.support.memory import show_bytes
from tipe.support.run_files import RESULTS
from tipe.support.text import amount, as_json, counted, listed, printable, show_shape, table
from tipe.tasks import TASKS

EXAMPLES = """
  tipe inspect runs/1/last.tipe
  tipe inspect model.onnx --dot | dot -Tsvg > model.svg
  tipe inspect runs/1 runs/2
  tipe inspect photos
  tipe inspect labels.csv --target age --group patient"""
# Metadata that has rows of its own, or none.
OWN_METADATA = (
    "classes",
    "task",
    "input",
    "input_convention",
    "trained_on",
    "trained_on_up_to",
    "model_id",
    "familiar",
)
FORMATS = {
    "tipe": "tipe format {}, checksums verified",
    "classic": "classic format {}",
    "onnx": "ONNX, opset {}",
    "safetensors": "safetensors",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a model file, anything that --data takes, or runs' folders to compare"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--dot", action="store_true", help="print the graph for Graphviz")
    add("--ascii", action="store_true", help="draw the graph in the terminal")
    add("--check-ops", action="store_true", help="list what cannot be imported, and exit with 1 if there is any")
    options.add_input_shape(parser)
    data = parser.add_argument_group("for a data set, as in `tipe train`")
    options.add_reading(data, tipe.data.load)


def run(args: argparse.Namespace) -> int:
    args.file = args.files[0]
    if len(args.files) > 1 or (as_path(args.file) / RESULTS).is_file():
        rows = compared(args.files)
        print(as_json(rows) if args.json else table(metric_rows(list(map(readable, rows)))))
        return 0
    if tipe.data.holds_data(args.file):
        if args.dot or args.ascii or args.check_ops:
            raise ArgumentError(f"{args.file} is a data set, so it has no graph")
        describe_data(tipe.data.load(args.file, **options.reading(args)), args.json)
        return 0
    model = tipe.inspect(args.file)
    if args.check_ops:
        problems = model.unsupported(args.input_shape)
        print("\n".join(f"unsupported: {printable(line)}" for line in problems) or "every op can be imported")
        return 1 if problems else 0
    if args.dot or args.ascii:
        print(model.dot() if args.dot else model.ascii())
    elif args.json:
        print(as_json(facts(model, args.file)))
    else:
        describe_model(model)
    return 0


def readable(row: dict[str, Any]) -> dict[str, Any]:
    name, interval = row["figure"], " to ".join(show(row["figure"], end) for end in row["interval"])
    figures = {key: show(name, row[key]) for key in ("value", "baseline")}
    return row | figures | {"figure": TITLES.get(name, name), "interval": interval}


def facts(model: tipe.Inspection, path: str) -> dict[str, Any]:
    return {
        "file": path,
        **{key: getattr(model, key) for key in ("format", "version", "parameters", "weight_bytes", "ops", "task")},
        "nodes": len(model.nodes),
        "inputs": list(map(asdict, model.inputs)),
        "outputs": list(map(asdict, model.outputs)),
        "classes": model.classes,
        "preparation": model.preparation and asdict(model.preparation),
        "metadata": model.metadata,
        "run": model.run,
    }


def describe_model(model: tipe.Inspection) -> None:
    rows = [["format", FORMATS[model.format].format(model.version)]]
    for kind, values in [("input", model.inputs), ("output", model.outputs)]:
        rows += [
            [kind, f"{v.name}: {v.dtype} {'of any shape' if v.shape is None else show_shape(v.shape)}"] for v in values
        ]
    rows.append(["nodes", f"{len(model.nodes):,}: " + ", ".join(f"{count} {op}" for op, count in model.ops.items())])
    rows.append(["parameters", f"{model.parameters:,} ({show_bytes(model.weight_bytes)} of weights)"])
    if model.task:
        rows.append(["task", model.task])
    if model.classes:
        rows.append(["classes", listed(model.classes)])
    if model.preparation:
        rows += [["" if i else "a picture", step] for i, step in enumerate(str(model.preparation).split("; "))]
    rows += [["metadata", f"{key}: {value:.120}"] for key, value in model.metadata.items() if key not in OWN_METADATA]
    print(table(rows + (run_rows(model.run) if model.run else []), left=2))
    if layers := model.layers():
        print(f"\n{layers}")


def run_rows(run: dict[str, Any]) -> list[list[Any]]:
    inside = f", {run['position']:,} images into the next" if run["position"] else ""
    rows = [["run", f"step {run['step']:,}, {run['epoch']} of {run['epochs']} epochs finished{inside}"]]
    rows += [["data", run["data"] or "none"], ["batch size", run["batch_size"]]]
    for name, value in run["settings"].items():
        if isinstance(value, dict):
            fields = ", ".join(f"{key}={item!s:.60}" for key, item in value.items() if key != "type")
            rows.append([name, f"{value['type']}({fields})"])
        elif value or name == "seed":
            rows.append([name, f"{len(value)} tensors" if name == "frozen" else value])
    for last in run["history"][-1:]:
        rows.append(["last epoch", show_metrics({name: last[name] for name in ("loss", "accuracy")})])
        if figures := {name.removeprefix("val_"): value for name, value in last.items() if name.startswith("val_")}:
            rows.append(["validation", show_metrics(figures)])
    return rows


def describe_data(data: tipe.data.Data, json: bool) -> None:
    sizes, counts, shape = {name: len(part) for name, part in data.parts.items()}, data.counts, data.train.shape
    layout = data.layout
    scale = record.scale if (record := data.train.preparation) else None
    if json:
        about = {"shape": shape, "task": data.task, "target": data.target, "scale": scale, "classes": data.classes}
        found = {"layout": layout.name, "evidence": layout.evidence, "unused": len(layout.unused)} if layout else {}
        print(as_json(about | {"images": sizes, "counts": counts} | found))
        return
    kind = TASKS[data.task].describe(list(data.parts.values()))
    print(f"images of {show_shape(shape)} {data.train.read(0).dtype}, {kind}; the task is {data.task}")
    if layout:
        print(printable(f"the layout is {layout.name}: {layout.evidence}"))
        print(
            printable(
                f"{counted(len(layout.unused), 'file')} unused{': ' if layout.unused else ''}{listed(layout.unused, 5)}"
            )
        )
    if data.target:
        print(f"the labels are from {printable(listed(data.target))}")
    if scale:
        print(f"the pictures have over 8 bits: {amount(scale[0])} becomes 0, and {amount(scale[1])} becomes 1")
    print("there is no test part, so about a fifth is held out\n" if data.unsplit else "")
    print(table(data.rows))
