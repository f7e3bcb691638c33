"""Writes a model as NAME.mjs with its type declarations, or as NAME.html, from the templates in module/ and page/.

A "program" is a model lowered to a list of kernel calls. The module ends with two constants: FACTS, which describes
the model in JSON, and PACKED, which is the program's WebAssembly code and weights, gzipped and in base64.
"""

import base64
import dataclasses
import html
import json
import re
from pathlib import Path

import numpy as np
from zlib_ng import gzip_ng

from tipe.errors import LimitError
from tipe.formats.c import exporter as c
from tipe.formats.c.literals import C_TYPES
from tipe.formats.web import compiler, weights
from tipe.model import Model
from tipe.runtime.calls import LoweredGraph
from tipe.runtime.packing import winograd_matrix
from tipe.support.files import atomic_write
from tipe.support.memory import show_bytes
from tipe.support.terminal import note
from tipe.support.text import printable
from tipe.tasks import task_of
from tipe.tasks.records import PredictOptions

MODULE_FOLDER = Path(__file__).with_name("module")
PAGE_FOLDER = Path(__file__).with_name("page")
IMPORT_LINE = re.compile(r'^import \{[^}]*\} from "\./(.*)";\n+', re.MULTILINE)  # its group is the file's name
MOST_BYTES = 300 * 10**6  # of stored weights; as base64, more would near the longest string that browsers hold
MOST_MEMORY = 2 * 10**9  # bytes; WebAssembly has 32-bit addresses


def write(path: Path, model: Model, program: LoweredGraph, precision: str) -> None:
    """Write a model's program as an ES module if `path` ends in .mjs, or else as a web page that needs no other file.

    `program` is the model as a list of kernel calls with their weights. The weights are stored at `precision`, and
    those in `program` are rounded in place to match. A module gets its TypeScript declarations beside it.
    """
    if path.suffix.lower() == ".mjs":
        text = module(model, program, precision)
        with atomic_write(path) as module_file, atomic_write(path.with_suffix(".d.mts")) as types_file:
            types_file.write((MODULE_FOLDER / "model.d.mts").read_bytes())
            module_file.write(text.encode())
            module_file.flush()  # before the declarations are put in place, in case the disk is full
        return
    task = task_of(model.network)
    # The predictor interprets the network's outputs for its task, and the presenter turns them into results.
    predictor = task.bind(model.network)
    blank_output = np.zeros((1, predictor.size), np.float32)
    # This trial on a dummy output is made only to raise an error if the model's outputs cannot be shown as results.
    task.presenter.records(predictor, blank_output, PredictOptions())
    # `scale` is the range of pixel values that maps to 0..1, and is set only for images of over 8 bits.
    if predictor.image_preparation().scale:
        note("the model was trained on images of over 8 bits, but a browser reads only 8-bit copies of them")
    text = page(path.stem, task.presenter.purpose, module(model, program, precision))
    with atomic_write(path) as file:
        file.write(text.encode())


def module(model: Model, program: LoweredGraph, precision: str) -> str:
    """Return the source of an ES module that runs the model, with its WebAssembly code and weights embedded.

    `program` is the model as a list of kernel calls. Its weights are stored at `precision`, and are rounded in place to
    match. The module ends with two constants: FACTS describes the model in JSON, and PACKED holds the code and then the
    weights.
    """
    # A piece is the stored form of one constant array, or of a part of one. JavaScript restores it on loading.
    pieces = list(weights.pack_arrays(program, precision))
    weight_bytes = b"".join(piece.to_bytes() for piece in pieces)
    check_size(program, len(weight_bytes), precision)
    wasm = compiler.compile_to_wasm(c_code(program))

    array_indices = {array_id: index for index, array_id in enumerate(c.arrays_of(program))}
    task = task_of(model.network)
    # The task supplies the JavaScript that interprets the outputs, and what that needs, such as the class names.
    script, facts = task.presenter.web_export(task.bind(model.network))
    facts |= model_facts(model, program)
    facts |= {
        "codeBytes": len(wasm),
        "pieces": [{"array": array_indices[id(piece.array)], **piece.to_json()} for piece in pieces],
        # Winograd convolutions are stored as plain 3x3 filters ("taps"), which JavaScript transforms by this matrix.
        "winograd": winograd_matrix().tolist() if any(piece.is_taps for piece in pieces) else [],
    }
    # With `<` escaped, no class name can end the <script> element of a page.
    facts_json = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")
    packed = base64.b64encode(gzip_ng.compress(wasm + weight_bytes, 4, mtime=0)).decode()
    # model.js imports from two files, whose text is replaced here. answer.js becomes the task's script. data.js, for
    # FACTS and PACKED, becomes empty, since those are appended below.
    code = bundle(MODULE_FOLDER / "model.js", {"data.js": "", "answer.js": script.read_text("utf-8")})
    return f'// A neural network, exported by tipe.\n\n{code}const FACTS = {facts_json};\nconst PACKED = "{packed}";\n'


def check_size(program: LoweredGraph, stored_bytes: int, precision: str) -> None:
    """Raise LimitError if the stored weights, or the memory that the program runs in, are too large for a browser."""
    if stored_bytes > MOST_BYTES:
        advice = "" if precision == "int8" else "; try --precision int8"
        raise LimitError(
            f"a web export holds {show_bytes(MOST_BYTES)} of weights, not {show_bytes(stored_bytes)}{advice}"
        )
    footprint = c.footprint(program)
    # In the terms of the C export, `flash` is the bytes of the unpacked weights, and `ram` those of the activations.
    needed = footprint.flash + footprint.ram  # WebAssembly has one memory for both
    if needed > MOST_MEMORY:
        raise LimitError(f"a web export has {show_bytes(MOST_MEMORY)} of memory, but this needs {show_bytes(needed)}")


def model_facts(model: Model, program: LoweredGraph) -> dict[str, object]:
    """Return the entries of FACTS, a web export's JSON, that describe the model's inputs and outputs for any task.

    `program`, the model as kernel calls, may have one more output than the model, which comes last. It holds the
    features by which the module flags unfamiliar (out-of-distribution) images. The entry "familiar" is that detector.
    """
    graph = model.network.graph
    output_count = len(graph.outputs)
    preparation = model.preparation if len(program.inputs) == 1 else None
    familiarity = None
    if graph.card.familiarity and len(program.outputs) > output_count:
        familiarity = dataclasses.asdict(graph.card.familiarity) | {"size": program.outputs[-1].size}
    return {
        "task": model.task,
        "inputShape": model.input_shape,
        "outputShape": model.output_shape,
        # How an image is resized and laid out to become the input.
        "preparation": dataclasses.asdict(preparation) if preparation else None,
        "ending": model.network.ending.op,  # "Softmax", "LogSoftmax", "Sigmoid" or None
        "inputSize": sum(x.size for x in program.inputs),
        "outputSizes": [y.size for y in program.outputs[:output_count]],
        "familiar": familiarity,
    }


def c_code(program: LoweredGraph) -> str:
    """Return the C source to compile to WebAssembly: the C export, but with empty arrays that JavaScript fills in.

    It exports `predict()`, and three functions that return addresses: `array(number)`, `input()` and `output()`.

    `program` is the model as a list of kernel calls, and its `source` is those kernels' C code. `number` counts the
    program's constant arrays, in the order of `c.arrays_of`.
    """
    arrays = c.arrays_of(program)
    array_names = {array_id: name for array_id, (name, _) in arrays.items()}
    name_list = "".join(f"{name}, " for name in array_names.values())
    lines = [program.source]
    for name, array in arrays.values():
        lines.append(f"static {C_TYPES[array.dtype.name]} {name}[{array.size}] ALIGNED;")
    lines += [
        f"static float input[{sum(x.size for x in program.inputs)}];",
        f"static float output[{sum(y.size for y in program.outputs)}];",
        *c.function_lines("model", program, array_names),
        f"static void *const arrays[] = {{{name_list}NULL}};",
        '__attribute__((export_name("array"))) void *array_place(int number) { return arrays[number]; }',
        '__attribute__((export_name("input"))) void *input_place(void) { return input; }',
        '__attribute__((export_name("output"))) void *output_place(void) { return output; }',
        '__attribute__((export_name("predict"))) void predict(void) { model_predict(input, output); }',
    ]
    return "\n".join(lines)


def bundle(entry: Path, overrides: dict[str, str] | None = None) -> str:
    """Return a JavaScript file and all that it imports, each once, as one module that exports only what `entry` does.

    Args:
        entry: The file to start from. The files that it imports are read from the same folder.
        overrides: Source text by file name, to use instead of reading those files.
    """
    dependencies: dict[str, str] = {}  # each one's source, after that of the files which it imports

    def collect_imports(text: str) -> str:
        """Add all that `text` imports, at any depth, to `dependencies`; and return `text` without its import lines."""
        for name in IMPORT_LINE.findall(text):
            if name in dependencies:
                continue
            source = overrides[name] if overrides and name in overrides else entry.with_name(name).read_text("utf-8")
            dependencies[name] = re.sub("(?m)^export ", "", collect_imports(source))
        return IMPORT_LINE.sub("", text)

    entry_source = collect_imports(entry.read_text("utf-8"))
    sources = [source for source in dependencies.values() if source]
    return "\n".join([*sources, entry_source, ""])


def page(title: str, purpose: str, module_source: str) -> str:
    """Return page.html with its title and purpose filled in, and with its style sheet, scripts and model inlined.

    `purpose` completes the sentence "A neural network that ...". `module_source` is the ES module that runs the model.
    """
    style = (PAGE_FOLDER / "page.css").read_text("utf-8")
    decoding = (MODULE_FOLDER / "decoding.js").read_text("utf-8")
    page_script = bundle(PAGE_FOLDER / "page.js", {"decoding.js": decoding})
    worker_script = bundle(PAGE_FOLDER / "worker.js")
    replacements = {
        "{{purpose}}": html.escape(purpose),
        "{{title}}": html.escape(printable(title)),
        '<link rel="stylesheet" href="page.css">': f"<style>\n{style}</style>",
        ' src="page.js">': f">\n{page_script}",
        ' src="worker.js">': f">\n{worker_script}",
        ' src="model.mjs">': f">\n{module_source}",
    }
    # All are replaced in one pass, so that inserted text is never taken for a placeholder.
    any_placeholder = "|".join(map(re.escape, replacements))
    template = (PAGE_FOLDER / "page.html").read_text("utf-8")
    return re.sub(any_placeholder, lambda match: replacements[match[0]], template)
