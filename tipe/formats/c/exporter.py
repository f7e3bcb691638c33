"""Prints a lowered program as NAME.c and NAME.h."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.errors import FileError
from tipe.formats.c import literals
from tipe.formats.c.literals import comment, number
from tipe.model import Model
from tipe.ops.tape import Buffer
from tipe.runtime import source
from tipe.runtime.calls import Instruction, LoweredGraph, Operand
from tipe.support.files import reading, replacing
from tipe.support.text import show_shape
from tipe.tasks import task_of

MOST_NUMBERS = 10**6  # a model with more has its larger arrays written as strings
LEAST_STRING = 4096
MARK = "exported by tipe"  # in a header's first line


class Footprint(NamedTuple):
    """Bytes, apart from the kernels' code and a little stack."""

    flash: int
    ram: int


def arrays_of(program: LoweredGraph) -> dict[int, tuple[str, np.ndarray]]:
    """Every constant array with a name for it, by its identity."""
    found: dict[int, tuple[str, np.ndarray]] = {}
    for place, call in enumerate(program.calls):
        for field, value in [*call.layer.items(), *call.arguments.items()]:
            if isinstance(value, np.ndarray):
                found.setdefault(id(value), (f"{layer_name(place, call)}_{field}", value))
    return found


def layer_name(place: int, call: Instruction) -> str:
    return f"{literals.identifier(call.name)[:40]}_{place}"


def footprint(program: LoweredGraph) -> Footprint:
    constants = sum(array.nbytes for _, array in arrays_of(program).values())
    return Footprint(
        constants + len(program.calls) * source.layer_type().itemsize, 4 * (program.floats + program.scratch)
    )


def check_header(path: Path) -> None:
    """Refuse to replace a header beside the C file at `path` that tipe did not write."""
    beside = path.with_suffix(".h")
    if beside.is_file():
        with reading(beside) as old:
            if MARK.encode() not in old.read(256):
                raise FileError(f"{beside} is not one of tipe's, so it is not replaced; choose another name")


def write(path: Path, model: Model, program: LoweredGraph) -> None:
    stem, beside = literals.identifier(path.stem), path.with_suffix(".h")
    check_header(path)
    with replacing(path) as code, replacing(beside) as head:
        head.write(header(stem, model, program).encode())
        code.writelines(body(stem, model, program))
        code.flush()  # before the header is put in place, in case the disk is full


def declarations(stem: str, model: Model) -> str:
    classes = (
        f"extern const char *const {stem}_classes[{len(model.classes)}]; /* in UTF-8 */\n\n" if model.classes else ""
    )
    return (
        f"{classes}/* Uses one static arena, so only one thread may be in it at a time. */\n"
        f"void {stem}_predict(const float *input, float *output);\n\n"
        f"/* For threads, each with an `arena` of {stem.upper()}_ARENA_BYTES. It must be aligned for floats, and is\n"
        " * fastest at a multiple of 64. Nothing is kept in it between calls. */\n"
        f"void {stem}_run(const float *input, float *output, void *arena);\n"
    )


def header(stem: str, model: Model, program: LoweredGraph) -> str:
    graph, record, capital = model.network.graph, model.preparation, stem.upper()

    def described(kind: str, names: tuple[str, ...], tensors: list[Operand]) -> str:
        parts = ", then ".join(f"{comment(n)}, {show_shape(x.shape)}" for n, x in zip(names, tensors, strict=True))
        return f"{kind}: floats in row-major order: {parts}."

    steps = f"To prepare a picture: {record}; divide its bytes by 255. Any further normalisation is done inside."
    paragraphs = [
        f"A neural network for the task {model.task}, {MARK}. It needs only C99 and libm.",
        described("Input", tuple(graph.inputs), program.inputs),
        *([steps] if record else []),
        f"{described('Output', graph.outputs, program.outputs)} It holds {task_of(model.network).convention}.",
    ]
    lines = [line for text in paragraphs for line in [*textwrap.wrap(text, 110, break_long_words=False), ""]]
    lines += [f"{place:6} {comment(name)}" for place, name in enumerate(model.classes or ())]
    example = [
        f"static float input[{capital}_INPUT_SIZE], output[{capital}_OUTPUT_SIZE];",
        f"for (int i = 0; i < {capital}_INPUT_SIZE; i++) input[i] = {'pixels[i] / 255.0f' if record else 'values[i]'};",
        f"{stem}_predict(input, output);",
    ]
    lines += [*([""] if model.classes else []), "For example:", *(f"    {line}" for line in example)]
    sizes = {"INPUT_SIZE": sum(x.size for x in program.inputs), "OUTPUT_SIZE": sum(y.size for y in program.outputs)}
    if record:
        sizes |= {"CHANNELS": record.channels, "HEIGHT": record.height, "WIDTH": record.width}
    defines = "".join(
        f"#define {capital}_{name} {size}\n" for name, size in {**sizes, "ARENA_BYTES": footprint(program).ram}.items()
    )
    text = "\n".join(f" * {line}".rstrip() for line in lines)
    return (
        f"/*{text[2:]}\n */\n#ifndef {capital}_H\n#define {capital}_H\n\n{defines}\n"
        f'#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{declarations(stem, model)}\n'
        "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
    )


def body(stem: str, model: Model, program: LoweredGraph) -> Iterator[bytes]:
    arrays, pointers = arrays_of(program), {}
    is_large = sum(array.size for _, array in arrays.values()) > MOST_NUMBERS
    yield b"/* Exported by tipe: kernels, weights, layers and calls. The header says how to use it. */\n\n"
    yield program.source.encode() + b"\n"
    if is_large:
        yield b"#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__\n"
        yield b'#error "the weights are little-endian"\n#endif\n\n'
    for key, (name, array) in arrays.items():
        as_string = is_large and array.size >= LEAST_STRING
        pointers[key] = f"{name}.values" if as_string else name
        yield from (literals.as_string if as_string else literals.as_numbers)(name, array)
    lines = ["", declarations(stem, model)]
    if model.classes:
        names = (f"    {literals.string(name)}," for name in model.classes)
        lines += [f"const char *const {stem}_classes[] = {{", *names, "};", ""]
    yield "\n".join([*lines, *functions(stem, program, pointers)]).encode()


def functions(stem: str, program: LoweredGraph, pointers: dict[int, str]) -> list[str]:
    """The lines of the layers and their calls. `pointers` says where each array is, by its identity."""

    def place(data: Buffer | np.ndarray | None) -> str:
        if isinstance(data, Buffer):
            return f"memory + {program.offsets[data]}"
        return "NULL" if data is None else pointers[id(data)]

    layers, calls = [], []
    for position, call in enumerate(program.calls):
        fields = {name: pointers[id(v)] if isinstance(v, np.ndarray) else number(v) for name, v in call.layer.items()}
        settings = " ".join(f".{name}={text}," for name, text in fields.items() if text not in ("0", "0.0f")) or "0"
        wrapped = textwrap.fill(settings, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
        layers += [f"static const layer {layer_name(position, call)} = {{", wrapped.replace("=", " = "), "};"]
        operands = [*map(place, call.arguments.values()), f"memory + {program.floats}" if call.scratch else "NULL"]
        calls.append(f"{call.kernel}(&{layer_name(position, call)}, {', '.join(operands)}, 0, {call.items});")
    arriving = [
        f"memcpy({place(x.data)}, input + {start}, {x.size} * sizeof(float));" for start, x in starts(program.inputs)
    ]
    leaving = [
        f"memcpy(output + {start}, {place(y.data)}, {y.size} * sizeof(float));" for start, y in starts(program.outputs)
    ]
    return [
        *layers,
        f"\nvoid {stem}_run(const float *input, float *output, void *arena) {{",
        *(f"    {line}" for line in ["float *memory = (float *)arena;", *arriving, *calls, *leaving]),
        f"}}\n\nvoid {stem}_predict(const float *input, float *output) {{",
        f"    static float arena[{footprint(program).ram // 4}] ALIGNED;",
        f"    {stem}_run(input, output, arena);",
        "}\n",
    ]


def starts(tensors: list[Operand]) -> list[tuple[int, Operand]]:
    """Where each lies when they follow one another."""
    return [(sum(x.size for x in tensors[:place]), x) for place, x in enumerate(tensors)]
