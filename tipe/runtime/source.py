"""Reads the runtime's C headers, which are the only definition of the struct `layer` and of the kernels' enums."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

HEADER_FOLDER = Path(__file__).with_name("c")
LOCAL_INCLUDE = re.compile(r'^#include "(.*)\.h"\n+', re.MULTILINE)


def read_header(name: str) -> str:
    """Return the text of one of the runtime's C headers, given its name without ".h"."""
    return (HEADER_FOLDER / f"{name}.h").read_text("utf-8")


def combined_source(kernels: Iterable[str], functions: Iterable[str]) -> str:
    """Return one self-contained C text with the headers of some kernels, and all that those include, each once.

    Args:
        kernels: The kernels' names, which are also their headers'.
        functions: The enum members of the activation functions in use. The text starts with a macro `USES(f)` that is
            true only for these, so that the compiler can drop the others.
    """
    is_used = " || ".join(f"f == {name}" for name in sorted({"IDENTITY", *functions}))
    headers: dict[str, str] = {}

    def add_header(name: str) -> None:
        """Add a header's text, without its local includes, after the headers that it includes."""
        text = read_header(name)
        for included in LOCAL_INCLUDE.findall(text):
            add_header(included)
        headers.setdefault(name, LOCAL_INCLUDE.sub("", text).removeprefix("#pragma once\n"))

    for kernel in ["base", *kernels]:
        add_header(kernel)
    return "\n".join([f"#define USES(f) ({is_used})", *headers.values()])


@functools.cache
def constants() -> dict[str, int]:
    """Return the value of each member of the headers' enums, except for those that depend on the instruction set.

    The headers are the C source of the runtime's kernels. Their enums give sizes, such as BLOCK, and operations' codes.
    """
    values = {}
    for path in HEADER_FOLDER.glob("*.h"):
        enum_bodies = re.findall(r"^enum \{(.*?)\};$", path.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        for body in enum_bodies:
            for position, member in enumerate(body.split(",")):
                name, _, explicit_value = member.partition("=")
                values[name.strip()] = int(explicit_value) if explicit_value else position
    return values


def constant_for(op_name: str) -> str:
    """Return the name of the C enum member for an op: "LeakyRelu" gives "LEAKY_RELU"."""
    return re.sub(r"(?<=.)([A-Z])", r"_\1", op_name).upper()


@functools.cache
def layer_type() -> np.dtype:
    """Return a NumPy structured dtype with the same fields and memory layout as the C struct `layer` in base.h.

    Every kernel gets its sizes and weights through that struct. It is parsed from the header, so the two cannot differ.
    """
    body = re.findall(r"typedef struct \{\n(.*?)\} layer;", read_header("base"), re.DOTALL)[0]
    scalar_types = {"int": np.intc, "float": np.float32}
    fields = []
    for c_type, pointer_star, names in re.findall(r"(?:const )?(\w+) (\*?)([\w, ]+);", body):
        numpy_type = np.uintp if pointer_star else scalar_types[c_type]
        fields += [(name, numpy_type) for name in names.split(", ")]
    return np.dtype(fields, align=True)
