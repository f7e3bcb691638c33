"""Compiles and calls a C export."""

import ctypes
import itertools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tipe

COMPILERS = os.environ.get("TIPE_TEST_C", "cc -O0").split(",")


STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror"]


serial = itertools.count()


MAIN = """#include <stdio.h>
#include "m.h"
static float input[M_INPUT_SIZE], output[M_OUTPUT_SIZE];
int main(void) {
    while (fread(input, sizeof input, 1, stdin)) m_predict(input, output), fwrite(output, sizeof output, 1, stdout);
}
"""


def build(compiler, *arguments):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"there is no {compiler.split()[0]}")
    done = subprocess.run([*shlex.split(compiler), *STRICT, *arguments, "-lm"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def library(*sources, compiler=COMPILERS[0]):
    build(compiler, "-shared", "-fPIC", *sources, "-o", path := f"./{next(serial)}.so")
    return ctypes.CDLL(path)


def call(function, x, size, *more):
    y = np.empty(size, np.float32)
    function(*(array.ctypes.data_as(ctypes.c_void_p) for array in (x, y, *more)))
    return y


def outputs_of_c(model, rows, compiler=COMPILERS[0]):
    """Through ctypes; or in a program of its own, which is what a sanitizer or an emulator needs."""
    tipe.save(model, "m.c")
    if "-fsanitize" in compiler or "aarch64" in compiler:
        Path("main.c").write_text(MAIN)
        build(compiler, "-fno-sanitize-recover=all", "m.c", "main.c", "-o", "main")
        command = ["qemu-aarch64", "main"] if "aarch64" in compiler else ["./main"]
        return np.frombuffer(subprocess.check_output(command, input=rows.tobytes()), np.float32).reshape(len(rows), -1)
    predict = library("m.c", compiler=compiler).m_predict
    size = re.search(r"OUTPUT_SIZE (\d+)", Path("m.h").read_text())
    return np.stack([call(predict, row, int(size[1])) for row in rows])
