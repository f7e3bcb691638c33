"""Compiles C to WebAssembly, with whichever of clang and Zig is installed."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tipe.errors import FormatError

INCLUDE_FOLDER = Path(__file__).with_name("include")  # stand-ins for math.h and string.h, as there is no C library
# With clang 14, the longer code of -O3 runs a fifth slower.
OPTIONS = ["-O2", "-msimd128", "-mbulk-memory", "-nostdlib", "-s", "-Wl,--no-entry", f"-I{INCLUDE_FOLDER}"]


def commands() -> Iterator[list[str]]:
    """Yield the start of a command line for each installed compiler that may target WebAssembly, clang first."""
    if shutil.which("clang"):
        yield ["clang", "--target=wasm32"]
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-target", "wasm32-freestanding"]


def compile_to_wasm(code: str) -> bytes:
    """Return C source compiled to a WebAssembly module, by the first compiler that succeeds.

    Each is simply tried, because a clang may lack the WebAssembly target or its linker, as Apple's does.

    Raises:
        FormatError: No compiler is installed, or all of them failed.
    """
    last_failure = ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(code, "utf-8")
        for command in commands():
            result = subprocess.run(
                [*command, *OPTIONS, "model.c", "-o", "model.wasm"], cwd=folder, capture_output=True, text=True
            )
            if result.returncode == 0:
                return Path(folder, "model.wasm").read_bytes()
            last_failure = f"\n`{' '.join(command)}` failed: {result.stderr.strip()[:500]}"
    raise FormatError(
        f"a web export needs a C compiler for WebAssembly. Install one: pip install ziglang{last_failure}"
    )
