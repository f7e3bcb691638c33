"""Describe a model file or a data set, or compare runs."""

import argparse
from dataclasses import asdict
from typing import Any

import tipe
from tipe.cli import options
from tipe.data.options import READ_SETTINGS
from tipe.errors import ArgumentError
from tipe.evaluation import TableRow, metric_rows, show, show_metrics
from tipe.run.comparing import compare_runs
from tipe.support.files import as_path
from tipe.support.memory import show_bytes
from tipe.support.run_files import BEST, RESULTS
from tipe.support.terminal import say
from tipe.support.text import as_json, counted, listed, printable, show_number, show_shape, table

EXAMPLES = """
  tipe inspect runs/1/last.tipe
  tipe inspect model.onnx --dot | dot -Tsvg > model.svg
  tipe inspect runs/1 runs/2
  tipe inspect images
  tipe inspect labels.csv --target age --group patient"""

# The keys that get no "metadata" row in a model's table: each is shown in another row, or is not meant for people.
HIDDEN_METADATA = (
    "classes",
    "task",
    "input",
    "input_convention",
    "trained_on",
    "trained_on_up_to",
    "model_id",
    "familiar",
)
# The description of each file format. The braces stand for its version.
FORMAT_DESCRIPTIONS = {
    "tipe": "tipe format {}, checksums verified",
    "classic": "classic format {}",
    "onnx": "ONNX, opset {}",
    "safetensors": "safetensors",
}
METRIC_COLUMNS = ("figure", "value", "interval", "baseline", "images")  # of a comparison of runs
MAX_METADATA_LENGTH = 120  # characters shown of a metadata value
MAX_FIELD_LENGTH = 60  # characters shown of a field of a setting, such as the optimizer
MAX_UNUSED_FILES = 5  # how many of a data set's unused files are named

Row = list[object]  # a name and a value, in a table of two columns


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tipe inspect` to its parser."""
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a model file, anything that --data takes, or runs' folders to compare"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--json", action="store_true", help="print one JSON object")
    modes.add_argument("--dot", action="store_true", help="print the graph for Graphviz")
    modes.add_argument("--ascii", action="store_true", help="draw the graph in the terminal")
    modes.add_argument(
        "--check-ops", action="store_true", help="list what cannot be imported, and exit with 1 if there is any"
    )
    options.add_input_shape(parser)
    data_options = parser.add_argument_group("for a data set, as in `tipe train`")
    options.add_settings(data_options, READ_SETTINGS)


def run(args: argparse.Namespace) -> int:
    """Run `tipe inspect` on runs' folders, a data set or a model file, whichever was given. Return the exit status."""
    path = args.files[0]
    # A folder with a results.json is a finished run.
    if len(args.files) > 1 or (as_path(path) / RESULTS).is_file():
        if args.dot or args.ascii or args.check_ops:
            raise ArgumentError(f"a graph is drawn or checked for one model file, such as {as_path(path) / BEST}")
        rows, remark = compare_runs(args.files)
        print(as_json(rows) if args.json else comparison_table(rows))
        if remark:
            say(remark)
        return 0
    if tipe.data.holds_data(path):
        inspect_data(path, args)
        return 0
    return inspect_model(path, args)


def comparison_table(runs: list[TableRow]) -> str:
    """Return the rows from `compare_runs` as a text table. Runs that cannot be compared have no metrics in it."""
    rows = []
    for run_row in runs:
        row = {"run": run_row["run"]}
        metric = run_row["figure"]
        if metric:
            low, high = run_row["interval"]
            row[metric] = show(metric, run_row["value"])
            row["95% interval"] = f"{show(metric, low)} to {show(metric, high)}"
            row["baseline"] = show(metric, run_row["baseline"])
            row["tested on"] = run_row["images"]
        rows.append(row | {name: value for name, value in run_row.items() if name not in METRIC_COLUMNS})
    return table(metric_rows(rows))


def inspect_model(path: str, args: argparse.Namespace) -> int:
    """Print the view of a model file that `args` asks for. Return 1 if --check-ops finds a problem, and otherwise 0."""
    inspection = tipe.inspect(path)
    if args.check_ops:
        problems = inspection.unsupported(args.input_shape)
        for problem in problems:
            print(f"unsupported: {printable(problem)}")
        if problems:
            return 1
        print("every op can be imported")
    elif args.dot:
        print(inspection.dot())
    elif args.ascii:
        print(inspection.ascii())
    elif args.json:
        print(as_json(model_json(inspection, path)))
    else:
        print_model(inspection)
    return 0


def model_json(inspection: tipe.Inspection, path: str) -> dict[str, object]:
    """Return the object that `tipe inspect --json` prints for the model file at `path`."""
    return {
        "file": path,
        "format": inspection.format,
        "version": inspection.version,
        "parameters": inspection.parameters,
        "weight_bytes": inspection.weight_bytes,
        "ops": inspection.ops,
        "task": inspection.task,
        "nodes": len(inspection.nodes),
        "inputs": [asdict(tensor) for tensor in inspection.inputs],
        "outputs": [asdict(tensor) for tensor in inspection.outputs],
        "classes": inspection.classes,
        "preparation": asdict(inspection.preparation) if inspection.preparation else None,
        "metadata": inspection.metadata,
        "run": inspection.run,
    }


def print_model(inspection: tipe.Inspection) -> None:
    """Print a table that describes a model file, and then a table of its layers unless it is an ONNX file."""
    rows = graph_rows(inspection) + metadata_rows(inspection)
    if inspection.run:
        rows += training_rows(inspection.run)
    print(table(rows, left=2))
    layer_table = inspection.layers()
    if layer_table:
        print(f"\n{layer_table}")


def graph_rows(inspection: tipe.Inspection) -> list[Row]:
    """Return the table rows for a model file's format, inputs, outputs, ops and parameter count."""
    rows: list[Row] = [["format", FORMAT_DESCRIPTIONS[inspection.format].format(inspection.version)]]
    for heading, tensors in [("input", inspection.inputs), ("output", inspection.outputs)]:
        for tensor in tensors:
            shape = "of any shape" if tensor.shape is None else show_shape(tensor.shape)
            rows.append([heading, f"{tensor.name}: {tensor.dtype} {shape}"])
    op_counts = ", ".join(f"{count} {op}" for op, count in inspection.ops.items())
    rows.append(["nodes", f"{len(inspection.nodes):,}: {op_counts}"])
    rows.append(["parameters", f"{inspection.parameters:,} ({show_bytes(inspection.weight_bytes)} of weights)"])
    return rows


def metadata_rows(inspection: tipe.Inspection) -> list[Row]:
    """Return the table rows for a model's task, class names, image preparation and other metadata, if it has them."""
    rows: list[Row] = []
    if inspection.task:
        rows.append(["task", inspection.task])
    if inspection.classes:
        rows.append(["classes", listed(inspection.classes)])
    if inspection.preparation:
        first_step, *later_steps = str(inspection.preparation).split("; ")
        rows.append(["an image", first_step])
        for step in later_steps:
            rows.append(["", step])
    for key, value in inspection.metadata.items():
        if key not in HIDDEN_METADATA:
            rows.append(["metadata", f"{key}: {value[:MAX_METADATA_LENGTH]}"])
    return rows


def training_rows(state: dict[str, Any]) -> list[Row]:
    """Return the table rows for a checkpoint's progress, settings and latest metrics. `state` is `Inspection.run`."""
    _, last_epoch = state["fall"] or (0, state["epochs"])  # an adaptive schedule may have ended the run sooner
    progress = f"step {state['step']:,}, {state['epoch']} of {last_epoch} epochs finished"
    if state["position"]:  # the images done so far in an unfinished epoch
        progress += f", {state['position']:,} images into the next"
    # "data" is the training data's fingerprint.
    rows: list[Row] = [["run", progress], ["data", state["data"] or "none"], ["batch size", state["batch_size"]]]
    rows += setting_rows(state["settings"])
    if state["history"]:
        rows += last_epoch_rows(state["history"][-1])
    return rows


def setting_rows(settings: dict[str, Any]) -> list[Row]:
    """Return a table row for each of a checkpoint's training settings, except those that are off or empty."""
    rows: list[Row] = []
    for name, value in settings.items():
        if isinstance(value, dict):
            rows.append([name, as_constructor_call(value)])
        elif name == "frozen" and value:
            rows.append([name, f"{len(value)} tensors"])
        elif value or name == "seed":  # a seed of 0 does not mean "off"
            rows.append([name, value])
    return rows


def as_constructor_call(stored: dict[str, object]) -> str:
    """Return a stored object as the call that makes it: {"type": "SGD", "lr": 0.1} gives "SGD(lr=0.1)"."""
    arguments = []
    for name, value in stored.items():
        if name != "type":
            arguments.append(f"{name}={str(value)[:MAX_FIELD_LENGTH]}")
    return f"{stored['type']}({', '.join(arguments)})"


def last_epoch_rows(metrics: dict[str, float]) -> list[Row]:
    """Return a table row for the last epoch's training metrics, and one for its validation metrics if it has any."""
    training = {"loss": metrics["loss"], "accuracy": metrics["accuracy"]}
    validation = {name.removeprefix("val_"): value for name, value in metrics.items() if name.startswith("val_")}
    rows: list[Row] = [["last epoch", show_metrics(training)]]
    if validation:
        rows.append(["validation", show_metrics(validation)])
    return rows


def inspect_data(path: str, args: argparse.Namespace) -> None:
    """Load a data set with the settings in `args`, and describe it as text or as JSON."""
    if args.dot or args.ascii or args.check_ops:
        raise ArgumentError(f"{path} is a data set, so it has no graph")
    from tipe.data.loading import outline

    data = outline(path, options.settings_in(args, READ_SETTINGS))
    if args.json:
        print(as_json(data_json(data)))
    else:
        print_data(data)


def data_json(data: tipe.data.Data) -> dict[str, object]:
    """Return the object that `tipe inspect --json` prints for a data set."""
    # How a file becomes an array. For images of over 8 bits, its `scale` has the pixel values that become 0 and 1.
    preparation = data.train.preparation
    output: dict[str, object] = {
        "shape": data.train.shape,
        "task": data.task,
        "target": data.target,
        "scale": preparation.scale if preparation else None,
        "classes": data.classes,
        "images": {name: len(split) for name, split in data.parts.items()},
        "counts": data.counts,
    }
    # How the files in a folder were recognised, on what evidence, and how many were not used.
    if data.layout:
        output["layout"] = data.layout.name
        output["evidence"] = data.layout.evidence
        output["unused"] = len(data.layout.unused)
    return output


def print_data(data: tipe.data.Data) -> None:
    """Print a data set's image shape and task, how its files were read, and a table of the classes in each split."""
    dtype = data.train.read(0).dtype
    print(f"{data.image_description} {dtype}, {data.description}; the task is {data.task}")
    # How the files in the folder were recognised, and on what evidence. None if the source is no folder.
    layout = data.layout
    if layout:
        print(printable(f"the layout is {layout.name}: {layout.evidence}"))
        unused = f"{counted(len(layout.unused), 'file')} unused"
        if layout.unused:
            unused += f": {listed(layout.unused, MAX_UNUSED_FILES)}"
        print(printable(unused))
    if data.target:
        print(f"the labels are from {printable(listed(data.target))}")
    preparation = data.train.preparation
    if preparation and preparation.scale:
        low, high = preparation.scale
        print(f"the images have over 8 bits: {show_number(low)} becomes 0, and {show_number(high)} becomes 1")
    # `unsplit` holds all the images if the files came without splits, and is None otherwise.
    if data.unsplit:
        print("there is no test split, so about a fifth is held out")
    print()
    print(table(data.rows))
