"""Names, text and arrays as C source, in which a user's text stays text."""

import re
from collections.abc import Iterator

import numpy as np

from tipe.support.text import printable

TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t"}
ROW = {"float32": 8, "int32": 16, "int8": 24}  # numbers on a line
LINE_BYTES = 256  # of an array that is written as a string


def identifier(name: str) -> str:
    """A name that C accepts, and that differs where the letters of `name` do."""
    spelt = "".join(c if c.isascii() else f"_u{ord(c):x}" for c in name)
    word = re.sub(r"\W+", "_", spelt).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def escaped(byte: int) -> str:
    """A question mark could begin a trigraph. Three octal digits cannot swallow the next character."""
    return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"


def string(text: str) -> str:
    """A literal of UTF-8."""
    return '"' + "".join(map(escaped, text.encode(errors="backslashreplace"))) + '"'


def comment(text: str) -> str:
    """Text that can neither end a comment, nor open one, nor join the next line to it."""
    spaced = re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1 ", printable(text))
    return f'"{spaced}"'


def number(value: object) -> str:
    if isinstance(value, str | int | np.integer):
        return str(value)
    text = str(np.float32(value))  # type: ignore[arg-type]
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")


def as_numbers(name: str, array: np.ndarray) -> Iterator[bytes]:
    width = ROW[array.dtype.name]
    rows = (", ".join(map(number, array[start : start + width])) for start in range(0, len(array), width))
    yield f"static const {TYPES[array.dtype.name]} {name}[{len(array)}] ALIGNED = {{\n".encode()
    yield "".join(f"    {row},\n" for row in rows).encode() + b"};\n"


def as_string(name: str, array: np.ndarray) -> Iterator[bytes]:
    """The array's little-endian bytes, which compile in a tenth of the time and memory that numbers take."""
    members = f"char bytes[{array.nbytes + 1}]; {TYPES[array.dtype.name]} values[{len(array)}];"
    yield f"static const union {{ {members} }} {name} ALIGNED = {{\n".encode()
    spellings, data = np.array([escaped(byte) for byte in range(256)], "S4"), array.view(np.uint8)
    for start in range(0, len(data), 4096 * LINE_BYTES):
        text, width = spellings[data[start : start + 4096 * LINE_BYTES]].tobytes(), 4 * LINE_BYTES
        lines = [text[place : place + width] for place in range(0, len(text), width)]
        yield (b'"' + b'"\n"'.join(lines) + b'"\n').replace(b"\0", b"")
    yield b"};\n"
