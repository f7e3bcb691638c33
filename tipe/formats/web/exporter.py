"""Writes NAME.mjs with its type declarations, or NAME.html, from the files beside this one."""

import base64
import dataclasses
import html
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import gzip_ng

from tipe.errors import LimitError
from tipe.formats.c import exporter as c
from tipe.formats.c.literals import TYPES
from tipe.formats.web import compiler, weights
from tipe.model import Model
from tipe.runtime.calls import LoweredGraph
from tipe.runtime.packing import winograd_matrix
from tipe.support.files import replacing
from tipe.support.memory import show_bytes
from tipe.support.terminal import note
from tipe.support.text import printable
from tipe.tasks import task_of
from tipe.tasks.records import PredictOptions

MODULE, PAGE = Path(__file__).with_name("module"), Path(__file__).with_name("page")
IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.*)";\n+', re.MULTILINE)
MOST_BYTES = 300 * 10**6  # of stored weights; as base64, more would near the longest string that browsers hold
MOST_MEMORY = 2 * 10**9  # WebAssembly has 32-bit addresses


def write(path: Path, model: Model, program: LoweredGraph, precision: str) -> None:
    if path.suffix.lower() == ".mjs":
        text = module(model, program, precision)
        with replacing(path) as code, replacing(path.with_suffix(".d.mts")) as types:
            types.write((MODULE / "model.d.mts").read_bytes())
            code.write(text.encode())
            code.flush()  # before the declarations are put in place, in case the disk is full
        return
    task = task_of(model.network)
    task.records(np.zeros((1, task.size), np.float32), PredictOptions())  # which refuses a model with nothing to show
    if task.pictures_for(model.network).scale:
        note("the model was trained on pictures of over 8 bits, but a browser reads only 8-bit copies of them")
    text = page(path.stem, task.purpose, module(model, program, precision))
    with replacing(path) as file:
        file.write(text.encode())


def module(model: Model, program: LoweredGraph, precision: str) -> str:
    arrays, pieces = c.arrays_of(program), list(weights.pieces(program, precision))
    stored = b"".join(piece.stored() for piece in pieces)
    if len(stored) > MOST_BYTES:
        advice = "" if precision == "int8" else "; try --precision int8"
        raise LimitError(
            f"a web export holds {show_bytes(MOST_BYTES)} of weights, not {show_bytes(len(stored))}{advice}"
        )
    if (needed := sum(c.footprint(program))) > MOST_MEMORY:
        raise LimitError(f"a web export has {show_bytes(MOST_MEMORY)} of memory, but this needs {show_bytes(needed)}")
    code, places = compiler.compiled(c_code(program)), {key: place for place, key in enumerate(arrays)}
    script, facts = task_of(model.network).web()
    facts |= description(model, program) | {
        "codeBytes": len(code),
        "pieces": [{"array": places[id(piece.array)], **piece.fields()} for piece in pieces],
        "winograd": winograd_matrix().tolist() if any(piece.is_taps for piece in pieces) else [],
    }
    packed = base64.b64encode(gzip_ng.compress(code + stored, 4, mtime=0)).decode()
    literal = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")  # which cannot end a page's script
    data = f'const FACTS = {literal};\nconst PACKED = "{packed}";\n'
    return (
        "// A neural network, exported by tipe.\n\n"
        + joined(MODULE / "model.js", {"data.js": "", "answer.js": script.read_text("utf-8")})
        + data
    )


def description(model: Model, program: LoweredGraph) -> dict[str, Any]:
    record = model.preparation if len(program.inputs) == 1 else None
    graph, count = model.network.graph, len(model.network.graph.outputs)
    return {
        "task": model.task,
        "inputShape": model.input_shape,
        "outputShape": model.output_shape,
        "preparation": record and dataclasses.asdict(record),
        "ending": model.network.ending.op,
        "inputSize": sum(x.size for x in program.inputs),
        "outputSizes": [y.size for y in program.outputs[:count]],
        "familiar": dataclasses.asdict(graph.card.familiarity) | {"size": program.outputs[-1].size}
        if graph.card.familiarity and program.outputs[count:]
        else None,
    }


def c_code(program: LoweredGraph) -> str:
    """The C export, with arrays that the module fills in."""
    arrays = c.arrays_of(program)
    sizes = {"input": sum(x.size for x in program.inputs), "output": sum(y.size for y in program.outputs)}
    lines = [
        program.source,
        *(f"static {TYPES[array.dtype.name]} {name}[{array.size}] ALIGNED;" for name, array in arrays.values()),
        *(f"static float {name}[{size}];" for name, size in sizes.items()),
        *c.functions("model", program, {key: name for key, (name, _) in arrays.items()}),
        f"static void *const arrays[] = {{{''.join(f'{name}, ' for name, _ in arrays.values())}NULL}};",
        '__attribute__((export_name("array"))) void *array_place(int number) { return arrays[number]; }',
        *(f'__attribute__((export_name("{name}"))) void *{name}_place(void) {{ return {name}; }}' for name in sizes),
        '__attribute__((export_name("predict"))) void predict(void) { model_predict(input, output); }',
    ]
    return "\n".join(lines)


def joined(entry: Path, sources: dict[str, str] | None = None) -> str:
    """A script and all that it imports, each once, as one module that exports what `entry` does."""
    texts: dict[str, str] = {}

    def join(text: str) -> str:
        for name in IMPORT.findall(text):
            if name not in texts:
                source = sources[name] if sources and name in sources else entry.with_name(name).read_text("utf-8")
                texts[name] = re.sub("(?m)^export ", "", join(source))
        return IMPORT.sub("", text)

    last = join(entry.read_text("utf-8"))
    return "\n".join([*filter(None, texts.values()), last, ""])


def page(title: str, purpose: str, model: str) -> str:
    """page.html, with what it links to put inside it."""
    decoding = {"decoding.js": (MODULE / "decoding.js").read_text("utf-8")}
    inside = {
        "{{purpose}}": html.escape(purpose),
        "{{title}}": html.escape(printable(title)),
        '<link rel="stylesheet" href="page.css">': f"<style>\n{(PAGE / 'page.css').read_text('utf-8')}</style>",
        ' src="page.js">': f">\n{joined(PAGE / 'page.js', decoding)}",
        ' src="worker.js">': f">\n{joined(PAGE / 'worker.js')}",
        ' src="model.mjs">': f">\n{model}",
    }
    template = (PAGE / "page.html").read_text("utf-8")
    return re.sub("|".join(map(re.escape, inside)), lambda found: inside[found[0]], template)
