"""Writes a model's program as NAME.c and NAME.h.

A "program" is a model lowered to a list of kernel calls. Their activations all lie in one block of memory, the
"arena". The "prefix" is NAME made into a C identifier, and starts every public name in the two files.
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.errors import FileError
from tipe.formats.c import literals
from tipe.model import Model
from tipe.ops.tape import Buffer
from tipe.runtime import source
from tipe.runtime.calls import Instruction, LoweredGraph, Operand
from tipe.support.files import atomic_write, reading
from tipe.support.text import show_shape
from tipe.tasks import predictor_of

LARGE_MODEL_VALUES = 10**6  # a model with more has its larger arrays written as strings, which compile faster
MIN_STRING_VALUES = 4096  # a smaller array is written as numbers, even in a large model
HEADER_MARK = "exported by tipe"  # in a header's first line, by which tipe knows that it may replace the file


class Footprint(NamedTuple):
    """The bytes of memory that an exported model needs, apart from the kernels' code and a little stack.

    Attributes:
        flash: Read-only memory, for the weights and the layers' settings.
        ram: Writable memory, for the arena.
    """

    flash: int
    ram: int


def arrays_of(program: LoweredGraph) -> dict[int, tuple[str, np.ndarray]]:
    """Return (C name, array) for every constant array in a program, keyed by `id(array)` so that each appears once.

    A program is a model as a list of kernel calls. Each call has its settings and weights in `layer`, and its operands,
    which may be constants too, in `arguments`.
    """
    arrays: dict[int, tuple[str, np.ndarray]] = {}
    for index, call in enumerate(program.calls):
        for field, value in [*call.layer.items(), *call.arguments.items()]:
            if isinstance(value, np.ndarray):
                arrays.setdefault(id(value), (f"{layer_name(index, call)}_{field}", value))
    return arrays


def layer_name(index: int, call: Instruction) -> str:
    """Return the C name of a call's settings: the start of its node's name, made unique by the call's `index`."""
    return f"{literals.identifier(call.name)[:40]}_{index}"


def footprint(program: LoweredGraph) -> Footprint:
    """Return the bytes of read-only and of writable memory that a program needs.

    A program is a model as a list of kernel calls. Read-only memory holds its weights, and a C struct of settings for
    each call. Writable memory holds its activations (`floats`) and the kernels' `scratch`, both counted in floats.
    """
    array_bytes = sum(array.nbytes for _, array in arrays_of(program).values())
    settings_bytes = len(program.calls) * source.layer_type().itemsize
    return Footprint(flash=array_bytes + settings_bytes, ram=4 * (program.floats + program.scratch))


def check_header(path: Path) -> None:
    """Raise FileError if exporting to the C file `path` would overwrite a .h file that tipe did not write.

    Every header that tipe writes has HEADER_MARK in its first line.
    """
    header_path = path.with_suffix(".h")
    if header_path.is_file():
        with reading(header_path) as existing:
            if HEADER_MARK.encode() not in existing.read(256):
                raise FileError(f"{header_path} is not one of tipe's, so it is not replaced; choose another name")


def write(path: Path, model: Model, program: LoweredGraph) -> None:
    """Write a model's program to the C file at `path` and to the header beside it, each atomically.

    `program` is the model as a list of kernel calls. The file's stem starts every public C name, as in NAME_predict.
    """
    prefix = literals.identifier(path.stem)
    check_header(path)
    with atomic_write(path) as source_file, atomic_write(path.with_suffix(".h")) as header_file:
        header_file.write(header_text(prefix, model, program).encode())
        source_file.writelines(source_chunks(prefix, model, program))
        source_file.flush()  # before the header is put in place, in case the disk is full


def declarations(prefix: str, model: Model) -> str:
    """Return the C declarations of the export's two functions and, if the model has classes, of their names.

    `prefix` starts each name. The "arena" is the block of memory that holds the activations during a call.
    """
    classes = ""
    if model.classes:
        classes = f"extern const char *const {prefix}_classes[{len(model.classes)}]; /* in UTF-8 */\n\n"
    return (
        f"{classes}/* Uses one static arena, so only one thread may be in it at a time. */\n"
        f"void {prefix}_predict(const float *input, float *output);\n\n"
        f"/* For threads, each with an `arena` of {prefix.upper()}_ARENA_BYTES. It must be aligned for floats, and is\n"
        " * fastest at a multiple of 64. Nothing is kept in it between calls. */\n"
        f"void {prefix}_run(const float *input, float *output, void *arena);\n"
    )


def header_text(prefix: str, model: Model, program: LoweredGraph) -> str:
    """Return the text of NAME.h: a comment on how to use the model, macros for its sizes, and the declarations.

    `prefix` starts every public name, and `program` is the model as a list of kernel calls. ARENA_BYTES is the working
    memory that one prediction needs. A model with a `preparation` takes images, so it also gets their sizes.
    """
    macro_prefix = prefix.upper()
    sizes = {
        "INPUT_SIZE": sum(x.size for x in program.inputs),
        "OUTPUT_SIZE": sum(y.size for y in program.outputs),
    }
    preparation = model.preparation
    if preparation:
        sizes |= {"CHANNELS": preparation.channels, "HEIGHT": preparation.height, "WIDTH": preparation.width}
    sizes["ARENA_BYTES"] = footprint(program).ram
    defines = "".join(f"#define {macro_prefix}_{name} {size}\n" for name, size in sizes.items())
    return (
        f"{usage_comment(prefix, model, program)}\n"
        f"#ifndef {macro_prefix}_H\n#define {macro_prefix}_H\n\n"
        f"{defines}\n"
        '#ifdef __cplusplus\nextern "C" {\n#endif\n\n'
        f"{declarations(prefix, model)}\n"
        "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
    )


def usage_comment(prefix: str, model: Model, program: LoweredGraph) -> str:
    """Return the C comment that opens the header: the model's inputs, outputs and classes, and an example call.

    `prefix` starts every public C name, and `program` is the model as a list of kernel calls. The model's `preparation`
    prints as the steps that resize an image, and its predictor's `convention` says what the outputs mean.
    """
    graph = model.network.graph
    preparation = model.preparation
    paragraphs = [
        # HEADER_MARK tells a later export that tipe wrote this header, so that it may be overwritten.
        f"A neural network for the task {model.task}, {HEADER_MARK}. It needs only C99 and libm.",
        described("Input", tuple(graph.inputs), program.inputs),
    ]
    if preparation:
        paragraphs.append(
            f"To prepare an image: {preparation}; divide its bytes by 255. Any further normalisation is done inside."
        )
    paragraphs += [
        f"{described('Output', graph.outputs, program.outputs)} It holds {predictor_of(model.network).convention}.",
    ]

    lines = []
    for paragraph in paragraphs:
        lines += textwrap.wrap(paragraph, 110, break_long_words=False)
        lines.append("")
    if model.classes:
        lines += [f"{index:6} {literals.comment(name)}" for index, name in enumerate(model.classes)]
        lines.append("")
    macro_prefix = prefix.upper()
    input_value = "pixels[i] / 255.0f" if preparation else "values[i]"
    lines += [
        "For example:",
        f"    static float input[{macro_prefix}_INPUT_SIZE], output[{macro_prefix}_OUTPUT_SIZE];",
        f"    for (int i = 0; i < {macro_prefix}_INPUT_SIZE; i++) input[i] = {input_value};",
        f"    {prefix}_predict(input, output);",
    ]
    later_lines = [f" * {line}".rstrip() for line in lines[1:]]
    return "\n".join([f"/* {lines[0]}", *later_lines, " */"])


def described(title: str, names: tuple[str, ...], tensors: list[Operand]) -> str:
    """Return the C header's sentence that lists the inputs or the outputs. `title` is "Input" or "Output"."""
    descriptions = [
        f"{literals.comment(name)}, {show_shape(tensor.shape)}" for name, tensor in zip(names, tensors, strict=True)
    ]
    return f"{title}: floats in row-major order: {', then '.join(descriptions)}."


def source_chunks(prefix: str, model: Model, program: LoweredGraph) -> Iterator[bytes]:
    """Yield the text of NAME.c in chunks: the kernels, the weights, the class names, and the functions.

    `prefix` starts every public C name, and `program` is the model as a list of kernel calls. A large model's bigger
    arrays are written as strings of raw bytes, which compile much faster than numbers but fix the byte order.
    """
    arrays = arrays_of(program)
    is_large = sum(array.size for _, array in arrays.values()) > LARGE_MODEL_VALUES
    yield b"/* Exported by tipe: kernels, weights, layers and calls. The header says how to use it. */\n\n"
    yield program.source.encode() + b"\n"
    if is_large:
        yield b"#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__\n"
        yield b'#error "the weights are little-endian"\n#endif\n\n'

    array_pointers = {}
    for array_id, (name, array) in arrays.items():
        if is_large and array.size >= MIN_STRING_VALUES:
            array_pointers[array_id] = f"{name}.values"
            yield from literals.as_string(name, array)
        else:
            array_pointers[array_id] = name
            yield from literals.as_numbers(name, array)

    lines = ["", declarations(prefix, model)]
    if model.classes:
        lines.append(f"const char *const {prefix}_classes[] = {{")
        lines += [f"    {literals.string(name)}," for name in model.classes]
        lines += ["};", ""]
    lines += function_lines(prefix, program, array_pointers)
    yield "\n".join(lines).encode()


def function_lines(prefix: str, program: LoweredGraph, array_pointers: dict[int, str]) -> list[str]:
    """Return the lines of C that define every layer's settings, and the functions PREFIX_run and PREFIX_predict.

    `program` is the model as a list of kernel calls. `array_pointers` gives the C expression for each constant array,
    by `id(array)`. PREFIX_run takes its working memory, the "arena", from its caller. PREFIX_predict has a static one.
    """
    lines = []
    for index, call in enumerate(program.calls):
        lines += layer_definition(layer_name(index, call), call, array_pointers)
    return [
        *lines,
        "",
        f"void {prefix}_run(const float *input, float *output, void *arena) {{",
        *(f"    {statement}" for statement in run_statements(program, array_pointers)),
        "}",
        "",
        f"void {prefix}_predict(const float *input, float *output) {{",
        f"    static float arena[{footprint(program).ram // 4}] ALIGNED;",
        f"    {prefix}_run(input, output, arena);",
        "}",
        "",
    ]


def layer_definition(name: str, call: Instruction, array_pointers: dict[int, str]) -> list[str]:
    """Return the lines of C that define the struct `name`, which holds one kernel call's settings and weights.

    `call.layer` has the struct's values by field. `array_pointers` gives the C expression for each array, by its `id`.
    """
    initialisers = []
    for field, value in call.layer.items():
        text = array_pointers[id(value)] if isinstance(value, np.ndarray) else literals.number(value)
        if text not in ("0", "0.0f"):  # C zeroes the fields that are left out
            initialisers.append(f".{field}={text},")
    contents = " ".join(initialisers) if initialisers else "0"
    # The spaces around `=` are added after wrapping, so that no line breaks between a field and its value.
    wrapped = textwrap.fill(contents, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return [f"static const layer {name} = {{", wrapped.replace("=", " = "), "};"]


def run_statements(program: LoweredGraph, array_pointers: dict[int, str]) -> list[str]:
    """Return the C statements that copy the inputs into the arena, call each kernel, and copy the outputs out.

    `program` is the model as a list of kernel calls. The arena is one block of floats that holds every activation, each
    at its place in `program.offsets`. `array_pointers` gives the C expression for each constant array, by its `id`.
    """

    def pointer_to(data: Buffer | np.ndarray | None) -> str:
        """Return the C expression that points to an activation in the arena, to a constant array, or to nothing."""
        if isinstance(data, Buffer):
            return f"memory + {program.offsets[data]}"
        return "NULL" if data is None else array_pointers[id(data)]

    statements = ["float *memory = (float *)arena;"]
    for offset, x in with_offsets(program.inputs):
        statements.append(f"memcpy({pointer_to(x.data)}, input + {offset}, {x.size} * sizeof(float));")
    for index, call in enumerate(program.calls):
        operands = [pointer_to(argument) for argument in call.arguments.values()]
        operands.append(f"memory + {program.floats}" if call.scratch else "NULL")  # scratch follows the activations
        # A kernel takes (settings, input, second input, output, scratch, first, last), and does that range of its work
        # items. Here one call does them all.
        statements.append(f"{call.kernel}(&{layer_name(index, call)}, {', '.join(operands)}, 0, {call.items});")
    for offset, y in with_offsets(program.outputs):
        statements.append(f"memcpy(output + {offset}, {pointer_to(y.data)}, {y.size} * sizeof(float));")
    return statements


def with_offsets(tensors: list[Operand]) -> Iterator[tuple[int, Operand]]:
    """Yield (offset in floats, tensor) for tensors that are laid end to end in one array."""
    offset = 0
    for tensor in tensors:
        yield offset, tensor
        offset += tensor.size
