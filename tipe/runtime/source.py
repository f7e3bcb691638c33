"""The runtime's C files, which alone say what a layer's fields and the numbers of its functions are."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("c")
INCLUDE = re.compile(r'^#include "(.*)\.h"\n+', re.MULTILINE)


def text_of(name: str) -> str:
    return (FOLDER / f"{name}.h").read_text("utf-8")


def pasted(kernels: Iterable[str], functions: Iterable[str]) -> str:
    """The files of those kernels and all that they include, each once, as one text. It serves for those functions."""
    texts = {"": f"#define USES(f) ({' || '.join(f'f == {name}' for name in sorted({'IDENTITY', *functions}))})"}

    def paste(name: str) -> None:
        for needed in INCLUDE.findall(text := text_of(name)):
            paste(needed)
        texts.setdefault(name, INCLUDE.sub("", text).removeprefix("#pragma once\n"))

    for kernel in ["base", *kernels]:
        paste(kernel)
    return "\n".join(texts.values())


@functools.cache
def constants() -> dict[str, int]:
    """The members of the enums, apart from those that depend on the instruction set."""
    found = {}
    for path in FOLDER.glob("*.h"):
        for body in re.findall(r"^enum \{(.*?)\};$", path.read_text("utf-8"), re.MULTILINE | re.DOTALL):
            for place, member in enumerate(body.split(",")):
                name, _, value = member.partition("=")
                found[name.strip()] = int(value) if value else place
    return found


def constant_for(kind: str) -> str:
    """What the C files call an op's kind: LeakyRelu is LEAKY_RELU."""
    return re.sub(r"(?<=.)([A-Z])", r"_\1", kind).upper()


@functools.cache
def layer_type() -> np.dtype:
    """The struct `layer`."""
    body = re.findall(r"typedef struct \{\n(.*?)\} layer;", text_of("base"), re.DOTALL)[0]
    types = {"int": np.intc, "float": np.float32}
    rows = re.findall(r"(?:const )?(\w+) (\*?)([\w, ]+);", body)
    fields = [(name, np.uintp if star else types[kind]) for kind, star, names in rows for name in names.split(", ")]
    return np.dtype(fields, align=True)
