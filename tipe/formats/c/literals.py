"""Spells names, text and arrays as C source, escaped so that a user's text can never become code."""

import re
from collections.abc import Iterator

import numpy as np

from tipe.support.text import printable

C_TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t"}  # by NumPy's dtype
NUMBERS_PER_LINE = {"float32": 8, "int32": 16, "int8": 24}
NON_FINITE_MACROS = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
BYTES_PER_LINE = 256  # of an array that is written as a string
BYTES_PER_CHUNK = 4096 * BYTES_PER_LINE  # of such an array, that are converted at a time


def identifier(name: str) -> str:
    """Return a valid C identifier for `name`.

    A character outside ASCII becomes `_u` and its code point, so that names with different letters stay different.
    Punctuation becomes `_`, and a name that would not start with a letter gets the prefix `model_`.
    """
    ascii_name = "".join(char if char.isascii() else f"_u{ord(char):x}" for char in name)
    word = re.sub(r"\W+", "_", ascii_name).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def escaped(byte: int) -> str:
    """Return a byte as it is spelt inside a C string: as itself if that is safe, or else as an octal escape.

    A question mark is escaped because it could begin a trigraph. The escape always has three digits, so that it cannot
    swallow the next character.
    """
    is_safe = 32 <= byte < 127 and chr(byte) not in '"\\?'
    return chr(byte) if is_safe else f"\\{byte:03o}"


def string(text: str) -> str:
    """Return a C string literal that holds `text` in UTF-8."""
    return '"' + "".join(map(escaped, text.encode(errors="backslashreplace"))) + '"'


def comment(text: str) -> str:
    """Return `text` in quotes, made safe to put inside a C comment.

    A space is put inside `*/`, `/*` and `??`. The text can then neither end the comment, nor open one, nor join the
    next line to it.
    """
    spaced = re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1 ", printable(text))
    return f'"{spaced}"'


def number(value: str | float | np.integer | np.floating) -> str:
    """Return an integer or a float32 as a C literal. A string names an enum's member, and is returned unchanged."""
    if isinstance(value, str | int | np.integer):
        return str(value)
    text = str(np.float32(value))
    return NON_FINITE_MACROS.get(text, f"{text}f")


def as_numbers(name: str, array: np.ndarray) -> Iterator[bytes]:
    """Yield C source that defines the constant array `name`, with a flat array's values written as numbers."""
    per_line = NUMBERS_PER_LINE[array.dtype.name]
    rows = (", ".join(map(number, array[start : start + per_line])) for start in range(0, len(array), per_line))
    yield f"static const {C_TYPES[array.dtype.name]} {name}[{len(array)}] ALIGNED = {{\n".encode()
    yield "".join(f"    {row},\n" for row in rows).encode() + b"};\n"


def as_string(name: str, array: np.ndarray) -> Iterator[bytes]:
    """Yield C source that defines `name.values`, with a flat array's little-endian bytes written as a string.

    A string compiles in a tenth of the time and memory that numbers take. A union gives the bytes their real type.
    """
    members = f"char bytes[{array.nbytes + 1}]; {C_TYPES[array.dtype.name]} values[{len(array)}];"
    yield f"static const union {{ {members} }} {name} ALIGNED = {{\n".encode()
    # NumPy pads each byte's spelling to 4 characters with NULs, so lines can be cut at fixed places. The NULs are
    # removed after the cut.
    spellings = np.array([escaped(byte) for byte in range(256)], "S4")
    line_width = 4 * BYTES_PER_LINE
    data = array.view(np.uint8)
    for start in range(0, len(data), BYTES_PER_CHUNK):
        text = spellings[data[start : start + BYTES_PER_CHUNK]].tobytes()
        lines = [text[line_start : line_start + line_width] for line_start in range(0, len(text), line_width)]
        yield (b'"' + b'"\n"'.join(lines) + b'"\n').replace(b"\0", b"")
    yield b"};\n"
